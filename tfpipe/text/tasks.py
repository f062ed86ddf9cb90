"""The numbers that are stored for an example, in each task.

An example is stored as one sequence of numbers. If it has two parts, the column `second` says where
the second part starts:

| Task | First part | Second part |
|---|---|---|
| plain, next | The text, or a pair's first | A pair's second |
| answer | The prompt | The answer |
| target | The source | The target |
| counted | The tokens of a chat | For each token, 1 if it is to be predicted |
| words | The tokens | Each token's word number, then each token's label |
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tfpipe.arguments import check_int
from tfpipe.errors import UsageError
from tfpipe.text.adapters import Encode, EncodedTexts, Tokenizer
from tfpipe.text.corpus import ids_as_list
from tfpipe.text.items import Chat, Item, TokenIds

ANNOTATED = ("counted", "words")  # the stored tasks whose second part holds no tokens


@dataclass(frozen=True)
class TextTask:
    """The options that decide what is stored. All are JSON values."""

    name: str
    max_length: int | None = None
    max_target_length: int | None = None
    end_id: int | None = None


def choose_task(
    target: object, answer: object, next_token: bool, labels: object, messages: object = None
) -> str:
    """The name of the task. An argument is None or False if the user didn't give it."""
    given = {"target": target, "answer": answer, "next": next_token or None, "plain": labels}
    given["chat"] = messages
    chosen = [name for name, value in given.items() if value is not None and value is not False]
    if len(chosen) > 1:
        raise UsageError("Give only one of labels, targets, answers, messages and next_token.")
    return chosen[0] if chosen else "plain"


def stored_as(item: Item, task: TextTask) -> str:
    """The task in whose form the item is stored."""
    text = item.text
    if isinstance(text, TokenIds):
        if task.name == "next" and text.counted is not None:
            return "counted"
        return "words" if text.is_tagged else task.name
    return {Chat: "counted", list: "words"}.get(type(text), task.name)


def end_token(tokenizer: Tokenizer, end_id: Any) -> int | None:
    """The id that the user's `end_id` stands for, or None to add no end token."""
    if end_id is None:
        return None
    if end_id != "auto":
        check_int("end_id", end_id, 0)
        return int(end_id)
    if len(tokenizer.ends) > 1 or (tokenizer.vocabulary and not tokenizer.ends):
        candidates = ", ".join(f"{name} is {number}" for name, number in tokenizer.ends.items())
        raise UsageError(
            f"It isn't clear which token ends a text ({candidates or 'none has a usual name'}). "
            "Give its id as end_id=, or None to add none."
        )
    return next(iter(tokenizer.ends.values()), None)


@dataclass
class LabelNames:
    """Numbers the label names in the order in which they first appear."""

    codes: dict[str, int] = field(default_factory=dict)
    lines: list[int] = field(default_factory=list)  # the line on which each name first appears

    def code(self, name: str, line: int) -> int:
        if name not in self.codes:
            self.codes[name] = len(self.lines)
            self.lines.append(line)
        return self.codes[name]


def encode(
    items: list[Item], task: TextTask, tokenizer: Tokenizer, names: LabelNames
) -> EncodedTexts:
    """The items must be of one kind. Columns of token ids are taken as they are."""
    texts: list[Any] = [item.text for item in items]
    outputs: list[Any] = [item.output for item in items]
    stored = stored_as(items[0], task)
    if tokenizer.chats:
        return tokenizer.chats(texts)
    if stored == "counted":
        return counted([text.ids for text in texts], [text.counted for text in texts])
    if isinstance(texts[0], list):
        return _encode_words(items, task.max_length, tokenizer, names)
    if stored == "words":
        return _tagged_ids(items, names)
    if stored == "plain":
        return _encoded(texts, tokenizer.encode, task.max_length)
    if stored == "target":
        first = _encoded(texts, tokenizer.encode, task.max_length)
        second = _encoded(outputs, tokenizer.target, task.max_target_length)
        return _concatenated(first.ids, second.ids, [*first.truncated, *second.truncated])
    # These are stored whole and cut when they are read, so a text that is cut has no end token.
    ids = _encoded(texts, tokenizer.encode, None).ids
    if stored == "next":
        return EncodedTexts(_ended(texts, ids, task.end_id, tokenizer))
    if isinstance(texts[0], str):
        ids = _left_open(ids, task.end_id, tokenizer)
    answers = _encoded(outputs, partial(_as_answers, tokenizer), None).ids
    return _concatenated(ids, _ended(outputs, answers, task.end_id, tokenizer))


def _encoded(texts: list[Any], encode_texts: Encode, max_length: int | None) -> EncodedTexts:
    if not isinstance(texts[0], TokenIds):
        return encode_texts(texts, max_length)
    second = None if texts[0].second is None else [text.second for text in texts]
    return EncodedTexts([text.ids for text in texts], second)


def counted(ids: list[list[int]], flags: list[list[int]]) -> EncodedTexts:
    """`flags` has a 1 for each token that is to be predicted."""
    starts = [row.index(1) if 1 in row else len(row) for row in flags]
    return replace(_concatenated(ids, flags), answer_starts=starts)


def _tagged_ids(items: list[Item], names: LabelNames) -> EncodedTexts:
    """Each token counts as a word."""
    rows = []
    for item in items:
        assert isinstance(item.text, TokenIds) and item.label is not None
        codes = [names.code(label, item.line) for label in item.label]
        rows.append([*item.text.ids, *range(len(codes)), *codes])
    return EncodedTexts(rows, [len(row) // 3 for row in rows])


def _concatenated(
    first: Sequence[Any], second: Sequence[Any], truncated: Sequence[int] = ()
) -> EncodedTexts:
    heads = list(map(ids_as_list, first))
    ids = [head + ids_as_list(tail) for head, tail in zip(heads, second, strict=True)]
    return EncodedTexts(ids, list(map(len, heads)), truncated)


def _ended(
    texts: list[Any], rows: list[Any], end_id: int | None, tokenizer: Tokenizer
) -> list[list[int]]:
    """Adds the end token to the `rows` of those texts that lack it."""
    rows = list(map(ids_as_list, rows))
    if end_id is None or isinstance(texts[0], TokenIds):
        return rows
    token = tokenizer.special.get(end_id)
    for text, row in zip(texts, rows, strict=True):
        # A chat's template often puts a line break behind it.
        if row[-1:] != [end_id] and not (token and text.rstrip().endswith(token)):
            row.append(end_id)
    return rows


def _as_answers(tokenizer: Tokenizer, texts: list[str], _: object) -> EncodedTexts:
    """Without the tokens that start a text, which the prompt has, also if the answer holds them."""
    start = tokenizer.before
    rows = map(ids_as_list, tokenizer.bare(texts))
    return EncodedTexts([row[len(start) :] if row[: len(start)] == start else row for row in rows])


def _left_open(prompts: list[Any], end_id: int | None, tokenizer: Tokenizer) -> list[Any]:
    """Takes off the end token that a tokenizer adds. BERT's also divides two texts, and stays."""
    if tokenizer.after != [end_id] or tokenizer.special.get(tokenizer.after[0]) == "[SEP]":
        return prompts
    return [prompt[:-1] for prompt in prompts]


def _encode_words(
    items: list[Item], max_length: int | None, tokenizer: Tokenizer, names: LabelNames
) -> EncodedTexts:
    """Encodes lists of words. A word's label goes to its first token. -1 means no word or label."""
    sentences: list[Any] = [item.text for item in items]
    distinct = list({word: None for words in sentences for word in words})
    pieces = dict(zip(distinct, map(ids_as_list, tokenizer.words(distinct)), strict=True))
    before = tokenizer.before
    after = tokenizer.after
    rows = []
    truncated = []
    for place, item in enumerate(items):
        labels = item.label or itertools.repeat(None)
        row = [(token, -1, -1) for token in before]
        for number, (word, label) in enumerate(zip(sentences[place], labels, strict=False)):
            code = -1 if label is None else names.code(label, item.line)
            row += [(token, number, -1 if n else code) for n, token in enumerate(pieces[word])]
        if max_length and len(row) + len(after) > max_length >= len(after):
            del row[max_length - len(after) :]
            truncated.append(place)
        row += [(token, -1, -1) for token in after]
        rows.append([value for column in zip(*row, strict=True) for value in column])
    return EncodedTexts(rows, [len(row) // 3 for row in rows], truncated)
