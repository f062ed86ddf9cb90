"""A PyTorch dataset, unchanged, trains a Keras model. Then ranks read shares of a stream.

Usage: digits.py BACKEND MNIST_FOLDER EPOCHS
"""

import sys

import keras
import numpy as np
import torch

import tfpipe


class Digits(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.images = tfpipe.read_idx(f"{folder}/t10k-images-idx3-ubyte.gz")
        self.labels = tfpipe.read_idx(f"{folder}/t10k-labels-idx1-ubyte.gz")

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, number):
        return torch.tensor(self.images[number])[..., None] / 255, int(self.labels[number])


world, epochs = tfpipe.init(sys.argv[1]), int(sys.argv[3])
digits = Digits(sys.argv[2])
seen, unseen = torch.utils.data.random_split(digits, [8000, 2000], torch.Generator().manual_seed(0))
keras.utils.set_random_seed(0)
convolutions = [keras.layers.Conv2D(filters, 5, 2, activation="relu") for filters in (16, 32)]
model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        *convolutions,
        keras.layers.Flatten(),
        keras.layers.Dense(10, "softmax"),
    ]
)
model.compile(tfpipe.distribute(keras.optimizers.Adam(3e-3)), "sparse_categorical_crossentropy")
if epochs:
    tfpipe.fit(
        model, tfpipe.from_source(seen, 1, global_batch_size=64).supervised("x", "y"), epochs=epochs
    )
    found = tfpipe.predict(model, tfpipe.from_source(unseen, global_batch_size=64)).argmax(1)
    print(f"accuracy {np.mean(found == digits.labels[unseen.indices])}\n", end="")


def share(world):
    yield from (digits[n] for n in range(130) if world.size == 1 or (n < 30) == (world.rank == 0))


stream = tfpipe.from_iterable(share, global_batch_size=8).supervised("x", "y")
if world.rank == 0:
    next(iter(stream.epoch(0)))
    assert (stream.num_examples, stream.steps_per_epoch) == (130, 25)  # without the other rank
assert len(list(stream.dataset(2, start_step=30))) == 20
weights = [weight.numpy().sum() for _, _, weight in stream.epoch(0)]
model.fit(stream.epoch(1), verbose=0)
tfpipe.fit(model, stream, validation=stream, epochs=2, verbose=False)
print(f"stream {len(weights)} {sum(weights):.0f} {stream.num_examples}\n", end="")
