"""What a model's compiled losses are, and whether a batch's parts can compute them."""

from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.feed.padded_labels import SUMS


def _losses(model: keras.Model) -> list[Any]:
    given = tf.nest.flatten(getattr(model, "loss", None))
    return [keras.losses.get(loss) for loss in given if loss is not None]


def has_sum(model: keras.Model) -> bool:
    return any(getattr(loss, "reduction", "mean") in SUMS for loss in _losses(model))


def check_divisible(model: keras.Model) -> None:
    for loss in filter(_mixes_rows, _losses(model)):
        raise UsageError(
            f"{name_of(loss)} mixes a batch's rows, so its result would depend on the number of "
            "ranks or micro-batches. Give Dice or Tversky an axis= without 0, such as (1, 2, 3). "
            "For a loss of each rank's rows, call it in a function of your own."
        )


def name_of(loss: Any) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def _mixes_rows(loss: Any) -> bool:
    function = getattr(loss, "fn", loss)
    if function in (keras.losses.dice, keras.losses.tversky):
        return getattr(loss, "axis", None) is None or 0 in tf.nest.flatten(loss.axis)
    return function is keras.losses.circle
