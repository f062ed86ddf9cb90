"""`from_text`: files or a table of texts, tokenized once."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from tfpipe.errors import DataError
from tfpipe.storage.cache import PathLike
from tfpipe.text import inputs, labels, sequences, tasks, tokenizing
from tfpipe.text.corpus import Corpus
from tfpipe.text.items import Column, Input, Options
from tfpipe.text.labels import IGNORED, Choices, Labels
from tfpipe.text.pipeline import Batching, TextPipeline, build
from tfpipe.text.tokenizer import resolve
from tfpipe.world import World, current_world


def from_text(
    path: Any,
    tokenizer: Any,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    text: Column | Sequence[Column] | None = None,
    label: Column | Sequence[Column] | bool | None = None,
    header: bool | None = None,
    separator: str | None = None,
    format: str | None = None,
    buckets: sequences.Buckets = 16,
    classes: Sequence[Any] | None = None,
    max_length: int | None = None,
    max_tokens: int | None = None,
    pad_to_multiple_of: int = 1,
    pad_id: int | None = None,
    padding_side: str = "right",
    noise: float = 0.1,
    cache_dir: PathLike | None = None,
    tokenizer_key: str | None = None,
    pack: int | None = None,
    split_long: bool = False,
    target: Column | None = None,
    answer: Column | None = None,
    next_token: bool = False,
    max_target_length: int | None = None,
    start_id: int | None = None,
    end_id: int | str | None = "auto",
    ignore_labels: Sequence[Any] | None = None,
    label_separator: str | None = None,
    quoted: bool | None = None,
) -> TextPipeline:
    """Like `from_sequences`, for CSV, TSV, JSON Lines, Parquet, Arrow, CoNLL or plain lines.

    Args:
        path: A file, a glob, a list of them, or a Hugging Face `Dataset`.
        tokenizer: A Hugging Face name, folder or object; or a function from a text to its ids.
        text, label: Columns by name, or by number from 0. Two text columns make a pair, and add
            `segment_ids`. Several label columns are flags. The defaults are the usual names;
            `label=False` reads none.
        header: Whether a table has one. It is needed only where its names aren't known.
        format: Needed only where the file's suffix doesn't tell.
        pad_id: The default is the tokenizer's.
        tokenizer_key: Lets a function's results be cached. Change it when the function changes.
        target, answer: The column for `from_sequences`'s `targets` or `answers`.
        end_id: Follows each answer, or each text with `next_token`. "auto" is the tokenizer's.
        label_separator: Divides a cell into several labels.
        quoted: Whether a table's quotation marks enclose cells. It is needed only if unclear.
    """
    task = tasks.named(target, answer, next_token, label)
    batching = Batching.of(locals())
    choices, world = Choices(classes, ignore_labels), world or current_world()
    output, label = answer if target is None else target, label if task == "plain" else False
    options = Options(text, label, header, separator, format, quoted, label_separator, output)
    given, ours = inputs.resolve(path, options), resolve(tokenizer, tokenizer_key)
    if task in ("next", "answer"):
        stored = tasks.Task(task, end_id=tasks.end_of(ours, end_id))
    else:
        stored = tasks.Task(task, batching.longest, max_target_length and int(max_target_length))
    settings = None if ours.key is None else [asdict(options), asdict(stored), ours.key]
    tokens = tokenizing.tokenized(given, settings, stored, ours, world, cache_dir)
    if not len(tokens.lengths):
        raise DataError(f"{given[0].name} has no texts. Check that it is the right file.")
    return build(
        tokens,
        _labels(tokens, given, choices),
        batching,
        world,
        ours.pad_id if pad_id is None else pad_id,
        start_id,
        partial(inputs.other_columns, given),
    )


def _labels(tokens: Corpus, given: Sequence[Input], choices: Choices) -> Labels | None:
    names, columns = tokens.notes["labels"], tokens.columns

    def where(name: int) -> str:
        one = given[columns["label_inputs"][name]]
        return f"{one.name}, {one.unit} {columns['label_lines'][name]}: the label"

    if choices.classes is None and (stored := tokens.notes["classes"]):
        choices = replace(choices, classes=[c for c in stored if c not in (choices.ignore or ())])
    if tokens.notes["task"] == "words" and names:
        found = labels.from_names(names, None, choices, where, IGNORED)
        return Labels(np.append(found.values, IGNORED), found.classes, per_token=True)
    if "label" not in columns:
        return None
    found = labels.from_names(names, columns["label"].astype(np.int64), choices, where)
    counts = columns.get("label_counts")
    return found if counts is None else labels.from_lists(found, counts)
