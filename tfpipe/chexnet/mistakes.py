"""The images that a model gets wrong with the most confidence, with their activation maps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from tfpipe.chexnet import dataset, maps
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed.world import World

_EACH = 2  # false positives of a class, and as many false negatives
_MOST_CLASSES = 20
_SIDE = 224


class Mistake(NamedTuple):
    finding: str
    image: str
    is_positive: bool
    score: float
    picture: Image.Image


def worst(
    labels: np.ndarray, scores: np.ndarray, thresholds: Sequence[float | None]
) -> list[tuple[int, int]]:
    """The commonest classes' worst errors, as (row, class). A missing threshold is 0.5."""
    found = []
    for at in sorted(np.argsort(-(labels == 1).sum(axis=0), kind="stable")[:_MOST_CLASSES]):
        label, score, threshold = labels[:, at], scores[:, at], thresholds[at]
        said = score >= (0.5 if threshold is None else threshold)
        for wrong, sign in (((label == 0) & said, -1), ((label == 1) & ~said, 1)):
            rows = np.flatnonzero(wrong)[np.argsort(sign * score[wrong], kind="stable")[:_EACH]]
            found += [(int(row), int(at)) for row in rows]
    return found


def pictured(
    pairs: list[tuple[int, int]],
    images: Pipeline,
    scores: np.ndarray,
    models: Sequence[tuple[Any, Sequence[int]]],
) -> list[Mistake]:
    """Draws the activation map of each (row, class) pair. An ensemble's maps are averaged.

    `models` has each model, and the classes' indices among its outputs.
    """
    rows = sorted({row for row, _ in pairs})
    if not rows:
        return []
    batches = replace(images, world=World()).select(rows).batches()
    pixels = np.concatenate([batch["image"][batch["valid"]] for batch in batches])
    size, activations = images.batch_size, []
    for model, places in models:
        call = tf.function(maps.activation_maps(model), reduce_retracing=True)
        found = [call(pixels[at : at + size])[1] for at in range(0, len(rows), size)]
        activations.append(np.concatenate(found)[..., places])

    def mistake(row: int, at: int) -> Mistake:
        place = rows.index(row)
        grey = Image.fromarray(pixels[place, ..., 0]).resize((_SIDE, _SIDE))
        warmth = np.mean([maps.heat(own[place, ..., at], _SIDE) for own in activations], axis=0)
        finding, label = (images.source.classes or ())[at], images.columns[dataset.LABEL][row, at]
        name, picture = images.columns[dataset.NAME][row], maps.overlay(np.asarray(grey), warmth)
        return Mistake(finding, str(name), bool(label), float(scores[row, at]), picture)

    return [mistake(*pair) for pair in pairs]
