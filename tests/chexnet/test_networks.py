"""The networks of `keras.applications`, and the resolution that a model works at."""

import inspect
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfpipe import UsageError, chexnet
from tfpipe.chexnet import applications, run_folder, training
from tfpipe.chexnet.model import FEATURES, checked_name, inner_model
from tfpipe.training import checkpoints

IMAGES = np.random.default_rng(0).integers(256, size=(2, 80, 80, 1), dtype=np.uint8)
COLOUR = np.tile(IMAGES, 3).astype(np.float32)


def features(model, images):
    return keras.Model(model.input, model.get_layer(FEATURES).output)(images, training=False)


@pytest.mark.parametrize("name", applications.builders())
def test_the_input_scaling_is_kerass(name):
    ours = applications.input_scaling(name)(COLOUR / 255)
    if name.startswith("efficientnetb"):  # see the next test
        expected = 255 * (COLOUR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    else:
        expected = inspect.getmodule(applications.builders()[name]).preprocess_input(COLOUR.copy())
    np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("efficientnet", "EfficientNetB0"),
        ("efficientnet_v2", "EfficientNetV2B0"),
        ("convnext", "ConvNeXtTiny"),
        ("mobilenet_v2", "MobileNetV2"),
    ],
)
def test_imagenet_weights_give_kerass_features(family, name, tmp_path, monkeypatch):
    """Made-up weights stand in for the download. They must also survive a broadcast and a save."""
    make, module = getattr(keras.applications, name), getattr(keras.applications, family)
    shape = {"include_top": False, "input_shape": (80, 80, 3)}
    published = make(weights=None, **shape)
    for layer in published.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
        if name == "EfficientNetB0" and isinstance(layer, keras.layers.Normalization):
            layer.set_weights(
                [np.r_[0.485, 0.456, 0.406], np.r_[0.229, 0.224, 0.225], np.zeros(())]
            )
    scaling = applications.input_scaling(name.lower())
    published(scaling(np.concatenate([COLOUR / 255, COLOUR / 800])), training=True)
    path = str(tmp_path / "notop.weights.h5")
    published.save_weights(path)
    original = keras.Model.load_weights

    def load_by_order(model, _):  # as from the old HDF5 files that Keras downloads
        model.set_weights(published.get_weights())
        for layer in model.layers:
            getattr(layer, "finalize_state", lambda: None)()

    monkeypatch.setattr(inspect.getmodule(make).file_utils, "get_file", lambda *a, **k: path)
    monkeypatch.setattr(keras.Model, "load_weights", load_by_order)
    theirs = make(weights="imagenet", **shape)
    expected = theirs(module.preprocess_input(COLOUR.copy()), training=False)
    downloaded = chexnet.build_model(3, 80, name, resolution=80)
    monkeypatch.setattr(keras.Model, "load_weights", original)
    from_file = chexnet.build_model(3, 80, name, path, resolution=80)
    of_another_rank = chexnet.build_model(3, 80, name, "none", resolution=80)
    of_another_rank.set_weights(downloaded.get_weights())
    run_folder.save_model(tmp_path, of_another_rank)
    reopened = keras.saving.load_model(tmp_path / "model.keras")
    assert np.abs(expected[0] - expected[1]).max() > 0.1
    for model in (downloaded, from_file, of_another_rank, reopened):
        np.testing.assert_allclose(features(model, IMAGES), expected, atol=0.01, rtol=0.01)


def test_names_and_their_refusals(cli):
    assert "--model takes" in cli("doctor", "--model", "convnext", status=2)
    assert checked_name("ConvNeXt_Tiny") == "convnexttiny"
    assert checked_name("EfficientNetV2-S") == "efficientnetv2s"
    with pytest.raises(UsageError, match=r"--model takes .*convnexttiny"):
        checked_name("convnext")
    with pytest.raises(UsageError, match="--resolution 32"):
        chexnet.build_model(3, 32, "xception", "none", resolution=32)
    with pytest.raises(UsageError, match="imagenet, none or a Keras file"):
        chexnet.build_model(3, 32, "mobilenet", "timm/resnet18.a1_in1k", resolution=32)


@pytest.mark.thorough
def test_an_application_trains_and_is_mapped(cli, converted, phantoms, tmp_path):
    options = ["--model", "MobileNet", "--weights", "none", "--resolution", 32, "--epochs", 1]
    assert "mobilenet at 32 px" in cli("train", "--data", converted, "--out", tmp_path, *options)
    chexnet.predict(tmp_path, sorted(phantoms[0].iterdir())[:2], cam=tmp_path / "maps")
    assert len(list(tmp_path.glob("maps/*.png"))) == 2


@pytest.mark.parametrize(
    ("size", "given", "expected"),
    [(64, None, 224), (256, None, 224), (320, None, 320), (320, 96, 96)],
)
def test_the_resolution(size, given, expected):
    model = chexnet.build_model(3, size, "resnet18", "none", resolution=given)
    assert model.input.shape[1] == size and inner_model(model).input.shape[1] == expected


def passing_on(classes, size):
    image = keras.Input((size, size, 1))
    return keras.Model(image, keras.layers.Dense(classes, "sigmoid")(keras.layers.Flatten()(image)))


@pytest.mark.parametrize("antialias", [True, False])
def test_shrinking_to_less_than_half_averages_all_pixels(antialias):
    model = chexnet.build_model(1, 80, passing_on, "none", resolution=20, antialias=antialias)
    resized = keras.Model(model.input, model.layers[-2].output)(IMAGES)
    expected = tf.image.resize(IMAGES, (20, 20), antialias=antialias)
    np.testing.assert_allclose(resized, expected, atol=1e-3)


@pytest.mark.thorough
def test_large_data_trains_at_its_size_and_a_run_keeps_its_own(cli, phantoms, tmp_path):
    data = tmp_path / "data"
    chexnet.convert(*phantoms, data, size=264)
    train = ["train", "--data", data, "--model", "small", "--epochs", 1, "--out"]
    assert "at 264 px" in cli(*train, tmp_path / "large")
    assert run_folder.about(tmp_path / "large")["resolution"] == 264
    assert "at 64 px" in cli(*train, tmp_path / "run", "--resolution", 64)
    assert "at 64 px" in cli(*train, tmp_path / "run")
    assert "resolution: was 64" in cli(*train, tmp_path / "run", "--resolution", 32, status=2)


def test_a_stored_run_of_large_images_stays_at_224(phantoms, tmp_path, monkeypatch):
    """Its run.json names no resolution. The test ends where the training would begin."""
    data = tmp_path / "data"
    chexnet.convert(*phantoms, data, size=460)
    stored = {"version": 2, "classes": [], "size": 460, "preparation": 2, "global_batch_size": 16}
    (tmp_path / "run" / checkpoints.FOLDER / "step-1").mkdir(parents=True)
    (tmp_path / "run/run.json").write_text(json.dumps(stored))

    def fit(model, *_, **__):
        resized = keras.Model(model.input, model.layers[2].output)
        images = np.random.default_rng(0).integers(256, size=(1, 460, 460, 1), dtype=np.uint8)
        expected = tf.image.resize(images / 255, (224, 224))
        np.testing.assert_allclose(resized(images), expected, atol=1e-5)
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "fit", fit)
    with pytest.raises(KeyboardInterrupt):
        chexnet.train(data, tmp_path / "run", model="resnet18")
