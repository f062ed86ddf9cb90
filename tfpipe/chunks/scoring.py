"""The one scorer of masks: Dice, precision, recall and the 95% Hausdorff distance."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.chunks.grid import default_chunk
from tfpipe.console import progress
from tfpipe.errors import DataError, UsageError, import_extra
from tfpipe.imaging.geometry import Grid, difference, in_unit_of, same, turn_towards
from tfpipe.imaging.reading import open_volume
from tfpipe.imaging.volume import UNKNOWN_SIZE, Box, Chunks, Volume, affine_or_default

FOREGROUND = "foreground"  # the name for every value but 0
_MOST_CLASSES = 1024
_MOST_HELD = 2**29  # voxels of a volume whose distances are measured, for which it is held whole

ClassName = int | float | str


@dataclass(frozen=True)
class Score:
    """One class's numbers of voxels, and its 95% Hausdorff distance. NaN is undefined."""

    predicted: int = 0
    true: int = 0
    both: int = 0
    hd95: float = math.nan

    def figures(self) -> dict[str, float]:
        """As in MONAI, a class that the true mask lacks has no Dice."""
        return {
            "dice": _share(2 * self.both, self.predicted + self.true) if self.true else math.nan,
            "hd95": self.hd95,
            "found": self.predicted,
            "true": self.true,
            "precision": _share(self.both, self.predicted),
            "recall": _share(self.both, self.true),
        }


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan


def evaluate(
    result: Any, labels: Any, *, threshold: float | None = None, channel: int | None = None
) -> dict[str, dict[str, float | None]]:
    """Scores a result against a label volume, a chunk at a time.

    It returns `{name: {"dice": ..., "precision": ..., "recall": ...}}`, with None for a score whose
    denominator is 0, and for the Dice of a class that the labels lack. The names are "foreground",
    which is every value but 0, and each class number if the result has classes.

    Several channels count by their arg max, unless `channel` picks one. Probabilities count as
    foreground above `threshold`: 0.5 by default, or 127 if they were saved with `output="uint8"`.
    Labels that are stored along other axes are reoriented, and labels on another grid raise
    `DataError`.
    """
    scores = {}
    for name, score in of_volumes(result, labels, threshold, channel).items():
        figures = score.figures()
        scores[str(name)] = {
            key: None if math.isnan(figures[key]) else figures[key]
            for key in ("dice", "precision", "recall")
        }
    return scores


def of_volumes(
    result: Any,
    labels: Any,
    threshold: float | None = None,
    channel: int | None = None,
    distances: bool = False,
) -> dict[ClassName, Score]:
    """As `evaluate`. `distances` are measured if the volume has a scale and fits in memory."""
    result_volume = open_volume(result)
    truth = _on_same_grid(open_volume(labels), result_volume)
    if (*result_volume.shape[:3], 1) != truth.shape:
        raise DataError(f"The result is {result_volume.shape}, but the labels are {truth.shape}.")
    if channel is not None and not 0 <= channel < result_volume.shape[3]:
        raise UsageError(f"channel must be from 0 to {result_volume.shape[3] - 1}, not {channel}.")
    by_arg_max = result_volume.shape[3] > 1 and channel is None
    if by_arg_max and threshold is not None:
        raise UsageError("The result has several channels. Say which the threshold is for.")
    chunks = Chunks(
        result_volume.shape[:3],
        default_chunk((*result_volume.shape[:3], 4 * result_volume.shape[3]), None, (32, 128, 128)),
    )
    if threshold is None and not by_arg_max:
        threshold = _usual_threshold(result_volume, chunks)

    def masks(box: Box) -> tuple[np.ndarray, np.ndarray]:
        block = result_volume.read(box)
        true = truth.read(box)[..., 0]
        if by_arg_max:
            predicted = block.argmax(axis=3)
        else:
            predicted = block[..., channel or 0]
        if threshold is None:
            return (predicted, true)
        return (predicted > threshold, true != 0)

    scale = next(
        (v.voxel_size for v in (result_volume, truth) if v.voxel_size != UNKNOWN_SIZE), None
    )
    if distances and scale and math.prod(result_volume.shape[:3]) <= _MOST_HELD:
        predicted, true = _held(masks, chunks)
        scores = of_masks(predicted, true, np.divide(scale, 1e6))
    else:
        overlap = _Overlap()
        with progress("Scoring", len(chunks), "chunks") as advance:
            for box in chunks:
                overlap.add(*masks(box))
                advance(1)
        scores = overlap.scores()
    if threshold is None:
        return scores
    return {FOREGROUND: scores[FOREGROUND]}


def _usual_threshold(result: Volume, chunks: Chunks) -> float | None:
    """None for a result that holds classes."""
    if result.dtype.kind != "f":
        if result.dtype == np.uint8 and result.labels is False:
            return 127
        return None
    may_be_classes = result.labels is not False and result.shape[3] == 1
    whole = ((block % 1 == 0).all() for block in map(result.read, chunks))
    return None if may_be_classes and all(whole) else 0.5


def _held(masks: Any, chunks: Chunks) -> list[np.ndarray]:
    whole: list[np.ndarray] = []
    for box in chunks:
        for number, block in enumerate(masks(box)):
            if number == len(whole):
                whole.append(np.empty(chunks.shape, block.dtype))
            whole[number][box] = block
    return whole


def of_masks(
    predicted: np.ndarray, true: np.ndarray, spacing: Any, foreground: bool = True
) -> dict[ClassName, Score]:
    """The scores of two arrays of classes. `spacing` has a voxel's sides, in millimetres."""
    overlap = _Overlap()
    overlap.add(predicted, true)
    scores = overlap.scores()
    if not foreground:
        del scores[FOREGROUND]
    for name, score in scores.items():
        if score.predicted and score.true:
            a, b = (mask != 0 if name == FOREGROUND else mask == name for mask in (predicted, true))
            scores[name] = Score(score.predicted, score.true, score.both, _hd95(a, b, spacing))
        elif score.predicted or score.true:
            scores[name] = Score(score.predicted, score.true, score.both, math.inf)
    return scores


class _Overlap:
    """Counts each class's voxels in the found mask, the true mask and both."""

    def __init__(self) -> None:
        self.counts: list[Counter[ClassName]] = [Counter(), Counter(), Counter()]

    def add(self, predicted: np.ndarray, true: np.ndarray) -> None:
        labelled = (predicted != 0) | (true != 0)
        predicted = predicted[labelled]
        true = true[labelled]
        for counts, values in zip(
            self.counts, (predicted, true, predicted[predicted == true]), strict=True
        ):
            classes, sizes = np.unique(values[values != 0], return_counts=True)
            names = [value if value % 1 else int(value) for value in classes.tolist()]
            counts.update(dict(zip(names, sizes.tolist(), strict=True)))
            if len(counts) > _MOST_CLASSES + 1:
                raise DataError(f"There are over {_MOST_CLASSES:,} classes. Give a threshold.")
        either = predicted != 0, true != 0, (predicted != 0) & (true != 0)
        for counts, mask in zip(self.counts, either, strict=True):
            counts[FOREGROUND] += int(np.count_nonzero(mask))

    def scores(self) -> dict[ClassName, Score]:
        classes = sorted({name for counts in self.counts for name in counts} - {FOREGROUND})
        names: list[ClassName] = [FOREGROUND, *classes]
        return {name: Score(*(counts[name] for counts in self.counts)) for name in names}


def _hd95(a: np.ndarray, b: np.ndarray, spacing: Any) -> float:
    """The larger of the two 95th percentiles, of distances from one surface to the other."""
    ndimage = import_extra("scipy.ndimage", "volumes")
    tree = import_extra("scipy.spatial", "volumes").KDTree
    (box,) = ndimage.find_objects((a | b).view(np.uint8))
    surfaces = (mask ^ ndimage.binary_erosion(mask) for mask in (a[box], b[box]))
    one, other = (np.argwhere(surface) * spacing for surface in surfaces)
    pairs = (one, other), (other, one)
    return max(float(np.percentile(tree(to).query(start)[0], 95)) for start, to in pairs)


def _on_same_grid(labels: Volume, result: Volume) -> Volume:
    """`labels`, reoriented like `result`. It compares as much geometry as both state."""
    pair = labels, result
    if any(volume.affine is None and volume.voxel_size == UNKNOWN_SIZE for volume in pair):
        return labels

    def grid_of(volume: Volume, other: Volume) -> Grid:
        affine = affine_or_default(volume.affine, volume.voxel_size, volume.offset)
        affine = in_unit_of(affine, volume.forms, other.forms)
        if (volume.affine is None) != (other.affine is None):  # only their spacings can be compared
            affine = np.diag([*np.linalg.norm(affine[:3, :3], axis=0), 1])
        return Grid(volume.shape[:3], affine[:, [2, 1, 0, 3]])

    theirs = grid_of(labels, result)
    ours = grid_of(result, labels)
    turn = turn_towards(theirs, ours)
    turned = turn.grid(theirs)
    if not same(turned, ours):
        raise DataError(
            f"The labels lie on another grid than the result: {difference(turned, ours)}. Bring "
            "them onto one."
        )
    fetch = turn.reader(labels.read, theirs.shape)
    return labels.then({"step": "turn"}, fetch, shape=(*turned.shape, labels.shape[3]))
