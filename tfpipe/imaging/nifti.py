"""NIfTI, and the other formats whose headers nibabel reads: Analyze and MGH."""

import gzip
import io
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError, import_extra, reading
from tfpipe.imaging.geometry import MILLIMETRES, Forms, scaled
from tfpipe.imaging.header import Header, check_held, check_type, four_axes, swapped
from tfpipe.imaging.volume import Box, Fetch, Volume, placed
from tfpipe.storage import cache

_MOST_COMPRESSION = 1032  # deflate can do no better
_MOST_TRAILING = 2**24  # bytes after the voxels, such as the footer of an .mgz
_UNITS = {1: "meter", 2: "mm", 3: "micron"}  # by the lowest three bits of xyzt_units
_MARK = b"tfpipe, CRC %08x"  # of the voxels, since an editor may keep the description


def is_name(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def read_header(path: Path) -> Header:
    image = import_extra("nibabel", "volumes").load(path)
    parts = tuple(Path(f.filename) for f in image.file_map.values() if os.path.exists(f.filename))
    proxy, shape = image.dataobj, four_axes(image.shape)
    if str(proxy.file_like).lower().endswith((".bz2", ".zst")):
        raise ValueError("of the compressed forms, only gzip is read")
    if zipped := str(proxy.file_like).lower().endswith((".gz", ".mgz")):
        check_held(shape)
    check_type(proxy.dtype)
    room = os.path.getsize(proxy.file_like) * (_MOST_COMPRESSION if zipped else 1)
    if proxy.offset + math.prod(shape) * proxy.dtype.itemsize > room:
        raise ValueError(f"it is truncated, and can't hold the shape {image.shape}")
    affine, forms = _geometry(image)
    return Header(path, shape, parts, partial(_open, proxy, shape, zipped), zipped, affine, forms)


def _geometry(image: Any) -> tuple[np.ndarray, Forms | None]:
    header = image.header
    if "sform_code" not in header:
        return image.affine, None
    unit = _UNITS.get(int(header["xyzt_units"]) % 8, "unknown")
    affine, forms = scaled(image.affine, MILLIMETRES[unit]), Forms(unit=unit)
    try:
        to_qform = scaled(header.get_qform(), MILLIMETRES[unit]) @ np.linalg.inv(affine)
    except (ValueError, import_extra("nibabel.spatialimages", "volumes").HeaderDataError):
        return affine, forms  # a qform that isn't in use may hold anything
    if np.isfinite(to_qform).all() and np.linalg.det(to_qform):
        forms = Forms(int(header["qform_code"]), int(header["sform_code"]), unit, to_qform.tolist())
    return affine, forms


def _open(proxy: Any, shape: tuple[int, ...], zipped: bool) -> Fetch:
    size = proxy.offset + math.prod(shape) * proxy.dtype.itemsize
    held = np.frombuffer(_inflate(proxy.file_like, size), np.uint8) if zipped else None

    def fetch(box: Box) -> np.ndarray:
        # Mapped for each box, since a lasting map's pages count towards the process's memory.
        data = np.memmap(proxy.file_like, np.uint8, "r") if held is None else held
        if len(data) < size:
            raise ValueError("it is truncated")
        voxels = np.ndarray(shape[::-1], proxy.dtype, data.data, proxy.offset)
        voxels = np.moveaxis(voxels, 0, 3)[box]
        if (proxy.slope, proxy.inter) != (1, 0):
            return voxels * np.float64(proxy.slope) + np.float64(proxy.inter)
        return voxels

    return fetch


def _inflate(path: str, size: int) -> bytes:
    """Decompresses with libdeflate where it can, since zlib would be most of a scan's cost."""
    packed, most = Path(path).read_bytes(), size + _MOST_TRAILING
    if size <= (stated := int.from_bytes(packed[-4:], "little")) < most:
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
    with cache.atomic(path) as final, tempfile.TemporaryFile(dir=path.parent) as file:
        header.write_to(file)
        start, size = file.tell(), math.prod(like.shape) * like.dtype.itemsize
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
        with reading(path):
            image = import_extra("nibabel", "volumes").load(path)
            mark = image.header["descrip"].item()
            was_own = mark.startswith(_MARK[:6])
            return was_own and mark == _MARK % _checksum(image)
    except DataError:
        return was_own


def _checksum(image: Any) -> int:
    checksum = 0
    with image.file_map["image"].get_prepare_fileobj("rb") as file:
        file.seek(image.dataobj.offset)
        while piece := file.read(2**24):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _header(like: Volume) -> Any:
    nibabel = import_extra("nibabel", "volumes")
    if like.dtype.name in ("float16", "bool"):
        raise UsageError(f"NIfTI has no {like.dtype}. Use Zarr, or float32.")
    header = nibabel.Nifti1Header() if max(like.shape) < 2**15 else nibabel.Nifti2Header()
    shape = swapped(like.shape)
    header.set_data_shape(shape if shape[3] > 1 else shape[:3])
    header.set_data_dtype(like.dtype)
    forms = like.forms or Forms()
    header.set_xyzt_units(forms.unit)
    affine, factor = placed(like.affine, like.voxel_size, like.offset), 1 / MILLIMETRES[forms.unit]
    qform = affine if forms.to_qform is None else forms.to_qform @ affine
    affine = scaled(affine, factor)
    header.set_qform(scaled(qform, factor), forms.qform_code)
    header.set_sform(affine, forms.sform_code)
    # A source with neither form has no origin to keep, until a step moves it.
    if not np.allclose(header.get_best_affine(), affine, 1e-4, 1e-4 * np.abs(affine[:3, :3]).max()):
        header.set_qform(affine, "scanner")
        header.set_sform(affine, "scanner")
    return header
