"""Texts and labels from CSV, TSV, JSON Lines and plain lines."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tfpipe import tables
from tfpipe.blocks import Arrays
from tfpipe.errors import DataError, UsageError, check_choice
from tfpipe.storage.cache import PathLike
from tfpipe.tables import Row, columns, key
from tfpipe.text.items import Column, Item

_TEXT = ("text", "sentence", "content", "review", "query", "question", "utterance", "body")
_LABEL = ("label", "labels", "category", "class", "intent", "target", "sentiment")
_FORMATS = {"csv": "table", "tsv": "table", "jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl"}


def read(
    path: PathLike,
    text: Column | Sequence[Column] | None,
    label: Column | bool | None,
    header: bool | None,
    separator: str | None,
    format: str | None,
) -> Iterator[Item]:
    check_choice("format", format, (None, "table", "jsonl", "lines"))
    texts = [] if text is None else [text] if isinstance(text, str | int) else list(text)
    if len(texts) > 2:
        raise UsageError(f"text is one column or a pair, not {text!r}.")
    has_columns = texts or separator or header is not None or not isinstance(label, bool | None)
    suffix = str(path).lower().removesuffix(".gz").rpartition(".")[2]
    format = format or _FORMATS.get(suffix, "table" if has_columns else "lines")
    if format == "table":
        return _table(path, texts, label, header, separator)
    lines = ((n, line) for n, line in enumerate(tables.lines(path), 1) if line.strip())
    if format == "jsonl":
        return _json_lines(path, lines, texts, label)
    return (Item(number, line.rstrip("\r\n"), None) for number, line in lines)


def other_columns(items: Iterable[Item]) -> Arrays:
    found: dict[str, list[str]] = {}
    count = 0
    for count, item in enumerate(items, 1):
        for name, cell in item.others:
            cells = found.setdefault(name, [])
            cells += [""] * (count - 1 - len(cells)) + [_cell(cell)]  # JSON objects may lack it
    return {
        name: columns.from_cells(name, c + [""] * (count - len(c))) for name, c in found.items()
    }


def _columns(
    path: PathLike, names: Sequence[str], texts: list[Column], label: Column | bool | None
) -> tuple[list[int], int | None]:
    table = tables.Table(str(path), list(names), iter(()))

    def find(column: Column) -> int:
        if isinstance(column, str):
            found = names.index(column) if names.count(column) == 1 else table.find(column)
        else:
            found = column if 0 <= column < len(names) else None
        if found is None:
            known = ", ".join(f"{number} {name}".strip() for number, name in enumerate(names))
            raise DataError(f"{path} has no column {column!r}. Its columns are: {known}.")
        return found

    def usual(candidates: Sequence[str], option: str) -> list[int]:
        # The first name is taken for granted, and two of the others are ambiguous.
        found = [c for name in candidates if (c := table.find(name)) is not None]
        if len(found) > 1 and table.find(candidates[0]) is None:
            choices = " and ".join(names[column] for column in found)
            raise DataError(f"{path} has both {choices}. Choose with {option}=.")
        return found[:1]

    only_text = len(names) == 1 and key(names[0]) not in _LABEL
    chosen = list(map(find, texts)) or usual(_TEXT, "text") or ([0] if only_text else [])
    if not chosen:
        raise DataError(f"Say with text= which column of {path} is the text: {', '.join(names)}.")
    if label is False:
        return chosen, None
    labels = usual(_LABEL, "label") if label is None or label is True else [find(label)]
    return chosen, next((column for column in labels if column not in chosen), None)


def _table(
    path: PathLike,
    texts: list[Column],
    label: Column | bool | None,
    header: bool | None,
    separator: str | None,
) -> Iterator[Item]:
    given = [column for column in (*texts, label) if isinstance(column, str)]
    wanted = set(map(key, given or (*_TEXT, *_LABEL)))

    def find_header(rows: list[Row]) -> int | None:
        if header is False:
            return None
        width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
        for at, row in enumerate(rows):
            named = wanted & set(map(key, row.cells)) - {""}
            # Titles are narrower than the table, or have none of its column names.
            if len(row.cells) >= width and ((named and at < 10) or header):
                return at
        first = next(row for row in rows if len(row.cells) >= width)
        raise DataError(
            f"{path} has no header with {' or '.join(given or _TEXT[:2])}; line {first.line} is "
            f"{[cell[:30] for cell in first.cells]}. Give text= and label= as its names; or as "
            "numbers from 0, with header=True or header=False."
        )

    table = tables.read(path, find_header, separator)
    chosen, labelled = _columns(path, table.header, texts, label)
    names = [title.lower() if any(table.header) else str(c) for c, title in enumerate(table.header)]
    rest = [c for c, name in enumerate(names) if name and c not in (*chosen, labelled)]
    titles = columns.distinct(names[c] for c in rest)
    for line, cells in table.rows:
        name = None if labelled is None else cells[labelled]
        others = [(title, cells[c]) for title, c in zip(titles, rest, strict=True)]
        yield _item(path, line, [cells[c] for c in chosen], name, others)


def _json_lines(
    path: PathLike,
    lines: Iterator[tuple[int, str]],
    texts: list[Column],
    label: Column | bool | None,
) -> Iterator[Item]:
    names: list[Any] = []
    for number, line in lines:
        try:
            record = json.loads(line)
            record = {"text": record} if isinstance(record, str) else record
            if not names:
                keys = list(record.keys())
                chosen, labelled = _columns(path, keys, texts, label)
                names = [keys[column] for column in (*chosen, labelled) if column is not None]
            values = [record[name] for name in names]
            for value in values[: len(chosen)]:
                str.encode(value)
        except KeyError as error:
            raise DataError(f"{path}, line {number} has no {error}. Add it.") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(
                f"{path}, line {number} must be one JSON object whose text is a string ({error})."
            ) from error
        value = values[-1]
        if labelled is not None and not isinstance(value, str | int | float):
            raise DataError(f"{path}, line {number}: the label {value!r} is no name or number.")
        name = None if labelled is None else str(int(value) if isinstance(value, bool) else value)
        others = [(k, v) for k, v in record.items() if k not in names]
        yield _item(path, number, values[: len(chosen)], name, others)


def _cell(value: Any) -> str:
    """A JSON value as a table would hold it."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(int(value) if isinstance(value, bool) else value, ensure_ascii=False)


def _item(
    path: PathLike, line: int, texts: list[str], label: str | None, others: list[tuple[str, Any]]
) -> Item:
    if label is not None and not label.strip():
        raise DataError(f"{path}, line {line} has no label. Give it one, or pass label=False.")
    # A line break inside a cell is the same text however the file was saved.
    texts = [text.replace("\r\n", "\n") for text in texts]
    return Item(
        line, texts[0] if len(texts) == 1 else tuple(texts), label and label.strip(), others
    )
