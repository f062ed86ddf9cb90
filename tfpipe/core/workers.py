"""Worker processes for users' code.

They are loky's, which starts fresh interpreters and never forks a live TensorFlow.
"""

import io
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import cloudpickle
import loky

from tfpipe import seeding
from tfpipe.errors import UsageError, current_error, import_extra

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
_state: list[Any] = []  # in a worker: its work, pickled until the first task, and `inherited`


class _Pickler(cloudpickle.Pickler):
    """Code that refers to a global generator gets the worker's own, and not a copy."""

    def reducer_override(self, value: Any) -> Any:
        for number, generator in enumerate(seeding.global_generators()):
            if value is generator:
                return _global_generator, (number,)
        return super().reducer_override(value)


def _global_generator(number: int) -> Any:
    if number >= len(seeding.global_generators()):
        import_extra("torch", "torch")
    return seeding.global_generators()[number]


def pickled(work: object, what: str, remedy: str) -> bytes:
    try:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(work)
        return buffer.getvalue()
    except Exception as error:
        raise UsageError(f"{what} can't be sent to worker processes ({error}). {remedy}") from error


@contextmanager
def worker_pool(count: int, work: bytes, inherited: object = None) -> Iterator[Executor]:
    """Processes that each have one thread, no GPU, and a copy of the `pickled` work.

    `inherited` is sent as they start, so it may hold open files.
    """
    owner = os.getpid()
    pool = loky.ProcessPoolExecutor(
        count,
        initializer=_start_worker,
        initargs=(work, inherited, owner),
        env=dict.fromkeys(_THREAD_COUNTS, "1") | {"CUDA_VISIBLE_DEVICES": ""},
    )
    try:
        yield pool
    finally:
        if os.getpid() == owner:  # a forked child must leave its parent's workers alone
            pool.shutdown(kill_workers=True)


def own_work(what: str) -> tuple[Any, Any]:
    """In a worker: its work, and what it has inherited."""
    if isinstance(_state[0], bytes):
        try:
            _state[0] = cloudpickle.loads(_state[0])
        except Exception:
            raise current_error(f"A worker can't load {what}. Make its module importable") from None
    work, inherited = _state
    return work, inherited


def _start_worker(work: bytes, inherited: object, parent: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # the rank handles these, and may save first
    _state.extend([work, inherited])

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
