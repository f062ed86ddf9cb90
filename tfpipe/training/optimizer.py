"""The methods of a distributed optimizer, and how a training step intercepts them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfpipe.feed.bridge import plain
from tfpipe.training import gradients, job

Apply = Callable[[keras.Optimizer, Sequence[Any], Any], Any]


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


@plain
def scale_loss(optimizer: keras.Optimizer, loss: Any) -> Any:
    if listener := _listener.get():
        listener.loss = loss
    return type(optimizer).scale_loss(optimizer, loss)


@plain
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
    layout = gradients.layout_of(optimizer, grads, variables)
    sample = gradients.weight_sample(layout.variables)
    sent = gradients.weighted(layout.pack(grads), tf.concat([[1.0], sample], 0))
    flat, header = gradients.all_reduce(optimizer, layout, sent)
    check = gradients.assert_alike(sample, header[1:], tf.equal(optimizer.iterations, 0))
    with tf.control_dependencies([check]):
        return apply_as_given(optimizer, layout.unpack(flat), variables)
