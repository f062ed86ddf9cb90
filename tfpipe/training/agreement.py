"""What must be equal on all ranks, in a form for `job.check_same`."""

from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.origin import origin_of
from tfpipe.training import job, state


def about_data(data: object, prefix: str = "") -> dict[str, Any]:
    """Nothing for data that isn't a pipeline's, since its ranks may hold anything."""
    origin, world = origin_of(data), job.init()
    if origin is None:
        return {}
    if origin.ranks > 1 and (origin.rank, origin.ranks) != (world.rank, world.size):
        raise UsageError(
            f"This data is the share of rank {origin.rank} of {origin.ranks}, but this is rank "
            f"{world.rank} of {world.size}. Build the pipeline without world=."
        )
    facts = {"ranks that share the data": origin.ranks, **origin.facts}
    return {prefix + name: value for name, value in facts.items()}


def about_model(model: keras.Model) -> dict[str, Any]:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    config = optimizer.get_config()
    facts = {k: v for k, v in config.items() if isinstance(v, int | float | None)}
    if optimizer.iterations.numpy():  # loaded on rank 0 alone, perhaps; a broadcast follows
        facts["learning_rate"] = ...
    elif "learning_rate" in facts:
        facts["learning_rate"] = f"{facts['learning_rate']:.6g}"
    losses = tf.nest.flatten(getattr(model, "loss", None))
    return facts | {
        "model": state.describe_model(model),
        "optimizer": type(optimizer).__name__,
        "loss": ", ".join(
            loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
            for loss in losses
        ),
        "precision": model.dtype_policy.name,
    }
