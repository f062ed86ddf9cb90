"""Prints the process's most MiB in each of five epochs of `fit` on 2,000 records of 64 KiB.

Usage: fit_memory.py FOLDER
"""

import json
import sys

import keras
import numpy as np

import tfpipe
from tfpipe.bench.measure import memory

example = {"image": np.ones((256, 256, 1), np.uint8), "label": [1.0]}
names = tfpipe.write_records([example] * 2000, f"{sys.argv[1]}/train", shards=8)
data = tfpipe.from_records(names, "auto", global_batch_size=32).supervised("image", "label")
layers = [keras.layers.Rescaling(1 / 255), keras.layers.GlobalAveragePooling2D()]
model = keras.Sequential([keras.Input((256, 256, 1)), *layers, keras.layers.Dense(1)])
model.compile("sgd", "mse")
used = []
note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: used.append(memory()))
tfpipe.fit(model, data, epochs=5, callbacks=[note], verbose=False)
print(json.dumps(np.reshape(used, (5, -1)).max(axis=1).tolist()))
