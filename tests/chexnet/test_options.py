"""The options of `train`: ignored labels, augmentation, folds, several folders, own models."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import log_loss

import tfpipe
from tests.chexnet.test_evaluation import SMALL, converted_from
from tests.support import PYTHON, ROOT, column, mpirun, require_ranks, run
from tests.training.common import distance
from tfpipe import UsageError, World, chexnet
from tfpipe.chexnet import augmentation, dataset, training
from tfpipe.chexnet.activation_maps import activation_maps
from tfpipe.chexnet.losses import balanced_loss

OWN = """
import keras

def network(classes, size):
    layers = [keras.Input((size, size, 1)), keras.layers.Lambda(lambda x: x / 255)]
    layers += [keras.layers.Flatten(), keras.layers.Dense(classes, "sigmoid")]
    return keras.Sequential(layers)
"""


@pytest.fixture
def frame(phantoms):
    return pd.read_csv(phantoms[1], index_col=0)


@pytest.fixture
def fitted(monkeypatch):
    """The pipelines that `train` gives to `fit`."""
    given, fit = {}, training.fit

    def noting(model, train, validation, **options):
        given.update(train=train, validation=validation)
        return fit(model, train, validation=validation, **options)

    monkeypatch.setattr(training, "fit", noting)
    return given


def weights(out):
    return keras.saving.load_model(out / "model.keras").get_weights()


@pytest.mark.parametrize("xla", [False, True])
def test_an_ignored_label_has_no_loss_and_no_gradient(xla):
    labels, scores = tf.constant([[1, np.nan, 0]]), tf.constant([[0.8, 0.3, 0.4]])
    for loss, weight in ((chexnet.masked_loss, 1), (balanced_loss([2] * 3, [4] * 3), 0.5)):

        @tf.function(jit_compile=xla)
        def both(labels, scores, loss=loss):
            value = loss(labels, scores)
            return value, tf.gradients(value, scores)[0]

        value, gradient = both(labels, scores)
        assert float(value[0]) == pytest.approx(
            weight * log_loss([1, 0], [0.8, 0.4]) * 2 / 3, rel=1e-5
        )
        assert (gradient[0].numpy() != 0).tolist() == [True, False, True]


def test_an_ignored_class_is_not_learned(phantoms, frame, tmp_path):
    data = converted_from(frame.assign(Mass=-1), phantoms[0], tmp_path / "d", uncertain="ignore")
    figures = chexnet.train(data, tmp_path / "run", epochs=1, class_weights=True, **SMALL)
    assert (weights(tmp_path / "run")[-1] != 0).tolist() == [True, True, False]
    assert figures["auroc"]["Mass"] is None and figures["negatives"]["Mass"] == 0


def augmented(given, image, count=200):
    images = np.tile(image[None, ..., None], (count, 1, 1, 1)).astype(np.uint8)
    data = tfpipe.from_source({"image": images}, global_batch_size=count)
    return next(data.transform(*chexnet.augmentations(given)).batches())["image"][..., 0]


def test_each_augmentation_keeps_to_its_amount():
    ramp = np.tile(np.arange(64, 192, 2), (64, 1))
    assert (augmented("none", ramp) == ramp).all()
    flips = augmented("flip", ramp)
    assert {tuple(row) for row in flips[:, 0]} == {tuple(ramp[0]), tuple(ramp[0, ::-1])}

    def spans(values, low, high):
        slack = (high - low) / 12
        return abs(values.min() - low) < slack and abs(values.max() - high) < slack

    assert spans(augmented("brightness=0.2", ramp).mean((1, 2)) - ramp.mean(), -51, 51)
    assert spans(augmented({"contrast": 0.5}, ramp).std((1, 2)) / ramp.std(), 0.5, 1.5)
    crops = augmented("crop=0.5", ramp)
    assert spans(np.ptp(crops, (1, 2)) / np.ptp(ramp), 0.5, 1) and crops.min() >= 63
    turned = augmented(["rotation=30"], ramp).astype(float)[:, 16:48, 16:48]
    down, across = (np.diff(turned, axis=axis).mean((1, 2)) for axis in (1, 2))
    assert spans(np.degrees(np.arctan2(down, across)), -30, 30)
    np.testing.assert_allclose(turned.mean((1, 2)), ramp.mean(), atol=0.5)
    assert len(np.unique(augmented("randaugment", ramp), axis=0)) > 100
    assert "randaugment" not in augmentation.amounts("all")  # stored runs hold the list
    for wrong in ("blur", "randaugment=11", "crop=1", "rotation=-3", "flip=0.5", "contrast=nan"):
        with pytest.raises(UsageError, match="--augment"):
            augmentation.amounts(wrong)


def test_rows_with_an_odd_seed_are_mirrored(converted):
    """Stored runs were augmented so, with the seeds of `random_map`."""
    data = chexnet.load(converted, global_batch_size=8, seed=3)
    seeded = data.random_map(lambda batch, seeds: {**batch, "odd": seeds[:, 0] % 2 == 1})
    flipped = data.transform(*chexnet.augmentations("flip"))
    for plain, batch in zip(seeded.batches(2), flipped.batches(2), strict=True):
        wanted = np.where(
            plain["odd"][:, None, None, None], plain["image"][:, :, ::-1], plain["image"]
        )
        np.testing.assert_array_equal(batch["image"], wanted)


def test_augmentation_is_the_same_on_any_ranks(converted):
    def images(world):
        data = chexnet.load(converted, global_batch_size=8, world=world)
        return next(data.transform(*chexnet.augmentations("all,randaugment")).batches())["image"]

    halves = [images(World(rank, 2)) for rank in (0, 1)]
    np.testing.assert_array_equal(np.concatenate(halves), images(World()))


def test_folds_divide_the_patients_outside_the_test_set(converted, fitted, tmp_path):
    def patients(data):
        return set(data.columns["patient"])

    found = dataset.gather_sets(converted)
    folds = [patients(found.parts("val", [k, 3], global_batch_size=4)[0]) for k in (1, 2, 3)]
    test = patients(chexnet.load(converted, "test", global_batch_size=4))
    assert sum(map(len, folds)) == 48 and len(test.union(*folds)) == 60
    chexnet.train(converted, tmp_path, epochs=1, fold="2/3", seed=5, **SMALL)
    assert patients(fitted["validation"]) == folds[1]
    assert patients(fitted["train"]) == folds[0] | folds[2]
    assert chexnet.evaluate(tmp_path, converted, "val")["patients"] == len(folds[1])
    for wrong, message in (("1/3", "different run"), ("0/3", "K from 1"), ("4/3", "K from 1")):
        with pytest.raises(UsageError, match=message):
            chexnet.train(converted, tmp_path, epochs=1, fold=wrong, seed=5, **SMALL)


def test_balanced_sampling(phantoms, frame, fitted, tmp_path):
    rare = frame[["Patient ID"]].assign(Mass=(np.arange(120) % 12 == 0) * 1)
    data = converted_from(rare, phantoms[0], tmp_path / "data")
    chexnet.train(data, tmp_path / "run", epochs=1, balanced=True, **SMALL)
    labels = np.concatenate([y for _, y, _ in fitted["train"].batches(10)])
    assert labels.mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.ranks
def test_two_folders_mixed_by_weight_on_two_ranks(phantoms, frame, fitted, tmp_path):
    require_ranks("horovod")
    a = converted_from(frame[:70], phantoms[0], tmp_path / "a", classes="Cardiomegaly,Effusion")
    b = converted_from(
        frame[70:], phantoms[0], tmp_path / "b", classes="Mass,pleural effusion=Effusion"
    )
    options = {"epochs": 2, "mix_weights": [3, 1], "augment": "all", "fold": "1/4", **SMALL}
    figures = chexnet.train([a, b], tmp_path / "one", **options)
    assert list(figures["auroc"]) == ["Cardiomegaly", "Effusion", "Mass"]
    assert [own["count"] for own in figures["by"]["source"].values()] == [14, 10]
    labels = np.stack([y for _, y, _ in fitted["train"].batches()][:-1])
    assert np.isnan(labels).sum(axis=1).tolist() == [[4, 0, 12]] * len(labels)
    held = fitted["validation"].columns
    np.testing.assert_array_equal(held["label"][:, 1], frame["Effusion"][held["image/filename"]])

    command = [PYTHON, ROOT / "scripts/train.py", "--data", a, b, "--out", tmp_path / "two"]
    command += ["--mix-weights", 3, 1, "--augment", "all", "--fold", "1/4", "--epochs", 2]
    printed = run([*mpirun(2), *command, "--model", "small", "--global-batch-size", 16])
    assert "lacks these classes, which its images ignore: Mass." in printed
    assert distance(weights(tmp_path / "one"), weights(tmp_path / "two")) < 1e-4
    with pytest.raises(UsageError, match="--mix-weights"):
        chexnet.train([a, b], tmp_path / "three", mix_weights=[1], **SMALL)


def test_load_gives_the_classes_that_are_asked_for(converted, frame):
    data = chexnet.load(converted, "all", global_batch_size=9, classes=["mass", "Hernia"])
    steps = list(data.batches())
    expected = frame["Mass"][data.columns["image/filename"][column(steps, "index")]]
    np.testing.assert_array_equal(column(steps, "label"), np.c_[expected, expected * np.nan])


def test_a_users_own_model(cli, converted, phantoms, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    own, out = ["--model", f"{tmp_path}/own.py:network"], tmp_path / "run"
    cli("train", "--data", converted, "--out", out, "--epochs", 2, *own)
    trained = json.loads((out / "metrics.json").read_text())["test"]
    assert "Give the --model" in cli("evaluate", "--run", out, "--data", converted, status=2)
    cli("evaluate", "--run", out, "--data", converted, *own)
    assert json.loads((out / "metrics.json").read_text())["test"] == trained
    images = sorted(phantoms[0].iterdir())[:3]
    written = ["--out", tmp_path / "p.csv", "--cam", tmp_path / "maps"]
    cli("predict", "--run", out, "--images", *images, *written, *own)
    assert len(list(tmp_path.glob("maps/*.png"))) == 3


def dense(activation, extra=0):
    def build(classes, size):
        last = keras.layers.Dense(classes + extra, activation)
        return keras.Sequential([keras.Input((size, size, 1)), keras.layers.Flatten(), last])

    return build


def test_a_function_as_the_model(converted, tmp_path):
    figures = chexnet.train(converted, tmp_path, epochs=1, model=dense("sigmoid"))
    assert chexnet.evaluate(tmp_path, converted) == figures  # Keras alone loads this one
    wrong = dense(None), dense("softmax"), dense("sigmoid", 1), lambda classes, size: None
    for build in (*wrong, "absent.py:build", f"{ROOT}/scripts/train.py:absent"):
        with pytest.raises(UsageError, match=r"must|no f"):
            chexnet.build_model(3, 32, build, "none")


def test_an_own_models_map_shows_where_it_looks():
    model = chexnet.build_model(1, 14, dense("sigmoid"), "none")
    kernel, image = np.zeros((14, 14)), np.zeros((1, 14, 14, 1), np.uint8)
    kernel[2, 9], image[0, 2, 9] = 0.01, 255
    model.set_weights([kernel.reshape(-1, 1), np.zeros(1)])
    assert np.argwhere(activation_maps(model)(tf.constant(image))[1]).tolist() == [[0, 1, 4, 0]]
