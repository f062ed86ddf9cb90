"""`doctor`'s trial of the joined job: an all-reduce on the device, and a few training steps."""

import statistics
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.distributed import devices, job
from tfpipe.timing import timed

TOLERANCE = 1e-4
_FLOATS = 7_000_000  # as many as DenseNet-121 has gradients


def all_reduce() -> dict[str, Any]:
    """Checks and times an all-reduce. The bandwidth is the tensor's size divided by the time."""
    world = job.init()
    device = devices.current()
    with tf.device(device):
        tensor = tf.fill([_FLOATS], world.rank + 1.0)
    expected = world.size * (world.size + 1) / 2
    right = []

    def once() -> None:
        with tf.device(device):
            total = job.total(tensor, "trial", device)
            right.append(bool(tf.reduce_all(tf.equal(total, expected))))

    median = statistics.median([timed(once) for _ in range(6)][1:])
    seconds, correct = zip(*job.group().gather((median, all(right))), strict=True)
    return {
        "backend": job.backend_name(),
        "device": device[1:4],
        "nccl": device != job.CPU and job.has_nccl(),
        "megabytes": 4 * _FLOATS / 1e6,
        "milliseconds": 1e3 * max(seconds),
        "gigabytes_per_second": 4 * _FLOATS / 1e9 / max(seconds),
        "correct": all(correct),
    }


def training() -> dict[str, Any]:
    """Compares `tfpipe.fit` under XLA with plain Keras on the global batches. The last is short."""
    batch = 4 * job.init().size
    random = np.random.default_rng(0)
    images = random.integers(256, size=(3 * batch + 3, 64, 64, 1), dtype=np.uint8)
    labels = random.integers(2, size=(len(images), 2)).astype(np.float32)

    def model(xla: bool) -> keras.Model:
        keras.utils.set_random_seed(0)
        network = tfpipe.chexnet.build_model(2, 64, "small", "none")
        network.compile(keras.optimizers.SGD(0.05), "binary_crossentropy", jit_compile=xla)
        return network

    rounding = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)  # it would hide a small fault
    try:
        ours = model(xla=True)
        alone = model(xla=False)
        data = tfpipe.from_source(
            {"x": images, "y": labels}, global_batch_size=batch, shuffle=False
        )
        tfpipe.fit(ours, data.supervised("x", "y"), verbose=False)
        alone.fit(images, labels, batch_size=batch, shuffle=False, verbose=0)
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(rounding)
    pairs = zip(ours.get_weights(), alone.get_weights(), strict=True)
    distance = np.max([np.abs(a - b).max() for a, b in pairs])
    return {"steps": data.steps_per_epoch, "distance": float(np.max(job.group().gather(distance)))}
