"""`from_iterable`: a generator function or an `IterableDataset`."""

import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe import cache
from tfpipe.errors import DataError, check_int
from tfpipe.feed import FOREVER
from tfpipe.parallel import ahead
from tfpipe.pipeline import Block, Pipeline, Reader
from tfpipe.plan import AUGMENT, Plan, random_bits
from tfpipe.sources import fields, items, streams
from tfpipe.sources.fetching import Batcher, Collate
from tfpipe.sources.streams import SPENT, Numbered, Stream
from tfpipe.training import job
from tfpipe.world import World, current_world

Step = tuple[int, list[Numbered], list[bool]]  # the epoch, this rank's rows, and which are real
_WINDOW = 16  # steps that ranks agree on at a time


@dataclass(frozen=True)
class _Source:
    stream: Stream
    batcher: Batcher
    buffer: int
    spare: Numbered  # fills the batches of a rank whose own share is empty
    counted: dict[Any, tuple[int, int]] = field(default_factory=dict)


def from_iterable(
    factory: Any,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    shuffle_buffer: int = 1024,
    spec: fields.Spec = None,
    collate: Collate | None = None,
) -> Pipeline:
    """A pipeline over a stream of unknown length. Items are as in `from_source`.

    Every rank reads the whole stream and keeps its rows, unless `factory` takes `world` and yields
    that rank's share itself. It may also take `epoch`.

    Args:
        shuffle_buffer: Items that are kept in memory to be shuffled.
    """
    check_int("shuffle_buffer", shuffle_buffer)
    plan, world = (
        Plan(FOREVER, global_batch_size, seed, shuffle, remainder),
        world or current_world(),
    )
    stream = streams.as_stream(factory)
    starts = [list(itertools.islice(stream.items(seed, 0, World(), 1), 1)) for _ in range(2)]
    if not all(starts):
        raise DataError(f"The stream is empty, or used up. {SPENT}")
    if len({cache.digest(_contents(start[0])) for start in starts}) > 1:
        raise DataError(f"The stream began with another item the second time. {SPENT}")
    batcher = fields.learn(starts[0][0], collate, spec)
    identity = [
        shuffle_buffer,
        stream.shards_itself and world.size,
        *map(str, batcher.kinds.values()),
    ]
    lockstep = stream.shards_itself and world.size > 1 and world == current_world()
    rows = max(1, global_batch_size // world.size)
    reader = Reader(
        None,
        fields.tensor_specs(batcher.kinds),
        cache.digest(identity),
        1 if lockstep else fields.steps_per_call(batcher.kinds, rows, 1024),
        fields.nested,
        lists=bool(collate),
        lockstep=lockstep,
        about=_Source(stream, batcher, shuffle_buffer, (0, starts[0][0])),
    )
    return StreamPipeline(plan, world, reader)


def _contents(item: Any) -> list[str]:
    return [str(np.asarray(value).ravel()[:4096].tolist()) for _, value in items.leaves(item)]


@dataclass(frozen=True)
class StreamPipeline(Pipeline):
    """Asking for `num_examples` or `steps_per_epoch` reads the stream through, once."""

    @property
    def num_examples(self) -> int:
        return self._count()[1]

    @property
    def steps_per_epoch(self) -> int:
        return self._count()[0]

    def examples_in(self, epoch: int, steps: range) -> int:
        return self.num_examples * len(steps) // self.steps_per_epoch

    def epoch(self, epoch: int = 0) -> tf.data.Dataset:
        check_int("epoch", epoch, 0)
        return self._dataset(
            lambda: self._stream(range(epoch, epoch + 1), 0), None, f"epoch {epoch}"
        )

    def dataset(self, epochs: int | None = None, start_step: int = 0) -> tf.data.Dataset:
        check_int("start_step", start_step, 0)
        check_int("epochs", epochs or 0, 0)
        known = self.reader.about.counted.get(self.plan)
        first, skip = divmod(start_step, known[0]) if known else (0, start_step)
        wanted = range(first, FOREVER if epochs is None else epochs)
        length = tf.data.INFINITE_CARDINALITY if epochs is None else None
        return self._dataset(lambda: self._stream(wanted, skip), length, start_step)

    def _count(self) -> tuple[int, int]:
        counted = self.reader.about.counted
        if self.plan not in counted:
            sizes = list(map(len, self._chunks(0, self.world)))
            shares = [(len(sizes), sum(sizes))]
            if self.reader.lockstep:
                shares = job.gather(shares[0])
            elif self.reader.about.stream.shards_itself:
                others = [list(map(len, self._chunks(0, other))) for other in self._others()]
                shares += [(len(sizes), sum(sizes)) for sizes in others]
            counted[self.plan] = (
                self._agreed([steps for steps, _ in shares]),
                sum(n for _, n in shares),
            )
        return counted[self.plan]

    def _chunks(self, epoch: int, world: World) -> Iterator[list[Numbered]]:
        return self.reader.about.stream.chunks(self.plan, self.reader.about.buffer, epoch, world)

    def _others(self) -> list[World]:
        return [World(r, self.world.size) for r in range(self.world.size) if r != self.world.rank]

    def _agreed(self, steps: Any) -> int:
        return int(max(steps) if self.plan.remainder == "pad" else min(steps))

    def _stream(self, epochs: range, skip: int) -> Generator[Block, None, None]:
        steps = itertools.chain.from_iterable(map(self._checked, epochs))
        for epoch, group in itertools.groupby(itertools.islice(steps, skip, None), lambda s: s[0]):
            while some := list(itertools.islice(group, self.reader.block)):
                index, rows = map(
                    list, zip(*(row for step in some for row in step[1]), strict=True)
                )
                yield Block(
                    np.array(index, np.int64),
                    np.concatenate([step[2] for step in some]),
                    random_bits(np.array(index), AUGMENT, self.plan.seed, epoch),
                    np.full(len(some), self.batch_size),
                    self.reader.about.batcher(rows, index, self.batch_size),
                )

    def _checked(self, epoch: int) -> Iterator[Step]:
        steps = 0
        for step in (self._shares if self.reader.about.stream.shards_itself else self._slices)(
            epoch
        ):
            steps += 1
            yield step
        if not steps:
            raise DataError(f"The stream gave no whole batch in epoch {epoch}. {SPENT}")
        if steps != self.reader.about.counted.get(self.plan, (steps,))[0]:
            raise DataError(
                f"Epoch {epoch} has {steps} steps, but steps_per_epoch is {self.steps_per_epoch}. "
                "If the stream's length varies, train on each epoch(n) by itself."
            )

    def _slices(self, epoch: int) -> Iterator[Step]:
        mine = range(self.world.rank * self.batch_size, (self.world.rank + 1) * self.batch_size)
        for chunk in self._chunks(epoch, self.world):
            yield (
                epoch,
                [chunk[row % len(chunk)] for row in mine],
                [row < len(chunk) for row in mine],
            )

    def _shares(self, epoch: int) -> Iterator[Step]:
        """Ranks tell each other how many of the next steps they can fill."""
        own, rows, last = (
            self._chunks(epoch, self.world),
            range(self.batch_size),
            [self.reader.about.spare],
        )
        # A world that is only imagined has nobody to ask, so it reads the others' shares too.
        others = [] if self.reader.lockstep else [self._chunks(epoch, w) for w in self._others()]
        # The first step is certain, so that one rank may look at a batch by itself.
        certain = [1] * (self.plan.remainder == "pad")
        asked, windows = itertools.tee(itertools.chain(certain, itertools.repeat(_WINDOW)))
        with ThreadPoolExecutor(1, "tfpipe-stream") as pool:
            ready = ahead(pool, lambda count: list(itertools.islice(own, count)), asked, 2)
            for window, chunks in zip(windows, ready, strict=False):
                counts = [len(chunks), *(len(list(itertools.islice(o, window))) for o in others)]
                if self.reader.lockstep and window > 1:
                    votes = job.total(np.eye(window + 1, dtype=np.int32)[len(chunks)], "stream")
                    counts = np.flatnonzero(votes).tolist()
                elif self.reader.lockstep:
                    counts = [1]
                for step in range(self._agreed(counts)):
                    real = chunks[step] if step < len(chunks) else []
                    last = real or last
                    yield epoch, [last[r % len(last)] for r in rows], [r < len(real) for r in rows]
                if self._agreed(counts) < window:
                    return
