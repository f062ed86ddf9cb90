"""How to weigh the gradients of a batch's parts, which are ranks' rows or micro-batches."""

from typing import Any

import keras
import tensorflow as tf

from tfpipe.console import warn
from tfpipe.feed import padded_labels


def _losses(model: keras.Model) -> list[Any]:
    given = tf.nest.flatten(getattr(model, "loss", None))
    return [keras.losses.get(loss) for loss in given if loss is not None]


def _reductions(model: keras.Model) -> set[str]:
    names = {"mean_with_sample_weight": "weighted mean", "sum": "sum", "none": "sum", None: "sum"}
    usual = "weighted mean" if padded_labels.adopted(model) else "mean"
    return {names.get(getattr(loss, "reduction", ""), usual) for loss in _losses(model)}


def is_summed(model: keras.Model) -> bool:
    return _reductions(model) == {"sum"}


def share(model: keras.Model, batch: Any) -> tf.Tensor:
    """The weight of this part's gradient: the denominator that its loss was divided by."""
    x, _, weights = keras.utils.unpack_x_y_sample_weight(batch)
    weights = [w for w in tf.nest.flatten(weights) if w is not None]
    if is_summed(model):
        return tf.constant(1.0)
    if weights and _reductions(model) == {"weighted mean"}:
        return tf.reduce_sum(tf.cast(weights[0], tf.float32))
    first = next(field for field in tf.nest.flatten(x) if field is not None)
    return tf.cast(tf.shape(first)[0], tf.float32)


def warn_if_indivisible(model: keras.Model) -> None:
    reasons = [f"{name_of(loss)} mixes a batch's rows" for loss in _losses(model) if _mixes(loss)]
    if len(_reductions(model)) > 1:
        reasons.append("the losses have different reductions")
    if is_summed(model) and model.losses:
        reasons.append("a summed loss counts the regularizers once for each part")
    if reasons:
        warn(
            f"The loss can't be divided exactly: {'; '.join(reasons)}. It is computed on each "
            "rank's rows, or each micro-batch, so the result depends on how many there are."
        )


def name_of(loss: Any) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def _mixes(loss: Any) -> bool:
    function = getattr(loss, "fn", loss)
    if function in (keras.losses.dice, keras.losses.tversky):
        return getattr(loss, "axis", None) is None or 0 in tf.nest.flatten(loss.axis)
    return function is keras.losses.circle
