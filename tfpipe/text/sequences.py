"""`from_sequences`: lists of token ids, padded as little as a few shapes allow, or packed."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tfpipe.errors import DataError, UsageError, check_not_a_path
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
    split_long: bool = False,
    targets: Iterable[Sequence[int]] | None = None,
    answers: Iterable[Sequence[int]] | None = None,
    next_token: bool = False,
    max_target_length: int | None = None,
    start_id: int | None = None,
    ignore_labels: Sequence[Any] | None = None,
) -> TextPipeline:
    """Batches of `token_ids`, `padding_mask` (true on real tokens) and `label`.

    Args:
        labels: For each sequence a class, a number, a vector, a set of classes, or a list with
            one for each token.
        buckets: At most this many shapes, chosen for the least padding; or a list of widths; or
            None, to sort by length with `noise` and pad each batch to its longest.
        shuffle: False keeps the source's order, at the cost of more padding.
        classes: The class names in order. By default they are sorted.
        max_length: Cut longer sequences at their end.
        max_tokens: Give narrow batches more rows, up to this many tokens over all ranks.
        pack: Put several sequences in each row of this width. Batches also get `sequence_ids`,
            `positions`, `slot_ids` and `slot_starts`. Longer sequences are cut.
        split_long: Split those into pieces instead.
        targets: For each sequence, the ids that a decoder is to give. They become `label`, and,
            after `start_id` (by default `pad_id`), `decoder_token_ids`.
        answers: For each sequence, ids that follow it. `label` is the next token, and only the
            answer's count.
        next_token: `label` is the next token.
        ignore_labels: Sequences with these labels are left out, and tokens get the weight 0.
    """
    task = tasks.named(targets, answers, next_token, labels)
    batching = Batching.of(locals())
    choices, outputs = Choices(classes, ignore_labels), answers if targets is None else targets
    for given in (sequences, () if outputs is None else outputs):
        check_not_a_path("from_sequences", given)
        if not hasattr(given, "__iter__") and not hasattr(given, "__getitem__"):
            raise UsageError(f"from_sequences takes lists of token ids, not {given!r}.")

    def write(writer: corpus.Writer) -> None:
        second: list[int] = []
        rows = sequences if outputs is None else _joined(sequences, outputs, task, second)
        for chunk in corpus.chunks(rows):
            done = len(writer.lengths)
            writer.add(chunk, "Sequence", range(done, done + len(chunk)))
        writer.finish({} if outputs is None else {"second": second}, {"task": task})

    tokens = corpus.temporary(write)
    if not len(tokens.lengths):
        raise DataError("There are no sequences.")
    found = None if labels is None else from_values(labels, tokens.lengths, choices)
    return build(tokens, found, batching, world or current_world(), pad_id, start_id)


def _joined(sequences: Any, outputs: Any, task: str, second: list[int]) -> Iterable[list[int]]:
    """Each sequence with its output after it. `second` gets the sequences' lengths."""
    for number, pair in enumerate(itertools.zip_longest(sequences, outputs)):
        try:
            first, rest = map(corpus.as_list, pair)
        except TypeError as error:
            raise DataError(
                f"Sequence {number} or its {task} is missing, or is not a list of token ids."
            ) from error
        second.append(len(first))
        yield first + rest
