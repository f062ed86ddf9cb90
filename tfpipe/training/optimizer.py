"""`distribute`: an optimizer that averages gradients over the ranks before it applies them."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.training import job, stock_fit


def distribute(optimizer: keras.Optimizer | str) -> keras.Optimizer:
    """Makes `optimizer` step by the gradient of the global batch, and returns it.

    With it, Keras's own `fit` starts from rank 0's weights, reports figures over all ranks,
    averages BatchNorm's statistics after each epoch, and prints and writes on rank 0 alone.
    It is saved as the plain optimizer, so call `distribute` again on a model that you load.
    """
    optimizer = keras.optimizers.get(optimizer)
    job.init()
    stock_fit.adapt_keras()
    _adapt_loss_scaling()
    if not stock_fit.is_distributed(optimizer):
        optimizer.apply = functools.partial(_apply, optimizer)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        vars(optimizer.inner_optimizer).pop("apply", None)
    return optimizer


@functools.cache
def _adapt_loss_scaling() -> None:
    """Moves the averaging out to the loss scaler that `compile` wraps round an optimizer.

    The scaler skips a step whose gradients overflow. It must see the averaged ones, or a rank
    would skip alone.
    """
    scaler = keras.optimizers.LossScaleOptimizer
    original = scaler.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if stock_fit.is_distributed(self.inner_optimizer):
            distribute(self)

    scaler.__init__ = init


def _apply(
    optimizer: keras.Optimizer, grads: Sequence[Any], trainable_variables: Any = None
) -> Any:
    if job.init().size > 1:
        variables = trainable_variables or optimizer._trainable_variables
        grads = _average(list(grads), variables, optimizer.iterations)
    return type(optimizer).apply(optimizer, grads, trainable_variables)


def _average(grads: list[Any], variables: Sequence[Any], iterations: Any) -> list[Any]:
    # One buffer and one call: latency, not bandwidth, is the cost of many small tensors.
    dense = {i: tf.convert_to_tensor(g) for i, g in enumerate(grads) if g is not None}
    if not dense:
        raise UsageError("No variable has a gradient. Check that the loss depends on the model.")
    dtype = tf.float64 if any(g.dtype == tf.float64 for g in dense.values()) else tf.float32
    largest = max(variables, key=lambda variable: tf.TensorShape(variable.shape).num_elements())
    sample = tf.cast(tf.reshape(largest, [-1])[:16], dtype)
    sizes = [tf.TensorShape(variables[i].shape).num_elements() for i in dense]
    parts = [tf.reshape(tf.cast(g, dtype), [n]) for g, n in zip(dense.values(), sizes, strict=True)]
    device = "/GPU:0" if tf.config.get_visible_devices("GPU") else job.CPU
    mean = job.total(tf.concat([*parts, sample], 0), "gradients", device) / job.init().size
    *parts, mean_sample = tf.split(mean, [*sizes, -1])

    alike = tf.reduce_max(tf.abs(mean_sample - sample) - 1e-4 * tf.abs(sample)) < 1e-5
    message = "The ranks start from different weights. Call tfpipe.broadcast(model) first."
    with tf.control_dependencies([tf.Assert((iterations > 0) | alike, [message])]):
        for (i, grad), part in zip(dense.items(), parts, strict=True):
            grads[i] = tf.cast(tf.reshape(part, variables[i].shape), grad.dtype)
    return grads
