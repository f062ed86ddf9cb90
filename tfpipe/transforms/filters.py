"""Noise, blurring and resizing, for pictures and volumes with their channels last."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from tfpipe.imaging.geometry import nearest_voxels
from tfpipe.transforms import opencv

_UNCHANGED = np.ones(1, np.float32)


def apply(out: np.ndarray, function: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> None:
    """Fills `out` with `function(image)`, in parts and types that OpenCV takes."""
    dtype = image.dtype if image.dtype in opencv.TYPES else np.dtype(np.float32)
    together = image.shape[-1] if image.shape[-1] in opencv.CHANNELS else 1
    for first in range(0, image.shape[-1], together):
        channels = ..., slice(first, first + together)
        opencv.store(out[channels], function(np.ascontiguousarray(image[channels], dtype)))


def noise(shape: tuple[int, ...], deviation: float, *seed: int) -> np.ndarray:
    """Gaussian, in float32."""
    count = math.prod(shape)
    # NumPy promises the same raw bits in later releases, but not the same normal numbers.
    bits = np.random.SFC64(seed).random_raw(-(-count // 4))
    values = _normal_quantiles().take(bits.astype("<u8", copy=False).view("<u2")[:count])
    values *= deviation
    return values.reshape(shape)


@functools.cache
def _normal_quantiles() -> np.ndarray:
    quantile = statistics.NormalDist().inv_cdf
    return np.array([quantile((n + 0.5) / 2**16) for n in range(2**16)], np.float32)


def blurred(values: np.ndarray, sigmas: Sequence[float]) -> np.ndarray:
    """With a Gaussian of that deviation along each axis, in pixels. Edges are reflected."""
    kernels = [cv2.getGaussianKernel(2 * int(4 * s + 0.5) + 1, s, cv2.CV_32F) for s in sigmas]

    def filtered(plane: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        result = cv2.sepFilter2D(plane, -1, across, down, borderType=cv2.BORDER_REFLECT)
        return result.reshape(plane.shape)

    if len(sigmas) == 2:
        return filtered(values, *kernels)
    volume = filtered(values.reshape(len(values), -1), kernels[0], _UNCHANGED).reshape(values.shape)
    for plane in volume:
        plane[...] = filtered(plane, *kernels[1:])
    return volume


def resized(values: np.ndarray, size: Sequence[int], interpolation: int) -> np.ndarray:
    """To `size`, by one of OpenCV's interpolations."""

    def of_plane(plane: np.ndarray, height: int, width: int) -> np.ndarray:
        result = cv2.resize(plane, (width, height), interpolation=interpolation)
        return result.reshape(height, width, *plane.shape[2:])

    if len(size) == 2:
        return of_plane(values, *size)
    planes = np.stack([of_plane(plane, *size[1:]) for plane in values])
    lines = of_plane(planes.reshape(len(planes), -1), size[0], planes[0].size)
    return lines.reshape(size[0], *planes.shape[1:])


def subsampled(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """To `size`, with the pixel under each new one's centre."""
    for axis, side in enumerate(size):
        step, rest = divmod(values.shape[axis], side)
        if rest:
            values = values.take(nearest_voxels(np.arange(side), values.shape[axis], side), axis)
        else:
            values = values[(slice(None),) * axis + (slice(step // 2, None, step),)]
    return values.copy()
