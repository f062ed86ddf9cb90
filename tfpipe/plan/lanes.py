"""An order that mixes patients in every batch, yet needs each for one run of steps only."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tfpipe.arguments import check_int
from tfpipe.plan.order import Cells, Plan
from tfpipe.plan.randomness import ORDER, RUNS, random_bits

# Rows of a batch that share a lane by default. A rank has about that many rows or more, so that
# no two ranks load the same lane's scans.
SLICES_A_LANE = 8
PATCHES_A_LANE = 2


def lane_count(
    patients_in_memory: int | None, global_batch_size: int, rows: int = SLICES_A_LANE
) -> int:
    """The number of lanes."""
    if patients_in_memory is None:
        return max(8, global_batch_size // rows)
    check_int("patients_in_memory", patients_in_memory)
    return patients_in_memory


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
        owner = np.concatenate([part + first for part, first in zip(owners, firsts, strict=False)])
        with_lanes = [p for p in plans if isinstance(p, LanePlan)]
        return replace(
            self,
            num_examples=len(owner),
            owner=owner,
            patients_in_memory=min(p.patients_in_memory for p in with_lanes),
            earlier_lanes=min(p.earlier_lanes or p.patients_in_memory for p in with_lanes),
        )

    def filler(self, order: np.ndarray, count: int) -> np.ndarray:
        """The same rows of the step before, whose scans are still in memory."""
        rows = self.global_batch_size
        if len(order) > rows:
            return order[-rows:][:count]
        return super().filler(order, count)

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        if not self.shuffle:
            return super().order(epoch, start, stop)
        order = self.draws(epoch, 0, self.num_examples)
        kept = min(self.num_examples, self.steps_per_epoch * self.global_batch_size)
        order[:kept] = self._in_lanes(order[:kept], Cells.of_batches(kept, self.global_batch_size))
        return order[start:stop]

    def draws(self, epoch: int, start: int, stop: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(start, stop)
        within_patient = random_bits(np.arange(self.num_examples), RUNS, self.seed, epoch)
        by_patient = random_bits(self.owner, ORDER, self.seed, epoch)
        return np.lexsort((within_patient, by_patient))[start:stop]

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
