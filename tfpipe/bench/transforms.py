"""Augmented X-rays: tfpipe's transforms beside DALI's and Albumentations'."""

import importlib.util
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tfpipe import chexnet
from tfpipe.bench import measure, peers, xrays
from tfpipe.bench.report import Report
from tfpipe.bench.xrays import BATCH, SIZE
from tfpipe.distributed.world import allowed_cores
from tfpipe.parallel import threaded_map
from tfpipe.timing import rates
from tfpipe.transforms import geometry, resampling

Way = Callable[[], tuple[float, float]]  # gives images a second, and for each CPU second

_OURS = "tfpipe"
_ONE_CORE = "tfpipe, on one core"
_TWO_CORES = "tfpipe, on two cores"
_WARM_UP = 40  # batches, after which reading ahead has its full depth


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` is a folder of PNG images."""
    count, seconds, rounds = (128, 0.05, 1) if quick else (4400, 3.0, 5)
    converted, links = xrays.converted(work, data, count, quick)
    images = chexnet.load(converted, global_batch_size=BATCH)
    report = Report(
        "transforms",
        f"{images.num_examples:,} training images ({len(set(links.values()))} "
        f"{'real' if data else 'synthetic'} ones, repeated) at {SIZE} px, batch {BATCH}, "
        f"{rounds} rounds of {seconds:g} s",
    )

    def ours(augment: str, cores: int | None = None, numpy: bool = False) -> tuple[float, float]:
        with _on_cores(cores):
            augmented = images.transform(*chexnet.augmentations(augment))
            batches = augmented.batches(None) if numpy else augmented.dataset()
            return rates(batches, BATCH, seconds, 2 if quick else _WARM_UP)

    compared: dict[str, Way] = {
        _OURS: partial(ours, "all"),
        f"{_OURS}, `batches()`": partial(ours, "all", numpy=True),
        _ONE_CORE: partial(ours, "all", 1),
    }
    if len(allowed_cores()) > 2:
        compared[_TWO_CORES] = partial(ours, "all", 2)
    others: dict[str, Way] = {
        "No steps": partial(ours, "none"),
        "`flip`": partial(ours, "flip"),
        "`flip crop randaugment`": partial(ours, "flip,crop,randaugment"),
    }
    ceiling: dict[str, Way] = {
        "One thread": partial(_warps_alone, 1, seconds / 3),
        "Two threads": partial(_warps_alone, 2, seconds / 3),
    }
    goals = {}
    with measure.fresh_process() as call:

        def add_peer(name: str, goal: float, settings: list[Any], *peer: Any) -> None:
            trial = partial(call, *peer, seconds / 3)
            tried = settings[:1] if quick else settings
            best = measure.fastest(lambda *setting: trial(*setting)[1], tried)
            title = name.format(*best)
            compared[title] = partial(call, *peer, seconds, *best)
            goals[title] = goal

        if xrays.has_dali():
            shards = sorted(map(str, converted.glob("train-*")))
            dali = peers.dali_records, shards, xrays.dali_indexes(shards, work), SIZE, BATCH
            settings = [(*setting, True) for setting in xrays.DALI_SETTINGS]
            add_peer("NVIDIA DALI (threads: {})", 5, settings, *dali)
        if all(map(importlib.util.find_spec, ("albumentations", "torch"))):
            pixels = work / "pixels.npy"
            np.save(pixels, np.concatenate([b["image"][b["valid"]] for b in images.batches()]))
            name = "Albumentations in a DataLoader (workers: {})"
            add_peer(name, 1.5, [(0,), (1,), (2,)], peers.albumentations, pixels, BATCH)
        per_second, per_cpu_second = measure.medians_of_figures(compared | others | ceiling, rounds)

    tables = {"`--augment all`": compared, "Other steps": others, "The resampler alone": ceiling}
    for title, ways in tables.items():
        report.add(title, "Images/CPU second", {way: per_cpu_second[way] for way in ways})
        report.add(title, "Images/s", {way: per_second[way] for way in ways})
    for peer, goal in goals.items():
        what = f"{_OURS} ÷ {peer.partition(' (')[0]}, per CPU second"
        report.at_least(goal, what, per_cpu_second[_OURS] / per_cpu_second[peer])
    if len(allowed_cores()) > 1:
        on_two = per_second.get(_TWO_CORES, per_second[_OURS])
        report.at_least(1.7, "Two cores ÷ one core", on_two / per_second[_ONE_CORE])
    return report


def _warps_alone(threads: int, seconds: float) -> tuple[float, float]:
    """The ceiling: resampling of images that stay in the cache, and nothing else."""
    image = np.random.default_rng(0).integers(256, size=(SIZE, SIZE), dtype=np.uint8)
    sizes = np.full((BATCH, 2), SIZE)
    matrices = geometry.about_centre(geometry.rotation(np.full(BATCH, 5)) / 1.07, sizes, 0)
    warps = resampling.warps(matrices, sizes, sizes, reflects=False)

    def warp_batch(_: int) -> None:
        images = np.tile(image, (BATCH, 1, 1))
        resampling.ImageResampler(0).together(images, images, warps)

    batches = threaded_map(warp_batch, itertools.count(), threads, name="warp")
    with closing(batches):
        return rates(batches, BATCH, seconds, 2)


@contextmanager
def _on_cores(count: int | None) -> Iterator[None]:
    """Confines every thread of this process to that many of its cores."""

    def confine(cores: list[int]) -> None:
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)

    cores = sorted(allowed_cores())
    confine(cores[:count])
    try:
        yield
    finally:
        confine(cores)
