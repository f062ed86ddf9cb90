"""Slices of scans as a source: read from the cache, or from patients that are held in memory."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfpipe.blocks import Arrays, Block
from tfpipe.imaging import geometry
from tfpipe.plan import Rows
from tfpipe.source import Field, ThreadedSource
from tfpipe.storage.pace import Pace
from tfpipe.storage.ranges import Part
from tfpipe.volumes import lanes
from tfpipe.volumes.cohort import Cohort
from tfpipe.volumes.source import PatientSource
from tfpipe.volumes.stored import Stored
from tfpipe.volumes.stored_reading import StoredReader, scratch

# The most in one request to the cache. More steps would delay reading ahead on slow storage.
_BLOCK_BYTES, _BLOCK_STEPS = 24 * 2**20, 4
Stacks = Mapping[str, Any]  # for each key, something that gives a slice for its number


@dataclass(frozen=True)
class Plane:
    """How one key's slices appear in a batch. `fill` is the value that pads them."""

    channels: int
    dtype: np.dtype
    neighbours: int
    fill: float


class Wanted(NamedTuple):
    """One key's part of a batch: each row's patient, slices, and place in `array`."""

    key: str
    owners: np.ndarray
    numbers: np.ndarray
    array: np.ndarray
    places: Sequence[int]


class SliceSource(PatientSource):
    """Makes batches of slices. Subclasses add `read`.

    Attributes:
        number: Each example's slice.
    """

    def __init__(
        self,
        cohort: Cohort,
        numbers: Sequence[np.ndarray],
        axis: int,
        size: tuple[int, ...],
        planes: dict[str, Plane],
    ) -> None:
        self.shapes = {
            key: (*size, plane.channels * (2 * plane.neighbours + 1))
            for key, plane in planes.items()
        }
        owner = np.repeat(np.arange(len(numbers)), list(map(len, numbers)))
        voxels = {key: Field(self.shapes[key], plane.dtype) for key, plane in planes.items()}
        super().__init__(cohort, owner, voxels, {"slice": Field((), np.int64)})
        self.number, self.axis, self.size, self.planes = np.concatenate(numbers), axis, size, planes
        self.unit = "slices"
        self._last = np.array([patient.grid.shape[axis] - 1 for patient in cohort.people])

    def own_columns(self) -> list[tuple[str, np.ndarray]]:
        return [("slice", self.number)]

    def around(self, patients: Any, numbers: np.ndarray, key: str) -> np.ndarray:
        """Each slice and its neighbours. At a scan's end, the last slice is repeated."""
        reach, last = self.planes[key].neighbours, self._last[patients, None]
        near = numbers[:, None] + np.arange(-reach, reach + 1)
        return np.minimum(np.maximum(near, 0), last) if reach else near

    def batch(self, rows: Rows, fill: Callable[[Wanted], None]) -> Arrays:
        owners, numbers, arrays = self.owner[rows.index], self.number[rows.index], {}
        for key, plane in self.planes.items():
            arrays[key], places = rows.room(key, self.shapes[key], plane.dtype)
            fill(Wanted(key, owners, self.around(owners, numbers, key), arrays[key], places))
        return {**arrays, **self.patient_fields(owners), "slice": numbers}

    def place(self, wanted: Wanted, slices: Iterable[np.ndarray]) -> None:
        """Pads or crops `slices`, which has each row's neighbours in turn, into the batch."""
        plane = self.planes[wanted.key]
        starts = range(0, wanted.array.shape[-1], plane.channels)
        targets = (
            wanted.array[row, ..., at : at + plane.channels]
            for row, at in itertools.product(wanted.places, starts)
        )
        for target, values in zip(targets, slices, strict=True):
            if values.shape == target.shape:
                target[...] = values
            else:
                source, where = geometry.centred(values.shape[:2], target.shape[:2])
                target[...] = plane.fill
                target[where] = values[source]


class CachedSlices(SliceSource, ThreadedSource):
    """Reads each slice by itself from the cache, so any order is as cheap."""

    def __init__(self, stacks: Sequence[Stacks], batch_size: int, *examples: Any) -> None:
        super().__init__(*examples)
        self.stacks, self.workers = stacks, min(self.workers, 4)
        self.paces = [Pace() for _ in self.planes]
        size = sum(math.prod(self.shapes[key]) * p.dtype.itemsize for key, p in self.planes.items())
        self.rows_per_read = min(_BLOCK_BYTES // size, _BLOCK_STEPS * batch_size)

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        with ExitStack() as stack:
            readers = {
                key: stack.enter_context(self._reader(key, pace))
                for key, pace in zip(self.planes, self.paces, strict=True)
            }
            yield lambda rows: self.batch(rows, lambda wanted: readers[wanted.key](wanted))

    @contextmanager
    def _reader(self, key: str, pace: Pace) -> Iterator[Callable[[Wanted], None]]:
        stored: list[Stored] = [stacks[key] for stacks in self.stacks]
        target = self.shapes[key], self.planes[key].dtype
        fits = np.array([(own.shape[1:], own.dtype) == target for own in stored])
        as_bytes = np.array([(own.shape[1:], own.dtype) == (target[0], np.uint8) for own in stored])

        def fill(wanted: Wanted) -> None:
            file = wanted.owners.repeat(wanted.numbers.shape[1])
            size, plane = reader.sizes[file], wanted.numbers.ravel()
            if fits[file].all():
                flat = wanted.array.reshape(-1).view(np.uint8)
                reader.planes(file, plane, Part(flat, size * wanted.places, size))
                return
            flat, starts = scratch((size.sum(),), np.dtype(np.uint8)), size.cumsum() - size
            reader.planes(file, plane, Part(flat, starts, size))
            if as_bytes[file].all():
                rows = slice(None) if isinstance(wanted.places, range) else wanted.places
                wanted.array[rows] = flat.reshape(-1, *target[0])
                return
            pairs = zip(map(stored.__getitem__, file.tolist()), starts.tolist(), strict=True)
            self.place(wanted, (np.ndarray(s.shape[1:], s.dtype, flat, at) for s, at in pairs))

        with closing(StoredReader(stored, pace)) as reader:
            yield fill


class LoadedSlices(SliceSource):
    """Loads a patient once for all its slices.

    Args:
        load: Loads a patient's wanted slices for an epoch. Its result gives them, by key.
    """

    def __init__(
        self,
        load: Callable[[int, Arrays, int], Callable[[], Stacks]],
        plan: lanes.LanePlan,
        *examples: Any,
    ) -> None:
        super().__init__(*examples)
        self.load, self.plan = load, plan

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        def batch(rows: Rows, held: Mapping[int, Stacks]) -> Block:
            return self.batch(rows, partial(self._copy, held))

        return lanes.batches(requests, self.plan, self.cohort, self._fetch, batch)

    def _copy(self, held: Mapping[int, Stacks], wanted: Wanted) -> None:
        rows = zip(wanted.owners.tolist(), wanted.numbers.tolist(), strict=True)
        self.place(wanted, (held[owner][wanted.key][n] for owner, near in rows for n in near))

    def _fetch(self, visit: lanes.Visit, _: np.ndarray) -> Callable[[], Stacks]:
        numbers = self.number[visit.examples]
        wanted = {key: np.unique(self.around(visit.patient, numbers, key)) for key in self.planes}
        return self.load(visit.patient, wanted, visit.epoch)
