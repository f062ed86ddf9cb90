"""Amazon SQS, and a folder, behind the few calls that a worker needs. A task is plain JSON."""

import functools
import itertools
import json
import os
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from tfpipe.errors import Error, import_extra
from tfpipe.storage import buckets, folders

MAX_LEASE = 12 * 3600  # SQS hides a message for no longer, counted from its receipt
_PART = 2000  # tasks in one directory


class Queue(Protocol):
    def put(self, tasks: Sequence[dict[str, Any]]) -> None: ...
    def lease(self, seconds: int) -> tuple[str, Any] | None: ...
    def renew(self, handle: str, seconds: int) -> None: ...
    def delete(self, handle: str) -> None: ...
    def holds(self, job: str) -> bool: ...


def open_queue(name: str) -> Queue:
    return _Sqs(name) if name.startswith(("sqs://", "https://", "http://")) else Folder(name)


class Folder:
    """A queue in a folder, on the storage layer of the task-queue package.

    That package's `TaskQueue` isn't used, since it turns messages into objects and runs them.

    A large queue is split into parts, since a lease scans its directory, which on ext4 stays as
    large as it ever was. The first part is the folder itself.
    """

    def __init__(self, path: str) -> None:
        self.path, api = path, import_extra("taskqueue.file_queue_api", "queue").FileQueueAPI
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
    return in_url[1] if in_url else buckets.variable("AWS_REGION", "AWS_DEFAULT_REGION")


class _Sqs:
    """Amazon SQS through boto3. task-queue fails when SQS won't renew an expired lease."""

    def __init__(self, name: str) -> None:
        self.name, self.errors = name, import_extra("botocore.exceptions", "queue")
        with self._talking():
            self.client = import_extra("boto3", "queue").client("sqs", region_name=_region(name))
            if name.startswith("sqs://"):
                name = self.client.get_queue_url(QueueName=name.removeprefix("sqs://"))["QueueUrl"]
        self.at = {"QueueUrl": name}

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (self.errors.BotoCoreError, self.errors.ClientError) as error:
            raise Error(f"The queue {self.name} can't be used: {error}") from error

    def put(self, tasks: Sequence[dict[str, Any]]) -> None:
        for start in range(0, len(tasks), 10):  # the most in one call
            some = enumerate(tasks[start : start + 10])
            entries = [
                {"Id": str(number), "MessageBody": json.dumps(task)} for number, task in some
            ]
            with self._talking():
                failed = self.client.send_message_batch(**self.at, Entries=entries).get("Failed")
            if failed:
                raise Error(f"{self.name} refused a task ({failed[0]['Code']}). Submit again.")

    def lease(self, seconds: int) -> tuple[str, Any] | None:
        with self._talking():
            answer = self.client.receive_message(
                **self.at, VisibilityTimeout=seconds, WaitTimeSeconds=1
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
                **self.at, ReceiptHandle=handle, VisibilityTimeout=seconds
            )

    def delete(self, handle: str) -> None:
        with self._talking():
            self.client.delete_message(**self.at, ReceiptHandle=handle)

    def holds(self, job: str) -> bool:
        """Whether any task waits or is leased, since SQS can't count those of one job."""
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        with self._talking():
            answer = self.client.get_queue_attributes(**self.at, AttributeNames=names)
        return any(map(int, answer["Attributes"].values()))
