"""Workers that come and go, and take their chunks from a queue."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from tfpipe.arguments import check_int
from tfpipe.chunks import jobs, tasks
from tfpipe.chunks.health import Fault, Health
from tfpipe.chunks.queues import MAX_LEASE, Folder, Queue
from tfpipe.chunks.saving import AT_ONCE
from tfpipe.distributed.world import World
from tfpipe.errors import Error, UsageError
from tfpipe.parallel import thread_pool

_PATIENCE = 90.0  # seconds before an empty SQS is believed, since its counts lag by up to a minute
# Reasons that are written to `tries/N` before an attempt, since a killed worker can write none.
_BEGUN = "its workers died, perhaps for lack of memory"
_KILLS = "it kills workers that do other chunks, perhaps for lack of memory"


def submit(job: jobs.Job, queue: str | None, code: Mapping[str, str] | None = None) -> int:
    """Queues the chunks that aren't done, also those that were set aside. Returns how many."""
    own = tasks.assign(job.ledger, queue)
    for key in job.ledger.keys("failed/") + job.ledger.keys("tries/"):
        job.ledger.put(key, None)
    job.forget_stale(World())
    job.ledger.put("sources.json", code)
    missing = job.missing()
    own.put(missing)
    return len(missing)


def check_code(job: jobs.Job, code: Mapping[str, str]) -> None:
    """Raises `UsageError` if the `--apply` files' digests, `code`, changed since submission."""
    if job.ledger.get("sources.json") not in (None, code):
        raise UsageError("The job's --apply function has changed. Submit the job again.")


def work(job: jobs.Job, lease: int = 120, attempts: int = 5) -> int:
    """Works until every chunk is done or set aside. Returns how many this worker did."""
    check_int("lease", lease, 2)
    check_int("attempts", attempts)
    if lease > MAX_LEASE:
        raise UsageError(f"A lease is at most {MAX_LEASE} seconds. It is renewed during a chunk.")
    worker = _Worker(job, lease, attempts)
    with thread_pool(AT_ONCE, "chunks") as pool:
        try:
            for future in [pool.submit(worker.loop) for _ in range(AT_ONCE)]:
                future.result()
        finally:
            worker.ending.set()
    job.ledger.check_failures()
    return len(worker.health.finished)


class _Worker:
    def __init__(self, job: jobs.Job, lease: int, attempts: int) -> None:
        self.job, self.ledger, self.lease, self.attempts = job, job.ledger, lease, attempts
        self.tasks, self.health = tasks.find(job.ledger), Health(job)
        self.queue = self.tasks.queue
        self.ending = threading.Event()
        self.checking = threading.RLock()  # one suspect chunk at a time, so a death names it
        self.idling = threading.Lock()
        self.awaited: list[int] = []  # chunks that were unsettled at the last listing
        self.busy = time.monotonic()  # when the queue was last seen to have a task

    def loop(self) -> None:
        try:
            while not self.ending.is_set():
                if self._take():
                    self.busy = time.monotonic()
                elif self._finished():
                    break
                else:
                    self.ending.wait(1)
        finally:
            self.ending.set()

    def _take(self) -> bool:
        """Handles one task, if the queue gives one of this job's."""
        if not (leased := self.queue.lease(self.lease)):
            return False
        handle, task = leased
        if not self._is_ours(task):
            self.queue.renew(handle, 2)
            return False
        settled = False
        try:
            with _renewing(self.queue, handle, self.lease):
                settled = self._settled(task["chunk"]) or self._attempt(task["chunk"])
        finally:
            self.queue.delete(handle) if settled else self.queue.renew(handle, 0)
        return True

    def _is_ours(self, task: Any) -> bool:
        if not isinstance(task, dict) or task.get("job") != self.tasks.name:
            return False
        return type(task.get("chunk")) is int and 0 <= task["chunk"] < len(self.job.chunks)

    def _settled(self, number: int) -> bool:
        """Whether the chunk is done or set aside."""
        return bool(self.ledger.done_key(number) or self.ledger.get(f"failed/{number}"))

    def _attempt(self, number: int) -> bool:
        """Returns whether the chunk is now settled. Only a healthy worker sets one aside."""
        tries = f"tries/{number}"
        before = self.ledger.get(tries)
        count, reason = before or (0, "")
        if count >= self.attempts and reason != _BEGUN:
            self.ledger.put(f"failed/{number}", reason)
            return True
        died = reason in (_BEGUN, _KILLS)
        with self.checking if died else nullcontext():
            if died:  # a worker that dies on every chunk dies here, before the try is counted
                self._check(number)
            if self.ending.is_set():
                return False
            self.ledger.put(tries, [count + 1, _KILLS if died else _BEGUN])
            fault = self.health.compute(number)
        self.ledger.put(tries, before if fault else None)
        if fault and self._check(number, fault):
            self.ledger.put(tries, [count + 1, fault.reason])
        return fault is None

    def _check(self, number: int, fault: Fault | None = None) -> bool:
        """Whether this worker is healthy. The first thread to find that it isn't raises."""
        with self.checking:
            if self.ending.is_set():
                return False
            try:
                self.health.check(number, fault)
            except Error:
                self.ending.set()
                raise
        return True

    def _finished(self) -> bool:
        """Whether all chunks are settled. It watches one at a time, since listing is slow."""
        with self.idling:
            while self.awaited and self._settled(self.awaited[-1]):
                self.awaited.pop()
            self.awaited = self.awaited or tasks.unsettled(self.ledger)
            if not self.awaited:
                return True
            if self.queue.holds(self.tasks.name):  # others hold leases, and may die
                self.busy = time.monotonic()
            elif isinstance(self.queue, Folder):
                self.tasks.restore()
                self.awaited = []
            elif time.monotonic() - self.busy > _PATIENCE:
                raise Error("The queue is empty, but chunks are missing. Submit the job again.")
            return False


@contextmanager
def _renewing(queue: Queue, handle: str, lease: int) -> Iterator[None]:
    finished = threading.Event()

    def renew() -> None:
        while not finished.wait(lease / 4):
            queue.renew(handle, lease)

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
