"""Voxel grids: turning them to one orientation, comparing them, and fitting slices to a size."""

import itertools
from dataclasses import dataclass

import numpy as np

from tfpipe.errors import import_extra

AXES = {"sagittal": 0, "coronal": 1, "axial": 2}
_NOISE = 0.05  # of a voxel: grids that are closer are the same


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]
    affine: np.ndarray

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def corners(self) -> np.ndarray:
        voxels = np.array(list(itertools.product(*[(0, size - 1) for size in self.shape], [1])))
        return (voxels @ self.affine.T)[:, :3]


@dataclass(frozen=True)
class Turn:
    """New axis `i` is old axis `order[i]`, reversed if `flip[i]`."""

    order: tuple[int, ...]
    flip: tuple[bool, ...]

    def apply(self, voxels: np.ndarray) -> np.ndarray:
        return np.flip(voxels.transpose(*self.order, 3), tuple(np.flatnonzero(self.flip)))

    def undo(self, voxels: np.ndarray) -> np.ndarray:
        flipped = np.flip(voxels, tuple(np.flatnonzero(self.flip)))
        return flipped.transpose(*np.argsort(self.order), 3)

    def grid(self, old: Grid) -> Grid:
        to_old = np.zeros((4, 4))
        to_old[3, 3] = 1
        for new, (axis, flip) in enumerate(zip(self.order, self.flip, strict=True)):
            to_old[axis, [new, 3]] = (-1, old.shape[axis] - 1) if flip else (1, 0)
        return Grid(tuple(old.shape[axis] for axis in self.order), old.affine @ to_old)


def turn_towards(grid: Grid, target: Grid | None = None) -> Turn:
    """The turn that comes closest to the axes of `target`, or to right, anterior and superior."""
    relative = grid.affine if target is None else np.linalg.inv(target.affine) @ grid.affine
    becomes, sign = import_extra("nibabel", "volumes").io_orientation(relative).T
    order = np.argsort(becomes)
    return Turn(tuple(order.tolist()), tuple((sign[order] < 0).tolist()))


def distance(grid: Grid, other: Grid) -> float:
    """The millimetres between their corners, at most."""
    return float(np.linalg.norm(grid.corners() - other.corners(), axis=1).max())


def same(grid: Grid, other: Grid) -> bool:
    return grid.shape == other.shape and distance(grid, other) <= _NOISE * grid.spacing.min()


def overlap(grid: Grid, other: Grid) -> bool:
    a, b = grid.corners(), other.corners()
    return bool((np.maximum(a.min(0), b.min(0)) <= np.minimum(a.max(0), b.max(0)) + 1e-3).all())


def resample(voxels: np.ndarray, grid: Grid, target: Grid, nearest: bool) -> np.ndarray:
    """`voxels` on the grid `target`, with 0 outside their own."""
    transform = import_extra("scipy.ndimage", "volumes").affine_transform
    matrix = np.linalg.inv(grid.affine) @ target.affine
    options = {"output_shape": target.shape, "order": 0 if nearest else 1, "mode": "grid-constant"}
    return np.stack([transform(c, matrix, **options) for c in np.moveaxis(voxels, 3, 0)], axis=3)


def centred(have: tuple[int, ...], want: tuple[int, ...]) -> tuple[tuple[slice, ...], ...]:
    """Where to read and where to write, to pad or crop a slice about its centre."""
    common = list(map(min, have, want))
    return tuple(
        tuple(
            slice((size - n) // 2, (size - n) // 2 + n)
            for size, n in zip(shape, common, strict=True)
        )
        for shape in (have, want)
    )
