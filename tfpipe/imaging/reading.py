"""Opening arrays, NIfTI files, image stacks and chunked stores as `Volume`s."""

import functools
import math
import os
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from tfpipe.errors import DataError, UsageError, import_extra, reading
from tfpipe.imaging import stores
from tfpipe.imaging.ledger import open_ledger
from tfpipe.imaging.volume import Box, Volume, describe
from tfpipe.storage import cache

MAX_HELD = 2**31  # values in what can only be decoded whole
_PLANE_BYTES = 2**28  # of decoded sections that are kept for the next chunk
_IMAGES = (".png", ".tif", ".tiff")


def open_volume(
    source: Any, *, voxel_size: Sequence[float] | None = None, unfinished: bool = False
) -> Volume:
    """An array, `.npy`, NIfTI, a TIFF, a folder of PNG or TIFF sections, Zarr or precomputed.

    Args:
        voxel_size: Nanometres along z, y and x, in place of the source's own.
        unfinished: Accept the output of a job that isn't done, whose missing chunks read as 0.
    """
    if isinstance(source, Volume):
        volume = source
    elif isinstance(source, str | os.PathLike):
        volume = _guarded(os.fspath(source), unfinished)
    else:
        volume = _array(source if hasattr(source, "shape") else np.asarray(source), "The array")
    if min(volume.shape) < 1 or volume.dtype.kind not in "biuf":
        raise DataError(f"A volume of {volume.dtype} {volume.shape} holds no numbers.")
    if voxel_size is None:
        return volume
    if np.shape(voxel_size) != (3,) or not all(size > 0 for size in voxel_size):
        raise UsageError(f"voxel_size is three lengths, for z, y and x; not {voxel_size!r}.")
    return replace(volume, voxel_size=tuple(map(float, voxel_size)), affine=None)


def _guarded(name: str, unfinished: bool) -> Volume:
    with reading(name):
        volume = _open(name, unfinished)

    def fetch(box: Box) -> np.ndarray:
        with reading(f"{name} at {describe(box)}"):
            return volume.fetch(box)

    return replace(volume, fetch=fetch)


def _open(name: str, unfinished: bool) -> Volume:
    path = Path(name)
    if "://" not in name:
        if not path.exists():
            raise DataError(f"{name} doesn't exist. Check the path.")
        if path.suffix.lower() == ".npy":
            return _array(np.load(path, mmap_mode="r"), name, _mark([path]))
        if name.lower().endswith((".nii", ".nii.gz")):
            return _nifti(path)
        if path.suffix.lower() in (".tif", ".tiff"):
            return _tiff(path)
        sections = [p for p in path.glob("[!.]*") if p.suffix.lower() in _IMAGES]
        if sections and not any((path / key).exists() for key in stores.DRIVERS):
            return _stack(path, sections)
    book = open_ledger(name)
    if not unfinished and book.get("job.json") and (missing := book.missing()):
        raise DataError(f"{name} still lacks {len(missing):,} chunks. Finish its job first.")
    return stores.read(name)


def _mark(files: list[Path]) -> str:
    return cache.digest([[path.name, *cache.stamp(path)[:2]] for path in files])


def _array(array: Any, name: str, mark: str | None = None) -> Volume:
    if len(array.shape) not in (3, 4):
        raise DataError(
            f"{name} has the shape {array.shape}, not (Z, Y, X) or (Z, Y, X, channels)."
        )
    shape = (*map(int, array.shape), 1)[:4]
    sample = np.asarray(array[tuple(slice(n // 2, n // 2 + 16) for n in shape[:3])])
    dtype = sample.dtype.newbyteorder("=")

    def fetch(box: Box) -> np.ndarray:
        block = np.asarray(array[box], dtype)
        return block if block.ndim == 4 else block[..., None]

    mark = mark or str(zlib.crc32(sample.tobytes()))
    return Volume(shape, dtype, fetch, ({"step": "read", "shape": shape, "source": mark},))


def _nifti(path: Path) -> Volume:
    image = import_extra("nibabel", "chunks").load(path)
    if not 3 <= image.ndim <= 4:
        raise DataError(f"{path} has the shape {image.shape}, and a volume has 3 or 4 axes.")
    if path.suffix.lower() == ".gz":  # there is no seeking in gzip, so it is held in memory
        _check_held(path, image.shape)
    voxels = np.asanyarray(image.dataobj) if path.suffix.lower() == ".gz" else image.dataobj
    shape, dtype = (
        (*image.shape[2::-1], *image.shape[3:], 1)[:4],
        voxels[:1, :1, :1].dtype.newbyteorder("="),
    )

    def fetch(box: Box) -> np.ndarray:
        block = np.asarray(voxels[box[::-1]], dtype)
        return block.reshape(*block.shape[:3], -1).transpose(2, 1, 0, 3)

    unit = {"meter": 1e9, "micron": 1e3}.get(image.header.get_xyzt_units()[0], 1e6)
    size = tuple(float(f"{zoom * unit:.6g}") for zoom in image.header.get_zooms()[2::-1])
    affine = np.diag([unit / 1e6] * 3 + [1]) @ image.affine
    about = {"step": "read", "shape": shape, "source": _mark([path])}
    return Volume(shape, dtype, fetch, (about,), size, affine=affine)


def _tiff(path: Path) -> Volume:
    tifffile = import_extra("tifffile", "chunks")
    with tifffile.TiffFile(path) as file:
        series, pages = file.series[0], len(file.pages)
        if series.dataoffset is not None and series.axes[1:] in ("YX", "YXS"):
            return _array(tifffile.memmap(path, mode="r"), str(path), _mark([path]))
        if len(series.axes.rstrip("S")) > 3:
            raise DataError(f"{path} has the axes {series.axes}. Save one channel and time point.")
    return _planes(str(path), pages, lambda z: _tiff_page(path, z), _mark([path]))


def _tiff_page(path: Path, number: int | None) -> np.ndarray:
    with import_extra("tifffile", "chunks").TiffFile(path) as file:
        if number is None and len(file.pages) > 1:
            raise DataError(f"{path} has several pages, but a section has one.")
        page = file.pages[number or 0]
        _check_held(path, page.shape)
        return page.asarray()


def _check_held(path: Path, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_HELD:
        raise DataError(f"{path} is {shape}, above the limit of {MAX_HELD:,} values. Use Zarr.")


def _stack(folder: Path, sections: list[Path]) -> Volume:
    numbers = {path: [int(n) for n in re.findall(r"[0-9]+", path.stem)] for path in sections}
    sections.sort(key=lambda path: (numbers[path], path.name))
    if len({re.sub(r"[0-9]+", "", path.name) for path in sections}) > 1:
        raise DataError(f"The images in {folder} aren't named alike. Keep only the sections there.")
    if len(sections) > 1:
        steps = np.diff([numbers[path] for path in sections], axis=0)
        for at in np.flatnonzero(
            (steps != steps[np.abs(steps).sum(axis=1).argmin()]).any(axis=1) | ~steps.any(axis=1)
        ):
            raise DataError(
                f"In {folder}, {sections[at + 1].name} follows {sections[at].name}. A section is "
                "missing or doubled: supply it, or number them anew."
            )

    def plane(z: int) -> np.ndarray:
        if sections[z].suffix.lower() != ".png":
            return _tiff_page(sections[z], None)
        # Not `Image.open`, whose limit on pixels is below the size of many sections.
        with PngImageFile(sections[z]) as image:
            _check_held(sections[z], image.size)
            return np.asarray(image)

    return _planes(str(folder), len(sections), plane, _mark(sections))


def _planes(name: str, depth: int, plane: Callable[[int], np.ndarray], mark: str) -> Volume:
    first = np.atleast_3d(plane(0))
    plane = functools.lru_cache(max(1, _PLANE_BYTES // first.nbytes))(plane)

    def part(z: int, box: Box) -> np.ndarray:
        section = np.atleast_3d(plane(z))
        if (section.shape, section.dtype) != (first.shape, first.dtype):
            raise DataError(
                f"Section {z} of {name} is {section.dtype} {section.shape}, and the first "
                f"{first.dtype} {first.shape}. Make them alike."
            )
        return section[box[1:]].copy()

    def fetch(box: Box) -> np.ndarray:
        return np.stack([part(z, box) for z in range(box[0].start, box[0].stop)])

    shape = (depth, *first.shape)
    return Volume(shape, first.dtype, fetch, ({"step": "read", "shape": shape, "source": mark},))
