"""Tells a bad chunk from a broken worker: a healthy worker can still compute other chunks."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from tfpipe.chunks.jobs import Job
from tfpipe.errors import DataError, Error, indented_lines
from tfpipe.imaging.volume import describe, take_timings

_DONE = 3  # done chunks that a worker must fail, to count as broken
_NOTES = 1000  # done chunks among which those are chosen
_MISSING = 32  # chunks that are tried all over the volume, if that decides nothing


@dataclass(frozen=True)
class Fault:
    number: int
    reason: str
    steps: frozenset[str]  # that the chunk had entered


class Health:
    """Computes one worker's chunks, and checks the worker after a failure."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.finished: set[int] = set()  # by this worker, without those that it only repeated
        self.control: int | None = None  # the chunk that last showed it to be healthy

    def compute(self, number: int, repeat: bool = False) -> Fault | None:
        try:
            self.job.compute(number)
        except Exception as error:
            return Fault(number, f"{type(error).__name__}: {error}", frozenset(take_timings()))
        if not repeat:
            self.finished.add(number)
            print(
                f"Did chunk {number} ({describe(self.job.chunks[number])}).\n", end="", flush=True
            )
        return None

    def check(self, number: int, fault: Fault | None = None) -> None:
        """Raises unless this worker can now compute a chunk other than `number`.

        That chunk must reach the same steps as `fault`. A masked chunk never runs the network, so
        it would prove nothing about a failure there.
        """
        ledger, steps = self.job.ledger, fault.steps if fault else frozenset()
        faults: list[Fault] = []
        passed, known_good = False, 0
        alone = fault and len(self.job.chunks) == 1  # there is no other chunk, so try it again
        for other in [number] * _DONE if alone else self._controls(number, steps):
            done = ledger.done_key(other) is not None
            if failed := self.compute(other, repeat=done):
                faults.append(failed)
                known_good += done
                if known_good == _DONE:
                    break
            elif self._reached(ledger.done_key(other), steps):
                self.control = other
                return
            else:
                passed = True
        if not faults and (passed or not fault):
            return
        named = indented_lines(
            list(dict.fromkeys(map(self._name, filter(None, [fault, *faults])))), 5
        )
        if known_good:
            raise Error(
                "This worker is broken, and stops: it also fails chunks that were done before. "
                f"Its chunks stay queued for other workers.{named}"
            )
        raise DataError(
            "This worker stops, since every chunk that it tried fails. Either it is broken, or the "
            f"job's input or model is. The chunks stay queued for other workers.{named}"
        )

    def _controls(self, number: int, steps: frozenset[str]) -> Iterator[int]:
        """Chunks to test the worker on: done ones first, since they are known to be good."""
        ledger = self.job.ledger
        if self.control is not None and self.control != number:
            yield self.control
        done = ledger.done_keys()
        some = random.sample(sorted(done), min(len(done), _NOTES))
        alike = (other for other in some if self._reached(done[other], steps))
        yield from list(itertools.islice(alike, _DONE)) or some[:1]
        # Evenly spread, since bad chunks are often neighbours.
        skipped = {number, *done, *ledger.numbers("failed")}
        missing = [other for other in range(len(self.job.chunks)) if other not in skipped]
        stride = max(1, len(missing) // _MISSING)
        spread = missing[random.randrange(stride) :: stride]
        yield from random.sample(spread, len(spread))

    def _reached(self, key: str | None, steps: frozenset[str]) -> bool:
        note = key and self.job.ledger.get(key)
        return steps <= set(note["seconds"] if note else ())

    def _name(self, fault: Fault) -> str:
        return f"chunk {fault.number} ({describe(self.job.chunks[fault.number])}): {fault.reason}"
