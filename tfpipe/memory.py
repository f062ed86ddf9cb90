"""Memory for large arrays: aligned for TensorFlow, reused, and given back to the system."""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # bytes; TensorFlow copies an array that is aligned to fewer
_LARGE = 2**20  # bytes, from which an array gets a memory map of its own
_WORTH_KEEPING = 2**16  # bytes; a smaller map would only push a larger spare one out
_SPARE_BYTES = 2**28  # the most that is kept for reuse
_spare: deque[mmap.mmap] = deque(maxlen=16)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that TensorFlow takes over without a copy."""
    if np.dtype(dtype) == object:
        return np.empty(shape, object)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def recycled_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `aligned_empty`, but reuses the memory of earlier blocks that nothing refers to.

    Faulting in new pages costs more than filling them, and malloc would hoard freed ones per
    thread.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _LARGE or np.dtype(dtype) == object:
        return aligned_empty(shape, dtype)
    return writable_empty(shape, dtype)[0]


def writable_empty(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[np.ndarray, mmap.mmap]:
    """A recycled array, and a file whose writes fill it. They cost half of a row's assignment."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = _take_spare(size) or _new_pages(size)
    memory.seek(0)
    whole = np.frombuffer(memory, np.uint8)  # the base of every view that is made from it
    if size >= _WORTH_KEEPING:
        weakref.finalize(whole, _keep_spare, memory).atexit = False
    return whole.view(dtype).reshape(shape), memory


def mapped_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros whose memory goes back to the system when they are freed. malloc would keep it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _LARGE:
        return np.zeros(shape, dtype)
    return np.frombuffer(_new_pages(size), dtype).reshape(shape)


def _new_pages(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"There is no room for a block of {size:,} bytes.") from error
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


# These two take no lock: the garbage collector may call `_keep_spare` on a thread that holds it.
def _take_spare(size: int) -> mmap.mmap | None:
    with suppress(IndexError):
        for _ in range(len(_spare)):
            memory = _spare.pop()
            if len(memory) == size:
                return memory
            _spare.appendleft(memory)
    return None


def _keep_spare(memory: mmap.mmap) -> None:
    _spare.append(memory)
    with suppress(IndexError):
        while sum(map(len, _spare.copy())) > _SPARE_BYTES:
            _spare.popleft()
