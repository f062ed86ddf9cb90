"""Turns the first argument of `from_text` into a list of `Input`s."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tfpipe.blocks import Arrays
from tfpipe.errors import DataError, UsageError, is_list
from tfpipe.storage import files as storage
from tfpipe.storage import folders, patterns
from tfpipe.storage.files import File
from tfpipe.tables import columns
from tfpipe.text import formats, loaded
from tfpipe.text.items import Input, Item, Options


def resolve(given: Any, options: Options) -> list[Input]:
    """The inputs of a path, a pattern, a list of them, a Hugging Face Dataset or an Arrow Table."""
    formats.check(options)
    if (tables := loaded.resolve(given, options)) is not None:
        return tables
    paths = list(given) if is_list(given) else [given]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(
                "from_text takes a path, a pattern, a list of them, a Hugging Face Dataset or a "
                f"pyarrow Table, not {type(path).__name__}. Make a list of other paths with "
                "sorted(), and a Table of a DataFrame with pyarrow.Table.from_pandas()."
            )
    found = [file for path in paths for file in _files(storage.named(path))]
    if not found:
        raise DataError("There are no files to read. Pass at least one file or pattern.")
    seen: dict[object, File] = {}
    for file in found:
        if (first := seen.setdefault(file.inode or file.path, file)) is not file:
            raise DataError(
                f"{first.name} and {file.name} are the same file, so its texts would come twice. "
                "List each file once."
            )
    return [_input(file, options) for file in found]


def other_columns(inputs: Sequence[Input]) -> Arrays:
    """The columns that hold neither text nor labels. It reads the inputs again."""
    found: dict[str, list[str]] = {}
    count = 0
    for count, item in enumerate((item for one in inputs for item in one.items()), 1):
        for name, cell in item.others:
            cells = found.setdefault(name, [])
            cells += [""] * (count - 1 - len(cells)) + [_cell(cell)]  # earlier rows may lack it
    return {
        name: columns.from_cells(name, c + [""] * (count - len(c))) for name, c in found.items()
    }


def _cell(value: Any) -> str:
    """A value as a table would hold it."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _files(pattern: str) -> list[File]:
    if storage.is_remote(pattern):
        raise DataError(f"{pattern} is not a file on this machine. Copy it here first.")
    path = pattern if folders.exists(pattern) else os.path.expanduser(pattern)
    if (saved := loaded.saved_files(path)) is not None:
        found = storage.stat_all(saved)
        if None in found:
            raise DataError(f"{saved[found.index(None)]} is missing. Save or copy {path} again.")
        return list(filter(None, found))
    if file := storage.stat(path):
        return [file]
    matched, used = patterns.matches(path)
    for problem in patterns.gaps([file.name for file in matched], used):
        raise DataError(problem)
    return matched


def _input(file: File, options: Options) -> Input:
    format = formats.of(file.name, options)
    key = [folders.real_path(file.path), file.size, file.modified, file.version, format]
    unit = "row" if format in formats.ARROW else "line"
    classes = partial(formats.classes, format, file.path, options)
    return Input(file.name, partial(_items, file, format, options), key, unit, classes, file.path)


def _items(file: File, format: str, options: Options) -> Iterator[Item]:
    _check_unchanged(file)
    yield from formats.items(format, file.path, options)
    _check_unchanged(file)


def _check_unchanged(file: File) -> None:
    now = storage.stat(file.path)
    if now is None or (now.size, now.modified) != (file.size, file.modified):
        raise DataError(f"{file.name} changed after it was tokenized. Build the pipeline again.")
