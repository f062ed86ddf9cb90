"""Chunked inference: the cost of all but the network, beside MONAI's sliding window."""

import io
import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import tfpipe
from tfpipe import chunks, timing
from tfpipe.bench import measure
from tfpipe.bench.report import Report, Result
from tfpipe.chunks import chunk_job, ledger, models, open_volume, queue_worker
from tfpipe.chunks.ledger import done_prefix
from tfpipe.errors import import_extra
from tfpipe.imaging import stores

Shape = tuple[int, ...]
_TIMED, _SPAN = 400, 20  # chunks


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` is any volume, which is tiled to the sizes needed."""
    scale, rounds = (8, 1) if quick else (1, 5)
    shape = (120, 1024 // scale, 1024 // scale)
    patch = (20, 256 // scale, 256 // scale)
    overlap = (4, 64 // scale, 64 // scale)
    if data:
        tile = chunks.open_volume(data).read()[..., 0]
    else:
        tile = np.random.default_rng(0).integers(256, size=(30, 512, 512), dtype=np.uint8)
    volume = tile[np.ix_(*(np.arange(n) % m for n, m in zip(shape, tile.shape, strict=True)))]
    report = Report(
        "chunks", f"identity network, {shape}, patch {patch}, overlap {overlap}, {rounds} rounds"
    )

    def per_cpu_second(work: Callable[[], object]) -> float:
        start = time.process_time()
        work()
        return volume.size / 1e6 / (time.process_time() - start)

    torch = import_extra("torch", "bench")
    inferers = import_extra("monai.inferers", "bench")
    torch.set_num_threads(1)  # idle threads spin, which would count against it

    def monai() -> object:
        tensor = torch.from_numpy(volume)[None, None].float()
        shares = tuple(np.divide(overlap, patch))
        return inferers.sliding_window_inference(tensor, patch, 1, lambda b: b, shares, "gaussian")

    ours = partial(
        tfpipe.infer_volume, lambda b: b, volume, patch=patch, overlap=overlap, chunk=shape
    )
    ways: dict[str, Any] = {"`infer_volume`": ours, "MONAI `sliding_window_inference`": monai}
    rates = measure.medians({k: partial(per_cpu_second, way) for k, way in ways.items()}, rounds)
    report.add("Blending one chunk", "Mvoxel per CPU second", rates)
    blended, theirs = rates.values()
    report.at_least(2, "`infer_volume` ÷ MONAI", blended / theirs)

    side = 128 // scale
    rates = _with_network(volume[:64, : 4 * side, : 4 * side], (16, side, side), rounds)
    report.add("A U-Net", "Patches/s", rates)
    inside, alone = rates.values()
    report.at_least(0.9, "Share of the U-Net's own rate", inside / alone)

    chunk = (32, shape[1] // 2, shape[2] // 2)
    ways = {
        f"{depth:,} planes": partial(
            _disk_to_disk, _stored(work, (depth, *shape[1:]), chunk), patch, chunk, quick
        )
        for depth in ((32, 64) if quick else (128, 1280))
    }
    rates, peaks = measure.medians_of_figures(ways, min(rounds, 3))
    report.add("From disk to disk", "Mvoxel/s", rates)
    report.add("From disk to disk", "Peak MiB", peaks)
    slow, fast = rates.values()
    small, large = peaks.values()
    report.at_least(0.9, "Rate, ten times the volume", fast / slow)
    report.at_most(1.1, "Peak memory, ten times the volume", large / small)

    sizes = (20, 200) if quick else (10_000, 100_000)
    ways = {f"{size:,} chunks": partial(per_chunk, work, size) for size in sizes}
    costs = measure.medians(ways, min(rounds, 3))
    report.add("A queue", "Milliseconds a chunk", costs)
    few, many = costs.values()
    report.at_most(1.1, "Cost per chunk, ten times the queue", many / few)
    return report


def unet(filters: int = 8) -> keras.Model:
    """For anisotropic stacks: it halves y and x only."""

    def block(x: keras.KerasTensor, width: int, depth: int) -> keras.KerasTensor:
        x = layers.Conv3D(width, (depth, 3, 3), padding="same", activation="relu")(x)
        return layers.Conv3D(width, (1, 3, 3), padding="same", activation="relu")(x)

    image = keras.Input((None, None, None, 1))
    fine = block(image, filters, 1)
    coarse = block(layers.Conv3D(2 * filters, (1, 2, 2), (1, 2, 2))(fine), 2 * filters, 3)
    up = layers.Conv3DTranspose(filters, (1, 2, 2), (1, 2, 2))(coarse)
    return keras.Model(
        image, layers.Conv3D(1, 1, activation="sigmoid")(block(fine + up, filters, 1))
    )


def _with_network(volume: np.ndarray, patch: Shape, rounds: int) -> dict[str, Result]:
    network = models.load(unet(), None).call
    step = chunks.infer(volume, network, patch=patch)
    count = math.prod(len(axis.starts) for axis in step.grid)
    batch = np.ones((1, *patch, 1), "f4")
    network(batch)  # traces it
    inside = partial(tfpipe.infer_volume, network, volume, patch=patch)
    ways = {
        "In `infer_volume`": lambda: count / timing.timed(inside),
        "Alone": lambda: count / timing.timed(lambda: [network(batch) for _ in range(count)]),
    }
    return measure.medians(ways, rounds)


def _stored(work: Path, shape: Shape, chunk: Shape) -> Path:
    plane = np.random.default_rng(0).integers(64, size=shape[1:], dtype=np.uint8)
    path = work / f"in-{shape[0]}"
    chunks.save(np.broadcast_to(plane, shape), path, chunk=chunk)
    return path


def _disk_to_disk(path: Path, patch: Shape, chunk: Shape, quick: bool) -> tuple[float, float]:
    with measure.fresh_process(with_tensorflow=True, here=quick) as call:
        return call(_saved, path, patch, chunk), call(measure.peak_memory)


def _saved(path: Path, patch: Shape, chunk: Shape) -> float:
    """Mvoxel a second."""
    result = chunks.infer(path, lambda b: b / 64, patch=patch, output="uint8")
    with tempfile.TemporaryDirectory(dir=path.parent) as out, redirect_stdout(io.StringIO()):
        seconds = timing.timed(lambda: chunks.save(result, Path(out, "out"), chunk=chunk))
    return math.prod(result.shape[:3]) / 1e6 / seconds


class _Enough(BaseException):
    """Ends the worker, which would take an `Exception` for a chunk's failure."""


def per_chunk(work: Path, count: int) -> float:
    """Milliseconds for each chunk of one voxel, in a job of `count` of which half are done."""
    work.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix="queue-", dir=work))
    ends: list[float] = []

    class Timed(chunk_job.ChunkJob):
        def compute(self, number: int) -> None:
            if len(ends) > _TIMED:
                raise _Enough
            super().compute(number)
            ends.append(time.perf_counter())

    try:
        job = chunk_job.start(open_volume(np.ones((count, 1, 1), np.uint8)), str(out), 1, None)
        _mark_done(job.ledger, out, count // 2)
        queue_worker.submit(job, None)
        with suppress(_Enough):
            queue_worker.work(Timed(**vars(job)))
    finally:
        shutil.rmtree(out)
    # A median of spans, since some chunks wait for the set-up's files to reach the disk.
    span = min(_SPAN, len(ends) - 1)
    return 1000 * float(np.median(np.diff(ends[::span]))) / span


def _mark_done(book: ledger.Ledger, out: Path, count: int) -> None:
    """As plain files, since the ledger would wait for the disk after each."""
    note = json.dumps({"started": time.time(), "seconds": {}})
    for number in range(count):
        path = out / stores.LEDGER / f"{done_prefix(number)}{time.time_ns()}"
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        path.write_text(note)
