"""On one rank, against plain Keras on the real rows."""

import functools
import inspect
import itertools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfpipe
from tests.support import PYTHON, run
from tests.training.common import distance

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(5, 4, 3)).astype(np.float32)
TARGETS = {
    "dense": RANDOM.integers(2, size=(5, 4, 3)).astype(np.float32),
    "sparse": RANDOM.integers(3, size=(5, 4)).astype(np.int32),
    "per row": np.int32([0, 1, 0, 1, 2]),
    "transcripts": np.int32([[1, 2], [2, 0], [1, 1], [2, 1], [1, 0]]),
}
WEIGHTS = np.float32([1, 0, 2, 0.5, 3])


def built_in(module, base):
    kinds = (kind for kind in vars(module).values() if inspect.isclass(kind))
    return sorted({k.__name__ for k in kinds if issubclass(k, base) and k is not base})


@functools.cache
def pipeline(target="dense", weighted=False):
    fields = {"x": X, "y": TARGETS[target]} | ({"sample_weight": WEIGHTS} if weighted else {})
    return tfpipe.from_source(fields, global_batch_size=4, shuffle=False).supervised("x", "y")


def build(loss="mse", optimizer="sgd", middle=(), **options):
    keras.utils.set_random_seed(0)
    middle = [make() for make in middle]
    model = keras.Sequential([keras.Input((4, 3)), *middle, layers.Dense(3, "softmax")])
    model.compile(optimizer() if callable(optimizer) else optimizer, loss, **options)
    return model


def plain(model, target="dense", weights=None, validate=True, **options):
    # Built inside Keras's own trace, ScheduleFreeAdamW loses its starting point.
    model.optimizer.build(model.trainable_variables)
    rows = keras.utils.pack_x_y_sample_weight(X, TARGETS[target], weights)
    # Given arrays, Keras traces a pipeline, which takes longer than the training.
    data = tf.data.Dataset.from_tensor_slices(rows).batch(4)
    options = {"epochs": 2, "shuffle": False, "verbose": 0, **options}
    model.fit(data, validation_data=data if validate else None, **options)
    return model


def assert_same(model, expected):
    assert distance(model.get_weights(), expected.get_weights()) < 1e-5
    for name, figures in expected.history.history.items():
        np.testing.assert_allclose(model.history.history[name], figures, 1e-4, 1e-6, err_msg=name)


def compare(make, target="dense", weights=None, validate=True, **options):
    data, model = pipeline(target, weights is not None), make()
    start = model.get_weights()
    validation = data if validate else None
    tfpipe.fit(model, data, validation=validation, epochs=2, verbose=False, **options)
    assert_same(model, plain(make(), target, weights, validate))
    return distance(model.get_weights(), start)


thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
LOSSES = built_in(keras.losses, keras.losses.Loss)
REDUCTIONS = ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]


# Keras reduces all losses with one function, so they share the other reductions among them.
@pytest.mark.parametrize(
    ("name", "reduction", "eager"),
    [
        *(("BinaryCrossentropy", reduction, True) for reduction in REDUCTIONS),
        *(thorough(name, REDUCTIONS[0], False) for name in LOSSES),
        *map(thorough, LOSSES, itertools.cycle(REDUCTIONS[1:]), itertools.repeat(False)),
    ],
)
def test_every_loss_and_reduction(name, reduction, eager):
    special = {"CTC": "transcripts", "Circle": "per row"}
    special |= {"CategoricalGeneralizedCrossEntropy": "per row"}
    target = special.get(name, "sparse" if name.startswith("Sparse") else "dense")
    middle = [layers.Flatten] if target == "per row" else []
    loss = getattr(keras.losses, name)(reduction=reduction)
    rate = 1e-9 if "Percentage" in name else 1e-3 if name == "Circle" else 0.05
    optimizer = functools.partial(keras.optimizers.SGD, rate)
    make = functools.partial(build, loss, optimizer, middle, run_eagerly=eager)
    assert compare(make, target) > 1e-5


OPTIONS = {
    "weight_decay": {"weight_decay": 0.5},
    "clipnorm": {"clipnorm": 0.01},
    "clipvalue": {"clipvalue": 0.005},
    "global_clipnorm": {"global_clipnorm": 0.01},
    "use_ema": {"use_ema": True},
    "ema_momentum": {"use_ema": True, "ema_momentum": 0.5},
    "ema_overwrite_frequency": {"use_ema": True, "ema_overwrite_frequency": 3},
    "loss_scale_factor": {"loss_scale_factor": 64.0},
    "gradient_accumulation_steps": {"gradient_accumulation_steps": 3},
    "learning_rate": {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 5)},
}
WRAPPERS = {"LossScaleOptimizer", "MultiOptimizer"}
OPTIMIZERS = sorted(set(built_in(keras.optimizers, keras.Optimizer)) - WRAPPERS)


def test_those_are_all_the_common_options():
    base = keras.src.optimizers.base_optimizer.BaseOptimizer
    assert set(inspect.signature(base).parameters) - {"name", "kwargs"} == set(OPTIONS)


# Every option is in one of these. Those of a kind exclude one another.
TOGETHER = [
    ("clipnorm", "use_ema", "weight_decay"),
    ("clipvalue", "ema_momentum", "gradient_accumulation_steps"),
    ("global_clipnorm", "ema_overwrite_frequency", "loss_scale_factor", "learning_rate"),
]


def compare_optimizers(kind, options, eager=True):
    optimizer = functools.partial(kind, **{"learning_rate": 0.05, **options})
    make = functools.partial(build, "mse", optimizer, run_eagerly=eager)
    return compare(make, validate="use_ema" in options and kind is keras.optimizers.SGD)


@pytest.mark.thorough
@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_alone(option):
    assert compare_optimizers(keras.optimizers.SGD, {"momentum": 0.9, **OPTIONS[option]})


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_with_every_option(name):
    assert {option for names in TOGETHER for option in names} == set(OPTIONS)
    kind = getattr(keras.optimizers, name)
    defaults = {k: p.default for k, p in inspect.signature(kind).parameters.items()}
    switches = {k: not v for k, v in defaults.items() if isinstance(v, bool) and k != "use_ema"}
    momentum = {"momentum": 0.9} if "momentum" in defaults else {}
    first, second, third = (
        momentum | {k: v for name in names for k, v in OPTIONS[name].items()} for names in TOGETHER
    )
    assert compare_optimizers(kind, first, eager=False)
    for options in (first, second, third, *(momentum | {k: v} for k, v in switches.items())):
        assert compare_optimizers(kind, options)


@pytest.mark.thorough
@pytest.mark.parametrize("xla", [False, True])
def test_options_together_in_a_graph(xla):
    options = OPTIONS["clipnorm"] | OPTIONS["ema_momentum"] | OPTIONS["gradient_accumulation_steps"]

    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.AdamW(0.05, **options))

    # A bias before BatchNorm has only rounding errors as its gradient, which Adam magnifies.
    dense = functools.partial(layers.Dense, 3, use_bias=False, kernel_regularizer="l2")
    middle = [dense, layers.BatchNormalization]
    assert compare(lambda: build("mse", scaled, middle, metrics=["mae"], jit_compile=xla))


def test_a_real_row_that_weighs_nothing_still_counts():
    def make():
        middle = [layers.BatchNormalization, layers.Flatten]
        loss = "sparse_categorical_crossentropy"
        return build(loss, middle=middle, metrics=["accuracy"], weighted_metrics=["accuracy"])

    assert compare(make, "per row", WEIGHTS)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("how", ["own", "stock", "not distributed", "train_on_batch"])
def test_what_the_filler_row_holds_changes_nothing(how, weighted):
    images, weights = X[:3, :, :, None], WEIGHTS[2:] if weighted else None
    masks = (images > 0).astype(np.float32)

    def make():
        keras.utils.set_random_seed(0)
        head = [layers.BatchNormalization(), layers.Conv2D(1, 1, activation="sigmoid")]
        model = keras.Sequential([keras.Input((4, 3, 1)), layers.Conv2D(2, 1), *head])
        optimizer = keras.optimizers.SGD(1.0)
        model.compile(optimizer, keras.losses.Dice(axis=(1, 2, 3)))
        return model

    def spoil(batch):
        return {**batch, "x": tf.where(batch["valid"][:, None, None, None], batch["x"], np.nan)}

    fields = {"x": images, "y": masks} | ({"sample_weight": weights} if weighted else {})
    data = tfpipe.from_source(fields, global_batch_size=4, shuffle=False)
    data, model, expected = data.map(spoil).supervised("x", "y"), make(), make()
    if how != "not distributed":
        tfpipe.distribute(model.optimizer)
    if how == "own":
        tfpipe.fit(model, data, verbose=False)
    elif how == "train_on_batch":
        model.train_on_batch(*next(iter(data.epoch(0))))
    else:
        model.fit(data.epoch(0), verbose=0)
    expected.fit(images, masks, sample_weight=weights, shuffle=False, verbose=0)
    assert distance(model.get_weights(), expected.get_weights()) < 1e-6


@pytest.mark.parametrize("distributed", [False, True])
def test_keras_own_fit_and_evaluate_leave_the_filler_out(distributed):
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    model, data = build(loss, metrics=["mae"]), pipeline()
    if distributed:
        tfpipe.distribute(model.optimizer)
    model.fit(data.dataset(), steps_per_epoch=2, epochs=2, validation_data=data.epoch(0), verbose=0)
    expected = plain(build(loss, metrics=["mae"]))
    assert_same(model, expected)
    figures = expected.evaluate(X, TARGETS["dense"], verbose=0)
    np.testing.assert_allclose(model.evaluate(data.epoch(0), verbose=0), figures, 1e-5)


def test_a_weight_made_from_valid_marks_filler_too():
    data = tfpipe.from_source({"x": X, "y": TARGETS["dense"]}, global_batch_size=4, shuffle=False)
    triples = data.epoch(0).map(lambda b: (b["x"], b["y"], tf.cast(b["valid"], "float32")[:, None]))
    model = build(optimizer=tfpipe.distribute("sgd"))
    model.fit(triples, epochs=2, validation_data=triples, verbose=0)
    assert_same(model, plain(build()))


def test_arrays_and_steps_per_execution_with_a_distributed_optimizer():
    weights = np.tile(WEIGHTS[:, None], 4)
    model = build(optimizer=tfpipe.distribute("sgd"), steps_per_execution=3)
    arrays = X, TARGETS["dense"], weights
    options = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
    model.fit(*arrays[:2], sample_weight=weights, validation_data=arrays, **options)
    assert_same(model, plain(build(), weights=weights))


def test_a_train_step_keeps_its_static_shapes_weights_and_python_branches():
    class Custom(keras.Sequential):
        def train_step(self, data):
            x, y, weight = data
            if tf.reduce_sum(weight) > 0:
                x += tf.zeros((x.shape[0], 1, 1))
            return super().train_step((x, y, weight))

    keras.utils.set_random_seed(0)
    model = Custom([keras.Input((4, 3)), layers.Dense(3, "softmax")])
    model.compile("sgd", "mse")
    tfpipe.fit(model, pipeline(), validation=pipeline(), epochs=2, verbose=False)
    assert_same(model, plain(build()))


def test_a_stateful_model_keeps_its_filler():
    rnn = layers.SimpleRNN(3, stateful=True, return_sequences=True)
    model = keras.Sequential([keras.Input(batch_shape=(4, 4, 3)), rnn])
    model.compile("sgd", "mse")
    tfpipe.fit(model, pipeline(), validation=pipeline(), verbose=False)
    assert model.optimizer.iterations.numpy() == 2


def test_a_callback_stops_at_the_same_step():
    def stop():
        def after(batch, logs):
            callback.model.stop_training = True

        return (callback := keras.callbacks.LambdaCallback(on_train_batch_end=after))

    model = build()
    tfpipe.fit(model, pipeline(), validation=pipeline(), epochs=2, callbacks=[stop()])
    assert_same(model, plain(build(), callbacks=[stop()]))


@pytest.mark.thorough
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_micro_batches_equal_the_whole_batch(xla, reduction):
    def make():
        loss = keras.losses.MeanSquaredError(reduction=reduction)
        return build(loss, functools.partial(keras.optimizers.Adam, 0.05), jit_compile=xla)

    model = make()
    tfpipe.fit(model, pipeline(), epochs=2, micro_batches=3, verbose=False)
    assert distance(model.get_weights(), plain(make()).get_weights()) < 1e-5


@pytest.mark.parametrize("loss", ["dice", keras.losses.Tversky(axis=(0, 1))])
def test_a_loss_that_cannot_be_divided_is_refused(loss):
    tfpipe.fit(build(keras.losses.Dice(axis=(1, 2))), pipeline(), micro_batches=2)
    with pytest.raises(tfpipe.UsageError, match=r"mixes a batch's rows.*axis="):
        tfpipe.fit(build(loss), pipeline(), micro_batches=2)


@pytest.mark.parametrize("optimizer", ["sgd", lambda: tfpipe.distribute("sgd")])
def test_class_weight_points_to_sample_weight(optimizer):
    with pytest.raises(tfpipe.UsageError, match="`sample_weight` field"):
        build(optimizer=optimizer).fit(pipeline().epoch(0), class_weight={0: 1, 1: 2})


def test_a_relative_run_dir_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    move = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: os.chdir("elsewhere"))
    tfpipe.fit(build(), pipeline(), run_dir="run", callbacks=[move])
    assert [path.parents[1] for path in tmp_path.rglob("step-*")] == [tmp_path / "run"]


@pytest.mark.system
def test_another_keras_back_end_is_refused_and_thread_counts_are_kept():
    code = """
import keras, pytest, tensorflow as tf, tfpipe
tfpipe.init()
print("threads", tf.config.threading.get_intra_op_parallelism_threads(),
      tf.config.threading.get_inter_op_parallelism_threads())
for call in (lambda: tfpipe.distribute("adam"), lambda: tfpipe.fit(keras.Sequential(), None)):
    with pytest.raises(tfpipe.UsageError, match="runs on torch. Set KERAS_BACKEND=tensorflow"):
        call()
"""
    env = {"KERAS_BACKEND": "torch", "TF_NUM_INTRAOP_THREADS": "5", "TF_NUM_INTEROP_THREADS": "3"}
    assert "threads 5 3" in run([PYTHON, "-c", code], env=env)
