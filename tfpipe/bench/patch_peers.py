"""TorchIO's and MONAI's loaders of patches. This module must not import TensorFlow."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import tfpipe
from tfpipe.bench import measure
from tfpipe.errors import import_extra

QUEUE, RAM = "TorchIO `Queue`", "MONAI `CacheDataset`"
PLAIN, CACHED = "`from_patches`", "`from_patches` with `cache_dir`"
PER_PATIENT = 16


@dataclass(frozen=True)
class Job:
    """z-scored patches with their masks, half of them centred on a labelled voxel."""

    patients: dict[str, Any]
    side: int
    batch: int
    work: Path


_epoch: Callable[[], Iterable[Any]]  # of the one loader that this process runs


def start(name: str, job: Job, workers: int) -> None:
    """Builds the caches, starts the workers and runs a first epoch, none of which is timed."""
    global _epoch
    _epoch = {QUEUE: _torchio, RAM: _monai}.get(name, _ours)(name, job, workers)
    measure.drain(_epoch())


def trial(name: str, job: Job, workers: int) -> float:
    start(name, job, workers)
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


def _ours(name: str, job: Job, workers: int) -> Callable[[], Iterable[Any]]:
    data = tfpipe.from_patches(
        job.patients,
        job.side,
        per_patient=PER_PATIENT,
        foreground=0.5,
        normalize="zscore",
        global_batch_size=job.batch,
        cache_dir=job.work / "patches" if name == CACHED else None,
        workers=workers,
    )
    return lambda: (batch["image"] for batch in data.batches())


def _torchio(name: str, job: Job, workers: int) -> Callable[[], Iterable[Any]]:
    """The workers load subjects for the queue, and the loader itself has none."""
    tio = import_extra("torchio", "bench")
    import_extra("torch.multiprocessing", "bench").set_start_method("fork", force=True)
    subjects = [
        tio.Subject(image=tio.ScalarImage(own["image"]), mask=tio.LabelMap(own["mask"]))
        for own in job.patients.values()
    ]
    sampler = tio.LabelSampler(job.side, "mask", {0: 1, 1: 1})
    dataset = tio.SubjectsDataset(subjects, tio.ZNormalization(copy=False))
    # As many patients in the queue as `from_patches` mixes.
    queue = tio.Queue(dataset, 8 * PER_PATIENT, PER_PATIENT, sampler, num_workers=workers)
    loader = tio.SubjectsLoader(queue, batch_size=job.batch, num_workers=0)
    return lambda: (batch["image"][tio.DATA] for batch in loader)


def _monai(name: str, job: Job, workers: int) -> Callable[[], Iterable[Any]]:
    """As in its fast-training tutorial: cached indices, no copies, no metadata, and threads."""
    data, steps = (import_extra(f"monai.{part}", "bench") for part in ("data", "transforms"))
    keys, indices = ["image", "mask"], ["mask_fg_indices", "mask_bg_indices"]
    chain = [
        steps.LoadImaged(keys, ensure_channel_first=True),
        steps.Orientationd(keys, "RAS", labels=None),
        steps.NormalizeIntensityd("image"),
        steps.FgBgToIndicesd("mask"),
        steps.EnsureTyped(keys, track_meta=False),
        steps.RandCropByPosNegLabeld(
            keys,
            "mask",
            (job.side,) * 3,
            num_samples=job.batch,
            fg_indices_key=indices[0],
            bg_indices_key=indices[1],
        ),
        steps.SelectItemsd(keys),
    ]
    items = [{key: str(path) for key, path in own.items()} for own in job.patients.values()]
    cached = data.CacheDataset(items, steps.Compose(chain), progress=False, copy_cache=False)
    data.set_track_meta(False)
    options = {"batch_size": 1, "shuffle": True}
    if workers:
        forked = {"multiprocessing_context": "fork", "persistent_workers": True}
        loader = data.DataLoader(cached, num_workers=workers, **options, **forked)
    else:
        loader = data.ThreadDataLoader(cached, num_workers=0, **options)
    return lambda: (batch["image"] for _ in range(PER_PATIENT // job.batch) for batch in loader)
