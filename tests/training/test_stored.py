"""Checkpoints of the format versions 2 and 3. The samples are synthetic. Never remake them.

Two ranks of `common.train` wrote those of version 2: at step 4, and at step 6, where a signal
interrupted the first epoch's validation. One process wrote that of version 3, after two epochs.
`v3-replay` is of `replayed`. It ran two epochs, went back to step 5 without the examples 2 and 11,
and was stopped at step 9.
"""

import shutil

import keras
import numpy as np
import pytest

import tfpipe
from tests.support import ROOT, batches
from tests.training.common import SPEC, distance, train
from tfpipe.distributed import job
from tfpipe.training import checkpoints, resuming

POINTS, RUN = ROOT / "tests/stored/v1/points", ROOT / "tests/stored/v2-xrays/fit"


def path(run, step):
    return run / f"checkpoints/step-{step:012}.npz"


def plain_model(step):
    """Plain Keras, with the checkpoint's arrays."""
    layers = keras.layers
    hidden = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(), "binary_crossentropy")
    model.optimizer.build(model.trainable_variables)
    with np.load(path(RUN, step)) as arrays:
        for name, owner in (("model", model), ("optimizer", model.optimizer)):
            for number, variable in enumerate(owner.variables):
                variable.assign(arrays[f"{name}/{number}"])
    return model


def real_rows(files, epoch=0):
    data = tfpipe.from_records(files, SPEC, global_batch_size=8)
    return [(b["x"][b["valid"]], b["y"][b["valid"]]) for b in batches(data.epoch(epoch))]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(POINTS, tmp_path / "points"), shutil.copytree(RUN, tmp_path / "run")


def test_a_resume_inside_an_epoch(stored):
    points, run = stored
    path(run, 6).unlink()
    resumed, model = train(points, run, epochs=1), plain_model(4)
    total = 39.415138  # the loss of the first 32 rows
    for x, y in real_rows(points / "train")[4:]:
        model.reset_metrics()
        total += len(x) * model.train_on_batch(x, y)
    assert distance(resumed.get_weights(), model.get_weights()) < 1e-5
    assert resumed.history.history["loss"] == pytest.approx([total / 43], abs=1e-5)


def test_a_resume_at_an_interrupted_validation(stored):
    points, run = stored
    resumed, model = train(points, run, epochs=2), plain_model(6)
    history = resumed.history.history
    x, y = map(np.concatenate, zip(*real_rows(points / "val"), strict=True))
    assert history["loss"][0] == pytest.approx(1.127221, abs=1e-6) and history["ranks"] == [2, 1]
    assert history["val_loss"][0] == pytest.approx(model.test_on_batch(x, y), abs=1e-5)
    for x, y in real_rows(points / "train", epoch=1):
        model.train_on_batch(x, y)
    assert distance(resumed.get_weights(), model.get_weights()) < 1e-5


@pytest.mark.parametrize(
    ("rank", "mean", "variance"), [(0, 0.003462, 0.972498), (1, 0.002541, 0.970529)]
)
def test_each_rank_gets_its_own_statistics_and_random_state(
    stored, monkeypatch, rank, mean, variance
):
    run, model = stored[1], plain_model(4)
    path(run, 6).unlink()
    monkeypatch.setattr(job, "init", lambda: tfpipe.World(rank=rank, size=2))
    resuming.restore_rank(model, checkpoints.newest(run / "checkpoints"))
    norm, dropout = model.layers[1:3]
    assert norm.moving_mean.numpy()[0] == pytest.approx(mean, abs=1e-6)
    assert norm.moving_variance.numpy()[0] == pytest.approx(variance, abs=1e-6)
    assert dropout.seed_generator.state.numpy().tolist() == [906691060 + rank, 4]


def test_a_changed_rate_is_noticed_in_a_checkpoint_without_settings(stored, monkeypatch, capsys):
    points, run = stored
    adam = keras.optimizers.Adam
    monkeypatch.setattr(keras.optimizers, "Adam", lambda rate, **options: adam(1e-5, **options))
    assert train(points, run, epochs=2).history.history["learning_rate"][1] == pytest.approx(1e-5)
    assert "learning_rate was 0.05, and is now 1e-05" in capsys.readouterr().out


def test_a_run_of_version_3_resumes_with_its_callbacks_state(stored, tmp_path):
    points, _ = stored
    run = shutil.copytree(ROOT / "tests/stored/v3/fit", tmp_path / "v3")
    with np.load(path(run, 12)) as arrays:
        weights = [arrays[f"model/{number}"] for number in range(2)]
    with pytest.raises(tfpipe.UsageError, match="parameters"):
        train(points, run, units=9)
    assert distance(train(points, run, epochs=2).get_weights()[:2], weights) == 0
    rates = train(points, run, epochs=4).history.history["learning_rate"]
    assert rates == pytest.approx([0.05, 0.05, 0.05, 0.005])


class OneDamaged:
    def __len__(self):
        return 20

    def __getitem__(self, number):
        if number == 7:
            raise ValueError("a scratch")
        return np.float32([number / 20]), np.float32([1])


def replayed(run, without=(), **options):
    """Five steps an epoch. Each moves the one weight by a tenth of the mean of its rows' x."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mae")
    data = tfpipe.from_source(OneDamaged(), global_batch_size=4, on_error="skip")
    data = data.without(list(without)).supervised("x", "y")
    tfpipe.fit(model, data, run_dir=run, checkpoint_every=1, **options)
    return model


@pytest.mark.parametrize("command", [{}, {"without": [2, 11], "resume_from": 5}])
def test_a_run_remembers_what_it_left_out_skipped_and_went_back_to(tmp_path, capsys, command):
    run = shutil.copytree(ROOT / "tests/stored/v3-replay", tmp_path / "run")
    model = replayed(run, epochs=3, **command)
    printed = capsys.readouterr()
    assert "Resuming at step 9" in printed.out
    assert "scratch" not in printed.err  # it has been reported
    assert model.history.history["skipped"] == [1, 1, 1]

    weight = 0
    for step, batch in enumerate(tfpipe.from_source(range(20), global_batch_size=4).batches(3)):
        absent = [7] if step < 5 else [2, 7, 11]
        weight += 0.1 * np.setdiff1d(batch["index"], absent).mean() / 20
    assert model.get_weights()[0].item() == pytest.approx(weight, abs=1e-5)
