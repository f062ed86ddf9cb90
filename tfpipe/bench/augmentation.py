"""Augmented patches and slices of scans, beside nnU-Net's, batchgenerators' and MONAI's.

Each way's process imports this module, so it must not import TensorFlow.
"""

import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfpipe
from tfpipe import transforms as T
from tfpipe import volumes
from tfpipe.bench import measure, scans
from tfpipe.bench.report import Report
from tfpipe.errors import import_extra
from tfpipe.timing import rates

_PATCHES = 2  # in a batch, as nnU-Net plans it
_SLICES = 32
_FOREGROUND = 0.33
_LEVELS = (2, 4, 8)  # of deep supervision
_DEGREES = 30
_WARM_UP = 24  # batches

Batches = Iterator[Any]


@dataclass(frozen=True)
class Workload:
    """z-scored scans with their masks."""

    patients: scans.Patients
    side: int
    work: Path

    def patches(self) -> tfpipe.Pipeline:
        return tfpipe.from_patches(
            self.patients,
            self.side,
            foreground=_FOREGROUND,
            normalize="zscore",
            global_batch_size=_PATCHES,
            cache_dir=self.work / "cache",
        )

    def slices(self) -> tfpipe.Pipeline:
        return tfpipe.from_volumes(
            self.patients, None, self.work / "cache", normalize="zscore", global_batch_size=_SLICES
        )

    def in_memory(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each patient's image and mask, with the channel first."""
        nibabel = import_extra("nibabel", "bench")
        loaded = []
        for paths in self.patients.values():
            image, mask = (np.asarray(nibabel.load(paths[k]).dataobj)[None] for k in paths)
            image = (image - image.mean()) / image.std()
            loaded.append((image.astype(np.float32, "C"), mask.astype(np.int16, "C")))
        return loaded


def _plain(workload: Workload) -> Batches:
    return workload.patches().batches(None)


def _rotated(workload: Workload) -> Batches:
    return workload.patches().transform(T.Affine(_DEGREES, (1 / 1.4, 1 / 0.7))).batches(None)


def _recipe(workload: Workload) -> Batches:
    return workload.patches().transform(*T.nnunet(), T.DeepSupervision(_LEVELS)).batches(None)


def _slices(workload: Workload) -> Batches:
    return workload.slices().random_map(volumes.augment(flip=0.5)).batches(None)


def _torch() -> Any:
    torch = import_extra("torch", "bench")
    torch.set_num_threads(1)  # idle threads would spin
    return torch


def _spatial_transform(workload: Workload) -> Batches:
    """It gets only the patch's own voxels, from memory, so its corners are empty."""
    torch = _torch()
    spatial = importlib.import_module("batchgeneratorsv2.transforms.spatial.spatial")
    size = (workload.side,) * 3
    angles = math.radians(-_DEGREES), math.radians(_DEGREES)
    transform = spatial.SpatialTransform(
        size,
        patch_center_dist_from_border=0,
        random_crop=False,
        p_rotation=1,
        rotation=angles,
        p_scaling=1,
        scaling=(0.7, 1.4),
        p_synchronize_scaling_across_axes=1,
        mode_seg="nearest",
    )
    loaded = workload.in_memory()
    random = np.random.default_rng(0)

    def patch() -> dict[str, Any]:
        image, mask = loaded[random.integers(len(loaded))]
        corner = random.integers(np.subtract(image.shape[1:], size) + 1)
        box = (slice(None), *map(slice, corner, corner + size))
        return transform(image=torch.tensor(image[box]), segmentation=torch.tensor(mask[box]))

    while True:
        yield torch.utils.data.default_collate([patch() for _ in range(_PATCHES)])


def _nnunet(workload: Workload) -> Batches:
    """Its loader in this process, so that it pays nothing for handing batches over."""
    _torch()

    def of_nnunet(module: str, name: str) -> Any:
        return getattr(importlib.import_module(f"nnunetv2.{module}"), name)

    dataset = of_nnunet("training.dataloading.nnunet_dataset", "nnUNetDatasetBlosc2")
    blocks_for = of_nnunet("training.dataloading.nnunet_dataset", "comp_blosc2_params")
    preprocessor = of_nnunet(
        "preprocessing.preprocessors.default_preprocessor", "DefaultPreprocessor"
    )
    size = (workload.side,) * 3
    folder = workload.work / "nnunet"
    folder.mkdir()
    for name, (image, mask) in zip(workload.patients, workload.in_memory(), strict=True):
        blocks, chunks = blocks_for(image.shape, size, image.itemsize)
        mask_blocks, mask_chunks = blocks_for(mask.shape, size, mask.itemsize)
        about = {"class_locations": preprocessor._sample_foreground_locations(mask, [1])}
        layout = chunks, blocks, mask_chunks, mask_blocks
        dataset.save_case(image, mask, about, str(folder / name), *layout)

    angles = math.radians(-_DEGREES), math.radians(_DEGREES)
    trainer = of_nnunet("training.nnUNetTrainer.nnUNetTrainer", "nnUNetTrainer")
    scales = [[1 / factor] * 3 for factor in (1, *_LEVELS)]
    transforms = trainer.get_training_transforms(size, angles, scales, (0, 1, 2), False)
    enlarged = of_nnunet("training.data_augmentation.compute_initial_patch_size", "get_patch_size")
    labels = of_nnunet("utilities.label_handling.label_handling", "LabelManager")
    loader = of_nnunet("training.dataloading.data_loader", "nnUNetDataLoader")(
        dataset(str(folder)),
        _PATCHES,
        enlarged(size, angles, angles, angles, (0.85, 1.25)),
        size,
        labels({"background": 0, "lesion": 1}, None),
        _FOREGROUND,
        transforms=transforms,
    )
    while True:
        yield next(loader)


def _monai(workload: Workload) -> Batches:
    """The slices are in memory. It keeps no metadata, and caches its grid."""
    torch = _torch()
    data, steps = (import_extra(f"monai.{part}", "bench") for part in ("data", "transforms"))
    data.set_track_meta(False)
    items = [
        {"image": torch.tensor(image[..., z]), "mask": torch.tensor(mask[..., z]).float()}
        for image, mask in workload.in_memory()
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
    dataset = data.Dataset(items, steps.Compose(chain))
    loader = torch.utils.data.DataLoader(dataset, _SLICES, shuffle=True, drop_last=True)
    while True:
        yield from loader


_PLAIN = "Patches without steps"
_ROTATED = "`Affine`"
_SPATIAL = "batchgeneratorsv2's `SpatialTransform`"
_RECIPE = "`T.nnunet()`"
_NNUNET = "nnU-Net's loader"
_AUGMENT = "Slices with `augment`"
_MONAI = "Slices with MONAI"
# Each way's batches, their rows, and the package that it needs.
_WAYS: dict[str, tuple[Callable[[Workload], Batches], int, str]] = {
    _PLAIN: (_plain, _PATCHES, "tfpipe"),
    _ROTATED: (_rotated, _PATCHES, "tfpipe"),
    _SPATIAL: (_spatial_transform, _PATCHES, "batchgeneratorsv2"),
    _RECIPE: (_recipe, _PATCHES, "tfpipe"),
    _NNUNET: (_nnunet, _PATCHES, "nnunetv2"),
    _AUGMENT: (_slices, _SLICES, "tfpipe"),
    _MONAI: (_monai, _SLICES, "monai"),
}
_GOALS = [(_ROTATED, _SPATIAL, 4), (_RECIPE, _NNUNET, 5), (_AUGMENT, _MONAI, 5)]


def run(work: Path, data: Path | None, quick: bool) -> Report:
    count, side, seconds, rounds = (2, 8, 0.05, 1) if quick else (12, 96, 12.0, 5)
    pairs = scans.pairs(work, data, quick)
    workload = Workload(scans.copies(pairs, work, count), side, work)
    report = Report(
        "augmentation",
        f"{count} patients (copies of {len(pairs)} {'real' if data else 'synthetic'} pairs), "
        f"{_PATCHES} patches of {side}³ or {_SLICES} slices in a batch, {rounds} rounds of "
        f"{seconds:g} s",
    )
    with ExitStack() as stack:
        ways = {}
        for name, (*_, package) in _WAYS.items():
            if importlib.util.find_spec(package):
                call = stack.enter_context(measure.fresh_process(here=quick))
                call(start, name, workload, 1 if quick else _WARM_UP)
                stack.callback(call, stop, name)
                ways[name] = partial(call, figures, name, seconds)
        per_cpu_second, per_second, peaks = measure.medians_of_figures(ways, rounds)
    report.add("Way", "Examples/CPU second", per_cpu_second)
    report.add("Way", "Examples/s", per_second)
    report.add("Way", "Peak MiB", peaks)
    for ours, peer, goal in _GOALS:
        if peer in ways:
            ratio = per_cpu_second[ours] / per_cpu_second[peer]
            report.at_least(goal, f"{ours} ÷ {peer}, per CPU second", ratio)
    return report


_running: dict[str, Any] = {}  # the batches of this process's ways


def start(name: str, workload: Workload, warm_up: int) -> None:
    """Builds the caches and compiles, none of which is timed."""
    _running[name] = _WAYS[name][0](workload)
    measure.drain(itertools.islice(_running[name], warm_up))


def figures(name: str, seconds: float) -> tuple[float, float, float]:
    """Examples for each CPU second and each second, and the peak MiB."""
    with measure.sampled(measure.memory, 0.1) as used:
        # The warm-up uses up what was read ahead while the other ways ran.
        per_second, per_cpu_second = rates(_running[name], _WAYS[name][1], seconds, 4)
    return per_cpu_second, per_second, max(used)


def stop(name: str) -> None:
    _running.pop(name).close()
