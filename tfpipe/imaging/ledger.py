"""An output's record of its job, and of which chunks are done. Workers share only this."""

import json
from dataclasses import dataclass
from typing import Any

from tfpipe.errors import DataError, Error, UsageError, listing, reading
from tfpipe.imaging import stores
from tfpipe.imaging.volume import Chunks, describe
from tfpipe.storage import cache

VERSION = 1
FOLDER = ".tfpipe"


@dataclass(frozen=True)
class Ledger:
    """Small JSON files: `job.json`, `done/N-TIME`, `tries/N` and `failed/N`."""

    name: str
    files: Any

    def get(self, key: str) -> Any:
        with reading(self.name):
            return json.loads(self.files.read(key).result().value or "null")

    def put(self, key: str, value: Any) -> None:
        try:
            self.files.write(key, None if value is None else json.dumps(value)).result()
        except ValueError as error:  # TensorStore's type for every failure
            raise Error(f"Can't write to {self.name}: {str(error).split(' [')[0]}") from error

    def keys(self, prefix: str) -> list[str]:
        found = self.files.list(self.files.KeyRange(prefix, prefix + "~")).result()
        return [key.decode() for key in found if not key.endswith(b"__lock")]

    def numbers(self, kind: str) -> set[int]:
        return {int(key.split("/")[1].split("-")[0]) for key in self.keys(f"{kind}/")}

    def about(self) -> dict[str, Any]:
        about = self.get("job.json")
        if about is None:
            raise UsageError(f"{self.name} holds no job. Start one with `tfpipe infer`.")
        cache.check_version(self.name, about["version"], VERSION)
        return about

    def chunks(self) -> Chunks:
        about = self.about()
        return Chunks(tuple(about["shape"][:3]), tuple(about["chunk"]))

    def missing(self) -> list[int]:
        return sorted(set(range(len(self.chunks()))) - self.numbers("done"))

    def failures(self) -> list[str]:
        chunks, numbers = self.chunks(), sorted(self.numbers("failed") - self.numbers("done"))
        return [f"chunk {n} ({describe(chunks[n])}): {self.get(f'failed/{n}')}" for n in numbers]

    def check_failures(self) -> None:
        if failures := self.failures():
            raise DataError(
                f"{len(failures)} chunk(s) of {self.name} kept failing, and were set aside. "
                f"Mend the cause, and start or submit the job again.{listing(failures)}"
            )


def open_ledger(name: str) -> Ledger:
    return Ledger(name, stores.folder(name) / f"{FOLDER}/")
