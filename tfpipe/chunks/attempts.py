"""Trying chunks again, and setting aside those that always fail.

A worker of a queue may itself be broken, and must then set no chunk aside. It tells by whether it
can still compute other chunks.
"""

import itertools
import random
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from tfpipe.chunks.chunk_job import ChunkJob
from tfpipe.chunks.ledger import Attempt, Tries
from tfpipe.errors import DataError, Error, indented_lines
from tfpipe.imaging.volume import describe_box, take_timings

_PROOFS = 3  # done chunks that a worker must fail, to count as broken
_MOST_NOTES = 1000  # done chunks among which those are chosen
_MOST_MISSING = 32  # chunks that are tried all over the volume, if that decides nothing


@dataclass(frozen=True)
class Failure:
    number: int
    error: str
    steps: frozenset[str]  # that the chunk had entered


class Attempts:
    """One process's attempts at chunks. Threads may share it.

    Args:
        limit: How often a chunk is tried, by all processes together.
        queued: Whether this is a queue's worker, which checks itself and reports each chunk.

    Attributes:
        finished: The chunks that it did, without those that it only repeated.
        ending: Set once no further chunk may be started.
    """

    def __init__(self, job: ChunkJob, limit: int, queued: bool) -> None:
        self.job = job
        self.ledger = job.ledger
        self.limit = limit
        self.queued = queued
        self.finished: set[int] = set()
        self.ending = threading.Event()
        self._checking = threading.RLock()  # one suspect chunk at a time, so that a death names it
        self._last_control: int | None = None

    def attempt(self, number: int) -> bool:
        """Tries the chunk once. Returns whether it is now done or set aside."""
        tries = self.ledger.tries(number)
        # A death proves nothing against the chunk, unless the worker had just been checked.
        if tries.count >= self.limit and tries.last is not Attempt.STARTED:
            self.ledger.set_aside(number, tries)
            return True
        a_worker_died = tries.last in (Attempt.STARTED, Attempt.STARTED_AFTER_CHECK)
        with self._checking if a_worker_died else nullcontext():
            if a_worker_died:  # one that dies on every chunk dies here, before the try is counted
                self._is_healthy(number, None)
            if self.ending.is_set():
                return False
            if a_worker_died:
                started = Attempt.STARTED_AFTER_CHECK
            else:
                started = Attempt.STARTED
            self.ledger.note_tries(number, Tries(tries.count + 1, started))
            failure = self._compute(number)
        if failure is None:
            self.ledger.note_tries(number, Tries())
            return True
        self.ledger.note_tries(number, tries)  # the failure counts only if it is the chunk's
        if self._is_healthy(number, failure):
            self.ledger.note_tries(number, Tries(tries.count + 1, Attempt.FAILED, failure.error))
        return False

    def _compute(self, number: int, is_repeat: bool = False) -> Failure | None:
        try:
            self.job.compute(number)
        except Exception as error:
            return Failure(number, f"{type(error).__name__}: {error}", frozenset(take_timings()))
        if not is_repeat:
            self.finished.add(number)
            if self.queued:  # in one write, so that two threads' lines don't mix
                print(f"Did {self._name(number)}.\n", end="", flush=True)
        return None

    def _is_healthy(self, number: int, failure: Failure | None) -> bool:
        """The first thread to find that this worker isn't raises, and the others get False."""
        if not self.queued:
            return True
        with self._checking:
            if self.ending.is_set():
                return False
            try:
                self._check_health(number, failure)
            except Error:
                self.ending.set()
                raise
        return True

    def _check_health(self, number: int, failure: Failure | None) -> None:
        """Raises unless this worker can now compute a chunk other than `number`.

        That chunk must reach the same steps as `failure`. A masked chunk never runs the network,
        so it would prove nothing about a failure there.
        """
        steps = failure.steps if failure else frozenset()
        is_only_chunk = failure and len(self.job.chunks) == 1
        controls = [number] * _PROOFS if is_only_chunk else self._controls(number, steps)
        failures = []
        any_passed = False
        failed_done_chunks = 0
        for control in controls:
            was_done = self.ledger.done_key(control) is not None
            failed = self._compute(control, is_repeat=was_done)
            if failed:
                failures.append(failed)
                failed_done_chunks += was_done
                if failed_done_chunks == _PROOFS:
                    break
            elif self._reached(self.ledger.done_key(control), steps):
                self._last_control = control
                return
            else:
                any_passed = True
        if not failures and (any_passed or not failure):
            return

        lines = [f"{self._name(f.number)}: {f.error}" for f in (failure, *failures) if f]
        listed = indented_lines(list(dict.fromkeys(lines)), 5)
        if failed_done_chunks:
            raise Error(
                "This worker is broken, and stops: it also fails chunks that were done before. "
                f"Its chunks stay queued for other workers.{listed}"
            )
        raise DataError(
            "This worker stops, since every chunk that it tried fails. Either it is broken, or the "
            f"job's input or model is. The chunks stay queued for other workers.{listed}"
        )

    def _controls(self, number: int, steps: frozenset[str]) -> Iterator[int]:
        """Chunks to test the worker on: done ones first, since they are known to be good."""
        if self._last_control is not None and self._last_control != number:
            yield self._last_control
        done = self.ledger.done_keys()
        sample = random.sample(sorted(done), min(len(done), _MOST_NOTES))
        alike = (other for other in sample if self._reached(done[other], steps))
        yield from list(itertools.islice(alike, _PROOFS)) or sample[:1]

        # Evenly spread, since bad chunks are often neighbours.
        skipped = {number, *done, *self.ledger.numbers("failed")}
        missing = [other for other in range(len(self.job.chunks)) if other not in skipped]
        stride = max(1, len(missing) // _MOST_MISSING)
        spread = missing[random.randrange(stride) :: stride]
        yield from random.sample(spread, len(spread))

    def _reached(self, done_key: str | None, steps: frozenset[str]) -> bool:
        note = done_key and self.ledger.get(done_key)
        return steps <= set(note["seconds"] if note else ())

    def _name(self, number: int) -> str:
        return f"chunk {number} ({describe_box(self.job.chunks[number])})"
