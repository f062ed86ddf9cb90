"""The one reader of arrays and stored volumes. Each format's own module gives a `Header`."""

import errno
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError, as_data_error
from tfpipe.imaging import dicom, itk, nifti, stacks, stores
from tfpipe.imaging.header import Header, check_held, check_type, four_axes, reversed_sides
from tfpipe.imaging.volume import Box, Fetch, Volume
from tfpipe.storage import PathLike, files, folders, handles, identity, serialization
from tfpipe.storage.ranges import ArrayInFile


def open_volume(
    source: Any, *, voxel_size: Sequence[float] | None = None, unfinished: bool = False
) -> Volume:
    """Returns a `Volume` for an array or a path, whose voxels are read on demand.

    An array is `(Z, Y, X)` or `(Z, Y, X, channels)`. A path is NIfTI, DICOM, NRRD, MHA, `.npy`,
    TIFF, a folder of sections, Zarr or precomputed. A source that is missing or unreadable raises
    `DataError`.

    - `voxel_size` is in nanometres along z, y and x, and replaces the source's own geometry.
    - `unfinished=True` accepts the output of a job that isn't done. Its missing chunks read as 0.
    """
    if isinstance(source, Volume):
        volume = source
    elif isinstance(source, str | os.PathLike):
        if "://" not in files.path_as_text(source) and not folders.exists(source):
            raise DataError(f"{source} doesn't exist. Check the path.")
        header = read_header(source, z_first=True, unfinished=unfinished)
        fetch = checked_fetch(header)
        volume = on_grid_of(header, fetch, fetch((slice(0, 1),) * 3).dtype, header.shape[3])
        volume = replace(volume, labels=header.labels)
    else:
        volume = _of_array(source if hasattr(source, "shape") else np.asarray(source))
    if min(volume.shape) < 1 or volume.dtype.kind not in "biuf":
        raise DataError(f"A volume of {volume.dtype} {volume.shape} holds no numbers.")
    if voxel_size is None:
        return volume
    if np.shape(voxel_size) != (3,) or not all(size > 0 for size in voxel_size):
        raise UsageError(f"voxel_size is three lengths, for z, y and x; not {voxel_size!r}.")
    return replace(volume, voxel_size=tuple(map(float, voxel_size)), affine=None, forms=None)


def on_grid_of(header: Header, fetch: Fetch, dtype: np.dtype, channels: int) -> Volume:
    """A volume with the sides and geometry of a stored one."""
    size = header.voxel_size
    if header.affine is not None and not header.content:
        steps = np.linalg.norm(header.affine[:3, 2::-1], axis=0)
        size = tuple(float(f"{step * 1e6:.6g}") for step in steps)
    return Volume(
        shape=(*header.shape[2::-1], channels),
        dtype=dtype,
        fetch=fetch,
        history=(read_step(header),),
        voxel_size=size,
        offset=header.offset,
        affine=header.affine,
        forms=header.forms,
        inputs=tuple(map(str, (header.path, *header.parts))),
    )


def read_step(header: Header) -> dict[str, Any]:
    """The input's entry in a history. A store's `content` is computed only when a job starts."""
    step = {"step": "read", "shape": reversed_sides(header.shape)}
    if header.content:
        return step | {"source": header.name, "content": header.content}
    pairs = zip(header.parts, header.stamps, strict=True)
    return step | {"source": identity.digest([[part.name, *stamp[:2]] for part, stamp in pairs])}


def _of_array(array: Any) -> Volume:
    if len(array.shape) not in (3, 4):
        raise DataError(
            f"The array has the shape {array.shape}, not (Z, Y, X) or (Z, Y, X, channels)."
        )
    shape = (*map(int, array.shape), 1)[:4]
    sample = np.asarray(array[tuple(slice(n // 2, n // 2 + 16) for n in shape[:3])])
    dtype = sample.dtype.newbyteorder("=")

    def fetch(box: Box) -> np.ndarray:
        block = np.asarray(array[box], dtype)
        return block if block.ndim == 4 else block[..., None]

    def content() -> int:
        total = 0
        for plane in array:
            total = zlib.crc32(np.ascontiguousarray(plane).data, total)
        return total

    step = {"step": "read", "shape": shape, "source": str(zlib.crc32(sample.tobytes()))}
    # A memory map, or another library's array, may be too large to checksum.
    in_memory = {"content": content} if type(array) is np.ndarray else {}
    return Volume(shape, dtype, fetch, (step | in_memory,))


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
            missing = 0 if unfinished else len(stores.missing_chunks(name))
            if missing:
                raise DataError(f"{name} still lacks {missing:,} chunks. Finish its job first.")
            return stores.read_header(name)
        if not folders.exists(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if folders.is_folder(path):
            series = dicom.series_files(path)
            if series:
                return dicom.series_header(path, series)
            sections = stacks.sections_in(path)
            if sections:
                return stacks.folder_header(path, sections)
            raise ValueError("there is no DICOM file, section or Zarr array in this folder")
        if path.suffix.lower() == ".npy":
            return _npy_header(path, z_first)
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


def _npy_header(path: Path, z_first: bool) -> Header:
    with handles.open_file(path, buffer=4096) as file:
        sides, fortran, dtype = serialization.read_npy_header(file)
        offset = file.tell()
    check_type(dtype)
    if z_first and len(sides) not in (3, 4):
        raise ValueError(f"its shape is {sides}, not (Z, Y, X) or (Z, Y, X, channels)")
    shape = four_axes(sides)
    sides = (*sides, 1, 1, 1)[: max(3, len(sides))]
    array = ArrayInFile.at(path, offset, sides[::-1] if fortran else sides, dtype)

    def fetch(box: Box) -> np.ndarray:
        index = (box if z_first else box[::-1]) + (slice(None),) * (len(sides) - 3)
        voxels = array[index[::-1]].T if fortran else array[index]
        voxels = voxels.reshape(four_axes(voxels.shape), order="F")
        return voxels if z_first else voxels.swapaxes(0, 2)

    return Header(path, reversed_sides(shape) if z_first else shape, (path,), lambda: fetch)


def checked_fetch(header: Header) -> Fetch:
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
    if planes is None:
        first = 0
        stop = z
    else:
        first = int(planes[0])
        stop = int(planes[-1]) + 1
    with as_data_error(header.name):
        check_held((x, y, stop - first, channels))
    voxels = checked_fetch(header)((slice(first, stop), slice(0, y), slice(0, x)))
    return (voxels if planes is None else voxels[planes - first]).swapaxes(0, 2)
