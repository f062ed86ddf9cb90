"""The settings that a resumed run may change, such as the learning rate."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.console import say
from tfpipe.feed.keras_private import is_keras_own
from tfpipe.pipeline import Pipeline
from tfpipe.training import losses, replicas, state
from tfpipe.training.checkpoints import Checkpoint

_RATE = "learning_rate"


def settings(model: keras.Model, train: Pipeline, callbacks: Sequence[Any]) -> dict[str, Any]:
    """What the program asks for, as JSON values. Call it before a checkpoint is restored."""
    optimizer = replicas.inner(model.optimizer).get_config()
    facts = train.fingerprint
    found = {name: _plain(value) for name, value in optimizer.items() if name != "name"}
    found["loss"] = [_loss(loss) for loss in tf.nest.flatten(getattr(model, "loss", None))]
    found["callbacks"] = [type(callback).__name__ for callback in callbacks]
    return json.loads(json.dumps(found | {name: facts[name] for name in ("maps", "targets")}))


def _loss(loss: Any) -> object:
    if not isinstance(loss, keras.Loss):
        return losses.name_of(loss)
    options = {k: v for k, v in vars(loss).items() if isinstance(v, int | float | str)}
    public = {k: v for k, v in options.items() if k != "name" and not k.startswith("_")}
    return {losses.name_of(loss): public}


def _plain(value: Any) -> object:
    """A schedule is its class and options, and a function only that."""
    if isinstance(value, dict):
        if "class_name" in value and not isinstance(value.get("config"), dict):
            return "a function"
        return {k: _plain(v) for k, v in value.items() if k not in ("module", "code", "name")}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def restore(
    model: keras.Model, stored: Checkpoint, now: dict[str, Any], callbacks: Sequence[Any]
) -> dict[str, Any]:
    """Restores the model, but for a rate that the program has changed. Says what has changed.

    Returns the settings for the next checkpoint.
    """
    optimizer = replicas.inner(model.optimizer)
    rates = [variable for variable in optimizer.variables if variable.name == _RATE]
    asked, has_trained = replicas.values(rates), bool(optimizer.iterations.numpy())
    state.restore_model(model, stored)
    reached = replicas.values(rates)
    before = stored.state.get("settings")
    if before is None:
        before = _first_rate(stored, reached, callbacks)
        if rates and not before and not np.array_equal(asked, reached):
            say(f"Keeping the run's learning rate of {reached[0]:g}, which a callback may set.")
    if has_trained and np.array_equal(asked, reached) and rates and _RATE in before:
        now = now | {_RATE: before[_RATE]}  # the same optimizer goes on, in the same process
    changed = [name for name, value in now.items() if before.get(name, value) != value]
    for name in changed:
        old, new = _show(before[name]), _show(now[name])
        say(f"Changed since the checkpoint: {name} was {old}, and is now {new}.")
    if _RATE in changed:
        replicas.assign(rates, asked)
    return now


def _first_rate(
    stored: Checkpoint, reached: list[np.ndarray], callbacks: Sequence[Any]
) -> dict[str, float]:
    """The program's rate, where a checkpoint of tfpipe 0.1.0 or 0.2.0 still shows it."""
    setting = keras.callbacks.LearningRateScheduler, keras.callbacks.LambdaCallback
    if not reached or any(isinstance(c, setting) or not is_keras_own(type(c)) for c in callbacks):
        return {}
    logged = [logs[_RATE] for logs in stored.state["history"] if _RATE in logs]
    return {_RATE: logged[0] if logged else float(reached[0])}


def _show(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
