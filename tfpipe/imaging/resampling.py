"""Resampling `(A, B, C, channels)` values: to another spacing, or onto any other grid."""

from typing import Any

import numpy as np

from tfpipe.errors import import_extra
from tfpipe.imaging.geometry import Grid
from tfpipe.imaging.volume import Box, Fetch, Triple


def resized(read: Fetch, have: Triple, want: Triple, nearest: bool) -> Fetch:
    """Reads boxes of the same field of view, resampled from the shape `have` to `want`.

    A box reads only what it needs, and its values are the same as in any larger box.
    """
    if have == want:
        return read
    shrinking_first = sorted(range(3), key=lambda axis: want[axis] / have[axis])

    def fetch(box: Box) -> np.ndarray:
        taps = [_taps(*each, nearest) for each in zip(box, have, want, strict=True)]
        block = read(tuple(slice(int(at.min()), int(at.max()) + 1) for at, _ in taps))
        for axis in shrinking_first:
            at, weights = taps[axis]
            if weights is not None:
                block = _weighted(block, axis, at - at.min(), weights)
            elif have[axis] != want[axis]:
                block = block[(slice(None),) * axis + (at - at.min(),)]
        return block

    return fetch


def _taps(part: slice, have: int, want: int, nearest: bool) -> tuple[np.ndarray, Any]:
    """For each new voxel, the old ones that it is made of, and their weights."""
    new = np.arange(part.start, part.stop)
    if nearest or have == want:
        return (2 * new + 1) * have // (2 * want), None
    # Linear weights. When shrinking they span as many old voxels as a new one, which smooths.
    centres, radius = (new[:, None] + 0.5) * have / want - 0.5, max(have / want, 1)
    at = (np.floor(centres - radius) + 1 + np.arange(np.ceil(2 * radius))).astype(np.int64)
    weights = np.maximum(1 - np.abs(at - centres) / radius, 0) * ((at >= 0) & (at < have))
    return at.clip(0, have - 1), (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _weighted(block: np.ndarray, axis: int, at: np.ndarray, weights: np.ndarray) -> np.ndarray:
    rows = np.arange(0, at.size + 1, at.shape[1])
    matrix = import_extra("scipy.sparse", "volumes").csr_array((weights.ravel(), at.ravel(), rows))
    # The other axes keep their order in memory, which makes the copy cheap.
    order = sorted(range(4), key=lambda other: (other != axis, -abs(block.strides[other])))
    moved = block.transpose(order)
    result = matrix @ np.ascontiguousarray(moved, np.float32).reshape(len(moved), -1)
    return result.reshape(len(at), *moved.shape[1:]).transpose(np.argsort(order))


def onto(voxels: np.ndarray, grid: Grid, target: Grid, nearest: bool) -> np.ndarray:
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
