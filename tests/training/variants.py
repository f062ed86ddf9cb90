"""Models that two ranks and one process must train alike."""

from typing import ClassVar

import keras
import tensorflow as tf


class Probe(keras.layers.Layer):
    """Notes whether its training steps are traced for XLA."""

    in_xla: ClassVar[list[bool]] = []

    def call(self, inputs, training=False):
        if training:
            self.in_xla.append(tf.__internal__.get_enclosing_xla_context() is not None)
        return inputs


class Delegating(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data) | {"rate": self.optimizer.learning_rate}


class Clipping(keras.Sequential):
    """It uses the weights after their update, so that update can't be put off."""

    def train_step(self, data):
        logs = super().train_step(data)
        for variable in self.trainable_variables:
            variable.assign(tf.clip_by_value(variable, -0.3, 0.3))
        return logs


def build(*middle, seed=0, built=True, kind=keras.Sequential, optimizer=(), **options):
    keras.utils.set_random_seed(seed)
    hidden = keras.layers.Dense(8, "tanh", kernel_regularizer=options.pop("regularizer", None))
    layers = [hidden, *middle, Probe(), keras.layers.Dense(1, "sigmoid")]
    model = kind([keras.Input((4,))] * built + layers)
    settings = {"learning_rate": 0.02, **dict(optimizer)}
    optimizer = getattr(keras.optimizers, settings.pop("kind", "Adam"))(**settings)
    if options.pop("scaled", False):
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    loss = keras.losses.BinaryCrossentropy(reduction=options.pop("reduction", "mean"))
    # Tracing the metric takes longer than tracing the model.
    metrics = [keras.metrics.AUC(name="auc")] if options.pop("metric", True) else None
    model.compile(optimizer, loss, weighted_metrics=metrics, **options)
    return model


_ACCUMULATING = {"kind": "SGD", "gradient_accumulation_steps": 4, "clipnorm": 0.2}
VARIANTS = {
    "summed": {"reduction": "sum", "optimizer": {"kind": "SGD"}},
    "regularized": {"regularizer": "l2", "reduction": "mean_with_sample_weight"},
    "accumulated": {"optimizer": _ACCUMULATING},
    "accumulated and scaled": {"optimizer": _ACCUMULATING, "scaled": True, "jit_compile": True},
    "own train_step": {"kind": Delegating, "jit_compile": True},
    "clipping train_step": {"kind": Clipping, "jit_compile": True},
    "eager": {"run_eagerly": True},
}
