"""`from_sequences`: lists of token ids, in padded or packed batches."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tfpipe.errors import DataError, UsageError, check_not_a_path, in_fixed_order
from tfpipe.text import corpus, tasks
from tfpipe.text.labels import Choices, from_values
from tfpipe.text.pipeline import Batching, TextPipeline, build
from tfpipe.world import World, current_world

Buckets = int | Sequence[int] | None


def from_sequences(
    sequences: Iterable[Sequence[int]],
    labels: Sequence[Any] | None = None,
    buckets: Buckets = 16,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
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
    `seed`, `shuffle`, `remainder` and `world` are as for every builder. `shuffle=False` keeps the
    source's order, which pads more.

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
    task = tasks.choose(targets, answers, next_token, labels)
    batching = Batching.of(locals())  # which takes `task` too
    choices, outputs = Choices.of(classes, ignore_labels), answers if targets is None else targets
    sequences, outputs = in_fixed_order(sequences), in_fixed_order(outputs)
    for given in (sequences, () if outputs is None else outputs):
        check_not_a_path("from_sequences", given)
        if not hasattr(given, "__iter__") and not hasattr(given, "__getitem__"):
            raise UsageError(f"from_sequences takes lists of token ids, not {given!r}.")

    def write(writer: corpus.Writer) -> None:
        second: list[int] = []
        rows = sequences if outputs is None else _joined(sequences, outputs, task, second)
        for chunk in corpus.chunks(map(copy.copy, rows)):  # a generator may refill one array
            done = len(writer.lengths)
            writer.add(chunk, "Sequence", range(done, done + len(chunk)))
        writer.finish({} if outputs is None else {"second": second}, {"task": task})

    tokens = corpus.temporary(write)
    if not len(tokens.lengths):
        raise DataError("There are no sequences.")
    found = None if labels is None else from_values(labels, tokens.lengths, choices)
    return build(tokens, found, batching, world or current_world(), pad_id, start_id)


def _joined(sequences: Any, outputs: Any, task: str, second: list[int]) -> Iterable[list[int]]:
    """Yields each sequence with its output appended, and adds the sequence's length to `second`."""
    for number, pair in enumerate(itertools.zip_longest(sequences, outputs)):
        try:
            first, rest = map(corpus.as_list, pair)
        except TypeError as error:
            raise DataError(
                f"Sequence {number} or its {task} is missing, or is not a list of token ids."
            ) from error
        second.append(len(first))
        yield first + rest
