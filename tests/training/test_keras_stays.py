"""tfpipe changes Keras only for a pipeline's data, and a resume takes the user's settings."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.training.common import distance
from tfpipe import UsageError

X = np.arange(6, dtype=np.float32)[:, None]


def pipeline(rows=6):
    return tfpipe.from_source(
        (X[:rows], X[:rows] + 1), global_batch_size=4, shuffle=False
    ).supervised("x", "y")


def build(optimizer="sgd"):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, True, "zeros")])
    model.compile(optimizer, "mse")
    return model


def test_an_unrelated_loss_is_as_before():
    build().fit(pipeline().epoch(0), verbose=0)
    weights = np.float32([1, 0]).reshape(2, 1, 1)
    values = np.float32([[1], [3]])
    # Keras multiplies each of the two losses, 1 and 9, by each weight.
    assert keras.losses.MeanSquaredError()(0 * values, values, weights) == 2.5


@pytest.mark.parametrize("way", ["fit", "train_on_batch", "evaluate"])
def test_plain_arrays_have_no_filler(way):
    def result(optimizer):
        model, options = build(optimizer), {} if "batch" in way else {"verbose": 0}
        weights = np.float32([1, 1, -0.0, -0.0])
        loss = getattr(model, way)(X[:4], X[:4] + 1, sample_weight=weights, **options)
        return loss.history["loss"][0] if way == "fit" else loss, model.get_weights()

    (ours, weights), (theirs, expected) = result(tfpipe.distribute("sgd")), result("sgd")
    assert ours == theirs == 5 / 4 and distance(weights, expected) < 1e-7


def test_an_optimizer_with_an_apply_of_its_own_is_not_taken_for_ours():
    pipeline()
    optimizer = keras.optimizers.SGD()
    optimizer.apply = optimizer.apply
    model = build(optimizer)
    model.fit(X, X, verbose=0)
    assert not type(model.train_function).__module__.startswith("tfpipe")


def test_a_model_of_padded_labels_is_plain_on_plain_arrays():
    model = keras.Sequential([keras.layers.Embedding(2, 2, "zeros"), keras.layers.Softmax()])
    model.compile(loss="sparse_categorical_crossentropy")
    data = tfpipe.from_sequences([[1], [1]], [[0], [1]], [2], global_batch_size=2)
    dataset = data.supervised("token_ids", "label").epoch(0)
    x, y, weights = map(np.array, next(iter(dataset)))
    for _ in range(2):
        assert model.evaluate(dataset, verbose=0) == pytest.approx(np.log(2))
        plain = model.evaluate(x, y, sample_weight=weights, verbose=0)
        assert plain == pytest.approx(np.log(2) / 2)


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize(
    "batches",
    [
        lambda data: data.epoch(0).prefetch(1),
        lambda data: data.dataset().take(2).as_numpy_iterator(),
        lambda data: data.batches(),
    ],
)
def test_a_pipelines_single_batches_lose_their_filler(batches, distributed):
    model, expected = build(tfpipe.distribute("sgd") if distributed else "sgd"), build()
    for batch, rows in zip(batches(pipeline()), (X[:4], X[4:]), strict=True):
        model.train_on_batch(*batch)
        expected.train_on_batch(rows, rows + 1)
    assert distance(model.get_weights(), expected.get_weights()) < 1e-6


@pytest.mark.parametrize("distributed", [False, True])
def test_a_map_after_supervised_keeps_the_filler_known_or_is_refused(distributed):
    model = build(tfpipe.distribute("sgd") if distributed else "sgd")
    for rebuild in (
        lambda x, y, w: (x, y, tf.where(w > 0, w, 0.0)),
        lambda x, y, w: (x, y, tf.ones_like(w)),
        lambda x, y, w: (x, y),
    ):
        rebuilt = pipeline().epoch(0).map(rebuild).prefetch(1)
        for method in (model.fit, model.evaluate):
            with pytest.raises(UsageError, match=r"`sample_weight` field.*before supervised"):
                method(rebuilt, verbose=0)
        assert model.evaluate(pipeline(4).epoch(0).map(rebuild), verbose=0) == 7.5
    doubled = pipeline().epoch(0).enumerate().map(lambda _, b: (b[0] + 1, b[1], 2 * b[2]))
    assert model.evaluate(doubled, verbose=0) == pytest.approx(2 * np.mean((X + 1) ** 2))


def test_a_test_set_with_other_class_numbers_is_refused():
    def texts(labels, **options):
        data = tfpipe.from_sequences([[0]] * 2, labels, global_batch_size=2, **options)
        return data.supervised("token_ids", "label").epoch(0)

    model = keras.Sequential([keras.layers.Embedding(1, 3), keras.layers.Flatten()])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(texts(["a", "c"], classes=["a", "b", "c"]), verbose=0)
    with pytest.raises(UsageError, match=r"classes=train\.classes"):
        model.evaluate(texts(["a", "c"]), verbose=0)
    assert model.evaluate(texts(["a", "c"], classes=["a", "b", "c"]), verbose=0) > 0


def test_a_resume_takes_a_changed_rate_and_keeps_a_decayed_one(tmp_path, capsys):
    def rate_after(epochs, model):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        tfpipe.fit(model, pipeline(), epochs=epochs, run_dir=tmp_path, callbacks=[halving])
        changes = [line for line in capsys.readouterr().out.splitlines() if "Changed" in line]
        return pytest.approx(float(model.optimizer.learning_rate)), changes

    sgd = keras.optimizers.SGD
    assert rate_after(1, model := build(sgd(0.02))) == (0.01, [])
    assert rate_after(2, model) == (0.005, [])
    assert rate_after(3, build(sgd(0.02))) == (0.0025, [])
    rate, changes = rate_after(4, build(sgd(1e-5, clipnorm=1.0)))
    assert rate == 5e-6 and len(changes) == 2
    assert "learning_rate was 0.02, and is now 1e-05" in changes[0] and "clipnorm" in changes[1]
    assert rate_after(5, build(sgd(1e-5, clipnorm=1.0))) == (2.5e-6, [])


def test_fewer_epochs_than_a_run_has_done_leave_it_finished(tmp_path, capsys):
    for epochs in (3, 1):
        tfpipe.fit(build(), pipeline(), epochs=epochs, run_dir=tmp_path)
    assert "finished, after 3 epochs" in capsys.readouterr().out
