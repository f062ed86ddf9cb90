import csv
import json
import re
import shutil
import socket
import zlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn.metrics import roc_auc_score

import tfpipe
from tests.support import (
    PYTHON,
    ROOT,
    batches,
    column,
    mpirun,
    program,
    require_ranks,
    run,
    shared,
    started,
)
from tests.training.common import distance
from tfpipe import UsageError, chexnet
from tfpipe.chexnet.activation_maps import activation_maps
from tfpipe.chexnet.images import read_grey
from tfpipe.chexnet.losses import balanced_loss


@pytest.mark.ranks
def test_real_x_rays_on_two_ranks(tmp_path):
    require_ranks("horovod")
    images, labels = shared("cxr/images_64"), shared("cxr/view_labels_64.csv")
    chexnet.convert(images, labels, tmp_path / "data", size=64)
    command = [PYTHON, ROOT / "scripts/train.py", "--data", tmp_path / "data", "--out", tmp_path]
    command += ["--backend", "horovod", "--model", "small", "--weights", "none", "--epochs", "12"]
    printed = run([*mpirun(2, "--map-by", "socket"), *command, "--global-batch-size", 32, "--xla"])
    assert "XLA on" in printed and "XLA is off" not in printed
    assert printed.count("images/s") == printed.count("waiting for input") == 12

    test = batches(chexnet.load(tmp_path / "data", "test", global_batch_size=50).epoch(0))
    scores = keras.saving.load_model(tmp_path / "model.keras")(column(test, "image"))
    expected = roc_auc_score(column(test, "label"), scores, average=None)
    metrics = json.loads((tmp_path / "metrics.json").read_text())["test"]
    assert metrics["count"] == len(scores) and metrics["auroc"]["AP"] >= 0.9
    np.testing.assert_allclose(list(metrics["auroc"].values()), expected, atol=1e-3)


@pytest.mark.ranks
def test_augmented_x_rays_are_the_same_after_a_kill_on_fewer_ranks(tmp_path):
    require_ranks("horovod")
    data = tmp_path / "data"
    chexnet.convert(shared("cxr/images_64"), shared("cxr/view_labels_64.csv"), data, size=64)
    options = ["--data", data, "--out", tmp_path / "run", "--model", "small", "--epochs", 12]
    options += ["--global-batch-size", 32, "--augment", "all", "--checkpoint-every", 7]
    noting = program("noting_pixels")
    with started([*mpirun(2, "--map-by", "socket"), *noting, tmp_path / "two", *options]) as job:
        assert any(line.startswith("Epoch 3/12") for line in job.stdout)
    printed = run([*noting, tmp_path / "one", *options])
    resumed_at = int(re.search(r"Resuming at step (\d+)", printed)[1])

    augmented = chexnet.load(data, global_batch_size=32).transform(*chexnet.augmentations("all"))
    wanted = [[zlib.crc32(row) for row in b["image"][b["valid"]]] for b in augmented.batches(12)]

    def seen(name):
        return list(map(json.loads, (tmp_path / name).read_text().splitlines()))

    before = [a + b for a, b in zip(seen("two-0"), seen("two-1"), strict=False)]
    assert len(before) >= resumed_at > 0
    assert before[:resumed_at] + seen("one-0") == wanted
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test"]["auroc"]["AP"] >= 0.9


@pytest.mark.thorough
def test_densenet_takes_steps_under_xla():
    keras.utils.set_random_seed(0)
    model = chexnet.build_model(2, 40, "densenet121", "none")
    descent = keras.optimizers.SGD(1e-6)  # BatchNorm over two images makes the loss very steep
    model.compile(tfpipe.distribute(descent), "binary_crossentropy", jit_compile=True)
    images, labels = np.arange(3200).reshape(2, 40, 40, 1).astype(np.uint8), np.eye(2)
    losses = [model.train_on_batch(images, labels) for _ in range(2)]
    assert model.jit_compile and losses[1] < losses[0]


@pytest.mark.parametrize("size", [32, 150])
def test_the_small_model_resizes_as_tensorflow_does_and_compiles(size):
    images = np.random.default_rng(0).integers(256, size=(2, size, size, 1), dtype=np.uint8)
    model, at_64 = (chexnet.build_model(3, side, "small", "none") for side in (size, 64))
    at_64.set_weights(model.get_weights())
    x = tf.image.resize(images, (64, 64), antialias=True)
    for layer in at_64.layers[1:]:
        x = layer(x)
    np.testing.assert_allclose(tf.function(model, jit_compile=True)(images), x, atol=1e-5)


@pytest.mark.thorough
def test_accumulating_equals_the_larger_batch(cli, converted, tmp_path):
    common = ["train", "--data", converted, "--model", "small", "--epochs", 2, "--out"]
    cli(*common, tmp_path / "whole", "--batch-size", 32)
    assert "global batch 32" in cli(
        *common, tmp_path / "a", "--batch-size", 8, "--accumulate", 4, "--xla"
    )
    whole, pieces = (keras.saving.load_model(tmp_path / n / "model.keras") for n in ("whole", "a"))
    assert distance(whole.get_weights(), pieces.get_weights()) < 1e-5


def test_predictions_keep_the_input_order(cli, phantoms, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [*sorted(phantoms[0].iterdir())[:20][::-1], "=cmd().png"]
    shutil.copy(files[3], files[-1])
    cli("predict", "--run", trained, "--images", *files, "--out", "p.csv", "--cam", "maps")
    header, *rows = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert header == ["image", "Cardiomegaly", "Effusion", "Mass"]
    assert [row[0] for row in rows] == [*map(str, files[:-1]), "'=cmd().png"]
    model = keras.saving.load_model(trained / "model.keras")
    expected = model(np.stack([read_grey(file, 32) for file in files])[..., None])
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), expected, atol=1e-5)
    maps = sorted((tmp_path / "maps").glob("*.png"))
    for path, row in zip(maps, np.array(expected), strict=True):
        picture = Image.open(path)
        name, score = picture.text["Title"].split(": ")
        assert name == header[1 + row.argmax()] and abs(float(score) - row.max()) < 1e-3
        assert (np.asarray(picture)[:36, :200] == 255).all(axis=-1).any()  # the white letters


@pytest.mark.parametrize("name", ["small", "resnet18", "densenet121"])
def test_activation_maps_add_up_to_the_logits(name):
    model = chexnet.build_model(3, 40, name, "none")
    images = np.random.default_rng(0).integers(256, size=(2, 40, 40, 1), dtype=np.uint8)
    probabilities, maps = activation_maps(model)(images)
    np.testing.assert_allclose(keras.ops.sigmoid(np.sum(maps, (1, 2))), probabilities, atol=1e-5)


def test_class_weights_balance_each_class():
    labels = np.float32([[1], [0], [0], [0]])
    losses = balanced_loss([1], 4)(labels, np.full((4, 1), 0.5, np.float32)).numpy()
    assert losses[0] == pytest.approx(losses[1:].sum())


@pytest.mark.system
def test_imagenet_weights_that_cannot_be_fetched(converted, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {"https_proxy": proxy, "no_proxy": "", "KERAS_HOME": str(tmp_path)}
        command = [PYTHON, "-m", "tfpipe", "train", "--data", converted, "--out", tmp_path / "run"]
        printed = run(command, status=2, env=env)
    assert "--weights FILE" in printed and "Traceback" not in printed


def test_weights_from_another_run(trained):
    theirs = keras.saving.load_model(trained / "model.keras").get_weights()
    ours = chexnet.build_model(5, 32, "small", str(trained / "model.keras")).get_weights()
    np.testing.assert_equal(ours[:-2], theirs[:-2])
    with pytest.raises(UsageError, match="--weights"):
        chexnet.build_model(5, 32, "small", str(trained / "run.json"))


def test_a_rerun_finishes_continues_or_refuses(cli, converted, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    assert list(out.glob("profile/plugins/profile/*/*.xplane.pb"))
    train = ["train", "--data", converted, "--out", out, "--model", "small", "--class-weights"]
    assert "finished, after 3 epochs" in cli(*train, "--epochs", 3)
    printed = cli(*train, "--epochs", 4, "--batch-size", 5, "--stage", tmp_path / "local")
    assert "Keeping the run's global batch of 16" in printed
    assert "Epoch 4/4" in printed and "Epoch 3/4" not in printed
    assert "seed: was 0, is now 1" in cli(*train, "--seed", 1, status=2)
