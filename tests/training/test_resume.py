import errno
import os
import re
import shutil
import signal

import keras
import numpy as np
import pytest

import tfpipe
from tests.support import BACKENDS, PYTHON, flip_byte, mpirun, program, require_ranks, run, started
from tests.training.common import distance, saved_steps, train
from tfpipe import DataError, Error, UsageError, chexnet
from tfpipe.chexnet import phantoms


@pytest.fixture(scope="module")
def unbroken(points, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return train(points, folder), folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken[1], tmp_path / "run")


def seen(folder):
    return sorted(line for path in folder.glob("seen-*") for line in path.read_text().splitlines())


@pytest.mark.system
def test_kills_at_several_points(points, unbroken, tmp_path):
    for fault, newest in (("kill=9", 8), ("kill-saving=16", 12), ("kill=19", 18)):
        run([*program("resumable"), "auto", points, tmp_path, fault], -signal.SIGKILL)
        assert saved_steps(tmp_path)[-1] == newest
    model = train(points, tmp_path)
    assert distance(model.get_weights(), unbroken[0].get_weights()) < 1e-5
    for name in ("loss", "val_loss", "learning_rate"):
        np.testing.assert_allclose(model.history.history[name], unbroken[0].history.history[name])
    assert len(set(model.history.history["learning_rate"])) == 2
    assert saved_steps(tmp_path) == [6, 12, 18, 24, 28, 30]
    assert not list(tmp_path.glob("checkpoints/.tmp*"))


@pytest.mark.ranks
@pytest.mark.parametrize(("backend", "fault"), [("horovod", "usr1=8"), ("tensorflow", "term=8")])
def test_two_ranks_stop_together_and_resume_on_others(
    points, unbroken_plain, tmp_path, backend, fault
):
    require_ranks(backend)
    command = [*program("resumable"), backend, points, tmp_path]
    # The flag travels with step 9, and is read two steps later.
    assert "saved step 11" in run([*mpirun(2), *command, fault, "plain"], 75)
    if backend == "horovod":
        run([*mpirun(4), *command, "", "plain"])
        weights = np.load(tmp_path / "end-3.npz").values()
    else:
        weights = train(points, tmp_path, plain=True).get_weights()
    assert distance(weights, unbroken_plain[0].get_weights()) < 1e-5
    assert seen(tmp_path) == seen(unbroken_plain[1])
    second_epoch = [line.split()[1] for line in seen(tmp_path) if 6 <= int(line.split()[0]) < 12]
    assert len(second_epoch) == len(set(second_epoch)) == 43


def under_xla(points, folder, backend, fault="", status=0):
    """With BatchNorm, dropout, gradients that are half accumulated, and a rank of filler."""
    require_ranks(backend)
    printed = run(
        [*mpirun(2), *program("resumable"), backend, points, folder, fault, "xla"], status
    )
    assert "XLA is off" not in printed
    return printed


@pytest.fixture(scope="module")
def unbroken_under_xla(points, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xla")
    under_xla(points, folder, "tensorflow")
    return list(np.load(folder / "end-1.npz").values())


@pytest.mark.ranks
@pytest.mark.parametrize(("backend", "other"), [BACKENDS, BACKENDS[::-1]])
def test_two_ranks_under_xla_resume_to_the_unbroken_weights(
    points, unbroken_under_xla, tmp_path, backend, other
):
    under_xla(points, tmp_path, other, "usr1=7", 75)
    killed = under_xla(points, tmp_path, backend, "kill=17", 128 + signal.SIGKILL)
    assert "Resuming at step 8," in killed
    assert "Resuming at step 16," in under_xla(points, tmp_path, backend)
    assert distance(np.load(tmp_path / "end-1.npz").values(), unbroken_under_xla) < 1e-5


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_interrupts_validation(points, unbroken_plain, tmp_path, ranks):
    command = [*program("resumable"), "auto", points, tmp_path, "validating=1", "plain"]
    assert "saved step 12" in run([*(mpirun(2) if ranks == 2 else []), *command], 75)
    model, expected = train(points, tmp_path, plain=True), unbroken_plain[0]
    assert distance(model.get_weights(), expected.get_weights()) < 1e-5
    for name in ("loss", "val_loss", "learning_rate"):
        np.testing.assert_allclose(
            model.history.history[name], expected.history.history[name], 1e-5
        )
    assert seen(tmp_path) == seen(unbroken_plain[1])


def test_a_schedule_does_not_act_twice_in_a_resumed_epoch(points, tmp_path):
    def halving():
        return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]

    expected = train(points, tmp_path, halving(), epochs=2).get_weights()
    (tmp_path / "checkpoints/step-000000000012.npz").unlink()
    assert distance(train(points, tmp_path, halving(), epochs=2).get_weights(), expected) < 1e-5


class Spoil(keras.callbacks.Callback):
    """Makes the last bias NaN, before or after step `at`."""

    def __init__(self, at, hook):
        super().__init__()
        self.at = at
        setattr(self, hook, self.spoil)

    def spoil(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == self.at:
            self.model.layers[-1].bias.assign([np.nan])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Spoil(30, "on_train_batch_begin"), "loss is NaN or infinite at step 30"),
        (Spoil(32, "on_train_batch_end"), "weights are NaN or infinite after step 31"),
    ],
)
def test_nan_is_an_error_and_costs_no_checkpoint(points, copy, spoil, message):
    before = {path: path.read_bytes() for path in copy.glob("checkpoints/*")}
    with pytest.raises(Error, match=message):
        train(points, copy, [spoil], epochs=8, keep_checkpoints=1)
    assert {path: path.read_bytes() for path in copy.glob("checkpoints/*")} == before


def test_skipped_steps_are_no_error_until_the_loss_stays_nan():
    def fit(bad_rows):
        x = np.ones((20, 1), np.float32)
        x[bad_rows] = np.inf
        data = tfpipe.from_source({"x": x, "y": x * 0}, global_batch_size=1, shuffle=False)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, dtype="mixed_float16")])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**22), "mse")
        tfpipe.fit(model, data.supervised("x", "y"))
        return int(model.optimizer.iterations.numpy())

    assert 0 < fit([12, 13]) < 18  # the first steps overflow too, at that scale
    with pytest.raises(Error, match="at step 10"):
        fit(slice(10, None))


@pytest.mark.ranks
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fault", ["kill=3", "shard"])
def test_one_failing_rank_ends_the_job(points, tmp_path, backend, fault):
    require_ranks(backend)
    for name in ("train", "val"):
        shutil.copy(points / name, tmp_path)
    if fault == "shard":
        flip_byte(tmp_path / "train", -10)
    command = [*mpirun(2), *program("resumable"), backend, tmp_path, tmp_path, fault]
    printed = run(command, 1 if fault == "shard" else 128 + signal.SIGKILL)  # a hang times out
    assert re.search("DataError: .*train, record 42" if fault == "shard" else "fault at", printed)
    assert not list(tmp_path.glob("end-*")) and max(saved_steps(tmp_path), default=0) < 6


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
    flip_byte(files[-1], 400)
    os.truncate(files[-2], 5000)
    assert distance(train(points, copy).get_weights(), unbroken[0].get_weights()) < 1e-5
    printed = capsys.readouterr()
    assert f"{files[-1]} is damaged" in printed.err and "Resuming at step 24" in printed.out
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


@pytest.mark.system
def test_a_second_live_job_is_refused(points, copy):
    hold = (
        "import sys, pathlib; from tfpipe.storage import writing\n"
        "with writing.sole_writer(pathlib.Path(sys.argv[1])): print(flush=True); input()"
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


@pytest.mark.ranks
def test_a_mixture_is_killed_on_two_ranks_and_resumes_on_one(converted, tmp_path):
    require_ranks()
    other = tmp_path / "other"
    chexnet.convert(*phantoms.draw(tmp_path / "drawn", 50, 40), other, size=32, seed=1)
    command = [*program("mixture"), converted, other]
    run([*mpirun(2), *command, tmp_path / "broken", 15], 128 + signal.SIGKILL)
    assert "Resuming at step 14, in epoch 2" in run([*command, tmp_path / "broken"])
    run([*command, tmp_path / "unbroken"])
    ends = (np.load(tmp_path / name / "end.npz").values() for name in ("unbroken", "broken"))
    assert distance(*ends) < 1e-5
