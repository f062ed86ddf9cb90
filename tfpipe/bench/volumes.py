"""Slices of 3D scans: `from_volumes` beside PyTorch's and MONAI's loaders."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tfpipe
from tfpipe.bench import measure, scans
from tfpipe.bench import volume_peers as peers
from tfpipe.bench.report import Report
from tfpipe.errors import import_extra

SLICES = 32
_PLAIN, _CACHED = "`from_volumes`", "`from_volumes` with `cache_dir`"
_NUMPY = "`from_volumes` with `cache_dir`, `batches()`"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    count, rounds = (2, 1) if quick else (24, 5)
    pairs = scans.pairs(work, data, quick)
    depth = import_extra("nibabel", "bench").load(pairs[0][0]).shape[2]
    slices = range((depth - SLICES) // 2, (depth + SLICES) // 2)
    patients = scans.copies(pairs, work, count)
    job = peers.Job(tuple((own["image"], own["mask"]) for own in patients.values()), slices, work)
    report = Report(
        "volumes",
        f"{count} patients (copies of {len(pairs)} {'real' if data else 'synthetic'} pairs), "
        f"{SLICES} slices each, {rounds} rounds of whole epochs",
    )

    def ours(name: str, workers: int, batch: int) -> float:
        """As for the peers, the first epoch starts the workers and isn't timed."""
        cached = name != _PLAIN
        cache_dir, epochs = (
            (work / "cache", peers.CACHED_EPOCHS) if cached else (None, peers.EPOCHS)
        )
        options: dict[str, Any] = {"global_batch_size": batch, "workers": workers}
        pipeline = tfpipe.from_volumes(patients, slices, cache_dir, **options)
        batches = iter(pipeline.batches(None) if name == _NUMPY else pipeline.dataset())
        measure.drain(itertools.islice(batches, pipeline.steps_per_epoch))
        rest = itertools.islice(batches, epochs * pipeline.steps_per_epoch)
        return epochs * pipeline.num_examples / measure.timed(lambda: measure.drain(rest))

    tables = {
        "Without a cache": (_PLAIN, peers.ONE_EACH, peers.SHUFFLED),
        "With a cache": (_CACHED, _NUMPY, peers.MAPS, peers.WIDE_MAPS, peers.RAM, peers.DISK),
    }
    ways: dict[str, Callable[[], float]] = {}
    titles = {}
    with measure.apart() as call:
        for name in itertools.chain(*tables.values()):
            own = name not in peers.WORKERS
            way = partial(ours, name) if own else partial(call, peers.rate, job, name)
            settings = list(itertools.product(peers.WORKERS.get(name, (1, 2)), (16, 64)))
            workers, batch = measure.fastest(way, settings[-1:] if quick else settings)
            ways[name] = partial(way, workers, batch)
            titles[name] = f"{name} (workers: {workers}, batch {batch})"
        rates = measure.medians(ways, rounds)
    for table, names in tables.items():
        report.add(table, "Slices/s", {titles[name]: rates[name] for name in names})
    report.at_least(3, "No cache ÷ one worker per patient", rates[_PLAIN] / rates[peers.ONE_EACH])
    report.at_least(1, "Cached ÷ memory maps", rates[_CACHED] / rates[peers.MAPS])
    report.at_least(1, "Cached, `batches()` ÷ memory maps", rates[_NUMPY] / rates[peers.MAPS])
    report.at_least(10, "Cached ÷ MONAI's `CacheDataset`", rates[_CACHED] / rates[peers.RAM])
    report.at_least(20, "Cached ÷ one worker per patient", rates[_CACHED] / rates[peers.ONE_EACH])
    return report
