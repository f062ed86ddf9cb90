"""The loaders that people use for slices of scans. This module must not import TensorFlow."""

import functools
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.bench.scans import Pair
from tfpipe.errors import import_extra

SHUFFLED, ONE_EACH = "DataLoader, shuffled", "DataLoader, one worker per patient"
DISK, RAM = "MONAI `PersistentDataset`", "MONAI `CacheDataset`"
MAPS = "DataLoader over slice-major memory maps"
WIDE_MAPS = "The same, with int32 masks"
# The numbers of workers to try.
WORKERS = {SHUFFLED: (2,), ONE_EACH: (1, 2), DISK: (1, 2), RAM: (0, 1, 2)}
WORKERS |= {MAPS: (0, 1, 2), WIDE_MAPS: (0,)}
EPOCHS, CACHED_EPOCHS = 4, 20  # one would be too short to time


@dataclass(frozen=True)
class Job:
    files: tuple[Pair, ...]
    slices: range
    work: Path


def rate(job: Job, name: str, workers: int, batch: int) -> float:
    """Slices a second. Building caches and starting workers isn't counted."""
    loader = _loader(job, name, workers, batch)
    epochs, start = CACHED_EPOCHS if name in (MAPS, WIDE_MAPS) else 1, time.perf_counter()
    masks = (batch["mask"] for _ in range(epochs) for batch in loader)
    count = sum(len(mask.int() if name == WIDE_MAPS else mask) for mask in masks)
    return count / (time.perf_counter() - start)


@functools.lru_cache(len(WORKERS))
def _loader(job: Job, name: str, workers: int, batch: int) -> Any:
    """A loader that has run an epoch, and whose workers wait for the next."""
    module = import_extra("monai.data" if name in (DISK, RAM) else "torch.utils.data", "bench")
    forked = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    name = MAPS if name == WIDE_MAPS else name
    options = {"batch_size": batch, "shuffle": name in (SHUFFLED, MAPS), "num_workers": workers}
    loader = module.DataLoader(_dataset(job, name), **options, **forked)
    for _ in loader:
        pass
    return loader


@functools.cache
def _dataset(job: Job, name: str) -> Any:
    if name in (DISK, RAM):
        return _monai(job, name)
    return {SHUFFLED: _Slices, MAPS: _Maps, ONE_EACH: _one_each}[name](job)


def _read(pair: Pair, slices: slice) -> dict[str, np.ndarray]:
    """`(slices, 1, X, Y)`. Slicing `dataobj` inflates a file only as far as the last slice."""
    nibabel = import_extra("nibabel", "bench")
    image, mask = (nibabel.load(path).dataobj[:, :, slices].transpose(2, 0, 1) for path in pair)
    return {"image": np.asarray(image[:, None], "f4"), "mask": np.asarray(mask[:, None], "u1")}


class _Slices:
    """A whole epoch would take minutes, so this one has every sixth of the slices."""

    def __init__(self, job: Job) -> None:
        self.items = list(itertools.product(job.files, job.slices))[::6]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        pair, number = self.items[index]
        return {key: own[0].copy() for key, own in _read(pair, slice(number, number + 1)).items()}


class _Maps:
    """Each scan is saved once as a `.npy` file, slice by slice."""

    def __init__(self, job: Job) -> None:
        self.items = list(itertools.product(range(len(job.files)), job.slices))
        self.maps: list[dict[str, np.ndarray]] = []
        for number, pair in enumerate(job.files):
            self.maps.append({})
            for key, stack in _read(pair, slice(None)).items():
                np.save(path := job.work / f"{key}-{number}.npy", np.ascontiguousarray(stack))
                # Copy-on-write, so that PyTorch takes a slice without a copy of its own.
                self.maps[-1][key] = np.asarray(np.load(path, "c"))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        patient, number = self.items[index]
        return {key: stack[number] for key, stack in self.maps[patient].items()}


def _one_each(job: Job) -> Any:
    from torch.utils.data import IterableDataset, get_worker_info

    class Patients(IterableDataset):
        def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
            worker: Any = get_worker_info()
            # Several epochs in one, so that the workers don't stand idle between them.
            for pair in job.files[worker.id :: worker.num_workers] * EPOCHS:
                stacks = _read(pair, slice(job.slices.start, job.slices.stop))
                for number in np.random.permutation(len(job.slices)):
                    yield {key: stack[number].copy() for key, stack in stacks.items()}

    return Patients()


def _monai(job: Job, name: str) -> Any:
    """MONAI's recipe for 2D from 3D: cached volumes under a `GridPatchDataset` and a buffer."""
    from monai import data, transforms

    keys = ["image", "mask"]
    slab = [slice(None), slice(None), slice(job.slices.start, job.slices.stop)]
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.SpatialCropd(keys, roi_slices=slab),  # deterministic, so only the slab is cached
    ]
    items = [dict(zip(keys, map(str, pair), strict=True)) for pair in job.files]
    volumes: Any
    if name == RAM:
        volumes = data.CacheDataset(
            items, transforms.Compose(steps), progress=False, copy_cache=False
        )
    else:
        volumes = data.PersistentDataset(items, transforms.Compose(steps), job.work / "monai")
    patches = data.GridPatchDataset(
        volumes,
        data.PatchIterd(keys, patch_size=(None, None, 1)),
        transforms.SqueezeDimd(keys, dim=-1),
        with_coordinates=False,
    )
    return data.ShuffleBuffer(patches, buffer_size=64)
