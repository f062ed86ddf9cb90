"""The one reader of stored volumes. Each format's own module gives a `Header`."""

import errno
import os
from pathlib import Path

import numpy as np

from tfpipe.errors import DataError, as_data_error
from tfpipe.imaging import dicom, itk, nifti, stacks, stores
from tfpipe.imaging.header import Header, check_held, check_type, four_axes, swapped
from tfpipe.imaging.ledger import open_ledger
from tfpipe.imaging.volume import Box, Fetch
from tfpipe.parallel import retrying_numpy_parse
from tfpipe.storage import PathLike, files, folders, handles
from tfpipe.storage.ranges import ArrayInFile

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
    if not folders.is_folder(path):
        return path.name.lower().endswith(_SUFFIXES) or dicom.is_dicom(path)
    if stores.is_store(path) or stacks.sections_in(path):
        return True
    return any(dicom.is_dicom(child.path) for child in folders.files_below(path))


def read_header(source: PathLike, *, z_first: bool = False, unfinished: bool = False) -> Header:
    """Raises `DataError` for a volume that can't be read, or whose layout is in doubt.

    Args:
        z_first: A `.npy` file, which doesn't name its axes, is z, y, x and not x, y, z.
        unfinished: Accept the output of a job that isn't done.
    """
    name = files.path_as_text(source)
    path = Path(name)
    with as_data_error(name):
        if "://" in name or stores.is_store(path):
            book = open_ledger(name)
            if not unfinished and book.get("job.json") and (missing := book.missing()):
                raise DataError(
                    f"{name} still lacks {len(missing):,} chunks. Finish its job first."
                )
            return stores.read_header(name)
        if not folders.exists(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if folders.is_folder(path):
            if series := dicom.series_files(path):
                return dicom.series_header(path, series)
            if sections := stacks.sections_in(path):
                return stacks.folder_header(path, sections)
            raise ValueError("there is no DICOM file, section or Zarr array in this folder")
        if path.suffix.lower() == ".npy":
            return _npy(path, z_first)
        if path.suffix.lower() in stacks.TIFFS:
            return stacks.tiff_header(path)
        if path.suffix.lower() in itk.SUFFIXES or dicom.is_dicom(path):
            return itk.file_header(path)
        return nifti.read_header(path)


def files_of(path: Path) -> list[Path]:
    """All files that the header at `path`, which is no folder, may depend on."""
    if path.suffix.lower() in itk.SUFFIXES:
        return [path, *itk.data_files(path)]
    return nifti.files_of(path)


def _npy(path: Path, z_first: bool) -> Header:
    with handles.open_file(path, buffer=4096) as file:
        npy = np.lib.format
        first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        start = file.tell()

        def parse() -> tuple[tuple[int, ...], bool, np.dtype]:
            file.seek(start)
            return read(file)

        sides, fortran, dtype = retrying_numpy_parse(parse)
        offset = file.tell()
    check_type(dtype)
    if z_first and len(sides) not in (3, 4):
        raise ValueError(f"its shape is {sides}, not (Z, Y, X) or (Z, Y, X, channels)")
    shape, sides = four_axes(sides), (*sides, 1, 1, 1)[: max(3, len(sides))]
    array = ArrayInFile.at(path, offset, sides[::-1] if fortran else sides, dtype)

    def fetch(box: Box) -> np.ndarray:
        own = (box if z_first else box[::-1]) + (slice(None),) * (len(sides) - 3)
        voxels = array[own[::-1]].T if fortran else array[own]
        voxels = voxels.reshape(four_axes(voxels.shape), order="F")
        return voxels if z_first else voxels.swapaxes(0, 2)

    return Header(path, swapped(shape) if z_first else shape, (path,), lambda: fetch)


def opened(header: Header) -> Fetch:
    """`header.open()`, with `DataError` for every fault, and for files that have changed."""
    with as_data_error(header.name):
        try:
            fetch = header.open()
        finally:
            header.check_unchanged()

    def checked(box: Box) -> np.ndarray:
        with as_data_error(header.name):
            try:
                voxels = fetch(box)
                return np.require(voxels, voxels.dtype.newbyteorder("="), ["W", "E"])
            finally:
                if not header.whole:
                    header.check_unchanged(box[0])

    return checked


def read_voxels(header: Header, planes: np.ndarray | None = None) -> np.ndarray:
    """The values as `(x, y, z, channels)`; only those ascending `planes` of z, if any are given."""
    x, y, z, channels = header.shape
    first, stop = (0, z) if planes is None else (int(planes[0]), int(planes[-1]) + 1)
    with as_data_error(header.name):
        check_held((x, y, stop - first, channels))
    voxels = opened(header)((slice(first, stop), slice(0, y), slice(0, x)))
    return (voxels if planes is None else voxels[planes - first]).swapaxes(0, 2)
