"""`from_sequences`: lists of token ids, padded as little as a few shapes allow."""

import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import tensorflow as tf

from tfpipe import cache
from tfpipe.errors import DataError, check_choice, check_int
from tfpipe.feed import Arrays
from tfpipe.pipeline import Pipeline, Reader
from tfpipe.plan import Rows, parts
from tfpipe.text import corpus
from tfpipe.text.buckets import Batches, BucketPlan
from tfpipe.text.corpus import Corpus
from tfpipe.text.labels import IGNORED, Labels, from_values
from tfpipe.world import World, current_world

Buckets = int | Sequence[int] | None
_BLOCK_TOKENS = 2**16


@dataclass(frozen=True)
class TextPipeline(Pipeline):
    """A `Pipeline` that also reports on its padding.

    Attributes:
        classes: What each label number stands for. Pass it to the test set's pipeline.
        truncated: How many sequences `max_length` has cut.
    """

    classes: tuple[Any, ...] | None = None
    truncated: int = 0

    @property
    def lengths(self) -> np.ndarray:
        return cast(BucketPlan, self.plan).lengths

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The (rows, width) of the first epoch's global batches."""
        layout = cast(Batches, self.plan.layout(0))
        found = set(zip(np.diff(layout.bounds).tolist(), layout.widths.tolist(), strict=True))
        return sorted(found, key=lambda shape: shape[1])

    @property
    def padding_share(self) -> float:
        """Of all places in the first epoch's batches, those without a token or in a filler row."""
        layout = cast(Batches, self.plan.layout(0))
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
) -> TextPipeline:
    """`order` and `widths` are the options of `Plan` and of `BucketPlan`."""
    check_choice("padding_side", padding_side, ("right", "left"))
    check_int("pad_id", pad_id, -(2**31))
    lengths, world = tokens.lengths, world or current_world()
    if max_length is not None:
        check_int("max_length", max_length)
        lengths = np.minimum(lengths, max_length)
    truncated = tokens.notes.get("truncated", 0) + int(np.count_nonzero(lengths < tokens.lengths))
    buckets = tuple(widths[0]) if isinstance(widths[0], Iterable) else widths[0]
    plan = BucketPlan(len(lengths), *order, buckets, *widths[1:], lengths)
    second = tokens.columns.get("second")  # where a pair's second text starts

    def batch(index: np.ndarray, width: int) -> Arrays:
        length, position = lengths[index, None], np.arange(width)
        if padding_side == "left":
            position = position - (width - length)
        mask = position < length if padding_side == "right" else position >= 0
        cells = tokens.starts[index, None] + position * mask
        arrays = {"token_ids": np.where(mask, tokens.tokens[cells], np.int32(pad_id))}
        arrays["padding_mask"] = mask
        if second is not None:
            arrays["segment_ids"] = (mask & (position >= second[index, None])).astype(np.int32)
        if labels and labels.per_token:
            counts = mask & (labels.values[cells] != IGNORED)
            arrays["label"] = labels.values[cells] * counts
            arrays["sample_weight"] = counts.astype(np.float32)
        elif labels:
            arrays["label"] = labels.values[index]
        return arrays

    def read(planned: Iterator[Rows]) -> Generator[list[Arrays], None, None]:
        for rows in planned:
            widths = cast(Batches, rows.layout).widths[rows.steps.start : rows.steps.stop]
            steps = map(rows.index.__getitem__, parts(rows.sizes))
            yield list(map(batch, steps, widths))

    narrow, wide = (batch(np.zeros(1, int), width) for width in (1, 2))
    spec = {
        name: tf.TensorSpec(a.shape[1:] if a.shape == wide[name].shape else [None], a.dtype)
        for name, a in narrow.items()
    }
    marks = [zlib.crc32(lengths.tobytes()), labels and zlib.crc32(labels.values.tobytes())]
    source = cache.digest([tokens.notes["checksum"], marks, int(pad_id), padding_side])
    per_step = (plan.max_tokens or plan.global_batch_size * (lengths.mean() + 1)) / world.size
    block = int(np.clip(_BLOCK_TOKENS / per_step, 1, 128))
    reader = Reader(read, spec, source, block, lists=True, unit="texts")
    classes = labels.classes if labels else None
    return TextPipeline(plan, world, reader, classes=classes, truncated=truncated)
