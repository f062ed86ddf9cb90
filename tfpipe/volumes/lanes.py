"""An order that mixes patients in every batch, and yet needs each for one stretch of steps only."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tfpipe.plan import ORDER, RUNS, Layout, Plan, permutation, random_bits


@dataclass(frozen=True)
class LanePlan(Plan):
    """Shuffles patients and each one's slices, and cuts that sequence into lanes.

    Neighbouring rows share a lane, so a rank needs only its own. With more lanes than rows, a
    row takes turns among several.
    """

    patients_in_memory: int = 8
    counts: Sequence[int] = field(default=(), repr=False)

    @property
    def turns(self) -> int:
        """The most steps between two uses of a lane."""
        return max(1, self.patients_in_memory // self.global_batch_size)

    def once(self) -> Plan:
        return replace(self, shuffle=True, remainder="pad")  # in source order, ranks share scans

    def layout(self, epoch: int) -> Layout:
        layout = super().layout(epoch)
        rows, count = self.global_batch_size, self.num_examples
        if count > rows:  # filler repeats the step before, whose scans are still in memory
            layout.index[count:] = layout.index[count - rows : -rows]
        return layout

    def order(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return super().order(epoch)
        count, rows = self.num_examples, self.global_batch_size
        place = np.argsort(permutation(len(self.counts), ORDER, self.seed, epoch))
        within = random_bits(np.arange(count), RUNS, self.seed, epoch)
        sequence = np.lexsort((within, np.repeat(place, self.counts)))
        step, row = np.divmod(np.arange(min(count, self.steps_per_epoch * rows)), rows)
        lane = row * min(self.patients_in_memory, rows) // rows * self.turns + step % self.turns
        order = sequence.copy()
        order[np.argsort(lane, kind="stable")] = sequence[: len(lane)]
        return order


@dataclass(frozen=True)
class Visit:
    patient: int
    examples: np.ndarray
    first: int
    last: int


def visits(steps: Sequence[np.ndarray], owner: np.ndarray, gap: int) -> list[Visit]:
    """The stretches of `steps` for which a patient must be in memory, in the order they begin.

    `owner` gives each example's patient. One who is unused for over `gap` steps is let go.
    """
    index = np.concatenate(steps)
    step = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    order = np.lexsort((step, owner[index]))
    index, step = index[order], step[order]
    cuts = np.flatnonzero((np.diff(owner[index]) != 0) | (np.diff(step) > gap)) + 1
    found = [
        Visit(int(owner[examples[0]]), examples, int(when[0]), int(when[-1]))
        for examples, when in zip(np.split(index, cuts), np.split(step, cuts), strict=True)
    ]
    return sorted(found, key=lambda visit: visit.first)
