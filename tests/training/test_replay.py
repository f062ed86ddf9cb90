"""`fit`: the log of steps, skipped examples, leaving examples out, and going back."""

import csv
import json

import keras
import numpy as np
import pytest

import tfpipe
from tests.support import mpirun, program, require_ranks, run
from tests.training.common import distance, saved_steps
from tests.training.replayed import X, Y, data, fitted, model
from tfpipe import UsageError
from tfpipe.training.step_log import StepFigures, StepLog


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def logged(folder, name):
    return [float(row[name]) for row in table(folder / "steps.csv")]


@pytest.mark.parametrize("options", [{}, {"micro_batches": 3}])
def test_the_log_has_each_steps_own_loss_and_rate(tmp_path, options):
    """Against a plain loop over the real rows."""
    network = fitted(tmp_path, data(bad=[3, 20]), **options)
    plain = model()
    losses = []
    for x, y, weight in data().without([3, 20]).supervised("x", "y").batches(3):
        plain.reset_metrics()
        losses.append(plain.train_on_batch(x[weight > 0], y[weight > 0]))
    np.testing.assert_allclose(logged(tmp_path, "loss"), losses, rtol=1e-4)
    np.testing.assert_allclose(logged(tmp_path, "learning_rate"), 0.1 * 0.99 ** np.arange(18), 1e-5)
    assert logged(tmp_path, "step") == list(range(18)) and sum(logged(tmp_path, "rows")) == 3 * 41
    assert distance(network.get_weights(), plain.get_weights()) < 1e-5


def test_skips_are_reported_once_listed_and_counted_across_a_resume(tmp_path, capsys):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            assert int(self.model.optimizer.iterations) < 10

    options = {"checkpoint_every": 1, "validation": data(bad=[5]).supervised("x", "y")}
    with pytest.raises(AssertionError):
        fitted(tmp_path, data(bad=[3, 20]), callbacks=[Stop()], **options)
    history = fitted(tmp_path, data(bad=[3, 20]), **options).history.history
    assert history["skipped"] == [2, 2, 2] and history["val_skipped"] == [1, 1, 1]
    printed = capsys.readouterr()
    assert printed.err.count("Skipping index") == 3 and ", skipped 2, val_skipped 1;" in printed.out
    listed = [(row["data"], int(row["index"])) for row in table(tmp_path / "skipped.csv")]
    assert listed == [("train", 3), ("train", 20), ("validation", 5)]
    assert int(table(tmp_path / "skipped.csv")[0]["first_step"]) == data().steps_with([3])[0]
    assert logged(tmp_path, "step") == list(range(18))


def test_a_run_goes_back_without_an_example_and_loses_nothing(tmp_path, capsys):
    fitted(tmp_path, data())
    first_log = logged(tmp_path, "loss")
    with pytest.raises(UsageError, match=r"no checkpoint of step 7.*steps: 6, 12, 18"):
        fitted(tmp_path, data(), resume_from=7)
    back = fitted(tmp_path, data().without([4]), resume_from=6, epochs=2)
    assert saved_steps(tmp_path) == [6, 12]
    assert [path.name for path in sorted((tmp_path / "set-aside/1").iterdir())] == [
        "step-000000000012.npz",
        "step-000000000018.npz",
        "steps.csv",
    ]
    assert logged(tmp_path / "set-aside/1", "loss") == first_log
    met = data().steps_with([4], 2)[1]
    assert logged(tmp_path, "loss")[:met] == first_log[:met] and len(logged(tmp_path, "loss")) == 12
    assert logged(tmp_path, "loss")[met] != first_log[met]

    # The same command goes on, and what was left out stays out even if the program forgets it.
    capsys.readouterr()
    fitted(tmp_path, data().without([4]), resume_from=6)
    assert "Resuming at step 12" in capsys.readouterr().out
    back = fitted(tmp_path, data().without([30]), epochs=4)
    assert json.loads((tmp_path / "without.json").read_text())["without"] == [
        {"data": "train", "since_step": 6, "indexes": [4]},
        {"data": "train", "since_step": 18, "indexes": [30]},
    ]
    for epochs, gone in ((1, []), (3, [4]), (4, [4, 30])):
        straight = fitted(tmp_path / "straight", data().without(gone), epochs=epochs)
    assert distance(back.get_weights(), straight.get_weights()) == 0

    anew = fitted(tmp_path, data(), resume_from=0, epochs=1)
    wanted = fitted(None, data().without([4, 30]), epochs=1)
    assert distance(anew.get_weights(), wanted.get_weights()) == 0
    assert len(list((tmp_path / "set-aside/2").glob("step-*"))) == 4


def test_each_epochs_checkpoint_is_kept_apart_from_the_newest(tmp_path):
    fitted(tmp_path, data(), epochs=5, checkpoint_every=1, keep_epochs=3)
    assert saved_steps(tmp_path) == [18, 24, 28, 29, 30]


def test_a_batch_that_is_all_left_out_teaches_nothing():
    ordered = data(shuffle=False)
    gaps = ordered.without(range(8, 16)).supervised("x", "y")
    others = ordered.select((ordered.index < 8) | (ordered.index >= 16)).supervised("x", "y")

    def weights(train, how):
        network = model(rate=0.1)
        if how == "fit":
            tfpipe.fit(network, train, verbose=False)
        else:
            if how == "distributed":
                tfpipe.distribute(network.optimizer)
            network.fit(train.epoch(0), verbose=0)
        return [*network.get_weights(), np.array(network.evaluate(train.epoch(0), verbose=0))]

    wanted = weights(others, "fit")
    for how in ("fit", "distributed", "plain"):
        assert distance(weights(gaps, how), wanted) < 1e-5


@pytest.mark.ranks
def test_two_ranks_skip_and_log_as_one_does(tmp_path):
    require_ranks("horovod")
    printed = run([*mpirun(2), *program("skipping"), tmp_path / "two"])
    assert printed.count("Skipping index") == 2 and printed.count("skipped 2;") == 3
    one = fitted(tmp_path / "one", data(bad=[3, 20]))
    assert distance(np.load(tmp_path / "two/end.npz").values(), one.get_weights()) < 1e-5
    for name in ("loss", "learning_rate", "rows"):
        np.testing.assert_allclose(*(logged(tmp_path / k, name) for k in ("one", "two")), 1e-4)
    assert (
        table(tmp_path / "one/skipped.csv")[1]["index"]
        == table(tmp_path / "two/skipped.csv")[1]["index"]
    )
    scores = np.load(tmp_path / "two/scores.npy")
    assert np.flatnonzero(np.isnan(scores)).tolist() == [3, 20]
    np.testing.assert_allclose(np.delete(scores - one(X), [3, 20]), 0, atol=1e-5)
    assert scores.shape == Y.shape


def test_only_a_loss_far_above_its_neighbours_stands_out(tmp_path):
    random = np.random.default_rng(0)
    log = StepLog(tmp_path / "steps.csv", 0)
    for step in range(5000):
        rows = 1 if step % 100 == 99 else 32
        losses = random.exponential(0.5 + 2 * 0.998**step, rows)
        log.add(StepFigures(step, losses.mean() * (4 if step in (700, 4000) else 1), 0.1, rows))
    log.flush()
    assert np.flatnonzero(logged(tmp_path, "stands_out")).tolist() == [700, 4000]
    assert "at step 700 (" in log.take_report() and not log.take_report()
    with open(tmp_path / "steps.csv", "a") as file:
        file.write("4000,0.")  # as a kill leaves it
    resumed = StepLog(tmp_path / "steps.csv", 4000)
    resumed.add(StepFigures(4000, 9, 0.1, 32))
    assert "step 4000" in resumed.take_report() and logged(tmp_path, "step") == list(range(4000))
