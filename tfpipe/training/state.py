"""What goes into a checkpoint, and how it comes back."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tfpipe.feed import keras_private
from tfpipe.pipeline import Pipeline
from tfpipe.storage import cache
from tfpipe.training import job, replicas
from tfpipe.training.checkpoints import Checkpoint

# What Keras's callbacks remember from one epoch to the next.
_COUNTERS = (
    "best",
    "best_epoch",
    "wait",
    "cooldown_counter",
    "stopped_epoch",
    keras_private.EMA_SWAPPED,
)


def identity(model: keras.Model, train: Pipeline, validation: Pipeline | None) -> dict[str, Any]:
    """What a resume must not change. Maps and targets may: no example is lost or repeated."""
    optimizer = replicas.inner(model.optimizer)
    # `_describe` covers the last three.
    left_out = "maps", "targets", "examples", "files or source", "selection"
    return {
        "data": _describe(train),
        "validation data": _describe(validation) if validation else "none",
        **{name: value for name, value in train.fingerprint.items() if name not in left_out},
        "model": describe_model(model),
        "optimizer": f"{type(optimizer).__name__}, {len(model.optimizer.variables)} variables",
    }


def describe_model(model: keras.Model) -> str:
    shapes = [(list(v.shape), v.trainable) for v in model.variables]
    return f"{model.count_params():,} parameters ({cache.digest([shapes, [*_layers(model)]])[:8]})"


def _describe(data: Pipeline) -> str:
    count = getattr(data.plan, "examples_in_whole_batches", data.num_examples)
    chosen = "" if data.selection is None else f", selection {data._facts()['selection']}"
    return f"{count:,} examples ({data.source.identity[:12]}{chosen})"


def _layers(layer: keras.Layer) -> Iterator[object]:
    # Not `get_config`, which changes with Keras's version.
    activation = getattr(getattr(layer, "activation", None), "__name__", None)
    yield type(layer).__name__, activation, str(getattr(layer, "rate", None))
    for inner in getattr(layer, "layers", ()):
        yield from _layers(inner)


def _named(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Names each callback by class and count, so that adding another class renames none."""
    kinds = [type(callback).__name__ for callback in callbacks]
    return {f"{kinds[i]}-{kinds[:i].count(kinds[i])}": c for i, c in enumerate(callbacks)}


def capture(
    model: keras.Model, callbacks: Sequence[Any]
) -> tuple[dict[str, Any], dict[str, list[np.ndarray]]]:
    """The callbacks' counters, and all arrays. Every rank must call it. It changes nothing."""
    arrays = {"metrics": replicas.sums(replicas.values(model.metrics_variables), "metrics")}
    differing = replicas.statistics(model) + replicas.accumulators(model.optimizer)
    means = dict(zip(map(id, differing), replicas.means(differing, "statistics"), strict=True))
    own = job.gather(replicas.values(_own_variables(model)), "state")
    counters = {}
    if job.init().rank == 0:
        for name, variables in (
            ("model", model.variables),
            ("optimizer", model.optimizer.variables),
        ):
            held = zip(variables, replicas.values(variables), strict=True)
            arrays[name] = [means.get(id(variable), value) for variable, value in held]
        if len(own) > 1:
            arrays["ranks"] = [np.stack(column) for column in zip(*own, strict=True)]
        for name, callback in _named(callbacks).items():
            kept = {key: getattr(callback, key) for key in _COUNTERS if hasattr(callback, key)}
            counters[name] = {key: np.asarray(value).tolist() for key, value in kept.items()}
            if getattr(callback, "best_weights", None) is not None:
                arrays[name] = callback.best_weights
    return counters, arrays


def restore_model(model: keras.Model, checkpoint: Checkpoint) -> None:
    replicas.assign(model.variables, checkpoint.arrays["model"])
    replicas.assign(model.optimizer.variables, checkpoint.arrays["optimizer"])


def _own_variables(model: keras.Model) -> list[keras.Variable]:
    return replicas.statistics(model) + replicas.random_states(model)


def restore_rank(model: keras.Model, checkpoint: Checkpoint) -> None:
    """On the same number of ranks, restores each rank's own statistics and random state."""
    world, stored = job.init(), checkpoint.arrays.get("ranks")
    if stored and len(stored[0]) == world.size:
        replicas.assign(_own_variables(model), [array[world.rank] for array in stored])


def restore_metrics(model: keras.Model, checkpoint: Checkpoint) -> None:
    """The stored totals are sums over all ranks, so only rank 0 gets them."""
    stored, variables = checkpoint.arrays["metrics"], model.metrics_variables
    same_metrics = [a.shape for a in stored] == [tuple(v.shape) for v in variables]
    if job.init().rank == 0 and same_metrics:
        replicas.assign(variables, stored)


def restore_callbacks(callbacks: Sequence[Any], checkpoint: Checkpoint) -> None:
    for name, callback in _named(callbacks).items():
        # Keras picks a direction at the first epoch's end, and older versions reset `best` then.
        if getattr(callback, "monitor_op", True) is None:
            keras_private.choose_direction(callback)
        for key, value in checkpoint.state["callbacks"].get(name, {}).items():
            setattr(callback, key, value)
        if name in checkpoint.arrays:
            callback.best_weights = checkpoint.arrays[name]
