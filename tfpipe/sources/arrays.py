"""Arrays with an entry for each example: in memory, on disk, or in MNIST's IDX files."""

import gzip
import math
import os
import struct
import zlib
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np

from tfpipe.core import items
from tfpipe.core.blocks import Arrays, Block
from tfpipe.core.items import ItemField, leaves
from tfpipe.core.requests import Rows
from tfpipe.core.source import NESTING, Source
from tfpipe.errors import DataError, StorageError, UsageError, current_error
from tfpipe.memory import recycled_empty
from tfpipe.sources import batching
from tfpipe.storage import PathLike, handles, identity
from tfpipe.storage.faults import retrying, storage_call

_MAX_COLUMN_VALUES = 256  # for each example; a wider array is not offered as a column
_COMPARED_BYTES = 2**24  # of each array in memory, in the fingerprint
_COMPARED_ROWS = 64  # of each list, text array or array on disk

MAX_INFLATED_BYTES = 2**33
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 32


class _ArrayRows:
    """The arrays as a dataset of dicts."""

    stable_name = "_Rows"

    def __init__(self, arrays: dict[str, Any]) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, number: int) -> dict[str, Any]:
        return retrying(f"item {number}", lambda: {k: a[number] for k, a in self.arrays.items()})

    def is_flat(self) -> bool:
        """Whether each array's entries are single values, and not dicts or the like."""
        return [name for name, _ in leaves(self[0])] == list(self.arrays)

    def small_columns(self) -> Arrays:
        """The arrays in memory that hold a few values for each example."""
        columns = {}
        for name, array in self.arrays.items():
            if isinstance(array, list | tuple) and np.isscalar(array[0]):
                with suppress(ValueError):  # shapes differ; the later read names the item
                    array = np.array(array, object if isinstance(array[0], str | bytes) else None)
            is_narrow = isinstance(array, np.ndarray) and array.ndim < 3
            if is_narrow and np.size(array[0]) <= _MAX_COLUMN_VALUES:
                columns[name.replace(NESTING, ".")] = array
        return columns


def as_table(source: Any) -> _ArrayRows | None:
    """The source as rows, if it is an array, or a dict or tuple of arrays. Otherwise None."""
    if type(source).__name__ == "TensorDataset":
        source = tuple(source.tensors)

    def is_array(value: Any) -> bool:
        return hasattr(value, "dtype") and len(getattr(value, "shape", ())) > 0

    by_name = isinstance(source, Mapping) and all(isinstance(name, str) for name in source)
    by_place = isinstance(source, tuple) and any(map(is_array, source))
    if not (by_name or by_place or is_array(source)):
        return None
    arrays = dict(leaves(source, lists=False))
    if not arrays:
        return None
    for name, array in arrays.items():
        if not hasattr(array, "__getitem__") or isinstance(array, str | bytes) or not _sized(array):
            raise UsageError(f"{name!r} must be an array or a list, with a value for each item.")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The arrays must be equally long, and their lengths are {lengths}.")
    # Tensors and pandas columns become NumPy's. HDF5 and the like stay on disk.
    for name, array in arrays.items():
        if hasattr(array, "detach"):
            arrays[name] = items.checked_array(array, name, "The source")
        elif hasattr(array, "iloc"):
            arrays[name] = np.asarray(array)
    return _ArrayRows(arrays)


def _sized(array: Any) -> bool:
    try:
        return len(array) >= 0
    except TypeError:  # an array without an axis, or a sparse matrix
        return False


class ArraySource(Source):
    untried = ()
    fields: dict[str, ItemField]

    def __init__(self, table: _ArrayRows, spec: batching.Spec) -> None:
        self.table = table
        self.fields = batching.batcher_for(table[0], None, spec).fields
        sample = [items.crc(self._gather(name, self._spread(4))) for name in table.arrays]
        self.identity = identity.digest(batching.dataset_identity(table, self.fields) + sample)
        if all(type(array) is np.ndarray for array in table.arrays.values()):
            self.rows_per_read *= 4  # handing a block to TensorFlow costs more than gathering it

    def __len__(self) -> int:
        return len(self.table)

    def facts(self) -> dict[str, object]:
        facts: dict[str, object] = {}
        for name, array in self.table.arrays.items():
            loaded = type(array) is np.ndarray and array.dtype.kind in "biuf"
            if loaded:
                count = _COMPARED_BYTES // max(array[:1].nbytes, 1)
            else:
                count = _COMPARED_ROWS
            sample = self._gather(name, self._spread(min(max(count, 2), len(self))))
            facts[batching.sample_title(name)] = items.crc(sample)
        return facts

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        for rows in requests:
            yield {
                name: self._gather(name, rows.index, rows.unstacked) for name in self.table.arrays
            }

    def _spread(self, count: int) -> np.ndarray:
        """The numbers of `count` evenly spaced examples."""
        return np.linspace(0, len(self) - 1, count).astype(int)

    def _gather(self, name: str, index: np.ndarray, unstacked: bool = True) -> Any:
        array = self.table.arrays[name]
        field = self.fields[name]
        if not hasattr(array, "dtype") or array.dtype == object:
            entries = retrying(repr(name), lambda: [{name: array[n]} for n in index.tolist()])
            return items.stack(entries, {name: field}, index.tolist(), unstacked)[name]
        if type(array) is np.ndarray and array.flags.c_contiguous and array.dtype.kind in "biuf":
            # Gather into memory that TensorFlow takes over. mode="raise" would make a copy first.
            room = recycled_empty((len(index), *array.shape[1:]), array.dtype)
            values = array.take(index, axis=0, out=room, mode="clip")
        elif isinstance(array, np.ndarray):
            values = array[index]
        else:  # HDF5 takes only ascending indices
            distinct, back = np.unique(index, return_inverse=True)
            try:
                values = retrying(repr(name), lambda: np.asarray(array[distinct]))[back]
            except StorageError:
                raise
            except Exception:
                raise current_error(f"Reading {name!r} failed at the items {distinct}") from None
        of_block = field.for_rows(len(index))
        return items.fit_to_field(values, of_block, name, "A block of items")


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
            dtype, shape, size = _idx_header(file)
            start = file.tell()
            _check_size(length - start, size)
        if not size:
            return np.empty(shape, dtype)
        return storage_call(path, lambda: np.memmap(path, dtype, "r", start, shape))
    except (ValueError, OSError, EOFError, zlib.error, struct.error) as error:
        reason = "it ends inside its header" if isinstance(error, struct.error) else error
        raise DataError(f"{path} is no intact IDX file: {reason}. Fetch it again.") from error


def _idx_header(file: IO[bytes]) -> tuple[np.dtype, tuple[int, ...], int]:
    magic = file.read(4)
    zeros, kind, axes = struct.unpack(">HBB", magic)
    if zeros or kind not in _IDX_TYPES or not 0 < axes <= _MOST_AXES:
        raise ValueError(f"its magic number is {magic.hex()}")
    dtype = np.dtype(_IDX_TYPES[kind])
    shape = struct.unpack(f">{axes}I", file.read(4 * axes))
    return dtype, shape, math.prod(shape) * dtype.itemsize


def _check_size(stored: int, claimed: int) -> None:
    if stored != claimed:
        more = f"only {stored:,}" if stored < claimed else "more"
        raise ValueError(f"its header claims {claimed:,} bytes of values, and it holds {more}")


def _inflate(file: IO[bytes]) -> np.ndarray:
    dtype, shape, size = _idx_header(file)
    if size > MAX_INFLATED_BYTES:
        raise ValueError(
            f"it claims {size:,} bytes, and gzip files may have {MAX_INFLATED_BYTES:,}"
        )
    data = bytearray()  # not allocated up front, since a damaged header may claim any size
    while len(data) <= size and (piece := file.read(2**20)):
        data += piece
    _check_size(len(data), size)
    return np.frombuffer(data, dtype).reshape(shape)
