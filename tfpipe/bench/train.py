"""CheXNet's loop from end to end, with a wait of fixed length in place of a GPU's work."""

import contextlib
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras

import tfpipe
from tfpipe import chexnet
from tfpipe.bench import latency, measure, ranks, xrays
from tfpipe.bench.report import Report, Result
from tfpipe.bench.xrays import BATCH, SIZE
from tfpipe.chexnet import phantoms
from tfpipe.distributed import job

GPU_RATE = 3000  # images a second


class _Case(NamedTuple):
    delay: float = 0  # seconds
    augment: str = "flip"
    run_length: int = 1


_AUGMENTED = "page cache, `--augment all`"
_CASES = {
    "page cache": _Case(),
    "2 ms storage": _Case(2e-3),
    "20 ms storage": _Case(20e-3),
    "20 ms storage, `--run-length 16`": _Case(20e-3, run_length=16),
    _AUGMENTED: _Case(augment="all"),
}
_WITH_GOALS = ("page cache", "2 ms storage", _AUGMENTED)


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """All its data is synthetic: once images are converted, their content costs nothing."""
    count, rounds = (200, 1) if quick else (18_000, 3)
    xrays.repeat(sorted(phantoms.draw(work / "drawn", 16, SIZE)[0].iterdir()), count, work)
    folder = work.absolute() / "converted"
    chexnet.convert(work / "links", work / "labels.csv", folder, shards=2 if quick else 64)
    train = chexnet.manifest(folder)["splits"]["train"]
    report = Report(
        "train",
        f"{train['count']:,} synthetic images of {SIZE} px in {len(train['shards'])} shards, "
        f"batch {BATCH} a rank, a step of {1e3 * BATCH / GPU_RATE:.3g} ms ({GPU_RATE:,} images/s "
        f"a rank), second epochs, {rounds} rounds",
    )
    cases = _WITH_GOALS if quick else tuple(_CASES)
    jobs = {"One rank": 1} | ({"Two ranks": 2} if ranks.has_open_mpi() else {})
    for name, size in jobs.items():
        with latency.preloaded(work):
            rates, waits, cores = ranks.call(work, size, "auto", _measured, folder, cases, rounds)
        report.add(name, "Images/s", rates)
        report.add(name, "% waiting for input", waits)
        report.add(name, f"Cores for {GPU_RATE:,} images/s", cores)
        for case in _WITH_GOALS:
            report.at_most(5, f"{name}, {case}: % waiting for input", waits[case])
        report.at_most(1, f"{name}, {_AUGMENTED}: cores", cores[_AUGMENTED])
    return report


def _measured(folder: Path, cases: tuple[str, ...], rounds: int) -> list[dict[str, Result]]:
    image = keras.Input((SIZE, SIZE, 1), dtype="uint8")
    corner = keras.ops.cast(keras.layers.Cropping2D(((0, SIZE - 4),) * 2)(image), "float32")
    scores = keras.layers.Dense(14, "sigmoid")(keras.layers.Flatten()(corner / 255))
    model = keras.Model(image, scores)
    model.compile(keras.optimizers.Adam(), chexnet.masked_loss, jit_compile=False)
    ways = {name: partial(_epoch, model, folder, _CASES[name]) for name in cases}
    return measure.medians_of_figures(ways, rounds)


def _epoch(model: keras.Model, folder: Path, case: _Case) -> tuple[float, float, float]:
    """The pipeline is that of `tfpipe train`, and the rate and the wait are those it prints."""
    batch = BATCH * job.init().size
    device = _Device()
    with latency.slow(folder, case.delay) if case.delay else contextlib.nullcontext():
        data = chexnet.load(folder, global_batch_size=batch, run_length=case.run_length)
        data = data.transform(*chexnet.augmentations(case.augment)).supervised("image", "label")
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
