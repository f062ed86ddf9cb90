"""One resampling of 2D pictures, which reads only the box that it needs.

A matrix maps a position in the result to one in the picture. Positions follow the array's axes, and
pixel `n` reaches from `n` to `n + 1`.
"""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from tfpipe.transforms import opencv
from tfpipe.transforms.pictures import with_channels

_LEAST_SHRINK = 1.001  # rounding makes a rotation shrink by a little
_SLIGHT_SHRINK = 1.125  # below it, interpolating between turned pixels smooths as much as is needed
_LEFT_TO_FILTER = 2  # the least shrinking after a decoder's own, which is coarser
_SAMPLES_PER_CELL = 16  # of a bend's spline. Between them, it is straight.
_FLIP_TYPES = (*opencv.TYPES, *map(np.dtype, (np.int16, np.int32, np.float64)))
_FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}
_KERNEL_TYPES = (np.dtype(np.uint8), np.dtype(np.float32))
_KERNEL_CHANNELS = (1, 3)
_NO_SHIFTS = np.empty((2, 0, 0), np.float32)


class Bend(NamedTuple):
    """A smooth shift of every position: a cubic B-spline over a grid of control points.

    Attributes:
        shifts: Each example's control points, as `(axes, *grid)`, in the picture's pixels.
        to_cells: Each example's matrix from the result's positions to the grid's cells.
    """

    shifts: np.ndarray
    to_cells: np.ndarray


class Warps(NamedTuple):
    """How the pictures of some examples are resampled. Each array has a row for each example.

    Attributes:
        sizes: Of the results.
        boxes: The part of the picture that is read: its top, left, height and width.
        matrices: From the result to that box.
        shrink: The picture's pixels for one of the result's, along each axis. At least 1.
        is_copy: Whether the result is the box itself, perhaps mirrored.
        is_still: Whether it is the whole picture, as it is.
        is_inside: Whether no pixel of the result lies beyond the picture.
        is_upright: Whether it lies inside, and is neither rotated nor bent.
    """

    sizes: np.ndarray
    boxes: np.ndarray
    matrices: np.ndarray
    shrink: np.ndarray
    is_copy: np.ndarray
    is_still: np.ndarray
    is_inside: np.ndarray
    is_upright: np.ndarray
    is_bent: np.ndarray
    bends: Sequence[Bend]

    def shifts(self, row: int) -> np.ndarray:
        """What the bends add to the position of each of a result's pixels, along each axis."""
        if not self.is_bent[row]:
            return _NO_SHIFTS
        size = self.sizes[row].tolist()
        of_bends = (_shifts(bend.shifts[row], bend.to_cells[row], size) for bend in self.bends)
        return functools.reduce(np.add, of_bends)


def warps(
    matrices: np.ndarray,
    sizes: np.ndarray,
    result_sizes: np.ndarray,
    reflects: bool,
    bends: Sequence[Bend] = (),
) -> Warps:
    """With `reflects`, any pixel may show beyond the picture's edge."""
    linear = matrices[:, :2, :2]
    offset = matrices[:, :2, 2]
    bent = np.zeros((len(sizes), 1))
    for bend in bends:
        bent[:, 0] += np.abs(bend.shifts).max(axis=(1, 2, 3))

    # The centres of the result's pixels lie within `reach` of `middle`.
    middle = (linear * result_sizes[:, None] / 2).sum(axis=2) + offset
    reach = (np.abs(linear) * (result_sizes[:, None] - 1) / 2).sum(axis=2) + bent
    is_inside = ((middle - reach >= 0) & (middle + reach <= sizes)).all(axis=1)
    is_copy = (np.abs(linear) == np.eye(2)).all(axis=(1, 2)) & is_inside
    is_copy &= ((offset == np.rint(offset)) & (bent == 0)).all(axis=1)
    is_mirrored = (linear < 0).any(axis=(1, 2))
    is_still = is_copy & ~is_mirrored & (result_sizes == sizes).all(axis=1)

    shrink = np.sqrt((linear**2).sum(axis=2))
    shrink[shrink < _LEAST_SHRINK] = 1
    margin = np.where(is_copy[:, None], 0, 2 * shrink)  # what smoothing and interpolation take in
    starts = np.floor(middle - reach - margin).clip(0, sizes - 1)
    stops = np.ceil(middle + reach + margin).clip(starts + 1, sizes)
    if reflects:
        starts[~is_inside] = 0
        stops[~is_inside] = sizes[~is_inside]

    in_box = matrices.copy()
    in_box[:, :2, 2] -= starts
    boxes = np.hstack([starts, stops - starts]).astype(np.int64)
    is_bent = bent[:, 0] > 0
    is_upright = is_inside & ~is_bent & (linear[:, 0, 1] == 0) & (linear[:, 1, 0] == 0)
    shrink[~is_upright & (shrink.max(axis=1) < _SLIGHT_SHRINK)] = 1
    kinds = is_copy, is_still, is_inside, is_upright, is_bent
    return Warps(result_sizes, boxes, in_box, shrink, *kinds, bends)


class Resampler(abc.ABC):
    """Resamples one field. A `fill` of None reflects a picture at its edges."""

    def __init__(self, fill: float | None) -> None:
        self.fill = fill

    def together(self, outs: Any, pictures: Any, warps: Warps) -> np.ndarray:
        """Does what needs no call for each example. Returns whether each one is done."""
        return warps.is_still & (outs is pictures)

    def alone(self, outs: Any, pictures: Any, warps: Warps, row: int) -> None:
        """Does one example. `outs` may be `pictures` itself."""
        out = outs[row]
        top, left, height, width = warps.boxes[row].tolist()
        pixels = np.asarray(pictures[row][top : top + height, left : left + width])
        if warps.is_copy[row]:
            (down, _, _), (_, across, _), _ = warps.matrices[row].tolist()
            copy_mirrored(with_channels(out), with_channels(pixels), (down < 0, across < 0))
        else:
            self._move(with_channels(out), with_channels(pixels), warps, row)

    @abc.abstractmethod
    def _move(self, out: np.ndarray, pixels: np.ndarray, warps: Warps, row: int) -> None:
        """`pixels` are the box."""


class ImageResampler(Resampler):
    """Linear, and smoothed where it shrinks."""

    def together(self, outs: Any, pictures: Any, warps: Warps) -> np.ndarray:
        is_done = super().together(outs, pictures, warps)
        are_stacks = isinstance(outs, np.ndarray) and isinstance(pictures, np.ndarray)
        if not (are_stacks and _kernels_take(pictures[0])):
            return is_done
        is_plain = ~(warps.is_copy | warps.is_bent) & (warps.shrink == 1).all(axis=1)
        if math.prod(pictures.shape[3:]) == 3:
            is_plain &= ~warps.is_upright
        if not is_plain.any():
            return is_done
        stacks = (stack.reshape(*stack.shape[:3], -1) for stack in (outs, pictures))
        places = np.flatnonzero(is_plain), warps.boxes, warps.matrices, _NO_SHIFTS
        self._sample(*map(_for_kernel, stacks), *places, is_inside=warps.is_inside)
        return is_done | is_plain

    def alone(self, outs: Any, pictures: Any, warps: Warps, row: int) -> None:
        """A lazy picture may be quicker to read at a reduced scale."""
        picture = pictures[row]
        reduced = None
        if hasattr(picture, "reduced") and not warps.is_bent[row]:
            reduced = picture.reduced(min(warps.shrink[row].tolist()) / _LEFT_TO_FILTER)
        if reduced is None:
            super().alone(outs, pictures, warps, row)
            return
        pixels, factor, offsets = reduced
        matrix = warps.matrices[row].copy()
        matrix[:2, 2] += warps.boxes[row, :2] + offsets
        matrix[:2] /= factor
        super().alone([outs[row]], [pixels], _warp(matrix, pixels, outs[row], self.fill is None), 0)

    def _move(self, out: np.ndarray, pixels: np.ndarray, warps: Warps, row: int) -> None:
        shifts = warps.shifts(row)
        if _kernels_take(pixels):
            self._interpolate(out, pixels, warps, row, shifts)
            return
        plane = np.empty((*out.shape[:2], 1), np.float32)
        for channel in range(pixels.shape[2]):
            source = pixels[..., channel, None].astype(np.float32)
            self._interpolate(plane, source, warps, row, shifts)
            opencv.store(out[..., channel], plane)

    def _interpolate(
        self, out: np.ndarray, pixels: np.ndarray, warps: Warps, row: int, shifts: np.ndarray
    ) -> None:
        matrix = warps.matrices[row]
        shrink = warps.shrink[row]
        shrinks = shrink.max() > 1
        if warps.is_upright[row] and (shrinks or out.shape[2] == 3):  # quicker for colours
            _resize(out, pixels, matrix, shrink)
            return
        if shrinks:
            pixels, pitch = _smoothed(pixels, shrink)
            matrix = matrix / np.append(pitch, 1)[:, None]
            shifts = (shifts / pitch[:, None, None]).astype(np.float32)
        box = np.array([[0, 0, *pixels.shape[:2]]])
        places = np.arange(1), box, matrix[None], shifts
        self._sample(
            out[None], _for_kernel(pixels)[None], *places, is_inside=warps.is_inside[row : row + 1]
        )

    def _sample(self, outs: np.ndarray, *arguments: np.ndarray, is_inside: np.ndarray) -> None:
        sample = _kernels().sample_bytes if outs.dtype == np.uint8 else _kernels().sample_floats
        # Inside, the edge is repeated, or the outermost half pixel would fade.
        reflects = self.fill is None
        edges = is_inside | reflects, float(self.fill or 0), reflects
        sample(outs, *arguments, *edges, (0,) * outs.shape[3])


class MaskResampler(Resampler):
    """By nearest neighbour."""

    def _move(self, out: np.ndarray, pixels: np.ndarray, warps: Warps, row: int) -> None:
        height, width, channels = pixels.shape
        labels = np.empty((height * width + 1, channels), pixels.dtype)
        labels[:-1].reshape(pixels.shape)[...] = pixels
        labels[-1] = self.fill or 0
        edge = -1 if self.fill is None or warps.is_inside[row] else height * width
        numbers = np.empty(out.shape[:2], np.intp)
        _kernels().nearest(numbers, warps.matrices[row], warps.shifts(row), height, width, edge)
        labels.take(numbers, axis=0, out=out, mode="clip")


def resized(image: Any, size: Sequence[int]) -> np.ndarray:
    return _scaled_about_centre(image, size, np.divide(image.shape[:2], size))


def covering(image: Any, size: Sequence[int]) -> np.ndarray:
    """The middle of the image, at the least scale at which it fills `size`."""
    return _scaled_about_centre(image, size, np.full(2, np.divide(image.shape[:2], size).min()))


def _scaled_about_centre(image: Any, size: Sequence[int], shrink: np.ndarray) -> np.ndarray:
    out = np.empty((*size, *image.shape[2:]), image.dtype)
    matrix = np.diag([*shrink, 1])
    matrix[:2, 2] = (image.shape[:2] - shrink * size) / 2
    ImageResampler(0).alone([out], [image], _warp(matrix, image, out, False), 0)
    return out


def _warp(matrix: np.ndarray, picture: Any, out: np.ndarray, reflects: bool) -> Warps:
    return warps(matrix[None], np.array([picture.shape[:2]]), np.array([out.shape[:2]]), reflects)


@functools.cache
def _kernels() -> Any:
    """Imported late, since flips and crops need no compiler."""
    from tfpipe.transforms import kernels

    return kernels


def _kernels_take(picture: np.ndarray) -> bool:
    return picture.dtype in _KERNEL_TYPES and math.prod(picture.shape[2:]) in _KERNEL_CHANNELS


def _for_kernel(array: np.ndarray) -> np.ndarray:
    """Numba would compile again for an array that is read-only."""
    return array if array.flags.carray else array.copy()


def copy_mirrored(out: np.ndarray, pixels: np.ndarray, mirrored: tuple[bool, bool]) -> None:
    """`out` may be `pixels` itself."""
    if not any(mirrored):
        out[...] = pixels
    elif pixels.dtype in _FLIP_TYPES and math.prod(pixels.shape[2:]) in opencv.CHANNELS:
        cv2.flip(pixels, _FLIP_CODES[mirrored], out)  # ten times as fast as NumPy
    else:
        out[...] = np.flip(pixels, tuple(np.flatnonzero(mirrored)))


def _resize(out: np.ndarray, pixels: np.ndarray, matrix: np.ndarray, reach: np.ndarray) -> None:
    if np.may_share_memory(out, pixels) or not pixels[0].flags.carray:
        pixels = pixels.copy()
    lines = pixels.reshape(len(pixels), -1)
    rounding = 0.5 if out.dtype == np.uint8 else 0.0
    _kernels().resize(out, lines, matrix, reach, rounding, (0,) * out.shape[2])


def _smoothed(pixels: np.ndarray, shrink: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Filters as `_resize` would, and keeps two samples for each of the result's pixels, at most.

    Their distance along each axis is returned too.
    """
    size = np.ceil(pixels.shape[:2] / np.maximum(shrink / 2, 1)).astype(int)
    pitch = pixels.shape[:2] / size
    smooth = np.empty((*size, pixels.shape[2]), pixels.dtype)
    _resize(smooth, pixels, np.diag([*pitch, 1]), shrink)
    return smooth, pitch


def spline_weights(points: int, samples_per_cell: int) -> np.ndarray:
    """Each control point's weight in evenly spread samples along one axis."""
    cells = points - 3  # a cubic spline reaches one point beyond each end
    samples = (np.arange(cells * samples_per_cell) + 0.5) / samples_per_cell
    distance = np.abs(samples[:, None] + 1 - np.arange(points))
    return (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6


def _shifts(points: np.ndarray, to_cells: np.ndarray, size: list[int]) -> np.ndarray:
    """One bend's shift along each axis, for each pixel of the result."""
    weights = spline_weights(points.shape[-1], _SAMPLES_PER_CELL)
    coarse = (weights @ points @ weights.T).astype(np.float32)[..., None]
    shifts = np.empty((2, *size, 1), np.float32)
    boxes = np.tile([0, 0, *coarse.shape[1:3]], (2, 1))
    matrices = np.tile(to_cells * _SAMPLES_PER_CELL, (2, 1, 1))
    places = np.arange(2), boxes, matrices, _NO_SHIFTS
    _kernels().sample_floats(shifts, coarse, *places, np.ones(2, bool), 0.0, False, (0,))
    return shifts.reshape(2, *size)
