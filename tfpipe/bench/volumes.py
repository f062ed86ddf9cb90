"""Slices of 3D scans: `from_volumes` beside PyTorch's and MONAI's loaders.

The peers' process imports this module, so it must not import TensorFlow.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfpipe
from tfpipe import timing, volumes
from tfpipe.bench import measure, peers, scans
from tfpipe.bench.report import Report
from tfpipe.bench.scans import Patients
from tfpipe.errors import import_extra

SLICES = 32
_BATCHES = (16, 64)  # to try
_OURS = "tfpipe"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    count, seconds, rounds = (2, 0.02, 1) if quick else (24, 1.5, 5)
    pairs = scans.pairs(work, data, quick)
    depth = import_extra("nibabel", "bench").load(pairs[0][0]).shape[2]
    slices = range((depth - SLICES) // 2, (depth + SLICES) // 2)
    patients = scans.copies(pairs, work, count)
    report = Report(
        "volumes",
        f"{count} patients (copies of {len(pairs)} {'real' if data else 'synthetic'} ones), "
        f"{SLICES} slices each, {rounds} rounds",
    )

    def ours(cache_dir: Path | None, as_numpy: bool, workers: int, batch: int) -> float:
        pipeline = tfpipe.from_volumes(
            patients, slices, cache_dir, global_batch_size=batch, workers=workers
        )
        batches = pipeline.batches(None) if as_numpy else pipeline.dataset()
        return _after_an_epoch(batches, count, batch, seconds)

    def compare(table: str, ways: dict[str, tuple[Callable[..., float], tuple[int, ...]]]) -> None:
        """Each way comes with the numbers of workers to try."""
        best = {}
        for name, (way, counts) in ways.items():
            settings = list(itertools.product(counts, _BATCHES))
            workers, batch = measure.fastest(way, settings[-1:] if quick else settings)
            best[f"{name} (workers: {workers}, batch {batch})"] = partial(way, workers, batch)
        rates = measure.medians(best, rounds)
        report.compare(table, "Slices/s", rates)
        first, *_, last = rates.values()
        report.at_least(1, f"{table}: tfpipe ÷ the DataLoader", first / last)

    with measure.fresh_process() as call:
        one_each = partial(call, _one_worker_each, patients, slices, seconds)
        compare(
            "Without a cache",
            {
                _OURS: (partial(ours, None, False), (2,)),
                "A DataLoader whose workers take a patient each": (one_each, (2,)),
            },
        )
        mapped = partial(call, _mapped, _saved_by_slice(patients, work), slices, seconds)
        compare(
            "With a cache",
            {
                _OURS: (partial(ours, work / "cache", False), (1, 2)),
                "tfpipe, `batches()`": (partial(ours, work / "cache", True), (1, 2)),
                "A DataLoader over memory maps": (mapped, (0, 2)),
            },
        )
        few = dict(itertools.islice(patients.items(), len(pairs) + 1))
        ways = {
            _OURS: partial(_augmented, few, work / "cache", seconds),
            "MONAI": partial(call, _augmented_by_monai, few, seconds),
        }
        rates = measure.medians(ways, min(rounds, 3))
    report.compare("Augmented", "Slices/CPU second", rates)
    report.at_least(5, "Augmented: tfpipe ÷ MONAI", rates[_OURS] / rates["MONAI"])
    return report


def _after_an_epoch(batches: Any, patients: int, batch: int, seconds: float) -> float:
    """Slices a second. The first epoch starts the workers, and isn't timed."""
    return timing.rate(batches, batch, seconds, warm_up=patients * SLICES // batch)


def _read(paths: dict[str, Path], slices: slice) -> dict[str, np.ndarray]:
    """`(slices, 1, X, Y)`. Slicing `dataobj` inflates a file only as far as the last slice."""
    nibabel = import_extra("nibabel", "bench")
    image, mask = (
        nibabel.load(path).dataobj[:, :, slices].transpose(2, 0, 1) for path in paths.values()
    )
    return {"image": np.asarray(image[:, None], "f4"), "mask": np.asarray(mask[:, None], "u1")}


def _one_worker_each(
    patients: Patients, slices: range, seconds: float, workers: int, batch: int
) -> float:
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Slices(IterableDataset):
        def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
            worker: Any = get_worker_info()
            for paths in itertools.cycle(list(patients.values())[worker.id :: workers]):
                stacks = _read(paths, slice(slices.start, slices.stop))
                for number in np.random.permutation(len(slices)):
                    yield {key: stack[number].copy() for key, stack in stacks.items()}

    loader = DataLoader(Slices(), batch, **peers.worker_options(workers))
    return _after_an_epoch(loader, len(patients), batch, seconds)


def _saved_by_slice(patients: Patients, work: Path) -> Patients:
    """Each scan as a `.npy` file, whose first axis is the slices'."""
    saved: Patients = {}
    for name, paths in patients.items():
        saved[name] = {key: work / f"{name}-{key}.npy" for key in paths}
        for key, stack in _read(paths, slice(None)).items():
            np.save(saved[name][key], np.ascontiguousarray(stack))
    return saved


class _Maps:
    def __init__(self, saved: Patients, slices: range) -> None:
        # Copy-on-write, so that PyTorch takes a slice without a copy of its own.
        maps = [
            {key: np.asarray(np.load(path, "c")) for key, path in paths.items()}
            for paths in saved.values()
        ]
        self.items = list(itertools.product(maps, slices))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        stacks, number = self.items[index]
        return {key: stack[number] for key, stack in stacks.items()}


def _mapped(saved: Patients, slices: range, seconds: float, workers: int, batch: int) -> float:
    loader = peers.endless_loader(_Maps(saved, slices), batch, workers)
    return _after_an_epoch(loader, len(saved), batch, seconds)


def _augmented(patients: Patients, cache_dir: Path, seconds: float) -> float:
    data = tfpipe.from_volumes(
        patients, None, cache_dir, normalize="zscore", global_batch_size=SLICES
    )
    batches = data.random_map(volumes.augment(flip=0.5)).batches(None)
    return timing.rates(batches, SLICES, seconds, warm_up=24)[1]


def _augmented_by_monai(patients: Patients, seconds: float) -> float:
    return timing.rates(_monai(patients, SLICES), SLICES, seconds, warm_up=2)[1]


def _monai(patients: scans.Patients, batch: int) -> Iterator[Any]:
    """The slices are in memory. It keeps no metadata, and caches its grid."""
    torch = peers.torch_on_one_thread()
    data, steps = (import_extra(f"monai.{part}", "bench") for part in ("data", "transforms"))
    data.set_track_meta(False)
    items = [
        {"image": torch.tensor(image[..., z]), "mask": torch.tensor(mask[..., z]).float()}
        for image, mask in scans.z_scored(patients)
        for z in range(image.shape[3])
    ]
    keys = ["image", "mask"]
    chain = [
        steps.RandFlipd(keys, 0.5, spatial_axis=0),
        steps.RandAffined(
            keys,
            items[0]["image"].shape[1:],
            prob=1,
            rotate_range=math.radians(15),
            scale_range=(0.1, 0.1),
            mode=("bilinear", "nearest"),
            padding_mode="zeros",
            cache_grid=True,
        ),
        steps.RandScaleIntensityd("image", 0.1, prob=1),
        steps.RandStdShiftIntensityd("image", 0.1, prob=1),
    ]
    return peers.endless_loader(data.Dataset(items, steps.Compose(chain)), batch)
