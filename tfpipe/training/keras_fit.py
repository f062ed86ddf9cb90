"""`distribute`, which makes Keras's own `fit`, `evaluate` and `train_on_batch` right on many ranks.

`keras_patches` calls the methods here for models with a distributed optimizer.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfpipe.distributed import job
from tfpipe.distributed.messages import sendable
from tfpipe.errors import UsageError
from tfpipe.feed.origin import origin_of
from tfpipe.storage import identity
from tfpipe.training import (
    batch_parts,
    evaluation,
    filler,
    gradients,
    keras_patches,
    keras_private,
    replicas,
    resuming,
    step,
)
from tfpipe.training.callbacks import for_this_rank
from tfpipe.training.gradients import apply, scale_loss
from tfpipe.training.step import TrainStep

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
        "reduce_loss": batch_parts.reduce_loss,
        "moments": batch_parts.moments,
    }
    keras_patches.distribute(optimizer, methods)
    return optimizer


def check_keras_backend() -> None:
    name = keras.config.backend()
    if name != "tensorflow":
        raise UsageError(
            f"tfpipe trains on Keras's TensorFlow back end, and this Keras runs on {name}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


def build_weights(model: keras.Model, data: Any) -> None:
    """Creates the model's weights, so that they can be compared and broadcast."""
    if model.built and all(layer.built for layer in model.layers):
        return
    if isinstance(data, tf.data.Dataset):
        model(keras.utils.unpack_x_y_sample_weight(next(iter(data)))[0])
    elif all(hasattr(array, "shape") for array in tf.nest.flatten(data)):
        model(tf.nest.map_structure(lambda array: tf.constant(array[:1]), data))
    elif not model.built:
        raise UsageError("Build the model before fit, with keras.Input or by calling it once.")


def _fit(original: Callable[..., Any], model: keras.Model, arguments: dict[str, Any]) -> Any:
    data = arguments.get("x")
    world = job.init()
    origin = origin_of(data)
    if origin and origin.ranks != world.size:
        raise UsageError(
            f"The training data is divided among {origin.ranks} rank(s), but this job has "
            f"{world.size}. Build the pipeline without world=."
        )
    build_weights(model, data)
    if world.size > 1:
        job.check_same(about_fit(model, arguments))
    replicas.broadcast(model)
    arguments["callbacks"] = for_this_rank(arguments.get("callbacks"))
    validation = arguments.get("validation_data")
    held_out = origin_of(validation)
    if held_out and held_out.ranks != world.size:
        arguments["validation_data"] = filler.remove_filler_in_graph(validation, model, False)
    if world.rank:
        arguments["verbose"] = 0
    _fitting[id(model)] = data
    try:
        return original(model, **arguments)
    finally:
        del _fitting[id(model)]
        if isinstance(model.train_function, _TrainFunction):
            model.train_function.close()


class _TrainFunction:
    """What Keras calls for each step, with an iterator of batches."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.step: TrainStep | None = None
        self.iterator: object = None
        self.batches: step.Batches | None = None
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
        model = self.model
        in_fit = isinstance(iterator, tf.data.Iterator)
        data: Any = _fitting.get(id(model)) if in_fit else None
        spec = getattr(iterator, "element_spec", None)
        self.iterator = iterator
        if isinstance(data, tf.data.Dataset) and origin_of(data):
            spec = step.spec_for(model, data)
        elif spec and any(isinstance(part, tf.OptionalSpec) for part in tf.nest.flatten(spec)):
            iterator = map(_without_optionals, iterator)
        if not in_fit:
            self._check_alike()
        if self.step is None or self.step.spec != spec:
            self.step = TrainStep(model, spec)
        self.batches = step.real_batches(model, iterator, data)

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


def _make_train_function(_: object, model: keras.Model, arguments: dict[str, Any]) -> Any:
    if arguments.get("force") or not isinstance(model.train_function, _TrainFunction):
        model.train_function = _TrainFunction(model)
    return model.train_function


def _evaluate(original: Callable[..., Any], model: keras.Model, arguments: dict[str, Any]) -> Any:
    data: Any = arguments.get("x")
    origin = origin_of(data)
    world = job.init()
    if world.rank:
        arguments["verbose"] = 0
    if origin is None or origin.ranks != world.size:
        return original(model, **keras_patches.without_filler(model, arguments, "evaluate"))
    steps = arguments.get("steps")
    if not steps and data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UsageError("This dataset has no end. Evaluate on pipeline.epoch(0).")
    job.check_same(about_data(data) | {"steps": steps})
    callbacks = arguments.get("callbacks")
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(
            for_this_rank(callbacks),
            add_progbar=arguments.get("verbose", "auto") != 0,
            model=model,
            verbose=arguments.get("verbose", "auto"),
            epochs=1,
            steps=steps or (int(data.cardinality()) if data.cardinality() > 0 else None),
        )
    results = evaluation.evaluate(model, data, callbacks, steps)
    if arguments.get("return_dict"):
        return results
    return keras_private.as_evaluate_returns(model, results)


def _results(original: Callable[..., Any], model: keras.Model, arguments: dict[str, Any]) -> Any:
    """Keras calls this once after each pass, before any callback sees the figures."""
    if id(model) in _fitting:
        replicas.average(model)
        replicas.pool_metrics(model)
    return original(model, **arguments)


def about_data(data: object, prefix: str = "") -> dict[str, Any]:
    """Facts about a pipeline's dataset. Other data has none, since its ranks may differ."""
    origin = origin_of(data, planned=False)
    world = job.init()
    if origin is None:
        return {}
    is_a_share = origin.planned and origin.ranks > 1
    if is_a_share and (origin.rank, origin.ranks) != (world.rank, world.size):
        raise UsageError(
            f"This data is the share of rank {origin.rank} of {origin.ranks}, but this is rank "
            f"{world.rank} of {world.size}. Build the pipeline without world=."
        )
    facts = {"ranks that share the data": origin.ranks, **origin.facts}
    return {prefix + name: value for name, value in facts.items()}


def about_model(model: keras.Model) -> dict[str, Any]:
    optimizer = replicas.inner_optimizer(model.optimizer)
    config = optimizer.get_config()
    facts: dict[str, Any] = {k: v for k, v in config.items() if isinstance(v, int | float | None)}
    if optimizer.iterations.numpy():  # it may be loaded on rank 0 alone, and is broadcast later
        facts["learning_rate"] = identity.ANY
    elif "learning_rate" in facts:
        facts["learning_rate"] = f"{facts['learning_rate']:.6g}"
    losses = tf.nest.flatten(getattr(model, "loss", None))
    return facts | {
        "model": resuming.describe("model", resuming.model_identity(model)),
        "optimizer": type(optimizer).__name__,
        "loss": ", ".join(map(batch_parts.loss_name, losses)),
        "precision": model.dtype_policy.name,
    }


@sendable
@dataclass(frozen=True)
class _EpochLength:
    """Ranks may hold different numbers of examples, as long as they take the same steps."""

    steps: int | None
    examples: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.steps is None:
            steps = "an unknown number of steps"
        else:
            steps = f"{self.steps:,} steps"
        if self.examples is None:
            return steps
        return f"{self.examples:,} examples in {steps}"


def _epoch_length(arguments: dict[str, Any]) -> _EpochLength:
    data: Any = arguments.get("x")
    if arguments.get("steps_per_epoch"):
        return _EpochLength(arguments["steps_per_epoch"])
    if isinstance(data, tf.data.Dataset):
        return _EpochLength(int(data.cardinality()) if data.cardinality() >= 0 else None)
    shape = getattr(tf.nest.flatten(data)[0], "shape", None)
    if shape:
        if arguments.get("validation_data"):
            held_out = 0
        else:
            held_out = arguments.get("validation_split", 0)
        examples = int(shape[0] * (1.0 - held_out))
        return _EpochLength(-(-examples // (arguments.get("batch_size") or 32)), examples)
    return _EpochLength(getattr(data, "num_batches", None))


def about_fit(model: keras.Model, arguments: dict[str, Any]) -> dict[str, Any]:
    """Facts about the arguments of Keras's own `fit`."""
    validation = arguments.get("validation_data")
    return {
        "an epoch": _epoch_length(arguments),
        **about_data(arguments.get("x")),
        **about_data(validation, "validation "),
        **about_model(model),
        "epochs": arguments.get("epochs", 1),
        "initial_epoch": arguments.get("initial_epoch", 0),
        "validation": validation is not None or bool(arguments.get("validation_split")),
        "validation_freq": arguments.get("validation_freq", 1),
        "steps_per_execution": model.steps_per_execution,
    }
