"""Patches of 3D scans: `from_patches` beside TorchIO's queue and MONAI's cache.

Each loader's process imports this module, so it must not import TensorFlow.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import tfpipe
from tfpipe.bench import measure, peers, scans
from tfpipe.bench.report import Report
from tfpipe.errors import import_extra

QUEUE = "TorchIO `Queue`"
RAM = "MONAI `CacheDataset`"
PLAIN = "tfpipe"
CACHED = "tfpipe, `cache_dir`"
PER_PATIENT = 16
_WORKERS = {PLAIN: (2,), CACHED: (2,), QUEUE: (1, 2), RAM: (0, 2)}  # to try


@dataclass(frozen=True)
class PatchWorkload:
    """z-scored patches with their masks, half of them centred on a labelled voxel."""

    patients: dict[str, Any]
    side: int
    batch: int
    work: Path


def run(work: Path, data: Path | None, quick: bool) -> Report:
    count, side, rounds = (2, 4, 1) if quick else (16, 96, 3)
    pairs = scans.pairs(work, data, quick)
    workload = PatchWorkload(scans.copies(pairs, work, count), side, 8, work)
    report = Report(
        "patches",
        f"{count} patients (copies of {len(pairs)} {'real' if data else 'synthetic'} ones), "
        f"{PER_PATIENT} patches of {side}³ each, batch {workload.batch}, {rounds} rounds of "
        "whole epochs",
    )
    ways = {}
    titles = {}
    with ExitStack() as stack:
        for name, counts in _WORKERS.items():
            with measure.fresh_process() as call:
                settings = [(workers,) for workers in (counts[:1] if quick else counts)]
                (workers,) = measure.fastest(partial(call, trial, name, workload), settings)
            # A new process, so that its memory is that of this loader alone.
            call = stack.enter_context(measure.fresh_process())
            call(start, name, workload, workers)
            ways[name] = partial(call, rate_and_memory)
            titles[name] = f"{name} (workers: {workers})"
        rates, peaks = measure.medians_of_figures(ways, rounds)
    tables = {"Without a cache": (PLAIN, QUEUE), "With a cache": (CACHED, RAM)}
    for table, names in tables.items():
        report.compare(table, "Patches/s", {titles[name]: rates[name] for name in names})
        report.add(table, "Peak MiB", {titles[name]: peaks[name] for name in names})
        report.at_least(1, f"{table}: tfpipe ÷ {names[1]}", rates[names[0]] / rates[names[1]])
    return report


_epoch: Callable[[], Iterable[Any]]  # of the one loader that this process runs


def start(name: str, workload: PatchWorkload, workers: int) -> None:
    """Builds the caches, starts the workers and runs a first epoch, none of which is timed."""
    global _epoch
    _epoch = {QUEUE: _torchio, RAM: _monai}.get(name, _ours)(name, workload, workers)
    measure.drain(_epoch())


def trial(name: str, workload: PatchWorkload, workers: int) -> float:
    start(name, workload, workers)
    return _rate()


def rate_and_memory() -> tuple[float, float]:
    """Patches a second, and the peak MiB of this process and its workers."""
    # Reading the memory takes time, so it has an epoch of its own.
    with measure.sampled(_memory, 0.1) as used:
        measure.drain(_epoch())
    return _rate(), max(used)


def _rate() -> float:
    begun = time.perf_counter()
    return sum(map(len, _epoch())) / (time.perf_counter() - begun)


def _memory() -> float:
    """Pages that forked workers share count once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def _ours(name: str, workload: PatchWorkload, workers: int) -> Callable[[], Iterable[Any]]:
    data = tfpipe.from_patches(
        workload.patients,
        workload.side,
        per_patient=PER_PATIENT,
        foreground=0.5,
        normalize="zscore",
        global_batch_size=workload.batch,
        cache_dir=workload.work / "patches" if name == CACHED else None,
        workers=workers,
    )
    return lambda: (batch["image"] for batch in data.batches())


def _torchio(name: str, workload: PatchWorkload, workers: int) -> Callable[[], Iterable[Any]]:
    """The workers load subjects for the queue, and the loader itself has none."""
    tio = import_extra("torchio", "bench")
    import_extra("torch.multiprocessing", "bench").set_start_method("fork", force=True)
    subjects = [
        tio.Subject(image=tio.ScalarImage(paths["image"]), mask=tio.LabelMap(paths["mask"]))
        for paths in workload.patients.values()
    ]
    sampler = tio.LabelSampler(workload.side, "mask", {0: 1, 1: 1})
    dataset = tio.SubjectsDataset(subjects, tio.ZNormalization(copy=False))
    # As many patients in the queue as `from_patches` mixes.
    queue = tio.Queue(dataset, 8 * PER_PATIENT, PER_PATIENT, sampler, num_workers=workers)
    loader = tio.SubjectsLoader(queue, batch_size=workload.batch, num_workers=0)
    return lambda: (batch["image"][tio.DATA] for batch in loader)


def _monai(name: str, workload: PatchWorkload, workers: int) -> Callable[[], Iterable[Any]]:
    """As in its fast-training tutorial: cached indices, no copies, no metadata, and threads."""
    data, steps = (import_extra(f"monai.{part}", "bench") for part in ("data", "transforms"))
    data.set_track_meta(True)  # which an earlier trial has turned off
    keys = ["image", "mask"]
    indices = ["mask_fg_indices", "mask_bg_indices"]
    chain = [
        steps.LoadImaged(keys, ensure_channel_first=True),
        steps.Orientationd(keys, "RAS", labels=None),
        steps.NormalizeIntensityd("image"),
        steps.FgBgToIndicesd("mask"),
        steps.EnsureTyped(keys, track_meta=False),
        steps.RandCropByPosNegLabeld(
            keys,
            "mask",
            (workload.side,) * 3,
            num_samples=workload.batch,
            fg_indices_key=indices[0],
            bg_indices_key=indices[1],
        ),
        steps.SelectItemsd(keys),
    ]
    items = [
        {key: str(path) for key, path in paths.items()} for paths in workload.patients.values()
    ]
    cached = data.CacheDataset(items, steps.Compose(chain), progress=False, copy_cache=False)
    data.set_track_meta(False)
    options = {"batch_size": 1, "shuffle": True}
    if workers:
        loader = data.DataLoader(cached, **options, **peers.worker_options(workers))
    else:
        loader = data.ThreadDataLoader(cached, num_workers=0, **options)
    return lambda: (
        batch["image"] for _ in range(PER_PATIENT // workload.batch) for batch in loader
    )
