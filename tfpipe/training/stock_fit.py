"""`distribute`, which makes Keras's own `fit`, `evaluate` and `train_on_batch` right on many ranks.

`keras_patches` calls the methods here for models with a distributed optimizer.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.feed import filler, keras_patches, keras_private
from tfpipe.feed.origin import origin_of
from tfpipe.training import agreement, evaluation, gradients, job, parts, replicas, transfers
from tfpipe.training.callbacks import for_this_rank
from tfpipe.training.optimizer import apply, scale_loss
from tfpipe.training.step import Step

_fitting: dict[int, Any] = {}  # the training data of the models that are inside `fit`, by their id


def distribute(optimizer: keras.Optimizer | str) -> keras.Optimizer:
    """Makes `optimizer` apply the gradient of the global batch, and returns it.

    `optimizer` is a Keras optimizer, which is changed in place, or its name. With it, Keras's own
    `fit` starts from rank 0's weights, reports metrics over all ranks, averages BatchNorm's
    statistics after each epoch, and prints and writes on rank 0 alone. It is saved as the plain
    optimizer, so call `distribute` again on the optimizer of a model that you load.

    Raises `UsageError` for Horovod's `DistributedOptimizer`, or if Keras doesn't run on TensorFlow.
    """
    check_keras_backend()
    optimizer = keras.optimizers.get(optimizer)
    job.init()
    keras_patches.check_not_horovods(optimizer)
    methods: dict[str, Callable[..., Any]] = {
        "apply": apply,
        "scale_loss": scale_loss,
        "fit": _fit,
        "evaluate": _evaluate,
        "make_train_function": _make_train_function,
        keras_private.RESULTS_METHOD: _results,
        "reduce_loss": parts.reduce_loss,
        "moments": parts.moments,
    }
    keras_patches.distribute(optimizer, methods)
    return optimizer


def check_keras_backend() -> None:
    if (name := keras.config.backend()) != "tensorflow":
        raise UsageError(
            f"tfpipe trains on Keras's TensorFlow back end, and this Keras runs on {name}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


def build(model: keras.Model, data: Any) -> None:
    """Creates the model's weights, so that they can be compared and broadcast."""
    if model.built and all(layer.built for layer in model.layers):
        return
    if isinstance(data, tf.data.Dataset):
        model(keras.utils.unpack_x_y_sample_weight(next(iter(data)))[0])
    elif all(hasattr(array, "shape") for array in tf.nest.flatten(data)):
        model(tf.nest.map_structure(lambda array: tf.constant(array[:1]), data))
    elif not model.built:
        raise UsageError("Build the model before fit, with keras.Input or by calling it once.")


def _fit(original: Callable[..., Any], model: keras.Model, given: dict[str, Any]) -> Any:
    data, world = given.get("x"), job.init()
    if (origin := origin_of(data)) and origin.ranks != world.size:
        raise UsageError(
            f"The training data is divided among {origin.ranks} rank(s), but this job has "
            f"{world.size}. Build the pipeline without world=."
        )
    build(model, data)
    if world.size > 1:
        job.check_same(agreement.about_fit(model, given))
    replicas.broadcast(model)
    given["callbacks"] = for_this_rank(given.get("callbacks"))
    if (held_out := origin_of(given.get("validation_data"))) and held_out.ranks != world.size:
        given["validation_data"] = filler.cut_dataset(given["validation_data"], model, False)
    if world.rank:
        given["verbose"] = 0
    _fitting[id(model)] = data
    try:
        return original(model, **given)
    finally:
        del _fitting[id(model)]
        if isinstance(model.train_function, _TrainFunction):
            model.train_function.close()


class _TrainFunction:
    """What Keras calls for each step, with an iterator of batches."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.step: Step | None = None
        self.iterator: object = None
        self.batches: transfers.Batches | None = None
        self.checked = job.init().size == 1

    def __call__(self, iterator: Iterator[Any]) -> dict[str, Any]:
        if iterator is not self.iterator:
            self._open(iterator)
        assert self.step and self.batches
        logs = None
        for batch, real in itertools.islice(self.batches, self.model.steps_per_execution):
            logs, _ = self.step(batch, real > 0)
        if logs is None:
            raise StopIteration
        return logs

    def _open(self, iterator: Iterator[Any]) -> None:
        self.close()
        model, in_fit = self.model, isinstance(iterator, tf.data.Iterator)
        data: Any = _fitting.get(id(model)) if in_fit else None
        spec = getattr(iterator, "element_spec", None)
        self.iterator = iterator
        if isinstance(data, tf.data.Dataset) and origin_of(data):
            spec = transfers.spec_for(model, data)
        elif spec and any(isinstance(part, tf.OptionalSpec) for part in tf.nest.flatten(spec)):
            iterator = map(_without_optionals, iterator)
        if not in_fit:
            self._check_alike()
        if self.step is None or self.step.spec != spec:
            self.step = Step(model, spec)
        self.batches = transfers.real_batches(model, iterator, data)

    def _check_alike(self) -> None:
        """Checks once that the ranks' weights are equal: `train_on_batch` broadcasts nothing."""
        if not self.checked and self.model.trainable_variables:
            sample = gradients.weight_sample(self.model.trainable_variables)
            gradients.assert_alike(sample, job.total(sample, "weights"))
            self.checked = True

    def close(self) -> None:
        if self.batches:
            self.batches.close()
        self.iterator = self.batches = None


def _without_optionals(batch: Any) -> Any:
    """Keras sends a None through tf.data as an empty Optional."""
    optional = tf.experimental.Optional
    return tf.nest.map_structure(lambda v: None if isinstance(v, optional) else v, batch)


def _make_train_function(_: object, model: keras.Model, given: dict[str, Any]) -> Any:
    if given.get("force") or not isinstance(model.train_function, _TrainFunction):
        model.train_function = _TrainFunction(model)
    return model.train_function


def _evaluate(original: Callable[..., Any], model: keras.Model, given: dict[str, Any]) -> Any:
    data: Any = given.get("x")
    origin, world = origin_of(data), job.init()
    if world.rank:
        given["verbose"] = 0
    if origin is None or origin.ranks != world.size:
        return original(model, **keras_patches.without_filler(model, given, "evaluate"))
    steps = given.get("steps")
    if not steps and data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UsageError("This dataset has no end. Evaluate on pipeline.epoch(0).")
    job.check_same(agreement.about_data(data) | {"steps": steps})
    callbacks = given.get("callbacks")
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(
            for_this_rank(callbacks),
            add_progbar=given.get("verbose", "auto") != 0,
            model=model,
            verbose=given.get("verbose", "auto"),
            epochs=1,
            steps=steps or (int(data.cardinality()) if data.cardinality() > 0 else None),
        )
    results = evaluation.evaluate(model, data, callbacks, steps)
    return (
        results if given.get("return_dict") else keras_private.as_evaluate_returns(model, results)
    )


def _results(original: Callable[..., Any], model: keras.Model, given: dict[str, Any]) -> Any:
    """Keras calls this once after each pass, before any callback sees the figures."""
    if id(model) in _fitting:
        replicas.average(model)
        replicas.pool_metrics(model)
    return original(model, **given)
