"""A model's metrics over every rank's rows, without the filler."""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.errors import data_errors
from tfpipe.training import replicas

_steps: "weakref.WeakKeyDictionary[keras.Model, tuple[object, Callable[..., Any]]]"
_steps = weakref.WeakKeyDictionary()


def evaluate(
    model: keras.Model, data: tf.data.Dataset, callbacks: keras.callbacks.CallbackList
) -> dict[str, Any]:
    """Like `model.evaluate`. Rows that weigh nothing are cut out, since Keras would count them
    in the loss's denominator and in every unweighted metric."""
    replicas.average_statistics(model)
    step = _test_step(model)
    model.reset_metrics()
    callbacks.on_test_begin()
    with data_errors():
        for number, batch in enumerate(data):
            callbacks.on_test_batch_begin(number)
            real = _real_rows(batch)
            logs = step(real) if real is not None else {}
            if real is None and number == 0:  # all ranks need the metrics' variables
                step(batch)
                model.reset_metrics()
            callbacks.on_test_batch_end(number, logs)
    replicas.pool_metrics(model)
    results = replicas.numbers(model.get_metrics_result())
    callbacks.on_test_end(results)
    return results


def _real_rows(batch: Any) -> Any:
    _, _, weights = keras.utils.unpack_x_y_sample_weight(batch)
    if weights is None:
        return batch
    keep = np.hstack([np.reshape(w, (len(w), -1)) for w in tf.nest.flatten(weights)]).any(axis=1)
    if keep.all():
        return batch
    rows = np.flatnonzero(keep)
    return tf.nest.map_structure(lambda t: tf.gather(t, rows), batch) if len(rows) else None


def _test_step(model: keras.Model) -> Callable[..., Any]:
    """Traced once for each `compile`, not for each epoch."""
    compiled = model._compile_config
    if model not in _steps or _steps[model][0] is not compiled:
        proxy = weakref.proxy(model)

        def step(batch: Any) -> Any:
            return proxy.test_step(batch)

        traced = tf.function(step, reduce_retracing=True, jit_compile=model.jit_compile)
        _steps[model] = compiled, step if model.run_eagerly else traced
    return _steps[model][1]
