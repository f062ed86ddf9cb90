"""Slices of scans as a source: read from the cache, or from patients that are held in memory."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays, Block
from tfpipe.parallel import threaded
from tfpipe.plan import Rows
from tfpipe.source import Field, Source, ThreadedSource
from tfpipe.tables import columns
from tfpipe.volumes import geometry, lanes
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
        self.fields = fields | {"patient": Field((), object), "slice": Field((), np.int64)}

    def __len__(self) -> int:
        return len(self.owner)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        names = columns.from_texts([patient.name for patient in self.patients])
        others = [(k, columns.from_cells(k, cells)[self.owner]) for k, cells in self.table.items()]
        return columns.named([("patient", names[self.owner]), ("slice", self.number), *others])

    def around(self, patient: int, numbers: np.ndarray, key: str) -> np.ndarray:
        """Each slice and its neighbours. At a scan's end, the last slice is repeated."""
        reach, count = self.planes[key].neighbours, self.patients[patient].grid.shape[self.axis]
        return np.clip(numbers[:, None] + np.arange(-reach, reach + 1), 0, count - 1)

    def batch(self, rows: Rows, stacks: Mapping[int, Stacks] | Sequence[Stacks]) -> Arrays:
        owners, numbers, arrays = self.owner[rows.index].tolist(), self.number[rows.index], {}
        for key, plane in self.planes.items():
            arrays[key], places = rows.room(key, self.shapes[key], plane.dtype)
        for row, owner, number in zip(places, owners, numbers.tolist(), strict=True):
            last = self.patients[owner].grid.shape[self.axis] - 1
            for key, plane in self.planes.items():
                target, width, reach = arrays[key][row], plane.channels, plane.neighbours
                for at, near in enumerate(range(number - reach, number + reach + 1)):
                    part = target[..., at * width : (at + 1) * width]
                    _place(stacks[owner][key], min(max(near, 0), last), part, plane.fill)
        names = np.array([self.patients[owner].name.encode() for owner in owners], object)
        return {**arrays, "patient": names, "slice": numbers}


def _place(stack: Any, number: int, target: np.ndarray, fill: float) -> None:
    if isinstance(stack, Stored) and stack.fits(target):
        stack.read(number, target)
    elif (plane := stack[number]).shape == target.shape:
        target[...] = plane
    else:
        source, where = geometry.centred(plane.shape[:2], target.shape[:2])
        target[...] = fill
        target[where] = plane[source]


@dataclass
class CachedSlices(SliceSource, ThreadedSource):
    """Any slice is as cheap to read as another."""

    stacks: Sequence[Stacks] = field(repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.workers = min(self.workers, 4)

    def open(self) -> Callable[[Rows], Block]:
        return lambda rows: self.batch(rows, self.stacks)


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
                    batch = self.batch(rows, held)
                    held = {patient: held[patient] for patient in held if until[patient] > step}
                    yield batch

    def _fetch(self, visit: lanes.Visit) -> Stacks:
        numbers = self.number[visit.examples]
        wanted = {key: np.unique(self.around(visit.patient, numbers, key)) for key in self.planes}
        return self.load(visit.patient, wanted)
