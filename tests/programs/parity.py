"""Trains the same models in several ways, and stores what each rank ends with.

Usage: parity.py BACKEND FOLDER
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.training import job

world, folder = tfpipe.init(sys.argv[1]), Path(sys.argv[2])
SPEC = {"x": tf.io.FixedLenFeature((4,), tf.float32), "y": tf.io.FixedLenFeature((1,), tf.float32)}
train = tfpipe.from_records(folder / "train", SPEC, global_batch_size=8).supervised("x", "y")
val = tfpipe.from_records(folder / "val", SPEC, global_batch_size=8).supervised("x", "y")
results = {"backend": job.backend_name()}


def build(*middle, built=True, distributed=True):
    keras.utils.set_random_seed(world.rank)  # only a broadcast makes the ranks alike
    layers = [keras.layers.Dense(8, "tanh"), *middle, keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((4,))] * built + layers)
    optimizer = keras.optimizers.Adam(0.02)
    optimizer = tfpipe.distribute(optimizer) if distributed else optimizer
    model.compile(
        optimizer, "binary_crossentropy", weighted_metrics=[keras.metrics.AUC(name="auc")]
    )
    return model


def stock(name, model, data=None, **options):
    options = {"validation_data": val.epoch(0), "verbose": 0, **options}
    data = train.dataset() if data is None else data
    history = model.fit(data, steps_per_epoch=train.steps_per_epoch, epochs=3, **options).history
    results[name] = {"weights": model.get_weights(), "history": history}


model = build(built=False)
stock(
    "stock", model, verbose=2, callbacks=[keras.callbacks.CSVLogger(folder / f"log-{world.rank}")]
)
results["evaluate"] = model.evaluate(val.epoch(0), verbose=0, return_dict=True)
results["predict"] = tfpipe.predict(model, val)

model = build()
history = tfpipe.fit(model, train, validation=val, epochs=3, verbose=False).history
results["own"] = {"weights": model.get_weights(), "history": history}

if world.size > 1:
    model = build(distributed=False)
    tfpipe.broadcast(model)
    stock("no all-reduce", model, validation_data=None)

    model = build(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))
    stock("batch norm", model)
    results["dropout"] = np.array(model.layers[2](np.ones((1, 64)), training=True))

    def overflow(step, batch):
        x, y, weight = batch
        return x * tf.where((step == 1) & (world.rank == 1), np.inf, 1.0), y, weight

    keras.config.set_dtype_policy("mixed_float16")
    model = build()
    stock("mixed", model, train.dataset().enumerate().map(overflow), validation_data=None)
    results["mixed steps"] = int(model.optimizer.inner_optimizer.iterations.numpy())
    keras.config.set_dtype_policy("float32")

    try:
        build().train_on_batch(*next(iter(train.epoch(0))))
    except tf.errors.OpError as error:
        results["no broadcast"] = error.message

(folder / f"{results['backend']}-{world.rank}.pickle").write_bytes(pickle.dumps(results))
