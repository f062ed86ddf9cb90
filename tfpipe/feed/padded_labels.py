"""Makes a compiled model's loss and metrics means over the labels that exist.

Keras's usual loss divides by all places in a batch, padding included, so it would shrink with the
width. Keras also averages batches by their rows, and gives `metrics=` no weights.
"""

import threading
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tfpipe.feed import in_use, keras_private
from tfpipe.feed.bridge import plain

MEANS = ("sum_over_batch_size", "mean")
SUMS = ("sum", "none", None)


class _Step(threading.local):
    """What the step that is being traced, or run eagerly, has passed to the loss."""

    computing = False
    count: Any = None


_step = _Step()


def computing() -> bool:
    return _step.computing


def adopt(model: keras.Model) -> None:
    """Patches the compiled loss and metrics. They change only while padded labels are in use."""
    loss, metrics = keras_private.compiled_loss(model), keras_private.compiled_metrics(model)
    if loss is None or "call" in vars(loss):
        return
    loss.call = plain(partial(_loss, loss, keras_private.loss_tracker(model)))
    if metrics is not None:
        metrics.update_state = plain(partial(_metrics, metrics))


def _label_weights(sample_weight: Any) -> Any:
    """The first output's weights if it has one for each label, and otherwise None."""
    first = next((w for w in tf.nest.flatten(sample_weight) if w is not None), None)
    for_each_label = first is not None and first.ndim >= 2
    return first if for_each_label and in_use.has_padded_labels() else None


def _loss(loss: Any, tracker: Any, y: Any, found: Any, sample_weight: Any = None) -> Any:
    _step.count = None
    if (weights := _label_weights(sample_weight)) is None:
        return type(loss).call(loss, y, found, sample_weight)
    y, found = _with_last_axis(y, found, weights)
    if not loss.built:
        loss.build(y, found)
    if not any(reduction in SUMS for reduction in keras_private.reductions(loss)):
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
    for unweighted, weighted, label, output in keras_private.metrics_by_output(metrics, y, found):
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
