"""Chunked inference: the cost of all but the network, beside MONAI's sliding window."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import tfpipe
from tfpipe import chunks
from tfpipe.bench import measure, queue
from tfpipe.bench.measure import Report, Target
from tfpipe.chunks import models
from tfpipe.errors import import_extra


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` is any volume, which is tiled to the sizes needed."""
    scale, rounds = (8, 1) if quick else (1, 3)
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
        "chunks", f"identity network, {shape}, patch {patch}, overlap {overlap}, median of {rounds}"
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
    ways: dict[str, Any] = {
        "MONAI `sliding_window_inference`": monai,
        "`infer_volume`, one chunk": ours,
    }
    rates = measure.medians(
        {name: partial(per_cpu_second, way) for name, way in ways.items()}, rounds
    )
    report.add(rates, "Mvoxel per CPU second")
    theirs, blended = rates.values()

    alone, inside = _with_network(
        volume[:64, : 512 // scale, : 512 // scale], (16, 128 // scale, 128 // scale), rounds
    )
    report.add({"A U-Net alone": alone, "The U-Net in `infer_volume`": inside}, "patches/s")
    peaks = [
        measure.in_new_process(partial(_peak, work, n * 4, shape, patch))
        for n in ((1,) if quick else (1, 10))
    ]
    report.add({"Peak memory, disk to disk": peaks[0], "At ten times the volume": peaks[-1]}, "MiB")
    sizes = (20, 200) if quick else (10_000, 100_000)
    costs = measure.medians({n: partial(queue.per_chunk, work, n) for n in sizes}, rounds)
    report.add({f"A queue of {n:,} chunks": cost for n, cost in costs.items()}, "ms per chunk")
    few, many = costs.values()
    report.targets = [
        Target("`infer_volume` ÷ MONAI", blended / theirs, 2),
        Target("Share of the U-Net's own rate", inside / alone, 0.9),
        Target("Peak memory, ten times the volume", peaks[-1] / peaks[0], 1.1, at_most=True),
        Target("Cost per chunk, ten times the queue", many / few, 1.1, at_most=True),
    ]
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


def _with_network(volume: np.ndarray, patch: tuple[int, ...], rounds: int) -> tuple[float, float]:
    network = models.load(unet(), None).call
    step = chunks.infer(volume, network, patch=patch)
    count, batch = math.prod(len(axis.starts) for axis in step.grid), np.ones((1, *patch, 1), "f4")
    ways = {
        "alone": lambda: count / measure.timed(lambda: [network(batch) for _ in range(count)]),
        "inside": lambda: (
            count / measure.timed(partial(tfpipe.infer_volume, network, volume, patch=patch))
        ),
    }
    alone, inside = measure.medians(ways, rounds).values()
    return alone, inside


def _peak(work: Path, layers: int, shape: tuple[int, ...], patch: tuple[int, ...]) -> float:
    chunk = (32, shape[1] // 2, shape[2] // 2)
    plane = np.random.default_rng(0).integers(64, size=shape[1:], dtype=np.uint8)
    chunks.save(
        np.broadcast_to(plane, (32 * layers, *shape[1:])), work / f"in-{layers}", chunk=chunk
    )
    result = chunks.infer(work / f"in-{layers}", lambda b: b / 64, patch=patch, output="uint8")
    chunks.save(result, work / f"out-{layers}", chunk=chunk)
    return measure.peak_memory()
