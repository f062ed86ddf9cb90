"""The queues, which are Amazon SQS or a folder, and which of them holds an output's tasks.

A task is plain JSON. A copy of an output never shares the original's tasks.
"""

import functools
import itertools
import json
import os
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tfpipe.chunks.ledger import Ledger
from tfpipe.console import warn
from tfpipe.errors import Error, UsageError, import_extra
from tfpipe.imaging import stores
from tfpipe.storage import buckets, folders, identity, serialization, writing
from tfpipe.storage.faults import storage_call

MAX_LEASE = 12 * 3600  # SQS hides a message for no longer, counted from its receipt
_PART = 2000  # tasks in one directory


class Queue(Protocol):
    def put(self, tasks: Sequence[dict[str, Any]]) -> None: ...
    def lease(self, seconds: int) -> tuple[str, Any] | None: ...
    def renew(self, handle: str, seconds: int) -> None: ...
    def delete(self, handle: str) -> None: ...
    def holds(self, job: str) -> bool: ...


def open_queue(name: str) -> Queue:
    if name.startswith(("sqs://", "https://", "http://")):
        return _SqsQueue(name)
    return FolderQueue(name)


class FolderQueue:
    """A queue in a folder, on the storage layer of the task-queue package.

    That package's `TaskQueue` isn't used, since it turns messages into objects and runs them.

    A large queue is split into parts, since a lease scans its directory, which on ext4 stays as
    large as it ever was. The first part is the folder itself.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        api = import_extra("taskqueue.file_queue_api", "queue").FileQueueAPI
        self.open = functools.cache(api)  # opening again would remake the folders of a moved output
        self.current = self.open(path)

    def put(self, tasks: Sequence[dict[str, Any]]) -> None:
        for number, start in enumerate(range(0, len(tasks), _PART)):
            part = self.open(f"{self.path}/part-{number}" if number else self.path)
            part.insert([dict(task) for task in tasks[start : start + _PART]])

    def lease(self, seconds: int) -> tuple[str, Any] | None:
        for part in itertools.chain([self.current], self._parts()):
            with suppress(ValueError):  # a file that a killed `submit` left half written
                for task in part.lease(seconds, 1):
                    self.current = part
                    return f"{part.path}/{task['id']}", task
        return None

    def renew(self, handle: str, seconds: int) -> None:
        part, task = os.path.split(handle)
        with suppress(FileNotFoundError, BlockingIOError):  # another worker has it, or had it
            self.open(part).renew_lease(task, seconds)

    def delete(self, handle: str) -> None:
        part, task = os.path.split(handle)
        with suppress(BlockingIOError):  # another worker has it, and will find it settled
            self.open(part).delete(task)

    def holds(self, job: str) -> bool:
        """Whether a task of that job waits or is leased. It reads only up to the first."""
        for text in itertools.chain.from_iterable(self._parts()):
            with suppress(ValueError):
                if json.loads(text).get("job") == job:
                    return True
        return False

    def clear(self) -> None:
        for part in self._parts():
            part.purge()

    def _parts(self) -> Iterator[Any]:
        """In a random order, so that workers spread over them."""
        paths = [self.path, *map(str, folders.named_like(self.path, "part-*"))]
        yield from map(self.open, random.sample(paths, len(paths)))


def _region(name: str) -> str | None:
    """The one in a queue's URL, or else the one that buckets use. boto3 ignores both."""
    in_url = re.match(r"https://(?:[\w-]+\.)?(?:sqs[\w-]*\.)?([a-z]+(?:-[a-z]+)+-\d+)\.", name)
    if in_url:
        return in_url[1]
    return buckets.variable("AWS_REGION", "AWS_DEFAULT_REGION")


class _SqsQueue:
    """Amazon SQS through boto3. task-queue fails when SQS won't renew an expired lease."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.errors = import_extra("botocore.exceptions", "queue")
        with self._talking():
            self.client = import_extra("boto3", "queue").client("sqs", region_name=_region(name))
            if name.startswith("sqs://"):
                name = self.client.get_queue_url(QueueName=name.removeprefix("sqs://"))["QueueUrl"]
        self.address = {"QueueUrl": name}

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (self.errors.BotoCoreError, self.errors.ClientError) as error:
            raise Error(f"The queue {self.name} can't be used: {error}") from error

    def put(self, tasks: Sequence[dict[str, Any]]) -> None:
        for start in range(0, len(tasks), 10):  # the most in one call
            batch = enumerate(tasks[start : start + 10])
            entries = [
                {"Id": str(number), "MessageBody": json.dumps(task)} for number, task in batch
            ]
            with self._talking():
                failed = self.client.send_message_batch(**self.address, Entries=entries).get(
                    "Failed"
                )
            if failed:
                raise Error(f"{self.name} refused a task ({failed[0]['Code']}). Submit again.")

    def lease(self, seconds: int) -> tuple[str, Any] | None:
        with self._talking():
            answer = self.client.receive_message(
                **self.address, VisibilityTimeout=seconds, WaitTimeSeconds=1
            )
        for message in answer.get("Messages", []):
            with suppress(ValueError):
                return message["ReceiptHandle"], json.loads(message["Body"])
            return message["ReceiptHandle"], None
        return None

    def renew(self, handle: str, seconds: int) -> None:
        # If that fails, the chunk is at worst done twice.
        with suppress(self.errors.BotoCoreError, self.errors.ClientError):
            self.client.change_message_visibility(
                **self.address, ReceiptHandle=handle, VisibilityTimeout=seconds
            )

    def delete(self, handle: str) -> None:
        with self._talking():
            self.client.delete_message(**self.address, ReceiptHandle=handle)

    def holds(self, job: str) -> bool:
        """Whether any task waits or is leased, since SQS can't count those of one job."""
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        with self._talking():
            answer = self.client.get_queue_attributes(**self.address, AttributeNames=names)
        return any(map(int, answer["Attributes"].values()))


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
        with _one_at_a_time(self.ledger):
            if not self.queue.holds(self.name):
                self.put(unsettled(self.ledger))


def unsettled(ledger: Ledger) -> list[int]:
    """The chunks that are neither done nor set aside."""
    return sorted(set(ledger.missing()) - ledger.numbers("failed"))


def assign_queue(ledger: Ledger, queue: str | None) -> Tasks:
    """Sets the output's queue. The default is its earlier one, or else a folder inside it."""
    with _one_at_a_time(ledger):
        queue = _absolute(queue) if queue else None
        if _submitted_here(ledger):
            queue = queue or ledger.get("queue.json")
        elif not _in_bucket(ledger):
            _inner_queue(ledger).clear()
        elif not queue and ledger.get("place.json") is None:
            queue = ledger.get("queue.json")
        if queue is None and _in_bucket(ledger):
            raise UsageError("For an output in a bucket, name a queue: --queue sqs://NAME.")
        return _record_queue(ledger, queue)


def find_tasks(ledger: Ledger) -> Tasks:
    """The tasks that were submitted for this very output, or else new ones in a queue inside it."""
    with _one_at_a_time(ledger):
        queue = ledger.get("queue.json")
        if _submitted_here(ledger):
            return _open_tasks(ledger, queue)
        if _in_bucket(ledger):
            if queue and ledger.get("place.json") is None:  # submitted by tfpipe 0.1.0
                return Tasks(ledger, open_queue(queue), identity.digest(ledger.settings()))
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
        _inner_queue(ledger).clear()  # its leases are held by the original's workers
        tasks = _record_queue(ledger, None)
        tasks.put(unsettled(ledger))
        return tasks


def _record_queue(ledger: Ledger, queue: str | None) -> Tasks:
    tasks = _open_tasks(ledger, queue)  # first, since the queue may not exist
    ledger.put("queue.json", queue)
    ledger.put("place.json", {"version": _VERSION, "place": _place(ledger, queue)})
    return tasks


def _open_tasks(ledger: Ledger, queue: str | None) -> Tasks:
    if queue is None:
        return Tasks(ledger, _inner_queue(ledger), identity.digest(ledger.settings()))
    # Two outputs of the same steps may share this queue.
    return Tasks(
        ledger, open_queue(queue), identity.digest([ledger.settings(), _place(ledger, queue)])
    )


def _submitted_here(ledger: Ledger) -> bool:
    stored = ledger.get("place.json")
    if stored is None:
        return False
    serialization.check_version(ledger.name, stored["version"], _VERSION)
    return stored["place"] == _place(ledger, ledger.get("queue.json"))


def _place(ledger: Ledger, queue: str | None) -> list[Any]:
    """Identifies this output. A copy differs even at the same path, and another mount doesn't."""
    if _in_bucket(ledger):
        return [stores.location(ledger.name)]
    status = storage_call(ledger.name, lambda: os.stat(_folder(ledger) / "job.json"))
    # A folder queue is known by its absolute path, and may have been moved with the output.
    if queue and "://" not in queue:
        path = [folders.real_path(_folder(ledger))]
    else:
        path = []
    return [status.st_ino, status.st_ctime_ns, *path]


@contextmanager
def _one_at_a_time(ledger: Ledger) -> Iterator[None]:
    """Keeps workers that start together from each queuing every chunk."""
    if _in_bucket(ledger):
        yield
        return
    with writing.best_effort_lock(_folder(ledger) / "queue.lock"):
        yield


def _absolute(queue: str) -> str:
    return queue if "://" in queue else stores.location(queue)


def _inner_queue(ledger: Ledger) -> FolderQueue:
    return FolderQueue(str(_folder(ledger) / "queue"))


def _in_bucket(ledger: Ledger) -> bool:
    return "://" in stores.location(ledger.name)


def _folder(ledger: Ledger) -> Path:
    return Path(stores.location(ledger.name), stores.LEDGER)
