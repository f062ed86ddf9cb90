"""Worker processes from loky, which starts fresh interpreters and never forks a live TensorFlow."""

import io
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from multiprocessing.reduction import DupFd
from typing import Any

import cloudpickle
import loky

from tfpipe import seeding
from tfpipe.errors import DataError, UsageError, import_extra
from tfpipe.parallel import ahead
from tfpipe.sources.batching import failure
from tfpipe.sources.fetching import ALL, Fetcher, Task

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_IDLE = -2  # in a task's slot while no worker has it
_LISTED = 32  # item numbers of a task, in an error
_worker_state: list[Any] = []  # the fetcher (pickled until the first task), and the slots


class _Pickler(cloudpickle.Pickler):
    """A source that refers to a global generator gets the worker's own, and not a copy."""

    def reducer_override(self, value: Any) -> Any:
        for number, generator in enumerate(seeding.generators()):
            if value is generator:
                return _global_generator, (number,)
        return super().reducer_override(value)


def _global_generator(number: int) -> Any:
    if number >= len(seeding.generators()):
        import_extra("torch", "torch")
    return seeding.generators()[number]


class _Slots:
    """Shared memory with a number for each task under way: the item that is being fetched.

    It is unpickled in a worker as a view of the same `values`.
    """

    def __init__(self, count: int) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(_IDLE.to_bytes(8, sys.byteorder, signed=True) * count)
        self.values = memoryview(mmap.mmap(self.file.fileno(), 0)).cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped, (DupFd(self.file.fileno()),)


def _mapped(inherited: Any) -> memoryview:
    return memoryview(mmap.mmap(inherited.detach(), 0)).cast("q")


def pickled(fetcher: Fetcher) -> bytes:
    try:
        _Pickler(buffer := io.BytesIO()).dump(fetcher)
        return buffer.getvalue()
    except Exception as error:
        raise UsageError(
            f"The source can't be sent to worker processes ({error}). Open its files and "
            "connections in __getitem__, or pass threads=True, or workers=0."
        ) from error


def fetch(fetcher: Fetcher, tasks: Iterable[Task], workers: int) -> Generator[Any, None, None]:
    """Yields each task's block, in order. It raises `DataError` if a worker dies."""
    depth, given, owner = 3 * workers, {}, os.getpid()
    slots = _Slots(depth)

    def numbered() -> Iterator[tuple[int, Task]]:
        for number, task in enumerate(tasks):
            given[number % depth] = task
            yield number % depth, task

    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_start,
        initargs=(pickled(fetcher), slots, os.getpid()),
        env=_ONE_THREAD | {"CUDA_VISIBLE_DEVICES": ""},
    )
    try:
        yield from ahead(pool, _work, numbered(), depth, cancel=False)
    except BrokenExecutor as error:
        held = _being_fetched(slots.values, given, fetcher.samples or 1)
        raise DataError(
            f"A worker process died, with {held} being fetched ({' '.join(str(error).split())}). "
            "If memory ran out, use fewer workers. With workers=0, a crash shows its cause."
        ) from None
    finally:
        if os.getpid() == owner:  # a forked child must leave its parent's workers alone
            pool.shutdown(kill_workers=True)
        slots.file.close()


def _being_fetched(slots: memoryview, given: Mapping[int, Task], samples: int) -> str:
    """The items that the workers are fetching, in words."""
    found = []
    for slot, task in given.items():
        if slots[slot] == ALL:
            numbers = list(dict.fromkeys(number // samples for number in task.index))
            more = f" and {len(numbers) - _LISTED} more" * (len(numbers) > _LISTED)
            found.append(f"the items {numbers[:_LISTED]}{more}")
        elif slots[slot] != _IDLE:
            found.append(f"item {slots[slot]}")
    return " and ".join(found) or "no item"


def _start(payload: bytes, slots: memoryview, parent: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # the rank handles these, and may save first
    _worker_state.extend([payload, slots])

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(numbered: tuple[int, Task]) -> Any:
    if isinstance(_worker_state[0], bytes):
        try:
            _worker_state[0] = cloudpickle.loads(_worker_state[0])
        except Exception:
            raise failure("A worker can't load the source. Make its module importable") from None
    (fetcher, slots), (slot, task) = _worker_state, numbered
    fetcher.current, slots[slot] = slots[slot:], ALL
    try:
        return fetcher(task)
    finally:
        slots[slot] = _IDLE
