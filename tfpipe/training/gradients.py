"""A distributed optimizer: all of a step's gradients as one flat tensor, and its all-reduce.

One tensor means one collective, whose latency is paid once. The step's header, a few numbers that
`step.py` defines, is appended to the tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfpipe.distributed import devices, job
from tfpipe.errors import UsageError
from tfpipe.feed.bridge import no_autograph
from tfpipe.training import keras_private, replicas

Apply = Callable[[keras.Optimizer, Sequence[Any], Any], Any]


@dataclass(frozen=True)
class FlatGradients:
    """Where each variable's gradient is in the flat tensor. The type is None if it has none."""

    variables: Sequence[keras.Variable]
    types: Sequence[tf.DType | None]

    @property
    def dtype(self) -> tf.DType:
        if tf.float64 in [t for t in self.types if t]:
            return tf.float64
        return tf.float32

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


def flat_gradients(
    optimizer: keras.Optimizer, grads: Sequence[Any], variables: Any
) -> FlatGradients:
    if all(grad is None for grad in grads):
        raise UsageError("No variable has a gradient. Check that the loss depends on the model.")
    variables = list(variables or keras_private.optimized_variables(optimizer))
    if not optimizer.built:
        with tf.init_scope():
            optimizer.build(variables)
    return FlatGradients(variables, [None if grad is None else grad.dtype for grad in grads])


def weighted(flat: tf.Tensor, header: tf.Tensor) -> tf.Tensor:
    """What a rank sends: its gradients times their share, which is the header's first entry."""
    header = tf.cast(header, flat.dtype)
    return tf.concat([tf.math.multiply_no_nan(flat, header[0]), header], 0)


def all_reduce(
    optimizer: keras.Optimizer, layout: FlatGradients, sent: tf.Tensor, summed: bool = False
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
    optimizer: keras.Optimizer,
    layout: FlatGradients,
    flat: tf.Tensor,
    header: tf.Tensor,
    summed: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """For Keras's `gradient_accumulation_steps`: gradients stay on their rank until the update.

    Only headers are exchanged at every step, since a step's weight depends on all ranks' rows.
    """
    inner = replicas.inner_optimizer(optimizer)
    ranks = job.init().size
    overflow = tf.cast(~tf.reduce_all(tf.math.is_finite(flat)), flat.dtype)
    headers = job.stacked(tf.concat([header, [overflow]], 0), "headers", devices.current())
    header, overflows = tf.split(tf.reduce_sum(headers, 0), [header.shape[0], 1])
    # A loss scaler then skips the step on all ranks, and leaves the accumulators alone.
    skipped = (overflows[0] > 0) & (inner is not optimizer)
    local = (flat if summed else tf.math.divide_no_nan(flat, header[0])) * ranks
    local = tf.where(skipped, tf.constant(float("nan"), local.dtype), local)
    accumulators = [keras_private.accumulator_of(inner, variable) for variable in layout.variables]

    def update() -> tf.Tensor:
        earlier = type(optimizer).scale_loss(optimizer, layout.pack(accumulators))
        for accumulator in accumulators:
            accumulator.assign(tf.zeros_like(accumulator))
        return (
            job.total(local + tf.cast(earlier, local.dtype), "gradients", devices.current()) / ranks
        )

    due = tf.equal((keras_private.steps_taken(inner) + 1) % inner.gradient_accumulation_steps, 0)
    return tf.cond(due & ~skipped, update, lambda: local), header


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


@dataclass
class Listener:
    """Receives the calls that a `train_step` makes to a distributed optimizer."""

    apply: Apply
    loss: tf.Tensor | None = None  # the last that went through `scale_loss`


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[Listener]:
    """Inside, every distributed optimizer's `apply` goes to the listener instead."""
    token = _listener.set(listener)
    try:
        yield listener
    finally:
        _listener.reset(token)


@no_autograph
def scale_loss(optimizer: keras.Optimizer, loss: Any) -> Any:
    listener = _listener.get()
    if listener:
        listener.loss = loss
    return type(optimizer).scale_loss(optimizer, loss)


@no_autograph
def apply(optimizer: keras.Optimizer, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
    listener = _listener.get()
    return (listener.apply if listener else _apply_mean)(optimizer, grads, trainable_variables)


def apply_as_given(optimizer: keras.Optimizer, grads: Sequence[Any], variables: Any) -> Any:
    """Applies the gradients with Keras's own method, without an all-reduce."""
    with listening(Listener(apply_as_given)):  # for the optimizer inside a loss scaler
        return type(optimizer).apply(optimizer, grads, variables)


def _apply_mean(optimizer: keras.Optimizer, grads: Sequence[Any], variables: Any) -> Any:
    """Applies the mean of the ranks' gradients. This is for a user's own training loop."""
    if job.init().size == 1:
        return apply_as_given(optimizer, grads, variables)
    layout = flat_gradients(optimizer, grads, variables)
    sample = weight_sample(layout.variables)
    sent = weighted(layout.pack(grads), tf.concat([[1.0], sample], 0))
    flat, header = all_reduce(optimizer, layout, sent)
    check = assert_alike(sample, header[1:], tf.equal(optimizer.iterations, 0))
    with tf.control_dependencies([check]):
        return apply_as_given(optimizer, layout.unpack(flat), variables)
