"""Trains a tagger for an epoch in several layouts, and prints its figures and weights as JSON."""

import json
import sys

import keras
import numpy as np

import tfpipe

RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.integers(1, 9, size=n).tolist() for n in RANDOM.integers(1, 13, size=23)]
TAGS = [[-100 if token == 4 else token % 3 for token in row] for row in ROWS]


def tagger(**options):
    weights = np.random.default_rng(1).normal(size=(9, 3))
    model = keras.Sequential([keras.layers.Embedding(9, 3, weights=weights)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5), loss, metrics=["accuracy"], **options)
    return model


def results(layout, micro_batches=1, **options):
    data = tfpipe.from_sequences(ROWS, TAGS, shuffle=False, **layout)
    data, model = data.supervised("token_ids", "label"), tagger(**options)
    logs = tfpipe.fit(model, data, validation=data, verbose=False, micro_batches=micro_batches)
    figures = [logs.history[name][0] for name in ("loss", "val_loss", "val_accuracy")]
    return [*figures, *model.get_weights()[0].ravel().tolist()]


def in_each_layout():
    return [
        *(results({"buckets": [width], "global_batch_size": 10}) for width in (12, 30, 60)),
        results({"buckets": [30], "global_batch_size": 10}, 2, jit_compile=True),
        results({"pack": 16, "global_batch_size": 20}),
    ]


if __name__ == "__main__":
    world, found = tfpipe.init(sys.argv[1]), in_each_layout()
    if world.rank == 0:
        print(json.dumps(found))
