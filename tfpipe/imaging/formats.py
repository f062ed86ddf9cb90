"""Headers and voxels of scan files. DICOM, NRRD and MHA are in `itk`."""

import gzip
import io
import math
import os
from pathlib import Path

import numpy as np

from tfpipe.errors import import_extra, reading
from tfpipe.imaging import itk
from tfpipe.imaging.header import Header, checked, four_axes

_MOST_COMPRESSION = 1032  # deflate can do no better
_MOST_TRAILING = 2**24  # bytes after the voxels, such as the footer of an .mgz


def read_header(path: Path) -> Header:
    with reading(path):
        path.stat()
        if itk.reads(path):
            return checked(itk.read_header(path))
        if path.suffix.lower() == ".npy":
            array = np.load(path, mmap_mode="r")
            _check_type(array.dtype)
            return checked(Header(path, four_axes(array.shape), None, (path,)))
        image = import_extra("nibabel", "volumes").load(path)
        parts = tuple(
            Path(f.filename) for f in image.file_map.values() if os.path.exists(f.filename)
        )
        proxy = image.dataobj
        header = checked(Header(path, four_axes(image.shape), image.affine, parts, proxy))
        _check_type(proxy.dtype)
        room = os.path.getsize(proxy.file_like) * (_MOST_COMPRESSION if _zipped(header) else 1)
        if proxy.offset + math.prod(header.shape) * proxy.dtype.itemsize > room:
            raise ValueError(f"it is truncated, and can't hold the shape {image.shape}")
        return header


def _check_type(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise ValueError(f"its voxels are {dtype}, not real numbers")


def _zipped(header: Header) -> bool:
    return str(header.proxy.file_like).lower().endswith((".gz", ".mgz"))


def read_voxels(header: Header, planes: np.ndarray | None = None) -> np.ndarray:
    """The scaled values, `(x, y, z, channels)`; only those `planes` of z, if they are given."""
    with reading(header.path):
        if header.proxy is not None:
            return _stored(header, planes)
        voxels = np.load(header.path) if header.affine is None else itk.read_voxels(header)
        voxels = voxels.reshape(header.shape, order="F")
        return voxels if planes is None else voxels[:, :, planes]


def _stored(header: Header, planes: np.ndarray | None) -> np.ndarray:
    proxy, size = header.proxy, math.prod(header.shape) * header.proxy.dtype.itemsize
    if _zipped(header):
        data = np.frombuffer(_inflate(proxy.file_like, proxy.offset + size), np.uint8)
    else:
        data = np.memmap(proxy.file_like, np.uint8, "r")
    if len(data) < proxy.offset + size:
        raise ValueError("it is truncated")
    voxels = np.ndarray(header.shape[::-1], proxy.dtype, data.data, proxy.offset)
    voxels = voxels.copy() if planes is None else voxels.take(planes, axis=1)
    if (proxy.slope, proxy.inter) != (1, 0):
        voxels = voxels * np.float64(proxy.slope) + np.float64(proxy.inter)
    return voxels.T


def _inflate(path: str, size: int) -> bytes:
    """Inflating is most of a scan's cost, and libdeflate is five times as fast as zlib."""
    packed, most = Path(path).read_bytes(), size + _MOST_TRAILING
    if size <= (stated := int.from_bytes(packed[-4:], "little")) < most:
        # NumPy asks for huge pages, which spares thousands of page faults.
        decode = import_extra("imagecodecs", "volumes").gzip_decode
        return decode(packed, out=np.empty(stated, np.uint8))
    # It takes only one gzip member whose trailer states its size: not bgzip's, or one of 4 GiB.
    data = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(most)
    if len(data) == most:
        raise ValueError("it inflates to far more than its header states")
    return data
