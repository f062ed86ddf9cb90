"""The images whose scores disagree most with their labels, each with its activation map."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from tfpipe.chexnet import activation_maps, dataset
from tfpipe.chexnet.results import ScoredSplit
from tfpipe.distributed.world import World

_OF_A_KIND = 2  # negatives of a class, and as many positives
_MOST_CLASSES = 20
_SIDE = 224


class Mistake(NamedTuple):
    finding: str
    image: str
    kind: str
    score: float
    x_ray: Image.Image
    heat_map: Image.Image


def worst_cases(result: ScoredSplit, thresholds: Sequence[float | None]) -> list[Mistake]:
    """`thresholds` has an entry for each of the runs' classes. An ensemble's maps are averaged."""
    images = result.images
    labels = images.columns[dataset.LABEL]
    scores = result.scores
    pairs = _worst_pairs(labels, scores, thresholds)
    rows = sorted({row for row, _ in pairs})
    if not rows:
        return []
    batches = replace(images, world=World()).select(rows).batches()
    pixels = np.concatenate([batch["image"][batch["valid"]] for batch in batches])
    size = images.batch_size
    activations = []
    for member in result.members:
        mapper = activation_maps.activation_maps(member.model, member.flip)
        call = tf.function(mapper, reduce_retracing=True)
        of_batches = [call(pixels[start : start + size])[1] for start in range(0, len(rows), size)]
        activations.append(np.concatenate(of_batches)[..., member.places])

    def mistake(row: int, column: int) -> Mistake:
        place = rows.index(row)
        x_ray = Image.fromarray(pixels[place, ..., 0]).resize((_SIDE, _SIDE))
        warmths = [activation_maps.heat(maps[place, ..., column], _SIDE) for maps in activations]
        return Mistake(
            finding=result.sets.classes[column],
            image=str(images.columns[dataset.NAME][row]),
            kind=_kind(labels[row, column] == 1, thresholds[column] is not None),
            score=float(scores[row, column]),
            x_ray=x_ray,
            heat_map=activation_maps.overlay(np.asarray(x_ray), np.mean(warmths, axis=0)),
        )

    return [mistake(*pair) for pair in pairs]


def _worst_pairs(
    labels: np.ndarray, scores: np.ndarray, thresholds: Sequence[float | None]
) -> list[tuple[int, int]]:
    """(row, class) for the commonest classes. With a threshold, only errors count."""
    pairs = []
    for column in sorted(np.argsort(-(labels == 1).sum(axis=0), kind="stable")[:_MOST_CLASSES]):
        score = scores[:, column]
        negative = labels[:, column] == 0
        positive = labels[:, column] == 1
        threshold = thresholds[column]
        if threshold is not None:
            negative &= score >= threshold
            positive &= score < threshold
        for candidates, sign in ((negative, -1), (positive, 1)):
            worst = np.argsort(sign * score[candidates], kind="stable")[:_OF_A_KIND]
            pairs += [(int(row), int(column)) for row in np.flatnonzero(candidates)[worst]]
    return pairs


def _kind(is_positive: bool, has_threshold: bool) -> str:
    """Without a threshold, the model has said neither yes nor no."""
    if has_threshold:
        return "False negative" if is_positive else "False positive"
    return "Low for a positive" if is_positive else "High for a negative"
