"""What all text readers share: their options, their items, and the choice of columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tfpipe.arguments import is_list
from tfpipe.errors import DataError
from tfpipe.tables import key
from tfpipe.tables.reading import find_column

ColumnRef = str | int

TEXT = ("text", "sentence", "content", "review", "query", "question", "utterance", "body")
LABEL = ("label", "labels", "category", "class", "intent", "target", "sentiment")
_PROMPT = ("prompt", "source", "input", "instruction", "article", "document", "context")
_WORDS = ("tokens", "words")
IDS = ("input_ids", "token_ids")
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_BESIDE_IDS = ("attention_mask", "token_type_ids", "labels", *LOSS_MASKS)
_CHATS = ("messages", "conversations", "conversation")
_TAGS = ("ner_tags", "tags", "labels", "label")

ColumnPath = tuple[Any, ...]  # a column's name or number, and then the names inside it

NumberedRows = Iterable[tuple[int, dict[Any, Any]]]  # each with its line or row number


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any = None


@dataclass(frozen=True)
class TokenIds:
    """A text that is tokenized already, without its padding.

    Attributes:
        counted: For a language model, a 1 for each token that is to be predicted.
        second: How many tokens belong to a pair's first text.
        is_tagged: Whether the item has a label for each token.
    """

    ids: list[int]
    counted: list[int] | None = None
    second: int | None = None
    is_tagged: bool = False


Text = str | tuple[str, ...] | list[str] | Chat | TokenIds  # a tuple is a pair, and a list words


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
    prompt: str | None = None  # makes one text of the columns `text`; see prompts.py
    task: str = "plain"
    has_tokenizer: bool = True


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
    output: str | TokenIds | None = None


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
        kind: What the text is: "text", "words", "ids" or "chat".
        output_ids: Whether the output is token ids.
        beside: The columns that say more about ids or a chat, by their usual names.
    """

    texts: list[ColumnPath]
    labels: list[ColumnPath]
    output: ColumnPath | None
    flags: list[str] | None
    kind: str
    output_ids: bool
    beside: dict[str, ColumnRef]

    @cached_property
    def columns(self) -> set[ColumnRef]:
        fields = *self.texts, *self.labels, self.output
        return {field[0] for field in fields if field} | {*self.beside.values()}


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

    def is_ids(field: ColumnPath) -> bool:
        value = value_at(row, field)
        title = field[-1] if len(field) > 1 else titles[keys.index(field[0])]
        return key(title) in map(key, IDS) or (is_words(field) and type([*value, ""][0]) is int)

    if options.text is None:
        _refuse_chats(name, titles, row)
    only_text = len(titles) == 1 and key(titles[0]) not in LABEL and output is None
    texts = (
        list(map(find, columns_named(options.text)))
        or usual(() if options.has_tokenizer else IDS, "text")
        or usual(usual_texts(options), "text")
        or usual(IDS, "text")
        or list(filter(is_words, usual(_WORDS, "text")))
        or ([(keys[0],)] if only_text else [])
    )
    if not texts:
        raise DataError(f"Say with text= which column of {name} is the text: {', '.join(titles)}.")
    kind = "text"
    if options.task == "chat":
        kind = "chat"
    elif len(texts) == 1 and not options.prompt and (is_ids(texts[0]) or is_words(texts[0])):
        kind = "ids" if is_ids(texts[0]) else "words"
    about = {"ids": _BESIDE_IDS, "chat": ("tools",)}.get(kind, ())
    beside = {title: keys[titles.index(title)] for title in about if title in titles}

    given = columns_named(options.label)
    labels = list(map(find, given))
    flags = None
    if is_list(options.label):
        flags = [c if isinstance(c, str) else titles[c] or str(c) for c in given]
    elif not given and options.label is not False:
        wanted = options.label or options.label_separator or output is None
        candidates = {"words": _TAGS, "ids": ("labels", "label", "ner_tags", "tags")}
        labels = usual(candidates.get(kind, LABEL), "label") if wanted else []
    if not flags:
        labels = [column for column in labels if column not in texts]
    is_labels = "labels" in beside and output == (beside["labels"],)
    output_ids = output is not None and (is_ids(output) or is_labels)
    return ChosenColumns(texts, labels, output, flags, kind, output_ids, beside)


def _refuse_chats(name: str, titles: Sequence[str], row: dict[Any, Any]) -> None:
    """A set of chats often has a column such as `prompt` too, which holds only their start."""
    chats = [title for title in titles if key(title) in _CHATS and isinstance(row.get(title), list)]
    if chats and not {"text", *IDS}.intersection(titles):
        raise DataError(
            f"{name} seems to hold chats. Pass messages={chats[0]!r}, or choose with text=."
        )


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
