"""Converted X-rays, and runs of versions 2 and 3. The samples are synthetic. Never remake them."""

import json
import shutil

import keras
import numpy as np
import pytest

from tests.support import ROOT, column
from tfpipe import UsageError, chexnet
from tfpipe.chexnet import dataset, run_folder
from tfpipe.records import index
from tfpipe.training import checkpoints, earlier_runs

CLASSES = ["Mass", "Edema"]
SETTINGS = {"global_batch_size": 4, "fold": "1/2"}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/v2-xrays", tmp_path / "stored")


def pixels(number):
    return (np.arange(64, dtype=np.uint8) + np.uint8(5 * number)).reshape(8, 8, 1)


def label(number):
    return [np.nan if number % 5 == 0 else float(number % 3 == 0), number % 2]


def numbers(names):
    return [int(name.removesuffix(".png")) for name in names]


def network(classes, size):
    layers = keras.layers
    hidden = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(classes, "sigmoid")]
    return keras.Sequential([keras.Input((size, size, 1)), *hidden])


def test_converted_x_rays(stored, monkeypatch):
    monkeypatch.delattr(index, "scan")
    about = chexnet.manifest(stored / "data")
    assert (about["classes"], about["size"], about["preparation"]) == (CLASSES, 8, 2)
    seen = []
    for split, count in {"train": 20, "val": 4, "test": 6}.items():
        data = chexnet.load(stored / "data", split, global_batch_size=4, shuffle=False)
        steps, own = list(data.batches()), numbers(data.columns["image/filename"])
        labels = np.array([label(n) for n in own])
        np.testing.assert_array_equal(column(steps, "image"), [pixels(n) for n in own])
        np.testing.assert_array_equal(column(steps, "label"), labels)
        np.testing.assert_array_equal(data.columns["label"], labels)
        np.testing.assert_array_equal(
            data.columns["age"], [np.nan if n == 7 else 20 + n for n in own]
        )
        assert [*data.columns["patient"]] == [f"p{n // 2}" for n in own]
        assert [*data.columns["sex"]] == ["FM"[n // 2 % 2] for n in own]
        assert about["splits"][split]["ignored"] == np.isnan(labels).sum(axis=0).tolist()
        assert len(own) == count
        seen += own
    assert sorted(seen) == list(range(30))


def test_a_run_gives_its_figures_again(stored):
    run = stored / "run"
    earlier = json.loads((run / "metrics.json").read_text())["test"]
    assert earlier["threshold"] == pytest.approx({"Mass": 0.53457, "Edema": 0.70209}, abs=1e-5)
    no_intervals = {"mean_auroc_interval": None, "auroc_interval": dict.fromkeys(CLASSES)}
    assert chexnet.evaluate(run, stored / "data").items() >= (earlier | no_intervals).items()
    assert (run / "report-test.html").exists()  # so it knew the data as its own

    found = dataset.gather_sets(stored / "data")
    (fold,) = found.parts("val", run_folder.about(run)["fold"], global_batch_size=4)
    own, validation = numbers(fold.columns["image/filename"]), run_folder.validation(run)
    scores = run_folder.load_model(run)(np.array([pixels(n) for n in own]))
    np.testing.assert_array_equal(validation.labels, [label(n) for n in own])
    np.testing.assert_allclose(validation.scores, scores, atol=1e-5)


def test_a_run_is_continued(stored, capsys):
    run = stored / "run"
    (first,), before = run_folder.history(run), checkpoints.newest(run / "checkpoints")
    assert first["val_loss"] == pytest.approx(0.628322, abs=1e-6)
    chexnet.train(stored / "data", run, model=network, epochs=2, **SETTINGS)
    printed = capsys.readouterr().out
    assert "Resuming at step 3, in epoch 2" in printed and "Changed" not in printed
    history, after = run_folder.history(run), checkpoints.newest(run / "checkpoints")
    assert len(history) == 2 and history[0].items() >= first.items()
    # As with the flip in the graph, with which the run began.
    assert history[1]["loss"] == pytest.approx(0.6700566, abs=1e-6)
    assert history[1]["val_loss"] == pytest.approx(0.6260833, abs=1e-6)
    # A callback whose class was renamed would lose its best score.
    upgraded = earlier_runs.upgraded(before, [])
    assert "keep_best-0" in upgraded.state["callbacks"]
    assert after.state["callbacks"].keys() >= upgraded.state["callbacks"].keys()
    about = run_folder.about(run)
    assert (about["chosen_epoch"], about["weights"], about["resolution"]) == (2, None, 8)


def test_a_run_keeps_the_recipe_that_it_began_with(stored, capsys):
    def compiled(classes, size):
        model = network(classes, size)
        model.compile("sgd", "binary_focal_crossentropy")
        return model

    given = stored / "data", stored / "run"
    changes = {"schedule": "cosine", "ema": 0.9, "resolution": 4, "precision": "bfloat16"}
    for epochs, loss in ((1, 0.628322), (2, 0.6260833)):
        for name, value in changes.items():
            with pytest.raises(UsageError, match=f"(?s)different run.*{name}: was"):
                chexnet.train(*given, model=network, epochs=2, **SETTINGS, **{name: value})
        chexnet.train(*given, model=compiled, epochs=epochs, **SETTINGS)
        assert "began without the model's own optimizer" in capsys.readouterr().err
        assert run_folder.history(given[1])[-1]["val_loss"] == pytest.approx(loss, abs=1e-6)


RECIPE = {"optimizer": "adamw", "schedule": "cosine", "ema": 0.9, "best": "auroc", "patience": 5}
RECIPE |= {"model": network, "resolution": 6, "epochs": 3, "global_batch_size": 4}


def test_a_run_with_a_recipe_is_continued(stored, tmp_path, capsys):
    """It was stopped in its second epoch."""
    run = shutil.copytree(ROOT / "tests/stored/v3-xrays/run", tmp_path / "run")
    chexnet.train(stored / "data", run, **RECIPE)
    printed = capsys.readouterr().out
    assert "Resuming at step 8, in epoch 2" in printed and "Changed" not in printed
    losses = [logs["val_loss"] for logs in run_folder.history(run)]
    assert losses == pytest.approx([0.5998719, 0.5986059, 0.5979598], abs=1e-6)
    assert run_folder.about(run)["earlier_commands"] == ["python make.py"]


def test_a_finished_run_keeps_its_mirrored_scores_and_left_out_patient(stored, tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/stored/v3-xrays-finished", tmp_path / "run")
    names = chexnet.load(stored / "data", "val", global_batch_size=4).columns["image/filename"]
    images = np.array([pixels(n) for n in numbers(names)])
    model = run_folder.load_model(run)
    averaged = (model(images) + model(images[:, :, ::-1])) / 2
    np.testing.assert_allclose(run_folder.validation(run, flip=True).scores, averaged, atol=1e-5)

    earlier = json.loads((run / "metrics.json").read_text())["test"]
    assert chexnet.evaluate(run, stored / "data")["auroc"] == pytest.approx(earlier["auroc"])

    chexnet.train(stored / "data", run, model=network, epochs=2, global_batch_size=4)
    assert "Leaving out 2 example(s) of train, from step 0 on" in capsys.readouterr().out
    assert run_folder.about(run)["without"] == ["p5"]
