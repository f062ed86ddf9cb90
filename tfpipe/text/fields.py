"""Finds the columns that hold the text, the label, and the target or answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tfpipe.errors import DataError, is_list
from tfpipe.tables import Table, key
from tfpipe.text.items import Column, Options

TEXT = ("text", "sentence", "content", "review", "query", "question", "utterance", "body")
LABEL = ("label", "labels", "category", "class", "intent", "target", "sentiment")
_PROMPT = ("prompt", "source", "input", "instruction", "article", "document")
_WORDS = ("tokens", "words")
_TAGS = ("ner_tags", "tags", "labels", "label")

Field = tuple[Any, ...]  # a column's name or number, and then the names inside it


@dataclass(frozen=True)
class Fields:
    """The columns that are read from each row.

    Attributes:
        labels: No column, the label's column, or several columns of 0/1 flags.
        output: The column of the target or the answer.
        flags: The class name of each column of flags.
        words: Whether the text is a list of words.
    """

    texts: list[Field]
    labels: list[Field]
    output: Field | None
    flags: list[str] | None
    words: bool

    @cached_property
    def columns(self) -> set[Column]:
        return {field[0] for field in (*self.texts, *self.labels, self.output) if field}


def listed(columns: Any) -> list[Column]:
    """The columns that an option such as `text` names, as a list."""
    if columns is None or isinstance(columns, bool):
        return []
    return list(columns) if is_list(columns) else [columns]


def usual_texts(options: Options) -> tuple[str, ...]:
    return TEXT if options.output is None else TEXT + _PROMPT


def choose(name: str, titles: Sequence[str], row: dict[Any, Any], options: Options) -> Fields:
    """The columns that the options give, or else those with the usual names.

    Args:
        row: An example value for each title, which shows the columns that are nested or lists.
    """
    table, keys = Table(name, list(titles), iter(())), list(row)

    def place(column: Column) -> int | None:
        if isinstance(column, str):
            return titles.index(column) if titles.count(column) == 1 else table.find(column)
        return column if 0 <= column < len(titles) else None

    def find(column: Column) -> Field:
        if isinstance(column, str) and column not in titles and (inner := _nested(row, column)):
            return inner
        if (at := place(column)) is None:
            known = ", ".join(f"{number} {title}".strip() for number, title in enumerate(titles))
            raise DataError(f"{name} has no column {column!r}. Its columns are: {known}.")
        return (keys[at],)

    output = None if options.output is None else find(options.output)

    def usual(candidates: Sequence[str], option: str) -> list[Field]:
        # The first candidate wins over the others. Any other two are ambiguous.
        places = (at for title in candidates if (at := table.find(title)) is not None)
        found = [at for at in places if (keys[at],) != output]
        if len(found) > 1 and found[0] != table.find(candidates[0]):
            choices = " and ".join(titles[at] for at in found)
            raise DataError(f"{name} has both {choices}. Choose with {option}=.")
        return [(keys[at],) for at in found[:1]]

    def is_words(field: Field) -> bool:
        return isinstance(value(row, field), list)

    only_text = len(titles) == 1 and key(titles[0]) not in LABEL and output is None
    texts = (
        list(map(find, listed(options.text)))
        or usual(usual_texts(options), "text")
        or list(filter(is_words, usual(_WORDS, "text")))
        or ([(keys[0],)] if only_text else [])
    )
    if not texts:
        raise DataError(f"Say with text= which column of {name} is the text: {', '.join(titles)}.")
    words = len(texts) == 1 and is_words(texts[0])

    given = listed(options.label)
    labels, flags = list(map(find, given)), None
    if is_list(options.label):
        flags = [c if isinstance(c, str) else titles[c] or str(c) for c in given]
    elif not given and options.label is not False:
        wanted = options.label or options.label_separator or output is None
        labels = usual(_TAGS if words else LABEL, "label") if wanted else []
    return Fields(texts, [f for f in labels if flags or f not in texts], output, flags, words)


def value(row: Any, field: Field) -> Any:
    """A row's value of `field`, or None inside a null. A missing name raises `KeyError`."""
    row = row[field[0]]
    for name in field[1:]:
        row = row[name] if isinstance(row, dict) else None
    return row


def _nested(row: Any, dotted: str) -> Field | None:
    """The path of keys that a name such as "translation.de" stands for in `row`, if any."""
    if not isinstance(row, dict):
        return None
    if dotted in row:
        return (dotted,)
    for name, inside in row.items():
        if dotted.startswith(f"{name}.") and (rest := _nested(inside, dotted[len(f"{name}.") :])):
            return (name, *rest)
    return None
