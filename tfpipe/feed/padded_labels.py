"""Makes a compiled model's loss and metrics means over the labels that exist.

Keras's usual loss divides by all places in a batch, padding included, so it would shrink with the
width. Keras also averages batches by their rows, and gives `metrics=` no weights.
"""

import threading
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tfpipe.feed.bridge import plain
from tfpipe.feed.origin import origin_of

MEANS = ("sum_over_batch_size", "mean")
_SUMS = ("sum", "none", None)


class _Step(threading.local):
    """What the step that is being traced, or run eagerly, has passed to the loss."""

    computing = False
    count: Any = None


_step = _Step()


def computing() -> bool:
    return _step.computing


def adopted(model: keras.Model) -> bool:
    return "call" in getattr(getattr(model, "_compile_loss", None), "__dict__", ())


def adopt(model: keras.Model, *datasets: object) -> None:
    """If a dataset has padded labels, patches the loss and metrics until the next `compile`."""
    padded = any(origin and origin.padded_labels for origin in map(origin_of, datasets))
    loss, metrics = (getattr(model, f"_compile_{name}", None) for name in ("loss", "metrics"))
    if not padded or loss is None or adopted(model):
        return
    loss.call = plain(partial(_loss, loss, model._loss_tracker))
    if metrics is not None:
        metrics.update_state = plain(partial(_metrics, metrics))
    model.train_function = model.test_function = None


def _label_weights(sample_weight: Any) -> Any:
    """The first output's weights if it has one for each label, and otherwise None."""
    first = next((w for w in tf.nest.flatten(sample_weight) if w is not None), None)
    return first if first is not None and first.ndim >= 2 else None


def _loss(loss: Any, tracker: Any, y: Any, found: Any, sample_weight: Any = None) -> Any:
    _step.count = None
    if (weights := _label_weights(sample_weight)) is None:
        return type(loss).call(loss, y, found, sample_weight)
    y, found = _with_last_axis(y, found, weights)
    if not loss.built:
        loss.build(y, found)
    if not any(flat.loss.reduction in _SUMS for flat in loss._flat_losses):
        _step.count = tf.reduce_sum(weights)
    for mean in (tracker, *loss.metrics):
        mean.update_state = plain(partial(_average, mean))
    _step.computing = True
    try:
        return type(loss).call(loss, y, found, sample_weight)
    finally:
        _step.computing = False


def _average(mean: keras.metrics.Mean, value: Any, sample_weight: Any = None) -> None:
    """Updates a mean so that each batch counts by its number of labels."""
    graph = getattr(_step.count, "graph", None)  # a count from another trace is of no use
    current = _step.count is not None and graph is getattr(value, "graph", None)
    type(mean).update_state(mean, value, _step.count if current else sample_weight)


def _metrics(metrics: Any, y: Any, found: Any, sample_weight: Any = None) -> None:
    if (weights := _label_weights(sample_weight)) is None:
        return type(metrics).update_state(metrics, y, found, sample_weight)
    y, found = _with_last_axis(y, found, weights)
    if not metrics.built:
        metrics.build(y, found)
    outputs = zip(metrics._flatten_y(y), metrics._flatten_y(found), strict=False)
    lists = zip(metrics._flat_metrics, metrics._flat_weighted_metrics, outputs, strict=False)
    for unweighted, weighted, (label, output) in lists:
        extra = [None] * (label.ndim - weights.ndim)
        weight = weights[(..., *extra)]
        if unweighted:
            unweighted.update_state(label, output, tf.cast(weight != 0, weight.dtype))
        if weighted:
            weighted.update_state(label, output, weight)


def _with_last_axis(y: Any, found: Any, weight: tf.Tensor) -> tuple[Any, Any]:
    """Adds a last axis where there is one output for each label, as from a sigmoid.

    Keras averages over the last axis, which would otherwise be the padded one.
    """
    if tf.nest.is_nested(y) or tf.nest.is_nested(found) or y.ndim != weight.ndim or y.ndim > 2:
        return y, found
    if found.ndim == y.ndim:
        return y[..., None], found[..., None]
    return (y[..., None] if found.shape[-1] == 1 else y), found
