"""Decoded scans in the cache: a slice-major `.npy` file for each patient and key."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfpipe.imaging.values import Treatment
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.storage.files import File
from tfpipe.volumes.patients import Patient, load


@dataclass(frozen=True)
class Stored:
    """Read, not mapped: a map holds a file descriptor, and its pages count as our memory."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def whole(self) -> np.ndarray:
        return np.load(self.file.path)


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
    with open(path, "rb", buffering=512) as file:  # the default is 4 MiB on some file systems
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        size = file.tell() + math.prod(shape) * dtype.itemsize
        if size != os.fstat(file.fileno()).st_size:
            raise ValueError(f"{path} has the wrong size")
        return Stored(File(f"The cache's {path}", str(path), size), file.tell(), shape, dtype)
