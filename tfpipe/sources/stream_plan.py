"""The plan for a stream, whose steps are known only as its items arrive."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError
from tfpipe.plan import Plan, Rows
from tfpipe.plan.base import check_start
from tfpipe.sources.streams import RESTART_ADVICE, Numbered, Stream
from tfpipe.world import World, all_reduce, current_world

Step = tuple[int, list[Numbered], list[bool]]  # the epoch, this rank's rows, and which are real
NO_LENGTH = (
    "A stream has no length, so it has no columns, and can't be selected, split, sampled or "
    "joined. Do that inside its factory, or use from_source."
)
_WINDOW = 16  # steps that ranks agree on at a time


@dataclass(frozen=True, kw_only=True)
class ItemRows(Rows):
    items: list[Any]


@dataclass(frozen=True, kw_only=True)
class StreamPlan(Plan):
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
        spare = self._counts(0) % self._rows if self.remainder == "drop" else 0
        return int(np.sum(self._counts(0) - spare))

    @property
    def steps_per_epoch(self) -> int:
        counts, rows = self._counts(0), self._rows
        return self._agreed(-(-counts // rows) if self.remainder == "pad" else counts // rows)

    def examples_in(self, epoch: int, steps: range) -> int:
        counts, rows = self._counts(epoch), self._rows
        before, until = (np.minimum(counts, step * rows) for step in (steps.start, steps.stop))
        return int((until - before).sum())

    def count_together(self) -> None:
        if self.among_ranks and (total := all_reduce()):
            own = np.zeros(self.world.size, np.int64)
            own[self.world.rank] = self._count(0, self.world)
            self.counted[0] = total(own)

    def length(self, epochs: range, skip: int) -> None:
        return None

    def rows(
        self, world: World, epochs: range, skip: int, block: int, numbers: np.ndarray | None = None
    ) -> Generator[Rows, None, None]:
        skipped = 0
        if skip and self._all_have_counted() and self.steps_per_epoch:
            passed = min(skip // self.steps_per_epoch, len(epochs))
            epochs, skipped = epochs[passed:], passed * self.steps_per_epoch
        steps = itertools.chain.from_iterable(map(self._checked, epochs))
        skipped += sum(1 for _ in itertools.islice(steps, skip - skipped))
        check_start(skip, skipped)
        for epoch, group in itertools.groupby(steps, lambda step: step[0]):
            while some := list(itertools.islice(group, block)):
                numbered = [row for step in some for row in step[1]]
                index = np.array([number for number, _ in numbered], np.int64)
                valid, bits = np.concatenate([s[2] for s in some]), self.bits(epoch, index, index)
                sizes = np.full(len(some), len(index) // len(some))
                yield ItemRows(index, valid, bits, epoch, sizes, items=[i for _, i in numbered])

    def _all_have_counted(self) -> bool:
        """Whether every rank knows the length of an epoch, and so can skip whole epochs.

        A rank that skipped them alone would miss the all-reduces that the others do in them.
        """
        if self.among_ranks and (total := all_reduce()):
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
        share = share if self.stream.shards_itself else World()
        return sum(1 for _ in self.stream.items(self.seed, epoch, share))

    def _chunks(self, epoch: int, share: World) -> Iterator[list[Numbered]]:
        return self.stream.chunks(self, self.buffer, epoch, share)

    def _agreed(self, steps: Iterable[int]) -> int:
        """The number of steps that all ranks take, given how many each share can fill."""
        return int(max(steps) if self.remainder == "pad" else min(steps))

    def _checked(self, epoch: int) -> Iterator[Step]:
        steps = 0
        for step in self._own_share(epoch) if self.stream.shards_itself else self._slices(epoch):
            steps += 1
            yield step
        if not steps:
            raise DataError(f"The stream gave no whole batch in epoch {epoch}. {RESTART_ADVICE}")
        if 0 in self.counted and steps != self.steps_per_epoch:
            raise DataError(
                f"Epoch {epoch} has {steps} steps, but steps_per_epoch is {self.steps_per_epoch}. "
                "If the stream's length varies, train on each epoch(n) by itself."
            )

    def _slices(self, epoch: int) -> Iterator[Step]:
        """This rank's rows of each global batch, where every rank reads the whole stream."""
        size = self.global_batch_size // self.world.size
        rows = range(self.world.rank * size, (self.world.rank + 1) * size)
        for chunk in self._chunks(epoch, self.world):
            yield epoch, [chunk[row % len(chunk)] for row in rows], [r < len(chunk) for r in rows]

    def _own_share(self, epoch: int) -> Iterator[Step]:
        """This rank's steps, where each rank reads only its own share.

        Ranks tell each other how many of the next steps they can fill. A rank that isn't connected
        to the others reads their shares to find out.
        """
        own, rows, last = self._chunks(epoch, self.world), range(self._rows), [(0, self.spare)]
        total = all_reduce() if self.among_ranks else None
        others = [] if total else [self._chunks(epoch, s) for s in self._shares if s != self.world]
        # The first step needs no all-reduce, so one rank alone may look at the first batch.
        for window in itertools.chain([1] * (self.remainder == "pad"), itertools.repeat(_WINDOW)):
            chunks = list(itertools.islice(own, window))
            counts = [len(chunks), *(len(list(itertools.islice(o, window))) for o in others)]
            if total:
                vote = np.eye(window + 1, dtype=np.int64)[len(chunks)]
                counts = np.flatnonzero(total(vote)).tolist() if window > 1 else [1]
            for step in range(self._agreed(counts)):
                real = chunks[step] if step < len(chunks) else []
                last = real or last
                yield epoch, [last[r % len(last)] for r in rows], [r < len(real) for r in rows]
            if self._agreed(counts) < window:
                return
