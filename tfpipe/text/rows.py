"""A table's rows as items: texts, words, chats or token ids, with their labels."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tfpipe.errors import DataError
from tfpipe.tables import cells
from tfpipe.text import prompts
from tfpipe.text.items import (
    LOSS_MASKS,
    Chat,
    ChosenColumns,
    ColumnPath,
    Item,
    NumberedRows,
    ReadOptions,
    Text,
    TokenIds,
    value_at,
)
from tfpipe.text.labels import IGNORED

_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class BadRow(Exception):
    """A fault in a row. The file and the row's number are put before its message."""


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
        if fields.kind == "ids":
            row = row | {name: _parsed(row[name]) for name in used & row.keys()}
        try:
            text = _text(row, fields, options)
            label = _label(row, fields, options.label_separator, classes)
            if fields.kind == "words" and label is not None:
                _check_one_each(text, label)
            if isinstance(text, TokenIds):
                text, label = _with_its_columns(text, label, row, fields, options)
            output: str | TokenIds | None = None
            if fields.output and fields.output_ids:
                output = TokenIds(_output_ids(row, fields.output))
            elif fields.output:
                output = _string(value_at(row, fields.output), fields.output)
        except KeyError as error:
            raise DataError(f"{where} {number} has no {error}. Add it.") from None
        except BadRow as error:
            raise DataError(f"{where} {number} {error}") from None
        others = [pair for pair in row.items() if pair[0] not in used]
        yield Item(number, text, label, others, output)


def _text(row: dict[Any, Any], fields: ChosenColumns, options: ReadOptions) -> Text:
    first = fields.texts[0]
    if options.prompt:
        return prompts.filled(options.prompt, [_part(row, field) for field in fields.texts])
    if len(fields.texts) > 1:
        return tuple(_string(value_at(row, field), field) for field in fields.texts)
    value = value_at(row, first)
    if fields.kind == "text":
        return _string(value, first)
    if fields.kind == "ids":
        return TokenIds(_numbers(row, first))
    if fields.kind == "chat":
        tools = row.get(fields.beside.get("tools"))
        return Chat(_messages(_list(value, first, "a list of messages")), _parsed(tools) or None)
    if not isinstance(value, list):
        raise _wrong(first, "a list of words", value)
    return [_string(word, first, "a list of strings") for word in value]


def _part(row: dict[Any, Any], field: ColumnPath) -> str:
    """One of a prompt's columns, which may be null or a number."""
    value = value_at(row, field)
    if value is None or isinstance(value, int | float):
        return _name(value)
    return _string(value, field)


def _parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _list(value: Any, field: ColumnPath, kind: str) -> list[Any]:
    values = _parsed(value)
    if not isinstance(values, list):
        raise _wrong(field, kind, value)
    return values


def _numbers(row: dict[Any, Any], field: ColumnPath) -> list[int]:
    values = _list(value_at(row, field), field, "a list of whole numbers")
    if not set(map(type, values)) <= {int, bool}:
        raise _wrong(field, "a list of whole numbers", values)
    return values


def _messages(given: list[Any]) -> list[dict[str, Any]]:
    """Also takes ShareGPT's names. Arrow gives a null for each key that a message lacks."""
    messages = []
    for message in given:
        names: dict[Any, Any] = {}
        if isinstance(message, dict):
            names = {_KEYS.get(k, k): value for k, value in message.items() if value is not None}
        if not (isinstance(names.get("role"), str) and names.keys() & {"content", "tool_calls"}):
            raise BadRow(f"has the message {message!r:.80}. Give it a role and a content.")
        role = names["role"].strip().lower()
        messages.append({"content": "", **names, "role": _ROLES.get(role, role)})
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise BadRow("has no answer with the role 'assistant'. Add one, or remove the chat.")
    return messages


def _with_its_columns(
    text: TokenIds, label: Any, row: dict[Any, Any], fields: ChosenColumns, options: ReadOptions
) -> tuple[TokenIds, Any]:
    """Applies the columns that a tokenizer or a trainer has put beside the ids."""

    def for_each_token(title: str) -> list[int] | None:
        if title not in fields.beside:
            return None
        values = _numbers(row, (fields.beside[title],))
        if len(values) != len(text.ids):
            raise BadRow(f"has {len(text.ids)} token ids and {len(values)} in {title}. Correct it.")
        return values

    is_real = for_each_token("attention_mask") or itertools.repeat(1)

    def unpadded(values: list[Any]) -> list[Any]:
        return list(itertools.compress(values, is_real))

    ids = unpadded(text.ids)
    if options.task == "next":
        masks = [mask for mask in map(for_each_token, LOSS_MASKS) if mask is not None]
        if isinstance(row.get(fields.beside.get("labels")), list):
            pairs = list(zip(for_each_token("labels") or (), text.ids, strict=True))
            if any(label not in (token, IGNORED) for label, token in pairs):
                raise BadRow(f"has labels that are neither its token ids nor {IGNORED}.")
            masks.append([label != IGNORED for label, _ in pairs])
        counted = [int(all(flags)) for flags in zip(*masks, strict=True)]
        return TokenIds(ids, unpadded(counted) if masks else None), label
    types = for_each_token("token_type_ids")
    given = value_at(row, fields.labels[0]) if len(fields.labels) == 1 else None
    if isinstance(given, list) and not any(isinstance(value, float) for value in given):
        if len(given) != len(text.ids):
            raise BadRow(
                f"has {len(text.ids)} token ids and {len(given)} labels. For a decoder's, pass "
                "target=. Write a vector's numbers with a decimal point."
            )
        return TokenIds(ids, is_tagged=True), unpadded(label)
    return TokenIds(ids, second=None if types is None else unpadded(types).count(0)), label


def _output_ids(row: dict[Any, Any], field: ColumnPath) -> list[int]:
    return [token for token in _numbers(row, field) if token != IGNORED]  # which pads labels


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
        raise BadRow(f"has the label {label!r:.60}, which is no name or number. Correct it.")
    if classes and isinstance(label, int) and label >= 0:
        if label >= len(classes):
            raise BadRow(f"has the label {label}, but only {len(classes)} classes. Correct it.")
        return classes[label]
    return str(int(label) if isinstance(label, bool) else label)


def _is_set(flag: Any, field: ColumnPath) -> bool:
    value = cells.flag(_name(flag))
    if value not in (0, 1):
        raise _wrong(field, "0 or 1", flag)
    return bool(value)


def _check_one_each(words: Any, label: str | list[str]) -> None:
    if isinstance(label, str) or len(label) != len(words):
        if isinstance(label, str):
            has = f"the single label {label!r}"
        else:
            has = f"{len(label)} labels"
        raise BadRow(
            f"has {len(words)} words and {has}. Give each word a label, or pass label=False."
        )


def _wrong(field: ColumnPath, kind: str, value: Any) -> BadRow:
    column = ".".join(map(str, field))
    return BadRow(f"must be a row with {kind} in column {column}, not {value!r:.60}. Correct it.")
