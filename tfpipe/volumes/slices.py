"""Slices of scans as a source: read from the cache, or from patients that are held in memory."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tfpipe.blocks import Arrays, Block
from tfpipe.imaging import geometry
from tfpipe.parallel import threaded
from tfpipe.plan import Rows
from tfpipe.source import Field, Source, ThreadedSource
from tfpipe.storage.pace import Pace
from tfpipe.storage.ranges import OpenFiles, Part
from tfpipe.tables import columns
from tfpipe.volumes import lanes
from tfpipe.volumes.patients import Patient
from tfpipe.volumes.stored import Stored

Stacks = Mapping[str, Any]  # for each key, something that gives a slice for its number


@dataclass(frozen=True)
class Plane:
    """One key's slices."""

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


@dataclass
class SliceSource(Source):
    """Subclasses add `read`.

    Attributes:
        owner, number: Each example's patient and slice.
        table: The manifest's other columns, with a cell for each patient.
    """

    patients: Sequence[Patient]
    owner: np.ndarray
    number: np.ndarray
    axis: int
    size: tuple[int, ...]
    planes: dict[str, Plane]
    table: Mapping[str, list[str]]
    workers: int

    def __post_init__(self) -> None:
        self.unit, self.rows_per_read = "slices", 1
        self.shapes = {
            key: (*self.size, plane.channels * (2 * plane.neighbours + 1))
            for key, plane in self.planes.items()
        }
        fields = {key: Field(self.shapes[key], plane.dtype) for key, plane in self.planes.items()}
        self._last = np.array([patient.grid.shape[self.axis] - 1 for patient in self.patients])
        self._names = np.array([patient.name.encode() for patient in self.patients], object)
        self.fields = fields | {"patient": Field((), object), "slice": Field((), np.int64)}

    def __len__(self) -> int:
        return len(self.owner)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        names = columns.from_texts([patient.name for patient in self.patients])
        others = [(k, columns.from_cells(k, cells)[self.owner]) for k, cells in self.table.items()]
        return columns.named([("patient", names[self.owner]), ("slice", self.number), *others])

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
        return {**arrays, "patient": self._names[owners], "slice": numbers}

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


@dataclass
class CachedSlices(SliceSource, ThreadedSource):
    """Any slice is as cheap to read as another."""

    stacks: Sequence[Stacks] = field(repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.workers, self.paces = min(self.workers, 4), [Pace() for _ in self.planes]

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
        offsets = np.array([own.offset for own in stored])
        sizes = np.array([math.prod(own.shape[1:]) * own.dtype.itemsize for own in stored])
        target = self.shapes[key], self.planes[key].dtype
        fits = np.array([(own.shape[1:], own.dtype) == target for own in stored])

        def fill(wanted: Wanted) -> None:
            file = wanted.owners.repeat(wanted.numbers.shape[1])
            size = sizes[file]
            offset = offsets[file] + size * wanted.numbers.ravel()
            if fits[file].all():
                flat = wanted.array.reshape(-1).view(np.uint8)
                opened.read(file, offset, [Part(flat, size * wanted.places, size)])
                return
            flat, starts = np.empty(size.sum(), np.uint8), size.cumsum() - size
            opened.read(file, offset, [Part(flat, starts, size)])
            pairs = zip(map(stored.__getitem__, file.tolist()), starts.tolist(), strict=True)
            self.place(wanted, (np.ndarray(s.shape[1:], s.dtype, flat, at) for s, at in pairs))

        with closing(OpenFiles([own.file for own in stored], pace)) as opened:
            yield fill


@dataclass
class LoadedSlices(SliceSource):
    """Holds each patient from its first step to its last, while the next `depth` are loaded.

    Attributes:
        load: Gives a patient's wanted slices, by key.
        gap: The steps for which an unused patient is kept.
    """

    load: Callable[[int, Arrays], Stacks]
    gap: int
    depth: int

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        def epochs() -> Iterator[tuple[list[Rows], list[lanes.Visit]]]:
            for _, group in itertools.groupby(requests, lambda rows: rows.epoch):
                steps = list(group)
                yield steps, lanes.visits([rows.index for rows in steps], self.owner, self.gap)

        now, later = itertools.tee(epochs())
        coming = (visit for _, visits in later for visit in visits)
        loading = threaded(self._fetch, coming, self.workers, depth=self.depth, name="volumes")
        with closing(loading) as loaded:
            for steps, visits in now:
                waiting = visits[::-1]
                held: dict[int, Stacks] = {}
                until: dict[int, int] = {}
                for step, rows in enumerate(steps):
                    while waiting and waiting[-1].first == step:
                        visit = waiting.pop()
                        held[visit.patient], until[visit.patient] = next(loaded), visit.last
                    batch = self.batch(rows, partial(self._copy, held))
                    held = {patient: held[patient] for patient in held if until[patient] > step}
                    yield batch

    def _copy(self, held: Mapping[int, Stacks], wanted: Wanted) -> None:
        rows = zip(wanted.owners.tolist(), wanted.numbers.tolist(), strict=True)
        self.place(wanted, (held[owner][wanted.key][n] for owner, near in rows for n in near))

    def _fetch(self, visit: lanes.Visit) -> Stacks:
        numbers = self.number[visit.examples]
        wanted = {key: np.unique(self.around(visit.patient, numbers, key)) for key in self.planes}
        return self.load(visit.patient, wanted)
