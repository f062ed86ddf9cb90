"""Decoded scans in the cache: a slice-major `.npy` file for each patient and key."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfpipe.errors import DataError
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.volumes.patients import Patient, load
from tfpipe.volumes.values import Treatment


@dataclass(frozen=True)
class Stored:
    """Read, not mapped: a map holds a file descriptor, and its pages count as our memory."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, number: int) -> np.ndarray:
        return self.read(number, np.empty(self.shape[1:], self.dtype))

    def fits(self, target: np.ndarray) -> bool:
        return (target.shape, target.dtype) == (
            self.shape[1:],
            self.dtype,
        ) and target.flags.c_contiguous

    def read(self, number: int, plane: np.ndarray) -> np.ndarray:
        try:
            file = os.open(self.path, os.O_RDONLY)
            try:
                if (
                    os.preadv(file, [plane.data], self.offset + number * plane.nbytes)
                    < plane.nbytes
                ):
                    raise OSError("it is truncated")
            finally:
                os.close(file)
        except OSError as error:
            raise DataError(
                f"The cache's {self.path} can't be read ({error}). Run again."
            ) from error
        return plane


def identity(patient: Patient, key: str, how: Treatment, axis: int) -> list[object]:
    """All that `load`'s result depends on."""
    sources = [cache.source_key(part) for s in patient.scans[key] for part in s.header.parts]
    grid = [patient.grid.shape, patient.grid.affine.tolist(), patient.reference.own.affine.tolist()]
    return [sources, grid, dataclasses.asdict(how), axis]


def store(patient: Patient, key: str, how: Treatment, axis: int, cache_dir: PathLike) -> Stored:
    def make(path: Path) -> None:
        with open(path, "wb") as file:
            np.save(file, np.ascontiguousarray(load(patient, key, how, axis)))

    return cache.opened("volumes-v1", identity(patient, key, how, axis), make, _open, cache_dir)


def _open(path: Path) -> Stored:
    with open(path, "rb") as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if file.tell() + math.prod(shape) * dtype.itemsize != path.stat().st_size:
            raise ValueError(f"{path} has the wrong size")
        return Stored(path, file.tell(), shape, dtype)
