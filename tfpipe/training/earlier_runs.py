"""Readers of stored data: all that is needed only to resume a run that an earlier release began.

Checkpoints of the format versions 1 and 2 hold sentences and class names in their identity.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tfpipe.core.pipeline import Pipeline
from tfpipe.plan.lanes import LanePlan
from tfpipe.plan.mixing import JoinedPlan
from tfpipe.plan.order import Plan
from tfpipe.plan.sampling import DrawnPlan
from tfpipe.storage import identity
from tfpipe.training.checkpoints import Checkpoint
from tfpipe.training.keras_private import is_keras_own

# Each earlier key or class name, and today's stable key.
_KEYS = {
    "validation data": "validation",
    "_KeepBest": "keep_best",
    "WarmUp": "warm_up",
    "Profile": "profile",
}
# Each sentence, with the keys of its parts as the groups' names.
_DATA = r"(?P<examples>[\d,]+) examples \((?P<source>.*?)(, selection (?P<selection>\w+))?\)"
_SENTENCES = {
    "data": _DATA,
    "validation": _DATA,
    "model": r"(?P<parameters>[\d,]+) parameters \((?P<structure>\w+)\)",
    "optimizer": r"(?P<class>\w+), (?P<variables>\d+) variables",
}
_COUNTS = ("examples", "parameters", "variables")


def upgraded(stored: Checkpoint, callbacks: Sequence[Any]) -> Checkpoint:
    """The checkpoint with today's keys. `callbacks` are those of the run that resumes it."""
    if stored.version >= 3:
        return stored
    # A user's own class may be called `WarmUp` too, and keeps that key.
    in_use = {identity.stable_name(callback) for callback in callbacks}
    names = {old: new for old, new in _KEYS.items() if old not in in_use}

    def with_callback_keys(values: dict[str, Any]) -> dict[str, Any]:
        renamed = {}
        for key, value in values.items():
            name, dash, count = key.partition("-")
            renamed[names.get(name, name) + dash + count] = value
        return renamed

    state = stored.state | {"callbacks": with_callback_keys(stored.state["callbacks"])}
    if "settings" in state:
        used = [names.get(name, name) for name in state["settings"]["callbacks"]]
        state["settings"] = state["settings"] | {"callbacks": used}
        if "keep_best" in used:  # CheXNet's only map is now a transform
            state["settings"].pop("maps", None)
    arrays = with_callback_keys(stored.arrays)
    return Checkpoint(stored.step, upgraded_identity(stored.identity), state, arrays)


def upgraded_identity(stored: dict[str, Any]) -> dict[str, Any]:
    renamed = {_KEYS.get(key, key): value for key, value in stored.items()}
    return {key: _parsed(key, value) for key, value in renamed.items()}


def _parsed(key: str, value: Any) -> Any:
    if key == "validation" and value == "none":
        return None
    sentence = None
    if key in _SENTENCES:
        sentence = re.fullmatch(_SENTENCES[key], str(value))
    if sentence is None:
        return value
    parts: dict[str, Any] = sentence.groupdict()
    for name in parts.keys() & _COUNTS:
        parts[name] = int(parts[name].replace(",", ""))
    return parts


def pipeline_as_stored(data: Pipeline, stored: Checkpoint) -> Pipeline:
    """A run that tfpipe 0.2.0 began keeps its lanes, and its new patches in unshuffled epochs."""
    earlier = _with_earlier_lanes(data.plan)
    if earlier is not data.plan:
        settings = identity.as_stored(earlier.settings())
        if all(stored.identity.get(key) == value for key, value in settings.items()):
            data = replace(data, plan=earlier)
    if "places" not in stored.identity:
        data = replace(data, draws_places=False)
    return data


def _with_earlier_lanes(plan: Plan) -> Plan:
    if isinstance(plan, LanePlan):
        return replace(plan, patients_in_memory=plan.earlier_lanes or plan.patients_in_memory)
    if isinstance(plan, JoinedPlan):
        parts = [replace(part, plan=_with_earlier_lanes(part.plan)) for part in plan.parts]
        return replace(plan, over=_with_earlier_lanes(plan.over), parts=parts)
    if isinstance(plan, DrawnPlan):
        return replace(plan, over=_with_earlier_lanes(plan.over))
    return plan


def first_rate(
    stored: Checkpoint, reached: list[np.ndarray], callbacks: Sequence[Any]
) -> dict[str, float]:
    """The program's learning rate, if a checkpoint without `settings` still shows it."""
    schedulers = keras.callbacks.LearningRateScheduler, keras.callbacks.LambdaCallback
    may_set_rate = any(isinstance(c, schedulers) or not is_keras_own(type(c)) for c in callbacks)
    if may_set_rate or not reached:
        return {}
    logged = [logs["learning_rate"] for logs in stored.state["history"] if "learning_rate" in logs]
    return {"learning_rate": logged[0] if logged else float(reached[0])}
