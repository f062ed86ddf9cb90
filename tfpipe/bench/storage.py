"""Records on storage that is slow to answer, and the start-up of a set of many shards."""

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe import timing
from tfpipe.bench import latency, measure
from tfpipe.bench.report import Report
from tfpipe.bench.xrays import BATCH, SIZE, hand_tuned


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """All its data is synthetic."""
    with latency.preloaded(work), measure.fresh_process(with_tensorflow=True) as call:
        return call(_measured, work.absolute(), quick)


def _measured(work: Path, quick: bool) -> Report:
    shards, each, seconds, rounds = (8, 16, 0.05, 1) if quick else (256, 80, 3.0, 5)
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

    def rate(way: Callable[[], tf.data.Dataset]) -> float:
        """From the first batch on, so that what was read ahead during a warm-up doesn't count."""
        return timing.rate(way(), BATCH, seconds, warm_up=1)

    load = partial(tfpipe.from_records, folder / "train-*", "auto", global_batch_size=BATCH)
    for delay in (2, 20):
        with latency.slow(folder, delay / 1e3):
            tuned, settings = hand_tuned(names, seconds / 3, (16, 64, 256), quick)
            ways = {
                "`from_records`": lambda: load().dataset(),
                "`from_records`, `run_length=16`": lambda: load(run_length=16).dataset(),
                f"Hand-tuned tf.data ({settings})": tuned,
            }
            rates, firsts = (
                measure.medians({name: partial(clock, way) for name, way in ways.items()}, rounds)
                for clock in (rate, measure.first_batch)
            )
        report.add(f"A delay of {delay} ms", "Images/s", rates)
        report.add(f"A delay of {delay} ms", "Seconds to the first batch", firsts)
        if delay == 2:
            default, _, peer = rates.values()
            report.at_least(0.8, "2 ms: `from_records` ÷ hand-tuned tf.data", default / peer)
    _many_shards(report, work, 100 if quick else 10_000, rounds)
    return report


def _many_shards(report: Report, work: Path, most: int, rounds: int) -> None:
    """Another writer's shards, which come without an index."""
    (one,) = tfpipe.write_records({"n": np.arange(100)}, work / "one")
    for count in (most // 4, most):
        (work / f"many/{count}").mkdir(parents=True)
        for number in range(count):
            shutil.copyfile(one, work / f"many/{count}/s-{number:05}-of-{count:05}")
    caches = (work / f"cache-{number}" for number in itertools.count())

    def start(count: int, cache: Path | None, delay: float = 0) -> float:
        files = work / f"many/{count}/s-*"
        cache_dir = cache or next(caches)
        load = partial(
            tfpipe.from_records, files, "auto", global_batch_size=BATCH, cache_dir=cache_dir
        )
        with latency.slow(work / "many", delay):
            return measure.first_batch(lambda: load().dataset())

    start(most, work / "warm")
    ways = {
        f"{most // 4:,} shards without an index": partial(start, most // 4, None),
        f"{most:,} shards without an index": partial(start, most, None),
        f"{most:,} shards, indexed": partial(start, most, work / "warm"),
        f"{most:,} shards, indexed, 2 ms": partial(start, most, work / "warm", 2e-3),
    }
    times = measure.medians(ways, rounds)
    report.add("Many shards", "Seconds to the first batch", times)
    few, many, warm, _ = times.values()
    report.at_most(5, "Time to index four times the shards", many / few)
    report.at_most(2, f"Seconds to the first batch of {most:,} indexed shards", warm)
