"""All of a step's gradients as one flat tensor, and their all-reduce.

One tensor means one collective, whose latency is paid once. The step's header, a few numbers that
`step.py` defines, is appended to the tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.feed import keras_private
from tfpipe.training import devices, job, replicas


@dataclass(frozen=True)
class Layout:
    """Where each variable's gradient is in the flat tensor. The type is None if it has none."""

    variables: Sequence[keras.Variable]
    types: Sequence[tf.DType | None]

    @property
    def dtype(self) -> tf.DType:
        return tf.float64 if tf.float64 in [t for t in self.types if t] else tf.float32

    def pack(self, tensors: Sequence[Any]) -> tf.Tensor:
        present = [tensor for tensor, kind in zip(tensors, self.types, strict=True) if kind]
        dense = (tf.cast(tf.convert_to_tensor(tensor), self.dtype) for tensor in present)
        parts = zip(dense, self.sizes(), strict=True)
        return tf.concat([tf.reshape(part, [size]) for part, size in parts], 0)

    def unpack(self, flat: tf.Tensor) -> list[Any]:
        parts = iter(tf.split(flat, self.sizes()))
        return [
            tf.cast(tf.reshape(next(parts), variable.shape), kind) if kind else None
            for variable, kind in zip(self.variables, self.types, strict=True)
        ]

    def sizes(self) -> list[int]:
        shapes = (v.shape for v, kind in zip(self.variables, self.types, strict=True) if kind)
        return [tf.TensorShape(shape).num_elements() for shape in shapes]


def layout_of(optimizer: keras.Optimizer, grads: Sequence[Any], variables: Any) -> Layout:
    if all(grad is None for grad in grads):
        raise UsageError("No variable has a gradient. Check that the loss depends on the model.")
    variables = list(variables or keras_private.optimized_variables(optimizer))
    if not optimizer.built:
        with tf.init_scope():
            optimizer.build(variables)
    return Layout(variables, [None if grad is None else grad.dtype for grad in grads])


def weighted(flat: tf.Tensor, header: tf.Tensor) -> tf.Tensor:
    """What a rank sends: its gradients times their share, which is the header's first entry."""
    header = tf.cast(header, flat.dtype)
    return tf.concat([tf.math.multiply_no_nan(flat, header[0]), header], 0)


def all_reduce(
    optimizer: keras.Optimizer, layout: Layout, sent: tf.Tensor, summed: bool = False
) -> tuple[tf.Tensor, tf.Tensor]:
    """The flat gradients for `optimizer` to apply, and the sum of the ranks' headers."""
    size = sum(layout.sizes())
    accumulating = bool(replicas.accumulators(optimizer))
    if not accumulating:
        sent = job.total(sent, "gradients", devices.current())
    flat, header = tf.split(sent, [size, sent.shape[0] - size])
    if accumulating:
        return _accumulate(optimizer, layout, flat, header, summed)
    return (flat if summed else tf.math.divide_no_nan(flat, header[0])), header


def _accumulate(
    optimizer: keras.Optimizer, layout: Layout, flat: tf.Tensor, header: tf.Tensor, summed: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """For Keras's `gradient_accumulation_steps`: gradients stay on their rank until the update.

    Only headers are exchanged at every step, since a step's weight depends on all ranks' rows.
    """
    inner, ranks = replicas.inner(optimizer), job.init().size
    overflow = tf.cast(~tf.reduce_all(tf.math.is_finite(flat)), flat.dtype)
    headers = job.stacked(tf.concat([header, [overflow]], 0), "headers", devices.current())
    header, overflows = tf.split(tf.reduce_sum(headers, 0), [header.shape[0], 1])
    # A loss scaler then skips the step on all ranks, and leaves the accumulators alone.
    skipped = (overflows[0] > 0) & (inner is not optimizer)
    own = (flat if summed else tf.math.divide_no_nan(flat, header[0])) * ranks
    own = tf.where(skipped, tf.constant(float("nan"), own.dtype), own)
    held = [keras_private.accumulator_of(inner, variable) for variable in layout.variables]

    def update() -> tf.Tensor:
        earlier = type(optimizer).scale_loss(optimizer, layout.pack(held))
        for accumulator in held:
            accumulator.assign(tf.zeros_like(accumulator))
        return job.total(own + tf.cast(earlier, own.dtype), "gradients", devices.current()) / ranks

    due = tf.equal((keras_private.steps_taken(inner) + 1) % inner.gradient_accumulation_steps, 0)
    return tf.cond(due & ~skipped, update, lambda: own), header


def weight_sample(variables: Sequence[keras.Variable]) -> tf.Tensor:
    """A few of the weights, which are enough to tell whether the ranks' models are equal."""
    largest = max(variables, key=lambda variable: tf.TensorShape(variable.shape).num_elements())
    return tf.cast(tf.reshape(largest, [-1])[:16], tf.float32)


def assert_alike(sample: tf.Tensor, total: tf.Tensor, needed: Any = True) -> Any:
    """Fails where this rank's `weight_sample` isn't the mean of all ranks'."""
    mean = tf.cast(total, sample.dtype) / job.init().size
    differs = tf.reduce_max(tf.abs(mean - sample) - 1e-4 * tf.abs(sample)) > 1e-5
    message = "The ranks start from different weights. Call tfpipe.broadcast(model) first."
    return tf.Assert(~(differs & needed), [message])
