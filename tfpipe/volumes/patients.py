"""A patient's scans, checked against one another and loaded onto one grid."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from tfpipe.errors import DataError, StorageError, reading
from tfpipe.imaging import formats, geometry, resampling
from tfpipe.imaging.geometry import X_FIRST, Grid, Turn
from tfpipe.imaging.header import Header, check_held
from tfpipe.imaging.values import Treatment, measure, treat
from tfpipe.imaging.volume import Box, Chunks, Fetch, all_of
from tfpipe.storage import cache
from tfpipe.volumes.manifest import Files

LARGE = 2**28  # values in a scan, above which it is read in parts if its format allows
BLOCK = (256, 256, 256)  # the box that a pass over such a scan reads at a time
Spacing = Sequence[float | None]


@dataclass(frozen=True)
class Scan:
    """One file of a patient. `turn` reorients it, and `resampled` means it's on another grid."""

    header: Header
    own: Grid  # as the file has it
    turn: Turn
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
    upright: Grid  # that grid, turned to RAS
    grid: Grid  # and at the pipeline's spacing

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
def _naming_patient(name: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except DataError as error:
        raise DataError(f"Patient {name}: {error}") from error


def survey(
    name: str,
    files: Files,
    how: Mapping[str, Treatment],
    resample: bool | None,
    read: Callable[[Path], Header] = formats.read_header,
) -> Patient:
    """Reads a patient's headers, and checks that the scans lie on one grid.

    With `resample=None`, the error for another grid doesn't suggest `resample=True`.
    """
    with _naming_patient(name):
        headers = {key: list(map(read, paths)) for key, paths in files.items()}
    ranked = [
        h for key in sorted(files, key=lambda k: how[k].kind != "image") for h in headers[key]
    ]
    first = next((header for header in ranked if header.placed is not None), ranked[0])
    base = np.eye(4) if first.placed is None else first.placed

    def own(header: Header) -> Grid:  # a scan without geometry takes that of `first`
        if header.placed is None:
            return Grid(header.shape[:3], base)
        return Grid(header.shape[:3], geometry.in_unit_of(header.placed, header.forms, first.forms))

    reference = Scan(first, own(first), geometry.turn_towards(own(first)), False)
    grid = reference.turn.grid(reference.own)

    def scan(header: Header) -> Scan:
        stated = own(header)
        if stated.shape == first.shape[:3] and np.array_equal(stated.affine, reference.own.affine):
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

    scans = {key: list(map(scan, headers[key])) for key in files}
    return Patient(name, scans, reference, grid, grid)


def load(
    patient: Patient, key: str, how: Treatment, axis: int = 0, slices: np.ndarray | None = None
) -> np.ndarray:
    """One key's voxels with `axis` first: all its slices, or the ascending ones given."""
    have, want, parts = patient.upright.shape, patient.grid.shape, []
    for scan in patient.scans[key]:
        as_stored = not (scan.resampled or how.normalize) and have == want
        planes = slices if as_stored and scan.turn.order[axis] == 2 else None
        if planes is not None and scan.turn.flip[axis]:
            planes = scan.own.shape[2] - 1 - planes[::-1]
        with _naming_patient(patient.name):
            voxels = formats.read_voxels(scan.header, planes)
            voxels = scan.turn.apply(treat(voxels, how, scan.header.name))
        if scan.resampled:
            turned = scan.turn.grid(scan.own)
            voxels = resampling.onto(voxels, turned, patient.upright, how.kind == "mask")
        if have != want:
            with reading(f"Patient {patient.name}, at that spacing,"):
                check_held(want)
            resized = resampling.resized(voxels.__getitem__, have, want, how.kind == "mask")
            voxels = resized(all_of(want))
        voxels = np.moveaxis(voxels, axis, 0)
        parts.append(voxels if slices is None or planes is not None else voxels[slices])
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=3)


def reader(patient: Patient, key: str, how: Treatment) -> Fetch:
    """Gives boxes of what `load` gives. It holds the whole scan, unless that is read `in_parts`."""
    if not patient.in_parts(key):
        return load(patient, key, how).__getitem__
    with _naming_patient(patient.name):
        readers = [_in_parts(scan, how) for scan in patient.scans[key]]

    def joined(box: Box) -> np.ndarray:
        with _naming_patient(patient.name):
            parts = [read(box) for read in readers]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=3)

    return resampling.resized(joined, patient.upright.shape, patient.grid.shape, how.kind == "mask")


def _in_parts(scan: Scan, how: Treatment) -> Fetch:
    header, shape = scan.header, scan.own.shape
    stored = X_FIRST.reader(formats.opened(header), shape[::-1])

    def measured() -> list[list[float]]:
        return measure(map(stored, Chunks(shape, BLOCK)), how, header.name).tolist()

    scales = None
    if how.normalize:  # cached, since it takes a pass over the whole scan
        entry = cache.Cache.at().entry("scales-v2", [header.cache_keys, asdict(how)], [header.name])
        scales = np.array(entry.value(measured), np.float32)
    return scan.turn.reader(lambda box: treat(stored(box), how, header.name, scales), shape)
