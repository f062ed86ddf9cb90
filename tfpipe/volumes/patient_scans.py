"""A patient's scans as a step gets them, which read only the slices that are asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.imaging.geometry import centred


@dataclass(frozen=True)
class SlicedScan:
    """It is indexed like an array of `(X, Y, Z, channels)`, and gives copies.

    Attributes:
        read: Gives the slices with those ascending numbers, as they are stored.
        fill: Pads the slices, which have the pipeline's `size`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    axis: int
    read: Callable[[np.ndarray], np.ndarray]
    fill: float

    def __getitem__(self, key: Any) -> np.ndarray:
        count = self.shape[self.axis]
        along_axis = np.arange(count).reshape([-1] + [1] * (3 - self.axis))
        is_needed = np.zeros(count, bool)
        is_needed[_without_repeats(np.broadcast_to(along_axis, self.shape)[key])] = True
        numbers = np.flatnonzero(is_needed)

        sides = [side for axis, side in enumerate(self.shape) if axis != self.axis]
        stack = np.empty((count, *sides), self.dtype)  # only the pages that are written take memory
        if numbers.size:
            slices = self.read(numbers)
            source, target = centred(slices.shape[1:3], stack.shape[1:3])
            if slices.shape[1:] != stack.shape[1:]:
                stack[numbers] = self.fill
            stack[numbers, target[0], target[1]] = slices[:, source[0], source[1]]
        return np.moveaxis(stack, 0, self.axis)[key].copy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


def _without_repeats(broadcast: np.ndarray) -> np.ndarray:
    return broadcast[tuple(slice(None if stride else 1) for stride in broadcast.strides)]
