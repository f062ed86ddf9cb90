"""What goes into a checkpoint, and how it comes back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.console import say
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed import job
from tfpipe.storage import identity
from tfpipe.training import batch_parts, earlier_runs, keras_private, replicas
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

_RATE = "learning_rate"

# Keys that change the order of examples. If only one side has one, the runs differ.
_ORDER_KEYS = ("patients_in_memory", "sampler's first draws", "parts")
_DESCRIPTIONS = {
    "data": "{examples:,} examples ({source}{selection})",
    "validation": "{examples:,} examples ({source}{selection})",
    "model": "{parameters:,} parameters ({structure})",
    "optimizer": "{class}, {variables} variables",
}


def run_identity(
    model: keras.Model, train: Pipeline, validation: Pipeline | None
) -> dict[str, Any]:
    """What a resume must not change. Transforms, maps and targets may: they lose no example."""
    optimizer = replicas.inner_optimizer(model.optimizer)
    in_data_identity = ("examples", "files or source", "selection")
    left_out = ("transforms", "maps", "targets", "without", *in_data_identity)
    return {
        "data": _data_identity(train),
        "validation": _data_identity(validation) if validation else None,
        **{key: value for key, value in train.fingerprint.items() if key not in left_out},
        "model": model_identity(model),
        "optimizer": {
            "class": identity.stable_name(optimizer),
            "variables": len(model.optimizer.variables),
        },
    }


def check_same_run(folder: Path, stored: identity.Identity, now: identity.Identity) -> None:
    """Raises `UsageError` if the run that is `stored` in `folder` is another than this one."""
    absent = dict.fromkeys(_ORDER_KEYS, "none")
    identity.check_unchanged(
        {**absent, **stored},
        {**absent, **now},
        f"{folder.parent} holds a different run. Use its settings, or another folder.",
        describe,
    )


def describe(key: str, value: Any) -> object:
    """A value of a run's identity, for a message."""
    if value is None:
        return "none"
    if not isinstance(value, dict) or key not in _DESCRIPTIONS:
        return value
    with suppress(KeyError):  # a user's setting may have taken the key
        if value.get("selection"):
            selection = f", selection {value['selection']}"
        else:
            selection = ""
        return _DESCRIPTIONS[key].format(**value | {"selection": selection})
    return value


def model_identity(model: keras.Model) -> dict[str, Any]:
    shapes = [(list(variable.shape), variable.trainable) for variable in model.variables]
    structure = identity.digest([shapes, list(_layers(model))])[:8]
    return {"parameters": model.count_params(), "structure": structure}


def _data_identity(data: Pipeline) -> dict[str, Any]:
    return {
        "examples": int(getattr(data.plan, "examples_in_whole_batches", data.num_examples)),
        "source": data.source.identity[:12],
        "selection": data._facts().get("selection"),
    }


def _layers(layer: keras.Layer) -> Iterator[object]:
    # Not `get_config`, which changes with Keras's version.
    activation = getattr(getattr(layer, "activation", None), "__name__", None)
    yield identity.stable_name(layer), activation, str(getattr(layer, "rate", None))
    for inner in getattr(layer, "layers", ()):
        yield from _layers(inner)


def _callbacks_by_key(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Names each callback by class and count, so that adding another class renames none."""
    by_key = {}
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = identity.stable_name(callback)
        by_key[f"{name}-{seen[name]}"] = callback
        seen[name] += 1
    return by_key


def capture(
    model: keras.Model, callbacks: Sequence[Any]
) -> tuple[dict[str, Any], dict[str, list[np.ndarray]]]:
    """The callbacks' counters, and all arrays. Every rank must call it. It changes nothing."""
    arrays = {"metrics": replicas.sums(replicas.values(model.metrics_variables), "metrics")}
    differing = replicas.statistics(model) + replicas.accumulators(model.optimizer)
    means = dict(zip(map(id, differing), replicas.means(differing, "statistics"), strict=True))
    of_ranks = job.group().gather(replicas.values(_own_variables(model)), "state")
    counters = {}
    if job.init().rank == 0:
        for name, variables in (
            ("model", model.variables),
            ("optimizer", model.optimizer.variables),
        ):
            pairs = zip(variables, replicas.values(variables), strict=True)
            arrays[name] = [means.get(id(variable), value) for variable, value in pairs]
        if len(of_ranks) > 1:
            arrays["ranks"] = [np.stack(column) for column in zip(*of_ranks, strict=True)]
        for name, callback in _callbacks_by_key(callbacks).items():
            kept = {key: getattr(callback, key) for key in _COUNTERS if hasattr(callback, key)}
            counters[name] = {key: np.asarray(value).tolist() for key, value in kept.items()}
            if getattr(callback, "best_weights", None) is not None:
                arrays[name] = callback.best_weights
            elif hasattr(callback, "stored_variables"):
                arrays[name] = replicas.values(callback.stored_variables)
    return counters, arrays


def restore_model(model: keras.Model, checkpoint: Checkpoint) -> None:
    replicas.assign(model.variables, checkpoint.arrays["model"])
    replicas.assign(model.optimizer.variables, checkpoint.arrays["optimizer"])


def _own_variables(model: keras.Model) -> list[keras.Variable]:
    return replicas.statistics(model) + replicas.random_states(model)


def restore_rank(model: keras.Model, checkpoint: Checkpoint) -> None:
    """On the same number of ranks, restores each rank's own statistics and random state."""
    world = job.init()
    stored = checkpoint.arrays.get("ranks")
    if stored and len(stored[0]) == world.size:
        replicas.assign(_own_variables(model), [array[world.rank] for array in stored])


def restore_metrics(model: keras.Model, checkpoint: Checkpoint) -> None:
    """The stored totals are sums over all ranks, so only rank 0 gets them."""
    stored = checkpoint.arrays["metrics"]
    variables = model.metrics_variables
    same_metrics = [a.shape for a in stored] == [tuple(v.shape) for v in variables]
    if job.init().rank == 0 and same_metrics:
        replicas.assign(variables, stored)


def restore_callbacks(callbacks: Sequence[Any], checkpoint: Checkpoint) -> None:
    for name, callback in _callbacks_by_key(callbacks).items():
        # Keras picks a direction at the first epoch's end, and may reset `best` then.
        if getattr(callback, "monitor_op", True) is None:
            keras_private.choose_direction(callback)
        for key, value in checkpoint.state["callbacks"].get(name, {}).items():
            setattr(callback, key, value)
        if hasattr(callback, "stored_variables"):
            if callback.stored_variables:  # only rank 0 has them
                replicas.assign(callback.stored_variables, checkpoint.arrays[name])
        elif name in checkpoint.arrays:
            callback.best_weights = checkpoint.arrays[name]


def tunable_settings(
    model: keras.Model, train: Pipeline, callbacks: Sequence[Any]
) -> dict[str, Any]:
    """What the program asks for, as JSON values. Call it before a checkpoint is restored."""
    optimizer = replicas.inner_optimizer(model.optimizer).get_config()
    facts = train.fingerprint
    settings = {name: as_json(value) for name, value in optimizer.items() if name != "name"}
    settings["loss"] = [
        loss_settings(loss) for loss in tf.nest.flatten(getattr(model, "loss", None))
    ]
    acting = (callback for callback in callbacks if not getattr(callback, "only_reports", False))
    settings["callbacks"] = [identity.stable_name(callback) for callback in acting]
    settings["transforms"] = facts.get("transforms", [])
    return identity.as_stored(settings | {name: facts[name] for name in ("maps", "targets")})


def loss_settings(loss: Any) -> object:
    loss = batch_parts.inner_loss(loss)
    if not isinstance(loss, keras.Loss):
        return batch_parts.loss_name(loss)
    options = {k: v for k, v in vars(loss).items() if isinstance(v, int | float | str)}
    public = {k: v for k, v in options.items() if k != "name" and not k.startswith("_")}
    return {batch_parts.loss_name(loss): public}


def as_json(value: Any) -> Any:
    """A schedule is its class and options, and a function only that."""
    if isinstance(value, dict):
        if "class_name" in value and not isinstance(value.get("config"), dict):
            return "a function"
        return {k: as_json(v) for k, v in value.items() if k not in ("module", "code", "name")}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, int | float | str | None):
        return value
    return type(value).__name__


def restore_retuned(
    model: keras.Model, stored: Checkpoint, now: dict[str, Any], callbacks: Sequence[Any]
) -> dict[str, Any]:
    """Restores the model, but for a rate that the program has changed. Says what has changed.

    Returns the settings for the next checkpoint.
    """
    optimizer = replicas.inner_optimizer(model.optimizer)
    rates = [variable for variable in optimizer.variables if variable.name == _RATE]
    asked = replicas.values(rates)
    has_trained = bool(optimizer.iterations.numpy())
    restore_model(model, stored)
    reached = replicas.values(rates)
    before = stored.state.get("settings")
    if before is None:
        before = earlier_runs.first_rate(stored, reached, callbacks)
        if rates and not before and not np.array_equal(asked, reached):
            say(f"Keeping the run's learning rate of {reached[0]:g}, which a callback may set.")
    if has_trained and np.array_equal(asked, reached) and rates and _RATE in before:
        now = now | {_RATE: before[_RATE]}  # the same optimizer goes on, in the same process
    for name, old, new in identity.changes(before, now):
        say(f"Changed since the checkpoint: {name} was {_show(old)}, and is now {_show(new)}.")
        if name == _RATE:
            replicas.assign(rates, asked)
    return now


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)
