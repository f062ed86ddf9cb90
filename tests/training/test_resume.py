import errno
import os
import re
import shutil
import signal
import time

import keras
import numpy as np
import pytest

from tests.support import BACKENDS, PYTHON, flip_byte, mpirun, program, require_ranks, run, started
from tests.training.common import distance, train
from tfpipe import DataError, UsageError


@pytest.fixture(scope="module")
def unbroken(points, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return train(points, folder), folder


@pytest.fixture(scope="module")
def unbroken_plain(points, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return train(points, folder, plain=True), folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken[1], tmp_path / "run")


def saved_steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*"))


def seen(folder):
    return sorted(line for path in folder.glob("seen-*") for line in path.read_text().splitlines())


def test_kills_at_several_points(points, unbroken, tmp_path):
    for fault, newest in (("kill=9", 8), ("kill-saving=16", 12), ("kill=19", 18)):
        run([*program("resumable"), "auto", points, tmp_path, fault], -signal.SIGKILL)
        assert saved_steps(tmp_path)[-1] == newest
    model = train(points, tmp_path)
    assert distance(model.get_weights(), unbroken[0].get_weights()) < 1e-5
    for name in ("loss", "val_loss", "learning_rate"):
        np.testing.assert_allclose(model.history.history[name], unbroken[0].history.history[name])
    assert len(set(model.history.history["learning_rate"])) == 2
    assert saved_steps(tmp_path) == [24, 28, 30] and not list(tmp_path.glob("checkpoints/.tmp*"))


@pytest.mark.parametrize(("backend", "fault"), [("horovod", "usr1=8"), ("tensorflow", "term=8")])
def test_two_ranks_stop_together_and_resume_on_others(
    points, unbroken_plain, tmp_path, backend, fault
):
    require_ranks(backend)
    command = [*program("resumable"), backend, points, tmp_path]
    assert "saved step 9" in run([*mpirun(2), *command, fault, "plain"], 75)
    if backend == "horovod":
        run([*mpirun(4), *command, "", "plain"])
        weights = np.load(tmp_path / "end-3.npz").values()
    else:
        weights = train(points, tmp_path, plain=True).get_weights()
    assert distance(weights, unbroken_plain[0].get_weights()) < 1e-5
    assert seen(tmp_path) == seen(unbroken_plain[1])
    second_epoch = [line.split()[1] for line in seen(tmp_path) if 6 <= int(line.split()[0]) < 12]
    assert len(second_epoch) == len(set(second_epoch)) == 43


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fault", ["kill=3", "shard"])
def test_one_failing_rank_ends_the_job(points, tmp_path, backend, fault):
    require_ranks(backend)
    for name in ("train", "val"):
        shutil.copy(points / name, tmp_path)
    if fault == "shard":
        flip_byte(tmp_path / "train", -10)
    with started([*mpirun(2), *program("resumable"), backend, tmp_path, tmp_path, fault]) as job:
        assert any(re.search("fault at|DataError: .*train, record 42", line) for line in job.stdout)
        noticed = time.monotonic()
        job.communicate(timeout=30)
    assert job.returncode and time.monotonic() - noticed < 30


def test_a_finished_run_says_so_and_more_epochs_continue_it(points, unbroken, copy, capsys):
    assert distance(train(points, copy).get_weights(), unbroken[0].get_weights()) == 0
    assert "finished" in capsys.readouterr().out
    assert len(train(points, copy, epochs=6).history.epoch) == 6 and saved_steps(copy)[-1] == 36


def test_an_early_stop_is_remembered(points, tmp_path):
    def stopped():
        stop = keras.callbacks.EarlyStopping(patience=1, min_delta=10, restore_best_weights=True)
        return train(points, tmp_path, [stop])

    first, again = stopped(), stopped()
    assert len(again.history.epoch) == 2 and distance(first.get_weights(), again.get_weights()) == 0


def test_a_damaged_checkpoint_falls_back(points, unbroken, copy, capsys):
    files = sorted(copy.glob("checkpoints/step-*"))
    flip_byte(files[2], 400)
    os.truncate(files[1], 5000)
    assert distance(train(points, copy).get_weights(), unbroken[0].get_weights()) < 1e-5
    printed = capsys.readouterr()
    assert f"{files[2]} is damaged" in printed.err and "Resuming at step 24" in printed.out
    for file in files:
        file.write_bytes(b"")
    with pytest.raises(DataError, match="No checkpoint is intact"):
        train(points, copy)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed: was 0"),
        ({"units": 9}, "model: was"),
        ({"files": "val"}, " data: was 43"),
    ],
)
def test_another_run_is_refused(points, copy, change, named):
    with pytest.raises(UsageError, match=named):
        train(points, copy, **change)


def test_a_second_live_job_is_refused(points, copy):
    hold = (
        "import sys, pathlib, tfpipe.cache\n"
        "with tfpipe.cache.sole_writer(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    with started([PYTHON, "-c", hold, copy / "checkpoints"], stdin=-1) as first:
        first.stdout.readline()
        with pytest.raises(UsageError, match="Another job"):
            train(points, copy)


def test_a_full_disk_loses_no_checkpoint(points, copy, monkeypatch):
    def full(path, **arrays):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {path: path.read_bytes() for path in copy.glob("checkpoints/*")}
    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match=r"No space.*step-0*32"):
        train(points, copy, epochs=6, keep_checkpoints=1)
    assert {path: path.read_bytes() for path in copy.glob("checkpoints/*")} == before
