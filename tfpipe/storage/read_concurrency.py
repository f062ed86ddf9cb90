"""How long the storage takes to answer, and so how many reads to keep in flight."""

import itertools
import math
import os
import resource
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakValueDictionary

from tfpipe.parallel import thread_pool

MEMORY = 2**28  # bytes of the blocks that an iterator reads ahead
_TASKS = resource.getrlimit(resource.RLIMIT_NPROC)[0]  # the limit on all the user's threads
_SHARE = 2**20 if _TASKS == resource.RLIM_INFINITY else max(1, _TASKS // 32)
MOST_IN_FLIGHT = min(2048, _SHARE)
MOST_IN_PYTHON = min(512, _SHARE)  # more threads would only wait for the GIL
MOST_BLOCKS = 64
_CACHED = 1e-4  # seconds; blocks that wait less came from memory, and say nothing of the storage
_THREADS_PER_BLOCK = 8  # with more, switching threads would cost more than it saves
_READS_PER_SECOND, _BYTES_PER_SECOND = 100_000, 6e9  # the most that `in_flight` aims at
_LEAST_SHARE = 0.25  # of those rates
_HEADROOM = 4  # times the recent demand
_RECENT = 0.25  # seconds
_FROM_MEMORY = 2.5e-5  # seconds; a mean wait below it is the scheduler's
_UNNOTICED = 2e-4  # seconds; from Python, a shorter wait can't be told from the read's own work

T = TypeVar("T")
_pools: WeakValueDictionary[int, futures.Executor] = WeakValueDictionary()


@dataclass(eq=False)
class ReadTimings:
    """Timings of one source's reads. Threads update it without a lock, since estimates suffice.

    Attributes:
        most: The limit on reads in flight.
        wait: Seconds that a read waits, over the last few blocks. None before the first read.
        shortest: The shortest wait, which is closest to the storage's own latency.
        reads, size: The reads and bytes of the largest call.
        totals: The sums of `reads`, `bytes`, `waited` seconds and `reopened` files.
    """

    most: int = MOST_IN_FLIGHT
    wait: float | None = None
    shortest: float = math.inf
    reads: int = 1
    size: int = 1
    totals: Counter[str] = field(default_factory=Counter)
    _demand: float = 0  # reads a second, up to `_asked_at`
    _asked_at: float = 0
    _blocks: int = 1
    _sources: int = 1

    def note_call(self, reads: int, size: int) -> None:
        """Some reads that are asked for together. A block takes one call or several."""
        self.totals["reads"] += reads
        self.totals["bytes"] += size
        now = time.monotonic()
        fading = math.exp(min(self._asked_at - now, 0) / _RECENT)
        self._demand = fading * self._demand + reads / _RECENT
        self._asked_at = now
        if size >= self.size:
            self.reads = reads
            self.size = size

    def note_waits(self, reads: int, seconds: float) -> None:
        self.totals["waited"] += seconds  # type: ignore[assignment]
        wait = seconds / reads
        if self.wait is None:
            self.wait = wait
        else:
            self.wait = 0.75 * self.wait + 0.25 * wait
        if wait > _CACHED:
            self.shortest = min(self.shortest, wait)

    @property
    def in_flight(self) -> int:
        """By Little's law: the rate that is wanted, times the wait.

        It follows the demand, since a burst of reads keeps the training loop off its core.
        """
        bytes_per_read = max(self.totals["bytes"] / max(self.totals["reads"], 1), 1)
        highest = min(_READS_PER_SECOND, _BYTES_PER_SECOND / bytes_per_read)
        rate = min(max(_HEADROOM * self._demand, _LEAST_SHARE * highest), highest)
        return min(math.ceil(rate * (self.wait or 0)), self.most)

    @property
    def from_memory(self) -> bool:
        """Whether reads are known not to wait."""
        return self.wait is not None and self.wait < _FROM_MEMORY

    def threads(self, most: int) -> int:
        """How many threads share a call's reads, if all blocks together may have `most`."""
        if self.from_memory:
            return 1
        # A block's sources are read one after another.
        wanted = min(self.in_flight * self._sources, most)
        return max(1, math.ceil(wanted / self._blocks))


def blocks_ahead(
    read_timings: Sequence[ReadTimings], least: int, most: int, block_bytes: int = 0
) -> int:
    """How many blocks to read at once, each of which has a part from each of `read_timings`."""
    wanted = sum(
        timings.in_flight // min(timings.reads, _THREADS_PER_BLOCK) for timings in read_timings
    )
    room = MEMORY // max(1, block_bytes, sum(timings.size for timings in read_timings))
    count = min(max(least, min(wanted, room, MOST_BLOCKS)), most)
    for timings in read_timings:
        timings._blocks = count
        timings._sources = len(read_timings)
    return count


def shared_pool() -> futures.Executor:
    """The process's threads for reading. They end when its last user lets go."""
    return _pools.setdefault(os.getpid(), thread_pool(MOST_IN_PYTHON, "ranges"))


def read_in_shares(
    read_some: Callable[[int, int], float], count: int, timings: ReadTimings, pool: futures.Executor
) -> None:
    """Does a call's `count` reads, on as many of Python's threads as the storage needs.

    `read_some(first, stop)` does those reads, and returns the seconds that they waited.
    """
    first = 0
    if timings.wait is None:  # time one read, to choose the number of threads
        timings.note_waits(1, read_some(0, 1))
        first = 1
    if count > first:
        waits = in_shares(read_some, range(first, count), timings.threads(MOST_IN_PYTHON), pool)
        timings.note_waits(count - first, sum(waits))


def in_shares(
    work: Callable[[int, int], T], calls: range, threads: int, pool: futures.Executor
) -> list[T]:
    """Divides some calls to the storage among threads. Each does `work(first, stop)`."""
    shares = min(threads, len(calls))
    if shares < 2:
        return [work(calls.start, calls.stop)]
    cuts = [calls.start + len(calls) * share // shares for share in range(shares + 1)]
    started = [pool.submit(work, *pair) for pair in itertools.pairwise(cuts[1:])]
    try:
        own = work(cuts[0], cuts[1])
    finally:
        futures.wait(started)  # they write into the caller's buffers
    return [own, *(future.result() for future in started)]


def noticed_wait(reads: Sequence[tuple[float, int]]) -> float:
    """The seconds spent waiting for the storage, from the seconds and bytes of reads in Python."""
    waits = [seconds for seconds, size in reads if seconds > _UNNOTICED + size / 1e9]
    # If few reads waited, they waited for the GIL, and more threads would make that worse.
    return sum(waits) if len(waits) > len(reads) / 10 else 0.0
