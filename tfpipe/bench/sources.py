"""Python datasets: `from_source` beside `from_generator`, PyTorch's DataLoader and Grain."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.bench import measure, peers
from tfpipe.bench.measure import Report, Target
from tfpipe.chexnet import phantoms
from tfpipe.chexnet.images import list_images
from tfpipe.errors import import_extra
from tfpipe.feed import eager
from tfpipe.feed.bridge import untuned

BATCH, PNG_BATCH = 64, 16


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` holds idx/mnist and cxr/images."""
    import_extra("torch", "bench")  # once it is loaded, its generator is seeded too
    seconds, rounds = (0.02, 1) if quick else (2.0, 5)
    if data:
        images = tfpipe.read_idx(data / "idx/mnist/t10k-images-idx3-ubyte.gz")
        labels = tfpipe.read_idx(data / "idx/mnist/t10k-labels-idx1-ubyte.gz")
    else:
        images = np.random.default_rng(0).integers(256, size=(10_000, 28, 28), dtype=np.uint8)
        labels = images[:, 0, 0] % 10
    folder = data / "cxr/images" if data else phantoms.draw(work, 16, 64 if quick else 1024)[0]
    digits, pictures = peers.Digits(images, labels), peers.Pictures(list_images(folder))
    report = Report(
        "sources",
        f"{'MNIST' if data else 'synthetic digits'} in memory at batch {BATCH}, 1024² PNGs at "
        f"batch {PNG_BATCH}, running workers, median of {rounds}",
    )

    def ours(source: Any, workers: int = 0, batch: int = BATCH) -> Callable[[], float]:
        dataset = tfpipe.from_source(source, workers, global_batch_size=batch).dataset()
        return partial(measure.rate, dataset, batch, seconds * (1 + workers), 8)

    spec = tf.TensorSpec((28, 28), tf.uint8), tf.TensorSpec((), tf.int64)
    generator = tf.data.Dataset.from_generator(
        lambda: map(digits.__getitem__, itertools.cycle(range(len(digits)))), output_signature=spec
    )
    stacked = tf.data.Dataset.from_generator(
        partial(peers.whole_batches, digits, BATCH),
        output_signature=tuple(tf.TensorSpec((BATCH, *s.shape), s.dtype) for s in spec),
    )
    table = tfpipe.from_source((images, labels), global_batch_size=BATCH)
    with measure.apart() as call:

        def theirs(way: Callable[..., float], source: Any, workers: int, batch: int = BATCH) -> Any:
            return partial(call, way, source, workers, batch, seconds * (1 + workers))

        ways = {
            "DataLoader": theirs(peers.data_loader, digits, 0),
            "DataLoader, 2 workers": theirs(peers.data_loader, digits, 2),
            "DataLoader, a BatchSampler": theirs(
                peers.batch_sampler, peers.Table(images, labels), 0
            ),
            "Grain": theirs(peers.grain_source, digits, 0),
            "`from_source`, a class": ours(digits),
            "`from_source`, a class, 2 workers": ours(digits, 2),
            "`from_source`, a class that draws": ours(peers.Shifted(images, labels)),
            "`from_source`, arrays": ours((images, labels)),
            "`batches()`, arrays": lambda: measure.rate(table.batches(None), BATCH, seconds, 8),
            "PNGs: DataLoader, 2 workers": theirs(peers.data_loader, pictures, 2, PNG_BATCH),
            "PNGs: `from_source`, 2 workers": ours(pictures, 2, PNG_BATCH),
        }
        rates = measure.medians(ways, rounds)
    # Last, because `from_generator` retunes malloc for its whole process.
    ready = tf.data.Dataset.from_tensors((images[:BATCH], labels[:BATCH])).repeat()
    last = {
        "`from_generator`": generator.batch(BATCH).prefetch(2),
        "`from_generator`, whole batches": stacked.prefetch(2),
        "The ceiling: one batch, repeated": eager.quick(ready.with_options(untuned())),
    }
    rates |= measure.medians(
        {k: partial(measure.rate, d, BATCH, seconds) for k, d in last.items()}, rounds
    )
    report.add(rates, "items/s")
    _, loader_2, sampled, _, plain, plain_2, _, arrays, numpy, loader_png, png, *rest = (
        rates.values()
    )
    stock, whole, _ = rest
    report.targets = [
        Target("A class ÷ `from_generator`", plain / stock, 15),
        Target("A class ÷ `from_generator` of whole batches", plain / whole, 1.2),
        Target("Arrays ÷ DataLoader with a BatchSampler", arrays / sampled, 0.5),
        Target("The same through `batches()`", numpy / sampled, 1),
        Target("2 workers ÷ DataLoader's 2", plain_2 / loader_2, 1.5),
        Target("The same on PNGs", png / loader_png, 1),
    ]
    return report
