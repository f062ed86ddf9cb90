"""Decoded scans in the cache: a slice-major `.npy` file for each patient and key."""

import dataclasses
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tfpipe.errors import reading
from tfpipe.imaging.values import Treatment
from tfpipe.imaging.volume import Box, sides
from tfpipe.parallel import parsing_safely
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.storage.files import File
from tfpipe.storage.ranges import OpenFiles, Part
from tfpipe.volumes.patients import Patient, load

_LONG_ROW = 8192  # bytes; shorter rows are cheaper to read whole than in part
_thread = threading.local()


@dataclass(frozen=True)
class Stored:
    """An array in a `.npy` file of the cache.

    It keeps no memory map, which would hold a file descriptor and count towards our memory.
    """

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def whole(self) -> np.ndarray:
        return np.fromfile(self.file.path, self.dtype, offset=self.offset).reshape(self.shape)

    def map_box(self, box: Box) -> np.ndarray:
        """Faster than `read_box` from the page cache, but it waits for each missing page."""
        with reading(self.file.name):
            mapped = np.memmap(self.file.path, self.dtype, "r", self.offset, self.shape)
            return np.asarray(mapped)[box]

    def read_box(self, opened: OpenFiles, number: int, box: Box) -> np.ndarray:
        """Reads the rows that the box crosses: whole, or only its part of them if they are long.

        The result is valid until this thread's next call.

        Args:
            number: This file's position in `opened`.
        """
        strides = np.cumprod([self.dtype.itemsize, *self.shape[:0:-1]])[::-1]
        short = len(box) == 3 and strides[1] <= _LONG_ROW
        inner = 1 if short else len(box) - 1  # the axis along which one read runs
        offsets = np.array(self.offset + box[inner].start * strides[inner])
        for part, stride in zip(box[:inner], strides, strict=False):
            offsets = offsets[..., None] + np.arange(part.start, part.stop) * stride
        values = scratch((*sides(box[: inner + 1]), *self.shape[inner + 1 :]), self.dtype)
        size = values.nbytes // offsets.size
        rows = Part(values.reshape(-1).view(np.uint8), size * np.arange(offsets.size), size)
        opened.read(np.full(offsets.size, number), offsets.ravel(), [rows])
        return values[:, :, box[2]] if short else values


def scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """This thread's reusable buffer, which stays in the processor's cache."""
    size = math.prod(shape) * dtype.itemsize
    if len(getattr(_thread, "memory", ())) < size:
        _thread.memory = np.empty(size, np.uint8)
    return _thread.memory[:size].view(dtype).reshape(shape)


def identity(patient: Patient, key: str, how: Treatment, axis: int) -> list[object]:
    """All that `load`'s result depends on."""
    sources = [own for scan in patient.scans[key] for own in scan.header.cache_keys]
    grid = [patient.grid.shape, patient.grid.affine.tolist(), patient.reference.own.affine.tolist()]
    moved = [scan.own.affine.tolist() for scan in patient.scans[key] if scan.resampled]
    return [sources, grid, dataclasses.asdict(how), axis, *moved]


def store(patient: Patient, key: str, how: Treatment, axis: int, cache_dir: PathLike) -> Stored:
    """One key's voxels as `load` gives them, from the cache."""
    voxels = partial(load, patient, key, how, axis)
    return kept("volumes-v1", identity(patient, key, how, axis), voxels, cache_dir)


def kept(
    kind: str, key: object, compute: Callable[[], np.ndarray], cache_dir: PathLike | None
) -> Stored:
    """An array that is computed only if the cache lacks it."""

    def make(path: Path) -> None:
        with open(path, "wb") as file:
            np.save(file, np.ascontiguousarray(compute()))

    return cache.opened(
        kind, key, make, lambda path: parsing_safely(partial(_open, path)), cache_dir
    )


def _open(path: Path) -> Stored:
    with open(path, "rb", buffering=512) as file:  # the default is 4 MiB on some file systems
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        size = file.tell() + math.prod(shape) * dtype.itemsize
        if size != os.fstat(file.fileno()).st_size:
            raise ValueError(f"{path} has the wrong size")
        return Stored(File(f"The cache's {path}", str(path), size), file.tell(), shape, dtype)
