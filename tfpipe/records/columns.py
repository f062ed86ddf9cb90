"""Small features of all records as columns. Each shard is read for them once, and then cached."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays
from tfpipe.console import progress
from tfpipe.errors import DataError
from tfpipe.parallel import staggered
from tfpipe.records import examples
from tfpipe.records.indexing import Shard
from tfpipe.records.store import Store, all_records
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.world import World

MAX_BYTES = 1024  # of one record's value in a column
_REMEDY = "Name only small features that every record has, as `tfpipe inspect` shows them."


def read(store: Store, names: Sequence[str], world: World, cache_dir: PathLike | None) -> Arrays:
    shards = [shard for shard in store.shards if len(shard)]

    def cached(shard: Shard) -> list[np.ndarray]:
        def make(path: Path) -> None:
            arrays = _of_shard(shard, names)
            with open(path, "wb") as file:
                np.savez(file, *arrays)

        key = [shard.index.digest, names]
        arrays = cache.opened("record-columns-v1", key, make, _load, cache_dir)
        advance(1)
        return arrays

    with progress("Reading columns", len(shards), "files") as advance:
        found = staggered(lambda some: list(map(cached, some)), shards, world)
    columns = {}
    for name, parts in zip(names, zip(*found, strict=True), strict=True):
        for shard, part in zip(shards, parts, strict=True):
            if (part.dtype.kind, part.shape[1:]) != (parts[0].dtype.kind, parts[0].shape[1:]):
                raise DataError(
                    f"The feature {name!r} has another type or length in {shard.name} than in "
                    f"{shards[0].name}. {_REMEDY}"
                )
        column = np.concatenate(parts)
        columns[name] = column[:, 0] if column.shape[1] == 1 else column
    return columns


def _load(path: Path) -> list[np.ndarray]:
    with open(path, "rb") as file:
        return list(cache.read_npz(file).values())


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
