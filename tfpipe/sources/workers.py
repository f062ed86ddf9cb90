"""Worker processes from loky, which starts fresh interpreters and never forks a live TensorFlow."""

import os
import signal
import threading
import time
from collections.abc import Generator, Iterable
from concurrent.futures import BrokenExecutor
from typing import Any

import cloudpickle
import loky

from tfpipe.errors import DataError, UsageError
from tfpipe.parallel import ahead
from tfpipe.sources.fetching import Fetcher, failure

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_held: list[Any] = []  # in a worker: its fetcher, pickled until the first task


def pickled(fetcher: Fetcher) -> bytes:
    try:
        return cloudpickle.dumps(fetcher)
    except Exception as error:
        raise UsageError(
            f"The source can't be sent to worker processes ({error}). Open its files and "
            "connections in __getitem__, or pass threads=True, or workers=0."
        ) from error


def fetch(fetcher: Fetcher, tasks: Iterable[Any], workers: int) -> Generator[Any, None, None]:
    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_start,
        initargs=(pickled(fetcher), os.getpid()),
        env=_ONE_THREAD | {"CUDA_VISIBLE_DEVICES": ""},
    )
    try:
        yield from ahead(pool, _work, tasks, 3 * workers, cancel=False)
    except BrokenExecutor as error:
        raise DataError(
            f"A worker process died ({' '.join(str(error).split())}). If memory ran out, use fewer "
            "workers. With workers=0, a crash shows its cause."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _start(payload: bytes, parent: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # the rank decides, and may want to save first
    _held.append(payload)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(task: Any) -> Any:
    if isinstance(_held[0], bytes):
        try:
            _held[0] = cloudpickle.loads(_held[0])
        except Exception:
            raise failure("A worker can't load the source. Make its module importable") from None
    return _held[0](*task)
