"""Headers and voxels of scan files. DICOM, NRRD and MHA are in `itk`."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tfpipe.errors import DataError, Error, import_extra
from tfpipe.volumes import itk
from tfpipe.volumes.header import Header, checked, four_axes

_MOST_COMPRESSION = 1032  # deflate can do no better


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # each library has its own types for a bad file
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())[-300:]
        raise DataError(f"{path} can't be read: {reason.rstrip('.')}.") from error


def read_header(path: Path) -> Header:
    with _naming(path):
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
    with _naming(header.path):
        if header.proxy is not None:
            return _stream(header, np.arange(header.shape[2]) if planes is None else planes)
        voxels = np.load(header.path) if header.affine is None else itk.read_voxels(header)
        voxels = voxels.reshape(header.shape, order="F")
        return voxels if planes is None else voxels[:, :, planes]


def _stream(header: Header, planes: np.ndarray) -> np.ndarray:
    """Five times as fast as nibabel: ISA-L inflates, and unwanted planes never leave the cache."""
    proxy, (width, height, depth, channels) = header.proxy, header.shape
    voxels = np.empty((channels, len(planes), height, width), proxy.dtype)
    unwanted = np.empty((height, width), proxy.dtype)
    place = {plane: at for at, plane in enumerate(planes.tolist())}
    opener = import_extra("isal.igzip", "volumes").open if _zipped(header) else open
    with opener(proxy.file_like, "rb") as file:
        file.seek(proxy.offset)
        for channel, plane in np.ndindex(channels, depth):
            target = voxels[channel, place[plane]] if plane in place else unwanted
            if file.readinto(target.view(np.uint8).reshape(-1).data) != target.nbytes:
                raise ValueError("it is truncated")
        while file.read(2**16):  # gzip's checksum comes last
            pass
    if (proxy.slope, proxy.inter) != (1, 0):
        voxels = voxels * np.float64(proxy.slope) + np.float64(proxy.inter)
    return voxels.T
