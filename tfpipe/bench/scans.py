"""The patients that the benchmarks of slices and patches read."""

import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfpipe.errors import DataError, import_extra

Pair = tuple[Path, Path]  # an image and its mask
Patients = dict[str, dict[str, Path]]


def pairs(work: Path, data: Path | None, quick: bool) -> list[Pair]:
    """`data` has a folder for each patient, with FLAIR.nii.gz and GOLD_STANDARD.nii.gz."""
    if not data:
        return [synthetic(work, (8, 8, 40) if quick else (182, 218, 182))]
    images = sorted(data.glob("*/FLAIR.nii.gz"))
    if not images:
        raise DataError(f"{data} needs patient folders with FLAIR.nii.gz and GOLD_STANDARD.nii.gz.")
    return [(image, image.with_name("GOLD_STANDARD.nii.gz")) for image in images]


def synthetic(work: Path, shape: tuple[int, int, int]) -> Pair:
    nibabel = import_extra("nibabel", "bench")
    radius = sum(np.square(axis) for axis in np.ix_(*(np.linspace(-1, 1, n) for n in shape)))
    image = np.random.default_rng(0).integers(4096, size=shape).astype(np.float32) * (radius < 0.6)
    pair = work / "image.nii.gz", work / "mask.nii.gz"
    for voxels, path in zip((image, np.asarray(radius < 0.1, np.uint8)), pair, strict=True):
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)
    return pair


def copies(originals: list[Pair], work: Path, count: int) -> Patients:
    patients = {}
    for number, pair in zip(range(count), itertools.cycle(originals)):
        patients[f"P{number}"] = {key: work / f"{key}-{number}.nii.gz" for key in ("image", "mask")}
        for source, path in zip(pair, patients[f"P{number}"].values(), strict=True):
            shutil.copyfile(source, path)
    return patients


def z_scored(patients: Patients) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each patient's image and mask, with the channel first."""
    nibabel = import_extra("nibabel", "bench")
    for paths in patients.values():
        image, mask = (np.asarray(nibabel.load(path).dataobj)[None] for path in paths.values())
        image = (image - image.mean()) / image.std()
        yield image.astype(np.float32, "C"), mask.astype(np.int16, "C")


def drop_from_memory(folder: Path) -> None:
    """Drops the files from the page cache. What was just written is faster to map than later."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
