"""What all text readers share: their options, the choice of columns, and rows as items."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from tfpipe.arguments import is_list
from tfpipe.errors import DataError
from tfpipe.tables import cells, key
from tfpipe.tables.reading import find_column

ColumnRef = str | int
Text = str | tuple[str, ...] | list[str]  # one text, a pair, or a sentence's words

TEXT = ("text", "sentence", "content", "review", "query", "question", "utterance", "body")
LABEL = ("label", "labels", "category", "class", "intent", "target", "sentiment")
_PROMPT = ("prompt", "source", "input", "instruction", "article", "document")
_WORDS = ("tokens", "words")
_TAGS = ("ner_tags", "tags", "labels", "label")

ColumnPath = tuple[Any, ...]  # a column's name or number, and then the names inside it

NumberedRows = Iterable[tuple[int, dict[Any, Any]]]  # each with its line or row number


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `from_text` that decide what is read. All are JSON values."""

    text: ColumnRef | Sequence[ColumnRef] | None = None
    label: ColumnRef | Sequence[ColumnRef] | bool | None = None
    header: bool | None = None
    separator: str | None = None
    format: str | None = None
    quoted: bool | None = None
    label_separator: str | None = None
    output: ColumnRef | None = None  # the column of the target or the answer


class Item(NamedTuple):
    """One example, before it is tokenized.

    Attributes:
        line: Its line or row number, from 1.
        label: A name, which may be empty; several names; or, for words, a name for each word.
        others: The names and values of the other columns.
        output: The target or the answer.
    """

    line: int
    text: Text
    label: str | list[str] | None
    others: Sequence[tuple[str, Any]] = ()
    output: str | None = None


class OtherColumns(NamedTuple):
    """An input's columns that hold neither text nor labels: lists of cells, or Arrow's arrays."""

    rows: int
    by_name: dict[str, Any]


@dataclass(frozen=True)
class Input:
    """A file, or some rows of a table. It is tokenized and cached as a whole.

    Attributes:
        items: Reads it from its start.
        key: A JSON value that changes when the data does. With None, it is not cached.
        unit: What error messages call an item's position: "line" or "row".
        classes: Reads the names of the labels 0, 1, ..., if the data holds them.
        path: Its file, if it has one.
    """

    name: str
    items: Callable[[], Iterator[Item]]
    other_columns: Callable[[], OtherColumns]
    key: object
    unit: str = "line"
    classes: Callable[[], Sequence[str] | None] = lambda: None
    path: str | None = None


@dataclass(frozen=True)
class ChosenColumns:
    """The columns that are read from each row.

    Attributes:
        labels: No column, the label's column, or several columns of 0/1 flags.
        output: The column of the target or the answer.
        flags: The class name of each column of flags.
        words: Whether the text is a list of words.
    """

    texts: list[ColumnPath]
    labels: list[ColumnPath]
    output: ColumnPath | None
    flags: list[str] | None
    words: bool

    @cached_property
    def columns(self) -> set[ColumnRef]:
        return {field[0] for field in (*self.texts, *self.labels, self.output) if field}


def columns_named(columns: Any) -> list[ColumnRef]:
    """The columns that an option such as `text` names, as a list."""
    if columns is None or isinstance(columns, bool):
        return []
    return list(columns) if is_list(columns) else [columns]


def usual_texts(options: ReadOptions) -> tuple[str, ...]:
    return TEXT if options.output is None else TEXT + _PROMPT


def choose_columns(
    name: str, titles: Sequence[str], row: dict[Any, Any], options: ReadOptions
) -> ChosenColumns:
    """The columns that the options give, or else those with the usual names.

    Args:
        row: An example value for each title, which shows the columns that are nested or lists.
    """
    keys = list(row)

    def place(column: ColumnRef) -> int | None:
        if isinstance(column, str):
            if titles.count(column) == 1:
                return titles.index(column)
            return find_column(name, titles, column)
        return column if 0 <= column < len(titles) else None

    def find(column: ColumnRef) -> ColumnPath:
        if isinstance(column, str) and column not in titles:
            inner = _nested(row, column)
            if inner:
                return inner
        position = place(column)
        if position is None:
            known = ", ".join(f"{number} {title}".strip() for number, title in enumerate(titles))
            raise DataError(f"{name} has no column {column!r}. Its columns are: {known}.")
        return (keys[position],)

    output = None if options.output is None else find(options.output)

    def usual(candidates: Sequence[str], option: str) -> list[ColumnPath]:
        positions = [find_column(name, titles, title) for title in candidates]
        present = [n for n in positions if n is not None and (keys[n],) != output]
        # The first candidate wins over the others. Any other two are ambiguous.
        if len(present) > 1 and present[0] != positions[0]:
            choices = " and ".join(titles[n] for n in present)
            raise DataError(f"{name} has both {choices}. Choose with {option}=.")
        return [(keys[present[0]],)] if present else []

    def is_words(field: ColumnPath) -> bool:
        return isinstance(value_at(row, field), list)

    only_text = len(titles) == 1 and key(titles[0]) not in LABEL and output is None
    texts = (
        list(map(find, columns_named(options.text)))
        or usual(usual_texts(options), "text")
        or list(filter(is_words, usual(_WORDS, "text")))
        or ([(keys[0],)] if only_text else [])
    )
    if not texts:
        raise DataError(f"Say with text= which column of {name} is the text: {', '.join(titles)}.")
    words = len(texts) == 1 and is_words(texts[0])

    given = columns_named(options.label)
    labels = list(map(find, given))
    flags = None
    if is_list(options.label):
        flags = [c if isinstance(c, str) else titles[c] or str(c) for c in given]
    elif not given and options.label is not False:
        wanted = options.label or options.label_separator or output is None
        labels = usual(_TAGS if words else LABEL, "label") if wanted else []
    if not flags:
        labels = [column for column in labels if column not in texts]
    return ChosenColumns(texts, labels, output, flags, words)


def value_at(row: Any, field: ColumnPath) -> Any:
    """A row's value of `field`, or None inside a null. A missing name raises `KeyError`."""
    row = row[field[0]]
    for name in field[1:]:
        row = row[name] if isinstance(row, dict) else None
    return row


def _nested(row: Any, dotted: str) -> ColumnPath | None:
    """The path of keys that a name such as "translation.de" stands for in `row`, if any."""
    if not isinstance(row, dict):
        return None
    if dotted in row:
        return (dotted,)
    for name, inside in row.items():
        if dotted.startswith(f"{name}."):
            rest = _nested(inside, dotted.removeprefix(f"{name}."))
            if rest:
                return (name, *rest)
    return None


class _BadRow(Exception):
    """A fault in a row. `items_of_rows` puts the file and the row's number before its message."""


def items_of_rows(
    where: str,
    rows: NumberedRows,
    fields: ChosenColumns,
    options: ReadOptions,
    classes: Sequence[str] | None = None,
) -> Iterator[Item]:
    """Yields an item for each row, and raises `DataError` for a bad one.

    Args:
        where: What comes before a row's number in a message, such as "a.csv, line".
        classes: The names that replace the labels 0, 1, ...
    """
    used = fields.columns
    for number, row in rows:
        try:
            text = _text(row, fields)
            label = _label(row, fields, options.label_separator, classes)
            if fields.words and label is not None:
                _check_one_each(text, label)
            output = None
            if fields.output:
                output = _string(value_at(row, fields.output), fields.output)
        except KeyError as error:
            raise DataError(f"{where} {number} has no {error}. Add it.") from None
        except _BadRow as error:
            raise DataError(f"{where} {number} {error}") from None
        others = [pair for pair in row.items() if pair[0] not in used]
        yield Item(number, text, label, others, output)


def _text(row: dict[Any, Any], fields: ChosenColumns) -> Text:
    first = fields.texts[0]
    if len(fields.texts) > 1:
        return tuple(_string(value_at(row, field), field) for field in fields.texts)
    value = value_at(row, first)
    if not fields.words:
        return _string(value, first)
    if not isinstance(value, list):
        raise _wrong(first, "a list of words", value)
    return [_string(word, first, "a list of strings") for word in value]


def _string(value: Any, field: ColumnPath, kind: str = "a string") -> str:
    try:
        str.encode(value)  # JSON can also hold half of a surrogate pair
    except (TypeError, UnicodeError):
        raise _wrong(field, kind, value) from None
    return value


def _label(
    row: dict[Any, Any], fields: ChosenColumns, separator: str | None, classes: Sequence[str] | None
) -> str | list[str] | None:
    if fields.flags:
        pairs = zip(fields.flags, fields.labels, strict=True)
        return [name for name, field in pairs if _is_set(value_at(row, field), field)]
    if not fields.labels:
        return None
    value = value_at(row, fields.labels[0])
    if isinstance(value, list):
        return [_name(label, classes) for label in value]
    name = _name(value, classes)
    if not separator:
        return name
    return list(filter(None, map(str.strip, name.split(separator))))


def _name(label: Any, classes: Sequence[str] | None = None) -> str:
    if isinstance(label, str):
        return label.strip()
    if label is None or (isinstance(label, float) and math.isnan(label)):
        return ""
    if not isinstance(label, int | float | Decimal):
        raise _BadRow(f"has the label {label!r:.60}, which is no name or number. Correct it.")
    if classes and isinstance(label, int) and label >= 0:
        if label >= len(classes):
            raise _BadRow(f"has the label {label}, but only {len(classes)} classes. Correct it.")
        return classes[label]
    return str(int(label) if isinstance(label, bool) else label)


def _is_set(flag: Any, field: ColumnPath) -> bool:
    value = cells.flag(_name(flag))
    if value not in (0, 1):
        raise _wrong(field, "0 or 1", flag)
    return bool(value)


def _check_one_each(words: Text, label: str | list[str]) -> None:
    if isinstance(label, str) or len(label) != len(words):
        if isinstance(label, str):
            has = f"the single label {label!r}"
        else:
            has = f"{len(label)} labels"
        raise _BadRow(
            f"has {len(words)} words and {has}. Give each word a label, or pass label=False."
        )


def _wrong(field: ColumnPath, kind: str, value: Any) -> _BadRow:
    column = ".".join(map(str, field))
    return _BadRow(f"must be a row with {kind} in column {column}, not {value!r:.60}. Correct it.")
