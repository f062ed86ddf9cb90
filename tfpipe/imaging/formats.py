"""The one reader of stored volumes. Each format's own module gives a `Header`."""

import os
from functools import partial
from pathlib import Path

import numpy as np

from tfpipe.errors import DataError, reading
from tfpipe.imaging import itk, nifti, stacks, stores
from tfpipe.imaging.header import Header, check_held, check_type, four_axes, swapped
from tfpipe.imaging.ledger import open_ledger
from tfpipe.imaging.volume import Box, Fetch
from tfpipe.parallel import parsing_safely
from tfpipe.storage import files
from tfpipe.storage.cache import PathLike

_SUFFIXES = (
    ".nii",
    ".nii.gz",
    ".hdr",
    ".img",
    ".mgz",
    ".mgh",
    ".npy",
    ".zarr",
    *stacks.TIFFS,
    *itk.SUFFIXES,
)


def recognises(path: Path) -> bool:
    """Whether this looks like one volume. No header is read."""
    if not path.is_dir():
        return path.name.lower().endswith(_SUFFIXES) or itk.is_dicom(path)
    return stores.is_store(path) or bool(stacks.sections_in(path)) or any(itk.dicom_files(path))


def read_header(source: PathLike, *, z_first: bool = False, unfinished: bool = False) -> Header:
    """Raises `DataError` for a volume that can't be read, or whose layout is in doubt.

    Args:
        z_first: A `.npy` file, which doesn't name its axes, is z, y, x and not x, y, z.
        unfinished: Accept the output of a job that isn't done.
    """
    name = files.named(source)
    path = Path(name)
    with reading(name):
        if "://" in name or stores.is_store(path):
            book = open_ledger(name)
            if not unfinished and book.get("job.json") and (missing := book.missing()):
                raise DataError(
                    f"{name} still lacks {len(missing):,} chunks. Finish its job first."
                )
            return stores.read_header(name)
        os.stat(path)
        if path.is_dir():
            if series := sorted(itk.dicom_files(path)):
                return itk.series_header(path, series)
            if sections := stacks.sections_in(path):
                return stacks.folder_header(path, sections)
            raise ValueError("there is no DICOM file, section or Zarr array in this folder")
        if path.suffix.lower() == ".npy":
            return _npy(path, z_first)
        if path.suffix.lower() in stacks.TIFFS:
            return stacks.tiff_header(path)
        if path.suffix.lower() in itk.SUFFIXES or itk.is_dicom(path):
            return itk.file_header(path)
        return nifti.read_header(path)


def _npy(path: Path, z_first: bool) -> Header:
    mapped = partial(parsing_safely, lambda: np.load(path, mmap_mode="r"))
    array = mapped()
    check_type(array.dtype)
    if z_first and array.ndim not in (3, 4):
        raise ValueError(f"its shape is {array.shape}, not (Z, Y, X) or (Z, Y, X, channels)")
    shape = four_axes(array.shape)

    def fetch(box: Box) -> np.ndarray:
        voxels = mapped().reshape(shape, order="F")
        return (voxels if z_first else voxels.swapaxes(0, 2))[box]

    return Header(path, swapped(shape) if z_first else shape, (path,), lambda: fetch)


def opened(header: Header) -> Fetch:
    """`header.open()`, with `DataError` for every fault, and for files that have changed."""
    with reading(header.name):
        try:
            fetch = header.open()
        finally:
            header.check_unchanged()

    def checked(box: Box) -> np.ndarray:
        with reading(header.name):
            try:
                voxels = fetch(box)
                # A mapped file is read-only. It is copied here, before the check.
                return np.require(voxels, voxels.dtype.newbyteorder("="), ["W", "E"])
            finally:
                if not header.whole:
                    header.check_unchanged(box[0])

    return checked


def read_voxels(header: Header, planes: np.ndarray | None = None) -> np.ndarray:
    """The values as `(x, y, z, channels)`; only those ascending `planes` of z, if any are given."""
    x, y, z, channels = header.shape
    first, stop = (0, z) if planes is None else (int(planes[0]), int(planes[-1]) + 1)
    with reading(header.name):
        check_held((x, y, stop - first, channels))
    voxels = opened(header)((slice(first, stop), slice(0, y), slice(0, x)))
    return (voxels if planes is None else voxels[planes - first]).swapaxes(0, 2)
