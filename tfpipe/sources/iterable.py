"""`from_iterable`: a generator function or an `IterableDataset`."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from tfpipe import seeding
from tfpipe.arguments import check_int, check_not_a_path
from tfpipe.core import items
from tfpipe.core.blocks import Block, as_rows
from tfpipe.core.damage import skip_log_for
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import Rows, UnsizedPlan, check_start
from tfpipe.core.source import Source, rows_in_a_mebibyte
from tfpipe.distributed.world import World, all_reduce, current_world
from tfpipe.errors import DataError, UsageError
from tfpipe.plan.order import FOREVER, Plan
from tfpipe.sources import batching, samples, streams
from tfpipe.sources.batching import Batcher, Collate
from tfpipe.sources.streams import RESTART_ADVICE, Numbered, Stream, as_another_rank
from tfpipe.storage import identity

_COMPARED = 4  # items at the stream's start
_TAKE_WORLD = "If it takes its rank's share itself, pass `lambda world: dataset`."

NO_LENGTH = (
    "A stream has no length, so it has no columns, and can't be selected, split, sampled or "
    "joined. Do that inside its factory, or use from_source."
)


_WINDOW = 16  # steps that ranks agree on at a time


class _StreamStep(NamedTuple):
    epoch: int
    rows: list[Numbered]  # this rank's
    valid: list[bool]


def from_iterable(
    factory: Any,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    on_error: str = "raise",
    shuffle_buffer: int = 1024,
    spec: batching.Spec = None,
    collate: Collate | None = None,
) -> Pipeline:
    """Returns a pipeline over a stream of unknown length.

    `factory` is a generator function, or an iterable such as an `IterableDataset`. It must start
    anew, with the same items, each time that it is called or iterated. A function may take the
    arguments `epoch` and `world`. If it takes `world`, it must yield only that rank's share.
    Otherwise every rank reads the whole stream, and keeps its own rows.

    `shuffle_buffer` is the number of items that are kept in memory to be shuffled. The items,
    `spec` and `collate` are as in `from_source`. `global_batch_size`, `seed`, `shuffle`,
    `remainder`, `world` and `on_error` are as for every builder.

    It raises `UsageError` for wrong arguments, such as an iterator, or a stream that depends on the
    rank without taking `world`. It raises `DataError` if the stream is empty, fails, or begins
    with another item the second time.
    """
    check_int("shuffle_buffer", shuffle_buffer)
    check_int("seed", seed, 0)
    skip_log = skip_log_for(on_error)
    check_not_a_path("from_iterable", factory)
    batching.check_options(world, spec, collate)
    world = world or current_world()
    stream = streams.as_stream(factory, samples.takes_samples(collate))
    starts = [list(itertools.islice(stream.items(seed, 0, World(), 1), 1)) for _ in range(2)]
    if not all(starts):
        raise DataError(f"The stream is empty, or used up. {RESTART_ADVICE}")
    if len({identity.digest(items.checksums(start[0])) for start in starts}) > 1:
        raise DataError(f"The stream began with another item the second time. {RESTART_ADVICE}")
    if world.size > 1 and not stream.shards_itself:
        _check_whole(stream, factory, seed, world)
    first = starts[0][0]
    plan = StreamPlan(
        FOREVER,
        global_batch_size,
        seed,
        shuffle,
        remainder,
        stream=stream,
        buffer=shuffle_buffer,
        world=world,
        spare=first,
    )
    source = StreamSource(plan, batching.batcher_for(first, collate, spec))
    return Pipeline(plan, world, source, skip_log=skip_log)


def _check_whole(stream: streams.Stream, factory: Any, seed: int, world: World) -> None:
    """Raises `UsageError` if the stream would begin with other items on another rank."""

    def start() -> list[list[object]]:
        first_items = stream.items(seed, 0, World(), _COMPARED)
        return list(map(items.checksums, itertools.islice(first_items, _COMPARED)))

    on_this_rank = start()
    other = (world.rank + 1) % world.size
    with as_another_rank(factory, world.rank, other), suppress(DataError):
        if start() == on_this_rank:
            return
    raise UsageError(f"The stream depends on the rank, and would be divided twice. {_TAKE_WORLD}")


@dataclass(frozen=True, kw_only=True)
class ItemRows(Rows):
    items: list[Any]

    def with_content_of(self, rows: np.ndarray) -> "ItemRows":
        chosen = cast(ItemRows, super().with_content_of(rows))
        return replace(chosen, items=[self.items[row] for row in rows])


@dataclass(frozen=True, kw_only=True)
class StreamPlan(UnsizedPlan):
    """Reads a stream, and cuts it into steps.

    Counting an epoch's steps or examples reads all ranks' shares of that epoch, once.
    """

    stream: Stream = field(repr=False)
    buffer: int = field(repr=False)
    world: World = field(repr=False)
    spare: Any = field(repr=False)  # the filler for a rank whose share is empty
    counted: dict[int, np.ndarray] = field(default_factory=dict, repr=False)  # by epoch and share

    @property
    def base(self) -> Plan:
        raise UsageError(NO_LENGTH)

    @property
    def among_ranks(self) -> bool:
        """Whether other running ranks read the other shares. Not so for a `World` made by hand."""
        return len(self._shares) > 1 and self.world == current_world()

    @property
    def examples_per_epoch(self) -> int:
        return int(self._counts(0).sum())

    @property
    def examples_in_whole_batches(self) -> int:
        """The examples in an epoch's batches. Checkpoints since tfpipe 0.1.0 hold this number."""
        if self.remainder == "drop":
            spare = self._counts(0) % self._rows
        else:
            spare = 0
        return int(np.sum(self._counts(0) - spare))

    @property
    def steps_per_epoch(self) -> int:
        counts = self._counts(0)
        rows = self._rows
        return self._agreed(-(-counts // rows) if self.remainder == "pad" else counts // rows)

    def examples_in(self, epoch: int, steps: range) -> int:
        counts = self._counts(epoch)
        rows = self._rows
        before, until = (np.minimum(counts, step * rows) for step in (steps.start, steps.stop))
        return int((until - before).sum())

    def count_together(self) -> None:
        total = all_reduce()
        if self.among_ranks and total:
            counts = np.zeros(self.world.size, np.int64)
            counts[self.world.rank] = self._count(0, self.world)
            self.counted[0] = total(counts)

    def requests(
        self, epochs: range, skip: int, steps_per_read: int
    ) -> Generator[Rows, None, None]:
        skipped = 0
        if skip and self._all_have_counted() and self.steps_per_epoch:
            skipped_epochs = min(skip // self.steps_per_epoch, len(epochs))
            epochs = epochs[skipped_epochs:]
            skipped = skipped_epochs * self.steps_per_epoch
        steps = itertools.chain.from_iterable(map(self._checked, epochs))
        skipped += sum(1 for _ in itertools.islice(steps, skip - skipped))
        check_start(skip, skipped)
        for epoch, of_epoch in itertools.groupby(steps, lambda step: step.epoch):
            while read := list(itertools.islice(of_epoch, steps_per_read)):
                rows = [row for step in read for row in step.rows]
                index = np.array([number for number, _ in rows], np.int64)
                yield ItemRows(
                    index=index,
                    valid=np.concatenate([step.valid for step in read]),
                    bits=self.bits(epoch, index, index),
                    epoch=epoch,
                    sizes=np.full(len(read), len(index) // len(read)),
                    items=[item for _, item in rows],
                )

    def first_rows(self, count: int) -> Rows:
        first = list(itertools.islice(self.stream.items(self.seed, 0, World(), count), count))
        index = np.arange(len(first))
        bits = self.bits(0, index, index)
        return ItemRows(
            index, np.ones(len(first), bool), bits, 0, np.array([len(first)]), items=first
        )

    def _all_have_counted(self) -> bool:
        """Whether every rank knows the length of an epoch, and so can skip whole epochs.

        A rank that skipped them alone would miss the all-reduces that the others do in them.
        """
        total = all_reduce()
        if self.among_ranks and total:
            return bool(total(np.array([0 in self.counted], np.int64))[0] == self.world.size)
        return 0 in self.counted

    @property
    def _shares(self) -> list[World]:
        """A `World` for each separate share of the stream: one, unless the factory shards."""
        size = self.world.size if self.stream.shards_itself else 1
        return [self.world if r == self.world.rank else World(r, size) for r in range(size)]

    @property
    def _rows(self) -> int:
        return self.global_batch_size // len(self._shares)

    def _counts(self, epoch: int) -> np.ndarray:
        if epoch not in self.counted:
            self.counted[epoch] = np.array([self._count(epoch, share) for share in self._shares])
        return self.counted[epoch]

    def _count(self, epoch: int, share: World) -> int:
        if not self.stream.shards_itself:
            share = World()
        return sum(1 for _ in self.stream.items(self.seed, epoch, share))

    def _chunks(self, epoch: int, share: World) -> Iterator[list[Numbered]]:
        return self.stream.chunks(self, self.buffer, epoch, share)

    def _agreed(self, steps: Iterable[int]) -> int:
        """The number of steps that all ranks take, given how many each share can fill."""
        return int(max(steps) if self.remainder == "pad" else min(steps))

    def _checked(self, epoch: int) -> Iterator[_StreamStep]:
        steps = 0
        if self.stream.shards_itself:
            read = self._own_share
        else:
            read = self._slices
        for step in read(epoch):
            steps += 1
            yield step
        if not steps:
            raise DataError(f"The stream gave no whole batch in epoch {epoch}. {RESTART_ADVICE}")
        if 0 in self.counted and steps != self.steps_per_epoch:
            raise DataError(
                f"Epoch {epoch} has {steps} steps, but steps_per_epoch is {self.steps_per_epoch}. "
                "If the stream's length varies, train on each epoch(n) by itself."
            )

    def _slices(self, epoch: int) -> Iterator[_StreamStep]:
        """This rank's rows of each global batch, where every rank reads the whole stream."""
        size = self.global_batch_size // self.world.size
        rows = range(self.world.rank * size, (self.world.rank + 1) * size)
        for chunk in self._chunks(epoch, self.world):
            valid = [row < len(chunk) for row in rows]
            yield _StreamStep(epoch, [chunk[row % len(chunk)] for row in rows], valid)

    def _own_share(self, epoch: int) -> Iterator[_StreamStep]:
        """This rank's steps, where each rank reads only its own share.

        Ranks tell each other how many of the next steps they can fill. A rank that isn't connected
        to the others reads their shares to find out.
        """
        own_chunks = self._chunks(epoch, self.world)
        rows = range(self._rows)
        last = [(0, self.spare)]
        total = all_reduce() if self.among_ranks else None
        if total:
            others = []
        else:
            others = [self._chunks(epoch, s) for s in self._shares if s != self.world]
        # The first step needs no all-reduce, so one rank alone may look at the first batch.
        first_window = [1] if self.remainder == "pad" else []
        for window in itertools.chain(first_window, itertools.repeat(_WINDOW)):
            chunks = list(itertools.islice(own_chunks, window))
            counts = [len(chunks), *(len(list(itertools.islice(o, window))) for o in others)]
            if total:
                vote = np.eye(window + 1, dtype=np.int64)[len(chunks)]
                counts = np.flatnonzero(total(vote)).tolist() if window > 1 else [1]
            for step in range(self._agreed(counts)):
                real = chunks[step] if step < len(chunks) else []
                last = real or last
                valid = [row < len(real) for row in rows]
                yield _StreamStep(epoch, [last[row % len(last)] for row in rows], valid)
            if self._agreed(counts) < window:
                return


class StreamSource(Source):
    """A source without a length. Its plan reads the items, and it turns them into arrays."""

    background = False  # the stream draws from the global generators, and may talk to other ranks

    def __init__(self, plan: StreamPlan, batcher: Batcher) -> None:
        self.batcher = batcher
        self.fields = batcher.fields
        self.first = plan.spare
        ranks = plan.stream.shards_itself and plan.world.size
        self.identity = identity.digest([plan.buffer, ranks, *map(str, self.fields.values())])
        self.whole_on_each_rank = not plan.stream.shards_itself
        if plan.among_ranks:
            self.rows_per_read = 1
        else:
            self.rows_per_read = rows_in_a_mebibyte(self.fields, 1024)

    def __len__(self) -> int:
        raise UsageError(NO_LENGTH)

    def facts(self) -> dict[str, object]:
        with seeding.temporary_seed(0):
            block = self.batcher([self.first], [0], [1])
        return {
            batching.sample_title(k): batching.value_digest(as_rows(v)) for k, v in block.items()
        }

    def checked_among_ranks(self) -> dict[str, object]:
        if not self.whole_on_each_rank:
            return {}
        return {f"the stream's first item ({_TAKE_WORLD})": identity.digest(self.facts())[:8]}

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        for rows in cast(Iterator[ItemRows], requests):
            yield self.batcher(rows.items, rows.index.tolist(), rows.sizes.tolist(), rows.unstacked)
