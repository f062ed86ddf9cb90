"""A volume, cut into chunks that are safe for many workers to write into one store."""

import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from tfpipe.chunks import history
from tfpipe.chunks.grid import chunk_for, repeated_share
from tfpipe.chunks.ledger import Ledger, open_ledger
from tfpipe.chunks.steps import shrink
from tfpipe.console import say
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.imaging import stores
from tfpipe.imaging.volume import Chunks, Triple, Volume, take_timings, timing, triple
from tfpipe.storage import writing

_UNIT = (32, 128, 128)  # the block of a new store
_LEVELS = 3  # of its pyramid, at most


class ChangedInput(DataError, UsageError):
    """The input differs from the job's. Either the data changed, or the wrong path was given."""


@dataclass(frozen=True)
class ChunkJob:
    volume: Volume
    ledger: Ledger
    chunks: Chunks
    levels: list[stores.Store]  # the output, and its pyramid

    def missing(self) -> list[int]:
        return self.ledger.missing()

    def compute(self, number: int) -> None:
        """Computes and writes a chunk, and marks it done. Doing so twice writes the same values."""
        box = self.chunks[number]
        started = time.time()
        take_timings()
        block = self.volume.read(box)
        with timing("write"):
            for level, store in enumerate(self.levels):
                if level:
                    block = shrink(block, (1, 2, 2), self.volume.labels)
                corner = [box[0].start, box[1].start >> level, box[2].start >> level]
                part = tuple(
                    slice(start, start + n) for start, n in zip(corner, block.shape, strict=False)
                )
                write = partial(
                    store.array[part].write, can_reference_source_data_indefinitely=True
                )
                stores.result_of(store.array, partial(write, block))
        note: dict[str, Any] = {"started": started, "seconds": take_timings()}
        note[history.IDENTITY] = history.functions_identity(self.volume.history)
        self.ledger.mark_done(number, note)

    def forget_stale(self, world: World) -> None:
        """Counts this rank's chunks as missing, unless the same functions are known to have run."""
        now = history.functions_identity(self.volume.history)
        functions = f"functions/{now or 'unknown'}"
        self.ledger.put(functions, True)
        if now and self.ledger.keys("functions/") == [functions]:  # no other function ever ran here
            return
        stale = [
            key
            for number, key in self.ledger.all_done_keys()
            if number % world.size == world.rank
            and not (now and history.still_holds(self.ledger.get(key) or {}, now))
        ]
        if stale and now:
            say(f"The model or function has changed, so {len(stale):,} chunks are done anew.")
        elif stale:
            say(
                f"The model or function may have changed, so {len(stale):,} chunks are done anew. "
                "To keep finished chunks, name its version with key= (--key)."
            )
        for key in stale:
            self.ledger.put(key, None)


def start(volume: Volume, out: str, chunk: Any, format: str | None, recipe: Any = None) -> ChunkJob:
    """Makes the job in `out`, or opens it if it is the same. Errors come before any write."""
    files = stores.folder(out)
    ledger = open_ledger(out)
    writing.check_not_inputs([stores.location(out)], volume.inputs)
    store = stores.find(files)
    _check_output(out, volume, store, ledger)
    earlier = ledger.get("job.json") and ledger.settings()
    if earlier and chunk is None:
        chunk = earlier["chunk"]
    chunk, unit = _chunk_and_block(out, volume, store, chunk)
    settings = {
        "version": stores.LEDGER_VERSION,
        "shape": volume.shape,
        "chunk": chunk,
        "steps": history.as_json(volume.history),
        "driver": store.driver if store else stores.driver_for(out, format, volume.dtype),
        # A precomputed volume or an OME-Zarr of the user's own has its own scales.
        "pyramid": not (store and store.driver in (stores.PRECOMPUTED, stores.OME)),
        "repeated": repeated_share(volume.grid, chunk),
        "recipe": recipe,
    }
    if ledger.get("job.json") is None:
        ledger.put("job.json", settings)
    stored = ledger.settings()
    _check_same(out, stored, settings)
    store = store or stores.create(files, stored["driver"], volume, unit)
    if stored["pyramid"]:
        levels = _pyramid(files, stored["driver"], store, volume, chunk)
    else:
        levels = []
    stores.write_metadata(files, stored["driver"], volume, 1 + len(levels))
    return ChunkJob(volume, ledger, Chunks(volume.shape[:3], chunk), [store, *levels])


def _check_output(out: str, volume: Volume, store: stores.Store | None, ledger: Ledger) -> None:
    if store:
        stored = store.array.dtype.numpy_dtype, tuple(store.array.shape)
        if stored != (volume.dtype, volume.shape):
            raise UsageError(
                f"{out} is {stored[0]} {stored[1]}, and the result is {volume.dtype} "
                f"{volume.shape}. Use another output."
            )
    if ledger.get("job.json"):
        return
    if store:
        ask = partial(store.array.storage_statistics, query_not_stored=True)
        empty = stores.result_of(store.array, ask).not_stored
    else:
        files = stores.folder(out)
        keys = stores.result_of(files, files.list)
        empty = all(key.startswith(f"{stores.LEDGER}/".encode()) for key in keys)
    if not empty and not ledger.get("job.json"):  # another rank may have begun meanwhile
        raise UsageError(f"{out} already holds other data. Use another output.")


def _chunk_and_block(
    out: str, volume: Volume, store: stores.Store | None, chunk: Any
) -> tuple[Triple, Triple]:
    """A worker's chunk, and the store's block, of which it is a multiple."""
    shape = volume.shape[:3]
    unit = store.unit if store else tuple(map(min, _UNIT, shape))
    if chunk is None:
        chunk = chunk_for(volume, unit)
    chunk = tuple(map(min, triple("chunk", chunk), shape))
    axes = list(zip(chunk, unit, shape, strict=True))
    if not store:
        return chunk, tuple(
            block if side == n else _divisor(side, block) for side, block, n in axes
        )
    if any(side % block and side < n for side, block, n in axes):
        raise UsageError(
            f"{out} is written in blocks of {unit}, so with chunks of {chunk} two workers would "
            "write one block. Use a multiple, or leave the chunk out."
        )
    return chunk, unit


def _divisor(side: int, near: int) -> int:
    """The divisor of `side` that is closest to `near`, by ratio."""
    return min(
        (n for n in range(1, side + 1) if side % n == 0), key=lambda n: abs(math.log(n / near))
    )


def _pyramid(
    files: Any, driver: str, store: stores.Store, volume: Volume, chunk: Triple
) -> list[stores.Store]:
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
        levels.append(stores.create(files, driver, like, unit, level))
    return levels


def _check_same(out: str, stored: dict[str, Any], now: dict[str, Any]) -> None:
    differences = history.changes(stored["steps"], now["steps"])
    changes = [change.text for change in differences]
    if differences and all(change.of_input for change in differences):
        raise ChangedInput(
            f"The input of the job in {out} was moved or changed since it began. Put it back, or "
            f"use another output.{indented_lines(changes)}"
        )
    if tuple(stored["chunk"]) != now["chunk"]:
        changes.insert(0, f"chunk: was {stored['chunk']}, is now {list(now['chunk'])}")
    if changes:
        raise UsageError(
            f"{out} holds another job. Use its settings, or another output."
            + indented_lines(changes)
        )
