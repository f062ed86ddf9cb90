"""Workers that come and go, and take their chunks from a queue."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tfpipe.arguments import check_int
from tfpipe.chunks import chunk_job, queues
from tfpipe.chunks.attempts import Attempts
from tfpipe.chunks.queues import MAX_LEASE, FolderQueue, Queue
from tfpipe.chunks.saving import AT_ONCE
from tfpipe.distributed.world import World
from tfpipe.errors import Error, UsageError
from tfpipe.parallel import thread_pool

_PATIENCE = 90.0  # seconds before an empty SQS is believed, since its counts lag by up to a minute


def submit(
    job: chunk_job.ChunkJob, queue: str | None, code: Mapping[str, str] | None = None
) -> int:
    """Queues the chunks that aren't done, also those that were set aside. Returns how many."""
    queued = queues.assign_queue(job.ledger, queue)
    job.ledger.forget_tries(range(len(job.chunks)))
    job.forget_stale(World())
    job.ledger.put("sources.json", code)
    missing = job.missing()
    queued.put(missing)
    return len(missing)


def check_code(job: chunk_job.ChunkJob, code: Mapping[str, str]) -> None:
    """Raises `UsageError` if the `--apply` files' digests, `code`, changed since submission."""
    if job.ledger.get("sources.json") not in (None, code):
        raise UsageError("The job's --apply function has changed. Submit the job again.")


def work(job: chunk_job.ChunkJob, lease: int = 120, attempts: int = 5) -> int:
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
    return len(worker.attempts.finished)


class _Worker:
    def __init__(self, job: chunk_job.ChunkJob, lease: int, attempts: int) -> None:
        self.job = job
        self.ledger = job.ledger
        self.lease = lease
        self.tasks = queues.find_tasks(job.ledger)
        self.queue = self.tasks.queue
        self.attempts = Attempts(job, attempts, queued=True)
        self.ending = self.attempts.ending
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
        leased = self.queue.lease(self.lease)
        if not leased:
            return False
        handle, task = leased
        if not self._is_ours(task):
            self.queue.renew(handle, 2)
            return False
        settled = False
        try:
            with _renewing(self.queue, handle, self.lease):
                number = task["chunk"]
                settled = self.ledger.is_settled(number) or self.attempts.attempt(number)
        finally:
            if settled:
                self.queue.delete(handle)
            else:
                self.queue.renew(handle, 0)
        return True

    def _is_ours(self, task: Any) -> bool:
        if not isinstance(task, dict) or task.get("job") != self.tasks.name:
            return False
        return type(task.get("chunk")) is int and 0 <= task["chunk"] < len(self.job.chunks)

    def _finished(self) -> bool:
        """Whether all chunks are settled. It watches one at a time, since listing is slow."""
        with self.idling:
            while self.awaited and self.ledger.is_settled(self.awaited[-1]):
                self.awaited.pop()
            self.awaited = self.awaited or queues.unsettled(self.ledger)
            if not self.awaited:
                return True
            if self.queue.holds(self.tasks.name):  # others hold leases, and may die
                self.busy = time.monotonic()
            elif isinstance(self.queue, FolderQueue):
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
