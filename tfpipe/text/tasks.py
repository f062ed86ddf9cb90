"""The tasks that a model can learn from texts, and what is stored for each.

An example is stored as one sequence of numbers. If it has two parts, the column `second` says where
the second part starts:

| Task | First part | Second part |
|---|---|---|
| plain, next | The text, or a pair's first | A pair's second |
| answer | The prompt | The answer |
| target | The source | The target |
| words | The tokens | Each token's word number, then each token's label |
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tfpipe.errors import UsageError, check_int
from tfpipe.text.corpus import as_list
from tfpipe.text.items import Item
from tfpipe.text.tokenizer import Encoded, Tokenizer


@dataclass(frozen=True)
class Task:
    """The options that decide what is stored. All are JSON values."""

    name: str
    max_length: int | None = None
    max_target_length: int | None = None
    end_id: int | None = None


def choose(target: object, answer: object, next_token: bool, labels: object) -> str:
    """The name of the task. An argument is None or False if the user didn't give it."""
    given = {"target": target, "answer": answer, "next": next_token or None, "plain": labels}
    chosen = [name for name, value in given.items() if value is not None and value is not False]
    if len(chosen) > 1:
        raise UsageError("Give only one of labels, targets, answers and next_token.")
    return chosen[0] if chosen else "plain"


def end_token(tokenizer: Tokenizer, end_id: Any) -> int | None:
    """The id that the user's `end_id` stands for, or None to add no end token."""
    if end_id is None:
        return None
    if end_id != "auto":
        check_int("end_id", end_id, 0)
        return int(end_id)
    if len(tokenizer.ends) > 1 or (tokenizer.vocabulary and not tokenizer.ends):
        found = ", ".join(f"{name} is {number}" for name, number in tokenizer.ends.items())
        raise UsageError(
            f"It isn't clear which token ends a text ({found or 'none has a usual name'}). Give "
            "its id as end_id=, or None to add none."
        )
    return next(iter(tokenizer.ends.values()), None)


@dataclass
class Names:
    """Numbers the label names in the order in which they first appear."""

    codes: dict[str, int] = field(default_factory=dict)
    lines: list[int] = field(default_factory=list)  # the line on which each name first appears

    def code(self, name: str, line: int) -> int:
        if name not in self.codes:
            self.codes[name] = len(self.lines)
            self.lines.append(line)
        return self.codes[name]


def encode(items: list[Item], task: Task, tokenizer: Tokenizer, names: Names) -> Encoded:
    texts: list[Any] = [item.text for item in items]
    outputs: list[Any] = [item.output for item in items]
    if isinstance(texts[0], list):
        return _words(items, task.max_length, tokenizer, names)
    if task.name == "plain":
        return tokenizer.encode(texts, task.max_length)
    if task.name == "target":
        first = tokenizer.encode(texts, task.max_length)
        second = tokenizer.target(outputs, task.max_target_length)
        return _joined(first.ids, second.ids, [*first.truncated, *second.truncated])
    # These are stored whole and cut when they are read, so a text that is cut has no end token.
    ids = tokenizer.encode(texts, None).ids
    if task.name == "next":
        return Encoded([_ended(some, task.end_id) for some in ids])
    return _joined(ids, [_ended(some, task.end_id) for some in tokenizer.bare(outputs)])


def _joined(first: Sequence[Any], second: Sequence[Any], truncated: Sequence[int] = ()) -> Encoded:
    heads = list(map(as_list, first))
    ids = [head + as_list(tail) for head, tail in zip(heads, second, strict=True)]
    return Encoded(ids, list(map(len, heads)), truncated)


def _ended(ids: Any, end_id: int | None) -> list[int]:
    ids = as_list(ids)
    return ids if end_id is None or ids[-1:] == [end_id] else [*ids, end_id]


def _words(items: list[Item], most: int | None, tokenizer: Tokenizer, names: Names) -> Encoded:
    """Encodes lists of words. A word's label goes to its first token. -1 means no word or label."""
    distinct = list({word: None for item in items for word in item.text})
    pieces = dict(zip(distinct, map(as_list, tokenizer.words(distinct)), strict=True))
    before, after = _special_tokens(tokenizer)
    rows, truncated = [], []
    for place, item in enumerate(items):
        labels = item.label or itertools.repeat(None)
        row = [(token, -1, -1) for token in before]
        for number, (word, label) in enumerate(zip(item.text, labels, strict=False)):
            code = -1 if label is None else names.code(label, item.line)
            row += [(token, number, -1 if n else code) for n, token in enumerate(pieces[word])]
        if most and len(row) + len(after) > most >= len(after):
            del row[most - len(after) :]
            truncated.append(place)
        row += [(token, -1, -1) for token in after]
        rows.append([value for column in zip(*row, strict=True) for value in column])
    return Encoded(rows, [len(row) // 3 for row in rows], truncated)


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before a text, and those that it puts after it."""
    if tokenizer.vocabulary is None:
        return [], []
    whole, bare = tokenizer.encode(["a"], None).ids[0], tokenizer.bare(["a"])[0]
    start = next(at for at in range(len(whole) + 1) if whole[at:][: len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]
