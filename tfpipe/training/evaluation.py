"""A model's metrics over every rank's rows, without the filler."""

import weakref
from collections.abc import Callable
from contextlib import closing
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.distributed import job
from tfpipe.errors import data_errors
from tfpipe.training import batch_parts, keras_patches, keras_private, replicas
from tfpipe.training.callbacks import listens
from tfpipe.training.step import as_graph, real_batches, spec_for, test_step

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
    step = _test_step(model, spec_for(model, data))
    report = listens(callbacks, "on_test_batch_end")
    model.reset_metrics()
    callbacks.on_test_begin()
    batches = real_batches(model, iter(data.take(steps) if steps else data), data)
    with data_errors(), closing(batches):
        for number, (batch, real) in enumerate(batches):
            if interrupted():
                callbacks.on_test_end({})
                return None
            callbacks.on_test_batch_begin(number)
            if real:
                logs = step(batch, True)
            else:  # it still has to create the metrics, and to take part in any exchange
                with batch_parts.leaving_no_trace(model):
                    step(batch, False)
                logs = {}
            if report:
                callbacks.on_test_batch_end(number, logs)
    replicas.pool_metrics(model)
    results = replicas.as_floats(model.get_metrics_result())
    callbacks.on_test_end(results)
    return results


class _TestStep:
    """A model's `test_step` on this rank's rows. It turns XLA off if ranks must exchange counts."""

    def __init__(self, model: keras.Model, spec: Any) -> None:
        self.model = weakref.proxy(model)
        self.spec = spec
        self.traced_for = keras_private.compile_token(model), keras_patches.trace_key()
        self.divided = job.init().size > 1
        self._trace(xla=bool(model.jit_compile))

    def _trace(self, xla: bool) -> None:
        def step(batch: Any, real: tf.Tensor) -> Any:
            if not self.divided:
                return test_step(self.model, batch)
            with batch_parts.computing(self.model, batch, real, exchanges=not xla) as part:
                logs = test_step(self.model, batch)
            if any(denominator is not None for denominator in part.denominators):
                raise batch_parts.NeedsExchange
            return logs

        self.run = as_graph(self.model, step, self.spec, xla)

    def __call__(self, batch: Any, real: bool) -> Any:
        try:
            return self.run(batch, _REAL[real])
        except batch_parts.NeedsExchange:
            self._trace(xla=False)
            return self(batch, real)


def _test_step(model: keras.Model, spec: Any) -> _TestStep:
    """Traced once for each `compile`, not for each epoch."""
    known = _steps.get(model)
    if known and known.spec == spec:
        token, kind = known.traced_for
        if token is keras_private.compile_token(model) and kind == keras_patches.trace_key():
            return known
    _steps[model] = _TestStep(model, spec)
    return _steps[model]
