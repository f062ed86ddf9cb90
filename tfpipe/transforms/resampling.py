"""One resampling of a 2D picture, which reads only the box that it needs.

A matrix maps a position in the result to one in the picture. Positions follow the array's axes, and
pixel `n` reaches from `n` to `n + 1`.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from tfpipe.transforms import opencv
from tfpipe.transforms.amounts import where

_LEAST_SHRINK = 1.001  # rounding makes a rotation shrink by a little
_TIES = 2**-9  # added to positions, so that one between two pixels always takes the second
_SAMPLES_PER_CELL = 16  # of a bend's spline. Between them, it is straight.
_NEAREST_TYPES = (*opencv.TYPES, *map(np.dtype, (np.int16, np.int32, np.float64)))
_FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}


class Bend(NamedTuple):
    """A smooth shift of every position: a cubic B-spline over a square grid of control points.

    Attributes:
        shifts: The control points, as `(axes, points, points)`, in the picture's pixels.
        to_cells: The matrix from the result's positions to the grid's cells.
    """

    shifts: np.ndarray
    to_cells: np.ndarray


class Warp(NamedTuple):
    """How one example's pictures are resampled.

    Attributes:
        box: The part of the picture that is read.
        matrix: From the result to that box, in OpenCV's form: x first, and pixel centres are whole.
        mirrored: If the result is the box itself, whether each axis is reversed. Otherwise None.
        shrink: If it must be smoothed first, its pixels for one of the result's, along each axis.
        is_inside: Whether no pixel of the result lies beyond the picture.
    """

    size: tuple[int, ...]
    box: tuple[slice, ...]
    matrix: np.ndarray
    mirrored: tuple[bool, ...] | None
    shrink: Sequence[float] | None
    is_inside: bool
    bends: Sequence[Bend]


def warps(
    matrices: np.ndarray,
    sizes: np.ndarray,
    result_sizes: np.ndarray,
    reflects: bool,
    bends: Sequence[Sequence[Bend]] | None = None,
) -> list[Warp | None]:
    """Each example's warp, or None if nothing moves.

    With `reflects`, any pixel may show beyond the picture's edge.
    """
    linear = matrices[:, :2, :2]
    offset = matrices[:, :2, 2]
    bent = np.zeros((len(sizes), 1))
    for row, own in enumerate(bends or ()):
        bent[row] = sum(np.abs(bend.shifts).max() for bend in own)

    # The centres of the result's pixels lie within `reach` of `middle`.
    middle = (linear * result_sizes[:, None] / 2).sum(axis=2) + offset
    reach = (np.abs(linear) * (result_sizes[:, None] - 1) / 2).sum(axis=2) + bent
    is_inside = ((middle - reach >= 0) & (middle + reach <= sizes)).all(axis=1)
    is_copy = (np.abs(linear) == np.eye(2)).all(axis=(1, 2)) & is_inside
    is_copy &= ((offset == np.rint(offset)) & (bent == 0)).all(axis=1)

    shrink = np.maximum(np.sqrt((linear**2).sum(axis=2)), 1)
    margin = np.where(is_copy[:, None], 0, 2 * shrink)  # what smoothing and interpolation take in
    starts = np.floor(middle - reach - margin).clip(0, sizes - 1)
    stops = np.ceil(middle + reach + margin).clip(starts + 1, sizes)
    if reflects:
        starts[~is_inside] = 0
        stops[~is_inside] = sizes[~is_inside]

    in_box = matrices.copy()
    in_box[:, :2, 2] -= starts
    mirrored = linear.diagonal(axis1=1, axis2=2) < 0
    is_still = is_copy & ((result_sizes == sizes) & ~mirrored).all(axis=1)
    # One call for each column, since a loop over the examples would hold the GIL for longer.
    starts_and_stops = np.stack([starts.T, stops.T], axis=1).astype(int).tolist()
    made = map(
        Warp,
        map(tuple, result_sizes.tolist()),
        zip(*(map(slice, *along_axis) for along_axis in starts_and_stops), strict=True),
        _for_opencv(in_box),
        where(is_copy, map(tuple, mirrored.tolist())),
        where(shrink.max(axis=1) > _LEAST_SHRINK, shrink.tolist()),
        is_inside.tolist(),
        bends or itertools.repeat(()),
    )
    return where(~is_still, made)


def _for_opencv(matrices: np.ndarray) -> np.ndarray:
    linear = matrices[..., :2, :2]
    offset = matrices[..., :2, 2] + linear.sum(axis=-1) / 2 - 0.5
    return np.concatenate([linear[..., ::-1, ::-1], offset[..., ::-1, None]], axis=-1)


def resample_image(out: np.ndarray, image: Any, warp: Warp, fill: float | None) -> None:
    """Linearly, and smoothed where it shrinks. A `fill` of None reflects it at its edges."""
    pixels = np.asarray(image[warp.box])
    if warp.mirrored is not None:
        _copy(out, pixels, warp.mirrored)
        return

    def resample(source: np.ndarray, destination: np.ndarray | None) -> np.ndarray:
        factors = (1, 1)
        if warp.shrink:
            source, factors = _smoothed(source, warp.shrink)
        return _sample(source, destination, warp, cv2.INTER_LINEAR, fill, factors)

    opencv.filter_into(out, resample, pixels)


def resample_mask(out: np.ndarray, mask: Any, warp: Warp, fill: int | None) -> None:
    """By nearest neighbour."""
    labels = np.asarray(mask[warp.box])
    if warp.mirrored is not None:
        _copy(out, labels, warp.mirrored)
    elif _opencv_moves(labels):
        _sample(labels, out, warp, cv2.INTER_NEAREST, fill)
    else:  # move the pixels' numbers instead
        height, width, *channels = labels.shape
        numbers = np.arange(height * width, dtype=np.int32).reshape(height, width)
        moved = _sample(numbers, None, warp, cv2.INTER_NEAREST, None if fill is None else -1)
        labels.reshape(-1, *channels).take(moved, axis=0, out=out, mode="clip")
        if fill is not None:
            out[moved < 0] = fill


def _opencv_moves(pixels: np.ndarray) -> bool:
    """Whether OpenCV can move these pixels as they are."""
    return pixels.dtype in _NEAREST_TYPES and math.prod(pixels.shape[2:]) in opencv.CHANNELS


def _copy(out: np.ndarray, pixels: np.ndarray, mirrored: Any) -> None:
    if not any(mirrored):
        out[...] = pixels
    elif _opencv_moves(pixels):
        cv2.flip(pixels, _FLIP_CODES[mirrored], out)  # ten times as fast as NumPy
    else:
        out[...] = np.flip(pixels, tuple(np.flatnonzero(mirrored)))


def _sample(
    source: np.ndarray,
    destination: np.ndarray | None,
    warp: Warp,
    interpolation: int,
    fill: float | None,
    factors: tuple[int, ...] = (1, 1),
) -> np.ndarray:
    """`source` is the warp's box, reduced by whole `factors` along its axes."""
    if warp.is_inside:
        border = cv2.BORDER_REPLICATE  # or the outermost half pixel would fade
    elif fill is None:
        border = cv2.BORDER_REFLECT
    else:
        border = cv2.BORDER_CONSTANT
    beyond = (fill or 0,) * 4

    matrix = warp.matrix
    if factors != (1, 1):
        x_and_y = np.array(factors[::-1])[:, None]
        matrix = (matrix + np.array([0, 0, 0.5])) / x_and_y - [0, 0, 0.5]
    if interpolation == cv2.INTER_NEAREST:
        matrix = matrix + np.array([0, 0, _TIES])
    if not warp.bends:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(source, matrix, warp.size[::-1], destination, flags, border, beyond)

    rows, columns = (np.arange(side, dtype=np.float32) for side in warp.size)
    x, y = (a * columns + (b * rows[:, None] + c) for a, b, c in matrix.tolist())
    for bend in warp.bends:
        down, across = _shifts(bend, warp.size)
        y += down / factors[0]
        x += across / factors[1]
    return cv2.remap(source, x, y, interpolation, destination, border, beyond)


def _shifts(bend: Bend, size: tuple[int, ...]) -> list[np.ndarray]:
    """The bend's shift along each axis, for each pixel of the result."""
    points = bend.shifts.shape[-1]
    cells = points - 3  # a cubic spline reaches one point beyond each end
    samples = (np.arange(cells * _SAMPLES_PER_CELL) + 0.5) / _SAMPLES_PER_CELL
    distance = np.abs(samples[:, None] + 1 - np.arange(points))
    weights = (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
    coarse = (weights @ bend.shifts @ weights.T).astype(np.float32)
    matrix = _for_opencv(bend.to_cells * _SAMPLES_PER_CELL)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return [
        cv2.warpAffine(along, matrix, size[::-1], None, flags, cv2.BORDER_REPLICATE)
        for along in coarse
    ]


def _smoothed(pixels: np.ndarray, shrink: Sequence[float]) -> tuple[np.ndarray, tuple[int, int]]:
    """Smooths so that linear interpolation then matches a triangle filter of that width.

    That is the filter of Pillow and torchvision. Far shrinking first averages whole blocks, which
    is quicker than a long filter; their sides are returned too.
    """
    down, across = (max(1, int(width // 2)) for width in shrink)
    if down > 1 or across > 1:
        below = -pixels.shape[0] % down
        beside = -pixels.shape[1] % across
        pixels = cv2.copyMakeBorder(pixels, 0, below, 0, beside, cv2.BORDER_REPLICATE)
        size = pixels.shape[1] // across, pixels.shape[0] // down
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    kernels = _kernel(shrink[1], across), _kernel(shrink[0], down)
    return cv2.sepFilter2D(pixels, -1, *kernels, borderType=cv2.BORDER_REFLECT), (down, across)


def _kernel(shrink: float, block: int) -> np.ndarray:
    """For a whole width, the sampled triangle is exact.

    For others it blurs too much, while a mix of the two nearest whole ones with the right variance
    lets too much through. On photographs, their mean is closest to the true filter.
    """
    width = math.sqrt(shrink**2 - (block**2 - 1) / 2) / block  # what averaging has left to do
    narrow = int(width)
    wide = narrow + 1
    distances = np.abs(np.arange(-narrow, wide, dtype=np.float32))

    def triangle(half_width: float) -> np.ndarray:
        heights = half_width - distances
        return heights / heights.sum()

    share = (width**2 - narrow**2) / (wide**2 - narrow**2)
    mixed = (1 - share) * triangle(narrow) + share * triangle(wide)
    return (triangle(width) + mixed) / 2
