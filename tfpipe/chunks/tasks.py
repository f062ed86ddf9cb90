"""Which queue holds an output's tasks. A copy of an output never shares the original's."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfpipe.chunks.queues import Folder, Queue, open_queue
from tfpipe.console import warn
from tfpipe.errors import UsageError
from tfpipe.imaging import stores
from tfpipe.imaging.ledger import FOLDER, Ledger
from tfpipe.storage import cache

_VERSION = 1  # of `place.json`, and of a task


@dataclass(frozen=True)
class Tasks:
    book: Ledger
    queue: Queue
    name: str  # by which a task says that it is this output's

    def put(self, numbers: Sequence[int]) -> None:
        self.queue.put([{"version": _VERSION, "job": self.name, "chunk": n} for n in numbers])

    def restore(self) -> None:
        """Queues the unsettled chunks, if no task is left for them."""
        with _alone(self.book):
            if not self.queue.holds(self.name):
                self.put(unsettled(self.book))


def unsettled(book: Ledger) -> list[int]:
    """The chunks that are neither done nor set aside."""
    return sorted(set(book.missing()) - book.numbers("failed"))


def assign(book: Ledger, queue: str | None) -> Tasks:
    """Makes `queue` the output's. Without one it keeps its earlier one, or has one inside."""
    with _alone(book):
        queue = _located(queue) if queue else None
        if _submitted_here(book):
            queue = queue or book.get("queue.json")
        elif not _in_bucket(book):
            _inner(book).clear()
        elif not queue and book.get("place.json") is None:
            queue = book.get("queue.json")
        if queue is None and _in_bucket(book):
            raise UsageError("For an output in a bucket, name a queue: --queue sqs://NAME.")
        return _record(book, queue)


def find(book: Ledger) -> Tasks:
    """The tasks that were submitted for this very output, or else new ones in a queue inside it."""
    with _alone(book):
        queue = book.get("queue.json")
        if _submitted_here(book):
            return _open(book, queue)
        if _in_bucket(book):
            if queue and book.get("place.json") is None:  # an older release submitted it
                return Tasks(book, open_queue(queue), cache.digest(book.about()))
            raise UsageError(
                f"{book.name} has no queue of its own. Submit it, with --queue sqs://NAME."
            )
        if queue:
            warn(
                f"{book.name} is a copy, was moved, or was submitted by an older release. "
                f"Its workers use a queue inside it, and leave {queue} alone."
            )
        if book.get("place.json") and book.numbers("tries") - book.numbers("failed"):
            warn(
                f"{book.name} is a copy with chunks under way. If its workers still ran while it "
                "was copied, chunks may count as done without their data: copy it again."
            )
        _inner(book).clear()  # its leases are held by the original's workers
        tasks = _record(book, None)
        tasks.put(unsettled(book))
        return tasks


def _record(book: Ledger, queue: str | None) -> Tasks:
    tasks = _open(book, queue)  # first, since the queue may not exist
    book.put("queue.json", queue)
    book.put("place.json", {"version": _VERSION, "place": _place(book, queue)})
    return tasks


def _open(book: Ledger, queue: str | None) -> Tasks:
    if queue is None:
        return Tasks(book, _inner(book), cache.digest(book.about()))
    # Two outputs of the same steps may share this queue.
    return Tasks(book, open_queue(queue), cache.digest([book.about(), _place(book, queue)]))


def _submitted_here(book: Ledger) -> bool:
    if (stored := book.get("place.json")) is None:
        return False
    cache.check_version(book.name, stored["version"], _VERSION)
    return stored["place"] == _place(book, book.get("queue.json"))


def _place(book: Ledger, queue: str | None) -> list[Any]:
    """Differs in a copy, also at the same path of another host, but not under another mount."""
    if _in_bucket(book):
        return [stores.location(book.name)]
    status = os.stat(_folder(book) / "job.json")
    # A folder queue is known by its absolute path, and may have been moved with the output.
    path = [os.path.realpath(_folder(book))] if queue and "://" not in queue else []
    return [status.st_ino, status.st_ctime_ns, *path]


@contextmanager
def _alone(book: Ledger) -> Iterator[None]:
    """Keeps workers that start together from each queuing every chunk."""
    if _in_bucket(book):
        yield
        return
    with cache.taking_turns(_folder(book) / "queue.lock"):
        yield


def _located(queue: str) -> str:
    return queue if "://" in queue else stores.location(queue)


def _inner(book: Ledger) -> Folder:
    return Folder(str(_folder(book) / "queue"))


def _in_bucket(book: Ledger) -> bool:
    return "://" in stores.location(book.name)


def _folder(book: Ledger) -> Path:
    return Path(stores.location(book.name), FOLDER)
