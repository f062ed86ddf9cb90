"""Times a piece of work, or a stream of batches."""

import time
from collections.abc import Callable, Iterable


def rate(batches: Iterable[object], batch_size: int, seconds: float, warm_up: int = 2) -> float:
    """Examples a second from an endless stream, once it has given `warm_up` batches."""
    stream = iter(batches)
    for _ in range(warm_up):
        next(stream)
    start = time.perf_counter()
    count = 0
    while (elapsed := time.perf_counter() - start) < seconds or count < 3:
        next(stream)
        count += 1
    return count * batch_size / elapsed


def timed(work: Callable[[], object]) -> float:
    """Seconds. What `work` returns is freed afterwards, so closing an iterator isn't timed."""
    start = time.perf_counter()
    kept = work()
    seconds = time.perf_counter() - start
    del kept
    return seconds
