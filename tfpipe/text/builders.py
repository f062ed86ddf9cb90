"""`from_text` and `from_sequences`: texts or token ids, in padded or packed batches."""

import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from tfpipe.arguments import check_not_a_path, in_fixed_order
from tfpipe.core.damage import skip_log_for
from tfpipe.distributed.world import World, current_world
from tfpipe.errors import DataError, UsageError
from tfpipe.storage import PathLike
from tfpipe.text import chats, corpus, inputs, labels, prompts, tasks, tokenizing
from tfpipe.text.adapters import as_tokenizer
from tfpipe.text.corpus import Corpus
from tfpipe.text.items import ColumnRef, Input, ReadOptions
from tfpipe.text.labels import IGNORED, EncodedLabels, LabelOptions, from_values
from tfpipe.text.pipeline import Batching, TextPipeline, build
from tfpipe.text.tasks import TextTask

LengthBuckets = int | Sequence[int] | None


def from_text(
    path: Any,
    tokenizer: Any = None,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    on_error: str = "raise",
    text: ColumnRef | Sequence[ColumnRef] | None = None,
    label: ColumnRef | Sequence[ColumnRef] | bool | None = None,
    header: bool | None = None,
    separator: str | None = None,
    format: str | None = None,
    buckets: LengthBuckets = 16,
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
    target: ColumnRef | None = None,
    answer: ColumnRef | None = None,
    next_token: bool = False,
    max_target_length: int | None = None,
    start_id: int | None = None,
    end_id: int | str | None = "auto",
    ignore_labels: Sequence[Any] | None = None,
    label_separator: str | None = None,
    quoted: bool | None = None,
    messages: ColumnRef | None = None,
    prompt: str | None = None,
) -> TextPipeline:
    """Reads and tokenizes texts, and returns a pipeline of padded or packed batches.

    `path` is a file, a pattern, a list of them, a Hugging Face `Dataset` or its folder, or a
    `pyarrow.Table`. Files may be CSV, TSV, JSON Lines, Parquet, Arrow, CoNLL or plain lines, in a
    folder or a bucket. `tokenizer` is a Hugging Face tokenizer (its name, its folder or the
    object), or a function from a text to its ids. A column of token ids needs none.

    The batches, and the options that are not listed here, are those of `from_sequences`.

    - `text`, `label`: Columns, by name or by number from 0. By default, usual names such as `text`
      and `label` are looked for. Two text columns make a pair; where tokens are the labels, several
      make one text. Several label columns are flags of 0 and 1. `label=False` reads no labels.
    - `prompt`: In place of `text`, a template with columns in braces, as in "Q: {question}". A
      paragraph whose columns are all empty is left out.
    - `messages`: The column of chats, which go through the tokenizer's chat template. Labels are as
      for `next_token`, but only the assistant's turns count.
    - `max_length`, `max_target_length`: Without them, a text that is longer than the tokenizer's
      model takes raises `DataError`.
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
    task = tasks.choose_task(target, answer, next_token, label, messages)
    text, prompt = prompts.columns_and_template(task, text, prompt, messages)
    batching = Batching(
        global_batch_size=global_batch_size,
        seed=seed,
        shuffle=shuffle,
        remainder=remainder,
        buckets=buckets,
        noise=noise,
        pad_to_multiple_of=pad_to_multiple_of,
        max_tokens=max_tokens,
        padding_side=padding_side,
        max_length=max_length,
        max_target_length=max_target_length,
        pack=pack,
        split_long=split_long,
        task=task,
    )
    skip_log = skip_log_for(on_error)
    label_options = LabelOptions.of(classes, ignore_labels)
    read_options = ReadOptions(
        text=text,
        label=label if task == "plain" else False,
        header=header,
        separator=separator,
        format=format,
        quoted=quoted,
        label_separator=label_separator,
        output=answer if target is None else target,
        prompt=prompt,
        task=task,
        has_tokenizer=tokenizer is not None,
    )
    world = world or current_world()
    files = inputs.resolve(path, read_options)
    if task == "chat":
        tokenizer = chats.tokenizer_for_chats(tokenizer)
    else:
        tokenizer = as_tokenizer(tokenizer, tokenizer_key)
    if task == "chat":
        stored_task = TextTask(task)
    elif task in ("next", "answer"):
        stored_task = TextTask(task, end_id=tasks.end_token(tokenizer, end_id))
    else:
        stored_task = TextTask(task, batching.longest, max_target_length and int(max_target_length))

    cache_key = None
    if tokenizer.key is not None:
        cache_key = [asdict(read_options), asdict(stored_task), tokenizer.key]
    tokens = tokenizing.tokenized(files, cache_key, stored_task, tokenizer, world, cache_dir)
    if not len(tokens.lengths):
        raise DataError(f"{files[0].name} has no texts. Check that it is the right file.")
    data = build(
        tokens,
        _labels(tokens, files, label_options),
        batching,
        world,
        tokenizer.pad_id if pad_id is None else pad_id,
        start_id,
        partial(inputs.other_columns, files),
        [file.name for file in files],
        tokenizer.longest,
    )
    return replace(data, skip_log=skip_log)


def _labels(tokens: Corpus, files: Sequence[Input], options: LabelOptions) -> EncodedLabels | None:
    names = tokens.notes["labels"]
    columns = tokens.columns

    def where(name: int) -> str:
        file = files[columns["label_inputs"][name]]
        return f"{file.name}, {file.unit} {columns['label_lines'][name]}: the label"

    stored = tokens.notes["classes"]
    if options.classes is None and stored:
        options = replace(options, classes=[c for c in stored if c not in (options.ignore or ())])
    if tokens.notes["task"] == "words" and names:
        encoded = labels.from_names(names, None, options, where, IGNORED)
        return EncodedLabels(np.append(encoded.values, IGNORED), encoded.classes, per_token=True)
    if "label" not in columns:
        return None
    encoded = labels.from_names(names, columns["label"].astype(np.int64), options, where)
    counts = columns.get("label_counts")
    if counts is None:
        return encoded
    pointed = any("." in name for name in names)
    return labels.from_lists(encoded, counts, options.classes is None, pointed)


def from_sequences(
    sequences: Iterable[Sequence[int]],
    labels: Sequence[Any] | None = None,
    buckets: LengthBuckets = 16,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    on_error: str = "raise",
    classes: Sequence[Any] | None = None,
    max_length: int | None = None,
    max_tokens: int | None = None,
    pad_to_multiple_of: int = 1,
    pad_id: int = 0,
    padding_side: str = "right",
    noise: float = 0.1,
    pack: int | None = None,
    split_long: bool | None = None,
    targets: Iterable[Sequence[int]] | None = None,
    answers: Iterable[Sequence[int]] | None = None,
    next_token: bool = False,
    max_target_length: int | None = None,
    start_id: int | None = None,
    ignore_labels: Sequence[Any] | None = None,
) -> TextPipeline:
    """Returns a pipeline of padded or packed batches of `sequences`, which are lists of token ids.

    A batch has `token_ids`, `padding_mask` (true on real tokens), and `label` if there are labels.
    Where a row has several labels, `sample_weight` is 1 for the real ones. `global_batch_size`,
    `seed`, `shuffle`, `remainder`, `world` and `on_error` are as for every builder. `shuffle=False`
    keeps the source's order, which pads more.

    Labels:

    - `labels`: For each sequence, a class, a number, a vector, a set of classes, or a list with a
      label for each token.
    - `classes`: The class names, in the order of their numbers. By default they are sorted.
    - `ignore_labels`: Sequences with these labels are left out, and tokens with them get the weight
      0.
    - `next_token`: Makes each token's label the token after it.
    - `answers`: For each sequence, ids to append to it. Labels are as for `next_token`, but only
      the answer's tokens count.
    - `targets`: For each sequence, the ids that a decoder should produce. They become `label`.
      `decoder_token_ids` holds them one place later, after `start_id` (by default `pad_id`).

    Batching:

    - `buckets`: The largest number of batch shapes, which are chosen for the least padding; or a
      list of widths; or None, to sort by length and pad each batch to its longest sequence.
    - `noise`: With `buckets=None`, the share by which lengths are varied for the sort.
    - `max_length`, `max_target_length`: Longer sequences and targets are cut at their end.
    - `max_tokens`: Gives narrow batches more rows, up to this many tokens over all ranks.
    - `pad_id`, `padding_side`, `pad_to_multiple_of`: The id that pads; "right" or "left"; and the
      number that all widths are multiples of.
    - `pack`: Puts several sequences in each row of this width. Batches also get `sequence_ids`,
      `positions`, `slot_ids` and `slot_starts`. A longer sequence raises `DataError`, unless it is
      split, or `max_length` cuts it.
    - `split_long`: With `pack`, splits longer sequences into pieces. By default it does so with
      `next_token`.

    It raises `DataError` for a bad sequence or label, and `UsageError` for options that are wrong
    or can't be combined.
    """
    task = tasks.choose_task(targets, answers, next_token, labels)
    batching = Batching(
        global_batch_size=global_batch_size,
        seed=seed,
        shuffle=shuffle,
        remainder=remainder,
        buckets=buckets,
        noise=noise,
        pad_to_multiple_of=pad_to_multiple_of,
        max_tokens=max_tokens,
        padding_side=padding_side,
        max_length=max_length,
        max_target_length=max_target_length,
        pack=pack,
        split_long=split_long,
        task=task,
    )
    skip_log = skip_log_for(on_error)
    label_options = LabelOptions.of(classes, ignore_labels)
    sequences = in_fixed_order(sequences)
    outputs = in_fixed_order(answers if targets is None else targets)
    for given in (sequences, () if outputs is None else outputs):
        check_not_a_path("from_sequences", given)
        if not hasattr(given, "__iter__") and not hasattr(given, "__getitem__"):
            raise UsageError(f"from_sequences takes lists of token ids, not {given!r}.")

    def write(writer: corpus.Writer) -> None:
        second: list[int] = []
        rows = _not_too_long(sequences, "Sequence")
        if outputs is not None:
            rows = _with_outputs(rows, _not_too_long(outputs, task.title()), task, second)
        for chunk in corpus.chunks(map(copy.copy, rows)):  # a generator may refill one array
            done = len(writer.lengths)
            writer.add(chunk, "Sequence", range(done, done + len(chunk)))
        writer.finish({} if outputs is None else {"second": second}, {"task": task})

    tokens = corpus.temporary(write)
    if not len(tokens.lengths):
        raise DataError("There are no sequences.")
    if labels is None:
        encoded = None
    else:
        encoded = from_values(labels, tokens.lengths, label_options)
    data = build(tokens, encoded, batching, world or current_world(), pad_id, start_id)
    return replace(data, skip_log=skip_log)


def _not_too_long(sequences: Any, name: str) -> Iterable[Any]:
    """Refuses a huge memory map before it is copied."""
    for number, sequence in enumerate(sequences):
        if operator.length_hint(sequence) > corpus.MAX_TOKENS:
            raise corpus.too_long(f"{name} {number}")
        yield sequence


def _with_outputs(
    sequences: Any, outputs: Any, task: str, second: list[int]
) -> Iterable[list[int]]:
    """Yields each sequence with its output appended, and adds the sequence's length to `second`."""
    for number, pair in enumerate(itertools.zip_longest(sequences, outputs)):
        try:
            first, rest = map(corpus.ids_as_list, pair)
        except TypeError as error:
            raise DataError(
                f"Sequence {number} or its {task} is missing, or is not a list of token ids."
            ) from error
        second.append(len(first))
        yield first + rest
