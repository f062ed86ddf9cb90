"""`from_sequences`: lists of token ids, padded as little as a few shapes allow."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from tfpipe.blocks import Arrays
from tfpipe.errors import DataError, check_choice, check_int, check_not_a_path
from tfpipe.pipeline import Pipeline
from tfpipe.text import corpus
from tfpipe.text.buckets import BucketPlan
from tfpipe.text.corpus import Corpus
from tfpipe.text.labels import Labels, from_values
from tfpipe.text.source import TokenSource
from tfpipe.world import World, current_world

Buckets = int | Sequence[int] | None
_BLOCK_TOKENS = 2**16


class TextPipeline(Pipeline):
    """A `Pipeline` that also reports on its padding."""

    @property
    def lengths(self) -> np.ndarray:
        return cast(BucketPlan, self.plan.base).lengths

    @property
    def truncated(self) -> int:
        """How many sequences `max_length` has cut."""
        return int(cast(BucketPlan, self.plan.base).truncated.sum())

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The (rows, width) of the first epoch's global batches."""
        layout = self.plan.layout(0)
        assert layout.widths is not None
        found = set(zip(np.diff(layout.bounds).tolist(), layout.widths.tolist(), strict=True))
        return sorted(found, key=lambda shape: shape[1])

    @property
    def padding_share(self) -> float:
        """Of all places in the first epoch's batches, those without a token or in a filler row."""
        layout = self.plan.layout(0)
        assert layout.widths is not None
        tokens = self.lengths[layout.index[layout.valid]].sum()
        return float(1 - tokens / (np.diff(layout.bounds) @ layout.widths))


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
) -> TextPipeline:
    """Batches of `token_ids`, `padding_mask` (true on real tokens) and `label`.

    Args:
        labels: For each sequence a class, a number, a vector, or a list with one for each token.
        buckets: At most this many shapes, chosen for the least padding; or a list of widths; or
            None, to sort by length with `noise` and pad each batch to its longest.
        shuffle: False keeps the source's order, at the cost of more padding.
        classes: The class names in order. By default they are sorted.
        max_length: Cut longer sequences at their end.
        max_tokens: Give narrow batches more rows, up to this many tokens over all ranks.
    """
    check_not_a_path("from_sequences", sequences)

    def write(writer: corpus.Writer) -> None:
        for chunk in corpus.chunks(sequences):
            done = len(writer.lengths)
            writer.add(chunk, "Sequence", range(done, done + len(chunk)))
        writer.finish({}, {})

    tokens = corpus.temporary(write)
    if not len(tokens.lengths):
        raise DataError("There are no sequences.")
    return build(
        tokens,
        None if labels is None else from_values(labels, tokens.lengths, classes),
        (global_batch_size, seed, shuffle, remainder),
        (buckets, noise, pad_to_multiple_of, max_tokens),
        world,
        max_length,
        pad_id,
        padding_side,
    )


def build(
    tokens: Corpus,
    labels: Labels | None,
    order: tuple[int, int, bool, str],
    widths: tuple[Any, float, int, int | None],
    world: World | None,
    max_length: int | None,
    pad_id: int,
    padding_side: str,
    table: Callable[[], Arrays] = dict,
) -> TextPipeline:
    """`order` and `widths` are the options of `Plan` and of `BucketPlan`."""
    check_choice("padding_side", padding_side, ("right", "left"))
    check_int("pad_id", pad_id, -(2**31))
    lengths, world = tokens.lengths, world or current_world()
    if max_length is not None:
        check_int("max_length", max_length)
        lengths = np.minimum(lengths, max_length)
    truncated = lengths < tokens.lengths
    truncated[tokens.columns.get("truncated", [])] = True  # by the tokenizer
    buckets = tuple(widths[0]) if isinstance(widths[0], Iterable) else widths[0]
    plan = BucketPlan(len(lengths), *order, buckets, *widths[1:], lengths, truncated)
    source = TokenSource(tokens, lengths, labels, pad_id, padding_side, table)
    per_step = (plan.max_tokens or plan.global_batch_size * (lengths.mean() + 1)) / world.size
    steps = int(np.clip(_BLOCK_TOKENS / per_step, 1, 128))
    source.rows_per_read = steps * plan.global_batch_size // world.size
    return TextPipeline(plan, world, source)
