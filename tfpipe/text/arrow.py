"""Items from Arrow data: Parquet and Arrow files, tables, and Hugging Face datasets."""

import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe import tables
from tfpipe.arguments import is_list, loaded_classes
from tfpipe.errors import DataError, UsageError, as_data_error
from tfpipe.storage import folders, handles, identity
from tfpipe.storage.files import is_remote, stat
from tfpipe.tables import columns
from tfpipe.tables.decoding import MAX_LINE
from tfpipe.text.items import (
    ChosenColumns,
    Input,
    Item,
    OtherColumns,
    ReadOptions,
    choose_columns,
)
from tfpipe.text.rows import items_of_rows

ROWS_AT_ONCE = 1024
_STRINGS = ("string", "large_string", "string_view")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

ROWS_PER_INPUT = 100_000


class _ArrowData(NamedTuple):
    """An open Arrow table.

    Attributes:
        batches: Yields record batches, given the names of the columns that are needed.
        start: The number of its first row in the whole dataset, from 0.
    """

    schema: Any
    batches: Callable[[list[str]], Iterable[Any]]
    start: int = 0


Opener = Callable[[], AbstractContextManager[_ArrowData]]


@contextmanager
def parquet_file(path: str) -> Iterator[_ArrowData]:
    from pyarrow import parquet

    # Without the first two settings, a whole row group is read at once.
    settings = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}
    with handles.open_file(path) as data, parquet.ParquetFile(data, **settings) as file:

        def batches(names: list[str]) -> Iterable[Any]:
            _check_stated_sizes(file.metadata, names)
            return file.iter_batches(ROWS_AT_ONCE, columns=names, use_threads=False)

        yield _ArrowData(file.schema_arrow, batches)


def _check_stated_sizes(metadata: Any, names: list[str]) -> None:
    """Refuses cells that must be too long, before they are inflated. A character is 4 bytes."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            name = column.path_in_schema
            wanted = name in names or name.partition(".")[0] in names
            if wanted and column.total_uncompressed_size > 4 * MAX_LINE * max(column.num_values, 1):
                raise _too_long(name)


def _too_long(name: str) -> ValueError:
    return ValueError(
        f"a cell of {name!r} is longer than the limit of {MAX_LINE:,} characters. Split it"
    )


def _longest(column: Any) -> int:
    """The most characters in one text, at any depth."""
    if isinstance(column, pa.ChunkedArray):
        return max(map(_longest, column.chunks), default=0)
    if pa.types.is_dictionary(column.type):
        return _longest(column.dictionary)
    if hasattr(column, "flatten"):
        inner = column.flatten()
        return max(map(_longest, inner if isinstance(inner, list) else [inner]), default=0)
    if str(column.type) not in _STRINGS:
        return 0
    return pc.max(pc.utf8_length(column.cast(pa.large_string()))).as_py() or 0


@contextmanager
def ipc_file(path: str) -> Iterator[_ArrowData]:
    with handles.open_file(path) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if not is_stream:
            reader = pa.ipc.open_file(file)
            numbers = range(reader.num_record_batches)
            yield _ArrowData(reader.schema, lambda _: map(reader.get_batch, numbers))
            return
        file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
        end = file.read()
        file.seek(0)
        stream = pa.ipc.open_stream(file)
        if end != _END_OF_STREAM:  # a stream that is cut between two batches reads without an error
            raise DataError(f"{path} is cut short: it has no end mark. Copy or write it again.")
        yield _ArrowData(stream.schema, lambda _: stream)


def arrow_items(name: str, opener: Opener, options: ReadOptions) -> Iterator[Item]:
    with as_data_error(name), opener() as data:
        chosen = _choose(name, data, options)
        if chosen is None:
            return
        names = [title for title in data.schema.names if title in chosen.columns]
        rows = itertools.chain.from_iterable(_rows(b, names) for b in data.batches(names))
        numbered = enumerate(rows, data.start + 1)
        known = _class_names(data.schema, chosen)
        yield from items_of_rows(f"{name}, row", numbered, chosen, options, known)


def arrow_columns(name: str, opener: Opener, options: ReadOptions) -> OtherColumns:
    """The columns of numbers, dates and texts that hold neither the text nor the labels."""
    with as_data_error(name), opener() as data:
        chosen = _choose(name, data, options)
        if chosen is None:
            return OtherColumns(0, {})
        others = [c for c in data.schema if c.name not in chosen.columns and _is_plain(c.type)]
        names = [column.name for column in others]
        count = 0
        chunks: dict[str, list[Any]] = {title: [] for title in names}
        for batch in data.batches(names):
            count += batch.num_rows
            for title in names:
                column = _checked(title, batch.column(title))
                chunks[title] += column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        typed = {title: pa.chunked_array(parts) for title, parts in chunks.items() if count}
        return OtherColumns(count, typed)


def as_array(name: str, parts: Sequence[Any]) -> np.ndarray | None:
    """One column from its parts, in their type. None if they have no type in common."""
    try:
        as_tables = [pa.table({name: part}) for part in parts]
        column = pa.concat_tables(as_tables, promote_options="permissive")[name]
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None
    if str(column.type) in _STRINGS:
        return columns.from_texts([(text or "").strip() for text in column.to_pylist()])
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
        return None  # NumPy has no such type
    if not column.null_count:
        return column.to_numpy().copy()  # Arrow's own memory is read-only
    try:
        return column.cast(pa.float64()).to_numpy().copy()  # with NaN for null
    except pa.ArrowInvalid:  # ids, whose last digits a float would lose
        return None


def arrow_classes(name: str, opener: Opener, options: ReadOptions) -> list[str] | None:
    """The class names, from the columns of flags or a `ClassLabel` feature. Otherwise None."""
    with as_data_error(name), opener() as data:
        if not (is_list(options.label) or _features(data.schema)):
            return None
        chosen = _choose(name, data, options)
        if chosen is None:
            return None
        return chosen.flags or _class_names(data.schema, chosen)


def _choose(name: str, data: _ArrowData, options: ReadOptions) -> ChosenColumns | None:
    """The columns to read. None for an empty shard, which may have been written without any."""
    names = data.schema.names
    for title, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{name} has {count} columns named {title!r}. Keep one.")
    try:
        return choose_columns(name, names, {c.name: _example(c.type) for c in data.schema}, options)
    except DataError:
        if any(batch.num_rows for batch in data.batches(names[:1])):
            raise
        return None


def _example(kind: Any) -> Any:
    """A stand-in value with the nesting of the Arrow type `kind`, for `choose_columns`."""
    if pa.types.is_struct(kind):
        return {inner.name: _example(inner.type) for inner in kind}
    if pa.types.is_nested(kind) or pa.types.is_fixed_size_list(kind):
        return [0] if pa.types.is_integer(getattr(kind, "value_type", kind)) else []
    return None


def _is_plain(kind: Any) -> bool:
    """Whether the Arrow type is a number, a date or a text."""
    if pa.types.is_dictionary(kind):
        return _is_plain(kind.value_type)
    return pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or str(kind) in _STRINGS


def _rows(batch: Any, names: list[str]) -> Iterator[dict[str, Any]]:
    for start in range(0, batch.num_rows, ROWS_AT_ONCE):
        parts = [_checked(name, batch.column(name).slice(start, ROWS_AT_ONCE)) for name in names]
        for values in zip(*(part.to_pylist() for part in parts), strict=True):
            yield dict(zip(names, values, strict=True))


def _checked(name: str, column: Any) -> Any:
    """The column without a dictionary, and with dates as text. Refuses a cell that is too long."""
    if column.get_total_buffer_size() >= MAX_LINE and _longest(column) >= MAX_LINE:
        raise _too_long(name)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_temporal(column.type):  # Python's own dates have no nanoseconds
        return column.cast(pa.string())
    return column


def _features(schema: Any) -> dict[str, Any]:
    """The Hugging Face features that `datasets` stores in a schema's metadata."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return about.get("info", {}).get("features") or {}


def _class_names(schema: Any, chosen: ChosenColumns) -> list[str] | None:
    """The names in the label's `ClassLabel` feature, which may be inside a list feature."""
    if chosen.flags or not chosen.labels:
        return None
    feature: Any = _features(schema)
    for name in chosen.labels[0]:
        feature = feature.get(name) if isinstance(feature, dict) else None
    if isinstance(feature, list):
        feature = feature[0]
    feature = (feature or {}).get("feature", feature or {})
    if feature.get("_type") != "ClassLabel":
        return None
    return [str(name).strip() for name in feature.get("names") or ()] or None


def loaded_inputs(given: Any, options: ReadOptions) -> list[Input] | None:
    """The inputs of a Table or a Dataset, or None if `given` is neither."""
    if isinstance(given, loaded_classes("datasets", "DatasetDict", "IterableDatasetDict")):
        raise UsageError(
            f"from_text takes one split, such as data['train']. The splits: {', '.join(given)}."
        )
    if isinstance(given, loaded_classes("datasets", "IterableDataset")):
        raise UsageError(
            "from_text needs a Dataset, which has a length, not an IterableDataset. Load it "
            "without streaming=True, or pass its files."
        )
    if isinstance(given, pa.Table):
        return _inputs("the table", given, given.schema, None, options)
    if not isinstance(given, loaded_classes("datasets", "Dataset")):
        return None
    if given.format["type"] == "custom":
        raise UsageError(
            "from_text reads a Dataset's stored columns, and would skip its transform. Apply it "
            "with map(), or remove it with with_format(None)."
        )
    table = given.with_format("arrow")
    return _inputs("the dataset", table, given.features.arrow_schema, _dataset_key(table), options)


def saved_files(folder: str) -> list[str] | None:
    """The files of a folder that `save_to_disk` wrote, in order. None for any other path."""
    is_file = stat if is_remote(folder) else folders.is_file
    if is_file(os.path.join(folder, "dataset_dict.json")):
        raise UsageError(f"{folder} holds several splits. Pass one, such as {folder}/train.")
    state = os.path.join(folder, "state.json")
    if not is_file(state):
        return None
    with as_data_error(state):
        files = json.loads("".join(tables.lines(state)))["_data_files"]
        return [os.path.join(folder, file["filename"]) for file in files]


def _dataset_key(dataset: Any) -> object:
    """A dataset's cache key: a hash of its values in memory, and of the files that hold the rest.

    Its own fingerprint won't do, since that can stay the same when `map` or `filter` gives other
    rows.
    """
    stored = dataset.data, dataset._indices
    with as_data_error("The dataset"):
        files = [identity.file_identity(file["filename"]) for file in dataset.cache_files]
    hashed = sys.modules["datasets"].fingerprint.Hasher.hash(stored)
    return identity.digest([hashed, files, dataset.features.to_dict()])


def _inputs(name: str, table: Any, schema: Any, key: object, options: ReadOptions) -> list[Input]:
    """An input for each `ROWS_PER_INPUT` rows of `table`, whose slices must be Arrow tables."""
    if options.format is not None:
        raise UsageError(f"format={options.format!r} is for files. Leave it out for {name}.")

    def batches(start: int, stop: int, _: list[str]) -> Iterator[Any]:
        for first in range(start, stop, ROWS_AT_ONCE):
            yield table[first : min(first + ROWS_AT_ONCE, stop)]

    inputs = []
    for start in range(0, max(len(table), 1), ROWS_PER_INPUT):
        stop = min(start + ROWS_PER_INPUT, len(table))
        data = _ArrowData(schema, partial(batches, start, stop), start)
        opener: Any = partial(nullcontext, data)
        items = partial(arrow_items, name, opener, options)
        classes = partial(arrow_classes, name, opener, options)
        others = partial(arrow_columns, name, opener, options)
        inputs.append(Input(name, items, others, key and [key, start, stop], "row", classes))
    return inputs
