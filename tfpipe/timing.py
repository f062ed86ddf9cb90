"""Times a piece of work, or a stream of batches."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import psutil


def rate(batches: Iterable[object], batch_size: int, seconds: float, warm_up: int = 2) -> float:
    """Examples a second from an endless stream, once it has given `warm_up` batches."""
    count, elapsed = _count_for(seconds, _warmed_up(batches, warm_up))
    return count * batch_size / elapsed


def rates(
    batches: Iterable[object], batch_size: int, seconds: float, warm_up: int
) -> tuple[float, float]:
    """`rate`, and the examples for each CPU second of this process and its workers."""
    stream = _warmed_up(batches, warm_up)
    workers = psutil.Process().children(recursive=True)
    cpu_before = _cpu_seconds(workers)
    count, elapsed = _count_for(seconds, stream)
    examples = count * batch_size
    return examples / elapsed, examples / (_cpu_seconds(workers) - cpu_before)


def _warmed_up(batches: Iterable[object], count: int) -> Iterator[object]:
    stream = iter(batches)
    for _ in range(count):
        next(stream)
    return stream


def _count_for(seconds: float, stream: Iterator[object]) -> tuple[int, float]:
    """How many batches came, at least three, and in how many seconds."""
    start = time.perf_counter()
    count = 0
    while (elapsed := time.perf_counter() - start) < seconds or count < 3:
        next(stream)
        count += 1
    return count, elapsed


def _cpu_seconds(workers: list[psutil.Process]) -> float:
    seconds = time.process_time()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(worker.cpu_times()[:2])
    return seconds


def timed(work: Callable[[], object]) -> float:
    """Seconds. What `work` returns is freed afterwards, so closing an iterator isn't timed."""
    start = time.perf_counter()
    kept = work()
    seconds = time.perf_counter() - start
    del kept
    return seconds
