"""How long the storage takes to answer, and so how many reads to keep in flight."""

import math
import resource
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

MEMORY = 2**28  # bytes of the blocks that an iterator reads ahead
_TASKS = resource.getrlimit(resource.RLIMIT_NPROC)[0]  # the limit on all the user's threads
MOST_IN_FLIGHT = 512 if _TASKS == resource.RLIM_INFINITY else max(1, min(512, _TASKS // 32))
MOST_BLOCKS = 64
_CACHED = 1e-4  # seconds; blocks that wait less came from memory, and say nothing of the storage
_THREADS_PER_BLOCK = 8  # with more, switching threads would cost more than it saves
_READS_PER_SECOND, _BYTES_PER_SECOND = 50_000, 3e9  # the rates that `in_flight` aims at


@dataclass(eq=False)
class ReadTimings:
    """Timings of one source's reads. Threads update it without a lock, since estimates suffice.

    Attributes:
        most: The limit on reads in flight.
        wait: Seconds that a read waits, over the last few blocks. None before the first read.
        shortest: The shortest wait, which is closest to the storage's own latency.
        reads, size: The largest block's reads and bytes.
        totals: The sums of `reads`, `bytes`, `waited` seconds and `reopened` files.
    """

    most: int = MOST_IN_FLIGHT
    wait: float | None = None
    shortest: float = math.inf
    reads: int = 1
    size: int = 1
    totals: Counter[str] = field(default_factory=Counter)
    _blocks: int = 1
    _sources: int = 1

    def note_block(self, reads: int, size: int) -> None:
        if size >= self.size:
            self.reads = reads
            self.size = size

    def note_wait(self, wait: float) -> None:
        if self.wait is None:
            self.wait = wait
        else:
            self.wait = 0.75 * self.wait + 0.25 * wait
        if wait > _CACHED:
            self.shortest = min(self.shortest, wait)

    @property
    def in_flight(self) -> int:
        """By Little's law: the rate that is wanted, times the wait."""
        rate = min(_READS_PER_SECOND, _BYTES_PER_SECOND * self.reads / self.size)
        return min(math.ceil(rate * (self.wait or 0)), self.most)

    @property
    def from_memory(self) -> bool:
        """Whether reads are known not to wait."""
        return self.wait is not None and self.in_flight < 2

    @property
    def threads(self) -> int:
        """How many threads share a block's reads. A block's sources are read one after another."""
        wanted = min(self.in_flight * self._sources, MOST_IN_FLIGHT)
        return max(1, math.ceil(wanted / self._blocks))


def blocks_ahead(read_timings: Sequence[ReadTimings], least: int, most: int) -> int:
    """How many blocks to read at once, each of which has a part from each of `read_timings`."""
    wanted = sum(
        timings.in_flight // min(timings.reads, _THREADS_PER_BLOCK) for timings in read_timings
    )
    room = MEMORY // max(1, sum(timings.size for timings in read_timings))
    count = min(max(least, min(wanted, room, MOST_BLOCKS)), most)
    for timings in read_timings:
        timings._blocks = count
        timings._sources = len(read_timings)
    return count
