"""A model's metrics over every rank's rows, without the filler."""

import weakref
from collections.abc import Callable
from contextlib import closing
from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import data_errors
from tfpipe.training import replicas, tracing, transfers
from tfpipe.training.callbacks import listens

_steps: "weakref.WeakKeyDictionary[keras.Model, tuple[object, object, Callable[..., Any]]]"
_steps = weakref.WeakKeyDictionary()


def evaluate(
    model: keras.Model,
    data: tf.data.Dataset,
    callbacks: keras.callbacks.CallbackList,
    steps: int | None = None,
    interrupted: Callable[[], bool] = lambda: False,
) -> dict[str, Any] | None:
    """Like `model.evaluate`. Returns None if `interrupted()` is true before any step."""
    replicas.average(model)
    step = _test_step(model, transfers.spec_for(model, data))
    report = listens(callbacks, "on_test_batch_end")
    model.reset_metrics()
    callbacks.on_test_begin()
    batches = transfers.real_batches(model, iter(data.take(steps) if steps else data), data)
    with data_errors(), closing(batches):
        for number, (batch, real) in enumerate(batches):
            if interrupted():
                callbacks.on_test_end({})
                return None
            callbacks.on_test_batch_begin(number)
            logs = step(batch) if real else {}
            if not real and number == 0:  # all ranks need the metrics' variables
                step(batch)
                model.reset_metrics()
            if report:
                callbacks.on_test_batch_end(number, logs)
    replicas.pool_metrics(model)
    results = replicas.numbers(model.get_metrics_result())
    callbacks.on_test_end(results)
    return results


def _test_step(model: keras.Model, spec: Any) -> Callable[..., Any]:
    """Traced once for each `compile`, not for each epoch."""
    config, known = model._compile_config, _steps.get(model)
    if known is None or known[0] is not config or known[1] != spec:
        proxy = weakref.proxy(model)
        step = tracing.function(
            model, lambda b: tracing.test_step(proxy, b), spec, model.jit_compile
        )
        known = _steps[model] = config, spec, step
    return known[2]
