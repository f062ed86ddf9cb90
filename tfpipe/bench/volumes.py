"""Slices of 3D scans: `from_volumes` beside PyTorch's and MONAI's loaders.

The peers' process imports this module, so it must not import TensorFlow.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfpipe
from tfpipe import timing
from tfpipe.bench import measure, scans
from tfpipe.bench.report import Report
from tfpipe.bench.scans import Pair
from tfpipe.errors import import_extra

SLICES = 32
_PLAIN = "`from_volumes`"
_CACHED = "`from_volumes` with `cache_dir`"
_NUMPY = "`from_volumes` with `cache_dir`, `batches()`"
SHUFFLED = "DataLoader, shuffled"
ONE_EACH = "DataLoader, one worker per patient"
DISK = "MONAI `PersistentDataset`"
RAM = "MONAI `CacheDataset`"
MAPS = "DataLoader over slice-major memory maps"
WIDE_MAPS = "The same, with int32 masks"
# The numbers of workers to try.
WORKERS = {SHUFFLED: (2,), ONE_EACH: (1, 2), DISK: (1, 2), RAM: (0, 1, 2)}
WORKERS |= {MAPS: (0, 1, 2), WIDE_MAPS: (0,)}
EPOCHS, CACHED_EPOCHS = 4, 20  # one would be too short to time


@dataclass(frozen=True)
class SliceWorkload:
    files: tuple[Pair, ...]
    slices: range
    work: Path


def run(work: Path, data: Path | None, quick: bool) -> Report:
    count, rounds = (2, 1) if quick else (24, 5)
    pairs = scans.pairs(work, data, quick)
    depth = import_extra("nibabel", "bench").load(pairs[0][0]).shape[2]
    slices = range((depth - SLICES) // 2, (depth + SLICES) // 2)
    patients = scans.copies(pairs, work, count)
    workload = SliceWorkload(
        tuple((paths["image"], paths["mask"]) for paths in patients.values()), slices, work
    )
    report = Report(
        "volumes",
        f"{count} patients (copies of {len(pairs)} {'real' if data else 'synthetic'} pairs), "
        f"{SLICES} slices each, {rounds} rounds of whole epochs",
    )

    def ours(name: str, workers: int, batch: int) -> float:
        """As for the peers, the first epoch starts the workers and isn't timed."""
        cache_dir = None if name == _PLAIN else work / "cache"
        epochs = CACHED_EPOCHS if cache_dir else EPOCHS
        options: dict[str, Any] = {"global_batch_size": batch, "workers": workers}
        pipeline = tfpipe.from_volumes(patients, slices, cache_dir, **options)
        batches = iter(pipeline.batches(None) if name == _NUMPY else pipeline.dataset())
        measure.drain(itertools.islice(batches, pipeline.steps_per_epoch))
        rest = itertools.islice(batches, epochs * pipeline.steps_per_epoch)
        return epochs * pipeline.num_examples / timing.timed(lambda: measure.drain(rest))

    tables = {
        "Without a cache": (_PLAIN, ONE_EACH, SHUFFLED),
        "With a cache": (_CACHED, _NUMPY, MAPS, WIDE_MAPS, RAM, DISK),
    }
    ways: dict[str, Callable[[], float]] = {}
    titles = {}
    with measure.fresh_process() as call:
        for name in itertools.chain(*tables.values()):
            if name in WORKERS:
                way = partial(call, _peer_rate, workload, name)
            else:
                way = partial(ours, name)
            settings = list(itertools.product(WORKERS.get(name, (1, 2)), (16, 64)))
            workers, batch = measure.fastest(way, settings[-1:] if quick else settings)
            ways[name] = partial(way, workers, batch)
            titles[name] = f"{name} (workers: {workers}, batch {batch})"
        rates = measure.medians(ways, rounds)
    for table, names in tables.items():
        report.add(table, "Slices/s", {titles[name]: rates[name] for name in names})
    report.at_least(3, "No cache ÷ one worker per patient", rates[_PLAIN] / rates[ONE_EACH])
    report.at_least(1, "Cached ÷ memory maps", rates[_CACHED] / rates[MAPS])
    report.at_least(1, "Cached, `batches()` ÷ memory maps", rates[_NUMPY] / rates[MAPS])
    report.at_least(10, "Cached ÷ MONAI's `CacheDataset`", rates[_CACHED] / rates[RAM])
    report.at_least(20, "Cached ÷ one worker per patient", rates[_CACHED] / rates[ONE_EACH])
    return report


def _peer_rate(workload: SliceWorkload, name: str, workers: int, batch: int) -> float:
    """Slices a second. Building caches and starting workers isn't counted."""
    loader = _loader(workload, name, workers, batch)
    epochs = CACHED_EPOCHS if name in (MAPS, WIDE_MAPS) else 1
    start = time.perf_counter()
    masks = (batch["mask"] for _ in range(epochs) for batch in loader)
    count = sum(len(mask.int() if name == WIDE_MAPS else mask) for mask in masks)
    return count / (time.perf_counter() - start)


@functools.lru_cache(len(WORKERS))
def _loader(workload: SliceWorkload, name: str, workers: int, batch: int) -> Any:
    """A loader that has run an epoch, and whose workers wait for the next."""
    module = import_extra("monai.data" if name in (DISK, RAM) else "torch.utils.data", "bench")
    if workers:
        forked = {"multiprocessing_context": "fork", "persistent_workers": True}
    else:
        forked = {}
    if name == WIDE_MAPS:
        name = MAPS
    options = {"batch_size": batch, "shuffle": name in (SHUFFLED, MAPS), "num_workers": workers}
    loader = module.DataLoader(_dataset(workload, name), **options, **forked)
    for _ in loader:
        pass
    return loader


@functools.cache
def _dataset(workload: SliceWorkload, name: str) -> Any:
    if name in (DISK, RAM):
        return _monai(workload, name)
    return {SHUFFLED: _Slices, MAPS: _Maps, ONE_EACH: _one_each}[name](workload)


def _read(pair: Pair, slices: slice) -> dict[str, np.ndarray]:
    """`(slices, 1, X, Y)`. Slicing `dataobj` inflates a file only as far as the last slice."""
    nibabel = import_extra("nibabel", "bench")
    image, mask = (nibabel.load(path).dataobj[:, :, slices].transpose(2, 0, 1) for path in pair)
    return {"image": np.asarray(image[:, None], "f4"), "mask": np.asarray(mask[:, None], "u1")}


class _Slices:
    """A whole epoch would take minutes, so this one has every sixth of the slices."""

    def __init__(self, workload: SliceWorkload) -> None:
        self.items = list(itertools.product(workload.files, workload.slices))[::6]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        pair, number = self.items[index]
        return {
            key: stack[0].copy() for key, stack in _read(pair, slice(number, number + 1)).items()
        }


class _Maps:
    """Each scan is saved once as a `.npy` file, slice by slice."""

    def __init__(self, workload: SliceWorkload) -> None:
        self.items = list(itertools.product(range(len(workload.files)), workload.slices))
        self.maps: list[dict[str, np.ndarray]] = []
        for number, pair in enumerate(workload.files):
            self.maps.append({})
            for key, stack in _read(pair, slice(None)).items():
                path = workload.work / f"{key}-{number}.npy"
                np.save(path, np.ascontiguousarray(stack))
                # Copy-on-write, so that PyTorch takes a slice without a copy of its own.
                self.maps[-1][key] = np.asarray(np.load(path, "c"))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        patient, number = self.items[index]
        return {key: stack[number] for key, stack in self.maps[patient].items()}


def _one_each(workload: SliceWorkload) -> Any:
    from torch.utils.data import IterableDataset, get_worker_info

    class Patients(IterableDataset):
        def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
            worker: Any = get_worker_info()
            # Several epochs in one, so that the workers don't stand idle between them.
            for pair in workload.files[worker.id :: worker.num_workers] * EPOCHS:
                stacks = _read(pair, slice(workload.slices.start, workload.slices.stop))
                for number in np.random.permutation(len(workload.slices)):
                    yield {key: stack[number].copy() for key, stack in stacks.items()}

    return Patients()


def _monai(workload: SliceWorkload, name: str) -> Any:
    """MONAI's recipe for 2D from 3D: cached volumes under a `GridPatchDataset` and a buffer."""
    from monai import data, transforms

    keys = ["image", "mask"]
    slab = [slice(None), slice(None), slice(workload.slices.start, workload.slices.stop)]
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.SpatialCropd(keys, roi_slices=slab),  # deterministic, so only the slab is cached
    ]
    items = [dict(zip(keys, map(str, pair), strict=True)) for pair in workload.files]
    volumes: Any
    if name == RAM:
        volumes = data.CacheDataset(
            items, transforms.Compose(steps), progress=False, copy_cache=False
        )
    else:
        volumes = data.PersistentDataset(items, transforms.Compose(steps), workload.work / "monai")
    patches = data.GridPatchDataset(
        volumes,
        data.PatchIterd(keys, patch_size=(None, None, 1)),
        transforms.SqueezeDimd(keys, dim=-1),
        with_coordinates=False,
    )
    return data.ShuffleBuffer(patches, buffer_size=64)
