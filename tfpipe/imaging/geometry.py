"""Voxel grids: their units, and reorienting, comparing and resampling them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.errors import import_extra
from tfpipe.imaging.volume import Box, Fetch, Triple, sides

AXES = {"sagittal": 0, "coronal": 1, "axial": 2}
_TOLERANCE = 0.05  # of a voxel: grids that are closer are the same
MILLIMETRES = {"meter": 1e3, "mm": 1.0, "micron": 1e-3, "unknown": 1.0}  # in NIfTI's units
_NANOMETRES = {
    1e-3: ("pm", "picometer"),
    0.1: ("å", "angstrom"),
    1.0: ("nm", "nanometer"),
    1e3: ("um", "\N{GREEK SMALL LETTER MU}m", "\\u00b5m", "micron", "microns", "micrometer"),
    1e6: ("mm", "millimeter"),
    1e7: ("cm", "centimeter"),
    2.54e7: ("inch",),
    1e9: ("m", "meter"),
}


def nanometres(unit: str) -> float:
    """The length of a unit, as OME and ImageJ name it."""
    for length, names in _NANOMETRES.items():
        if unit.casefold().replace("metre", "meter") in names:
            return length
    raise ValueError(f"its unit of length, {unit!r}, is unknown")


@dataclass(frozen=True)
class NiftiForms:
    """The codes and the unit of a NIfTI header's two affines, the qform and the sform.

    Programs differ in which of them they trust, so a result keeps both.

    Attributes:
        to_qform: The matrix that gives the qform when it is multiplied by the affine.
    """

    qform_code: int = 1
    sform_code: int = 1
    unit: str = "mm"
    to_qform: list[list[float]] | None = None


def scaled(affine: np.ndarray, factor: float) -> np.ndarray:
    return np.diag([factor, factor, factor, 1]) @ affine


def in_unit_of(
    affine: np.ndarray, forms: NiftiForms | None, other: NiftiForms | None
) -> np.ndarray:
    """`affine`, in the unit of `other` if `forms` states none.

    Masks are often saved with their image's affine, but without its unit.
    """
    if forms and other and forms.unit == "unknown":
        return scaled(affine, MILLIMETRES[other.unit])
    return affine


@dataclass(frozen=True)
class Grid:
    """Where a volume's voxels lie: its shape, and the affine from voxels to RAS millimetres."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def corners(self) -> np.ndarray:
        """The corners of the outermost voxels' faces, so that one voxel has a length too."""
        ends = [(-0.5, size - 0.5) for size in self.shape]
        return (np.array(list(itertools.product(*ends, [1]))) @ self.affine.T)[:, :3]

    def centres(self) -> np.ndarray:
        """The centres of the eight corner voxels."""
        voxels = np.array(list(itertools.product(*[(0, size - 1) for size in self.shape], [1])))
        return (voxels @ self.affine.T)[:, :3]

    def within(self, box: Box) -> "Grid":
        to_old = np.eye(4)
        to_old[:3, 3] = [part.start for part in box]
        return Grid(sides(box), self.affine @ to_old)

    def respaced(self, spacing: Sequence[float | None]) -> "Grid":
        """The same field of view, in the whole number of voxels that is closest to `spacing`."""
        axes = zip(self.shape, self.spacing, spacing, strict=True)
        shape = tuple(max(1, int(n * old / new + 0.5001)) if new else n for n, old, new in axes)
        factors = np.divide(self.shape, shape)
        to_old = np.diag([*factors, 1])
        to_old[:3, 3] = (factors - 1) / 2
        return Grid(shape, self.affine @ to_old)


@dataclass(frozen=True)
class Reorientation:
    """A reorientation: new axis `i` is old axis `order[i]`, reversed if `flip[i]`."""

    order: tuple[int, ...]
    flip: tuple[bool, ...]

    def apply(self, voxels: np.ndarray) -> np.ndarray:
        return np.flip(voxels.transpose(*self.order, 3), tuple(np.flatnonzero(self.flip)))

    @property
    def inverse(self) -> "Reorientation":
        order = np.argsort(self.order).tolist()
        return Reorientation(tuple(order), tuple(self.flip[axis] for axis in order))

    def reader(self, read: Fetch, shape: tuple[int, ...]) -> Fetch:
        """Reads boxes of the turned volume, from one of that `shape`."""
        return lambda box: self.apply(read(self.old_box(box, shape)))

    def old_box(self, box: Box, shape: tuple[int, ...]) -> Box:
        """Where a box of the turned volume lies in the one of that `shape`."""
        old = list(box)
        for part, axis, flip in zip(box, self.order, self.flip, strict=True):
            size = shape[axis]
            old[axis] = slice(size - part.stop, size - part.start) if flip else part
        return tuple(old)

    def grid(self, old: Grid) -> Grid:
        to_old = np.zeros((4, 4))
        to_old[3, 3] = 1
        for new, (axis, flip) in enumerate(zip(self.order, self.flip, strict=True)):
            to_old[axis, [new, 3]] = (-1, old.shape[axis] - 1) if flip else (1, 0)
        return Grid(tuple(old.shape[axis] for axis in self.order), old.affine @ to_old)


X_FIRST = Reorientation((2, 1, 0), (False, False, False))  # z, y, x as x, y, z, and the reverse


def turn_towards(grid: Grid, target: Grid | None = None) -> Reorientation:
    """The turn that comes closest to the axes of `target`, or to right, anterior and superior."""
    if target is None:
        relative = grid.affine
    else:
        relative = np.linalg.inv(target.affine) @ grid.affine
    becomes, sign = import_extra("nibabel", "volumes").io_orientation(relative).T
    order = np.argsort(becomes)
    return Reorientation(tuple(order.tolist()), tuple((sign[order] < 0).tolist()))


def distance(grid: Grid, other: Grid) -> float:
    """The largest distance between matching corner voxels, in millimetres."""
    return float(np.linalg.norm(grid.centres() - other.centres(), axis=1).max())


def same(grid: Grid, other: Grid) -> bool:
    return grid.shape == other.shape and distance(grid, other) <= _TOLERANCE * grid.spacing.min()


def difference(grid: Grid, other: Grid) -> str:
    apart = distance(grid, other)
    length = f"{apart:.2f}" if apart >= 0.01 else f"{apart:.2g}"
    return f"shape {grid.shape} against {other.shape}, corners up to {length} mm apart"


def overlap(grid: Grid, other: Grid) -> bool:
    a = grid.corners()
    b = other.corners()
    return bool((np.maximum(a.min(0), b.min(0)) < np.minimum(a.max(0), b.max(0))).all())


def centred(have: tuple[int, ...], want: tuple[int, ...]) -> tuple[tuple[slice, ...], ...]:
    """Where to read and where to write, to pad or crop a slice about its centre."""

    def middle(shape: tuple[int, ...]) -> tuple[slice, ...]:
        axes = zip(shape, map(min, have, want), strict=True)
        return tuple(slice((size - n) // 2, (size - n) // 2 + n) for size, n in axes)

    return middle(have), middle(want)


def resized_reader(read: Fetch, have: Triple, want: Triple, nearest: bool) -> Fetch:
    """Reads boxes of the same field of view, resampled from the shape `have` to `want`.

    A box reads only what it needs, and its values are the same as in any larger box.
    """
    if have == want:
        return read
    shrinking_first = sorted(range(3), key=lambda axis: want[axis] / have[axis])

    def fetch(box: Box) -> np.ndarray:
        taps = [_taps(*axis_sizes, nearest) for axis_sizes in zip(box, have, want, strict=True)]
        block = read(
            tuple(slice(int(old_voxels.min()), int(old_voxels.max()) + 1) for old_voxels, _ in taps)
        )
        for axis in shrinking_first:
            old_voxels, weights = taps[axis]
            if weights is not None:
                block = _weighted_sum(block, axis, old_voxels - old_voxels.min(), weights)
            elif have[axis] != want[axis]:
                block = block[(slice(None),) * axis + (old_voxels - old_voxels.min(),)]
        return block

    return fetch


def nearest_voxels(new: np.ndarray, have: int, want: int) -> np.ndarray:
    """The old voxel under each `new` one's centre, on an axis resized from `have` to `want`."""
    return (2 * new + 1) * have // (2 * want)


def _taps(part: slice, have: int, want: int, nearest: bool) -> tuple[np.ndarray, Any]:
    """For each new voxel, the old ones that it is made of, and their weights."""
    new = np.arange(part.start, part.stop)
    if nearest or have == want:
        return nearest_voxels(new, have, want), None
    # Linear weights. When shrinking they span as many old voxels as a new one, which smooths.
    centres = (new[:, None] + 0.5) * have / want - 0.5
    radius = max(have / want, 1)
    old_voxels = (np.floor(centres - radius) + 1 + np.arange(np.ceil(2 * radius))).astype(np.int64)
    weights = np.maximum(1 - np.abs(old_voxels - centres) / radius, 0) * (
        (old_voxels >= 0) & (old_voxels < have)
    )
    return old_voxels.clip(0, have - 1), (weights / weights.sum(axis=1, keepdims=True)).astype(
        np.float32
    )


def _weighted_sum(
    block: np.ndarray, axis: int, old_voxels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    rows = np.arange(0, old_voxels.size + 1, old_voxels.shape[1])
    matrix = import_extra("scipy.sparse", "volumes").csr_array(
        (weights.ravel(), old_voxels.ravel(), rows)
    )
    # The other axes keep their order in memory, which makes the copy cheap.
    order = sorted(range(4), key=lambda other: (other != axis, -abs(block.strides[other])))
    moved = block.transpose(order)
    result = matrix @ np.ascontiguousarray(moved, np.float32).reshape(len(moved), -1)
    return result.reshape(len(old_voxels), *moved.shape[1:]).transpose(np.argsort(order))


def resample_onto(voxels: np.ndarray, grid: Grid, target: Grid, nearest: bool) -> np.ndarray:
    """`voxels` on the grid `target`. The outermost voxels reach to their faces; beyond is 0."""
    ndimage = import_extra("scipy.ndimage", "volumes")
    matrix = np.linalg.inv(grid.affine) @ target.affine

    def moved(values: np.ndarray, order: int, mode: str) -> np.ndarray:
        return ndimage.affine_transform(values, matrix, 0, target.shape, order=order, mode=mode)

    channels = np.moveaxis(voxels, 3, 0)
    if nearest:
        return np.stack([moved(channel, 0, "grid-constant") for channel in channels], axis=3)
    inside = moved(np.ones(grid.shape, np.uint8), 0, "grid-constant")
    return np.stack([moved(channel, 1, "nearest") * inside for channel in channels], axis=3)
