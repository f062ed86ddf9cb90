"""Inputs from a pyarrow Table, or a Hugging Face Dataset or its folder."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from tfpipe import tables
from tfpipe.errors import UsageError, reading
from tfpipe.storage import cache, folders
from tfpipe.text import arrow
from tfpipe.text.items import Input, Options

ROWS_PER_INPUT = 100_000


def resolve(given: Any, options: Options) -> list[Input] | None:
    """The inputs of a Table or a Dataset, or None if `given` is neither."""
    if _is(given, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise UsageError(
            f"from_text takes one split, such as data['train']. The splits: {', '.join(given)}."
        )
    if _is(given, "datasets", "IterableDataset"):
        raise UsageError(
            "from_text needs a Dataset, which has a length, not an IterableDataset. Load it "
            "without streaming=True, or pass its files."
        )
    if _is(given, "pyarrow", "Table"):
        return _inputs("the table", given, given.schema, None, options)
    if not _is(given, "datasets", "Dataset"):
        return None
    if given.format["type"] == "custom":
        raise UsageError(
            "from_text reads a Dataset's stored columns, and would skip its transform. Apply it "
            "with map(), or remove it with with_format(None)."
        )
    table = given.with_format("arrow")
    return _inputs("the dataset", table, given.features.arrow_schema, _key(table), options)


def saved_files(folder: str) -> list[str] | None:
    """The files of a folder that `save_to_disk` wrote, in order. None for any other path."""
    if folders.is_file(os.path.join(folder, "dataset_dict.json")):
        raise UsageError(f"{folder} holds several splits. Pass one, such as {folder}/train.")
    if not folders.is_file(state := os.path.join(folder, "state.json")):
        return None
    with reading(state):
        files = json.loads("".join(tables.lines(state)))["_data_files"]
        return [os.path.join(folder, file["filename"]) for file in files]


def _is(given: Any, module: str, *names: str) -> bool:
    """`isinstance` without an import: if `given` is of such a class, its module is loaded."""
    return any(isinstance(given, getattr(sys.modules.get(module), name, ())) for name in names)


def _key(dataset: Any) -> object:
    """A dataset's cache key: a hash of its values in memory, and of the files that hold the rest.

    Its own fingerprint won't do, since that can stay the same when `map` or `filter` gives other
    rows.
    """
    stored = dataset.data, dataset._indices
    with reading("The dataset"):
        files = [cache.source_key(file["filename"]) for file in dataset.cache_files]
    hashed = sys.modules["datasets"].fingerprint.Hasher.hash(stored)
    return cache.digest([hashed, files, dataset.features.to_dict()])


def _inputs(name: str, table: Any, schema: Any, key: object, options: Options) -> list[Input]:
    """An input for each `ROWS_PER_INPUT` rows of `table`, whose slices must be Arrow tables."""
    if options.format is not None:
        raise UsageError(f"format={options.format!r} is for files. Leave it out for {name}.")

    def batches(start: int, stop: int, _: list[str]) -> Iterator[Any]:
        for at in range(start, stop, arrow.ROWS_AT_ONCE):
            yield table[at : min(at + arrow.ROWS_AT_ONCE, stop)]

    found = []
    for start in range(0, max(len(table), 1), ROWS_PER_INPUT):
        stop = min(start + ROWS_PER_INPUT, len(table))
        data = arrow.Data(schema, partial(batches, start, stop), start)
        opener: Any = partial(nullcontext, data)
        items = partial(arrow.items, name, opener, options)
        classes = partial(arrow.classes, name, opener, options)
        found.append(Input(name, items, key and [key, start, stop], "row", classes))
    return found
