"""An exponential moving average of a model's weights, which a resume continues exactly.

Keras's own leaves out BatchNorm's statistics, and `SwapEMAWeights` rounds what it swaps.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.distributed import job
from tfpipe.training import replicas


class WeightAverage(keras.callbacks.Callback):
    """Keeps the average, and validates with it.

    Only rank 0 keeps it, since the ranks' statistics differ and checkpoints hold that rank's.
    """

    stable_name = "weight_average"

    def __init__(self, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.stored_variables: list[tf.Variable] = []
        self.trained: list[np.ndarray] = []  # the model's own weights, during a validation

    def on_train_begin(self, logs: Any = None) -> None:
        self.weights = self.model.trainable_weights + replicas.statistics(self.model)
        if job.init().rank == 0:
            self.stored_variables = [tf.Variable(value) for value in replicas.values(self.weights)]
        xla = bool(self.model.jit_compile)
        self.update = tf.function(self._update, autograph=False, jit_compile=xla)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Takes in the step before. A hook at that step's end would wait for the device."""
        if self.stored_variables:
            self.update()

    def _update(self) -> None:
        for average, value in zip(self.stored_variables, self._up_to_date(), strict=True):
            average.assign(value)

    def _up_to_date(self) -> list[tf.Tensor]:
        """The averages with the last step's weights in them."""
        steps = tf.cast(replicas.inner_optimizer(self.model.optimizer).iterations, tf.float32)
        # It starts low, or the first weights would outweigh all of a short run's.
        decay = tf.minimum(self.decay, (1 + steps) / (10 + steps))
        return [
            average + tf.cast(1 - decay, average.dtype) * (weight.value - average)
            for average, weight in zip(self.stored_variables, self.weights, strict=True)
        ]

    def on_test_begin(self, logs: Any = None) -> None:
        self.trained = replicas.values(self.weights)
        averages = job.group().from_first(lambda: replicas.values(self._up_to_date()))
        replicas.assign(self.weights, averages)

    def on_test_end(self, logs: Any = None) -> None:
        replicas.assign(self.weights, self.trained)
        self.trained = []

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Inside, the model has the averaged weights. Every rank must enter it."""
        self.on_test_begin()
        try:
            yield
        finally:
            self.on_test_end()
