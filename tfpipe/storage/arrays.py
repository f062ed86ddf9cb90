"""Boxes of an array that lies uncompressed in a file.

They are read, not mapped: a fault of the storage kills a process that touches a mapped page.
"""

import math
import os
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from tfpipe.storage import PathLike, folders
from tfpipe.storage.files import File
from tfpipe.storage.pace import Pace
from tfpipe.storage.ranges import OpenFiles, Part

_MOST_BYTES = 2**26  # in one range, so that a retry repeats little


@dataclass(frozen=True)
class ArrayInFile:
    """An array in C order, which begins at the byte `offset`. It holds no open file."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    pace: Pace = field(default_factory=Pace, repr=False)

    @classmethod
    def at(
        cls, path: PathLike, offset: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> "ArrayInFile":
        """Raises `ValueError` if the file is too short."""
        size, modified, _ = folders.stamp(path)
        if offset + math.prod(shape) * dtype.itemsize > size:
            raise ValueError(f"it is truncated, and can't hold the shape {shape}")
        return cls(File(str(path), os.path.abspath(path), size, modified), offset, shape, dtype)

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        """Axes that `box` leaves out are read whole."""
        whole = (slice(None),) * (len(self.shape) - len(box))
        spans = [range(n)[part] for n, part in zip(self.shape, box + whole, strict=True)]
        values = np.empty(list(map(len, spans)), self.dtype)
        if not values.size:
            return values
        strides = np.cumprod([self.dtype.itemsize, *self.shape[:0:-1]])[::-1]
        inner = len(spans) - 1  # the axis along which one range runs
        while inner and len(spans[inner]) == self.shape[inner]:
            if len(spans[inner - 1]) * strides[inner - 1] > _MOST_BYTES:
                break
            inner -= 1
        offsets = np.array(self.offset + spans[inner].start * strides[inner])
        for span, stride in zip(spans[:inner], strides, strict=False):
            offsets = offsets[..., None] + np.arange(span.start, span.stop) * stride
        size = values.nbytes // offsets.size
        ranges = Part(values.reshape(-1).view(np.uint8), size * np.arange(offsets.size), size)
        with closing(OpenFiles([self.file], self.pace)) as opened:
            opened.read(np.zeros(offsets.size, int), offsets.ravel(), [ranges])
        return values
