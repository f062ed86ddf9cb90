"""What a plan asks a source to read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from tfpipe.blocks import SharedBlock, recycled


def spans(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges [start, start + size), end to end."""
    ends = np.cumsum(sizes)
    found = np.arange(ends[-1])
    found += np.repeat(starts - ends + sizes, sizes)
    return found


@dataclass(frozen=True)
class Packs:
    """Rows that each hold several texts. Row `r` has the entries `bounds[r]` to `bounds[r + 1]`.

    Attributes:
        texts: Each entry's text, by its number in the source.
        offsets, lengths: The range of the text's tokens, which is all unless it was cut in pieces.
        slots: More than the number of entries in any row of any epoch.
        first: The number that batches give to the source's text 0. It is above 0 in a join.
    """

    bounds: np.ndarray
    texts: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    width: int
    slots: int
    first: int = 0

    def take(self, rows: np.ndarray | slice) -> "Packs":
        starts = self.bounds[:-1][rows]
        counts = self.bounds[1:][rows] - starts
        at = spans(starts, counts)
        each = self.texts[at], self.offsets[at], self.lengths[at]
        return Packs(np.append(0, np.cumsum(counts)), *each, self.width, self.slots, self.first)

    def within(self, first: int) -> "Packs":
        """For the part of a join whose texts begin at `first`."""
        return replace(self, texts=self.texts - first, first=self.first + first)

    def places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each entry's row, slot and first column. An empty text takes one column of padding."""
        row = np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))
        taken = np.maximum(self.lengths, 1)
        before, leader = np.cumsum(taken) - taken, self.bounds[row]
        return row, np.arange(len(row)) - leader, before - before[leader]


@dataclass(frozen=True)
class Rows:
    """One rank's rows for some consecutive steps of an epoch, end to end.

    Attributes:
        index: Each row's example, by its number in the source.
        valid: False on filler, which repeats a real example.
        bits: A random uint64 for each row's augmentation, the same on any number of ranks.
        sizes: How many rows each step has.
        widths: The length that each step's sequences are padded to, if the plan chooses it.
        packs: The texts in each row, if the plan packs them. `index` is then each row's first.
    """

    index: np.ndarray
    valid: np.ndarray
    bits: np.ndarray
    epoch: int
    sizes: np.ndarray
    widths: np.ndarray | None = None
    shared: tuple[SharedBlock, np.ndarray] | None = None  # a join's block, and our rows in it
    packs: Packs | None = None

    def some(self, rows: slice, steps: slice) -> "Rows":
        """The request for a slice of the steps, which have that slice of the rows."""
        # Copy, so that a batch which the user keeps doesn't keep the whole window in memory.
        each = self.index[rows].copy(), self.valid[rows].copy(), self.bits[rows]
        widths = None if self.widths is None else self.widths[steps]
        packs = self.packs and self.packs.take(rows)
        return Rows(*each, self.epoch, self.sizes[steps], widths, packs=packs)

    def split(self) -> list["Rows"]:
        """One request for the first step, and one for the others if there are any."""
        first, rest = (slice(self.sizes[0]), slice(1)), (slice(self.sizes[0], None), slice(1, None))
        return [self.some(*first), self.some(*rest)] if len(self.sizes) > 1 else [self]

    def room(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike
    ) -> tuple[np.ndarray, Sequence[int]]:
        """An array to read a large field into and to yield, and each row's place in it.

        In a join, it is the joined batch itself, which saves a copy.
        """
        if self.shared is None:
            return recycled((len(self.index), *shape), dtype), range(len(self.index))
        return self.shared[0].array(name, shape, dtype), self.shared[1].tolist()
