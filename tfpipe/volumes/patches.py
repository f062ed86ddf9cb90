"""Patches of scans as a source: read in place, or cut from patients that are loaded in turn."""

import functools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfpipe.core.blocks import Block
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field, ThreadedSource
from tfpipe.errors import DataError
from tfpipe.imaging.patients import BLOCK, box_reader
from tfpipe.imaging.volume import Chunks, Fetch, Triple, sides, whole_box
from tfpipe.plan import lanes
from tfpipe.plan.randomness import uniform
from tfpipe.storage.read_concurrency import ReadTimings
from tfpipe.volumes import source
from tfpipe.volumes.cached import CachedArray, CacheReader
from tfpipe.volumes.cohort import Cohort
from tfpipe.volumes.source import PatientSource

Patch = tuple[np.ndarray, Mapping[str, Callable[[], np.ndarray]]]  # its corner, and its voxels

_FEWEST_CANDIDATES, _MOST_CANDIDATES = 2**13, 2**18  # candidates of a class, by the scan's size
_MOST_CLASSES = 1024
_PATCH = 6  # the number of this random stream, beside the plan's; changing it moves all patches


@dataclass(frozen=True)
class PatchSampling:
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

    def __init__(self, cohort: Cohort, sampling: PatchSampling) -> None:
        owner = np.repeat(np.arange(len(cohort.patients)), sampling.per_patient)
        voxels = {k: Field((*sampling.size, n), dtype) for k, (n, dtype) in cohort.kinds().items()}
        super().__init__(cohort, owner, voxels, {"corner": Field((3,), np.int64)})
        self.sampling = sampling
        self.unit = "patches"
        self.note_preparation(sampling.size, sampling.pad_value)

    def patch(
        self, example: int, draw: np.ndarray, readers: Mapping[str, Fetch], candidates: Any
    ) -> Patch:
        size = self.sampling.size
        count = self.sampling.per_patient
        shape = self.cohort.patients[self.owner[example]].grid.shape
        # Stratified: each of a patient's patches draws from its own part of 0 to 1.
        labelled = (example % count + draw[3]) / count < self.sampling.foreground
        corner = _patch_corner(shape, size, draw, candidates if labelled else None)
        sides = zip(corner.tolist(), size, shape, strict=True)
        box = tuple(slice(first, min(first + side, n)) for first, side, n in sides)
        return corner, {key: partial(read, box) for key, read in readers.items()}

    def batch(self, rows: Rows, patches: Sequence[Patch]) -> Block:
        arrays = {}
        for key, treatment in self.cohort.treatments.items():
            field: Any = self.fields[key]
            arrays[key], places = rows.room(key, field.shape, field.dtype)
            for place, (_, voxels) in zip(places, patches, strict=True):
                values = voxels[key]()
                target = arrays[key][place]
                if values.shape != target.shape:
                    target[...] = self.sampling.pad_value if treatment.kind == "image" else 0
                _copy(values, target[whole_box(values.shape)])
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
        candidates: Each patient's candidates for centres.
    """

    def __init__(
        self,
        cohort: Cohort,
        sampling: PatchSampling,
        volumes: Sequence[Mapping[str, CachedArray | Fetch]],
        candidates: Sequence[CachedArray | None],
    ) -> None:
        super().__init__(cohort, sampling)
        self.volumes = volumes
        self.candidates = candidates
        self.read_timings = [ReadTimings()]

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        everything = [
            *self.candidates,
            *(volume for volume_of in self.volumes for volume in volume_of.values()),
        ]
        stored = list(
            {array.file: array for array in everything if isinstance(array, CachedArray)}.values()
        )
        number = {array.file: place for place, array in enumerate(stored)}

        def bound(volume: CachedArray | Fetch) -> Fetch:
            if not isinstance(volume, CachedArray):
                return volume
            return partial(opened.box, number[volume.file])

        def patch(example: int, draw: np.ndarray) -> Patch:
            patient = self.owner[example]
            readers = {key: bound(volume_of) for key, volume_of in self.volumes[patient].items()}
            candidates = self.candidates[patient]
            table = candidates and _CachedCandidates(candidates.shape, bound(candidates))
            return self.patch(example, draw, readers, table)

        with closing(CacheReader(stored, self.read_timings[0])) as opened:
            yield lambda rows: self.batch(
                rows, list(map(patch, rows.index.tolist(), _patch_draws(rows.bits)))
            )


@dataclass(frozen=True)
class _CachedCandidates:
    """Stored candidates, of which one is read at a time."""

    shape: tuple[int, ...]
    read: Fetch

    def __getitem__(self, place: tuple[int, ...]) -> int:
        return self.read(tuple(slice(index, index + 1) for index in place)).item()


class LoadedPatches(PatchSource):
    """Loads a patient once for all its patches, and keeps the smaller of those and the scan."""

    def __init__(self, cohort: Cohort, sampling: PatchSampling, plan: lanes.LanePlan) -> None:
        super().__init__(cohort, sampling)
        self.plan = plan

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        def batch(rows: Rows, held: Mapping[int, Any]) -> Block:
            wanted = zip(rows.index.tolist(), rows.bits.tolist(), strict=True)
            return self.batch(rows, [held[self.owner[row[0]]][row] for row in wanted])

        return source.read_in_lanes(requests, self.plan, self.cohort, self._visit, batch)

    def _visit(
        self, visit: source.Visit, bits: np.ndarray
    ) -> Callable[[], dict[tuple[int, int], Patch]]:
        patient = self.cohort.patients[visit.patient]
        sampling = self.sampling
        readers = {
            key: box_reader(patient, key, treatment)
            for key, treatment in self.cohort.treatments.items()
        }
        candidates = None
        if sampling.mask:
            name = f"Patient {patient.name}: {sampling.mask!r}"
            candidates = centre_candidates(readers[sampling.mask], patient.grid.shape, name)
        few = len(bits) * math.prod(sampling.size) < math.prod(patient.grid.shape)
        if not few:  # transpose the scan once, on this thread, and not each patch later
            whole = whole_box(patient.grid.shape)
            readers = {key: _copied(read(whole))().__getitem__ for key, read in readers.items()}
        patches: dict[tuple[int, int], Patch] = {}
        rows = zip(visit.examples.tolist(), bits.tolist(), strict=True)
        for row, draw in zip(rows, _patch_draws(bits), strict=True):
            corner, voxels = self.patch(row[0], draw, readers, candidates)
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


def centre_candidates(mask: Fetch, shape: Triple, name: str) -> np.ndarray:
    """For each class in the scan, a row of its voxels' flat indices, evenly spread over them all.

    A class is a label above 0 in one channel. In a soft mask, it is the values from 0.5 up.
    """
    blocks = Chunks(shape, BLOCK)

    @functools.lru_cache(1)
    def labelled(number: int) -> dict[tuple[int, int], np.ndarray]:
        by_class: dict[tuple[int, int], np.ndarray] = {}
        for channel, block in enumerate(mask(blocks[number]).T):  # most files have x fastest
            flat = np.ascontiguousarray(block >= 0.5 if block.dtype.kind == "f" else block).ravel()
            voxels = np.flatnonzero(flat > 0)
            voxels = voxels[np.argsort(flat[voxels], kind="stable")]
            cuts = np.flatnonzero(np.diff(flat[voxels])) + 1
            by_class |= {
                (channel, int(flat[picked[0]])): picked
                for picked in np.split(voxels, cuts)
                if len(picked)
            }
        return by_class

    counts: dict[tuple[int, int], int] = {}
    for number in range(len(blocks)):
        counts |= {
            kind: counts.get(kind, 0) + len(voxels) for kind, voxels in labelled(number).items()
        }
        if len(counts) > _MOST_CLASSES:
            raise DataError(
                f"{name} has over {_MOST_CLASSES:,} classes, too many for foreground=. If they "
                "number objects, give a mask of their classes."
            )
    kept = min(max(math.prod(shape) >> 14, _FEWEST_CANDIDATES), _MOST_CANDIDATES)
    ranks = {kind: (np.arange(kept) + 0.5) * (counts[kind] / kept) // 1 for kind in sorted(counts)}
    chosen: dict[tuple[int, int], list[np.ndarray]] = {kind: [] for kind in ranks}
    for number, box in enumerate(blocks):
        for kind, voxels in labelled(number).items():
            picked = ranks[kind][(ranks[kind] >= 0) & (ranks[kind] < len(voxels))].astype(np.int64)
            ranks[kind] -= len(voxels)
            places = zip(np.unravel_index(voxels[picked], sides(box), "F"), box, strict=True)
            chosen[kind].append(np.ravel_multi_index([i + part.start for i, part in places], shape))
    rows = [np.concatenate(parts) for parts in chosen.values()]
    return np.array(rows, np.int64).reshape(-1, kept)


def _patch_draws(bits: np.ndarray) -> np.ndarray:
    """Four numbers from 0 to 1 for each row."""
    return np.stack([uniform(bits, _PATCH, number) for number in range(4)], axis=1)


def _patch_corner(
    shape: Triple, size: Triple, draw: np.ndarray, candidates: np.ndarray | None
) -> np.ndarray:
    """A patch's first voxel. It is centred on one of the `candidates`, if there are any."""
    last = np.maximum(np.subtract(shape, size), 0)
    if candidates is None or not candidates.shape[0]:
        return (draw[:3] * (last + 1)).astype(np.int64)
    centre = np.unravel_index(
        candidates[tuple((draw[:2] * candidates.shape).astype(int).tolist())], shape
    )
    return np.clip(np.subtract(centre, np.floor_divide(size, 2)), 0, last)
