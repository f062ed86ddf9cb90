"""Chunked inference: the cost of all but the network, beside MONAI's sliding window."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfpipe
from tfpipe import chunks
from tfpipe.bench import measure, peers
from tfpipe.bench.report import Report
from tfpipe.errors import import_extra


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

    torch = peers.torch_on_one_thread()
    inferers = import_extra("monai.inferers", "bench")

    def monai() -> object:
        tensor = torch.from_numpy(volume)[None, None].float()
        shares = tuple(np.divide(overlap, patch))
        return inferers.sliding_window_inference(tensor, patch, 1, lambda b: b, shares, "gaussian")

    ours = partial(
        tfpipe.infer_volume, lambda b: b, volume, patch=patch, overlap=overlap, chunk=shape
    )
    ways: dict[str, Any] = {"tfpipe": ours, "MONAI `sliding_window_inference`": monai}
    rates = measure.medians({k: partial(per_cpu_second, way) for k, way in ways.items()}, rounds)
    report.compare("Blending one chunk", "Mvoxel per CPU second", rates)
    blended, theirs = rates.values()
    report.at_least(2, "tfpipe ÷ MONAI", blended / theirs)
    return report
