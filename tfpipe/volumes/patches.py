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
from tfpipe.core.requests import Cut, InScan, Rows
from tfpipe.core.source import Field, ThreadedSource
from tfpipe.errors import DataError
from tfpipe.imaging.patients import BLOCK, Patient, box_reader
from tfpipe.imaging.volume import Chunks, Fetch, Triple, sides, whole_box
from tfpipe.parallel import thread_pool
from tfpipe.plan import lanes
from tfpipe.plan.randomness import uniform
from tfpipe.storage.read_concurrency import ReadTimings
from tfpipe.volumes import source
from tfpipe.volumes.cached import CachedArray, CacheReader
from tfpipe.volumes.cohort import Cohort
from tfpipe.volumes.source import PatientSource

Write = Callable[[np.ndarray], None]  # fills an array with one key's voxels
Patch = tuple[np.ndarray, Mapping[str, Write]]  # its corner, and its voxels

_FEWEST_CANDIDATES, _MOST_CANDIDATES = 2**13, 2**18  # candidates of a class, by the scan's size
_MOST_CLASSES = 1024
_ANNOTATED = (2**31, 0)  # in place of a channel and a label. It sorts last.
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

    cuts_patches = True

    def __init__(self, cohort: Cohort, sampling: PatchSampling) -> None:
        owner = np.repeat(np.arange(len(cohort.patients)), sampling.per_patient)
        voxels = {k: Field((*sampling.size, n), dtype) for k, (n, dtype) in cohort.kinds().items()}
        super().__init__(cohort, owner, voxels, {"corner": Field((3,), np.int64)})
        self.sampling = sampling
        self.unit = "patches"
        self.note_preparation(sampling.size, sampling.pad_value)

    def patches(
        self, rows: Rows, readers: Sequence[Mapping[str, Fetch]], candidates: Sequence[Any]
    ) -> list[Patch]:
        """Draws the rows' patches, and reads no voxels yet. Each row has its patient's readers."""
        cutter = rows.cutter
        cuts = cutter.draw(rows.transform_bits, self.spacings(rows.index)) if cutter else []
        patches: list[Patch] = []
        for row, draw in enumerate(_patch_draws(rows.bits)):
            example = int(rows.index[row])
            shape = self.cohort.patients[self.owner[example]].grid.shape
            corner = self._corner(example, shape, draw, candidates[row])
            voxels: dict[str, Write] = {}
            for key, read in readers[row].items():
                write = cuts[row] if cutter and key in cutter.names else self._write_upright
                voxels[key] = partial(_call_with, write, key, InScan(read, shape, corner))
            patches.append((corner, voxels))
        return patches

    def _corner(self, example: int, shape: Triple, draw: np.ndarray, candidates: Any) -> np.ndarray:
        """A patch's first voxel. With a label to ignore, the last row of candidates lacks it."""
        sampling = self.sampling
        last = np.maximum(np.subtract(shape, sampling.size), 0)
        kinds = 0 if candidates is None else candidates.shape[0]
        has_annotated = kinds and self.cohort.treatments[str(sampling.mask)].ignore is not None
        classes = kinds - bool(has_annotated)
        # Stratified: each of a patient's patches draws from its own part of 0 to 1.
        count = sampling.per_patient
        if classes and (example % count + draw[3]) / count < sampling.foreground:
            kind = int(draw[0] * classes)
        elif has_annotated:
            kind = classes
        else:
            return (draw[:3] * (last + 1)).astype(np.int64)
        centre = np.unravel_index(candidates[kind, int(draw[1] * candidates.shape[1])], shape)
        return np.clip(np.subtract(centre, np.floor_divide(sampling.size, 2)), 0, last)

    def _write_upright(self, out: np.ndarray, key: str, scan: InScan) -> None:
        sides = zip(scan.corner.tolist(), self.sampling.size, scan.shape, strict=True)
        values = scan.read(tuple(slice(first, min(first + side, n)) for first, side, n in sides))
        if values.shape != out.shape:
            out[...] = self.sampling.pad_value if self.cohort.treatments[key].kind == "image" else 0
        _copy(values, out[whole_box(values.shape)])

    def field_for(self, rows: Rows, key: str) -> Any:
        field = self.fields[key]
        if rows.cutter and key in rows.cutter.names:
            return Field((*rows.cutter.size, field.shape[-1]), field.dtype)
        return field

    def batch(self, rows: Rows, patches: Sequence[Patch], each: Any = map) -> Block:
        """`each` is `map`, or that of a pool of threads."""
        arrays = {}
        for key in self.cohort.treatments:
            field = self.field_for(rows, key)
            arrays[key], places = rows.room(key, field.shape, field.dtype)
            writes = [voxels[key] for _, voxels in patches]
            list(each(lambda write, out: write(out), writes, map(arrays[key].__getitem__, places)))
        corners = np.stack([corner for corner, _ in patches])
        return {**arrays, **self.patient_fields(self.owner[rows.index]), "corner": corners}


def _call_with(write: Cut, key: str, scan: InScan, out: np.ndarray) -> None:
    write(out, key, scan)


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

        def read_block(rows: Rows) -> Block:
            owners = self.owner[rows.index].tolist()
            readers = [{k: bound(volume) for k, volume in self.volumes[n].items()} for n in owners]
            arrays = (self.candidates[n] for n in owners)
            tables = [array and _CachedCandidates(array.shape, bound(array)) for array in arrays]
            return self.batch(rows, self.patches(rows, readers, tables))

        with closing(CacheReader(stored, self.read_timings[0])) as opened:
            yield read_block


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
            patches = [held[self.owner[row[0]]][row] for row in wanted]
            # The patches of a scan that is kept whole are resampled only now.
            return self.batch(rows, patches, threads.map if rows.cutter else map)

        with thread_pool(self.workers, "volumes") as threads:
            yield from source.read_in_lanes(requests, self.plan, self.cohort, self._visit, batch)

    def _visit(self, visit: source.Visit, rows: Rows) -> Callable[[], dict[tuple[int, int], Patch]]:
        patient = self.cohort.patients[visit.patient]
        sampling = self.sampling
        treatments = self.cohort.treatments
        readers = {key: box_reader(patient, key, treatments[key]) for key in treatments}
        candidates = None
        if sampling.mask:
            candidates = centre_candidates(
                readers[sampling.mask], patient, sampling.mask, treatments[sampling.mask].ignore
            )
        count = len(rows.index)
        few = count * math.prod(sampling.size) < math.prod(patient.grid.shape)
        if not few:  # transpose the scan once, on this thread, and not each patch later
            whole = whole_box(patient.grid.shape)
            readers = {key: _copied(read(whole)).__getitem__ for key, read in readers.items()}
        patches = self.patches(rows, [readers] * count, [candidates] * count)
        if few:
            fields = {key: self.field_for(rows, key) for key in readers}
            for key, read in readers.items():
                if not (rows.cutter or patient.in_parts(key)):  # a mask may be in bytes already
                    fields[key] = Field(fields[key].shape, read(whole_box((1, 1, 1))).dtype)
            patches = [
                (corner, {key: _kept(write, fields[key]) for key, write in voxels.items()})
                for corner, voxels in patches
            ]
        names = zip(rows.index.tolist(), rows.bits.tolist(), strict=True)
        return partial(dict, zip(names, patches, strict=True))


def _copied(view: np.ndarray) -> np.ndarray:
    """A copy in the batch's axis order, which lets the scan as it was read be freed."""
    values = np.empty(view.shape, view.dtype)
    _copy(view, values)
    return values


def _kept(write: Write, field: Any) -> Write:
    """Makes a patch now, so that its scan can be freed. Most masks fit into bytes."""
    values = np.empty(field.shape, field.dtype)
    write(values)
    if values.dtype.kind == "i" and values.view(np.uint32).max() < 256:
        values = values.astype(np.uint8)
    return partial(np.copyto, src=values)


def centre_candidates(mask: Fetch, patient: Patient, key: str, ignore: int | None) -> np.ndarray:
    """For each class in the scan, a row of its voxels' flat indices, evenly spread over them all.

    A class is a label above 0 in one channel. In a soft mask, it is the values from 0.5 up. With
    a label to `ignore`, a last row is spread over all voxels that don't have it.
    """
    shape = patient.grid.shape
    blocks = Chunks(shape, BLOCK)

    @functools.lru_cache(1)
    def labelled(number: int) -> dict[tuple[int, int], np.ndarray]:
        by_class: dict[tuple[int, int], np.ndarray] = {}
        for channel, block in enumerate(mask(blocks[number]).T):  # most files have x fastest
            flat = np.ascontiguousarray(block >= 0.5 if block.dtype.kind == "f" else block).ravel()
            is_labelled = flat > 0
            if ignore is not None:
                is_labelled &= flat != ignore
            if ignore is not None and channel == 0:
                annotated = np.flatnonzero(flat != ignore)
                if annotated.size:
                    by_class[_ANNOTATED] = annotated
            voxels = np.flatnonzero(is_labelled)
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
                f"Patient {patient.name}: {key!r} has over {_MOST_CLASSES:,} classes, too many for "
                "foreground=. If they number objects, give a mask of their classes."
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
