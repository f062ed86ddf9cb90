"""Python datasets: `from_source` beside `from_generator`, PyTorch's DataLoader and Grain."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe import timing
from tfpipe.bench import measure, peers
from tfpipe.bench.report import Report
from tfpipe.chexnet import phantoms
from tfpipe.chexnet.images import list_images
from tfpipe.errors import import_extra
from tfpipe.feed import tf_private
from tfpipe.feed.datasets import without_autotuning

BATCH = 64
PNG_BATCH = 16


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
    if data:
        folder = data / "cxr/images"
    else:
        folder = phantoms.draw(work, 16, 64 if quick else 1024)[0]
    digits = peers.Digits(images, labels)
    pictures = peers.Pictures(list_images(folder))
    report = Report(
        "sources",
        f"{'MNIST' if data else 'synthetic digits'} in memory at batch {BATCH}, 1024² PNGs at "
        f"batch {PNG_BATCH}, running workers, {rounds} rounds",
    )

    def ours(source: Any, workers: int = 0, batch: int = BATCH) -> Callable[[], float]:
        dataset = tfpipe.from_source(source, workers, global_batch_size=batch).dataset()
        return partial(timing.rate, dataset, batch, seconds * (1 + workers), 8)

    table = tfpipe.from_source((images, labels), global_batch_size=BATCH)
    ready = tf.data.Dataset.from_tensors((images[:BATCH], labels[:BATCH])).repeat()
    # `from_generator` retunes malloc for its whole process, so it gets one of its own.
    with (
        measure.fresh_process() as call,
        measure.fresh_process() as second,
        measure.fresh_process(with_tensorflow=True, here=quick) as generating,
    ):

        def theirs(way: Callable[..., float], source: Any, workers: int, batch: int = BATCH) -> Any:
            return partial(call, way, source, workers, batch, seconds * (1 + workers))

        def decoding() -> float:
            with ThreadPoolExecutor(2) as both:
                return sum(both.map(lambda one: one(peers.bare, pictures, seconds), (call, second)))

        ceiling = tf_private.with_fast_iterator(ready.with_options(without_autotuning()))
        tables: dict[str, dict[str, Callable[[], float]]] = {
            "A class": {
                "`from_source`": ours(digits),
                "`from_source`, 2 workers": ours(digits, 2),
                "`from_source`, a class that draws": ours(peers.Shifted(images, labels)),
                "DataLoader": theirs(peers.data_loader, digits, 0),
                "DataLoader, 2 workers": theirs(peers.data_loader, digits, 2),
                "Grain": theirs(peers.grain_source, digits, 0),
                "`from_generator` of batches": partial(
                    generating, _generated, digits, True, seconds
                ),
                "`from_generator` of items": partial(
                    generating, _generated, digits, False, seconds
                ),
            },
            "Arrays": {
                "`from_source`": ours((images, labels)),
                "`batches()`": lambda: timing.rate(table.batches(None), BATCH, seconds, 8),
                "DataLoader with a `BatchSampler`": theirs(
                    peers.batch_sampler, peers.BatchedDigits(images, labels), 0
                ),
                "tf.data's ceiling: one batch, repeated": partial(
                    timing.rate, ceiling, BATCH, seconds
                ),
            },
            "PNGs": {
                "`from_source`, 2 workers": ours(pictures, 2, PNG_BATCH),
                "DataLoader, 2 workers": theirs(peers.data_loader, pictures, 2, PNG_BATCH),
                "The ceiling: two processes that only decode": decoding,
            },
        }
        ways = {
            (title, way): of_table[way] for title, of_table in tables.items() for way in of_table
        }
        rates = measure.medians(ways, rounds)
    by_table = {
        title: {way: rates[title, way] for way in of_table} for title, of_table in tables.items()
    }
    for title, of_table in by_table.items():
        report.add(title, "Items/s", of_table)

    plain, plain_2, _, loader, loader_2, _, whole, single = by_table["A class"].values()
    report.at_least(1, "A class ÷ DataLoader", plain / loader)
    report.at_least(1.5, "A class, 2 workers ÷ DataLoader's 2", plain_2 / loader_2)
    report.at_least(1.2, "A class ÷ `from_generator` of batches", plain / whole)
    report.at_least(15, "A class ÷ `from_generator` of items", plain / single)
    arrays, numpy, sampled, _ = by_table["Arrays"].values()
    report.at_least(0.5, "Arrays ÷ DataLoader", arrays / sampled)
    report.at_least(1, "Arrays, `batches()` ÷ DataLoader", numpy / sampled)
    png, loader_png, _ = by_table["PNGs"].values()
    report.at_least(1.1, "PNGs ÷ DataLoader", png / loader_png)
    return report


def _generated(digits: peers.Digits, stacked: bool, seconds: float) -> float:
    lead = (BATCH,) if stacked else ()
    spec = tf.TensorSpec((*lead, 28, 28), tf.uint8), tf.TensorSpec(lead, tf.int64)

    def items() -> Iterator[Any]:
        return map(digits.__getitem__, itertools.cycle(range(len(digits))))

    generate = partial(peers.whole_batches, digits, BATCH) if stacked else items
    data = tf.data.Dataset.from_generator(generate, output_signature=spec)
    return timing.rate((data if stacked else data.batch(BATCH)).prefetch(2), BATCH, seconds)
