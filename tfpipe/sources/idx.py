"""IDX, the format of MNIST: two zero bytes, a type, a number of axes, their sizes, the values."""

import gzip
import math
import os
import struct
import zlib
from typing import IO

import numpy as np

from tfpipe.errors import DataError
from tfpipe.storage import PathLike, handles
from tfpipe.storage.retries import patiently

MAX_INFLATED_BYTES = 2**33
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 32


def read_idx(path: PathLike) -> np.ndarray:
    """Reads an IDX file, the format of MNIST, and returns its values as a big-endian array.

    A plain file is returned as a read-only memory map. A gzip file is read into memory, and may
    hold up to 8 GiB. It raises `DataError` if the file is missing, damaged or not an IDX file.
    """
    try:
        with handles.open_file(path) as file:
            is_zipped = file.read(2) == b"\x1f\x8b"
            length = file.seek(0, os.SEEK_END)
            file.seek(0)
            if is_zipped:
                with gzip.open(file) as inflated:
                    return _inflate(inflated)  # type: ignore[arg-type]
            dtype, shape, size = _header(file)
            _check_size(length - (start := file.tell()), size)
        if not size:
            return np.empty(shape, dtype)
        return patiently(path, lambda: np.memmap(path, dtype, "r", start, shape))
    except (ValueError, OSError, EOFError, zlib.error, struct.error) as error:
        reason = "it ends inside its header" if isinstance(error, struct.error) else error
        raise DataError(f"{path} is no intact IDX file: {reason}. Fetch it again.") from error


def _header(file: IO[bytes]) -> tuple[np.dtype, tuple[int, ...], int]:
    zeros, kind, axes = struct.unpack(">HBB", magic := file.read(4))
    if zeros or kind not in _TYPES or not 0 < axes <= _MOST_AXES:
        raise ValueError(f"its magic number is {magic.hex()}")
    dtype, shape = np.dtype(_TYPES[kind]), struct.unpack(f">{axes}I", file.read(4 * axes))
    return dtype, shape, math.prod(shape) * dtype.itemsize


def _check_size(held: int, claimed: int) -> None:
    if held != claimed:
        more = f"only {held:,}" if held < claimed else "more"
        raise ValueError(f"its header claims {claimed:,} bytes of values, and it holds {more}")


def _inflate(file: IO[bytes]) -> np.ndarray:
    dtype, shape, size = _header(file)
    if size > MAX_INFLATED_BYTES:
        raise ValueError(
            f"it claims {size:,} bytes, and gzip files may have {MAX_INFLATED_BYTES:,}"
        )
    data = bytearray()  # not allocated up front, since a damaged header may claim any size
    while len(data) <= size and (piece := file.read(2**20)):
        data += piece
    _check_size(len(data), size)
    return np.frombuffer(data, dtype).reshape(shape)
