"""One rank's reading: it asks a source for the rows that a plan gives it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from tfpipe.core.blocks import Block, zeroed_outside
from tfpipe.core.damage import MOST_TRIES, SkipLog, Tally
from tfpipe.core.requests import Rows, UnsizedPlan, first_rows, planned_requests
from tfpipe.core.screening import Reads, Screening
from tfpipe.core.source import Source
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError
from tfpipe.plan.order import Plan


@dataclass(frozen=True)
class BlockReader:
    """Reads one rank's blocks.

    Attributes:
        selection: Each of the plan's examples' number in the source, if those differ.
        repeats_draws: The source gets the random bits of epoch 0 in every epoch.
        left_out, skip_log: As in `Screening`.
    """

    source: Source
    plan: Plan
    world: World
    selection: np.ndarray | None
    repeats_draws: bool
    left_out: np.ndarray | None
    skip_log: SkipLog | None

    @property
    def batch_size(self) -> int:
        return self.plan.global_batch_size // self.world.size

    @property
    def background(self) -> bool:
        """Whether another thread may read while the user's loop runs."""
        return self.source.background and self.plan.background

    @property
    def steps_per_read(self) -> int:
        return max(1, self.source.rows_per_read // self.batch_size)

    def read(self, epochs: range, skip: int, steps_per_read: int) -> Reads:
        requests = planned_requests(
            self.plan, self.world, epochs, skip, steps_per_read, self.selection
        )
        with closing(requests):
            first: list[Rows] = []
            if self.source.read_timings:
                # From storage, read the first step alone, so that it needn't wait for its block.
                for rows in itertools.islice(requests, 1):
                    first = rows.split()
            screening = Screening(
                self.source,
                self.for_source,
                self.left_out,
                self.skip_log,
                self.tally(),
                self.spares,
            )
            yield from screening.read(itertools.chain(first, requests), skip)

    def tally(self) -> Tally:
        """A new count of this rank's damaged examples."""
        if self.skip_log is None or isinstance(self.plan, UnsizedPlan):
            return Tally(0)
        return Tally(self.plan.examples_per_epoch // self.world.size)

    def spares(self) -> Iterator[Rows]:
        """Requests for single examples that aren't left out. They are the same on every rank."""
        left_out = () if self.left_out is None else self.left_out
        first = first_rows(self.plan, self.selection, 1)
        if first.packs or first.index[0] not in left_out:
            yield first
        if isinstance(self.plan, UnsizedPlan):
            start = self.plan.first_rows(MOST_TRIES)
            yield from map(start.only, np.flatnonzero(~np.isin(start.index, left_out)).tolist())
        elif first.packs:
            start = first_rows(self.plan, self.selection, MOST_TRIES)
            yield from map(start.only, range(len(start.index)))
        else:
            index = np.arange(self.plan.size) if self.selection is None else self.selection
            index = index[~np.isin(index, left_out)]
            if not index.size:
                raise UsageError("without() has left out every example.")
            for number in index[:: max(1, len(index) // MOST_TRIES)]:  # spread over the files
                yield replace(first, index=np.array([number]))

    def for_source(self, rows: Rows) -> Rows:
        """Only the source's draws repeat. Transforms and maps keep the seeds of the epoch."""
        if not self.repeats_draws:
            return rows
        return replace(rows, bits=self.plan.bits(0, rows.index, rows.index), epoch_bits=rows.bits)


class ResumingReads:
    """Like `BlockReader.read`. If it is asked again after bad data, it leaves out only that step.

    A generator would end there, and tf.data's `ignore_errors` would lose the rest of the run.
    """

    def __init__(self, reader: BlockReader, epochs: range, skip: int) -> None:
        self._reader = reader
        self._epochs = epochs
        self._step = skip
        self._steps_per_read = reader.steps_per_read
        self._reads = reader.read(epochs, skip, self._steps_per_read)

    def __next__(self) -> tuple[Rows, Block]:
        try:
            rows, block = next(self._reads)
        except DataError:
            self._start_again()
            raise
        self._step += len(rows.sizes)
        return rows, block

    def _start_again(self) -> None:
        if isinstance(self._reader.plan, UnsizedPlan):
            return  # a stream would fail again on its way to the next step
        if self._steps_per_read == 1:
            self._step += 1
        self._steps_per_read = 1  # which finds the bad step among those of a block
        self._reads = self._reader.read(self._epochs, self._step, 1)

    def close(self) -> None:
        self._reads.close()


def read_with_requests(
    source: Source, requests: Iterator[Rows], for_source: Callable[[Rows], Rows] = lambda rows: rows
) -> Reads:
    """Pairs each request with the block that the source read for `for_source(request)`."""
    unanswered: deque[Rows] = deque()

    def noted_requests() -> Iterator[Rows]:
        for rows in requests:
            unanswered.append(rows)
            yield for_source(rows)

    with closing(source.read(noted_requests())) as blocks:
        for block in blocks:
            yield unanswered.popleft(), block


def with_index_and_valid(rows: Rows, block: Block) -> Block:
    """Adds `index` and `valid`, and gives filler a `sample_weight` of 0."""
    if "sample_weight" in block and not rows.valid.all():
        block = {**block, "sample_weight": zeroed_outside(rows.valid, block["sample_weight"])}
    return {**block, "index": rows.index, "valid": rows.valid}
