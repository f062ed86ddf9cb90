"""What must be equal on all ranks, in a form for `job.check_same`."""

from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.feed.origin import origin_of
from tfpipe.training import job, losses, replicas, state
from tfpipe.training.messages import sendable


def about_data(data: object, prefix: str = "") -> dict[str, Any]:
    """Facts about a pipeline's dataset. Other data has none, since its ranks may differ."""
    origin, world = origin_of(data, planned=False), job.init()
    if origin is None:
        return {}
    if (
        origin.planned
        and origin.ranks > 1
        and (origin.rank, origin.ranks) != (world.rank, world.size)
    ):
        raise UsageError(
            f"This data is the share of rank {origin.rank} of {origin.ranks}, but this is rank "
            f"{world.rank} of {world.size}. Build the pipeline without world=."
        )
    facts = {"ranks that share the data": origin.ranks, **origin.facts}
    return {prefix + name: value for name, value in facts.items()}


def about_model(model: keras.Model) -> dict[str, Any]:
    optimizer = replicas.inner(model.optimizer)
    config = optimizer.get_config()
    facts: dict[str, Any] = {k: v for k, v in config.items() if isinstance(v, int | float | None)}
    if optimizer.iterations.numpy():  # it may be loaded on rank 0 alone, and is broadcast later
        facts["learning_rate"] = ...
    elif "learning_rate" in facts:
        facts["learning_rate"] = f"{facts['learning_rate']:.6g}"
    given = tf.nest.flatten(getattr(model, "loss", None))
    return facts | {
        "model": state.describe_model(model),
        "optimizer": type(optimizer).__name__,
        "loss": ", ".join(map(losses.name_of, given)),
        "precision": model.dtype_policy.name,
    }


@sendable
@dataclass(frozen=True)
class _Length:
    """Ranks may hold different numbers of examples, as long as they take the same steps."""

    steps: int | None
    examples: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        steps = "an unknown number of steps" if self.steps is None else f"{self.steps:,} steps"
        return steps if self.examples is None else f"{self.examples:,} examples in {steps}"


def _length(given: dict[str, Any]) -> _Length:
    data: Any = given.get("x")
    if given.get("steps_per_epoch"):
        return _Length(given["steps_per_epoch"])
    if isinstance(data, tf.data.Dataset):
        return _Length(int(data.cardinality()) if data.cardinality() >= 0 else None)
    if shape := getattr(tf.nest.flatten(data)[0], "shape", None):
        held_out = 0 if given.get("validation_data") else given.get("validation_split", 0)
        examples = int(shape[0] * (1.0 - held_out))
        return _Length(-(-examples // (given.get("batch_size") or 32)), examples)
    return _Length(getattr(data, "num_batches", None))


def about_fit(model: keras.Model, given: dict[str, Any]) -> dict[str, Any]:
    """Facts about the arguments of Keras's own `fit`."""
    validation = given.get("validation_data")
    return {
        "an epoch": _length(given),
        **about_data(given.get("x")),
        **about_data(validation, "validation "),
        **about_model(model),
        "epochs": given.get("epochs", 1),
        "initial_epoch": given.get("initial_epoch", 0),
        "validation": validation is not None or bool(given.get("validation_split")),
        "validation_freq": given.get("validation_freq", 1),
        "steps_per_execution": model.steps_per_execution,
    }
