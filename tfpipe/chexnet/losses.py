"""Losses that leave out the ignored labels."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from tfpipe.errors import UsageError

Loss = Callable[[Any, Any], Any]


def masked_loss(label: Any, probability: Any) -> Any:
    """A Keras loss: each image's mean binary cross-entropy over the classes.

    Both arguments are `(rows, classes)`, and the result is `(rows,)`. An ignored label, which is
    NaN or -1, adds 0 to the sum, which is still divided by the number of classes.
    """
    return _cross_entropy(label, probability, 1.0, 1.0, 0.0)


def smoothed_loss(smoothing: float) -> Loss:
    """`masked_loss`, with the labels moved towards one half by the share `smoothing`."""
    return lambda label, probability: _cross_entropy(label, probability, 1.0, 1.0, smoothing)


def balanced_loss(positives: Sequence[int], count: Any, smoothing: float = 0.0) -> Loss:
    """`masked_loss`, in which a class's positives weigh, together, as much as its negatives.

    `count` is the number of labels that aren't ignored: one for each class, or one for all.
    """
    count = np.maximum(count, 2)
    share = np.clip(np.array(positives) / count, 1 / count, 1 - 1 / count).astype(np.float32)
    return lambda label, probability: _cross_entropy(
        label, probability, 1 - share, share, smoothing
    )


def _cross_entropy(
    label: Any, probability: Any, positive: Any, negative: Any, smoothing: float
) -> Any:
    known = label >= 0
    label = keras.ops.where(known, label, 0.0)
    weight = keras.ops.where(known, label * positive + (1 - label) * negative, 0.0)
    target = label * (1 - smoothing) + smoothing / 2
    return keras.ops.mean(weight * keras.ops.binary_crossentropy(target, probability), axis=-1)


def own_loss(given: Any, classes: int, has_ignored_labels: bool) -> Any:
    """A user's loss, checked, and made to skip ignored labels unless it does so itself."""
    try:
        loss = keras.losses.get(given)
    except (ValueError, TypeError):
        raise UsageError(
            f"loss must be a Keras loss, its name or a function, not {given!r}."
        ) from None
    if getattr(loss, "from_logits", False):
        raise UsageError("The model gives probabilities, so its loss needs from_logits=False.")
    if not has_ignored_labels:
        return loss
    ignored = keras.ops.full((2, classes), np.nan)
    if np.isfinite(loss(ignored, keras.ops.full((2, classes), 0.5))).all():
        return loss
    return _SkippingIgnored(loss)


class _SkippingIgnored(keras.Loss):
    """Shows the loss an ignored label as a no that was scored 0. That has no gradient."""

    def __init__(self, loss: Any) -> None:
        super().__init__(reduction=getattr(loss, "reduction", "sum_over_batch_size"))
        self.inner_loss = loss  # which `fit` checks and records
        self.of_rows = getattr(loss, "call", loss)

    def call(self, label: Any, probability: Any) -> Any:
        known = label >= 0
        return self.of_rows(*(keras.ops.where(known, part, 0.0) for part in (label, probability)))
