import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tfpipe.feed.origin import origin_of

ITEMS = [{"z": n, "a": {"y": [n, 1], "b": str(n)}} for n in range(6)]


@pytest.mark.parametrize(
    "operation",
    [
        lambda data: data,
        lambda data: data.supervised(["z", "a"], "z"),
        lambda data: data.map(lambda batch: {"some": tf.where(batch["z"] > 2)}),
        lambda data: data.map(lambda batch: {"r": tf.RaggedTensor.from_tensor(batch["a"]["y"])}),
    ],
)
def test_a_loop_gets_what_tensorflows_own_iterator_gives(operation):
    dataset = operation(tfpipe.from_source(ITEMS, global_batch_size=4)).epoch(0)
    ours, stock = list(dataset), list(dataset.skip(0))
    assert len(ours) == 2 and repr(ours) == repr(stock)
    assert origin_of(dataset.skip(0)).facts == origin_of(dataset).facts


def test_the_iterator_works_in_a_traced_function():
    dataset = tfpipe.from_source(np.arange(6), global_batch_size=2, shuffle=False).epoch(0)
    iterator = iter(dataset)
    assert next(iterator)["x"].numpy().tolist() == [0, 1]
    assert tf.function(lambda it: next(it)["x"])(iterator).numpy().tolist() == [2, 3]
    assert tf.function(lambda: next(iterator)["x"])().numpy().tolist() == [4, 5]
    assert next(iterator, None) is None
    assert tf.function(lambda: next(iter(dataset))["x"])().numpy().tolist() == [0, 1]
