"""The seven promises, for every builder."""

import hashlib
import json
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.builders import BUILDERS
from tests.support import ROOT, batches, column
from tfpipe import World

COUNT, BATCH = 53, 12


@pytest.fixture(scope="module", params=BUILDERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def case(name, tmp_path_factory):
    return BUILDERS[name](tmp_path_factory.mktemp("contract"), COUNT)


def noisy(case, **options):
    def add_noise(batch, seeds):
        draw = tf.map_fn(
            lambda s: tf.random.stateless_uniform((), s), seeds, fn_output_signature=tf.float32
        )
        return {**batch, "noise": draw}

    return case.build(**{"global_batch_size": BATCH, **options}).random_map(add_noise)


@pytest.fixture(scope="module")
def whole(case):
    """Two epochs, as one process gets them."""
    data = noisy(case)
    steps = batches(data.dataset(epochs=2))
    assert (data.num_examples, len(steps)) == (COUNT, 2 * data.steps_per_epoch)
    return steps[: data.steps_per_epoch], steps[data.steps_per_epoch :]


def assert_same(steps, expected):
    assert len(steps) == len(expected)
    for batch, wanted in zip(steps, expected, strict=True):
        np.testing.assert_equal(batch, wanted)


def test_once(case, whole):
    for steps in whole:
        assert sorted(column(steps, "index")) == list(range(COUNT))
        for batch in steps:
            np.testing.assert_array_equal(case.identify(batch), batch["index"])


def test_in_step(name, case, whole):
    assert all(len(batch["valid"]) % BATCH == 0 for batch in whole[0])
    assert [batch["valid"].all() for batch in whole[0]] == [True] * (len(whole[0]) - 1) + [False]
    dropped = case.build(global_batch_size=BATCH, remainder="drop")
    steps = batches(dropped.epoch(0))
    assert len(steps) == dropped.steps_per_epoch
    assert name == "iterable" or len(dropped.epoch(0)) == len(steps)
    assert column(steps, "valid", valid_only=False).all()
    assert len(set(column(steps, "index"))) == COUNT // BATCH * BATCH


def test_more_rows_than_examples(case):
    (batch,) = batches(case.build(global_batch_size=128, world=World(1, 2)).epoch(0))
    assert len(batch["valid"]) == 64 and not batch["valid"].any()
    np.testing.assert_array_equal(case.identify(batch), batch["index"])


def test_any_rank_count(case, whole):
    ranks = [batches(noisy(case, world=World(rank, 3)).epoch(1)) for rank in range(3)]
    joined = [
        {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}
        for parts in zip(*ranks, strict=True)
    ]
    assert_same(joined, whole[1])
    with pytest.raises(tfpipe.UsageError, match="multiple of 5"):
        case.build(global_batch_size=BATCH, world=World(0, 5))


def test_resume(case, whole):
    data, steps = noisy(case), whole[0] + whole[1]
    for start in range(1, len(whole[0]) + 2):
        assert_same(batches(data.dataset(epochs=2, start_step=start)), steps[start:])
    assert_same(batches(data.dataset(epochs=2, start_step=len(steps))), [])


def test_reproducible(name, case, whole):
    first, second = (column(steps, "index") for steps in whole)
    assert not np.array_equal(first, second)
    noise = [column(steps, "noise")[np.argsort(column(steps, "index"))] for steps in whole]
    assert len(set(np.concatenate(noise))) == 2 * COUNT
    other = column(batches(case.build(global_batch_size=BATCH, seed=1).epoch(0)), "index")
    assert not np.array_equal(first, other)
    # Stored runs depend on this order. A new builder adds a line, and no line ever changes.
    golden = json.loads((ROOT / "tests" / "golden_orders.json").read_text())
    order = json.dumps([column(steps, "index", valid_only=False).tolist() for steps in whole])
    assert hashlib.sha256(order.encode()).hexdigest()[:16] == golden.get(name)


def test_bounded(name, tmp_path):
    """Examples have 4 kB, and each further one must cost less than 600 bytes."""
    peaks = []
    for count in (1500, 5500):
        (tmp_path / str(count)).mkdir()
        case = BUILDERS[name](tmp_path / str(count), count)
        tracemalloc.start()
        data = case.build(global_batch_size=4).epoch(0)
        assert data.reduce(0, lambda steps, _: steps + 1) > 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 4000 * 600


def test_loud(name, tmp_path):
    case = BUILDERS[name](tmp_path, COUNT)
    culprit = case.damage()
    with pytest.raises(tfpipe.DataError, match=culprit), tfpipe.data_errors():
        batches(case.build(global_batch_size=BATCH).epoch(0))


def test_predictions_come_in_source_order(case):
    data = case.build(global_batch_size=BATCH, remainder="drop")
    np.testing.assert_array_equal(tfpipe.predict(tf.identity, data, x="index"), range(COUNT))
