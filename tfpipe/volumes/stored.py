"""Decoded scans in the cache: a file with checksums for each patient and key.

A file has a head with the shape and type, then each plane followed by its checksum, and last a
checksum for each strip of rows. A slice is checked by its plane's, and a patch by its strips'.
"""

import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from fastcrc import crc32

from tfpipe.imaging.values import Treatment
from tfpipe.storage import PathLike, cache, handles
from tfpipe.storage.cache import Cache, Entry
from tfpipe.storage.files import File
from tfpipe.volumes.patients import Patient, load

HEAD = 128  # bytes
AFTER_PLANE = 8  # bytes of its checksum, which keep the next plane aligned
_STRIP = 8192  # bytes at least, unless the plane ends sooner


@dataclass(frozen=True)
class Recipe:
    """An array's place in the cache, and how to compute it."""

    entry: Entry
    compute: Callable[[], np.ndarray] = field(repr=False)

    def made(self) -> "Stored":
        """Computes the array only if the cache lacks it."""
        return self.known(self.entry.load(self.write, _read_head))

    def known(self, head: list[Any]) -> "Stored":
        """The array that had this `Stored.head`. A file that is gone is made when it is read."""
        return Stored(self, tuple(head[0]), np.dtype(head[1]))

    def write(self, path: Path) -> None:
        array = np.ascontiguousarray(self.compute())
        stored, sums = Stored(self, array.shape, array.dtype), []
        # Large writes leave large pages in the page cache, which are mapped faster.
        with open(path, "wb", buffering=2**24) as file:
            file.write(cache.with_checksum(stored.head, HEAD))
            for plane in array:
                data, step = plane.reshape(-1).view(np.uint8).data, stored.strip_bytes
                file.writelines([data, crc32.iscsi(data).to_bytes(AFTER_PLANE, "little")])
                sums += [crc32.iscsi(data[at : at + step]) for at in range(0, len(data), step)]
            file.write(np.array(sums, "<u4").data)


@dataclass(frozen=True, eq=False)
class Stored:
    """Where an array's parts lie in its file. A plane is `array[x]`, and a row `array[x, y]`."""

    recipe: Recipe
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def head(self) -> list[Any]:
        return [list(self.shape), self.dtype.str]

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape[2:]) * self.dtype.itemsize

    @cached_property
    def plane_bytes(self) -> int:
        return self.shape[1] * self.row_bytes

    @cached_property
    def strip_rows(self) -> int:
        return -(-_STRIP // self.row_bytes)

    @cached_property
    def strip_bytes(self) -> int:
        return self.strip_rows * self.row_bytes

    @cached_property
    def strips(self) -> int:
        """In each plane."""
        return -(-self.shape[1] // self.strip_rows)

    def plane_offset(self, plane: Any) -> Any:
        return HEAD + plane * (self.plane_bytes + AFTER_PLANE)

    def sums_offset(self, plane: int) -> int:
        """Where the checksums of that plane's strips begin."""
        return self.plane_offset(self.shape[0]) + 4 * self.strips * plane

    @cached_property
    def file(self) -> File:
        path = os.fspath(self.recipe.entry.path)
        return File(f"The cache's {path}", path, self.sums_offset(self.shape[0]))


def _read_head(path: Path) -> list[Any]:
    return cache.checked(handles.read_bytes(path, HEAD))


def identity(patient: Patient, key: str, how: Treatment, axis: int) -> list[object]:
    """All that `load`'s result depends on."""
    sources = [own for scan in patient.scans[key] for own in scan.header.cache_keys]
    grid = [patient.grid.shape, patient.grid.affine.tolist(), patient.reference.own.affine.tolist()]
    moved = [scan.own.affine.tolist() for scan in patient.scans[key] if scan.resampled]
    return [sources, grid, dataclasses.asdict(how), axis, *moved]


def derived(
    kind: str, patient: Patient, key: str, identity: object, cache_dir: PathLike | None
) -> Entry:
    """The entry of something that is computed from one key's scans."""
    sources = [scan.header.name for scan in patient.scans[key]]
    return Cache.at(cache_dir).entry(kind, identity, sources)


def voxels(patient: Patient, key: str, how: Treatment, axis: int, cache_dir: PathLike) -> Recipe:
    """One key's voxels as `load` gives them."""
    entry = derived("volumes-v2", patient, key, identity(patient, key, how, axis), cache_dir)
    return Recipe(entry, partial(load, patient, key, how, axis))
