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
from tfpipe.storage import folders, identity, serialization, writing
from tfpipe.storage.faults import storage_call

_VERSION = 1  # of `place.json`, and of a task


@dataclass(frozen=True)
class Tasks:
    """One output's tasks, in a queue that other outputs may share."""

    ledger: Ledger
    queue: Queue
    name: str  # each task's `job`, which marks it as this output's

    def put(self, numbers: Sequence[int]) -> None:
        self.queue.put([{"version": _VERSION, "job": self.name, "chunk": n} for n in numbers])

    def restore(self) -> None:
        """Queues the unsettled chunks, if no task is left for them."""
        with _alone(self.ledger):
            if not self.queue.holds(self.name):
                self.put(unsettled(self.ledger))


def unsettled(ledger: Ledger) -> list[int]:
    """The chunks that are neither done nor set aside."""
    return sorted(set(ledger.missing()) - ledger.numbers("failed"))


def assign(ledger: Ledger, queue: str | None) -> Tasks:
    """Sets the output's queue. The default is its earlier one, or else a folder inside it."""
    with _alone(ledger):
        queue = _located(queue) if queue else None
        if _submitted_here(ledger):
            queue = queue or ledger.get("queue.json")
        elif not _in_bucket(ledger):
            _inner(ledger).clear()
        elif not queue and ledger.get("place.json") is None:
            queue = ledger.get("queue.json")
        if queue is None and _in_bucket(ledger):
            raise UsageError("For an output in a bucket, name a queue: --queue sqs://NAME.")
        return _record(ledger, queue)


def find(ledger: Ledger) -> Tasks:
    """The tasks that were submitted for this very output, or else new ones in a queue inside it."""
    with _alone(ledger):
        queue = ledger.get("queue.json")
        if _submitted_here(ledger):
            return _open(ledger, queue)
        if _in_bucket(ledger):
            if queue and ledger.get("place.json") is None:  # tfpipe 0.1.0 submitted it
                return Tasks(ledger, open_queue(queue), identity.digest(ledger.about()))
            raise UsageError(
                f"{ledger.name} has no queue of its own. Submit it, with --queue sqs://NAME."
            )
        if queue:
            warn(
                f"{ledger.name} is a copy, was moved, or was submitted by tfpipe 0.1.0. "
                f"Its workers use a queue inside it, and leave {queue} alone."
            )
        if ledger.get("place.json") and ledger.numbers("tries") - ledger.numbers("failed"):
            warn(
                f"{ledger.name} is a copy with chunks under way. If its workers still ran while it "
                "was copied, chunks may count as done without their data: copy it again."
            )
        _inner(ledger).clear()  # its leases are held by the original's workers
        tasks = _record(ledger, None)
        tasks.put(unsettled(ledger))
        return tasks


def _record(ledger: Ledger, queue: str | None) -> Tasks:
    tasks = _open(ledger, queue)  # first, since the queue may not exist
    ledger.put("queue.json", queue)
    ledger.put("place.json", {"version": _VERSION, "place": _place(ledger, queue)})
    return tasks


def _open(ledger: Ledger, queue: str | None) -> Tasks:
    if queue is None:
        return Tasks(ledger, _inner(ledger), identity.digest(ledger.about()))
    # Two outputs of the same steps may share this queue.
    return Tasks(
        ledger, open_queue(queue), identity.digest([ledger.about(), _place(ledger, queue)])
    )


def _submitted_here(ledger: Ledger) -> bool:
    if (stored := ledger.get("place.json")) is None:
        return False
    serialization.check_version(ledger.name, stored["version"], _VERSION)
    return stored["place"] == _place(ledger, ledger.get("queue.json"))


def _place(ledger: Ledger, queue: str | None) -> list[Any]:
    """Identifies this output. A copy differs even at the same path, and another mount doesn't."""
    if _in_bucket(ledger):
        return [stores.location(ledger.name)]
    status = storage_call(ledger.name, lambda: os.stat(_folder(ledger) / "job.json"))
    # A folder queue is known by its absolute path, and may have been moved with the output.
    path = [folders.real_path(_folder(ledger))] if queue and "://" not in queue else []
    return [status.st_ino, status.st_ctime_ns, *path]


@contextmanager
def _alone(ledger: Ledger) -> Iterator[None]:
    """Keeps workers that start together from each queuing every chunk."""
    if _in_bucket(ledger):
        yield
        return
    with writing.best_effort_lock(_folder(ledger) / "queue.lock"):
        yield


def _located(queue: str) -> str:
    return queue if "://" in queue else stores.location(queue)


def _inner(ledger: Ledger) -> Folder:
    return Folder(str(_folder(ledger) / "queue"))


def _in_bucket(ledger: Ledger) -> bool:
    return "://" in stores.location(ledger.name)


def _folder(ledger: Ledger) -> Path:
    return Path(stores.location(ledger.name), FOLDER)
