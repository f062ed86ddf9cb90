"""Items from Arrow data: Parquet and Arrow files, and tables in memory."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from tfpipe.errors import DataError, import_extra, is_list, reading
from tfpipe.storage import handles
from tfpipe.tables.decoding import MAX_LINE
from tfpipe.text import fields, rows
from tfpipe.text.items import Item, Options

ROWS_AT_ONCE = 1024
_STRINGS = ("string", "large_string", "string_view")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Data(NamedTuple):
    """An open Arrow table.

    Attributes:
        batches: Yields record batches, given the names of the columns that are needed.
        start: The number of its first row in the whole dataset, from 0.
    """

    schema: Any
    batches: Callable[[list[str]], Iterable[Any]]
    start: int = 0


Opener = Callable[[], AbstractContextManager[Data]]


def library() -> Any:
    return import_extra("pyarrow", "arrow")


@contextmanager
def parquet_file(path: str) -> Iterator[Data]:
    parquet = import_extra("pyarrow.parquet", "arrow")
    # Without the first two settings, a whole row group is read at once.
    settings = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}
    with handles.open_file(path) as data, parquet.ParquetFile(data, **settings) as file:

        def batches(names: list[str]) -> Iterable[Any]:
            _check_stated_sizes(file.metadata, names)
            return file.iter_batches(ROWS_AT_ONCE, columns=names, use_threads=False)

        yield Data(file.schema_arrow, batches)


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
    pa, compute = library(), import_extra("pyarrow.compute", "arrow")
    if isinstance(column, pa.ChunkedArray):
        return max(map(_longest, column.chunks), default=0)
    if pa.types.is_dictionary(column.type):
        return _longest(column.dictionary)
    if hasattr(column, "flatten"):
        inner = column.flatten()
        return max(map(_longest, inner if isinstance(inner, list) else [inner]), default=0)
    if str(column.type) not in _STRINGS:
        return 0
    return compute.max(compute.utf8_length(column.cast(pa.large_string()))).as_py() or 0


@contextmanager
def ipc_file(path: str) -> Iterator[Data]:
    pa = library()
    with handles.open_file(path) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if not is_stream:
            reader = pa.ipc.open_file(file)
            numbers = range(reader.num_record_batches)
            yield Data(reader.schema, lambda _: map(reader.get_batch, numbers))
            return
        file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
        end = file.read()
        file.seek(0)
        stream = pa.ipc.open_stream(file)
        if end != _END_OF_STREAM:  # a stream that is cut between two batches reads without an error
            raise DataError(f"{path} is cut short: it has no end mark. Copy or write it again.")
        yield Data(stream.schema, lambda _: stream)


def items(name: str, opener: Opener, options: Options) -> Iterator[Item]:
    with reading(name), opener() as data:
        if (chosen := _choose(name, data, options)) is None:
            return
        names = [c.name for c in data.schema if c.name in chosen.columns or _is_plain(c.type)]
        found = itertools.chain.from_iterable(_rows(b, names) for b in data.batches(names))
        numbered = enumerate(found, data.start + 1)
        known = _class_names(data.schema, chosen)
        yield from rows.items(f"{name}, row", numbered, chosen, options, known)


def classes(name: str, opener: Opener, options: Options) -> list[str] | None:
    """The class names, from the columns of flags or a `ClassLabel` feature. Otherwise None."""
    with reading(name), opener() as data:
        if not (is_list(options.label) or _features(data.schema)):
            return None
        chosen = _choose(name, data, options)
        return chosen.flags or _class_names(data.schema, chosen) if chosen else None


def _choose(name: str, data: Data, options: Options) -> fields.Fields | None:
    """The columns to read. None for an empty shard, which may have been written without any."""
    names = data.schema.names
    for title, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{name} has {count} columns named {title!r}. Keep one.")
    try:
        return fields.choose(name, names, {c.name: _example(c.type) for c in data.schema}, options)
    except DataError:
        if any(batch.num_rows for batch in data.batches(names[:1])):
            raise
        return None


def _example(kind: Any) -> Any:
    """A stand-in value with the nesting of the Arrow type `kind`, for `fields.choose`."""
    types = library().types
    if types.is_struct(kind):
        return {inner.name: _example(inner.type) for inner in kind}
    return [] if types.is_nested(kind) or types.is_fixed_size_list(kind) else None


def _is_plain(kind: Any) -> bool:
    """Whether the Arrow type is a number, a date or a text."""
    types = library().types
    if types.is_dictionary(kind):
        return _is_plain(kind.value_type)
    return types.is_primitive(kind) or types.is_decimal(kind) or str(kind) in _STRINGS


def _rows(batch: Any, names: list[str]) -> Iterator[dict[str, Any]]:
    pa = library()
    for start in range(0, batch.num_rows, ROWS_AT_ONCE):
        columns = [batch.column(name).slice(start, ROWS_AT_ONCE) for name in names]
        for name, column in zip(names, columns, strict=True):
            if column.get_total_buffer_size() >= MAX_LINE and _longest(column) >= MAX_LINE:
                raise _too_long(name)
        # Python's own dates have no nanoseconds.
        columns = [c.cast(pa.string()) if pa.types.is_temporal(c.type) else c for c in columns]
        for values in zip(*(column.to_pylist() for column in columns), strict=True):
            yield dict(zip(names, values, strict=True))


def _features(schema: Any) -> dict[str, Any]:
    """The Hugging Face features that `datasets` stores in a schema's metadata."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return about.get("info", {}).get("features") or {}


def _class_names(schema: Any, chosen: fields.Fields) -> list[str] | None:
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
