"""The global generators of Python, NumPy and (if it is loaded) PyTorch."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_lock = threading.RLock()


def _torch() -> Any:
    # torch.manual_seed takes forty times as long, because it also seeds every kind of GPU.
    return getattr(sys.modules.get("torch"), "default_generator", None)


def generators() -> list[Any]:
    """The objects behind `random.random`, `np.random.rand` and `torch.rand`."""
    torch = [] if _torch() is None else [_torch()]
    return [vars(random)["_inst"], vars(np.random.mtrand)["_rand"], *torch]


def seed(bits: int) -> None:
    random.seed(bits)
    np.random.seed(bits >> 32)  # PyTorch has the same algorithm, so give NumPy other bits
    if generator := _torch():
        generator.manual_seed(bits)


def state() -> tuple[Any, Any, Any]:
    generator = _torch()
    return random.getstate(), np.random.get_state(), generator and generator.get_state()


def restore(saved: tuple[Any, Any, Any]) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    if saved[2] is not None:
        _torch().set_state(saved[2])


def drawn_since(saved: tuple[Any, Any, Any]) -> bool:
    """Whether any global generator has been used since `saved = state()`."""
    python, numpy, torch = state()
    alike = python == saved[0] and all(map(np.array_equal, numpy, saved[1]))
    return not (alike and np.array_equal(torch, saved[2]))


@contextmanager
def borrowed(bits: int) -> Iterator[None]:
    """Seeds the generators for one pipeline at a time, and leaves them as the program had them."""
    with _lock:
        saved = state()
        try:
            seed(bits)
            yield
        finally:
            restore(saved)
