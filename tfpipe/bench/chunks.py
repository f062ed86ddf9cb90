"""Chunked inference: the cost of all but the network, beside MONAI's sliding window."""

import io
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import tfpipe
from tfpipe import chunks
from tfpipe.bench import measure, queue
from tfpipe.bench.report import Report, Result
from tfpipe.chunks import models
from tfpipe.errors import import_extra

Shape = tuple[int, ...]


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` is any volume, which is tiled to the sizes needed."""
    scale, rounds = (8, 1) if quick else (1, 5)
    shape, patch, overlap = (
        (z, y // scale, y // scale) for z, y in ((120, 1024), (20, 256), (4, 64))
    )
    tile = (
        chunks.open_volume(data).read()[..., 0]
        if data
        else np.random.default_rng(0).integers(256, size=(30, 512, 512), dtype=np.uint8)
    )
    volume = tile[np.ix_(*(np.arange(n) % m for n, m in zip(shape, tile.shape, strict=True)))]
    report = Report(
        "chunks", f"identity network, {shape}, patch {patch}, overlap {overlap}, {rounds} rounds"
    )

    def per_cpu_second(work: Callable[[], object]) -> float:
        start = time.process_time()
        work()
        return volume.size / 1e6 / (time.process_time() - start)

    torch, inferers = import_extra("torch", "bench"), import_extra("monai.inferers", "bench")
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
    rates, peaks = measure.several(ways, min(rounds, 3))
    report.add("From disk to disk", "Mvoxel/s", rates)
    report.add("From disk to disk", "Peak MiB", peaks)
    (slow, fast), (small, large) = rates.values(), peaks.values()
    report.at_least(0.9, "Rate, ten times the volume", fast / slow)
    report.at_most(1.1, "Peak memory, ten times the volume", large / small)

    sizes = (20, 200) if quick else (10_000, 100_000)
    ways = {f"{size:,} chunks": partial(queue.per_chunk, work, size) for size in sizes}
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
    count, batch = math.prod(len(axis.starts) for axis in step.grid), np.ones((1, *patch, 1), "f4")
    network(batch)  # traces it
    inside = partial(tfpipe.infer_volume, network, volume, patch=patch)
    ways = {
        "In `infer_volume`": lambda: count / measure.timed(inside),
        "Alone": lambda: count / measure.timed(lambda: [network(batch) for _ in range(count)]),
    }
    return measure.medians(ways, rounds)


def _stored(work: Path, shape: Shape, chunk: Shape) -> Path:
    plane = np.random.default_rng(0).integers(64, size=shape[1:], dtype=np.uint8)
    chunks.save(np.broadcast_to(plane, shape), path := work / f"in-{shape[0]}", chunk=chunk)
    return path


def _disk_to_disk(path: Path, patch: Shape, chunk: Shape, quick: bool) -> tuple[float, float]:
    with measure.apart(with_tensorflow=True, here=quick) as call:
        return call(_saved, path, patch, chunk), call(measure.peak_memory)


def _saved(path: Path, patch: Shape, chunk: Shape) -> float:
    """Mvoxel a second."""
    result = chunks.infer(path, lambda b: b / 64, patch=patch, output="uint8")
    with tempfile.TemporaryDirectory(dir=path.parent) as out, redirect_stdout(io.StringIO()):
        seconds = measure.timed(lambda: chunks.save(result, Path(out, "out"), chunk=chunk))
    return math.prod(result.shape[:3]) / 1e6 / seconds
