"""Every way to predict gives what Keras's own `predict` gives: no augmentation, no dropout."""

import keras
import numpy as np

import tfpipe
from tfpipe import chexnet
from tfpipe.chexnet import activation_maps
from tfpipe.chunks import runtimes


def augmenting(classes, size):
    layers = [keras.layers.RandomRotation(0.3), keras.layers.Dropout(0.5), keras.layers.Flatten()]
    head = [keras.layers.Rescaling(1 / 255), keras.layers.Dense(classes, "sigmoid")]
    return keras.Sequential([keras.Input((size, size, 1)), *layers, *head])


def test_random_layers_are_off():
    images = np.random.default_rng(0).integers(256, size=(6, 8, 8, 1), dtype=np.uint8)
    model = chexnet.build_model(2, 8, augmenting, "none")
    expected = model.predict(images, verbose=0)
    data = tfpipe.from_source({"image": images}, global_batch_size=4)
    scores, activations = activation_maps.activation_maps(model)(images)
    for found in (tfpipe.predict(model, data), runtimes.from_keras(model)(images), scores):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_array_equal(activation_maps.activation_maps(model)(images)[1], activations)


def test_a_model_whose_call_has_no_training_argument():
    class Doubling(keras.Model):
        def call(self, x):
            return 2 * x

    data = tfpipe.from_source({"x": np.float32([[1], [2]])}, global_batch_size=2)
    assert tfpipe.predict(Doubling(), data).tolist() == [[2], [4]]
    np.testing.assert_array_equal(runtimes.from_keras(Doubling())(np.float32([[3]])), [[6]])


def test_batch_norm_learns_in_training_alone():
    model = chexnet.build_model(2, 8, "resnet18", "none")
    mean = next(v for v in model.non_trainable_weights if v.name == "moving_mean")
    images = np.full((1, 8, 8, 1), 200, np.uint8)
    tfpipe.predict(model, tfpipe.from_source({"image": images}, global_batch_size=1))
    activation_maps.activation_maps(model)(images)
    assert not mean.numpy().any()
    model(images, training=True)
    assert mean.numpy().any()
