"""A PyTorch dataset, unchanged, trains a Keras model.

Usage: digits.py BACKEND MNIST_FOLDER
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


tfpipe.init(sys.argv[1])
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
data = tfpipe.from_source(seen, 1, global_batch_size=64).supervised("x", "y")
tfpipe.fit(model, data, epochs=3)
found = tfpipe.predict(model, tfpipe.from_source(unseen, global_batch_size=64)).argmax(1)
print(f"accuracy {np.mean(found == digits.labels[unseen.indices])}\n", end="")
