"""An order that mixes patients in every batch, yet needs each for one run of steps only."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from tfpipe.blocks import Block
from tfpipe.errors import check_int
from tfpipe.parallel import threaded
from tfpipe.plan import ORDER, RUNS, Cells, Plan, Rows, random_bits
from tfpipe.volumes.cohort import Cohort

T = TypeVar("T")


# Rows of a batch that share a lane by default. A rank has about that many rows or more, so that
# no two ranks load the same lane's scans.
SLICES_A_LANE, PATCHES_A_LANE = 8, 2


def count(patients_in_memory: int | None, global_batch_size: int, rows: int = SLICES_A_LANE) -> int:
    """The number of lanes."""
    lanes = max(8, global_batch_size // rows) if patients_in_memory is None else patients_in_memory
    check_int("patients_in_memory", lanes)
    return lanes


@dataclass(frozen=True)
class LanePlan(Plan):
    """Shuffles the patients and each one's examples, and cuts that sequence into lanes.

    A lane is a part of the sequence from which some rows of each batch draw in order. Neighbouring
    rows share a lane, so a rank needs only its own lanes' patients. With more lanes than rows, a
    row takes turns among several. `owner` gives each example's patient. `earlier_lanes` is the
    default of tfpipe 0.2.0 where today's differs, for the runs that it began.
    """

    patients_in_memory: int = 8
    owner: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False, compare=False)
    earlier_lanes: int | None = field(default=None, repr=False, compare=False)

    def as_earlier(self) -> Plan:
        return replace(self, patients_in_memory=self.earlier_lanes or self.patients_in_memory)

    @property
    def turns(self) -> int:
        """The most steps between two uses of a lane."""
        return max(1, self.patients_in_memory // self.global_batch_size)

    @property
    def windowed(self) -> bool:
        return False

    def without_lanes(self) -> Plan:
        """A full shuffle of the same examples, for a source that can read any of them cheaply."""
        return Plan(
            self.num_examples, self.global_batch_size, self.seed, self.shuffle, self.remainder
        )

    def once(self) -> Plan:
        # Shuffled, since in source order every rank would read every scan.
        return replace(self, shuffle=True, remainder="pad")

    def select(self, positions: np.ndarray) -> Plan:
        return replace(self, num_examples=len(positions), owner=self.owner[positions])

    def join(self, plans: Sequence[Plan]) -> Plan:
        # In a part without lanes, any example is as cheap as another: each is its own patient.
        owners = [p.owner if isinstance(p, LanePlan) else np.arange(p.num_examples) for p in plans]
        firsts = np.cumsum([0, *(owner.max() + 1 for owner in owners)])
        owner = np.concatenate([own + first for own, first in zip(owners, firsts, strict=False)])
        laned = [p for p in plans if isinstance(p, LanePlan)]
        return replace(
            self,
            num_examples=len(owner),
            owner=owner,
            patients_in_memory=min(p.patients_in_memory for p in laned),
            earlier_lanes=min(p.earlier_lanes or p.patients_in_memory for p in laned),
        )

    def filler(self, order: np.ndarray, count: int) -> np.ndarray:
        """The same rows of the step before, whose scans are still in memory."""
        rows = self.global_batch_size
        return order[-rows:][:count] if len(order) > rows else super().filler(order, count)

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        if not self.shuffle:
            return super().order(epoch, start, stop)
        count, rows = self.num_examples, self.global_batch_size
        order = self.draws(epoch, 0, count)
        kept = min(count, self.steps_per_epoch * rows)
        order[:kept] = self._in_lanes(order[:kept], Cells.of_batches(kept, rows))
        return order[start:stop]

    def draws(self, epoch: int, start: int, stop: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(start, stop)
        within = random_bits(np.arange(self.num_examples), RUNS, self.seed, epoch)
        return np.lexsort((within, random_bits(self.owner, ORDER, self.seed, epoch)))[start:stop]

    def deal(self, examples: np.ndarray, cells: Cells, *key: int) -> np.ndarray:
        if not self.shuffle:
            return examples
        # The step is part of the key, since a mixture may deal the same patients twice in an epoch.
        patients = random_bits(self.owner[examples], *key, cells.step[0])
        return self._in_lanes(examples[np.argsort(patients, kind="stable")], cells)

    def _in_lanes(self, sequence: np.ndarray, cells: Cells) -> np.ndarray:
        side_by_side = min(self.patients_in_memory, cells.rows.min())
        lane = cells.row * side_by_side // cells.rows * self.turns + cells.step % self.turns
        dealt = np.empty_like(sequence)
        dealt[np.argsort(lane, kind="stable")] = sequence
        return dealt


@dataclass(frozen=True)
class Visit:
    """One load of a patient, which serves its `examples` from step `first` to step `last`."""

    patient: int
    examples: np.ndarray
    places: np.ndarray  # of those examples, among the rows of all steps
    first: int
    last: int
    epoch: int


def visits(steps: Sequence[np.ndarray], owner: np.ndarray, gap: int, epoch: int = 0) -> list[Visit]:
    """The stretches of `steps` for which a patient must be in memory, in the order they begin.

    `owner` gives each example's patient. A patient unused for over `gap` steps is dropped.
    """
    index = np.concatenate(steps)
    step = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    order = np.lexsort((step, owner[index]))
    index, step = index[order], step[order]
    cuts = np.flatnonzero((np.diff(owner[index]) != 0) | (np.diff(step) > gap)) + 1
    parts = zip(*(np.split(values, cuts) for values in (index, order, step)), strict=True)
    found = [
        Visit(int(owner[examples[0]]), examples, places, int(when[0]), int(when[-1]), epoch)
        for examples, places, when in parts
    ]
    return sorted(found, key=lambda visit: visit.first)


def batches(
    requests: Iterator[Rows],
    plan: LanePlan,
    cohort: Cohort,
    load: Callable[[Visit, np.ndarray], Callable[[], T]],
    batch: Callable[[Rows, Mapping[int, T]], Block],
) -> Generator[Block, None, None]:
    """Holds each patient from its first step to its last, while the next ones are loaded.

    Args:
        load: Runs on a thread, with the visit and its rows' random bits. Its result is called on
            the reader's own thread, and gives what the visit needs.
        batch: Makes a step's block from what is held of each patient.
    """

    def epochs() -> Iterator[tuple[list[Rows], list[Visit], np.ndarray]]:
        for epoch, group in itertools.groupby(requests, lambda rows: rows.epoch):
            steps = list(group)
            found = visits([rows.index for rows in steps], plan.owner, plan.turns, epoch)
            yield steps, found, np.concatenate([rows.bits for rows in steps])

    now, later = itertools.tee(epochs())
    coming = ((visit, bits[visit.places]) for _, found, bits in later for visit in found)
    depth = max(cohort.workers, -(-plan.patients_in_memory // cohort.world.size))
    loading = threaded(lambda a: load(*a), coming, cohort.workers, depth=depth, name="volumes")
    with closing(loading) as loaded:
        for steps, found, _ in now:
            waiting = found[::-1]
            held: dict[int, T] = {}
            until: dict[int, int] = {}
            for step, rows in enumerate(steps):
                while waiting and waiting[-1].first == step:
                    visit = waiting.pop()
                    held[visit.patient], until[visit.patient] = next(loaded)(), visit.last
                block = batch(rows, held)
                held = {patient: held[patient] for patient in held if until[patient] > step}
                yield block
