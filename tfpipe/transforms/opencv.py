"""Calls OpenCV on arrays of any type and any number of channels, on the caller's thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np

# OpenCV has fast and precise code for these. It rounds positions for some others.
TYPES = tuple(map(np.dtype, (np.uint8, np.uint16, np.float32)))
CHANNELS = (1, 3, 4)

_lock = threading.RLock()  # the garbage collector may close an iterator while it is held
_thread_counts: list[int] = []  # an entry for each user, all with the count to restore


@contextmanager
def without_own_threads() -> Iterator[None]:
    """OpenCV's threads would spin, and double the CPU time of a small picture.

    It has only one setting for the whole process, so the last user restores it.
    """
    with _lock:
        if _thread_counts:
            _thread_counts.append(_thread_counts[0])
        else:
            _thread_counts.append(cv2.getNumThreads())
            cv2.setNumThreads(1)
    try:
        yield
    finally:
        with _lock:
            count = _thread_counts.pop()
            if not _thread_counts:
                cv2.setNumThreads(count)


def as_plane(picture: np.ndarray) -> np.ndarray:
    """A volume's planes one below the other, for work that doesn't look at neighbours."""
    return picture if picture.ndim < 4 else picture.reshape(-1, *picture.shape[2:])


def store(out: np.ndarray, values: np.ndarray) -> None:
    """For whole numbers, floats are rounded, and clipped to the type's limits."""
    if values.dtype.kind == "f" and out.dtype.kind in "iu":
        limits = np.iinfo(out.dtype)
        if out.dtype.itemsize > 2:
            values = values.astype(np.float64)  # in which the limits are exact
        values = np.rint(values).clip(limits.min, limits.max)
    out[...] = values.reshape(out.shape)
