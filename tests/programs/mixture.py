"""Trains on a 2 to 1 mixture of two converted X-ray sets, of which the second is a selection.

Usage: mixture.py FIRST SECOND RUN [STEP AT WHICH THE LAST RANK IS KILLED]
"""

import os
import signal
import sys

import keras
import numpy as np

import tfpipe

first, second, run, *kill_at = sys.argv[1:]
world = tfpipe.init()
a, b = (tfpipe.chexnet.load(folder, global_batch_size=12) for folder in (first, second))
data = tfpipe.mix([a, b.select(b.columns["label"].any(axis=1))], weights=[2, 1])


class Kill(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if kill_at == [str(self.model.optimizer.iterations.numpy())] and world.rank:
            os.kill(os.getpid(), signal.SIGKILL)


keras.utils.set_random_seed(0)
layers = keras.layers
about = tfpipe.chexnet.manifest(first)
model = keras.Sequential(
    [
        keras.Input((about["size"], about["size"], 1)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(8, 5, 2, activation="tanh"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(len(about["classes"]), "sigmoid"),
    ]
)
model.compile(keras.optimizers.SGD(0.1, 0.9), "binary_crossentropy")
data = data.random_map(
    lambda batch, seeds: {
        **batch,
        "image": keras.ops.cast(batch["image"], "int64") + seeds[:, :1, None, None] % 9,
    }
)
tfpipe.fit(
    model,
    data.supervised("image", "label"),
    epochs=3,
    run_dir=run,
    checkpoint_every=2,
    callbacks=[Kill()],
)
np.savez(f"{run}/end", *model.get_weights())
