"""Blocks: the arrays that a source reads for several steps at once, and their memory."""

import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Arrays = dict[str, np.ndarray]
Block = dict[str, Any]  # for each field, an array with an entry for each row, or a `Ragged`

_ALIGNMENT = 64  # bytes; TensorFlow copies an array that is aligned to fewer
_LARGE = 2**20  # bytes, from which an array gets a memory map of its own
_SPARE_BYTES = 2**27  # the most that is kept for reuse
_spare: deque[mmap.mmap] = deque(maxlen=16)


@dataclass(frozen=True)
class Ragged:
    """A field whose shape differs between steps: their arrays, flat and end to end."""

    values: np.ndarray
    shapes: np.ndarray  # of each step's array

    @classmethod
    def of(cls, steps: Sequence[np.ndarray]) -> "Ragged":
        shapes = np.array([step.shape for step in steps], np.int64)
        return cls(np.concatenate(steps, axis=None), shapes)


def as_ragged(field: np.ndarray | Ragged, sizes: np.ndarray) -> Ragged:
    """`sizes` are the steps' numbers of rows."""
    if isinstance(field, Ragged):
        return field
    shapes = np.empty((len(sizes), field.ndim), np.int64)
    shapes[:, 0], shapes[:, 1:] = sizes, field.shape[1:]
    return Ragged(field.ravel(), shapes)


def as_rows(field: np.ndarray | Ragged) -> np.ndarray:
    """A field as one array with an entry for each row. All its rows must have one shape."""
    if isinstance(field, Ragged):
        return field.values.reshape(field.shapes[:, 0].sum(), *field.shapes[0, 1:])
    return field


def steps_of(field: np.ndarray | Ragged, sizes: np.ndarray) -> list[np.ndarray]:
    """Splits a field into one array for each step. `sizes` are the steps' numbers of rows."""
    if isinstance(field, Ragged):
        flat = steps_of(field.values, field.shapes.prod(axis=1))
        return list(map(np.ndarray.reshape, flat, field.shapes.tolist()))
    ends = np.cumsum(sizes).tolist()
    return [field[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def only_in(rows: np.ndarray, field: np.ndarray | Ragged) -> np.ndarray | Ragged:
    """A copy of the field, with zeros in each row whose bool is false."""
    values = (field.values if isinstance(field, Ragged) else field).copy()
    if not isinstance(field, Ragged):
        values[~rows] = 0
        return values
    row_sizes = np.repeat(field.shapes[:, 1:].prod(axis=1), field.shapes[:, 0])
    values[np.repeat(~rows, row_sizes)] = 0
    return Ragged(values, field.shapes)


def each_step(block: Block, sizes: np.ndarray) -> Iterator[Arrays]:
    steps = zip(*(steps_of(field, sizes) for field in block.values()), strict=True)
    return (dict(zip(block, step, strict=True)) for step in steps)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that TensorFlow takes over without a copy."""
    if np.dtype(dtype) == object:
        return np.empty(shape, object)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def recycled(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `aligned_empty`, but reuses the memory of earlier blocks that nothing refers to.

    Faulting in new pages costs more than filling them, and malloc would hoard freed ones per
    thread.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _LARGE or np.dtype(dtype) == object:
        return aligned_empty(shape, dtype)
    memory = _spare_of(size) or _pages(size)
    whole = np.frombuffer(memory, np.uint8)  # the base of every view that is made from it
    weakref.finalize(whole, _keep, memory).atexit = False
    return whole.view(dtype).reshape(shape)


def mapped_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros whose memory goes back to the system when they are freed. malloc would keep it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _LARGE:
        return np.zeros(shape, dtype)
    return np.frombuffer(_pages(size), dtype).reshape(shape)


def _pages(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"There is no room for a block of {size:,} bytes.") from error
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


# These two take no lock: the garbage collector may call `_keep` on a thread that already holds it.
def _spare_of(size: int) -> mmap.mmap | None:
    with suppress(IndexError):
        for _ in range(len(_spare)):
            if len(memory := _spare.pop()) == size:
                return memory
            _spare.appendleft(memory)
    return None


def _keep(memory: mmap.mmap) -> None:
    _spare.append(memory)
    with suppress(IndexError):
        while sum(map(len, _spare.copy())) > _SPARE_BYTES:
            _spare.popleft()


class SharedBlock:
    """Arrays whose rows the sources of a join fill, each on its own threads.

    The arrays are allocated on first use, since a request may be taken long before it is read.
    """

    def __init__(self, rows: int) -> None:
        self.rows, self._lock = rows, threading.Lock()
        self.arrays: Arrays = {}

    def array(self, name: str, shape: tuple[Any, ...], dtype: DTypeLike) -> np.ndarray:
        with self._lock:
            if name not in self.arrays:
                self.arrays[name] = recycled((self.rows, *shape), dtype)
            return self.arrays[name]
