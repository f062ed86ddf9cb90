import itertools
import random

import keras
import pytest
import tensorflow as tf
import torch

import tfpipe
from tests.support import batches, column
from tfpipe import DataError, UsageError, World
from tfpipe.distributed import job


def shares(world):
    """Of three ranks, the last has nothing."""
    return {0: range(100), 1: range(100, 107), 2: []}[world.rank] if world.size > 1 else range(107)


@pytest.mark.parametrize("start", [0, 30, 60])
def test_unequal_shares_end_together_and_resume(start):
    ranks = [tfpipe.from_iterable(shares, global_batch_size=6, world=World(r, 3)) for r in range(3)]
    whole = [batches(data.dataset(2)) for data in ranks]
    assert list(map(len, whole)) == [100] * 3
    assert sorted(n for steps in whole for n in column(steps[:50], "x")) == list(range(107))
    resumed = batches(ranks[0].dataset(2, start))
    assert column(resumed, "x").tolist() == column(whole[0][start:], "x").tolist()
    assert (ranks[2].steps_per_epoch, ranks[2].num_examples) == (50, 107)


def test_an_iterable_dataset_that_shuffles_itself_has_no_duplicates():
    class Shuffling(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(random.sample(range(600), 600))

    ranks = [
        tfpipe.from_iterable(Shuffling(), global_batch_size=50, world=World(r, 2)) for r in (0, 1)
    ]
    assert sorted(n for data in ranks for n in column(batches(data.epoch(3)), "x")) == list(
        range(600)
    )


def test_an_endless_stream():
    data = tfpipe.from_iterable(lambda: itertools.count(), global_batch_size=2, shuffle=False)
    assert next(iter(data.dataset(start_step=5)))["x"].numpy().tolist() == [10, 11]


def test_a_spent_iterator_is_an_error():
    once = iter(range(50))
    with pytest.raises(UsageError, match="lasts one epoch"):
        tfpipe.from_iterable(once, global_batch_size=2)
    with pytest.raises(DataError, match="anew"):
        tfpipe.from_iterable(lambda: (n for n in once), global_batch_size=2)
    same = iter([0] * 50)
    with pytest.raises(DataError, match="epoch 1"), tfpipe.data_errors():
        batches(tfpipe.from_iterable(lambda: same, global_batch_size=2).dataset(2))


def test_a_length_that_changes_is_noticed_once_it_is_relied_on():
    data = tfpipe.from_iterable(lambda epoch: range(4 + 4 * epoch), global_batch_size=2)
    assert len(batches(data.dataset(2))) == 6 and data.steps_per_epoch == 2
    with pytest.raises(tf.errors.OpError, match="Epoch 1 has 4 steps"):
        batches(data.dataset(2))


@pytest.mark.parametrize(("remainder", "per_step"), [("pad", [4, 4, 4, 3, 2]), ("drop", [4, 4, 4])])
def test_counts_are_exact(remainder, per_step):
    def uneven(world):
        return range((10, 7)[world.rank] if world.size > 1 else 17)

    data = tfpipe.from_iterable(uneven, global_batch_size=4, remainder=remainder, world=World(1, 2))
    steps = range(data.steps_per_epoch)
    assert [data.examples_in(0, range(step, step + 1)) for step in steps] == per_step
    assert data.num_examples == 17
    growing = tfpipe.from_iterable(lambda epoch: range(9 + epoch), global_batch_size=4)
    assert [growing.examples_in(epoch, range(1, 3)) for epoch in (0, 2)] == [5, 7]


def test_the_history_counts_a_streams_real_rows(monkeypatch):
    job.init()  # which gathers too
    counts = []
    monkeypatch.setattr(job.CollectiveGroup, "gather", lambda _, v, name: counts.append(v) or [v])
    data = tfpipe.from_iterable(lambda epoch: [([1.0], [1.0])] * (9 + epoch), global_batch_size=4)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    rates = tfpipe.fit(model, data.supervised("x", "y"), epochs=3).history["examples_per_second"]
    assert [round(rate * c[0]) for rate, c in zip(rates, counts, strict=True)] == [9, 10, 11]


def test_what_needs_a_length_is_refused():
    data = tfpipe.from_iterable(lambda: range(9), global_batch_size=4)
    for operation in (
        lambda: data.columns,
        lambda: data.select([0]),
        lambda: data.split(),
        lambda: data.sample([0]),
        lambda: tfpipe.concat([data, data]),
        lambda: tfpipe.mix([data, data]),
    ):
        with pytest.raises(UsageError, match="A stream has no length"):
            operation()


@pytest.mark.parametrize("stream", [set("qwertyuiop"), lambda: set("qwertyuiop")])
def test_a_set_of_texts_has_one_order_in_every_process(stream):
    (batch,) = tfpipe.from_iterable(stream, global_batch_size=10, shuffle=False).batches()
    assert b"".join(batch["x"]) == b"eiopqrtuwy"
