"""One resampling of volumes, which reads only the box that it needs, and doesn't copy it.

Matrices and positions are as in `resampling`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tfpipe.core.blocks import load
from tfpipe.core.requests import InScan
from tfpipe.transforms import filters, opencv
from tfpipe.transforms.pictures import with_channels
from tfpipe.transforms.resampling import Bend, copy_mirrored, spline_weights

_SAMPLES_PER_CELL = 8  # of a bend's spline. Between them, it is straight.
_MOST_SPAN = 2**31  # values, since the kernels count in 32 bits
_NO_SHIFTS = np.empty((3, 0, 0), np.float32)


class VolumeWarps(NamedTuple):
    """How the volumes of some examples are resampled. Each array has a row for each example.

    Attributes:
        sizes: Of the results.
        shrink: The factor by which steps resize each axis down. Images are smoothed for that.
    """

    sizes: np.ndarray
    matrices: np.ndarray
    shrink: np.ndarray
    bends: Sequence[Bend]

    def shifts(self, row: int) -> np.ndarray:
        """What the bends add to the position of each of a result's voxels, along each axis."""
        size = self.sizes[row].tolist()
        bends = [bend for bend in self.bends if bend.shifts[row].any()]
        if not bends:
            return _NO_SHIFTS
        of_bends = (_shifts(bend.shifts[row], bend.to_cells[row], size) for bend in bends)
        return functools.reduce(np.add, of_bends)


@dataclass(frozen=True)
class VolumeResampler:
    """Resamples one field. A `fill` of None reflects a volume at its faces."""

    fill: float | None
    nearest: bool

    def together(self, outs: Any, volumes: Any, warps: VolumeWarps) -> np.ndarray:
        """Whether each example is in its place already."""
        return (warps.matrices == np.eye(4)).all(axis=(1, 2)) & (
            outs is volumes and not warps.bends
        )

    def alone(self, outs: Any, volumes: Any, warps: VolumeWarps, row: int) -> None:
        """Does one example. `outs` may be `volumes` itself."""
        out = with_channels(outs[row], 3)
        volume = with_channels(load(volumes[row]), 3)
        if np.may_share_memory(out, volume):
            volume = volume.copy()
        self.cut(out, InScan(volume.__getitem__, volume.shape[:3], np.zeros(3, int)), warps, row)

    def cut(self, out: np.ndarray, scan: InScan, warps: VolumeWarps, row: int) -> None:
        """The matrix starts from the patch's corner, and may reach into the rest of the scan."""
        size = warps.sizes[row]
        matrix = warps.matrices[row, :3].copy()
        matrix[:, 3] += scan.corner
        shifts = warps.shifts(row)
        # A triangle as wide as the new voxels has this deviation, beyond that of interpolating.
        sigmas = np.sqrt(np.maximum(warps.shrink[row] ** 2 - 1, 0) / 6) * (not self.nearest)

        # The centres of the result's voxels lie within `reach` of `middle`.
        middle = matrix[:, :3] @ size / 2 + matrix[:, 3]
        reach = np.abs(matrix[:, :3]) @ (size - 1) / 2 + np.abs(shifts).max((1, 2), initial=0)
        is_inside = bool(((middle - reach >= 0) & (middle + reach <= scan.shape)).all())
        is_copy = (np.abs(matrix[:, :3]) == np.eye(3)).all() and not (matrix % 1).any()
        if is_copy and is_inside and not shifts.size:
            voxels = scan.read(_box(middle - size / 2, middle + size / 2))
            out[...] = np.flip(voxels, tuple(np.flatnonzero(matrix.diagonal()[:2] < 0)))
            if matrix[2, 2] < 0:
                copy_mirrored(opencv.as_plane(out), opencv.as_plane(out), (False, True))
            return

        margin = 1 + 4 * sigmas
        starts = np.floor(middle - reach - margin).clip(0, np.subtract(scan.shape, 1))
        stops = np.ceil(middle + reach + margin).clip(starts + 1, scan.shape)
        reflects = self.fill is None and not is_inside
        if reflects:
            starts, stops = np.zeros(3), np.array(scan.shape)
        voxels = scan.read(_box(starts, stops))
        matrix[:, 3] -= starts
        if sigmas.any():
            sharp, voxels = voxels, np.empty(voxels.shape, np.float32)
            filters.apply(voxels, functools.partial(filters.blurred, sigmas=sigmas), sharp)
        fill = None if is_inside else self.fill
        _sample(out, voxels, matrix, shifts, self.nearest, fill, reflects)


def _box(starts: np.ndarray, stops: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))


def _sample(
    out: np.ndarray,
    voxels: np.ndarray,
    matrix: np.ndarray,
    shifts: np.ndarray = _NO_SHIFTS,
    nearest: bool = False,
    fill: float | None = None,
    reflects: bool = False,
) -> None:
    from tfpipe.transforms import volume_kernels  # late, since flips and crops need no compiler

    kernel = volume_kernels.nearest if nearest else volume_kernels.linear
    result = out
    if not nearest or out.dtype == np.float16:  # which Numba lacks
        voxels = voxels.astype(np.float32, copy=False)
        if out.dtype != np.float32:
            result = np.empty(out.shape, np.float32)
    planes = result.reshape(len(out), -1, out.shape[3])
    edges = result.dtype.type(fill or 0), fill is not None, reflects
    kernel(planes, out.shape[1], *_in_memory(voxels), voxels.shape[:3], matrix, shifts, *edges)
    if result is not out:
        opencv.store(out, result)


def _in_memory(voxels: np.ndarray) -> tuple[np.ndarray, int, tuple[int, ...]]:
    """The stretch of memory that a view lies in, its first voxel's place there, and its strides."""
    last = np.subtract(voxels.shape, 1)
    strides = np.where(last > 0, voxels.strides, 0) // voxels.itemsize
    span = int(np.abs(strides) @ last) + 1
    if span > _MOST_SPAN or not voxels.flags.aligned:
        if voxels.size > _MOST_SPAN:
            raise ValueError(f"a volume may have up to {_MOST_SPAN:,} values.")
        return _in_memory(voxels.copy())
    forwards = np.flip(voxels, tuple(np.flatnonzero(strides < 0)))
    memory = as_strided(forwards, (span,), (voxels.itemsize,), writeable=False)
    return memory, int(np.maximum(-strides, 0) @ last), tuple(strides.tolist())


def _shifts(points: np.ndarray, to_cells: np.ndarray, size: list[int]) -> np.ndarray:
    """One bend's shift along each axis, as `(axes, planes, voxels of a plane)`."""
    weights = spline_weights(points.shape[-1], _SAMPLES_PER_CELL)
    shifts = np.empty((3, *size, 1), np.float32)
    for of_axis, samples in zip(shifts, points, strict=True):
        for _ in range(3):
            samples = np.einsum("p...,sp->...s", samples, weights)
        _sample(of_axis, samples[..., None], to_cells[:3] * _SAMPLES_PER_CELL)
    return shifts.reshape(3, size[0], -1)
