"""What a plan asks a source to read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from tfpipe.blocks import SharedBlock, recycled


@dataclass(frozen=True)
class Rows:
    """One rank's rows for some consecutive steps of an epoch, end to end.

    Attributes:
        index: Each row's example, by its number in the source.
        valid: False on filler, which repeats a real example.
        bits: A random uint64 for each row's augmentation, the same on any number of ranks.
        sizes: How many rows each step has.
        widths: The length that each step's sequences are padded to, if the plan chooses it.
    """

    index: np.ndarray
    valid: np.ndarray
    bits: np.ndarray
    epoch: int
    sizes: np.ndarray
    widths: np.ndarray | None = None
    shared: tuple[SharedBlock, np.ndarray] | None = None  # and these rows' places in it

    def split(self) -> list["Rows"]:
        """The first step, and the others if there are any."""

        def some(rows: slice, steps: slice) -> Rows:
            widths = None if self.widths is None else self.widths[steps]
            each = self.index[rows], self.valid[rows], self.bits[rows]
            return Rows(*each, self.epoch, self.sizes[steps], widths)

        first, rest = (slice(self.sizes[0]), slice(1)), (slice(self.sizes[0], None), slice(1, None))
        return [some(*first), some(*rest)] if len(self.sizes) > 1 else [self]

    def room(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike
    ) -> tuple[np.ndarray, Sequence[int]]:
        """An array to read a large field into and to yield, and each row's place in it.

        In a join, it is the joined batch itself, which saves a copy.
        """
        if self.shared is None:
            return recycled((len(self.index), *shape), dtype), range(len(self.index))
        return self.shared[0].array(name, shape, dtype), self.shared[1].tolist()
