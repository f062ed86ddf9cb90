"""What an epoch's report says about waiting for input."""

import time
from collections import Counter

import keras
import numpy as np
import pytest

import tfpipe
from tfpipe import chexnet
from tfpipe import transforms as T
from tfpipe.training import input_report

USUAL = {"cpu_ns": 10e9, "reads": 10_000, "bytes": 10_000 * 2**16}
TRANSFORMING = {"transform_cpu_ns": 7e9, "transform_wait_ns": 8e9, "read_wait_ns": 1e9}
WAITS = [
    ({"cpu_ns": 38e9, "waited": 500}, "CPU: the rank's 4 core(s) were 95% busy"),
    ({"cpu_ns": 38e9, **TRANSFORMING}, "Transforms used 0.7 cores, and reading and all else 3.1"),
    (TRANSFORMING, "the transforms, on 4 core(s)"),
    ({**TRANSFORMING, "read_wait_ns": 9e9, "waited": 210}, "latency"),
    ({"waited": 1}, "CPU: the storage kept up"),
    ({"reads": 0}, "the dataset's own reading"),
    ({"waited": 210}, "latency: a read of 64 KiB waited 21 ms"),
    ({"waited": 210, "reopened": 9000}, "raise `ulimit -n`"),
    ({"waited": 2000}, "bandwidth: the storage gave this rank 65.5 MB/s"),
    ({"waited": 210, "bytes": 2e10}, "bandwidth"),
]


def explained(used, untried=()):
    return input_report.Wait(Counter(USUAL | used), 0.02, 10, 4, untried).explain()


@pytest.mark.parametrize(("used", "expected"), WAITS)
def test_the_cause_of_a_wait(used, expected):
    assert expected in explained(used)


def test_nothing_is_advised_that_is_in_use(converted, tmp_path):
    def advised(data):
        text = " ".join(explained(used, input_report.untried(data)) for used, _ in WAITS)
        options = "write_records", "stage=", "run_length", "spec", "cache_dir=", "workers=", "maps'"
        return {option for option in options if option in text}

    def same(example, rng):
        return example

    size = {"global_batch_size": 4}
    xrays = chexnet.load(converted, **size)
    assert advised(xrays.transform(T.Flip("x"))) == {"stage=", "run_length"}
    tuned = chexnet.load(converted, stage=tmp_path / "stage", run_length=16, **size)
    assert not advised(tuned) and not advised(tuned.transform(same, workers=1))
    assert advised(tuned.transform(same).map(dict)) == {"workers=", "maps'"}
    parsed = tfpipe.from_records(converted / "train-*", lambda record: {"x": record}, **size)
    assert advised(parsed) == {"write_records", "spec", "stage=", "run_length"}
    np.save(tmp_path / "scan.npy", np.ones((4, 4, 4)))
    patients = {"P": {"image": tmp_path / "scan.npy"}}
    assert advised(tfpipe.from_volumes(patients, **size)) == {"cache_dir="}
    assert not advised(tfpipe.from_volumes(patients, cache_dir=tmp_path / "cache", **size))


class Slow:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 32

    def __getitem__(self, number):
        time.sleep(self.seconds)
        return np.float32([number]), np.float32(0)

    def step(self, example, rng):
        time.sleep(self.seconds)
        return example


def model():
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    network.compile("sgd", "mae")
    return network


@pytest.mark.parametrize(
    ("reading", "transforming", "expected"),
    [(0, 0.1, "the transforms, on"), (0.05, 0, "the dataset's own reading")],
)
def test_fit_tells_reading_from_transforming(capsys, monkeypatch, reading, transforming, expected):
    monkeypatch.setattr(input_report, "_WAIT_SECONDS", 0)
    monkeypatch.setattr(input_report, "_WAIT_SHARE", 0)
    monkeypatch.setattr(input_report, "_BUSY", np.inf)  # tracing the model keeps a core busy
    data = tfpipe.from_source(Slow(reading), global_batch_size=8).transform(Slow(transforming).step)
    tfpipe.fit(model(), data.supervised("x", "y"))
    assert f"The input is limited by {expected}" in capsys.readouterr().out


def test_a_resume_says_that_the_steps_have_changed(capsys, tmp_path):
    data = tfpipe.from_source(Slow(0), global_batch_size=8)
    tfpipe.fit(model(), data.supervised("x", "y"), run_dir=tmp_path)
    tfpipe.fit(
        model(), data.transform(Slow(0).step).supervised("x", "y"), epochs=2, run_dir=tmp_path
    )
    assert "transforms was [], and is now [{'step': 'step'}]" in capsys.readouterr().out
