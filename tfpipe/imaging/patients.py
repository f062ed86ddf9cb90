"""A patient's scans, checked against one another and loaded onto one grid."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np

from tfpipe.console import progress
from tfpipe.distributed.shared_work import divide_list
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, StorageError, as_data_error, indented_lines
from tfpipe.imaging import geometry, reading
from tfpipe.imaging.geometry import X_FIRST, Grid, Reorientation
from tfpipe.imaging.header import Header, check_held
from tfpipe.imaging.manifest import PatientFiles
from tfpipe.imaging.reading import on_grid_of
from tfpipe.imaging.values import Treatment, measure, treat
from tfpipe.imaging.volume import (
    Box,
    Chunks,
    Fetch,
    Volume,
    cropped_reader,
    describe_box,
    padded_reader,
    sides,
    whole_box,
)
from tfpipe.parallel import threaded_map
from tfpipe.storage import PathLike, cache
from tfpipe.storage.cache import Entry, Unwritable

LARGE = 2**28  # values in a scan, above which it is read in parts if its format allows
BLOCK = (256, 256, 256)  # the box that a pass over such a scan reads at a time
Spacing = Sequence[float | None]

A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class Scan:
    """One file of a patient. `turn` reorients it, and `resampled` means it's on another grid."""

    header: Header
    stored_grid: Grid
    turn: Reorientation
    resampled: bool

    @property
    def large(self) -> bool:
        return math.prod(self.header.shape) > LARGE

    @property
    def in_parts(self) -> bool:
        """Whether boxes are read from the file as they are needed."""
        cheap = self.header.content or (self.large and not self.header.whole)
        return bool(cheap) and not self.resampled


@dataclass(frozen=True)
class Patient:
    name: str
    scans: dict[str, list[Scan]]
    reference: Scan  # the first image, whose grid all share
    upright: Grid  # that grid, turned to RAS and perhaps cropped
    grid: Grid  # and at the pipeline's spacing
    crop: Box | None = None  # where `upright` lies in the whole scan

    @property
    def uncropped(self) -> Grid:
        return self.reference.turn.grid(self.reference.stored_grid)

    def within(self, crop: Box) -> "Patient":
        """The same patient, cut to that box. Call it before `at`."""
        if sides(crop) == self.upright.shape:
            return self
        grid = self.upright.within(crop)
        return replace(self, upright=grid, grid=grid, crop=crop)

    def each_scan(self, key: str, treatment: Treatment) -> Iterator[tuple[Scan, Treatment]]:
        """With the treatment of its own channels."""
        first = 0
        for scan in self.scans[key]:
            yield scan, treatment.of_channels(first, scan.header.shape[3])
            first += scan.header.shape[3]

    def stored_box(self, scan: Scan) -> Box:
        """The part of that file's x, y and z that is used."""
        if self.crop is None or scan.resampled:
            return whole_box(scan.stored_grid.shape)
        return scan.turn.old_box(self.crop, scan.stored_grid.shape)

    def slice_shape(self, axis: int) -> tuple[int, ...]:
        return self.grid.shape[:axis] + self.grid.shape[axis + 1 :]

    def channels(self, key: str) -> int:
        return sum(scan.header.shape[3] for scan in self.scans[key])

    def in_parts(self, key: str) -> bool:
        return all(scan.in_parts for scan in self.scans[key])

    def voxel_size(self) -> np.ndarray:
        """In millimetres along X, Y and Z. Raises `DataError` if the first image states none."""
        if self.reference.header.placed is None:
            raise DataError(
                f"Patient {self.name}: {self.reference.header.name} states no voxel size, which "
                "spacing= needs. Save it as NIfTI or Zarr with one: tfpipe infer --voxel-size."
            )
        return self.upright.spacing

    def at(self, spacing: Spacing | None) -> "Patient":
        """The same patient, with `grid` at that spacing."""
        if spacing is None:
            return self
        self.voxel_size()
        return replace(self, grid=self.upright.respaced(spacing))


@contextmanager
def _naming_patient(name: str, whole_file: bool = False) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except DataError as error:
        named = DataError(f"Patient {name}: {error}")
        named.spoils_file = whole_file
        raise named from error


def survey(
    name: str,
    files: PatientFiles,
    treatments: Mapping[str, Treatment],
    resample: bool | None,
    read: Callable[[Path], Header] = reading.read_header,
) -> Patient:
    """Reads a patient's headers, and checks that the scans lie on one grid.

    With `resample=None`, the error for another grid doesn't suggest `resample=True`.
    """
    with _naming_patient(name):
        headers = {key: list(map(read, paths)) for key, paths in files.items()}
    images_first = sorted(files, key=lambda key: treatments[key].kind != "image")
    ranked = [header for key in images_first for header in headers[key]]
    first = next((header for header in ranked if header.placed is not None), ranked[0])
    base = np.eye(4) if first.placed is None else first.placed

    def grid_of(header: Header) -> Grid:  # a scan without geometry takes that of `first`
        if header.placed is None:
            return Grid(header.shape[:3], base)
        return Grid(header.shape[:3], geometry.in_unit_of(header.placed, header.forms, first.forms))

    reference = Scan(first, grid_of(first), geometry.turn_towards(grid_of(first)), False)
    grid = reference.turn.grid(reference.stored_grid)

    def as_scan(header: Header) -> Scan:
        stated = grid_of(header)
        if stated.shape == first.shape[:3] and np.array_equal(
            stated.affine, reference.stored_grid.affine
        ):
            return replace(reference, header=header)  # the usual case, without the algebra
        turn = geometry.turn_towards(stated, grid)
        turned = turn.grid(stated)
        fits = geometry.same(turned, grid)
        movable = header.placed is not None and geometry.overlap(turned, grid)
        if not (fits or (resample and movable)):
            offer = movable and resample is not None
            raise DataError(
                f"Patient {name}: {header.name} lies on another grid than {first.path.name}: "
                f"{geometry.difference(turned, grid)}. "
                + ("If they are registered, pass resample=True." if offer else "Register them.")
            )
        return Scan(header, stated, turn, not fits)

    scans = {key: list(map(as_scan, headers[key])) for key in files}
    return Patient(name, scans, reference, grid, grid)


def load(
    patient: Patient,
    key: str,
    treatment: Treatment,
    axis: int = 0,
    slices: np.ndarray | None = None,
) -> np.ndarray:
    """One key's voxels with `axis` first: all its slices, or the ascending ones given."""
    have = patient.upright.shape
    want = patient.grid.shape
    parts = []
    for scan, of_scan in patient.each_scan(key, treatment):
        as_stored = not (scan.resampled or treatment.normalize or patient.crop) and have == want
        planes = None
        if as_stored and scan.turn.order[axis] == 2:
            planes = slices
        if planes is not None and scan.turn.flip[axis]:
            planes = scan.stored_grid.shape[2] - 1 - planes[::-1]
        with _naming_patient(patient.name, whole_file=True):
            voxels = reading.read_voxels(scan.header, planes)
            if patient.crop:
                voxels = voxels[patient.stored_box(scan)]
            voxels = scan.turn.apply(treat(voxels, of_scan, scan.header.name))
        if scan.resampled:
            turned = scan.turn.grid(scan.stored_grid)
            voxels = geometry.resample_onto(
                voxels, turned, patient.upright, treatment.kind == "mask"
            )
        if have != want:
            with as_data_error(f"Patient {patient.name}, at that spacing,"):
                check_held(want)
            resized = geometry.resized_reader(
                voxels.__getitem__, have, want, treatment.kind == "mask"
            )
            voxels = resized(whole_box(want))
        voxels = np.moveaxis(voxels, axis, 0)
        parts.append(voxels if slices is None or planes is not None else voxels[slices])
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts, axis=3)


def box_reader(patient: Patient, key: str, treatment: Treatment) -> Fetch:
    """Gives boxes of what `load` gives. It holds the whole scan, unless that is read `in_parts`."""
    if not patient.in_parts(key):
        return load(patient, key, treatment).__getitem__
    with _naming_patient(patient.name):
        readers = [
            _in_parts(scan, of_scan, patient.stored_box(scan))
            for scan, of_scan in patient.each_scan(key, treatment)
        ]

    def joined(box: Box) -> np.ndarray:
        with _naming_patient(patient.name):
            parts = [read(box) for read in readers]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, axis=3)

    return geometry.resized_reader(
        joined, patient.upright.shape, patient.grid.shape, treatment.kind == "mask"
    )


def _in_parts(scan: Scan, treatment: Treatment, used: Box) -> Fetch:
    header = scan.header
    shape = sides(used)
    whole = X_FIRST.reader(reading.checked_fetch(header), scan.stored_grid.shape[::-1])
    stored = cropped_reader(whole, used)

    def measured() -> list[list[float]]:
        return measure(map(stored, Chunks(shape, BLOCK)), treatment, header.name).tolist()

    scales = None
    if treatment.normalize:  # cached, since it takes a pass over the whole scan
        crop = [] if shape == scan.stored_grid.shape else [describe_box(used)]
        key = [header.cache_keys, treatment.settings(), *crop]
        entry = cache.Cache.at().entry("scales-v2", key, [header.name])
        scales = np.array(entry.value(measured), np.float32)
    return scan.turn.reader(lambda box: treat(stored(box), treatment, header.name, scales), shape)


def nonzero_box(patient: Patient, images: Mapping[str, Treatment]) -> Box:
    """The box around all voxels of these keys that aren't 0, or the whole scan if there is none."""
    shape = patient.upright.shape
    occupied = [np.zeros(side, bool) for side in shape]
    for key, treatment in images.items():
        read = box_reader(patient, key, treatment)
        for box in Chunks(shape, BLOCK):
            is_set = (read(box) != 0).any(axis=3)
            for axis, others in enumerate([(1, 2), (0, 2), (0, 1)]):
                occupied[axis][box[axis]] |= is_set.any(axis=others)
    return tuple(slice(int(a.argmax()), len(a) - int(a[::-1].argmax())) for a in occupied)


def file_of(folder: PathLike, patient: str) -> Path:
    return Path(folder, f"{quote(patient, safe='')}.nii.gz")  # quoted, so an id can't be a path


def on_own_grid(patient: Patient, read: Fetch, outside: np.ndarray) -> Volume:
    """Moves values from `patient.grid` onto the grid of the first image's file.

    Whole numbers take the nearest voxel. `outside` has their type, and each channel's value where
    the scan was cropped away.
    """
    dtype = outside.dtype
    header = patient.reference.header
    upright = patient.upright.shape
    read = geometry.resized_reader(read, patient.grid.shape, upright, dtype.kind != "f")
    if patient.crop:
        read = padded_reader(read, patient.crop, outside)
    read = patient.reference.turn.inverse.reader(read, patient.uncropped.shape)
    return on_grid_of(header, geometry.X_FIRST.reader(read, header.shape), dtype, len(outside))


def as_nifti(patient: Patient, volume: Volume) -> Volume:
    """Gives a scan without geometry the affine for RAS, with voxels of a millimetre."""
    known = patient.reference.header.placed is not None
    if known:
        return volume
    return replace(volume, affine=patient.reference.stored_grid.affine)


def _attempts(
    function: Callable[[A], B], items: Iterable[A], workers: int, advance: Callable[[int], object]
) -> list[B | DataError]:
    def attempt(item: A) -> B | DataError:
        try:
            return function(item)
        except StorageError:
            raise
        except DataError as error:
            return error

    results = []
    for result in threaded_map(attempt, items, workers, depth=4 * workers, name="volumes"):
        results.append(result)
        advance(1)
    return results


def for_each_patient(
    title: str, function: Callable[[A], B], items: Sequence[A], workers: int
) -> list[B]:
    """`map` on threads, over patients. It goes on past a bad one, to report them all together."""
    with progress(title, len(items), "patients") as advance:
        results = _attempts(function, items, workers, advance)
    problems = [str(result) for result in results if isinstance(result, DataError)]
    if problems:
        raise DataError(
            f"{len(problems)} of {len(items)} patients can't be used. Repair them, or leave them "
            f"out.{indented_lines(problems, 1000)}"
        )
    return [result for result in results if not isinstance(result, DataError)]


def cached_for_each_patient(
    title: str,
    entry: Entry,
    function: Callable[[A], Any],
    items: Sequence[A],
    world: World,
    workers: int,
    uses: Iterable[Entry] = (),
) -> list[Any]:
    """`function`'s JSON value for each item. The ranks divide the work, and `entry` keeps it.

    An item has None if it failed, or if the cache can't be written. Errors aren't remembered.
    """
    with progress(title, -(-len(items) // world.size), "patients") as advance:

        def compute(part: Sequence[A]) -> list[Any]:
            results = _attempts(function, part, workers, advance)
            return [None if isinstance(result, DataError) else result for result in results]

        try:
            return divide_list(entry, items, compute, world, uses)
        except Unwritable:
            return [None] * len(items)
