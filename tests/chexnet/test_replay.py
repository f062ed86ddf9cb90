"""`tfpipe inspect RUN --step`, `--without` and `--resume-from`."""

import csv
import json
import shutil

import numpy as np

from tfpipe import chexnet
from tfpipe.chexnet import training
from tfpipe.chexnet.replay import inspect_step


def test_a_step_is_drawn_and_a_patient_withdrawn(cli, converted, tmp_path, monkeypatch):
    trained_on = []
    fit = training.fit
    monkeypatch.setattr(training, "fit", lambda m, d, **k: trained_on.append(d) or fit(m, d, **k))
    data = shutil.copytree(converted, tmp_path / "data")
    run = tmp_path / "run"
    command = [
        "train",
        "--data",
        data,
        "--out",
        run,
        "--model",
        "small",
        "--epochs",
        2,
        "--seed",
        3,
    ]
    command += ["--augment", "all", "--balanced"]
    cli(*command)
    step = trained_on[0].steps_per_epoch + 1
    pixels, labels, _ = trained_on[0].batch_at(step)
    report = inspect_step(run, step, None)
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in report.text.splitlines()[4:]
    ]
    np.testing.assert_array_equal(list(report.images.values()), pixels)
    classes = np.array(chexnet.manifest(data)["classes"])
    assert [row[4] for row in rows] == [
        ", ".join(classes[row == 1]) or "no class" for row in labels
    ]

    moved = data.rename(tmp_path / "moved")
    printed = cli("inspect", run, "--step", step, "--data", moved, "--out", tmp_path / "step.png")
    assert rows[0][2] in printed and (tmp_path / "step.png").exists()
    moved.rename(data)

    patient = rows[0][3]
    tested = chexnet.load(data, "test", global_batch_size=1).columns["image/filename"][0]
    validated = chexnet.load(data, "val", global_batch_size=1).columns["image/filename"][0]
    assert "no image or patient" in cli(*command, "--without", "nobody", status=2)
    names = patient, tested.upper(), validated.removesuffix(".png")
    printed = cli(*command, "--resume-from", step - 1, "--without", *names)
    assert (
        "Leaving out 2 example(s) of train" in printed and "1 example(s) of validation" in printed
    )
    assert (run / "set-aside/1/model.keras").exists() and (run / "model.keras").exists()
    assert rows[0][2] not in inspect_step(run, step, None).text

    cli(*command, "--epochs", 3)  # without the names
    with open(next(run.rglob("scores*.csv"))) as file:
        scored = [row[0] for row in csv.reader(file)]
    count = chexnet.manifest(data)["splits"]["test"]["count"]
    assert json.loads((run / "metrics.json").read_text())["test"]["count"] == count - 1
    assert tested not in scored and trained_on[-1].left_out.size == 2
    assert "batch_at" in cli("inspect", data, "--step", 0, status=2)
