"""`from_text`: files or a table of texts, tokenized once."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from tfpipe.errors import DataError
from tfpipe.storage import PathLike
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
    split_long: bool | None = None,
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
    """Reads and tokenizes texts, and returns a pipeline of padded or packed batches.

    `path` is a file, a pattern, a list of them, a Hugging Face `Dataset` or its folder, or a
    `pyarrow.Table`. Files may be CSV, TSV, JSON Lines, Parquet, Arrow, CoNLL or plain lines.
    `tokenizer` is a Hugging Face tokenizer (its name, its folder or the object), or a function from
    a text to its ids.

    The batches, and the options that are not listed here, are those of `from_sequences`.

    - `text`, `label`: Columns, by name or by number from 0. By default, usual names such as `text`
      and `label` are looked for. Two text columns make a pair. Several label columns are flags of 0
      and 1. `label=False` reads no labels.
    - `label_separator`: The text that divides a cell into several labels.
    - `target`, `answer`: The column that holds what `from_sequences` takes as `targets` or
      `answers`.
    - `format`: "table", "jsonl", "parquet", "arrow", "conll", "conllu" or "lines". By default, the
      file's suffix decides.
    - `header`, `separator`, `quoted`: Whether a table has a header, the character between its
      cells, and whether quotation marks enclose cells. By default, the file's content decides.
    - `pad_id`: The id that pads. The default is the tokenizer's, or else 0.
    - `end_id`: The token that follows each answer, or each text with `next_token`. "auto" is the
      tokenizer's end token, and None adds none.
    - `cache_dir`: The folder for the token ids, in place of the user's cache.
    - `tokenizer_key`: A version name that lets a function's ids be cached. Change it when the
      function changes.

    It raises `DataError` for a file that is missing, damaged or ambiguous, and for a bad text or
    label. It raises `UsageError` for wrong options, and for a tokenizer that can't be loaded.
    """
    task = tasks.choose(target, answer, next_token, label)
    batching = Batching.of(locals())  # which takes `task` too
    choices, world = Choices.of(classes, ignore_labels), world or current_world()
    output, label = answer if target is None else target, label if task == "plain" else False
    options = Options(text, label, header, separator, format, quoted, label_separator, output)
    given, ours = inputs.resolve(path, options), resolve(tokenizer, tokenizer_key)
    if task in ("next", "answer"):
        stored = tasks.Task(task, end_id=tasks.end_token(ours, end_id))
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
    if counts is None:
        return found
    pointed = any("." in name for name in names)
    return labels.from_lists(found, counts, choices.classes is None, pointed)
