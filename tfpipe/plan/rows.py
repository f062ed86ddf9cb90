"""What a plan asks a source to read."""

from dataclasses import dataclass

import numpy as np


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

    def by_step(self, values: np.ndarray | list[np.ndarray]) -> list[np.ndarray]:
        """Cuts an array with an entry for each row into steps. A list is cut already."""
        if isinstance(values, list):
            return values
        ends = np.cumsum(self.sizes).tolist()
        return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]
