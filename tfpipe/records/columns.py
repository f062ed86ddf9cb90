"""Small features of all records as columns. Each shard is read for them once, and then cached."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays
from tfpipe.console import progress
from tfpipe.errors import DataError
from tfpipe.records import examples
from tfpipe.records.indexing import Shard
from tfpipe.records.store import Store, all_records
from tfpipe.storage import PathLike, division, files, handles, versions
from tfpipe.storage.cache import Cache
from tfpipe.world import World

MAX_BYTES = 1024  # of one record's value in a column
_REMEDY = "Name only small features that every record has, as `tfpipe inspect` shows them."


def read(store: Store, names: Sequence[str], world: World, cache_dir: PathLike | None) -> Arrays:
    shards = [shard for shard in store.shards if len(shard)]
    key = [[shard.index.digest for shard in shards], names]
    sources = [files.absolute(shard.name) for shard in shards]
    entry = Cache.at(cache_dir).entry("record-columns-v2", key, sources)

    def write_part(some: Sequence[Shard], path: Path) -> None:
        found = []
        for shard in some:
            found.append(_of_shard(shard, names))
            advance(1)
        _write(_joined(names, some, found), path)

    def join(parts: Callable[[], Iterator[list[np.ndarray]]]) -> list[np.ndarray]:
        arrays = _joined(names, [some[0] for some in divided], list(parts()))
        entry.store(partial(_write, arrays))
        return arrays

    divided = division.in_parts(shards, world)
    parts = [partial(write_part, some) for some in divided]
    with progress("Reading columns", len(shards), "files") as advance:
        arrays = division.divided(entry, parts, _read, join, partial(entry.read, _read), world)
    named = zip(names, arrays, strict=True)
    return {name: column[:, 0] if column.shape[1] == 1 else column for name, column in named}


def _joined(
    names: Sequence[str], shards: Sequence[Shard], found: list[list[np.ndarray]]
) -> list[np.ndarray]:
    """Joins the columns that begin in each of `shards`."""
    columns = []
    for name, parts in zip(names, zip(*found, strict=True), strict=True):
        for shard, part in zip(shards, parts, strict=True):
            if (part.dtype.kind, part.shape[1:]) != (parts[0].dtype.kind, parts[0].shape[1:]):
                raise DataError(
                    f"The feature {name!r} has another type or length in {shard.name} than in "
                    f"{shards[0].name}. {_REMEDY}"
                )
        columns.append(np.concatenate(parts))
    return columns


def _write(arrays: list[np.ndarray], path: Path) -> None:
    with open(path, "wb") as file:
        np.savez(file, *arrays)


def _read(path: Path) -> list[np.ndarray]:
    return list(versions.read_npz(handles.read_bytes(path)).values())


def _of_shard(shard: Shard, names: Sequence[str]) -> list[np.ndarray]:
    store = Store([shard])
    first: dict[str, tuple[str, int]] = {}  # each feature's type and length
    rows: dict[str, list[Any]] = {name: [] for name in names}
    for number, record in enumerate(all_records(store)):
        found = examples.features(record)
        for name in names:
            if name not in found:
                raise DataError(f"{store.locate(number)} has no feature {name!r}. {_REMEDY}")
            kind, values = found[name]
            size = sum(map(len, values)) if kind == "bytes" else 4 * len(values)
            form, too_large = (kind, len(values)), size > MAX_BYTES
            if too_large or first.setdefault(name, form) != form:
                fault = f"over {MAX_BYTES:,} bytes" if too_large else "another type or length"
                raise DataError(f"In {store.locate(number)}, {name!r} has {fault}. {_REMEDY}")
            texts = (value.decode(errors="backslashreplace") for value in values)
            rows[name].append(list(texts if kind == "bytes" else values))
    types = {"bytes": str, "float": np.float32, "int64": np.int64}
    return [np.array(rows[name], types[first[name][0]]) for name in names]
