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
    # An iterator that is left open may be closed at exit, after the module's names are gone.
    lock = _lock
    counts = _thread_counts
    set_threads = cv2.setNumThreads
    with lock:
        if counts:
            counts.append(counts[0])
        else:
            counts.append(cv2.getNumThreads())
            set_threads(1)
    try:
        yield
    finally:
        with lock:
            count = counts.pop()
            if not counts:
                set_threads(count)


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
