"""Turns rows of named values into items, for tables, JSON Lines and Arrow alike."""

import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from tfpipe.errors import DataError
from tfpipe.tables import cells
from tfpipe.text.fields import Field, Fields, value
from tfpipe.text.items import Item, Options, Text

Rows = Iterable[tuple[int, dict[Any, Any]]]  # each with its line or row number


class _BadRow(Exception):
    """A fault in a row. `items` puts the file and the row's number before its message."""


def items(
    where: str, rows: Rows, fields: Fields, options: Options, classes: Sequence[str] | None = None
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
            output = _string(value(row, fields.output), fields.output) if fields.output else None
        except KeyError as error:
            raise DataError(f"{where} {number} has no {error}. Add it.") from None
        except _BadRow as error:
            raise DataError(f"{where} {number} {error}") from None
        others = [pair for pair in row.items() if pair[0] not in used]
        yield Item(number, text, label, others, output)


def _text(row: dict[Any, Any], fields: Fields) -> Text:
    first = fields.texts[0]
    if len(fields.texts) > 1:
        return tuple(_string(value(row, field), field) for field in fields.texts)
    found = value(row, first)
    if not fields.words:
        return _string(found, first)
    if not isinstance(found, list):
        raise _wrong(first, "a list of words", found)
    return [_string(word, first, "a list of strings") for word in found]


def _string(found: Any, field: Field, kind: str = "a string") -> str:
    try:
        str.encode(found)  # JSON can also hold half of a surrogate pair
    except (TypeError, UnicodeError):
        raise _wrong(field, kind, found) from None
    return found


def _label(
    row: dict[Any, Any], fields: Fields, separator: str | None, classes: Sequence[str] | None
) -> str | list[str] | None:
    if fields.flags:
        pairs = zip(fields.flags, fields.labels, strict=True)
        return [name for name, field in pairs if _is_set(value(row, field), field)]
    if not fields.labels:
        return None
    found = value(row, fields.labels[0])
    if isinstance(found, list):
        return [_name(one, classes) for one in found]
    name = _name(found, classes)
    return list(filter(None, map(str.strip, name.split(separator)))) if separator else name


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


def _is_set(flag: Any, field: Field) -> bool:
    if (found := cells.flag(_name(flag))) not in (0, 1):
        raise _wrong(field, "0 or 1", flag)
    return bool(found)


def _check_one_each(words: Text, label: str | list[str]) -> None:
    if isinstance(label, str) or len(label) != len(words):
        has = f"the single label {label!r}" if isinstance(label, str) else f"{len(label)} labels"
        raise _BadRow(
            f"has {len(words)} words and {has}. Give each word a label, or pass label=False."
        )


def _wrong(field: Field, kind: str, found: Any) -> _BadRow:
    column = ".".join(map(str, field))
    return _BadRow(f"must be a row with {kind} in column {column}, not {found!r:.60}. Correct it.")
