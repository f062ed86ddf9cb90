"""NIfTI, and the other formats whose headers nibabel reads: Analyze and MGH."""

import functools
import gzip
import io
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.errors import DataError, StorageError, UsageError, as_data_error, import_extra
from tfpipe.imaging.geometry import MILLIMETRES, NiftiForms, scaled
from tfpipe.imaging.header import Header, check_held, check_type, four_axes, reversed_sides
from tfpipe.imaging.volume import Box, Fetch, Volume, affine_or_default
from tfpipe.storage import folders, handles, writing
from tfpipe.storage.ranges import ArrayInFile

_MOST_COMPRESSION = 1032  # deflate can do no better
_MOST_TRAILING = 2**24  # bytes after the voxels, such as the footer of an .mgz
_UNITS = {1: "meter", 2: "mm", 3: "micron"}  # by the lowest three bits of xyzt_units
_CLASSES = (
    *("Nifti1Pair", "Nifti1Image", "Nifti2Pair", "Nifti2Image"),
    *("Spm2AnalyzeImage", "MGHImage"),
)
_MARK = b"tfpipe, CRC %08x"  # of the voxels, since an editor may keep the description


def is_name(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def files_of(path: Path) -> list[Path]:
    """The file, and the others of an Analyze pair that exist."""
    if not re.search(r"\.(hdr|img)(\.gz)?$", path.name, re.IGNORECASE):
        return [path]
    names = import_extra("nibabel", "volumes").Spm2AnalyzeImage.filespec_to_file_map(path)
    return list(filter(folders.exists, (Path(holder.filename) for holder in names.values())))


def _is_zipped(name: str) -> bool:
    return name.lower().endswith((".gz", ".mgz"))


@contextmanager
def _loaded(path: Path) -> Iterator[Any]:
    """`nibabel.load`, on files that we open: it would take a fault for an unknown format."""
    nibabel = import_extra("nibabel", "volumes")
    if path.suffix.lower() in (".bz2", ".zst"):
        raise ValueError("of the compressed forms, only gzip is read")
    with ExitStack() as stack:

        @functools.cache
        def opened(name: str) -> Any:
            file = stack.enter_context(handles.open_file(name, buffer=8192))
            if not _is_zipped(name):
                return file
            return gzip.GzipFile(fileobj=file)

        for kind in (getattr(nibabel, name) for name in _CLASSES):
            try:
                holders = kind.filespec_to_file_map(path)
            except nibabel.filebasedimages.ImageFileError:  # not its suffix
                continue
            header = opened(holders.get("header", holders["image"]).filename)
            header.seek(0)
            fits = getattr(kind.header_class, "may_contain_header", bool)
            if fits(header.read(1024)):
                for role, holder in holders.items():
                    if role != "mat" or folders.exists(holder.filename):
                        holder.fileobj = opened(holder.filename)
                yield kind.from_file_map(holders)
                return
        raise ValueError("it is empty, damaged, or of no known format")


def read_header(path: Path) -> Header:
    with _loaded(path) as image:
        parts = tuple(Path(holder.filename) for holder in image.file_map.values() if holder.fileobj)
    name = image.file_map["image"].filename
    proxy = image.dataobj
    shape = four_axes(image.shape)
    zipped = _is_zipped(name)
    if zipped:
        check_held(shape)
    check_type(proxy.dtype)
    room = folders.stamp(name)[0] * (_MOST_COMPRESSION if zipped else 1)
    if proxy.offset + math.prod(shape) * proxy.dtype.itemsize > room:
        raise ValueError(f"it is truncated, and can't hold the shape {image.shape}")
    stored = proxy.offset, shape[::-1], proxy.dtype
    start = partial(_open, name, *stored, proxy.slope, proxy.inter)
    return Header(path, shape, parts, start, zipped, *_geometry(image))


def _geometry(image: Any) -> tuple[np.ndarray, NiftiForms | None]:
    header = image.header
    if "sform_code" not in header:
        return image.affine, None
    unit = _UNITS.get(int(header["xyzt_units"]) % 8, "unknown")
    affine = scaled(image.affine, MILLIMETRES[unit])
    forms = NiftiForms(unit=unit)
    try:
        to_qform = scaled(header.get_qform(), MILLIMETRES[unit]) @ np.linalg.inv(affine)
    except (ValueError, import_extra("nibabel.spatialimages", "volumes").HeaderDataError):
        return affine, forms  # a qform that isn't in use may hold anything
    if np.isfinite(to_qform).all() and np.linalg.det(to_qform):
        forms = NiftiForms(
            int(header["qform_code"]), int(header["sform_code"]), unit, to_qform.tolist()
        )
    return affine, forms


def _open(
    name: str, offset: int, shape: tuple[int, ...], dtype: np.dtype, slope: float, inter: float
) -> Fetch:
    """`shape` is channels, z, y and x."""
    array: np.ndarray | ArrayInFile
    if _is_zipped(name):
        size = offset + math.prod(shape) * dtype.itemsize
        data = _inflate(name, size)
        if len(data) < size:
            raise ValueError("it is truncated")
        array = np.ndarray(shape, dtype, data, offset)
    else:
        array = ArrayInFile.at(name, offset, shape, dtype)

    def fetch(box: Box) -> np.ndarray:
        voxels = np.moveaxis(array[(slice(None), *box)], 0, 3)
        if (slope, inter) != (1, 0):
            return voxels * np.float64(slope) + np.float64(inter)
        return voxels

    return fetch


def _inflate(path: str, size: int) -> bytes:
    """Decompresses with libdeflate where it can, since zlib would be most of a scan's cost."""
    packed = handles.read_bytes(path)
    most = size + _MOST_TRAILING
    stated = int.from_bytes(packed[-4:], "little")
    if size <= stated < most:
        # NumPy asks for huge pages, which spares thousands of page faults.
        decode = import_extra("imagecodecs", "volumes").gzip_decode
        return decode(packed, out=np.empty(stated, np.uint8))
    # libdeflate needs one gzip member whose trailer states its size: not bgzip, or 4 GiB and more.
    data = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(most)
    if len(data) == most:
        raise ValueError("it inflates to far more than its header states")
    return data


def write(path: Path, like: Volume, fill: Callable[[np.ndarray], object]) -> None:
    """Writes a file of `like`'s shape, type and geometry. `fill` sets its `(z, y, x, channels)`."""
    header = _header(like)
    with writing.atomic(path) as final, tempfile.TemporaryFile(dir=path.parent) as file:
        header.write_to(file)
        start = file.tell()
        size = math.prod(like.shape) * like.dtype.itemsize
        os.posix_fallocate(file.fileno(), 0, start + size)  # a full disk would be SIGBUS later
        voxels = np.memmap(file, like.dtype, "r+", start, (like.shape[3], *like.shape[:3]))
        fill(np.moveaxis(voxels, 0, 3))
        header["descrip"] = _MARK % zlib.crc32(voxels.data)
        file.seek(0)
        header.write_to(file)
        file.seek(0)
        with open(final, "wb") as out:
            if path.suffix.lower() == ".gz":
                with gzip.GzipFile("", "wb", 1, out, mtime=0) as packed:
                    shutil.copyfileobj(file, packed)
            else:
                shutil.copyfileobj(file, out)


def is_own(path: Path, was_own: bool = False) -> bool:
    """Whether `write` wrote this file, and nobody has edited its voxels since. Damage is no edit.

    Args:
        was_own: The answer for a file that is too damaged to tell.
    """
    try:
        with as_data_error(path), _loaded(path) as image:
            mark = image.header["descrip"].item()
            was_own = mark.startswith(_MARK[:6])
            return was_own and mark == _MARK % _checksum(image)
    except StorageError:
        raise
    except DataError:
        return was_own


def _checksum(image: Any) -> int:
    checksum = 0
    file = image.file_map["image"].fileobj
    file.seek(image.dataobj.offset)
    while piece := file.read(2**24):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _header(like: Volume) -> Any:
    nibabel = import_extra("nibabel", "volumes")
    if like.dtype.name in ("float16", "bool"):
        raise UsageError(f"NIfTI has no {like.dtype}. Use Zarr, or float32.")
    if max(like.shape) < 2**15:
        header = nibabel.Nifti1Header()
    else:
        header = nibabel.Nifti2Header()
    shape = reversed_sides(like.shape)
    header.set_data_shape(shape if shape[3] > 1 else shape[:3])
    header.set_data_dtype(like.dtype)
    forms = like.forms or NiftiForms()
    header.set_xyzt_units(forms.unit)
    affine = affine_or_default(like.affine, like.voxel_size, like.offset)
    factor = 1 / MILLIMETRES[forms.unit]
    if forms.to_qform is None:
        qform = affine
    else:
        qform = forms.to_qform @ affine
    affine = scaled(affine, factor)
    header.set_qform(scaled(qform, factor), forms.qform_code)
    header.set_sform(affine, forms.sform_code)
    # A source with neither form has no origin to keep, until a step moves it.
    if not np.allclose(header.get_best_affine(), affine, 1e-4, 1e-4 * np.abs(affine[:3, :3]).max()):
        header.set_qform(affine, "scanner")
        header.set_sform(affine, "scanner")
    return header
