"""Patches of scans as a source: read in place, or cut from patients that are loaded in turn."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfpipe.blocks import Block
from tfpipe.imaging.volume import Fetch, Triple, all_of
from tfpipe.plan import Rows
from tfpipe.source import Field, ThreadedSource
from tfpipe.storage.pace import Pace
from tfpipe.volumes import centres, lanes
from tfpipe.volumes.cohort import Cohort
from tfpipe.volumes.patients import reader
from tfpipe.volumes.source import PatientSource
from tfpipe.volumes.stored import Stored
from tfpipe.volumes.stored_reading import StoredReader

Patch = tuple[np.ndarray, Mapping[str, Callable[[], np.ndarray]]]  # its corner, and its voxels


@dataclass(frozen=True)
class Sampling:
    """How patches are drawn.

    Attributes:
        mask: The key whose labels the share `foreground` of the patches is centred on.
    """

    size: Triple
    per_patient: int
    foreground: float
    mask: str | None
    pad_value: float


class PatchSource(PatientSource):
    """Places patches and makes batches of them. Subclasses add the reading."""

    def __init__(self, cohort: Cohort, sampling: Sampling) -> None:
        owner = np.repeat(np.arange(len(cohort.people)), sampling.per_patient)
        voxels = {k: Field((*sampling.size, n), dtype) for k, (n, dtype) in cohort.kinds().items()}
        super().__init__(cohort, owner, voxels, {"corner": Field((3,), np.int64)})
        self.sampling, self.unit = sampling, "patches"
        self.note_preparation(sampling.size, sampling.pad_value)

    def patch(
        self, example: int, draw: np.ndarray, readers: Mapping[str, Fetch], among: Any
    ) -> Patch:
        size, count = self.sampling.size, self.sampling.per_patient
        shape = self.cohort.people[self.owner[example]].grid.shape
        # Stratified: each of a patient's patches draws from its own part of 0 to 1.
        labelled = (example % count + draw[3]) / count < self.sampling.foreground
        corner = centres.corner(shape, size, draw, among if labelled else None)
        sides = zip(corner.tolist(), size, shape, strict=True)
        box = tuple(slice(first, min(first + side, n)) for first, side, n in sides)
        return corner, {key: partial(read, box) for key, read in readers.items()}

    def batch(self, rows: Rows, patches: Sequence[Patch]) -> Block:
        arrays = {}
        for key, how in self.cohort.how.items():
            field: Any = self.fields[key]
            arrays[key], places = rows.room(key, field.shape, field.dtype)
            for place, (_, voxels) in zip(places, patches, strict=True):
                values, target = voxels[key](), arrays[key][place]
                if values.shape != target.shape:
                    target[...] = self.sampling.pad_value if how.kind == "image" else 0
                _copy(values, target[all_of(values.shape)])
        corners = np.stack([corner for corner, _ in patches])
        return {**arrays, **self.patient_fields(self.owner[rows.index]), "corner": corners}


def _copy(values: np.ndarray, target: np.ndarray) -> None:
    if abs(values.strides[0]) >= abs(values.strides[2]) or values.size < 2**16:
        target[...] = values
        return
    # This copy transposes. A few planes at a time stay in the processor's cache.
    for plane in range(0, values.shape[1], 4):
        target[:, plane : plane + 4] = values[:, plane : plane + 4]


class DirectPatches(PatchSource, ThreadedSource):
    """Reads each patch by itself, from the cache or a store, so any order is as cheap.

    Args:
        volumes: For each patient and key, its file in the cache or a reader of its store.
        among: Each patient's candidates for centres.
    """

    def __init__(
        self,
        cohort: Cohort,
        sampling: Sampling,
        volumes: Sequence[Mapping[str, Stored | Fetch]],
        among: Sequence[Stored | None],
    ) -> None:
        super().__init__(cohort, sampling)
        self.volumes, self.among, self.paces = volumes, among, [Pace()]

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        everything = [*self.among, *(volume for own in self.volumes for volume in own.values())]
        stored = list({each.file: each for each in everything if isinstance(each, Stored)}.values())
        number = {each.file: place for place, each in enumerate(stored)}

        def bound(volume: Stored | Fetch) -> Fetch:
            if not isinstance(volume, Stored):
                return volume
            return partial(opened.box, number[volume.file])

        def patch(example: int, draw: np.ndarray) -> Patch:
            patient = self.owner[example]
            readers = {key: bound(own) for key, own in self.volumes[patient].items()}
            among = self.among[patient]
            table = among and _Table(among.shape, bound(among))
            return self.patch(example, draw, readers, table)

        with closing(StoredReader(stored, self.paces[0])) as opened:
            yield lambda rows: self.batch(
                rows, list(map(patch, rows.index.tolist(), centres.draws(rows.bits)))
            )


@dataclass(frozen=True)
class _Table:
    """Stored candidates, of which one is read at a time."""

    shape: tuple[int, ...]
    read: Fetch

    def __getitem__(self, place: tuple[int, ...]) -> int:
        return self.read(tuple(slice(at, at + 1) for at in place)).item()


class LoadedPatches(PatchSource):
    """Loads a patient once for all its patches, and keeps the smaller of those and the scan."""

    def __init__(self, cohort: Cohort, sampling: Sampling, plan: lanes.LanePlan) -> None:
        super().__init__(cohort, sampling)
        self.plan = plan

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        def batch(rows: Rows, held: Mapping[int, Any]) -> Block:
            wanted = zip(rows.index.tolist(), rows.bits.tolist(), strict=True)
            return self.batch(rows, [held[self.owner[row[0]]][row] for row in wanted])

        return lanes.batches(requests, self.plan, self.cohort, self._visit, batch)

    def _visit(
        self, visit: lanes.Visit, bits: np.ndarray
    ) -> Callable[[], dict[tuple[int, int], Patch]]:
        patient, sampling = self.cohort.people[visit.patient], self.sampling
        readers = {key: reader(patient, key, how) for key, how in self.cohort.how.items()}
        among = None
        if sampling.mask:
            name = f"Patient {patient.name}: {sampling.mask!r}"
            among = centres.candidates(readers[sampling.mask], patient.grid.shape, name)
        few = len(bits) * math.prod(sampling.size) < math.prod(patient.grid.shape)
        if not few:  # transpose the scan once, on this thread, and not each patch later
            whole = all_of(patient.grid.shape)
            readers = {key: _copied(read(whole))().__getitem__ for key, read in readers.items()}
        patches: dict[tuple[int, int], Patch] = {}
        rows = zip(visit.examples.tolist(), bits.tolist(), strict=True)
        for row, draw in zip(rows, centres.draws(bits), strict=True):
            corner, voxels = self.patch(row[0], draw, readers, among)
            patches[row] = (
                corner,
                {key: _copied(read()) if few else read for key, read in voxels.items()},
            )
        return lambda: patches


def _copied(view: np.ndarray) -> Callable[[], np.ndarray]:
    """A copy in the batch's axis order, which lets the scan as it was read be freed."""
    values = np.empty(view.shape, view.dtype)
    _copy(view, values)
    return lambda: values
