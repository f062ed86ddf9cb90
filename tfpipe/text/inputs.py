"""Turns the first argument of `from_text` into `Input`s, each with the reader for its format."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from tfpipe.arguments import check_choice, is_list
from tfpipe.core.blocks import Arrays
from tfpipe.errors import DataError, UsageError
from tfpipe.storage import folders
from tfpipe.storage.files import (
    File,
    expand_pattern,
    is_folder,
    is_remote,
    missing_shards,
    path_as_text,
    repeats,
    stat,
    stat_all,
)
from tfpipe.tables import columns
from tfpipe.text import arrow, files
from tfpipe.text.items import Input, Item, OtherColumns, ReadOptions, columns_named

_SUFFIXES = {
    "table": ("csv", "tsv"),
    "jsonl": ("jsonl", "ndjson", "json"),
    "lines": (),
    "parquet": ("parquet", "pq"),
    "arrow": ("arrow", "feather", "ipc"),
    "conll": ("conll", "iob", "bio", "iob2"),
    "conllu": ("conllu",),
}
_ARROW_OPENERS = {"parquet": arrow.parquet_file, "arrow": arrow.ipc_file}


def resolve(given: Any, options: ReadOptions) -> list[Input]:
    """The inputs of a path, a pattern, a list of them, a Hugging Face Dataset or an Arrow Table."""
    _check_options(options)
    tables = arrow.loaded_inputs(given, options)
    if tables is not None:
        return tables
    paths = list(given) if is_list(given) else [given]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(
                "from_text takes a path, a pattern, a list of them, a Hugging Face Dataset or a "
                f"pyarrow Table, not {type(path).__name__}. Make a list of other paths with "
                "sorted(), and a Table of a DataFrame with pyarrow.Table.from_pandas()."
            )
    listed = [file for path in paths for file in files_named(path_as_text(path))]
    return [_input(file, options) for file in each_once(listed)]


def each_once(listed: list[File]) -> list[File]:
    """Raises `DataError` if there is no file, or if one comes twice."""
    if not listed:
        raise DataError("There are no files to read. Pass at least one file or pattern.")
    repeat = next(repeats(listed), None)
    if repeat:
        first, again = repeat
        raise DataError(
            f"{first.name} and {again.name} are the same file, so its texts would come twice. "
            "List each file once."
        )
    return listed


def other_columns(inputs: Sequence[Input]) -> Arrays:
    """The columns that hold neither text nor labels. It reads the inputs again."""
    of_inputs = [one.other_columns() for one in inputs]
    names = dict.fromkeys(name for others in of_inputs for name in others.by_name)
    return {name: _column(name, of_inputs) for name in names}


def _column(name: str, of_inputs: list[OtherColumns]) -> np.ndarray:
    """Arrow's columns keep their type. Cells of text files get the one that fits them all."""
    parts = [others.by_name.get(name, pa.nulls(others.rows)) for others in of_inputs]
    if not any(isinstance(part, list) for part in parts):
        typed = arrow.as_array(name, parts)
        if typed is not None:
            return typed
    values = (part if isinstance(part, list) else part.to_pylist() for part in parts)
    return columns.from_cells(name, list(map(_cell, itertools.chain.from_iterable(values))))


def _cells_of_items(items: Iterator[Item]) -> OtherColumns:
    by_name: dict[str, list[Any]] = {}
    count = 0
    for item in items:
        for name, value in item.others:
            values = by_name.setdefault(name, [])
            values += [None] * (count - len(values))  # earlier rows may lack it
            values.append(value)
        count += 1
    for values in by_name.values():
        values += [None] * (count - len(values))
    return OtherColumns(count, by_name)


def _cell(value: Any) -> str:
    """A value as a table would hold it."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, bool):
        return str(int(value))
    return "" if value is None else str(value)


def files_named(pattern: str) -> list[File]:
    if is_remote(pattern) or folders.exists(pattern):
        path = pattern
    else:
        path = os.path.expanduser(pattern)
    saved = arrow.saved_files(path) if is_folder(path) else None
    if saved is not None:
        shards = stat_all(saved)
        if None in shards:
            raise DataError(f"{saved[shards.index(None)]} is missing. Save or copy {path} again.")
        return list(filter(None, shards))
    file = stat(path)
    if file:
        return [file]
    matched, used = expand_pattern(path)
    problems = missing_shards([file.name for file in matched], used)
    if problems:
        raise DataError(problems[0])
    return matched


def _input(file: File, options: ReadOptions) -> Input:
    format = _format_of(file.name, options)
    place = file.path if is_remote(file.path) else folders.real_path(file.path)
    key = [place, file.size, file.modified, file.version, format]
    unit = "row" if format in _ARROW_OPENERS else "line"
    classes = partial(_classes_of, format, file.path, options)
    items = partial(_items, file, format, options)
    others = partial(_other_columns, file, format, options)
    return Input(file.name, items, others, key, unit, classes, file.path)


def _items(file: File, format: str, options: ReadOptions) -> Iterator[Item]:
    _check_unchanged(file)
    yield from _items_of(format, file.path, options)
    _check_unchanged(file)


def _other_columns(file: File, format: str, options: ReadOptions) -> OtherColumns:
    if format not in _ARROW_OPENERS:
        return _cells_of_items(_items(file, format, options))
    _check_unchanged(file)
    others = arrow.arrow_columns(file.path, partial(_ARROW_OPENERS[format], file.path), options)
    _check_unchanged(file)
    return others


def _check_unchanged(file: File) -> None:
    now = stat(file.path)
    if now is None or (now.size, now.modified) != (file.size, file.modified):
        raise DataError(f"{file.name} changed after it was tokenized. Build the pipeline again.")


def _check_options(options: ReadOptions) -> None:
    check_choice("format", options.format, (None, *_SUFFIXES))
    check_choice("header", options.header, (None, True, False))
    if not isinstance(options.quoted, bool | None):
        raise UsageError(f"quoted must be True, False or None, not {options.quoted!r}.")
    text = options.text
    label = options.label
    output = options.output
    too_many = len(columns_named(text)) > 2 and not options.prompt
    if isinstance(text, bool) or too_many or not _are_columns(text):
        raise UsageError(f"text is one column or a pair, not {text!r}.")
    flags = columns_named(label)
    if not _are_columns(label) or (is_list(label) and not 0 < len(set(flags)) == len(flags)):
        raise UsageError(f"label is a column, a list of different ones, or False, not {label!r}.")
    if isinstance(output, bool) or is_list(output) or not _are_columns(output):
        raise UsageError(f"target and answer take one column, not {output!r}.")
    separator = options.separator
    is_one_character = isinstance(separator, str | None) and len(separator or "") <= 1
    if not is_one_character or separator in ('"', "\r"):
        raise UsageError(f"separator is the one character between cells, not {separator!r}.")
    between = options.label_separator
    if between is not None:
        if not isinstance(between, str) or not between:
            raise UsageError(f"label_separator must be a text such as '|', not {between!r}.")
        if label is False or is_list(label):
            raise UsageError(f"label_separator cuts one column of labels, but label is {label!r}.")


def _are_columns(given: object) -> bool:
    return all(
        isinstance(c, str | Integral) and not isinstance(c, bool) for c in columns_named(given)
    )


def _format_of(name: str, options: ReadOptions) -> str:
    """The format of the file `name`: the one given, or else that of its suffix or the options."""
    suffix = re.sub(r"\.(gz|zip|zstd?)$", "", name.lower()).rpartition(".")[2]
    by_suffix = next((format for format, suffixes in _SUFFIXES.items() if suffix in suffixes), None)
    for_rows = options.output is not None or options.label_separator or is_list(options.label)
    for_rows = for_rows or options.prompt or options.task == "chat"
    for_tables = (
        columns_named(options.text)
        or columns_named(options.label)
        or options.separator not in (None, "", "\n")
        or (options.header, options.quoted) != (None, None)
    )
    format = options.format or by_suffix or ("table" if for_rows or for_tables else "lines")
    if for_rows and format in ("lines", "conll", "conllu"):
        raise UsageError(
            f"{name} is read as format={format!r}, which has no target, answer, chat or several "
            "labels for a text. Leave those options out, or pass another format."
        )
    if format.startswith("conll") and len(columns_named(options.text)) > 1:
        raise UsageError(f"{name} is a CoNLL file, so text is one column, not {options.text!r}.")
    if format == "table" and options.separator == "\n":
        raise UsageError(f"{name} is read as a table, but separator='\\n' needs format='lines'.")
    return format


def _items_of(format: str, path: str, options: ReadOptions) -> Iterator[Item]:
    if format in _ARROW_OPENERS:
        return arrow.arrow_items(path, partial(_ARROW_OPENERS[format], path), options)
    readers: dict[str, Callable[[str, ReadOptions], Iterator[Item]]] = {
        "table": files.table,
        "jsonl": files.json_lines,
        "lines": files.plain_lines,
        "conll": files.conll_items,
        "conllu": partial(files.conll_items, universal=True),
    }
    return readers[format](path, options)


def _classes_of(format: str, path: str, options: ReadOptions) -> Sequence[str] | None:
    if format in _ARROW_OPENERS:
        return arrow.arrow_classes(path, partial(_ARROW_OPENERS[format], path), options)
    read = {"table": files.table_classes, "jsonl": files.json_classes}.get(format)
    return read(path, options) if read else None
