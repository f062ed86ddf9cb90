"""An output's record of its job, and of which chunks are done. Workers share only this."""

import json
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tfpipe.errors import DataError, Error, UsageError, as_data_error, indented_lines
from tfpipe.imaging import stores
from tfpipe.imaging.volume import Chunks, describe
from tfpipe.storage import serialization

VERSION = 2
FOLDER = ".tfpipe"


@dataclass
class Ledger:
    """Small JSON files: `job.json`, `done/12xx/1234-TIME`, `tries/N` and `failed/N`.

    A folder of `done/` holds a hundred chunks, because looking for one lists its whole folder.
    Jobs of version 1 keep their `done/N-TIME`, which workers of tfpipe 0.1.0 read too.
    """

    name: str
    files: Any
    _listed: dict[int, str] = field(default_factory=dict)  # version 1's `done/`, as last seen
    _list_again: float = 0.0

    def get(self, key: str) -> Any:
        with as_data_error(self.name):
            return json.loads(stores.value(self.files, key) or "null")

    def put(self, key: str, value: Any) -> None:
        """Writes `value` as JSON. None deletes the key."""
        text = None if value is None else json.dumps(value)
        try:
            stores.done(self.files, lambda: self.files.write(key, text))
        except ValueError as error:  # TensorStore's type for every failure
            raise Error(f"Can't write to {self.name}: {str(error).split(' [')[0]}") from error

    def keys(self, prefix: str) -> list[str]:
        wanted = self.files.KeyRange(prefix, prefix + "~")
        found = stores.done(self.files, lambda: self.files.list(wanted))
        return [key.decode() for key in found if not key.endswith(b"__lock")]

    def numbers(self, kind: str) -> set[int]:
        return set(map(_number, self.keys(f"{kind}/")))

    def mark_done(self, number: int, note: dict[str, Any]) -> None:
        key = f"{self.done_prefix(number)}{time.time_ns()}"
        self.put(key, note)
        if self._flat:
            self._listed[number] = key

    def done_key(self, number: int) -> str | None:
        """The key of a done chunk's note. In version 1, others' chunks show after a delay."""
        if not self._flat:
            return max(self.keys(self.done_prefix(number)), default=None)
        if number not in self._listed and (start := time.monotonic()) > self._list_again:
            self._listed = self.done_keys()
            self._list_again = start + 50 * (time.monotonic() - start)  # 2% of the time at most
        return self._listed.get(number)

    def done_keys(self) -> dict[int, str]:
        return dict(self.all_done_keys())

    def all_done_keys(self) -> list[tuple[int, str]]:
        """Each done chunk's number and key. A chunk that was done twice has two keys."""
        return [(_number(key), key) for key in self.keys("done/")]

    def done_prefix(self, number: int) -> str:
        return f"done/{number}-" if self._flat else f"done/{number // 100}xx/{number}-"

    @cached_property
    def _flat(self) -> bool:
        return self.about()["version"] == 1

    def about(self) -> dict[str, Any]:
        """The content of `job.json`."""
        about = self.get("job.json")
        if about is None:
            raise UsageError(f"{self.name} holds no job. Start one with `tfpipe infer`.")
        serialization.check_version(self.name, about["version"], VERSION)
        return about

    def chunks(self) -> Chunks:
        about = self.about()
        return Chunks(tuple(about["shape"][:3]), tuple(about["chunk"]))

    def missing(self) -> list[int]:
        return sorted(set(range(len(self.chunks()))) - self.numbers("done"))

    def failures(self) -> list[str]:
        chunks, failed = self.chunks(), self.numbers("failed")
        numbers = sorted(failed - self.numbers("done")) if failed else []
        return [f"chunk {n} ({describe(chunks[n])}): {self.get(f'failed/{n}')}" for n in numbers]

    def check_failures(self) -> None:
        if failures := self.failures():
            raise DataError(
                f"{len(failures)} chunk(s) of {self.name} kept failing, and were set aside. "
                f"Mend the cause, and start or submit the job again.{indented_lines(failures)}"
            )


def _number(key: str) -> int:
    return int(key.rpartition("/")[2].partition("-")[0])


def open_ledger(name: str) -> Ledger:
    return Ledger(name, stores.folder(name) / f"{FOLDER}/")
