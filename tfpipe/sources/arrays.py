"""Arrays with an entry for each example, in memory or on disk, gathered a block at a time."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays, Block, recycled
from tfpipe.errors import DataError, StorageError, UsageError
from tfpipe.plan import Rows
from tfpipe.source import NESTING, Source
from tfpipe.sources import fields, items
from tfpipe.sources.batching import failure
from tfpipe.sources.items import Kind
from tfpipe.sources.nesting import leaves
from tfpipe.storage import cache
from tfpipe.storage.retries import retrying

_MAX_COLUMN_VALUES = 256  # for each example; a wider array is not offered as a column
_COMPARED_BYTES = 2**24  # of each array in memory, in the fingerprint
_COMPARED_ROWS = 64  # of each list, text array or array on disk


class _Rows:
    """The arrays as a dataset of dicts. Don't rename it: stored fingerprints hold its name."""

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
            if (
                isinstance(array, np.ndarray)
                and array.ndim < 3
                and np.size(array[0]) <= _MAX_COLUMN_VALUES
            ):
                columns[name.replace(NESTING, ".")] = array
        return columns


def as_table(source: Any) -> _Rows | None:
    """The source as rows, if it is an array, or a dict or tuple of arrays. Otherwise None."""
    if type(source).__name__ == "TensorDataset":
        source = tuple(source.tensors)

    def is_array(value: Any) -> bool:
        return hasattr(value, "dtype") and len(getattr(value, "shape", ())) > 0

    by_name = isinstance(source, Mapping) and all(isinstance(name, str) for name in source)
    by_place = isinstance(source, tuple) and any(map(is_array, source))
    is_table = by_name or by_place or is_array(source)
    if not (is_table and (arrays := dict(leaves(source, lists=False)))):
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
            arrays[name] = items.converted(array, name, "The source")
        elif hasattr(array, "iloc"):
            arrays[name] = np.asarray(array)
    return _Rows(arrays)


def _sized(array: Any) -> bool:
    try:
        return len(array) >= 0
    except TypeError:  # an array without an axis, or a sparse matrix
        return False


class ArraySource(Source):
    def __init__(self, table: _Rows, spec: fields.Spec) -> None:
        self.table = table
        self.fields = self.kinds = fields.learn(table[0], None, spec).kinds
        sample = [items.crc(self._gather(name, self._spread(4))) for name in table.arrays]
        self.identity = cache.digest(fields.identity(table, self.kinds) + sample)
        if all(type(array) is np.ndarray for array in table.arrays.values()):
            self.rows_per_read *= 4  # handing a block to TensorFlow costs more than gathering it

    def __len__(self) -> int:
        return len(self.table)

    def facts(self) -> dict[str, object]:
        facts: dict[str, object] = {}
        for name, array in self.table.arrays.items():
            loaded = type(array) is np.ndarray and array.dtype.kind in "biuf"
            count = _COMPARED_BYTES // max(array[:1].nbytes, 1) if loaded else _COMPARED_ROWS
            sample = self._gather(name, self._spread(min(max(count, 2), len(self))))
            facts[fields.sample_title(name)] = items.crc(sample)
        return facts

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        for rows in requests:
            yield {name: self._gather(name, rows.index) for name in self.table.arrays}

    def _spread(self, count: int) -> np.ndarray:
        """The numbers of `count` evenly spaced examples."""
        return np.linspace(0, len(self) - 1, count).astype(int)

    def _gather(self, name: str, index: np.ndarray) -> np.ndarray:
        array, kind = self.table.arrays[name], self.kinds[name]
        if not hasattr(array, "dtype") or array.dtype == object:
            some = retrying(repr(name), lambda: [{name: array[n]} for n in index.tolist()])
            return items.stack(some, {name: kind}, index.tolist())[name]
        if type(array) is np.ndarray and array.flags.c_contiguous and array.dtype.kind in "biuf":
            # Gather into memory that TensorFlow takes over. mode="raise" would make a copy first.
            room = recycled((len(index), *array.shape[1:]), array.dtype)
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
                raise failure(f"Reading {name!r} failed at the items {distinct}") from None
        whole = Kind((len(index), *kind.shape), kind.dtype, kind.given)
        return items.fitted(values, whole, name, "A block of items")
