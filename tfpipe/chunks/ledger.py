"""An output's record of its job, and of which chunks are done. Workers share only this."""

import json
import time
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from tfpipe.errors import DataError, Error, UsageError, as_data_error, indented_lines
from tfpipe.imaging import stores
from tfpipe.imaging.volume import Chunks, describe_box
from tfpipe.storage import serialization


class Attempt(Enum):
    """How far the last attempt at a chunk came. The values are stored."""

    # These two are written beforehand, since a killed worker can write nothing.
    STARTED = "started"
    STARTED_AFTER_CHECK = "started_after_check"  # by a worker that had just done another chunk
    FAILED = "failed"


@dataclass(frozen=True)
class Tries:
    """The attempts at a chunk so far. `error` is that of a failed one."""

    count: int = 0
    last: Attempt | None = None
    error: str = ""

    def as_json(self) -> dict[str, Any] | None:
        if self.last is None:
            return None
        return {"count": self.count, "last": self.last.value, "error": self.error}

    def describe(self) -> str:
        if self.last is Attempt.FAILED:
            return self.error
        return "it kills workers that do other chunks, perhaps for lack of memory"


@dataclass
class Ledger:
    """Small JSON files: `job.json`, `done/12xx/1234-TIME`, `tries/N` and `failed/N`.

    A folder of `done/` holds a hundred chunks, because looking for one lists its whole folder.
    """

    name: str
    files: Any

    def get(self, key: str) -> Any:
        with as_data_error(self.name):
            return json.loads(stores.read_file(self.files, key) or "null")

    def put(self, key: str, value: Any) -> None:
        """Writes `value` as JSON. None deletes the key."""
        text = None if value is None else json.dumps(value)
        try:
            stores.result_of(self.files, lambda: self.files.write(key, text))
        except ValueError as error:  # TensorStore's type for every failure
            raise Error(f"Can't write to {self.name}: {str(error).split(' [')[0]}") from error

    def keys(self, prefix: str) -> list[str]:
        return stores.keys_with(self.files, prefix)

    def numbers(self, folder: str) -> set[int]:
        """The chunks that have a file in `done`, `tries` or `failed`."""
        return set(map(stores.chunk_number, self.keys(f"{folder}/")))

    def settings(self) -> dict[str, Any]:
        """The content of `job.json`."""
        settings = self.get("job.json")
        if settings is None:
            raise UsageError(f"{self.name} holds no job. Start one with `tfpipe infer`.")
        serialization.check_version(self.name, settings["version"], stores.LEDGER_VERSION)
        return settings

    def chunks(self) -> Chunks:
        settings = self.settings()
        return Chunks(tuple(settings["shape"][:3]), tuple(settings["chunk"]))

    def missing(self) -> list[int]:
        self.settings()  # raises if there is no job
        return stores.missing_chunks(self.name)

    def mark_done(self, number: int, note: dict[str, Any]) -> None:
        self.put(f"{done_prefix(number)}{time.time_ns()}", note)

    def done_key(self, number: int) -> str | None:
        """The key of a done chunk's note."""
        return max(self.keys(done_prefix(number)), default=None) or self._earlier_done_key(number)

    def done_keys(self) -> dict[int, str]:
        return dict(self.all_done_keys())

    def all_done_keys(self) -> list[tuple[int, str]]:
        """Each done chunk's number and key. A chunk that was done twice has two keys."""
        return [(stores.chunk_number(key), key) for key in self.keys("done/")]

    def tries(self, number: int, folder: str = "tries") -> Tries:
        stored = self.get(f"{folder}/{number}")
        if stored is None:
            return Tries()
        if not isinstance(stored, dict):
            return _earlier_tries(stored)
        return Tries(stored["count"], Attempt(stored["last"]), stored["error"])

    def note_tries(self, number: int, tries: Tries) -> None:
        self.put(f"tries/{number}", tries.as_json())

    def set_aside(self, number: int, tries: Tries) -> None:
        self.put(f"failed/{number}", tries.as_json())

    def is_settled(self, number: int) -> bool:
        """Whether the chunk is done or set aside."""
        return bool(self.done_key(number) or self.get(f"failed/{number}"))

    def forget_tries(self, numbers: Collection[int]) -> None:
        """Gives those chunks a new start, also if they were set aside."""
        for key in self.keys("failed/") + self.keys("tries/"):
            if stores.chunk_number(key) in numbers:
                self.put(key, None)

    def failures(self) -> list[str]:
        """A line for each chunk that was set aside."""
        chunks = self.chunks()
        failed = self.numbers("failed")
        if failed:
            failed -= self.numbers("done")
        return [
            f"chunk {n} ({describe_box(chunks[n])}): {self.tries(n, 'failed').describe()}"
            for n in sorted(failed)
        ]

    def check_failures(self) -> None:
        failures = self.failures()
        if failures:
            raise DataError(
                f"{len(failures)} chunk(s) of {self.name} kept failing, and were set aside. "
                f"Mend the cause, and start or submit the job again.{indented_lines(failures)}"
            )

    # Readers of stored data: version 1 kept all notes directly in `done/`.

    def _earlier_done_key(self, number: int) -> str | None:
        key = self._earlier_done_keys.get(number)
        return key if key and self.get(key) else None  # a new submission may have deleted it

    @cached_property
    def _earlier_done_keys(self) -> dict[int, str]:
        if self.settings()["version"] == 1:
            return self.done_keys()
        return {}


def open_ledger(name: str) -> Ledger:
    return Ledger(name, stores.ledger_folder(name))


def done_prefix(number: int) -> str:
    return f"done/{number // 100}xx/{number}-"


# Readers of stored data: versions 1 and 2 kept a sentence in `failed/`, and a count and a sentence
# in `tries/`.
_EARLIER_STATES = {
    "its workers died, perhaps for lack of memory": Attempt.STARTED,
    "it kills workers that do other chunks, perhaps for lack of memory": (
        Attempt.STARTED_AFTER_CHECK
    ),
}


def _earlier_tries(stored: Any) -> Tries:
    count, sentence = stored if isinstance(stored, list) else (1, stored)
    return Tries(count, _EARLIER_STATES.get(sentence, Attempt.FAILED), sentence)
