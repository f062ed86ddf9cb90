"""nnU-Net's training patches, from tfpipe and from nnU-Net's own loader."""

import importlib
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tfpipe import Pipeline, from_patches
from tfpipe import transforms as T
from tfpipe.bench import scans
from tfpipe.bench.jobs import Job, Peer
from tfpipe.bench.peers import torch_on_one_thread

_FOREGROUND = 0.33
_LEVELS = (2, 4, 8)  # of deep supervision
_ANGLES = math.radians(-30), math.radians(30)


def job(work: Path, data: Path | None, quick: bool) -> Job:
    count, side = (2, 8) if quick else (12, 128)
    pairs = scans.pairs(work, data, quick)
    patients = scans.copies(pairs, work, count)
    pipeline = partial(_pipeline, patients, side, cache_dir=work / "cache")
    pipeline(global_batch_size=1)
    scans.drop_from_memory(work / "cache")
    return Job(
        title="nnU-Net's patches",
        about=f"patches of {side}³ from {count} patients (copies of {len(pairs)} "
        f"{'real' if data else 'synthetic'} ones)",
        rate=7 / 0.323,  # MLPerf Storage's 3D U-Net on an H100
        batch=2,  # as nnU-Net plans it
        seconds=8,
        storage=work / "cache",
        pipeline=pipeline,
        peers=[
            Peer(
                "nnU-Net's loader",
                partial(_own_loader, patients, (side,) * 3, work / "nnunet"),
                ["nnunetv2"],
                goal=5,
            )
        ],
    )


def _pipeline(patients: scans.Patients, side: int, **options: Any) -> Pipeline:
    patches = from_patches(patients, side, foreground=_FOREGROUND, normalize="zscore", **options)
    return patches.transform(*T.nnunet(), T.DeepSupervision(_LEVELS))


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"nnunetv2.{module}"), name)


def _own_loader(
    patients: scans.Patients, size: tuple[int, ...], folder: Path, batch: int
) -> Iterator[Any]:
    """In this process, so that it pays nothing for handing batches over."""
    torch_on_one_thread()
    dataset = _imported("training.dataloading.nnunet_dataset", "nnUNetDatasetBlosc2")
    if not folder.exists():
        _preprocess(dataset, patients, size, folder)
    trainer = _imported("training.nnUNetTrainer.nnUNetTrainer", "nnUNetTrainer")
    scales = [[1 / factor] * 3 for factor in (1, *_LEVELS)]
    enlarged = _imported("training.data_augmentation.compute_initial_patch_size", "get_patch_size")
    labels = _imported("utilities.label_handling.label_handling", "LabelManager")
    loader = _imported("training.dataloading.data_loader", "nnUNetDataLoader")(
        dataset(str(folder)),
        batch,
        enlarged(size, _ANGLES, _ANGLES, _ANGLES, (0.85, 1.25)),
        size,
        labels({"background": 0, "lesion": 1}, None),
        _FOREGROUND,
        transforms=trainer.get_training_transforms(size, _ANGLES, scales, (0, 1, 2), False),
    )
    while True:
        yield next(loader)


def _preprocess(
    dataset: Any, patients: scans.Patients, size: tuple[int, ...], folder: Path
) -> None:
    """Writes nnU-Net's own files."""
    blocks_for = _imported("training.dataloading.nnunet_dataset", "comp_blosc2_params")
    preprocessor = _imported(
        "preprocessing.preprocessors.default_preprocessor", "DefaultPreprocessor"
    )
    folder.mkdir()
    for name, (image, mask) in zip(patients, scans.z_scored(patients), strict=True):
        blocks, chunks = blocks_for(image.shape, size, image.itemsize)
        mask_blocks, mask_chunks = blocks_for(mask.shape, size, mask.itemsize)
        about = {"class_locations": preprocessor._sample_foreground_locations(mask, [1])}
        layout = chunks, blocks, mask_chunks, mask_blocks
        dataset.save_case(image, mask, about, str(folder / name), *layout)
