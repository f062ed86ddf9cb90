"""What the parts of a batch, which are ranks' rows or micro-batches, must know of one another.

A step takes the mean of the parts' gradients, each weighted by its *share*. For a loss that is a
mean over rows, that is the whole batch's gradient. Any other loss has a denominator of its own,
such as its number of unmasked values, and a synchronized BatchNorm needs the others' moments.

Where they can, the ranks exchange those numbers inside the step. Under XLA or in micro-batches they
can't. A single loss's denominator then becomes the share, and anything else raises `NeedsExchange`.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.distributed import devices, job
from tfpipe.errors import Error, UsageError
from tfpipe.training import keras_patches, keras_private, replicas
from tfpipe.training.keras_patches import SUMS

SUM = "sum"


class NeedsExchange(Error):
    """The step needs a collective that it can't have. The text says what for."""


@dataclass
class BatchPart:
    """This rank's rows of a batch, or a micro-batch of them, while a step is traced.

    Attributes:
        real: 1, or 0 if all its rows are filler.
        share: Its rows or, where those are padded, its labels.
        counts_labels: Whether `share` is the number of labels of each output.
        denominators: Without exchange, each loss's so far. None is `share`, and `SUM` a sum's.
    """

    model: keras.Model
    real: tf.Tensor
    rows: tf.Tensor
    share: tf.Tensor
    exchanges: bool
    counts_labels: bool
    denominators: list[Any] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def name(self, what: str) -> str:
        """A name for the next collective, which is the same on every rank."""
        return f"{what}_{next(self.numbers)}"


_part: ContextVar[BatchPart | None] = ContextVar("part", default=None)


@contextmanager
def computing(
    model: keras.Model, batch: Any, real: tf.Tensor, exchanges: bool
) -> Iterator[BatchPart]:
    _, _, weights = keras.utils.unpack_x_y_sample_weight(batch)
    rows = share = row_count(batch)
    counts_labels = keras_patches.has_padded_labels() and not has_summed_loss(model)
    if counts_labels and weights is not None:
        first, *others = tf.nest.flatten(weights)
        share = tf.reduce_sum(tf.cast(first, tf.float32))
        # Where the outputs are masks, each has its own number of voxels that count.
        counts_labels = not others or first.shape.rank < 4
    part = BatchPart(model, real, rows, share, exchanges, counts_labels)
    token = _part.set(part)
    try:
        yield part
    finally:
        _part.reset(token)


def row_count(batch: Any) -> tf.Tensor:
    first = next(field for field in tf.nest.flatten(batch) if field is not None)
    if isinstance(first, tf.RaggedTensor):
        return tf.cast(first.nrows(), tf.float32)
    return tf.cast(tf.concat([tf.shape(first), [1]], 0)[0], tf.float32)  # it may be one number


def other_share(part: BatchPart) -> tuple[tf.Tensor | None, bool]:
    """The weight that the part's losses need in place of `share`, and whether parts add up."""
    denominators = part.denominators
    if all(denominator is None for denominator in denominators):
        return None, False
    if all(denominator is SUM for denominator in denominators):
        if part.model.losses:
            raise NeedsExchange("a summed loss with regularizers")
        return tf.constant(1.0), True
    if len(denominators) > 1:
        raise NeedsExchange("losses with different denominators")
    return denominators[0], False


def reduce_loss(reduce: Callable[..., Any], values: Any, weights: Any, **options: Any) -> Any:
    """A part's loss, scaled so that the mean over the parts is the whole batch's loss."""
    loss = reduce(values, weights, **options)
    part = _part.get()
    if part is None:
        return loss
    denominator = _denominator(part, reduce, values, weights, options)
    if not part.exchanges:
        part.denominators.append(denominator)
        return loss
    if denominator is None:
        return loss
    counts = [part.share, 0.0 if denominator is SUM else denominator]
    sent = tf.stop_gradient(tf.math.multiply_no_nan(tf.stack(counts), part.real))
    shares, denominators = tf.unstack(job.total(sent, part.name("counts"), devices.current()), 2)
    factor = tf.math.divide_no_nan(shares, part.share)
    if denominator is not SUM:
        factor *= tf.math.divide_no_nan(sent[1], denominators)
    return loss * tf.cast(factor, loss.dtype)


def _denominator(
    part: BatchPart, reduce: Callable[..., Any], values: Any, weights: Any, options: dict[str, Any]
) -> Any:
    reduction = options.get("reduction")
    mask = options.get("mask")
    if reduction in SUMS:
        # A sum that the model wasn't compiled with is a piece of some loss of the user's own.
        return SUM if has_summed_loss(part.model) else None
    weighted = reduction == "mean_with_sample_weight" and weights is not None
    if mask is None and (part.counts_labels or not weighted):
        return None
    if not weighted:
        return tf.reduce_sum(tf.cast(mask, tf.float32))
    # Keras's own arithmetic on the weights and the mask, which it lines up in several ways.
    ones = tf.ones(tf.shape(weights if mask is None else mask))
    return reduce(ones, weights, mask=mask, reduction="sum", dtype="float32")


def moments(original: Callable[..., Any], layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
    """The mean and variance of a synchronized BatchNorm, over the rows of all ranks."""
    mean, variance = original(layer, inputs, mask)
    if not layer.synchronized or job.init().size == 1:
        return mean, variance
    part = _part.get()
    if part and not part.exchanges:
        raise NeedsExchange("a synchronized BatchNormalization")
    values = tf.size(inputs, tf.int64) // tf.size(mean, tf.int64)
    count = tf.cast(values if mask is None else tf.math.count_nonzero(mask), tf.float64)
    count *= tf.cast(part.real if part else 1, tf.float64)
    # In float64, since the variance is a small difference of large squares.
    wide_mean, wide_variance = (tf.reshape(tf.cast(m, tf.float64), [-1]) for m in (mean, variance))
    sums = tf.stack([tf.ones_like(wide_mean), wide_mean, wide_variance + wide_mean**2])
    if part:
        name = part.name("moments")
    else:
        name = f"moments_{layer.path.replace('/', '_')}"
    share = tf.cast(part.share * part.real if part else 1, tf.float64)
    counts, totals, squares = tf.unstack(_total(tf.math.multiply_no_nan(sums, count), share, name))
    wide_mean = tf.math.divide_no_nan(totals, counts)
    wide_variance = tf.nn.relu(tf.math.divide_no_nan(squares, counts) - wide_mean**2)
    return [tf.reshape(tf.cast(m, mean.dtype), tf.shape(mean)) for m in (wide_mean, wide_variance)]


def _total(tensor: tf.Tensor, share: tf.Tensor, name: str) -> tf.Tensor:
    """The sum over the ranks. Every rank's loss depends on it, each by its `share`."""

    @tf.custom_gradient
    def total(tensor: tf.Tensor) -> Any:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            sent = tf.ensure_shape(tf.math.multiply_no_nan(upstream, share), tensor.shape)
            summed = job.total(sent, f"{name}_gradient", devices.current())
            return tf.math.divide_no_nan(summed, share)  # the step multiplies by it again

        return tf.ensure_shape(job.total(tensor, name, devices.current()), tensor.shape), gradient

    return total(tensor)


@contextmanager
def leaving_no_trace(model: keras.Model) -> Iterator[None]:
    """For a step on filler alone: the metrics and this rank's own statistics stay as they were."""
    layers = keras_private.all_layers(model)
    shared = {
        id(v) for layer in layers if getattr(layer, "synchronized", False) for v in layer.weights
    }
    statistics = [v for v in replicas.statistics(model) if id(v) not in shared]
    kept = {id(v): np.array(v.numpy()) for v in statistics + model.metrics_variables}
    yield
    for variable in statistics + model.metrics_variables:  # a first step creates the metrics
        variable.assign(kept.get(id(variable), np.zeros(variable.shape)))


def _losses(model: keras.Model) -> list[Any]:
    given = tf.nest.flatten(getattr(model, "loss", None))
    return [keras.losses.get(inner_loss(loss)) for loss in given if loss is not None]


def inner_loss(loss: Any) -> Any:
    """The user's loss inside a wrapper of ours, or else `loss` itself."""
    return getattr(loss, "inner_loss", loss)


def has_summed_loss(model: keras.Model) -> bool:
    return any(getattr(loss, "reduction", "mean") in SUMS for loss in _losses(model))


def check_divisible(model: keras.Model) -> None:
    for loss in _losses(model):
        if _mixes_rows(loss):
            raise UsageError(
                f"{loss_name(loss)} mixes a batch's rows, so its result would depend on the number "
                "of ranks or micro-batches. Give Dice or Tversky an axis= without 0, such as "
                "(1, 2, 3). For a loss of each rank's rows, call it in a function of your own."
            )


def loss_name(loss: Any) -> str:
    if isinstance(loss, str):
        return loss
    return getattr(loss, "__name__", type(loss).__name__)


def _mixes_rows(loss: Any) -> bool:
    function = getattr(loss, "fn", loss)
    if function in (keras.losses.dice, keras.losses.tversky):
        return getattr(loss, "axis", None) is None or 0 in tf.nest.flatten(loss.axis)
    return function is keras.losses.circle
