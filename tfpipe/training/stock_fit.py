"""Makes Keras's own `fit` and `evaluate` right on many ranks.

Keras tells an optimizer nothing about its model, so these methods are wrapped on `keras.Model`
itself. For a model without a distributed optimizer, the wrappers only pass the call on.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from tfpipe.console import say
from tfpipe.errors import UsageError, data_errors
from tfpipe.pipeline import ranks_sharing
from tfpipe.training import evaluation, job, replicas

_WRITERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_fitting: set[int] = set()  # ids of the models that are inside `fit`


def is_distributed(optimizer: object) -> bool:
    return "apply" in getattr(optimizer, "__dict__", ())


def for_this_rank(callbacks: Iterable[Any] | None) -> list[Any]:
    """Only rank 0 keeps the callbacks that write, and lets the others print."""
    world = job.init()
    callbacks = tf.nest.flatten(getattr(callbacks, "callbacks", callbacks) or [])
    for callback in callbacks:
        if world.size > 1 and isinstance(callback, keras.callbacks.BackupAndRestore):
            raise UsageError("BackupAndRestore knows one rank only. Use tfpipe.fit(run_dir=...).")
        if world.rank and getattr(callback, "verbose", 0):
            callback.verbose = 0
    return [c for c in callbacks if world.rank == 0 or not isinstance(c, _WRITERS)]


def prepare(model: keras.Model, data: Any) -> None:
    """Builds the model, which must exist before it can be broadcast."""
    if model.jit_compile and job.init().size > 1:
        say("XLA is turned off for this model: the all-reduce has no XLA kernel.")
        model.jit_compile = False
        model.train_function = None
    if model.built and all(layer.built for layer in model.layers):
        return
    if isinstance(data, tf.data.Dataset):
        model(keras.utils.unpack_x_y_sample_weight(next(iter(data)))[0])
    elif all(hasattr(array, "shape") for array in tf.nest.flatten(data)):
        model(tf.nest.map_structure(lambda array: tf.constant(array[:1]), data))
    elif not model.built:
        raise UsageError("Build the model before fit, with keras.Input or by calling it once.")


@functools.cache
def adapt_keras() -> None:
    _wrap("fit", _fit)
    _wrap("evaluate", _evaluate)
    _wrap("_get_metrics_result_or_logs", _results)


def _wrap(name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(keras.Model, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if not is_distributed(getattr(self, "optimizer", None)):
            return original(self, *args, **kwargs)
        given = dict(signature.bind(self, *args, **kwargs).arguments)
        given |= given.pop("kwargs", {})
        with data_errors():
            return replacement(original, given.pop("self"), given)

    setattr(keras.Model, name, method)


def _fit(original: Callable[..., Any], model: keras.Model, given: dict[str, Any]) -> Any:
    check_shared(given.get("x"))
    prepare(model, given.get("x"))
    replicas.broadcast(model)
    given["callbacks"] = for_this_rank(given.get("callbacks"))
    if job.init().rank:
        given["verbose"] = 0
    if ranks_sharing(given.get("x")):
        given["shuffle"] = False  # the plan has shuffled, and Keras would warn that it can't
    _fitting.add(id(model))
    try:
        return original(model, **given)
    finally:
        _fitting.discard(id(model))


def check_shared(data: object) -> None:
    sharing, size = ranks_sharing(data), job.init().size
    if sharing not in (0, size):
        raise UsageError(
            f"The training data is divided among {sharing} rank(s), but this job has {size}. "
            "Build the pipeline without world=."
        )


def _evaluate(original: Callable[..., Any], model: keras.Model, given: dict[str, Any]) -> Any:
    data: Any = given.get("x")
    if job.init().rank:
        given["verbose"] = 0
    if ranks_sharing(data) != job.init().size:
        return original(model, **given)
    if given.get("steps"):
        data = data.take(given["steps"])
    elif data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UsageError("This dataset has no end. Evaluate on pipeline.epoch(0).")
    callbacks = given.get("callbacks")
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(
            for_this_rank(callbacks),
            add_progbar=given.get("verbose", "auto") != 0,
            model=model,
            verbose=given.get("verbose", "auto"),
            epochs=1,
            steps=int(data.cardinality()) if data.cardinality() > 0 else None,
        )
    results = evaluation.evaluate(model, data, callbacks)
    return results if given.get("return_dict") else model._flatten_metrics_in_order(results)


def _results(original: Callable[..., Any], model: keras.Model, given: dict[str, Any]) -> Any:
    """Keras calls this once after each pass, before any callback sees the figures."""
    if id(model) in _fitting:
        replicas.average_statistics(model)
        replicas.pool_metrics(model)
    return original(model, **given)
