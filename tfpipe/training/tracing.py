"""Turning a model's own `train_step` and `test_step` into graphs."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfpipe.feed.bridge import with_autograph
from tfpipe.feed.keras_private import is_keras_own
from tfpipe.training.optimizer import Listener, listening


def function(model: keras.Model, body: Callable[..., Any], spec: Any, xla: bool) -> Any:
    """`body` as a `tf.function`. With a static `spec`, a short batch gets its own trace."""
    if model.run_eagerly:
        return body
    fields = tf.nest.flatten(spec)
    static = all(isinstance(f, tf.TensorSpec) and f.shape.is_fully_defined() for f in fields)
    return tf.function(body, autograph=False, reduce_retracing=not static, jit_compile=xla)


def _step(method: Callable[[Any], Any], batch: Any) -> Any:
    """A user's method may branch on tensors, so it alone goes through AutoGraph."""
    as_written = tf.executing_eagerly() or is_keras_own(method)
    return method(batch) if as_written else with_autograph(method, batch)


def train_step(model: keras.Model, batch: Any) -> Any:
    return _step(model.train_step, batch)


def test_step(model: keras.Model, batch: Any) -> Any:
    return _step(model.test_step, batch)


def applies_last(model: keras.Model, batch: Any) -> bool:
    """Whether the update can be put off until `train_step` has returned, with the same result.

    It can't if the step applies several optimizers, or goes on to use the new weights.
    """
    if is_keras_own(model.train_step):
        return bool(model.trainable_weights)
    verdicts = []

    def probe(batch: Any) -> None:
        graph, calls = tf.compat.v1.get_default_graph(), []

        def note(optimizer: keras.Optimizer, *_: Any) -> None:
            direct = optimizer is model.optimizer and tf.compat.v1.get_default_graph() is graph
            calls.append(len(graph.get_operations()) if direct else None)

        with listening(Listener(note)):
            train_step(model, batch)
        if len(calls) != 1 or calls[0] is None:
            verdicts.append(False)
            return
        later = {op.name for op in graph.get_operations()[calls[0] :]}
        updated = model.trainable_variables + model.optimizer.variables
        handles = [graph.capture(v.value.handle) for v in updated if v.name != "learning_rate"]
        verdicts.append(not any(op.name in later for h in handles for op in h.consumers()))

    tf.function(probe, autograph=False).get_concrete_function(batch)
    return all(verdicts)
