"""Two real ranks, on each back end, against one process on the same global batches."""

import pickle

import keras
import numpy as np
import pytest
from sklearn.metrics import log_loss

import tfpipe
from tests.support import BACKENDS, PYTHON, batches, column, mpirun, program, require_ranks, run
from tests.training.common import SPEC, distance
from tfpipe import UsageError, World
from tfpipe.training import devices


@pytest.fixture(scope="module")
def alone(points):
    """Plain Keras, with nothing of ours but the batches."""
    data = tfpipe.from_records(points / "train", SPEC, global_batch_size=8).supervised("x", "y")
    keras.utils.set_random_seed(0)
    layers = [keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
    options = {"steps_per_epoch": data.steps_per_epoch, "shuffle": False, "verbose": 0}
    model.fit(data.dataset(), epochs=3, **options)
    return model


@pytest.fixture(scope="module", params=BACKENDS)
def job(request, points):
    require_ranks(request.param)
    printed = run([*mpirun(2), *program("parity"), request.param, points])
    files = [points / f"{request.param}-{rank}.pickle" for rank in range(2)]
    return printed, [pickle.loads(file.read_bytes()) for file in files]


@pytest.fixture
def ranks(job):
    return job[1]


@pytest.mark.parametrize("fit", ["stock", "own"])
def test_two_ranks_equal_one_process(ranks, alone, fit):
    for rank in ranks:
        assert distance(rank[fit]["weights"], alone.get_weights()) < 1e-5
        np.testing.assert_allclose(
            rank[fit]["history"]["loss"], alone.history.history["loss"], 1e-5
        )


def test_that_fails_without_the_all_reduce(ranks, alone):
    assert all(distance(r["no all-reduce"]["weights"], alone.get_weights()) > 1e-2 for r in ranks)


def test_validation_is_global_and_has_no_filler(ranks, alone, points):
    data = tfpipe.from_records(points / "val", SPEC, global_batch_size=19, shuffle=False)
    val = batches(data.epoch(0))
    scores = alone(column(val, "x")).numpy()
    expected = pytest.approx(log_loss(column(val, "y"), scores), abs=1e-5)
    for rank in ranks:
        assert rank["stock"]["history"]["val_loss"][-1] == expected
        assert rank["own"]["history"]["val_loss"][-1] == expected
        assert rank["evaluate"]["loss"] == expected
        np.testing.assert_allclose(rank["predict"], scores, atol=1e-5)
    assert ranks[0]["stock"]["history"] == ranks[1]["stock"]["history"]


def test_batch_norm_is_averaged_and_dropout_is_not_shared(ranks):
    assert distance(*(rank["batch norm"]["weights"] for rank in ranks)) == 0
    assert distance(*([rank["dropout"]] for rank in ranks)) > 0


def test_all_ranks_skip_a_step_that_overflows_on_one(ranks):
    assert distance(*(rank["mixed"]["weights"] for rank in ranks)) == 0
    assert ranks[0]["mixed steps"] == ranks[1]["mixed steps"] < 18


def test_a_custom_loop_must_broadcast(ranks):
    assert all("tfpipe.broadcast" in rank["no broadcast"] for rank in ranks)


def test_only_rank_0_prints_and_writes(job, points):
    assert job[0].count("Epoch 1/3") == 1
    assert [path.name for path in points.glob("log-*")] == ["log-0"]


def test_a_launcher_that_horovod_was_not_built_for():
    require_ranks("horovod")
    hydra = {"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}
    printed = run([PYTHON, "-c", "import tfpipe; tfpipe.init('horovod')"], None, env=hydra)
    assert "started 2 rank(s), but Horovod sees 1" in printed


def test_one_gpu_for_each_rank():
    assert [devices.choose_gpu(World(5, 8, 1, 4), count) for count in (0, 1, 4)] == [None, 0, 1]
    with pytest.raises(UsageError, match="4 ranks on a host with 2 GPUs"):
        devices.choose_gpu(World(5, 8, 1, 4), 2)
    devices.check_gpus([("a", "gpu0"), ("b", "gpu0"), ("c", None), ("c", None)])
    with pytest.raises(UsageError, match="Ranks 0 and 2"):
        devices.check_gpus([("a", "gpu0"), ("a", "gpu1"), ("a", "gpu0")])
