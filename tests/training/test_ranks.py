"""Two real ranks, on each back end, against one process on the same global batches."""

import functools
import pickle

import numpy as np
import pytest
from sklearn.metrics import log_loss

import tfpipe
from tests.support import BACKENDS, PYTHON, batches, column, mpirun, program, require_ranks, run
from tests.training.common import SPEC, distance
from tests.training.variants import VARIANTS, build

pytestmark = pytest.mark.ranks


def plain_keras(points, steps=6, epochs=3, **options):
    """Nothing of ours but the order of the real rows."""
    data = tfpipe.from_records(points / "train", SPEC, global_batch_size=8).dataset(epochs)
    real = ((b["x"][b["valid"]], b["y"][b["valid"]]) for b in batches(data))
    model = build(**options)
    model.fit(real, steps_per_epoch=steps, epochs=epochs, shuffle=False, verbose=0)
    return model


@pytest.fixture(scope="module")
def alone(points):
    return plain_keras(points)


@pytest.fixture(scope="module", params=BACKENDS)
def job(request, points):
    require_ranks(request.param)
    printed = run([*mpirun(2), *program("parity"), request.param, points])
    files = [points / f"{request.param}-{rank}.pickle" for rank in range(2)]
    return printed, [pickle.loads(file.read_bytes()) for file in files]


@pytest.fixture
def ranks(job):
    return job[1]


@pytest.mark.parametrize(
    "way", ["stock", "own", "stock, XLA", "own, XLA", "micro-batches, XLA", "train_on_batch, XLA"]
)
def test_two_ranks_equal_one_process(ranks, alone, way):
    for rank in ranks:
        assert distance(rank[way]["weights"], alone.get_weights()) < 1e-5
        assert rank[way]["xla"] == {"XLA" in way}
        for name in ("loss", "auc") * ("train_on_batch" not in way):
            np.testing.assert_allclose(
                rank[way]["history"][name], alone.history.history[name], 1e-5
            )


@functools.cache
def variant(points, name):
    return plain_keras(points, metric=False, **VARIANTS[name]).get_weights()


@pytest.mark.parametrize("name", VARIANTS)
def test_so_do_other_reductions_optimizers_and_steps(ranks, points, name):
    expected = variant(points, name)
    assert all(distance(rank[name]["weights"], expected) < 1e-5 for rank in ranks)


def test_xla_goes_off_only_where_the_step_cannot_be_split(job, ranks):
    assert True in ranks[0]["own train_step"]["xla"]
    assert ranks[0]["clipping train_step"]["xla"] == {False}
    assert job[0].count("XLA is off") == 1


def test_a_custom_loop_and_uneven_arrays(ranks, points):
    x, uneven = np.random.default_rng(0).random((7, 4), np.float32), build()
    uneven.fit(x, x[:, :1], verbose=0)
    for name, model in (("custom loop", plain_keras(points, 5, 1)), ("uneven arrays", uneven)):
        assert all(distance(r[name]["weights"], model.get_weights()) < 1e-5 for r in ranks)


def test_six_steps_make_six_collectives_and_one_all_reduce_for_each_update(ranks):
    assert ranks[0]["collectives, plain"] == ranks[0]["collectives, pieces"] == [6, 0]
    assert ranks[0]["collectives, Keras's"] == [2, 6]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("seeds", "seed: rank 0 has 0, and rank 1 has 1"),
        ("files", "examples: rank 0 has 43, and rank 1 has 19"),
        ("interleaved", "files: rank 0 has 1 ("),
        ("epochs", "epochs: rank 0 has 1, and rank 1 has 2"),
        ("rates", "learning_rate: rank 0 has 0.1, and rank 1 has 1.1"),
        ("start", "start: rank 0 has 0, and rank 1 has 6"),
        ("validation", "validation shuffle: rank 0 has False, and rank 1 has True"),
        ("prediction", "examples: rank 0 has 43, and rank 1 has 19"),
        ("arrays", "rank 0 has 64 examples in 2 steps, and rank 1 has 96 examples in 3 steps"),
        ("sources", "examples: rank 0 has 64, and rank 1 has 96"),
        ("nan", "loss is NaN or infinite at step 1."),
    ],
)
def test_every_rank_gets_the_error(ranks, case, message):
    assert all(message in rank[case] for rank in ranks)


def test_values_of_different_sizes_are_gathered(ranks):
    assert all(rank["gathered"] == [b"", b"x" * 5000] for rank in ranks)


def test_ranks_with_unequal_shares_of_a_stream_take_the_same_steps(ranks):
    assert [rank["stream"] for rank in ranks] == [(25, 30, 130), (25, 100, 130)]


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
        assert rank["own, XLA"]["history"]["val_loss"][-1] == expected
        assert rank["whole validation"]["history"]["val_loss"][-1] == expected
        assert rank["evaluate"]["loss"] == expected
        np.testing.assert_allclose(rank["predict"], scores, atol=1e-5)
    assert ranks[0]["stock"]["history"] == ranks[1]["stock"]["history"]


def test_batch_norm_is_averaged_and_dropout_is_not_shared(ranks):
    assert distance(*(rank["batch norm"]["weights"] for rank in ranks)) == 0
    assert distance(*([rank["dropout"]] for rank in ranks)) > 0


@pytest.mark.parametrize("name", ["mixed", "mixed, accumulated"])
def test_all_ranks_skip_a_step_that_overflows_on_one(ranks, name):
    assert distance(*(rank[name]["weights"] for rank in ranks)) == 0
    assert 10 < ranks[0][name]["steps"] == ranks[1][name]["steps"] < 18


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


def test_horovods_own_optimizer_is_refused():
    require_ranks("horovod")
    code = """
import keras, pytest, tfpipe, horovod.tensorflow.keras as hvd
hvd.init()
earlier = hvd.DistributedOptimizer(keras.optimizers.Adam())
tfpipe.init()
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile(earlier, "mse")
one = keras.ops.ones((1, 1))
for call in (lambda: hvd.DistributedOptimizer(keras.optimizers.SGD()), lambda: model.fit(one, one)):
    with pytest.raises(tfpipe.UsageError, match="Use tfpipe.distribute"):
        call()
print("refused")
"""
    assert "refused" in run([PYTHON, "-c", code])
