"""Models whose result depends on the whole batch. Run as a program, it stores each rank's results.

Usage: whole_batch.py BACKEND FOLDER
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, losses

import tfpipe

RANDOM = np.random.default_rng(0)
# With batches of 8, the last has 3 real rows: all of a second rank's are filler.
LENGTHS = RANDOM.integers(1, 6, 19)
TOKENS = RANDOM.integers(1, 7, (19, 5)) * (np.arange(5) < LENGTHS[:, None])
FIELDS = {
    "x": TOKENS,
    "a": RANDOM.integers(3, size=(19, 5)),
    "b": RANDOM.integers(3, size=(19, 5)),
    "sample_weight": RANDOM.random((19, 5), np.float32),
}


def entropy(**options):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **options)


# The outputs' losses, and options of `build`.
CASES = {
    "mask": ([entropy()], {"masked": True}),
    "ignore_class": ([entropy(ignore_class=0)], {}),
    "weighted mean": ([entropy(reduction="mean_with_sample_weight")], {"masked": True}),
    "sum": ([entropy(reduction="sum")], {}),
    "sum and regularizer": ([entropy(reduction="sum")], {"regularizer": "l2"}),
    "two outputs": ([entropy(ignore_class=1), entropy(reduction="sum")], {"masked": True}),
    "synchronized": ([entropy()], {"synchronized": True}),
    "synchronized and masked": ([entropy()], {"synchronized": True, "masked": True}),
}


def build(name, xla=False):
    given, options = CASES[name]
    keras.utils.set_random_seed(0)
    tokens = keras.Input((5,), dtype="int64")
    x = layers.Embedding(7, 4, "normal", mask_zero=options.get("masked", False))(tokens)
    if options.get("synchronized"):
        x = layers.Activation("tanh")(layers.BatchNormalization(synchronized=True, momentum=0.5)(x))
    dense = {"kernel_regularizer": options.get("regularizer")}
    outputs = {key: layers.Dense(3, name=key, **dense)(x) for key in "ab"[: len(given)]}
    model = keras.Model(tokens, outputs)
    model.compile(
        keras.optimizers.SGD(0.05), dict(zip(outputs, given, strict=True)), jit_compile=xla
    )
    return model


def results(model):
    history = model.history.history
    return {"weights": model.get_weights(), "loss": history["loss"] + history["val_loss"]}


def with_tfpipe(name, xla=False, **options):
    model = build(name, xla)
    data = tfpipe.from_source(FIELDS, global_batch_size=8, shuffle=False)
    data = data.supervised("x", list(model.output))
    tfpipe.fit(model, data, validation=data, epochs=2, verbose=False, **options)
    return results(model)


def with_keras(name):
    model = build(name)
    y = {key: FIELDS[key] for key in model.output}
    data = TOKENS, y, dict.fromkeys(y, FIELDS["sample_weight"])
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    model.fit(*data[:2], sample_weight=data[2], validation_data=data, **options)
    return results(model)


def variance_of_zeros_and_tens(world):
    norm = layers.BatchNormalization(synchronized=True, momentum=0.0)
    model = keras.Sequential([keras.Input((1,)), norm])
    model.compile(tfpipe.distribute("sgd"), "mse")
    rows = np.full((4, 1), 10.0 * world.rank)
    model.fit(rows, rows, verbose=0)
    return norm.moving_variance.numpy().item()


def stream_that_hides_its_share(world):
    first = 20 * world.rank
    data = tfpipe.from_iterable(lambda: [([1.0 * first], [1.0])] * 20, global_batch_size=4)
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    try:
        tfpipe.fit(model, data.supervised("x", "y"))
    except tfpipe.UsageError as error:
        return str(error)


if __name__ == "__main__":
    world = tfpipe.init(sys.argv[1])
    found = {(name, xla): with_tfpipe(name, xla) for name in CASES for xla in (False, True)}
    found["variance"] = variance_of_zeros_and_tens(world)
    found["stream"] = stream_that_hides_its_share(world)
    Path(sys.argv[2], f"{world.rank}.pickle").write_bytes(pickle.dumps(found))
