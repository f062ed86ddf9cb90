"""What `tfpipe.fit` adds to a training step, with a model that costs next to nothing."""

import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.bench import measure, ranks
from tfpipe.bench.report import Report, Result
from tfpipe.distributed import job

BATCH = 32  # on each rank
_BARE = "A bare `tf.function` loop"
_FIT = "`tfpipe.fit`"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    steps, rounds = (5, 1) if quick else (1000, 9)
    report = Report(
        "step", f"two dense layers, Adam, {BATCH} rows a rank, {rounds} rounds of {steps:,} steps"
    )
    jobs = {"One rank": (1, "auto")}
    if ranks.has_open_mpi():
        if importlib.util.find_spec("horovod"):
            jobs["Two ranks, Horovod"] = 2, "horovod"
        if not quick or len(jobs) == 1:
            jobs["Two ranks, TensorFlow"] = 2, "tensorflow"
    else:
        report.setting += "; two ranks need Open MPI's mpirun"
    for name, (size, backend) in jobs.items():
        times = ranks.call(work, size, backend, _measured, steps, rounds)
        for way, result in times.items():
            report.add("Milliseconds a step", way, {name: result})
        report.at_most(1.25, f"{name}: `fit` ÷ the bare loop", times[_FIT] / times[_BARE])
    return report


def _measured(steps: int, rounds: int) -> dict[str, Result]:
    batch = BATCH * job.init().size
    x = np.random.default_rng(0).random((steps * batch, 16), np.float32)
    data = tfpipe.from_source({"x": x, "y": x[:, :1].copy()}, global_batch_size=batch)
    return measure.medians({_FIT: _fit(data), _BARE: _bare_loop(data)}, rounds)


def _model() -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = [keras.Input((16,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(), "mse", jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    return model


def _bare_loop(data: tfpipe.Pipeline) -> Callable[[], float]:
    """The least that trains: no metrics, flags or callbacks, and one flat all-reduce."""
    model = _model()
    size = job.init().size
    loss = keras.losses.MeanSquaredError()
    variables = model.trainable_variables

    @tf.function(autograph=False)
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        grads = tape.gradient(value, variables)
        if size > 1:
            flat = job.total(tf.concat([tf.reshape(g, [-1]) for g in grads], 0), "bare") / size
            parts = tf.split(flat, [g.shape.num_elements() for g in grads])
            grads = [tf.reshape(part, g.shape) for part, g in zip(parts, grads, strict=True)]
        model.optimizer.apply(grads, variables)

    def epoch() -> float:
        batches = iter(data.dataset(2))
        for _ in range(2):  # as with `fit`, the first epoch warms up
            started = time.perf_counter()
            for _ in range(data.steps_per_epoch):
                batch = next(batches)
                step(batch["x"], batch["y"])
        return 1e3 * (time.perf_counter() - started) / data.steps_per_epoch

    return epoch


class _Clock(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.started


def _fit(data: tfpipe.Pipeline) -> Callable[[], float]:
    model = _model()
    clock = _Clock()

    def epoch() -> float:
        tfpipe.fit(model, data.supervised("x", "y"), epochs=2, callbacks=[clock], verbose=False)
        return 1e3 * clock.seconds / data.steps_per_epoch

    return epoch
