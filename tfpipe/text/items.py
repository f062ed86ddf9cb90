"""The types that all text readers share: their options, their examples and their inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Column = str | int
Text = str | tuple[str, ...] | list[str]  # one text, a pair, or a sentence's words


@dataclass(frozen=True)
class Options:
    """The arguments of `from_text` that decide what is read. All are JSON values."""

    text: Column | Sequence[Column] | None = None
    label: Column | Sequence[Column] | bool | None = None
    header: bool | None = None
    separator: str | None = None
    format: str | None = None
    quoted: bool | None = None
    label_separator: str | None = None
    output: Column | None = None  # the column of the target or the answer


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
    key: object
    unit: str = "line"
    classes: Callable[[], Sequence[str] | None] = lambda: None
    path: str | None = None
