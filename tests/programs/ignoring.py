"""Trains with deep supervision on a data set that has an ignore label, and prints the weights."""

import sys

import keras
import numpy as np

import tfpipe
from tfpipe import transforms as T

world = tfpipe.init("horovod")
data = tfpipe.from_patches(sys.argv[1], 4, per_patient=5, global_batch_size=4)
data = data.transform(T.DeepSupervision([2])).supervised("image", ["label", "label_1"])

keras.utils.set_random_seed(0)
image = keras.Input((4, 4, 4, 1))
sizes = {"label": image, "label_1": keras.layers.AveragePooling3D(2)(image)}
model = keras.Model(image, {k: keras.layers.Dense(2, "softmax")(x) for k, x in sizes.items()})
losses = dict.fromkeys(sizes, "sparse_categorical_crossentropy")
model.compile(tfpipe.distribute(keras.optimizers.SGD(0.5)), losses)
tfpipe.fit(model, data, epochs=2, verbose=False)
if world.rank == 0:
    print("weights:", np.concatenate(model.get_weights(), axis=None).tolist())
