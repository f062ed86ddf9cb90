"""Optimizers, schedules, averages and precision: against PyTorch's, and across kills and ranks."""

import json
import math
import re
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch
from sklearn.metrics import log_loss, roc_auc_score

from tests.chexnet.test_evaluation import SMALL, converted_from
from tests.support import PYTHON, ROOT, column, mpirun, require_ranks, run, shared, started
from tests.training.common import distance
from tfpipe import UsageError, chexnet
from tfpipe.chexnet import losses, run_folder
from tfpipe.training import checkpoints, stop_signals

TRAIN = [PYTHON, ROOT / "scripts/train.py"]
STEPS = 6  # in an epoch of `converted`, with batches of 16

WITH_BATCHNORM = """
import keras
from keras import layers

def network(classes, size):
    model = keras.Sequential([keras.Input((size, size, 1)), layers.Rescaling(1 / 255)])
    for filters in (4, 8):
        model.add(layers.Conv2D(filters, 3, 2, use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.Activation("tanh"))
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(classes, "sigmoid"))
    return model
"""


@pytest.fixture
def with_batchnorm(tmp_path):
    (tmp_path / "own.py").write_text(WITH_BATCHNORM)
    return f"{tmp_path}/own.py:network"


def linear(classes, size):
    layers = keras.layers
    hidden = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(classes, "sigmoid")]
    hidden[-1].bias_initializer = keras.initializers.Ones()
    return keras.Sequential([keras.Input((size, size, 1)), *hidden])


LINEAR = {"model": linear, "global_batch_size": 16, "augment": "none"}


def saved(out):
    return keras.saving.load_model(out / "model.keras")


def last(out):
    return checkpoints.newest(out / "checkpoints").arrays


def rates(out):
    return pd.read_csv(out / "steps.csv")["learning_rate"].to_numpy()


class Watcher(keras.callbacks.Callback):
    """Notes the weights at the start and after each step, and each epoch's logs."""

    def on_train_begin(self, logs=None):
        self.weights, self.logs = [self.model.get_weights()], []

    def on_train_batch_end(self, batch, logs=None):
        self.weights.append(self.model.get_weights())

    def on_epoch_end(self, epoch, logs=None):
        self.logs.append(dict(logs))


@pytest.mark.parametrize(
    ("options", "make"),
    [
        ({"optimizer": "adamw", "weight_decay": 5}, torch.optim.AdamW),
        ({"optimizer": "sgd"}, lambda groups: torch.optim.SGD(groups, momentum=0.9)),
    ],
    ids=["adamw", "sgd"],
)
def test_a_recipe_gives_pytorchs_weights(converted, tmp_path, options, make):
    watcher, peak = Watcher(), 1e-3 * math.sqrt(16 / 32)
    is_sgd = options["optimizer"] == "sgd"
    # With a changing rate, Keras's momentum differs: it remembers steps, and not gradients.
    shape = {"warmup": 0} if is_sgd else {"warmup": 0.5, "schedule": "cosine"}
    recipe = {"learning_rate": 1e-3, "label_smoothing": 0.2, "callbacks": [watcher]}
    chexnet.train(converted, tmp_path, epochs=2, **recipe, **shape, **options, **LINEAR)
    cosine = (1 + np.cos(np.pi * np.arange(9) / 9)) / 2
    wanted = peak * (np.ones(12) if is_sgd else np.r_[1 / 3, 2 / 3, 1, cosine])
    np.testing.assert_allclose(rates(tmp_path), wanted, rtol=1e-5)

    kernel, bias = (torch.tensor(w, requires_grad=True) for w in watcher.weights[0])
    decayed = {"params": [kernel], "weight_decay": options.get("weight_decay", 0)}
    optimizer = make([decayed, {"params": [bias], "weight_decay": 0}])
    batches = chexnet.load(converted, global_batch_size=16).batches(2)
    for step, (rate, batch) in enumerate(zip(wanted, batches, strict=True), 1):
        x, y = (torch.tensor(batch[name][batch["valid"]]) for name in ("image", "label"))
        logits = (x / 255).flatten(1) @ kernel + bias
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, 0.8 * y + 0.1).backward()
        for group in optimizer.param_groups:
            group.update(lr=rate, eps=1e-7 / math.sqrt(1 - 0.999**step))  # as Keras adds it
        optimizer.step()
    assert distance(last(tmp_path)["model"], [w.detach().numpy() for w in (kernel, bias)]) < 3e-6
    assert distance(watcher.weights[0], watcher.weights[-1]) > 3e-3


def test_smoothing_with_class_weights_and_ignored_labels():
    labels, scores = np.float32([[1, np.nan, 0]]), np.float32([[0.8, 0.3, 0.4]])
    each = -np.log([0.8, 0.6]) * 0.9 - np.log([0.2, 0.4]) * 0.1
    assert float(losses.smoothed_loss(0.2)(labels, scores)[0]) == pytest.approx(each.sum() / 3)
    balanced = losses.balanced_loss([1] * 3, 4, 0.2)(labels, scores)[0]
    assert float(balanced) == pytest.approx(each @ [0.75, 0.25] / 3)


def validation_of(data):
    steps = list(chexnet.load(data, "val", global_batch_size=16).batches())
    return column(steps, "image"), column(steps, "label")


@pytest.mark.parametrize("xla", [False, True])
def test_the_average_is_validated_and_saved(converted, with_batchnorm, tmp_path, xla):
    watcher, options = Watcher(), {"model": with_batchnorm, "epochs": 3, "learning_rate": 0.02}
    chexnet.train(converted, tmp_path / "a", ema=0.6, callbacks=[watcher], xla=xla, **options)
    averages = [watcher.weights[0]]
    for step, weights in enumerate(watcher.weights[1:], 1):
        decay = min(0.6, (1 + step) / (10 + step))
        averages.append(
            [decay * a + (1 - decay) * w for a, w in zip(averages[-1], weights, strict=True)]
        )
    model, chosen = saved(tmp_path / "a"), run_folder.about(tmp_path / "a")["chosen_epoch"]
    assert distance(model.get_weights(), averages[chosen * STEPS]) < 1e-6
    assert distance(model.get_weights(), watcher.weights[chosen * STEPS]) > 1e-3
    images, labels = validation_of(converted)
    for epoch, logs in enumerate(watcher.logs, 1):
        model.set_weights(averages[epoch * STEPS])
        scores = model(images, training=False).numpy()
        assert logs["val_loss"] == pytest.approx(log_loss(labels.ravel(), scores.ravel()), abs=1e-5)
        assert logs["val_auroc"] == pytest.approx(roc_auc_score(labels, scores))
    chexnet.train(converted, tmp_path / "b", xla=xla, **options)
    assert distance(last(tmp_path / "a")["model"], last(tmp_path / "b")["model"]) == 0


class Stopping(keras.callbacks.Callback):
    only_reports = True

    def __init__(self, hook, call):
        super().__init__()
        self.left = call
        setattr(self, hook, self.count)

    def count(self, *_, **__):
        self.left -= 1
        if not self.left:
            stop_signals.stop_requested.set()


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_everything_resumes_exactly(converted, with_batchnorm, tmp_path, precision):
    options = {"model": with_batchnorm, "epochs": 4, "optimizer": "adamw", "schedule": "cosine"}
    options |= {"warmup": 1.5, "ema": 0.9, "best": "auroc", "patience": 3, "tensorboard": True}
    options |= {"precision": precision, "label_smoothing": 0.1, "learning_rate": 0.02}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    figures = chexnet.train(converted, whole, **options)
    for stop in (("on_train_batch_begin", 7), ("on_test_begin", 1), ("on_epoch_end", 2)):
        with pytest.raises(SystemExit):
            chexnet.train(converted, broken, callbacks=[Stopping(*stop)], **options)
    assert chexnet.train(converted, broken, **options) == figures
    np.testing.assert_equal(last(broken), last(whole))
    assert distance(saved(broken).get_weights(), saved(whole).get_weights()) == 0
    assert run_folder.about(broken)["chosen_epoch"] == run_folder.about(whole)["chosen_epoch"]
    convolution = saved(whole).layers[-1].layers[1]
    assert (convolution.compute_dtype, convolution.variable_dtype) == (precision, "float32")
    assert saved(whole).layers[-1].layers[-1].compute_dtype == "float32"

    (events,) = (broken / "tensorboard").iterdir()
    logged = [
        (event.step, value.simple_value)
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
        if value.tag == "val_auroc"
    ]
    areas = [logs["val_auroc"] for logs in run_folder.history(whole)]
    np.testing.assert_allclose(logged, list(enumerate(areas, 1)), rtol=1e-6)


def test_the_best_epoch_and_patience(converted, tmp_path, capsys):
    watcher = Watcher()
    options = {"epochs": 30, "best": "auroc", "patience": 2, "learning_rate": 0.03, **LINEAR}
    chexnet.train(converted, tmp_path, callbacks=[watcher], **options)
    areas = [logs["val_auroc"] for logs in run_folder.history(tmp_path)]
    chosen = run_folder.about(tmp_path)["chosen_epoch"]
    assert chosen == np.argmax(areas) + 1 == len(areas) - 2
    assert distance(saved(tmp_path).get_weights(), watcher.weights[chosen * STEPS]) == 0
    assert capsys.readouterr().out.count(", val_auroc 0.") == len(areas)
    chexnet.train(converted, tmp_path, callbacks=[watcher], **options)
    assert "This run is finished" in capsys.readouterr().out
    assert run_folder.about(tmp_path)["chosen_epoch"] == chosen


def compiled_with(optimizer, loss, **others):
    def build(classes, size):
        model = linear(classes, size)
        model.compile(optimizer(), loss, **others)
        return model

    return build


def adamw():
    schedule = keras.optimizers.schedules.ExponentialDecay(2e-3, 5, 0.5)
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=3.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize("how", ["compiled", "arguments"])
def test_an_own_optimizer_and_loss_train_as_in_keras(converted, tmp_path, how):
    focal, watcher = keras.losses.BinaryFocalCrossentropy(), Watcher()
    build = compiled_with(adamw, focal, metrics=["binary_accuracy"])
    own = {"model": build} if how == "compiled" else {"optimizer": adamw(), "loss": focal}
    for epochs in (1, 2):  # with the same objects
        watching = [watcher] * (epochs == 1)
        chexnet.train(converted, tmp_path, epochs=epochs, callbacks=watching, **LINEAR | own)
    reference = build(3, 32)
    reference.set_weights(watcher.weights[0])
    for batch in chexnet.load(converted, global_batch_size=16).batches(2):
        reference.train_on_batch(*(batch[name][batch["valid"]] for name in ("image", "label")))
    assert distance(last(tmp_path)["model"], reference.get_weights()) < 1e-6
    assert ("val_binary_accuracy" in watcher.logs[0]) == (how == "compiled")
    options = run_folder.about(tmp_path)["options"]
    assert options["optimizer"]["AdamW"]["weight_decay"] == 3
    assert options["loss"]["BinaryFocalCrossentropy"]["gamma"] == 2


def test_an_own_loss_skips_ignored_labels(phantoms, tmp_path, capsys):
    frame = pd.read_csv(phantoms[1], index_col=0).assign(Mass=-1)
    data = converted_from(frame, phantoms[0], tmp_path / "data", uncertain="ignore")
    averaging = lambda: keras.optimizers.SGD(0.01, use_ema=True, ema_momentum=0.5)  # noqa: E731
    build = compiled_with(averaging, "binary_focal_crossentropy", metrics=["auc"])
    chexnet.train(data, tmp_path / "run", epochs=1, **LINEAR | {"model": build})
    model = saved(tmp_path / "run")
    assert (model.get_weights()[-1] != 1).tolist() == [True, True, False]
    images, labels = validation_of(data)
    focal = float(keras.losses.BinaryFocalCrossentropy()(labels[:, :2], model(images)[:, :2]))
    assert run_folder.history(tmp_path / "run")[0]["val_loss"] == pytest.approx(focal * 2 / 3, 1e-4)
    assert rates(tmp_path / "run")[-1] == pytest.approx(0.01)
    assert run_folder.about(tmp_path / "run")["options"]["ema"] == 0.5
    assert "metrics are left out" in capsys.readouterr().err
    with pytest.raises(UsageError, match="Dice mixes"):
        chexnet.train(data, tmp_path / "dice", loss=keras.losses.Dice(), accumulate=2, **LINEAR)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_compiled_model_is_saved_without_its_code(converted, tmp_path, precision):
    class Share(keras.metrics.Mean):
        def update_state(self, labels, scores, sample_weight=None):
            super().update_state(scores)

    build = compiled_with(adamw, lambda y, p: (y - p) ** 2, metrics=[Share(name="share")])
    options = LINEAR | {"model": build, "precision": precision}
    figures = chexnet.train(converted, tmp_path, epochs=1, **options)
    assert (
        chexnet.evaluate(tmp_path, converted)["auroc"] == figures["auroc"]
    )  # Keras alone loads it
    assert 0 < run_folder.history(tmp_path)[0]["val_share"] < 1


def test_an_own_scheduler_replaces_ours(converted, tmp_path):
    halving = keras.callbacks.LearningRateScheduler(lambda epoch: 0.002 / 2**epoch)
    chexnet.train(converted, tmp_path, epochs=2, callbacks=[halving], **LINEAR)
    np.testing.assert_allclose(rates(tmp_path), np.repeat([0.002, 0.001], STEPS))


def with_own_step(classes, size):
    class Stepping(keras.Model):
        def train_step(self, batch):
            return super().train_step(batch)

    model = linear(classes, size)
    return Stepping(model.inputs[0], model.outputs[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "lion"}, "optimizer must be one of"),
        ({"schedule": "step"}, "schedule must be one of"),
        ({"best": "f1"}, "best must be one of"),
        ({"precision": "half"}, "precision must be one of"),
        ({"precision": "bfloat16", "mixed_precision": True}, "means float16"),
        ({"ema": 1}, "--ema"),
        ({"warmup": -1}, "--warmup"),
        ({"weight_decay": math.nan}, "--weight-decay"),
        ({"label_smoothing": 1.5}, "--label-smoothing"),
        ({"patience": 0}, "patience"),
        ({"resolution": 0}, "resolution"),
        ({"sync_batchnorm": True, "accumulate": 2}, "--accumulate"),
        ({"loss": "no_such_loss"}, "loss must be"),
        ({"loss": keras.losses.BinaryCrossentropy(from_logits=True)}, "from_logits"),
        ({"loss": "mse", "class_weights": True}, "--class-weights"),
        ({"model": compiled_with(adamw, "mse"), "label_smoothing": 0.1}, "--label-smoothing"),
        ({"model": compiled_with(adamw, "mse"), "weight_decay": 0.1}, "--weight-decay"),
        ({"model": compiled_with(adamw, "mse"), "schedule": "cosine"}, "--schedule"),
        ({"model": compiled_with(adamw, "mse"), "learning_rate": 0.1}, "--learning-rate"),
        ({"model": with_own_step}, "train_step of its own"),
        ({"callbacks": [print]}, "Keras callbacks"),
        ({"callbacks": [keras.callbacks.SwapEMAWeights()]}, "SwapEMAWeights"),
    ],
)
def test_what_cannot_be_done_is_refused(converted, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        chexnet.train(converted, tmp_path, epochs=1, **LINEAR | options)
    assert not (tmp_path / "run.json").exists()


def test_the_best_auroc_needs_both_labels(phantoms, tmp_path):
    frame = pd.read_csv(phantoms[1], index_col=0)[["Patient ID"]].assign(Mass=0)
    data = converted_from(frame, phantoms[0], tmp_path / "data")
    with pytest.raises(UsageError, match="--best loss"):
        chexnet.train(data, tmp_path / "run", best="auroc", **SMALL)


def test_a_resume_refuses_another_recipe(cli, converted, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    train = ["train", "--data", converted, "--out", out, "--model", "small", "--class-weights"]
    for option, value in {"optimizer": "adamw", "warmup": 2, "ema": 0.9, "best": "auroc"}.items():
        assert f"{option}: was" in cli(*train, f"--{option}", value, status=2)
    assert "precision: was" in cli(*train, "--mixed-precision", status=2)


CONFIG = """
model = "small"
epochs = 30
learning-rate = 3e-3
global-batch-size = 32
optimizer = "adamw"
weight-decay = 0.05
schedule = "cosine"
warmup = 1
ema = 0.99
best = "auroc"
augment = ["all", "randaugment"]
checkpoint-every = 7
"""


@pytest.mark.ranks
def test_a_config_on_two_ranks_is_the_same_after_a_kill(tmp_path):
    require_ranks("horovod")
    data, whole, killed = (tmp_path / name for name in ("data", "whole", "killed"))
    chexnet.convert(shared("cxr/images_64"), shared("cxr/view_labels_64.csv"), data, size=64)
    (tmp_path / "recipe.toml").write_text(CONFIG)
    command = [*mpirun(2, "--map-by", "socket"), *TRAIN, "--config", tmp_path / "recipe.toml"]
    command += ["--data", data, "--out"]
    run([*command, whole])
    with started([*command, killed]) as job:
        assert any(line.startswith("Epoch 9/30") for line in job.stdout)
    assert re.search(r"Resuming at step \d+", run([*command, killed]))
    np.testing.assert_equal(last(killed), last(whole))
    assert distance(saved(killed).get_weights(), saved(whole).get_weights()) == 0
    assert json.loads((killed / "metrics.json").read_text())["test"]["auroc"]["AP"] >= 0.9
    images, labels = validation_of(data)
    best = max(logs["val_auroc"] for logs in run_folder.history(killed))
    assert best == pytest.approx(roc_auc_score(labels, saved(killed)(images)), abs=1e-3)


@pytest.mark.ranks
def test_with_sync_batchnorm_two_ranks_equal_one(cli, converted, with_batchnorm, tmp_path):
    require_ranks("horovod")
    options = ["--data", converted, "--model", with_batchnorm, "--global-batch-size", 16]
    options += ["--epochs", 3, "--ema", 0.9, "--out"]
    cli("train", *options, tmp_path / "one", "--sync-batchnorm")
    run([*mpirun(2), *TRAIN, *options, tmp_path / "two", "--sync-batchnorm"])
    run([*mpirun(2), *TRAIN, *options, tmp_path / "apart"])
    one, two, apart = (saved(tmp_path / name).get_weights() for name in ("one", "two", "apart"))
    assert distance(one, two) < 1e-5 and distance(one, apart) > 1e-3


@pytest.mark.ranks
def test_the_shipped_recipe_takes_steps_in_bfloat16(tmp_path):
    require_ranks("horovod")
    frame = pd.read_csv(shared("cxr/Data_Entry_images.csv"), index_col=0)[:18]
    data = converted_from(frame, shared("cxr/images"), tmp_path / "data", size=256)
    command = [*mpirun(2, "--map-by", "socket"), *TRAIN, "--data", data, "--out", tmp_path / "run"]
    command += ["--config", ROOT / "slurm/densenet121-nih.toml", "--precision", "bfloat16"]
    command += ["--batch-size", 2, "--epochs", 1, "--resolution", 64, "--best", "loss"]
    assert "Training densenet121 at 64 px" in run(command, timeout=900)
    assert rates(tmp_path / "run")[0] > 0
    opening = (
        "import sys, keras, numpy\n"
        "model = keras.saving.load_model(sys.argv[1])\n"
        "scores = model.predict(numpy.zeros((1, 256, 256, 1), 'uint8'), verbose=0)\n"
        "print(scores.shape, scores.dtype, model.layers[1].compute_dtype, 'tfpipe' in sys.modules)"
    )
    printed = run([PYTHON, "-c", opening, tmp_path / "run/model.keras"])
    assert "(1, 14) float32 bfloat16 False" in printed
