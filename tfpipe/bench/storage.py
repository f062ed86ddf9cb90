"""Records on storage that is slow to answer: tfpipe beside hand-tuned tf.data."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfpipe
from tfpipe import timing
from tfpipe.bench import latency, measure, record_peers
from tfpipe.bench.record_peers import SIZE
from tfpipe.bench.report import Report
from tfpipe.bench.xrays import BATCH

_OURS = "tfpipe"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """All its data is synthetic."""
    with latency.preloaded(work), measure.fresh_process(with_tensorflow=True) as call:
        return call(_measured, work.absolute(), quick)


def _measured(work: Path, quick: bool) -> Report:
    shards, each, seconds, rounds = (8, 16, 0.05, 1) if quick else (256, 80, 3.0, 3)
    folder = work / "data"
    random = np.random.default_rng(0)
    images = random.integers(256, size=(16, SIZE, SIZE, 1), dtype=np.uint8)
    examples = [{"image/encoded": image, "label": np.zeros(14, np.float32)} for image in images]
    names = tfpipe.write_records(examples * (shards * each // 16), folder / "train", shards=shards)
    report = Report(
        "storage",
        f"{shards * each:,} images of {SIZE} px in {shards} shards, batch {BATCH}, a delay for "
        f"each open, stat and seek, {rounds} rounds of {seconds:g} s",
    )
    load = partial(tfpipe.from_records, folder / "train-*", "auto", global_batch_size=BATCH)
    tuned = partial(record_peers.hand_tuned, names, BATCH)
    trial = partial(measure.rate_of, tuned, batch=BATCH, seconds=seconds / 4)
    settings = record_peers.hand_tuned_settings(16, 64, 256)[: 1 if quick else None]
    for delay in (2, 20):
        with latency.slow(folder, delay / 1e3):
            best = measure.fastest(trial, settings)
            peer = record_peers.hand_tuned_name(*best)
            builds: dict[str, Callable[[], Iterable[Any]]] = {
                _OURS: lambda: load().dataset(),
                "tfpipe, `run_length=16`": lambda: load(run_length=16).dataset(),
                peer: partial(tuned, *best),
            }
            ways = {name: partial(_figures, build, seconds) for name, build in builds.items()}
            rates, firsts = measure.medians_of_figures(ways, rounds)
        report.compare(f"A delay of {delay} ms", "Images/s", rates)
        report.add(f"A delay of {delay} ms", "Seconds to the first batch", firsts)
        report.at_least(1, f"{delay} ms: tfpipe ÷ hand-tuned tf.data", rates[_OURS] / rates[peer])
    return report


def _figures(build: Callable[[], Iterable[Any]], seconds: float) -> tuple[float, float]:
    """The rate is from the first batch on, so that nothing read during a warm-up counts."""
    return timing.rate(build(), BATCH, seconds, warm_up=1), measure.first_batch(build)
