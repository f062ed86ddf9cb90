"""Workers that come and go, and take their chunks from a queue."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tfpipe.chunks import jobs
from tfpipe.chunks.queues import MAX_LEASE, Queue, open_queue
from tfpipe.chunks.saving import AT_ONCE
from tfpipe.errors import Error, UsageError, check_int
from tfpipe.imaging import ledger, stores
from tfpipe.imaging.volume import describe
from tfpipe.parallel import threads
from tfpipe.storage import cache

_PATIENCE = 90.0  # seconds for which an empty queue is doubted: SQS's counts lag by up to a minute


def submit(job: jobs.Job, queue: str | None) -> int:
    """Queues the chunks that aren't done, and gives those that were set aside a new start."""
    where = stores.location(job.ledger.name)
    if queue is None and "://" in where:
        raise UsageError("For an output in a bucket, name a queue: --queue sqs://NAME.")
    queue = queue or job.ledger.get("queue.json")
    tasks = _queue(job, queue)
    job.ledger.put(
        "queue.json", queue if queue is None or "://" in queue else stores.location(queue)
    )
    for key in job.ledger.keys("failed/") + job.ledger.keys("tries/"):
        job.ledger.put(key, None)
    missing, name = job.missing(), _name(job)
    tasks.put([{"version": 1, "job": name, "chunk": number} for number in missing])
    return len(missing)


def work(job: jobs.Job, lease: int = 120, attempts: int = 5) -> int:
    """Works until every chunk is done or set aside. Returns how many this worker did."""
    check_int("lease", lease, 2)
    check_int("attempts", attempts)
    if lease > MAX_LEASE:
        raise UsageError(f"A lease is at most {MAX_LEASE} seconds. It is renewed during a chunk.")
    queue, name = _queue(job, job.ledger.get("queue.json")), _name(job)
    ending = threading.Event()

    def loop() -> int:
        done, busy = 0, time.monotonic()
        while not ending.is_set():
            if leased := queue.lease(lease):
                handle, task = leased
                ours = isinstance(task, dict) and task.get("job") == name
                if ours and type(task.get("chunk")) is int and 0 <= task["chunk"] < len(job.chunks):
                    done += _handle(job, queue, handle, task["chunk"], lease, attempts)
                    busy = time.monotonic()
                    continue
                queue.renew(handle, 2)  # another job's
            if not set(job.missing()) - job.ledger.numbers("failed"):
                break
            if queue.size():  # others hold leases, and may die
                busy = time.monotonic()
            elif time.monotonic() - busy > _PATIENCE:
                raise Error("The queue is empty, but chunks are missing. Submit the job again.")
            ending.wait(1)
        return done

    with threads(AT_ONCE, "chunks") as pool:
        try:
            done = sum(future.result() for future in [pool.submit(loop) for _ in range(AT_ONCE)])
        finally:
            ending.set()
    job.ledger.check_failures()
    return done


def _queue(job: jobs.Job, name: str | None) -> Queue:
    return open_queue(name or f"{stores.location(job.ledger.name)}/{ledger.FOLDER}/queue")


def _name(job: jobs.Job) -> str:
    return cache.digest(job.ledger.about())


def _handle(
    job: jobs.Job, queue: Queue, handle: str, number: int, lease: int, attempts: int
) -> bool:
    book, tries = job.ledger, f"tries/{number}"
    settled = book.keys(f"done/{number}-") or book.get(f"failed/{number}")
    count, reason = book.get(tries) or (0, "")
    wanted = not settled and count < attempts
    if wanted:
        # Counted first, since a chunk that kills its workers can report nothing.
        book.put(tries, [count + 1, "its workers died, perhaps for lack of memory"])
        try:
            with _renewing(queue, handle, lease):
                job.compute(number)
        except Exception as error:
            book.put(tries, [count + 1, f"{type(error).__name__}: {error}"])
            queue.renew(handle, 0)
            return False
        print(f"Did chunk {number} ({describe(job.chunks[number])}).\n", end="", flush=True)
    elif not settled:
        book.put(f"failed/{number}", reason)
    queue.delete(handle)
    return wanted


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
