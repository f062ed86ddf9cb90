"""A small run of six steps an epoch, some of whose examples may be damaged."""

import keras
import numpy as np

import tfpipe

X = np.random.default_rng(0).normal(size=(43, 4)).astype(np.float32)
Y = X.sum(axis=1, keepdims=True) ** 2


def data(bad=(), **options):
    def check(example, rng):
        assert example["index"] not in bad
        return example

    on_error = "skip" if bad else "raise"
    points = tfpipe.from_source({"x": X, "y": Y}, global_batch_size=8, on_error=on_error, **options)
    return points.transform(check)


def model(rate=None):
    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)]
    )
    decaying = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.99)
    network.compile(keras.optimizers.SGD(rate or decaying), "mae")
    return network


def fitted(run, train, **options):
    network = model()
    tfpipe.fit(network, train.supervised("x", "y"), run_dir=run, **{"epochs": 3, **options})
    return network
