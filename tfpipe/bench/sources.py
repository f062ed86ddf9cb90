"""Python datasets: `from_source` beside PyTorch's DataLoader."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfpipe
from tfpipe.bench import measure, peers
from tfpipe.bench.report import Report
from tfpipe.chexnet import phantoms
from tfpipe.chexnet.images import list_images
from tfpipe.errors import import_extra

BATCH = 64
PNG_BATCH = 16
_OURS = "tfpipe"
_NUMPY = "tfpipe, `batches()`"
_PEER = "DataLoader"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` holds idx/mnist and cxr/images."""
    import_extra("torch", "bench")  # once it is loaded, its generator is seeded too
    seconds, rounds = (0.02, 1) if quick else (1.0, 5)
    if data:
        images = tfpipe.read_idx(data / "idx/mnist/t10k-images-idx3-ubyte.gz")
        labels = tfpipe.read_idx(data / "idx/mnist/t10k-labels-idx1-ubyte.gz")
        folder = data / "cxr/images"
    else:
        images = np.random.default_rng(0).integers(256, size=(10_000, 28, 28), dtype=np.uint8)
        labels = images[:, 0, 0] % 10
        folder = phantoms.draw(work, 16, 64 if quick else 1024)[0]
    report = Report(
        "sources",
        f"{'MNIST' if data else 'synthetic digits'} in memory at batch {BATCH}, 1024² PNGs at "
        f"batch {PNG_BATCH}, {rounds} rounds",
    )

    def compare(title: str, goal: float, source: Any, theirs: Any = None, workers: int = 0) -> None:
        batch = PNG_BATCH if workers else BATCH
        rate = partial(measure.rate_of, batch=batch, seconds=seconds * (1 + workers))
        ours = tfpipe.from_source(source, workers, global_batch_size=batch)
        ways = {_OURS: partial(rate, ours.dataset)}
        if not workers:
            ways[_NUMPY] = partial(rate, ours.batches, None)
        loader = theirs or partial(peers.endless_loader, source, workers=workers)
        ways[_PEER] = partial(call, rate, loader, batch)
        rates = measure.medians(ways, rounds)
        for way, result in rates.items():
            report.add("Items/s", way, {title: result})
        report.add("Items/s", f"{_OURS} ÷ {_PEER}", {title: rates[_OURS] / rates[_PEER]})
        report.at_least(goal, f"{title}: {_OURS} ÷ {_PEER}", rates[_OURS] / rates[_PEER])

    with measure.fresh_process() as call:
        compare("A class", 1, peers.Digits(images, labels))
        compare("A class that draws from `random`", 0.6, peers.Shifted(images, labels))
        compare("A class that draws from NumPy", 0.6, peers.ShiftedByNumpy(images, labels))
        in_batches = partial(peers.batch_sampler, peers.BatchedDigits(images, labels))
        compare("Arrays", 0.5, (images, labels), in_batches)
        compare("PNGs, 2 workers", 1, peers.Pictures(list_images(folder)), workers=2)
    return report
