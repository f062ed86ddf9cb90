"""Decoded scans in the cache: a file with checksums for each patient and key.

A file has a head with the shape and type, then each plane followed by its checksum, and last a
checksum for each strip of rows. A slice is checked by its plane's, and a patch by its strips'.

A checksum costs a third as much as reading from memory. So what was found sound is trusted for as
long as its file is unchanged and the storage answers from memory. A damaged file is made again.
"""

import itertools
import math
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from fastcrc import crc32

from tfpipe.errors import SystemFault
from tfpipe.imaging.patients import Patient, load
from tfpipe.imaging.values import Treatment
from tfpipe.imaging.volume import Box
from tfpipe.storage import PathLike, folders, handles, serialization
from tfpipe.storage.cache import Cache, Entry
from tfpipe.storage.faults import StallWatch
from tfpipe.storage.files import File
from tfpipe.storage.handles import Descriptor, FileChanged
from tfpipe.storage.ranges import Destination, OpenFiles
from tfpipe.storage.read_concurrency import ReadTimings

HEAD = 128  # bytes
AFTER_PLANE = 8  # bytes of its checksum, which keep the next plane aligned
_STRIP = 8192  # bytes at least, unless the plane ends sooner

T = TypeVar("T")
_thread = threading.local()
# One mapped box in so many has a plane read, to time the storage. Being prime, it hits every key.
_READ_EVERY = 17


@dataclass(frozen=True)
class CacheRecipe:
    """An array's place in the cache, and how to compute it.

    Attributes:
        stand_in: The shape that it is taken to have if its scan is damaged. Reading it then fails.
    """

    entry: Entry
    compute: Callable[[], np.ndarray] = field(repr=False)
    stand_in: tuple[int, ...]

    def made(self) -> "CachedArray":
        """Computes the array only if the cache lacks it."""
        return self.known(self.entry.load(self.write, _read_head))

    def known(self, head: list[Any]) -> "CachedArray":
        """The array that had this `head`. A file that is gone is made when it is read."""
        return CachedArray(self, tuple(head[0]), np.dtype(head[1]))

    def write(self, path: Path) -> None:
        array = np.ascontiguousarray(self.compute())
        stored = CachedArray(self, array.shape, array.dtype)
        sums = []
        # Large writes leave large pages in the page cache, which are mapped faster.
        with open(path, "wb", buffering=2**24) as file:
            file.write(serialization.with_checksum(stored.head, HEAD))
            for plane in array:
                data = plane.reshape(-1).view(np.uint8).data
                step = stored.strip_bytes
                file.writelines([data, crc32.iscsi(data).to_bytes(AFTER_PLANE, "little")])
                sums += [
                    crc32.iscsi(data[start : start + step]) for start in range(0, len(data), step)
                ]
            file.write(np.array(sums, "<u4").data)


@dataclass(frozen=True, eq=False)
class CachedArray:
    """Where an array's parts lie in its file. A plane is `array[x]`, and a row `array[x, y]`."""

    recipe: CacheRecipe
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
    return serialization.parse_checked(handles.read_bytes(path, HEAD))


def voxels_identity(patient: Patient, key: str, treatment: Treatment, axis: int) -> list[object]:
    """All that `load`'s result depends on."""
    sources = [cache_key for scan in patient.scans[key] for cache_key in scan.header.cache_keys]
    grid = [
        patient.grid.shape,
        patient.grid.affine.tolist(),
        patient.reference.stored_grid.affine.tolist(),
    ]
    moved = [scan.stored_grid.affine.tolist() for scan in patient.scans[key] if scan.resampled]
    return [sources, grid, treatment.settings(), axis, *moved]


def derived_entry(
    kind: str, patient: Patient, key: str, identity: object, cache_dir: PathLike | None
) -> Entry:
    """The entry of something that is computed from one key's scans."""
    sources = [scan.header.name for scan in patient.scans[key]]
    return Cache.at(cache_dir).entry(kind, identity, sources)


def voxels_recipe(
    patient: Patient, key: str, treatment: Treatment, axis: int, cache_dir: PathLike
) -> CacheRecipe:
    """One key's voxels as `load` gives them."""
    entry = derived_entry(
        "volumes-v2", patient, key, voxels_identity(patient, key, treatment, axis), cache_dir
    )
    channels = treatment.channels(patient.channels(key))
    shape = patient.grid.shape[axis], *patient.slice_shape(axis), channels
    return CacheRecipe(entry, partial(load, patient, key, treatment, axis), shape)


class _Damaged(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


class CacheReader:
    """An array is named by its number in `stored`. Threads may share the reader.

    Attributes:
        sizes: The bytes in a plane of each array.
    """

    def __init__(self, stored: Sequence[CachedArray], timings: ReadTimings) -> None:
        self.stored = stored
        self.sizes = np.array([cached.plane_bytes for cached in stored])
        self._opened = OpenFiles([cached.file for cached in stored], timings)
        self._first_plane = np.cumsum([0, *(cached.shape[0] for cached in stored)])
        # For each plane of all arrays: its file's date when it was found sound, or else 0.
        self._sound_planes = np.zeros(self._first_plane[-1], np.int64)
        # For each array that was mapped: its file's stamp, and the strips that were found sound.
        self._sound_strips: dict[int, tuple[folders.Stamp, np.ndarray]] = {}
        self._boxes = itertools.count()

    def close(self) -> None:
        self._opened.close()

    def planes(self, number: np.ndarray, plane: np.ndarray, into: Destination) -> None:
        """Reads whole planes. `number` and `plane` have an entry for each."""
        offset = HEAD + (self.sizes[number] + AFTER_PLANE) * plane
        expected = np.empty(len(number), "<u8")
        sums = Destination(
            expected.view(np.uint8), AFTER_PLANE * np.arange(len(number)), AFTER_PLANE
        )

        places = self._first_plane[number] + plane

        def read() -> None:
            from_memory = self._opened.timings.from_memory
            sound_at = self._sound_planes[places]
            if from_memory and sound_at.all():
                self._opened.read(number, offset, [into, sums])
                if np.array_equal(self._opened.changed_at(number), sound_at):
                    return
            changed_at = self._opened.changed_at(number) if from_memory else 0
            wrong = self._opened.read(number, offset, [into, sums], range(1)) != expected
            if wrong.any():
                raise _Damaged(int(number[wrong][0]))
            self._sound_planes[places] = changed_at

        self._mending(read)

    def box(self, number: int, box: Box) -> np.ndarray:
        """The result lasts until this thread's next call."""
        if self._opened.timings.from_memory:
            with suppress(OSError, ValueError, _Damaged, FileChanged):  # reading deals with these
                return self._map_box(number, box)
        return self._read_box(number, box)

    def _read_box(self, number: int, box: Box) -> np.ndarray:
        cached = self.stored[number]
        crossed = _strips(cached, box)
        planes, strips = (grid.ravel() for grid in np.mgrid[box[0], crossed])
        data = self._mending(partial(self._read_strips, number, planes, strips))
        values = data.view(cached.dtype).reshape(box[0].stop - box[0].start, -1, *cached.shape[2:])
        top = crossed.start * cached.strip_rows
        return values[(slice(None), slice(box[1].start - top, box[1].stop - top), *box[2:])]

    def _map_box(self, number: int, box: Box) -> np.ndarray:
        """Faster from the page cache. Each strip is read once, to check it."""
        cached = self.stored[number]
        with StallWatch(cached.file.name):
            descriptor = Descriptor(cached.file.path)
        stamp = folders.stamp_of(descriptor.status)
        if number not in self._sound_strips or self._sound_strips[number][0] != stamp:
            self._opened.forget(number)  # it may still have the file that was replaced
            self._sound_strips[number] = stamp, np.zeros((cached.shape[0], cached.strips), bool)
        crossed = _strips(cached, box)
        sound = self._sound_strips[number][1][box[0], crossed]
        if next(self._boxes) % _READ_EVERY == 0:
            sound[0] = False
        planes, strips = np.nonzero(~sound)
        if planes.size:
            self._read_strips(number, box[0].start + planes, crossed.start + strips)
            sound[...] = True
        data = mmap.mmap(descriptor.number, cached.file.size, access=mmap.ACCESS_READ)
        mapped = np.ndarray((cached.shape[0], cached.plane_bytes + AFTER_PLANE), "u1", data, HEAD)
        return mapped[:, : cached.plane_bytes].view(cached.dtype).reshape(cached.shape)[box]

    def _read_strips(self, number: int, planes: np.ndarray, strips: np.ndarray) -> np.ndarray:
        """Their checked bytes, end to end. The two arrays have an entry for each, in order."""
        cached = self.stored[number]
        within = strips * cached.strip_bytes
        sizes = np.minimum(cached.strip_bytes, cached.plane_bytes - within)
        ends = sizes.cumsum()
        data = scratch((ends[-1],), np.dtype(np.uint8))
        table = np.empty((planes[-1] - planes[0] + 1, cached.strips), "<u4")

        # The last range is the table, so that slow storage is asked for both at once.
        parts = [
            Destination(data, np.append(ends - sizes, 0), np.append(sizes, 0)),
            Destination(
                table.ravel().view(np.uint8), 0, np.append(np.zeros_like(sizes), table.nbytes)
            ),
        ]
        offset = np.append(cached.plane_offset(planes) + within, cached.sums_offset(planes[0]))
        sums = self._opened.read(np.full(len(offset), number), offset, parts, range(1))
        if not np.array_equal(sums[:-1], table[planes - planes[0], strips]):
            raise _Damaged(number)
        return data

    def _mending(self, read: Callable[[], T]) -> T:
        """A damaged file is first opened anew, since another process may have made it again."""
        seen: dict[int, os.stat_result | None] = {}
        remade: set[int] = set()
        while True:
            try:
                return read()
            except _Damaged as damage:
                number = damage.number
            except FileChanged as change:
                number = [cached.file.path for cached in self.stored].index(change.path)
            recipe = self.stored[number].recipe
            if number in remade:
                raise SystemFault(
                    f"{self.stored[number].file.name} is damaged again right after it was made. "
                    "Check that disk, or use another cache_dir."
                )
            if number in seen:
                recipe.entry.make(recipe.write, seen[number])
                remade.add(number)
            seen[number] = recipe.entry.status()
            for other, cached in enumerate(self.stored):  # patients may share a file
                if cached.file == self.stored[number].file:
                    self._opened.forget(other)


def _strips(cached: CachedArray, box: Box) -> slice:
    return slice(box[1].start // cached.strip_rows, -(-box[1].stop // cached.strip_rows))


def read_whole(cached: CachedArray) -> np.ndarray:
    return read_planes(cached, np.arange(cached.shape[0]))


def read_planes(cached: CachedArray, planes: np.ndarray) -> np.ndarray:
    array = np.empty((len(planes), *cached.shape[1:]), cached.dtype)
    if array.size:
        starts = cached.plane_bytes * np.arange(len(planes))
        into = Destination(array.reshape(-1).view(np.uint8), starts, cached.plane_bytes)
        with closing(CacheReader([cached], ReadTimings())) as reader:
            reader.planes(np.zeros_like(planes), planes, into)
    return array


def scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """This thread's reusable buffer, which stays in the processor's cache."""
    size = math.prod(shape) * dtype.itemsize
    if len(getattr(_thread, "memory", ())) < size:
        _thread.memory = np.empty(size, np.uint8)
    return _thread.memory[:size].view(dtype).reshape(shape)
