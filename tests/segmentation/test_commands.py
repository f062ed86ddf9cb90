"""`tfpipe infer` prepares scans as their run did, and has one scorer."""

import csv
import json

import keras
import nibabel
import numpy as np
import pytest

import tfpipe
from tests.volumes.common import save, two_patients
from tfpipe import DataError, UsageError, chunks, volumes

TRUE = np.zeros((12, 10, 8), np.uint8)
TRUE[2:8, 2:8, 2:6] = 1


def above(level):
    """1 where the z-score is above `level`."""
    layers = [keras.layers.Rescaling(100, -100 * level), keras.layers.Activation("sigmoid")]
    return keras.Sequential([keras.Input((None, None, None, 1)), *layers])


@pytest.fixture
def people(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    two_patients(tmp_path / "d", TRUE * np.float32(100) + 500, TRUE)
    train = tfpipe.from_patches("d", (6, 4, 4), normalize="zscore", global_batch_size=2)
    volumes.save_preparation(train, "run")
    above(1).save("run/model.keras")
    return volumes.read_patients("d")


@pytest.mark.parametrize("patch", [[], ["--patch", 4, 4, 6], ["--patch", 8]])
def test_a_runs_model_gets_its_preparation(cli, people, patch):
    command = "infer", "--input", "d/images/A.nii.gz", "--model", "run/model.keras", *patch
    cli(*command, "--out", "o.nii")
    np.testing.assert_array_equal(nibabel.load("o.nii").dataobj, TRUE)
    assert "--no-like" in cli(*command, "--normalize", "--out", "o.nii", status=2)


def test_it_goes_without_only_if_that_is_asked_for(cli, people):
    scan, model = "d/images/A.nii.gz", "run/model.keras"
    cli("infer", "--input", scan, "--model", model, "--patch", 4, "--no-like", "--out", "o.nii")
    np.testing.assert_allclose(nibabel.load("o.nii").dataobj, 1, 1e-5)
    with pytest.raises(UsageError, match=r"volumes\.segment.*prepared=True"):
        tfpipe.infer_volume(model, scan, patch=4)
    np.testing.assert_allclose(tfpipe.infer_volume(model, scan, patch=4, prepared=True), 1, 1e-5)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_one_scorer(cli, people, tmp_path, dtype):
    found = np.roll(TRUE, 1, 0).astype(dtype)
    found[-1, -1, -1] = 2  # a class that isn't there
    (tmp_path / "found").mkdir()
    save("found/A.nii.gz", found)

    def rows(out, labels, *options):
        printed = cli("infer", "evaluate", "--out", out, "--labels", labels, "--json", *options)
        return json.loads(printed.splitlines()[0])

    foreground, *alone = rows("found/A.nii.gz", "d/labels/A.nii.gz")
    assert rows("found/A.nii.gz", "d/labels/A.nii.gz", "--csv", "s.csv") == [foreground, *alone]
    assert rows("found", "d") == rows("found", "d", "--csv", "t.csv") == alone
    assert [(row["class"], row["dice"]) for row in alone] == [(1, 5 / 6), (2, None)]
    assert (foreground["class"], foreground["dice"]) == ("foreground", 240 / 289)
    with open("s.csv") as file:
        assert list(csv.DictReader(file))[1] == {k: str(v) for k, v in alone[0].items()}
    chunked = chunks.evaluate("found/A.nii.gz", "d/labels/A.nii.gz")
    for row in (foreground, *alone):
        assert chunked[str(row["class"])].items() <= row.items()


@pytest.mark.parametrize(
    "models",
    [
        lambda: (above(1), above(-5)),
        lambda: [keras.Sequential([keras.layers.Dense(2)]) for _ in range(2)],
        lambda: (lambda x: x > 1, lambda x: x > -5),
    ],
    ids=["layers", "weights", "functions"],
)
def test_masks_of_two_models_are_not_scored_as_one(cli, people, models):
    first, second = models()
    for model in (first, second):
        model(np.zeros((1, 4, 4, 4, 1), np.float32))
    volumes.segment(first, people, like="run", out="found")
    assert len(volumes.evaluate("found", people)) == 2
    volumes.segment(second, {"B": people["B"]}, like="run", out="found")
    with pytest.raises(DataError, match=r"(?s)same model.*mixed=True.*B\.nii\.gz"):
        volumes.evaluate("found", people)
    assert "--mixed" in cli("infer", "evaluate", "--out", "found", "--labels", "d", status=1)
    assert len(volumes.evaluate("found", people, mixed=True)) == 2
