"""Keras callbacks that count steps from the run's start, so that they survive a resume."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf


class WarmUp(keras.callbacks.Callback):
    """Raises the learning rate evenly to `rate` over the first `steps`, then leaves it alone."""

    def __init__(self, rate: float, steps: int) -> None:
        super().__init__()
        self.rate, self.steps, self.epoch = rate, steps, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        step = self.epoch * self.params["steps"] + batch + 1
        if step <= self.steps:
            self.model.optimizer.learning_rate = self.rate * step / self.steps


class Profile(keras.callbacks.Callback):
    """Writes a TensorBoard trace of five steps, after one that warms up."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.seen, self.tracing = folder, 0, False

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
