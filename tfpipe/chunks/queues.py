"""Amazon SQS, and a folder, behind the few calls that a worker needs. A task is plain JSON."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from tfpipe.errors import Error, import_extra

MAX_LEASE = 12 * 3600  # SQS hides a message for no longer, counted from its receipt


class Queue(Protocol):
    def put(self, tasks: Sequence[dict[str, Any]]) -> None: ...
    def lease(self, seconds: int) -> tuple[str, Any] | None: ...
    def renew(self, handle: str, seconds: int) -> None: ...
    def delete(self, handle: str) -> None: ...
    def size(self) -> int: ...


def open_queue(name: str) -> Queue:
    return _Sqs(name) if name.startswith(("sqs://", "https://", "http://")) else _Folder(name)


class _Folder:
    """Only task-queue's storage: its `TaskQueue` turns messages into objects, and runs them."""

    def __init__(self, path: str) -> None:
        self.api = import_extra("taskqueue.file_queue_api", "queue").FileQueueAPI(path)

    def put(self, tasks: Sequence[dict[str, Any]]) -> None:
        self.api.insert([dict(task) for task in tasks])

    def lease(self, seconds: int) -> tuple[str, Any] | None:
        with suppress(ValueError):  # a file that a killed `submit` left half written
            for task in self.api.lease(seconds, 1):
                return task["id"], task
        return None

    def renew(self, handle: str, seconds: int) -> None:
        with suppress(FileNotFoundError, BlockingIOError):  # another worker has it, or had it
            self.api.renew_lease(handle, seconds)

    def delete(self, handle: str) -> None:
        self.api.delete(handle)

    def size(self) -> int:
        return int(self.api.enqueued)


class _Sqs:
    """On boto3: task-queue doesn't allow for SQS's refusal to renew a lease that has run out."""

    def __init__(self, name: str) -> None:
        self.name, self.errors = name, import_extra("botocore.exceptions", "queue")
        with self._talking():
            self.client = import_extra("boto3", "queue").client("sqs")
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

    def size(self) -> int:
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        with self._talking():
            answer = self.client.get_queue_attributes(**self.at, AttributeNames=names)
        return sum(map(int, answer["Attributes"].values()))
