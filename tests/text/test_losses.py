"""The loss is the mean over real labels, whatever the padding and the number of ranks."""

import json

import keras
import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, mean_squared_error

import tfpipe
from tests.programs.token_loss import ROWS, TAGS, in_each_layout, tagger
from tests.support import PYTHON, mpirun, program, require_ranks, run


def in_torch(batch):
    """What the program prints, from texts that are never padded."""
    weights = torch.tensor(tagger().get_weights()[0], requires_grad=True)

    def loss(part):
        ids, tags = (torch.tensor(np.concatenate(values[part])) for values in (ROWS, TAGS))
        right = (weights[ids].argmax(1) == tags)[tags >= 0]
        return torch.nn.functional.cross_entropy(weights[ids], tags), right

    total = 0
    for start in range(0, len(ROWS), batch):
        value, right = loss(slice(start, start + batch))
        total += value.item() * len(right)
        weights.data -= 0.5 * torch.autograd.grad(value, weights)[0]
    value, right = loss(slice(None))
    return [total / len(right), value.item(), right.float().mean().item(), *weights.data.ravel()]


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_on_any_width_and_rank_count(ranks):
    """The quick tier's training on two real ranks."""
    if ranks == 1:
        *padded, packed = in_each_layout()
    else:
        require_ranks("horovod")
        lines = run([*mpirun(2), *program("token_loss"), "horovod"]).splitlines()
        *padded, packed = json.loads(next(line for line in lines if line[:2] == "[["))
    np.testing.assert_allclose(padded, [in_torch(10)] * 4, atol=1e-5)
    np.testing.assert_allclose(packed, in_torch(23), atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("width", [12, 30, 60])
@pytest.mark.parametrize("eagerly", [False, True])
def test_keras_own_loops(width, eagerly):
    data = tfpipe.from_sequences(ROWS, TAGS, [width], global_batch_size=10, shuffle=False)
    data, model = data.supervised("token_ids", "label").epoch(0), tagger(run_eagerly=eagerly)
    found = model.fit(data, verbose=0).history["loss"] + model.evaluate(data, verbose=0)
    np.testing.assert_allclose(found, in_torch(10)[:3], atol=1e-5)


@pytest.mark.system
def test_the_first_pipeline_may_be_made_inside_the_call():
    code = """
import keras, tfpipe
model = keras.Sequential([keras.layers.Embedding(2, 3, "zeros"), keras.layers.Softmax()])
model.compile(loss="sparse_categorical_crossentropy")
data = tfpipe.from_sequences([[1, 1], [1]], [[0, 2], [1]], [9], global_batch_size=4)
print(model.evaluate(data.supervised("token_ids", "label").epoch(0), verbose=0))
"""
    assert float(run([PYTHON, "-c", code]).split()[-1]) == pytest.approx(np.log(3))


def test_three_classes_cost_the_log_of_three_and_a_sum_stays_a_sum():
    data = tfpipe.from_sequences(ROWS, TAGS, [60], global_batch_size=23)
    data = data.supervised("token_ids", "label").epoch(0)
    model = keras.Sequential([keras.layers.Embedding(9, 3, "zeros"), keras.layers.Softmax()])
    model.compile(loss="sparse_categorical_crossentropy")
    assert model.evaluate(data, verbose=0) == pytest.approx(np.log(3))
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(reduction="sum"))
    count = (np.concatenate(TAGS) >= 0).sum()
    assert model.evaluate(data, verbose=0) == pytest.approx(count * np.log(3), rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "loss", "reference"),
    [
        ([len(row) % 2 for row in ROWS], "binary_crossentropy", log_loss),
        ([len(row) / 7 for row in ROWS], "mse", mean_squared_error),
        ([{row[0] % 3, row[-1] % 3} for row in ROWS], "binary_crossentropy", log_loss),
    ],
    ids=["two classes", "numbers", "several classes"],
)
def test_packed_labels_for_sigmoids(labels, loss, reference):
    data = tfpipe.from_sequences(ROWS, labels, pack=24, global_batch_size=3)
    truth = data.columns["label"]
    inputs = {
        n: keras.Input((None,), dtype="int32", name=n)
        for n in ("token_ids", "sequence_ids", "slot_ids")
    }
    embedded = keras.layers.Embedding(9, 4, "normal")(inputs["token_ids"]) * 20
    pooled = tfpipe.text.pool(embedded, inputs["sequence_ids"], inputs["slot_ids"])
    model = keras.Model(inputs, keras.layers.Dense(truth[0].size, "sigmoid")(pooled))
    model.compile(loss=loss, metrics=["mae"], weighted_metrics=["mse"])
    found = tfpipe.predict(model, data).ravel()
    truth = truth.ravel()
    expected = reference(truth, found), abs(truth - found).mean(), ((truth - found) ** 2).mean()
    figures = model.evaluate(data.supervised(list(inputs), "label").epoch(0), verbose=0)
    np.testing.assert_allclose(figures, expected, atol=1e-5)


def test_a_packed_run_resumes_and_has_one_shape(tmp_path):
    shapes = set()

    class Noting(keras.layers.Embedding):
        def call(self, ids):
            shapes.add(tuple(ids.shape))
            return super().call(ids)

    def train(epochs, folder):
        model = keras.Sequential([Noting(9, 3, "ones"), keras.layers.Softmax()])
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
        data = tfpipe.from_sequences(ROWS, TAGS, pack=16, global_batch_size=4)
        assert not all(batch["valid"].all() for batch in data.batches())
        data = data.supervised("token_ids", "label")
        tfpipe.fit(model, data, validation=data, epochs=epochs, run_dir=folder, verbose=False)
        return model.get_weights()[0]

    train(1, tmp_path / "a")
    np.testing.assert_array_equal(train(3, tmp_path / "a"), train(3, tmp_path / "b"))
    assert shapes == {(4, 16)}
