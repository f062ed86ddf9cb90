"""A patient's scans, checked against one another and loaded onto one grid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tfpipe.console import progress
from tfpipe.errors import DataError, listing
from tfpipe.imaging import formats, geometry
from tfpipe.imaging.geometry import Grid, Turn
from tfpipe.imaging.header import Header
from tfpipe.imaging.values import Treatment, treat
from tfpipe.parallel import threaded
from tfpipe.volumes.manifest import Files

A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class Scan:
    header: Header
    own: Grid  # as the file has it
    turn: Turn
    resampled: bool


@dataclass(frozen=True)
class Patient:
    name: str
    scans: dict[str, list[Scan]]
    reference: Scan  # the first image, whose grid all share
    grid: Grid  # that grid, turned to RAS

    def slice_shape(self, axis: int) -> tuple[int, ...]:
        return self.grid.shape[:axis] + self.grid.shape[axis + 1 :]

    def channels(self, key: str) -> int:
        return sum(scan.header.shape[3] for scan in self.scans[key])


def for_all(title: str, function: Callable[[A], B], items: Sequence[A], workers: int) -> list[B]:
    """`map` on threads, over patients. It goes on past a bad one, to report them all together."""

    def attempt(item: A) -> B | DataError:
        try:
            return function(item)
        except DataError as error:
            return error

    results, problems = [], []
    with progress(title, len(items), "patients") as advance:
        for result in threaded(attempt, items, workers, depth=4 * workers, name="volumes"):
            if isinstance(result, DataError):
                problems.append(str(result))
            else:
                results.append(result)
            advance(1)
    if problems:
        raise DataError(
            f"{len(problems)} of {len(items)} patients can't be used. Repair them, or leave them "
            f"out.{listing(problems, 1000)}"
        )
    return results


def survey(name: str, files: Files, how: Mapping[str, Treatment], resample: bool) -> Patient:
    """Reads the headers alone."""
    try:
        headers = {key: list(map(formats.read_header, paths)) for key, paths in files.items()}
    except DataError as error:
        raise DataError(f"Patient {name}: {error}") from error
    ranked = [
        h for key in sorted(files, key=lambda k: how[k].kind != "image") for h in headers[key]
    ]
    first = next((header for header in ranked if header.affine is not None), ranked[0])
    base = np.eye(4) if first.affine is None else first.affine

    def own(header: Header) -> Grid:  # a bare array is taken to lie as its neighbour does
        return Grid(header.shape[:3], base if header.affine is None else header.affine)

    reference = Scan(first, own(first), geometry.turn_towards(own(first)), False)
    grid = reference.turn.grid(reference.own)

    def scan(header: Header) -> Scan:
        turn = geometry.turn_towards(own(header), grid)
        turned = turn.grid(own(header))
        fits = geometry.same(turned, grid)
        movable = header.affine is not None and geometry.overlap(turned, grid)
        if not (fits or (resample and movable)):
            raise DataError(
                f"Patient {name}: {header.path} lies on another grid than {first.path.name}: "
                f"shape {turned.shape} against {grid.shape}, corners up to "
                f"{geometry.distance(turned, grid):.2f} mm apart. "
                + ("If they are registered, pass resample=True." if movable else "Register them.")
            )
        return Scan(header, own(header), turn, not fits)

    return Patient(name, {key: list(map(scan, headers[key])) for key in files}, reference, grid)


def load(
    patient: Patient, key: str, how: Treatment, axis: int, slices: np.ndarray | None = None
) -> np.ndarray:
    """One key's voxels as `(slice, X, Y, channels)`: all slices, or the distinct ones given."""
    parts = []
    for scan in patient.scans[key]:
        in_planes = scan.turn.order[axis] == 2 and not (scan.resampled or how.normalize)
        planes = slices if in_planes else None
        if planes is not None and scan.turn.flip[axis]:
            planes = scan.own.shape[2] - 1 - planes[::-1]
        name = f"Patient {patient.name}: {scan.header.path}"
        try:
            voxels = formats.read_voxels(scan.header, planes)
        except DataError as error:
            raise DataError(f"Patient {patient.name}: {error} Replace the file.") from error
        voxels = scan.turn.apply(treat(voxels, how, name))
        if scan.resampled:
            turned = scan.turn.grid(scan.own)
            voxels = geometry.resample(voxels, turned, patient.grid, nearest=how.kind == "mask")
        voxels = np.moveaxis(voxels, axis, 0)
        parts.append(voxels if slices is None or in_planes else voxels[slices])
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=3)
