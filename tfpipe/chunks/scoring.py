"""Dice, precision and recall against a label volume, a chunk at a time."""

from collections import defaultdict
from typing import Any

import numpy as np

from tfpipe.chunks.grid import default_chunk
from tfpipe.console import progress
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging.geometry import Grid, difference, in_unit_of, same, turn_towards
from tfpipe.imaging.reading import open_volume
from tfpipe.imaging.volume import UNKNOWN_SIZE, Chunks, Volume, placed

_MOST_CLASSES = 256


def evaluate(
    result: Any, labels: Any, *, threshold: float | None = None, channel: int | None = None
) -> dict[str, dict[str, float | None]]:
    """Scores a result against a label volume, a chunk at a time.

    It returns `{name: {"dice": ..., "precision": ..., "recall": ...}}`, with None for a score whose
    denominator is 0. The names are "foreground", which is every value but 0, and each class number
    if the result has classes.

    Several channels count by their arg max, unless `channel` picks one. Probabilities count as
    foreground above `threshold`: 0.5 by default, or 127 if they were saved with `output="uint8"`.
    Labels that are stored along other axes are reoriented, and labels on another grid raise
    `DataError`.
    """
    ours = open_volume(result)
    truth = _on_same_grid(open_volume(labels), ours)
    if (*ours.shape[:3], 1) != truth.shape:
        raise DataError(f"The result is {ours.shape}, but the labels are {truth.shape}.")
    if channel is not None and not 0 <= channel < ours.shape[3]:
        raise UsageError(f"channel must be from 0 to {ours.shape[3] - 1}, not {channel}.")
    by_arg_max = ours.shape[3] > 1 and channel is None
    if by_arg_max and threshold is not None:
        raise UsageError("The result has several channels. Say which the threshold is for.")
    if threshold is None and not by_arg_max:
        scaled = ours.dtype == np.uint8 and ours.labels is False
        threshold = 0.5 if ours.dtype.kind == "f" else 127 if scaled else None

    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3, np.int64))
    chunks = Chunks(
        ours.shape[:3], default_chunk((*ours.shape[:3], 4 * ours.shape[3]), None, (32, 128, 128))
    )
    with progress("Scoring", len(chunks), "chunks") as advance:
        for box in chunks:
            block, true = ours.read(box), truth.read(box)[..., 0]
            found = block.argmax(axis=3) if by_arg_max else block[..., channel or 0]
            found = found if threshold is None else found > threshold
            counts["foreground"] += _overlap(found != 0, true != 0)
            for value in np.union1d(found, true).tolist() if threshold is None else ():
                if len(counts) > _MOST_CLASSES:
                    raise DataError(f"There are over {_MOST_CLASSES} classes. Give a threshold.")
                if value:
                    counts[f"{value:g}"] += _overlap(found == value, true == value)
            advance(1)

    def share(part: float, whole: float) -> float | None:
        return float(part / whole) if whole else None

    return {
        name: {
            "dice": share(2 * both, a + b),
            "precision": share(both, a),
            "recall": share(both, b),
        }
        for name, (both, a, b) in counts.items()
    }


def _on_same_grid(labels: Volume, result: Volume) -> Volume:
    """`labels`, reoriented like `result`. It compares as much geometry as both state."""
    pair = labels, result
    if any(volume.affine is None and volume.voxel_size == UNKNOWN_SIZE for volume in pair):
        return labels
    own, other = (placed(volume.affine, volume.voxel_size, volume.offset) for volume in pair)
    own, other = (
        in_unit_of(own, labels.forms, result.forms),
        in_unit_of(other, result.forms, labels.forms),
    )
    if (labels.affine is None) != (result.affine is None):
        own, other = (np.diag([*np.linalg.norm(a[:3, :3], axis=0), 1]) for a in (own, other))
    theirs, ours = (
        Grid(volume.shape[:3], affine[:, [2, 1, 0, 3]])
        for volume, affine in zip(pair, (own, other), strict=True)
    )
    turn = turn_towards(theirs, ours)
    if not same(turned := turn.grid(theirs), ours):
        raise DataError(
            f"The labels lie on another grid than the result: {difference(turned, ours)}. Bring "
            "them onto one."
        )
    fetch = turn.reader(labels.read, theirs.shape)
    return labels.then({"step": "turn"}, fetch, shape=(*turned.shape, labels.shape[3]))


def _overlap(found: np.ndarray, true: np.ndarray) -> list[int]:
    return [int(np.count_nonzero(part)) for part in (found & true, found, true)]
