"""Keras callbacks on many ranks, and our own, which survive a resume."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfpipe.distributed import job
from tfpipe.errors import UsageError

_WRITERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)


def for_this_rank(callbacks: Iterable[Any] | None) -> list[Any]:
    """The callbacks for this rank. Only rank 0 keeps those that write, and only it prints."""
    world = job.init()
    callbacks = tf.nest.flatten(getattr(callbacks, "callbacks", callbacks) or [])
    for callback in callbacks:
        if world.size > 1 and isinstance(callback, keras.callbacks.BackupAndRestore):
            raise UsageError("BackupAndRestore knows one rank only. Use tfpipe.fit(run_dir=...).")
        if world.rank and getattr(callback, "verbose", 0):
            callback.verbose = 0
    return [c for c in callbacks if world.rank == 0 or not isinstance(c, _WRITERS)]


def listens(callbacks: keras.callbacks.CallbackList, hook: str) -> bool:
    """Whether any callback defines `hook`. Calling it anyway would wait for the step's logs."""
    names = {hook, hook.replace("_train", "")}  # `on_batch_end` is `on_train_batch_end` too
    return any(
        getattr(getattr(callback, name), "__func__", None)
        is not getattr(keras.callbacks.Callback, name)
        for callback in callbacks.callbacks
        for name in names
    )


class _RateByStep(keras.callbacks.Callback):
    """Sets the learning rate from the step's number alone, so a resume needs no state."""

    def __init__(self, rate: float, warm_up_steps: int) -> None:
        super().__init__()
        self.rate = rate
        self.warm_up_steps = warm_up_steps
        self.epoch = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch

    def step_of(self, batch: int) -> int:
        return self.epoch * self.params["steps"] + batch


class WarmUp(_RateByStep):
    """Raises the learning rate evenly to `rate` over the first steps, then leaves it alone."""

    stable_name = "warm_up"

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        step = self.step_of(batch)
        if step < self.warm_up_steps:
            self.model.optimizer.learning_rate = self.rate * (step + 1) / self.warm_up_steps


class CosineDecay(_RateByStep):
    """After the warm-up, lowers the rate along half a cosine, to 0 at the end of the last epoch."""

    stable_name = "cosine_decay"

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        done = self.step_of(batch) - self.warm_up_steps
        if done >= 0:
            total = self.params["epochs"] * self.params["steps"] - self.warm_up_steps
            share = (1 + math.cos(math.pi * done / total)) / 2
            self.model.optimizer.learning_rate = self.rate * share


class Profile(keras.callbacks.Callback):
    """Writes a TensorBoard trace of five steps, after one that warms up."""

    stable_name = "profile"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.seen = 0
        self.tracing = False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.seen += 1
        if self.seen == 2:
            tf.profiler.experimental.start(str(self.folder))
            self.tracing = True
        elif self.seen == 7:
            self.on_train_end()

    def on_train_end(self, logs: Any = None) -> None:
        if self.tracing:
            tf.profiler.experimental.stop()
            self.tracing = False
