import gc
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.builders import records
from tests.support import PYTHON, batches, run, wait_for


@pytest.fixture
def data(tmp_path):
    return records(tmp_path, 10).build(global_batch_size=4, shuffle=False)


def test_supervised_gives_filler_no_weight(data):
    weighted = data.map(lambda b: {"x": b["n"] * 2, "y": b["n"], "sample_weight": b["n"] + 1})
    x, y, weight = batches(weighted.supervised(["x"], "y").epoch(0))[-1]
    np.testing.assert_equal((x, y, weight), ({"x": [16, 18, 0, 2]}, [8, 9, 0, 1], [9, 10, 0, 0]))
    assert "x" not in batches(data.epoch(0))[0]


@pytest.mark.parametrize("shape", [(4,), (4, 4), (4, 4, 4), (4, 4, 4, 1)])
def test_filler_weighs_nothing_in_a_loss_per_pixel(data, shape):
    def labelled(batch):
        wrong = tf.reshape(tf.cast(~batch["valid"], tf.int32), [4] + [1] * (len(shape) - 1))
        return {"y": tf.broadcast_to(wrong, shape)}

    _, y, weight = batches(data.map(labelled).supervised("y", "y").epoch(0))[-1]
    always_zero = np.broadcast_to(np.float32([1, 0]), (*np.squeeze(y).shape, 2))
    loss = keras.losses.SparseCategoricalCrossentropy()
    assert loss(y, always_zero, weight) < 1e-5 < 1 < loss(y, always_zero)


def test_each_random_map_has_its_own_seeds(data):
    both = data.random_map(lambda b, s: {"a": s}).random_map(lambda b, s: {**b, "b": s})
    batch = batches(both.epoch(0))[0]
    assert (batch["a"] != batch["b"]).all()


def test_mistakes_are_explained(data):
    with pytest.raises(tfpipe.UsageError, match="no field 'label'"):
        data.supervised("n", "label").dataset()
    with pytest.raises(tfpipe.UsageError, match="comes last"):
        data.supervised("n", "n").map(dict)
    with pytest.raises(Exception, match="must return a dict"):
        data.map(lambda batch: (batch["n"], batch["n"])).dataset()


def test_an_abandoned_iterator_ends_its_threads(data):
    def readers():
        return [t for t in threading.enumerate() if t.name.startswith("tfpipe-read")]

    gc.collect()
    before = len(readers())
    stream = iter(data.dataset())
    next(stream)
    assert len(readers()) > before
    del stream
    wait_for(lambda: len(readers()) <= before, 10)


def test_two_iterators_are_independent(data):
    dataset = data.dataset()
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    first, second = iter(dataset), iter(dataset)
    assert [int(next(stream)["n"][0]) for stream in (first, first, second)] == [0, 4, 0]


@pytest.mark.system
def test_a_program_ends_with_live_iterators(tmp_path):
    records(tmp_path, 3000)
    code = (
        "import sys, tfpipe; data = tfpipe.from_records('part-*', global_batch_size=512)\n"
        "streams = [iter(data.dataset()) for _ in range(6)]; [next(s) for s in streams]\n"
        "print('horovod' in sys.modules)"
    )
    assert run([PYTHON, "-c", code], cwd=tmp_path, timeout=90).splitlines()[-1] == "False"


@pytest.mark.system
def test_a_forgotten_iterator_ends_quietly():
    """PyTorch outlives the collection of the modules at exit, and so does what it holds."""
    program = (
        "import numpy as np, tfpipe, torch\n"
        "data = tfpipe.from_source({'image': np.zeros((99, 9, 9), 'u1')}, global_batch_size=4)\n"
        "torch.kept = data.transform(tfpipe.transforms.Flip('x')).batches(None)\n"
        "print(len(next(torch.kept)['image']))"
    )
    assert run([PYTHON, "-c", program]) == "4\n"
