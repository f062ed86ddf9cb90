"""Keeps the ranks' copies of a model equal."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.distributed import job
from tfpipe.training import keras_private


def values(variables: Sequence[keras.Variable]) -> list[np.ndarray]:
    return [np.array(variable.numpy()) for variable in variables]


def assign(variables: Sequence[keras.Variable], arrays: Sequence[Any]) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def broadcast(model: keras.Model) -> None:
    """Gives every rank the weights and optimizer state of rank 0's `model`.

    Call it on every rank before `train_on_batch` or a training loop of your own. `tfpipe.fit`, and
    `model.fit` with a distributed optimizer, call it themselves. Each rank's dropout gets a
    different random state. With one rank, it does nothing.
    """
    world = job.init()
    if world.size == 1:
        return
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)
    variables = model.variables + (optimizer.variables if optimizer is not None else [])
    assign(variables, job.group().from_first(lambda: values(variables)))
    # Dropout must not drop the same units on every rank.
    for state in random_states(model):
        state.assign(state.numpy() + np.array([world.rank, 0], state.dtype))


def random_states(model: keras.Model) -> list[keras.Variable]:
    """The states of the seed generators: the model's variables that aren't weights."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


def statistics(model: keras.Model) -> list[keras.Variable]:
    """BatchNorm's moving statistics, which follow each rank's own batches."""
    return [v for v in model.non_trainable_weights if v.name.startswith("moving_")]


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer inside a loss scaler, or else `optimizer` itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def accumulators(optimizer: keras.Optimizer | None) -> list[keras.Variable]:
    """The optimizer's accumulated gradients, which differ between ranks until an update."""
    return keras_private.accumulators(inner_optimizer(optimizer))


def sums(arrays: Sequence[np.ndarray], name: str) -> list[np.ndarray]:
    """Each array added up over the ranks, in one call."""
    if not arrays:
        return []
    flat = job.total(np.concatenate([a.ravel() for a in arrays]).astype(np.float64), name)
    parts = np.split(flat.numpy(), np.cumsum([a.size for a in arrays])[:-1])
    return [part.reshape(a.shape) for part, a in zip(parts, arrays, strict=True)]


def means(variables: Sequence[keras.Variable], name: str) -> list[np.ndarray]:
    arrays = values(variables)
    totals = zip(sums(arrays, name), arrays, strict=True)
    return [(total / job.init().size).astype(array.dtype) for total, array in totals]


def average(model: keras.Model) -> None:
    """Averages BatchNorm's statistics and the accumulated gradients over the ranks."""
    if job.init().size > 1:
        variables = statistics(model) + accumulators(getattr(model, "optimizer", None))
        assign(variables, means(variables, "statistics"))


def pool_metrics(model: keras.Model) -> None:
    """Makes the metrics global. Their variables are totals and counts, so they add up."""
    if job.init().size > 1:
        assign(model.metrics_variables, sums(values(model.metrics_variables), "metrics"))


def as_floats(logs: Any) -> Any:
    """Floats, or lists of them for a metric with a value per class."""
    return tf.nest.map_structure(lambda value: np.asarray(value, float).tolist(), logs)
