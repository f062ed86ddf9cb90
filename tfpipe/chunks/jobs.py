"""An output store, and the record beside it of which chunks are done. Workers share only this."""

import json
import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe import cache
from tfpipe.chunks import stores
from tfpipe.chunks.grid import default_chunk, repeated_share
from tfpipe.chunks.steps import shrink
from tfpipe.chunks.volume import Chunks, Triple, Volume, describe, take_timings, timing, triple
from tfpipe.errors import DataError, UsageError, listing

VERSION = 1
FOLDER = ".tfpipe"
_UNIT = (32, 128, 128)
_LEVELS = 3


@dataclass(frozen=True)
class Ledger:
    """Small JSON files: `job.json`, `done/N-TIME`, `tries/N` and `failed/N`."""

    name: str
    files: Any

    def get(self, key: str) -> Any:
        return json.loads(self.files.read(key).result().value or "null")

    def put(self, key: str, value: Any) -> None:
        self.files.write(key, None if value is None else json.dumps(value)).result()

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

    def failures(self) -> list[str]:
        chunks, numbers = self.chunks(), sorted(self.numbers("failed") - self.numbers("done"))
        return [f"chunk {n} ({describe(chunks[n])}): {self.get(f'failed/{n}')}" for n in numbers]

    def check_failures(self) -> None:
        if failures := self.failures():
            raise DataError(
                f"{len(failures)} chunk(s) of {self.name} kept failing, and were set aside. "
                f"Mend the cause, and start or submit the job again.{listing(failures)}"
            )


def ledger(name: str) -> Ledger:
    return Ledger(name, stores.folder(name) / f"{FOLDER}/")


@dataclass(frozen=True)
class Job:
    volume: Volume
    ledger: Ledger
    chunks: Chunks
    levels: list[stores.Store]  # the output, and its pyramid

    def missing(self) -> list[int]:
        return sorted(set(range(len(self.chunks))) - self.ledger.numbers("done"))

    def compute(self, number: int) -> None:
        """Doing a chunk twice writes the same values twice."""
        box, started = self.chunks[number], time.time()
        take_timings()
        block = self.volume.read(box)
        with timing("write"):
            for level, store in enumerate(self.levels):
                block = shrink(block, (1, 2, 2), self.volume.labels) if level else block
                corner = [box[0].start, box[1].start >> level, box[2].start >> level]
                part = tuple(slice(at, at + n) for at, n in zip(corner, block.shape, strict=False))
                store.array[part].write(block, can_reference_source_data_indefinitely=True).result()
        self.ledger.put(
            f"done/{number}-{time.time_ns()}", {"started": started, "seconds": take_timings()}
        )


def start(volume: Volume, out: str, chunk: Any, format: str | None, recipe: Any = None) -> Job:
    """Makes the job in `out`, or opens it if it is the same. A refusal comes before any write."""
    files, book = stores.folder(out), ledger(out)
    # In this order, since another worker may be making them in the opposite one.
    occupied = (
        bool(files.list(files.KeyRange("", "")).result()) if book.get("job.json") is None else False
    )
    store = stores.find(files)
    stored = book.get("job.json") and book.about()
    if store and (tuple(store.array.shape), store.array.dtype.numpy_dtype) != (
        volume.shape,
        volume.dtype,
    ):
        raise UsageError(
            f"{out} is {store.array.dtype.name} {store.array.shape}, and the result is "
            f"{volume.dtype} {volume.shape}. Use another output."
        )
    if (
        occupied
        and not stored
        and not (store and _is_empty(store))
        and book.get("job.json") is None
    ):
        raise UsageError(f"{out} already holds other data. Use another output.")

    unit = store.unit if store else tuple(map(min, _UNIT, volume.shape))
    if chunk is None:
        chunk = stored["chunk"] if stored else default_chunk(volume.shape, volume.grid, unit)
    chunk = tuple(map(min, triple("chunk", chunk), volume.shape))
    if not store:
        unit = tuple(
            u if c == n else _divisor(c, u)
            for c, u, n in zip(chunk, unit, volume.shape, strict=False)
        )
    elif any(c % u and c < n for c, u, n in zip(chunk, unit, volume.shape, strict=False)):
        raise UsageError(
            f"{out} is written in blocks of {unit}, so with chunks of {chunk} two workers would "
            "write one block. Use a multiple, or leave the chunk out."
        )
    precomputed = format == "precomputed" or (
        not format and "precomputed" in (out.split(":")[0], out.rstrip("/").split(".")[-1])
    )
    about = {
        "version": VERSION,
        "shape": volume.shape,
        "chunk": chunk,
        "steps": volume.history,
        "driver": store.driver if store else stores.PRECOMPUTED if precomputed else "zarr3",
        "repeated": repeated_share(volume.grid, chunk),
        "recipe": recipe,
    }
    if about["driver"] == stores.PRECOMPUTED and volume.dtype.name in (
        "float16",
        "float64",
        "int64",
        "bool",
    ):
        raise UsageError(f"The precomputed format has no {volume.dtype}. Use Zarr.")
    if book.get("job.json") is None:
        book.put("job.json", about)
    stored = book.about()
    _check_same(out, stored, json.loads(json.dumps(about)))
    store = store or stores.create(files, stored["driver"], volume, unit)
    return Job(
        volume,
        book,
        Chunks(volume.shape[:3], chunk),
        [store, *_pyramid(files, store, volume, chunk)],
    )


def _is_empty(store: stores.Store) -> bool:
    return bool(store.array.storage_statistics(query_not_stored=True).result().not_stored)


def _divisor(side: int, near: int) -> int:
    """The divisor of `side` that is closest to `near`, by ratio."""
    return min(
        (n for n in range(1, side + 1) if side % n == 0), key=lambda n: abs(math.log(n / near))
    )


def _pyramid(files: Any, store: stores.Store, volume: Volume, chunk: Triple) -> list[stores.Store]:
    """As many levels as still give each worker whole blocks of its own."""
    like = Volume(
        volume.shape,
        volume.dtype,
        volume.fetch,
        (),
        store.voxel_size,
        store.offset,
        store.labels,
    )
    levels = []
    for level in range(1, _LEVELS + 1):
        cut = [side for side, size in zip(chunk[1:], volume.shape[1:], strict=False) if side < size]
        if any(side % 2**level for side in cut) or max(volume.shape[1:3]) >> level < 16:
            break
        unit = (store.unit[0], *(_divisor(-(-side // 2**level), 128) for side in chunk[1:]))
        levels.append(stores.create(files, store.driver, like, unit, level))
    return levels


def _check_same(out: str, stored: dict[str, Any], now: dict[str, Any]) -> None:
    before, after = ([step["step"] for step in about["steps"]] for about in (stored, now))
    changes = [f"chunk: was {stored['chunk']}, is now {now['chunk']}"] * (
        stored["chunk"] != now["chunk"]
    )
    changes += [f"steps: were {before}, are now {after}"] * (before != after)
    for old, new in zip(stored["steps"], now["steps"], strict=True) if before == after else ():
        for key in sorted(old.keys() & new.keys()):
            if key == "probe":  # processors differ in their last digits
                if not np.allclose(old[key], new[key], 1e-2, 1e-3 * np.abs(old[key]).max()):
                    changes.append(f"{old['step']}: the model or function gives other values")
            elif old[key] != new[key]:
                changes.append(f"{old['step']}, {key}: was {old[key]}, is now {new[key]}")
    if changes:
        raise UsageError(
            f"{out} holds another job. Use its settings, or another output.{listing(changes)}"
        )
