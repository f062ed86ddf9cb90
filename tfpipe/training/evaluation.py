"""A model's metrics over every rank's rows, without the filler."""

import weakref
from collections.abc import Callable
from contextlib import closing
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.errors import data_errors
from tfpipe.feed import in_use, keras_private
from tfpipe.training import job, parts, replicas, tracing, transfers
from tfpipe.training.callbacks import listens

_steps: "weakref.WeakKeyDictionary[keras.Model, _TestStep]"
_steps = weakref.WeakKeyDictionary()
_REAL = {False: np.zeros((), np.float32), True: np.ones((), np.float32)}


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
            if real:
                logs = step(batch, True)
            else:  # it still has to create the metrics, and to take part in any exchange
                with parts.leaving_no_trace(model):
                    step(batch, False)
                logs = {}
            if report:
                callbacks.on_test_batch_end(number, logs)
    replicas.pool_metrics(model)
    results = replicas.numbers(model.get_metrics_result())
    callbacks.on_test_end(results)
    return results


class _TestStep:
    """A model's `test_step` on this rank's rows. It turns XLA off if ranks must exchange counts."""

    def __init__(self, model: keras.Model, spec: Any) -> None:
        self.model, self.spec = weakref.proxy(model), spec
        self.traced_for = keras_private.compile_token(model), in_use.kind()
        self.divided = job.init().size > 1
        self._trace(xla=bool(model.jit_compile))

    def _trace(self, xla: bool) -> None:
        def step(batch: Any, real: tf.Tensor) -> Any:
            if not self.divided:
                return tracing.test_step(self.model, batch)
            with parts.computing(self.model, batch, real, exchanges=not xla) as part:
                logs = tracing.test_step(self.model, batch)
            if any(denominator is not None for denominator in part.denominators):
                raise parts.NeedsExchange
            return logs

        self.run = tracing.function(self.model, step, self.spec, xla)

    def __call__(self, batch: Any, real: bool) -> Any:
        try:
            return self.run(batch, _REAL[real])
        except parts.NeedsExchange:
            self._trace(xla=False)
            return self(batch, real)


def _test_step(model: keras.Model, spec: Any) -> _TestStep:
    """Traced once for each `compile`, not for each epoch."""
    known = _steps.get(model)
    token, kind = known.traced_for if known else (None, None)
    if (
        known
        and token is keras_private.compile_token(model)
        and (known.spec, kind) == (spec, in_use.kind())
    ):
        return known
    _steps[model] = step = _TestStep(model, spec)
    return step
