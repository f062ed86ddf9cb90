"""Opening arrays and stored volumes as `Volume`s."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError
from tfpipe.imaging import formats
from tfpipe.imaging.header import Header, swapped
from tfpipe.imaging.volume import Box, Fetch, Volume
from tfpipe.storage import files, folders, identity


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
        header = formats.read_header(source, z_first=True, unfinished=unfinished)
        fetch = formats.opened(header)
        volume = on_grid_of(header, fetch, fetch((slice(0, 1),) * 3).dtype, header.shape[3])
        volume = replace(volume, labels=header.labels)
    else:
        volume = _array(source if hasattr(source, "shape") else np.asarray(source))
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
    shape, geometry = (*header.shape[2::-1], channels), (size, header.offset, None, header.affine)
    volume = Volume(shape, dtype, fetch, (read_step(header),), *geometry, forms=header.forms)
    return replace(volume, inputs=tuple(map(str, (header.path, *header.parts))))


def read_step(header: Header) -> dict[str, Any]:
    """The input's entry in a history. A store's `content` is computed only when a job starts."""
    step = {"step": "read", "shape": swapped(header.shape)}
    if header.content:
        return step | {"source": header.name, "content": header.content}
    pairs = zip(header.parts, header.stamps, strict=True)
    return step | {"source": identity.digest([[part.name, *stamp[:2]] for part, stamp in pairs])}


def _array(array: Any) -> Volume:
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
