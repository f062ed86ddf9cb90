"""Binary cross-entropy that leaves ignored labels out."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np


def masked_loss(label: Any, probability: Any) -> Any:
    """A Keras loss: each image's mean binary cross-entropy over the classes.

    Both arguments are `(rows, classes)`, and the result is `(rows,)`. An ignored label, which is
    NaN or -1, adds 0 to the sum, which is still divided by the number of classes.
    """
    return _loss(label, probability, 1.0, 1.0)


def balanced_loss(positives: Sequence[int], count: Any) -> Callable[[Any, Any], Any]:
    """`masked_loss`, in which a class's positives weigh, together, as much as its negatives.

    `count` is the number of labels that aren't ignored: one for each class, or one for all.
    """
    count = np.maximum(count, 2)
    share = np.clip(np.array(positives) / count, 1 / count, 1 - 1 / count).astype(np.float32)
    return lambda label, probability: _loss(label, probability, 1 - share, share)


def _loss(label: Any, probability: Any, positive: Any, negative: Any) -> Any:
    known = label >= 0
    label = keras.ops.where(known, label, 0.0)
    weight = keras.ops.where(known, label * positive + (1 - label) * negative, 0.0)
    return keras.ops.mean(weight * keras.ops.binary_crossentropy(label, probability), axis=-1)
