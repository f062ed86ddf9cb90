import os

import keras
import numpy as np
import tensorflow as tf

import tfpipe

SPEC = {"x": tf.io.FixedLenFeature((4,), tf.float32), "y": tf.io.FixedLenFeature((1,), tf.float32)}


def distance(weights, others):
    return max(np.abs(a - b).max() for a, b in zip(weights, others, strict=True))


def saved_steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*"))


def train(
    points, run, callbacks=(), *, plain=False, xla=False, seed=0, units=8, files="train", **options
):
    """Six steps an epoch. Unless it is `plain`, it has every kind of state that a resume needs.
    With `xla`, it also accumulates gradients.

    Each process lists the steps and rows that its model got in `run/seen-PID`, except under XLA.
    """

    def log(step, rows):
        with open(run / f"seen-{os.getpid()}", "a") as file:
            file.writelines(f"{step} {row[0]}\n" for row in rows)

    class Logging(keras.Sequential):
        def train_step(self, data):
            if not xla:
                tf.numpy_function(log, [self.optimizer.iterations.value, data[0][data[2] > 0]], [])
            return super().train_step(data)

    keras.utils.set_random_seed(0)
    noisy = [] if plain else [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    hidden, output = keras.layers.Dense(units, "tanh"), keras.layers.Dense(1, "sigmoid")
    model = Logging([keras.Input((4,)), hidden, *noisy, output])
    optimizer = keras.optimizers.Adam(0.05, gradient_accumulation_steps=5 if xla else None)
    model.compile(optimizer, "binary_crossentropy", jit_compile=xla)
    # Nothing counts as progress, so the rate falls after every second epoch.
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=10)
    data = tfpipe.from_records(points / files, SPEC, global_batch_size=8, seed=seed)
    val = tfpipe.from_records(points / "val", SPEC, global_batch_size=8)
    tfpipe.fit(
        model,
        data.supervised("x", "y"),
        validation=val.supervised("x", "y"),
        run_dir=run,
        callbacks=[plateau, *callbacks],
        **{"epochs": 5, "checkpoint_every": 4, **options},
    )
    return model
