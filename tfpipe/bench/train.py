"""CheXNet's loop from end to end, with a wait of fixed length in place of a GPU's work."""

import contextlib
import time
from functools import partial
from pathlib import Path
from typing import Any

import keras

import tfpipe
from tfpipe import chexnet
from tfpipe.bench import latency, measure, ranks, xrays
from tfpipe.bench.record_peers import SIZE
from tfpipe.bench.report import Report, Result
from tfpipe.bench.xrays import BATCH, GPU_RATE
from tfpipe.distributed import job

_DELAYS = {"page cache": 0, "20 ms storage": 20e-3}


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """All its data is synthetic: once images are converted, their content costs nothing."""
    count, shards, rounds = (128, 2, 1) if quick else (12_800, 64, 3)
    folder = xrays.converted(work.absolute(), None, count, shards)
    report = Report(
        "train",
        f"{count:,} images of {SIZE} px in {shards} shards, `--augment all`, batch {BATCH} a rank, "
        f"a step of {1e3 * BATCH / GPU_RATE:.3g} ms, second epochs, {rounds} rounds",
    )
    jobs = {"One rank": 1} | ({"Two ranks": 2} if ranks.has_open_mpi() else {})
    for name, size in jobs.items():
        with latency.preloaded(work):
            figures = ranks.call(work, size, "auto", _measured, folder, rounds)
        rates, waits, cores = ({f"{name}, {k}": v for k, v in f.items()} for f in figures)
        report.add("CheXNet's loop", "Images/s", rates)
        report.add("CheXNet's loop", "% waiting for input", waits)
        report.add("CheXNet's loop", "Cores a rank", cores)
        for case, wait in waits.items():
            report.at_most(5, f"{case}: % waiting for input", wait)
    return report


def _measured(folder: Path, rounds: int) -> list[dict[str, Result]]:
    image = keras.Input((SIZE, SIZE, 1), dtype="uint8")
    corner = keras.ops.cast(keras.layers.Cropping2D(((0, SIZE - 4),) * 2)(image), "float32")
    scores = keras.layers.Dense(14, "sigmoid")(keras.layers.Flatten()(corner / 255))
    model = keras.Model(image, scores)
    model.compile(keras.optimizers.Adam(), chexnet.masked_loss, jit_compile=False)
    ways = {name: partial(_epoch, model, folder, delay) for name, delay in _DELAYS.items()}
    return measure.medians_of_figures(ways, rounds)


def _epoch(model: keras.Model, folder: Path, delay: float) -> tuple[float, float, float]:
    """The pipeline is that of `tfpipe train`, and the rate and the wait are those it prints."""
    batch = BATCH * job.init().size
    device = _Device()
    with latency.slow(folder, delay) if delay else contextlib.nullcontext():
        data = xrays.augmented(folder, global_batch_size=batch).supervised("image", "label")
        logs = tfpipe.fit(model, data, epochs=2, callbacks=[device], verbose=False).history
    cores = sum(job.group().gather(device.cpu_seconds, "CPU")) / data.num_examples * GPU_RATE
    return logs["examples_per_second"][-1], 100 * logs["input_wait"][-1], cores


class _Device(keras.callbacks.Callback):
    """Sleeps for the rest of each step's time, and counts the last epoch's CPU seconds."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.cpu_before = time.process_time()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.due = time.perf_counter() + BATCH / GPU_RATE

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        time.sleep(max(0, self.due - time.perf_counter()))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.cpu_seconds = time.process_time() - self.cpu_before
