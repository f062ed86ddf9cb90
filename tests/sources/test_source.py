import os
import random
import re
import signal
import threading
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import tensorflow as tf
import torch
from PIL import Image

import tfpipe
from tests.support import (
    BACKENDS,
    PYTHON,
    batches,
    column,
    mpirun,
    program,
    require_ranks,
    run,
    shared,
    started,
    wait_for,
)
from tfpipe import DataError, UsageError, World, seeding, sources


def read(source, *args, epoch=0, **options):
    options = {"global_batch_size": 4, "shuffle": False, **options}
    with tfpipe.data_errors():
        return batches(tfpipe.from_source(source, *args, **options).epoch(epoch))


def dataset(get, count=10):
    """Defined in a function, so that workers get it by value."""
    return type(
        "Made", (), {"__len__": lambda self: count, "__getitem__": lambda self, n: get(n)}
    )()


def workers():
    return [p for p in psutil.Process().children() if "LokyProcess" in " ".join(p.cmdline())]


def test_kinds_of_item():
    def item(n):
        return {
            "picture": Image.new("RGB", (3, 2), (n, 0, 0)),
            "tensor": torch.ones(2, requires_grad=True) * n,
            "text/name": f"é{n}\0",
            "nested": {"list": [n, 1], "pair": (np.float16(n), [True])},
        }

    batch = read(dataset(item))[0]
    assert batch["picture"].shape == (4, 2, 3, 3) and batch["picture"][3, 0, 0, 0] == 3
    assert batch["tensor"].dtype == np.float32 and batch["tensor"][3].tolist() == [3, 3]
    assert batch["text/name"][3] == "é3\0".encode()
    assert batch["nested"]["list"][3].tolist() == [3, 1] and batch["nested"]["pair"]["0"][3] == 3
    assert read([0.5, 1.5])[0]["x"].tolist() == [0.5, 1.5, 0.5, 1.5]
    assert read([(1, "a", 2)])[0].keys() == {"x", "y", "2", "index", "valid"}


def test_arrays_are_gathered(tmp_path):
    x, names = np.arange(20, dtype=">i4").reshape(10, 2), list("abcdefghij")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = x
        tensors = torch.utils.data.TensorDataset(torch.tensor(x.astype(int)))
        for source in (x, file["x"], file, (x, names), {"x": x, "y": np.array(names)}, tensors):
            steps = read(source, shuffle=True)
            np.testing.assert_array_equal(column(steps, "x"), x[column(steps, "index")])
    with pytest.raises(DataError, match="equally long"):
        read((x, x[1:]))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ((np.zeros(2), 0.5), r"Item 6, field 'y' is float64 \(\), but int64 \(\)"),
        ((np.zeros(3), 0), r"Item 6, field 'x' is float64 \(3,\), but float64 \(2,\)"),
        ((np.zeros(2, "u1"), 0), "Item 6, field 'x' is uint8"),
        ((np.zeros(2), None), "Item 6, field 'y': a NoneType"),
        ({"x": np.zeros(2)}, "Item 6 has the fields"),
    ],
)
def test_an_item_that_differs_is_named(odd, message):
    with pytest.raises(DataError, match=message):
        read([(np.zeros(2), 0)] * 6 + [odd])


def test_a_given_type_allows_only_lossless_casts():
    assert read([1, 0.5], spec={"x": tf.TensorSpec((), tf.float32)})[0]["x"][1] == 0.5
    for value in (0.5, 300):
        with pytest.raises(DataError, match="Item 1"):
            read([1, value], spec={"x": tf.TensorSpec((), tf.uint8)})


def test_collate():
    first, second = read(
        [([1], 0), ([2, 3, 4], 1), ([], 2)], global_batch_size=2, collate=sources.pad
    )
    assert first["x"].tolist() == [[1, 0, 0], [2, 3, 4]] and second["x_mask"].tolist() == [[0], [1]]
    stock = read([(np.ones(2), 3)] * 4, collate=torch.utils.data.default_collate)[0]
    assert stock["x"].shape == (4, 2) and stock["y"].tolist() == [3] * 4
    with pytest.raises(DataError, match=r"items \[2\].*float64"):
        read([[1], [2], [0.5], [0.5]], global_batch_size=2, collate=sources.pad)


def test_draws_depend_on_the_item_and_epoch_alone():
    noisy = dataset(lambda n: np.array([random.random(), np.random.rand(), torch.rand(()).item()]))
    np.random.seed(1)
    expected = column(read(noisy), "x")
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert len(np.unique([expected, column(read(noisy, epoch=1), "x")])) == 60
    np.testing.assert_array_equal(column(read(noisy, 2), "x"), expected)
    subset = torch.utils.data.Subset(noisy, range(10))  # it has __getitems__
    np.testing.assert_array_equal(
        column(read(subset, world=World(1, 2)), "x"), expected[[2, 3, 6, 7]]
    )


def test_getitems_and_threads():
    calls, source = [], dataset(lambda n: 1 / 0)
    source.__getitems__ = lambda index: calls.append(len(index)) or index
    assert column(read(source), "x").tolist() == list(range(10)) and calls == [1, 12]
    lock = threading.Lock()
    locked = dataset(lambda n: lock and n, 5000)
    assert column(read(locked, 3, threads=True, global_batch_size=500), "x").tolist() == list(
        range(5000)
    )
    with pytest.raises(UsageError, match="threads=True"):
        read(locked, 1)


def test_samplers_shard_and_resume():
    sampler = torch.utils.data.WeightedRandomSampler(range(10), 24, generator=torch.Generator())
    data = tfpipe.from_source(np.arange(10), global_batch_size=4, sampler=sampler)
    whole = np.array([batch["x"] for batch in batches(data.dataset(2))])
    assert whole.min() > 0 and (whole[:6] != whole[6:]).any()
    half = tfpipe.from_source(
        np.arange(10), global_batch_size=4, sampler=sampler, world=World(1, 2)
    )
    np.testing.assert_array_equal([b["x"] for b in batches(half.dataset(2, 7))], whole[7:, 2:])
    assert tfpipe.predict(tf.identity, data).tolist() == list(range(10))
    assert column(read([5, 6], sampler=lambda epoch: [epoch] * 3, epoch=1), "x").tolist() == [6] * 3
    with pytest.raises(DataError, match="from 0 to 1"):
        read([5, 6], sampler=[-1])


def test_rare_classes_are_drawn_as_often():
    labels = np.array([0] * 990 + [1] * 10)
    steps = read(
        dataset(lambda n: (labels[n], np.random.rand()), 1000),
        sampler=sources.balanced(labels),
        global_batch_size=500,
    )
    assert 0.45 < column(steps, "x").mean() < 0.55 and len(set(column(steps, "y"))) == 1000


def test_faults_in_workers():
    with pytest.raises(DataError, match=r"(?s)item 5:\nTraceback.*<lambda>.*ZeroDivisionError"):
        read(dataset(lambda n: 1 / (n - 5)), 1)
    with pytest.raises(DataError, match="worker process died"):
        read(dataset(lambda n: os.kill(os.getpid(), 9) if n == 5 else n), 2)
    assert not workers()


def test_leaving_a_loop_ends_the_workers():
    for _ in tfpipe.from_source(dataset(float), 2, global_batch_size=2).dataset():
        assert len(workers()) == 2
        break
    wait_for(lambda: not workers(), 10)


@pytest.mark.system
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_program(number):
    code = (
        "import signal, time, tfpipe\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it\n"
        "for _ in tfpipe.from_source([1], 2, global_batch_size=2).dataset():\n"
        "    print('running', flush=True); time.sleep(0.1)"
    )
    with started([PYTHON, "-c", code]) as process:
        assert "running\n" in process.stdout
        children = psutil.Process(process.pid).children()
        process.send_signal(number)
        process.communicate(timeout=20)  # the pipe closes only when all of them have ended
    assert len(children) >= 2


@pytest.mark.ranks
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_torch_dataset_on_two_ranks(backend):
    require_ranks(backend)
    printed = run([*mpirun(2), *program("digits"), backend, shared("idx/mnist")])
    assert float(re.search(r"accuracy (\S+)", printed)[1]) >= 0.95


def draw():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def slowly_drawing(number):
    time.sleep(0.002)  # lets another thread run between the seeding and the draws
    return {"x": np.array(draw()), "large": np.zeros(2**17)}


def order_drawn_slowly(epoch):
    time.sleep(0.02)
    return np.random.permutation(12)


@pytest.mark.parametrize(
    "build",
    [
        partial(tfpipe.from_source, dataset(slowly_drawing, 12)),
        partial(tfpipe.from_source, np.arange(12), sampler=order_drawn_slowly),
        partial(tfpipe.from_iterable, lambda: map(slowly_drawing, range(12))),
    ],
)
@pytest.mark.parametrize("method", ["dataset", "batches"])
def test_the_loop_and_the_items_draw_apart(build, method):
    def loop(draws):
        seeding.seed_globals(7 << 32)
        items, own = [], []
        for batch in getattr(build(global_batch_size=2).map(dict), method)(3):
            items.append(np.asarray(batch["x"]))
            own += [(draw(), time.sleep(0.0005))[0] for _ in range(draws)]
        return items, own

    items, own = loop(10)
    np.testing.assert_array_equal(items, loop(0)[0])
    seeding.seed_globals(7 << 32)
    assert own == [draw() for _ in own]


@pytest.mark.parametrize("path", ["some/path", b"some/path", Path("some/path")])
@pytest.mark.parametrize("builder", ["from_source", "from_iterable", "from_sequences"])
def test_a_path_is_no_source(builder, path):
    with pytest.raises(UsageError, match=r"not the path.*some/path"):
        getattr(tfpipe, builder)(path, global_batch_size=2)
