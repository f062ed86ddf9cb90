"""A pipeline as a `tf.data.Dataset`, with its work in the graph."""

from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.blocks import Block, as_rows
from tfpipe.errors import UsageError, data_errors
from tfpipe.feed import eager, filler
from tfpipe.feed.bridge import feed, feed_steps, map_inline, plain, untuned
from tfpipe.feed.origin import Origin
from tfpipe.pipeline import Batch, Fields, Maps, Pipeline, pick
from tfpipe.plan import FOREVER, Rows
from tfpipe.plan.randomness import seed_pairs
from tfpipe.source import NESTING, SEEDS, Field, nested, rows_in_a_mebibyte
from tfpipe.world import allowed_cores


def build(data: Pipeline, epochs: range, skip: int) -> tf.data.Dataset:
    background = data.source.background and data.plan.background
    batches = _read(data, epochs, skip, background)
    batches = with_work(data, batches, _threads() if background else None)
    weighted, targets = "sample_weight" in batches.element_spec, data.targets
    padded = (
        weighted and data.source.padded and batches.element_spec["sample_weight"].shape.rank > 1
    )
    if targets:
        batches = map_inline(batches, lambda batch: _for_keras(batch, targets))
    endless = epochs.stop == FOREVER
    length = tf.data.INFINITE_CARDINALITY if endless else data.plan.length(epochs, skip)
    if length is not None:
        batches = batches.apply(tf.data.experimental.assert_cardinality(length))
    batches = (batches.prefetch(2) if background else batches).with_options(_options(background))
    before = data.plan.length(range(epochs.start), 0)
    start = f"epoch {epochs.start}, step {skip}" if before is None else before + skip
    return Origin(
        data.world.rank,
        data.world.size,
        data._facts() | {"start": start},
        supervised=bool(targets),
        unit_weights=bool(targets) and not weighted,
        padded_labels=bool(targets) and padded,
        packed=bool(data.plan.slots),
        background=background,
    ).attach(eager.quick(batches))


def as_numpy(dataset: tf.data.Dataset) -> Generator[Any, None, None]:
    """Unlike those of `as_numpy_iterator`, the arrays are writable, as PyTorch wants them."""

    def array(value: Any) -> Any:
        return (tf.sparse.to_dense(value) if isinstance(value, tf.SparseTensor) else value).numpy()

    with data_errors():
        for batch in dataset:
            yield tf.nest.map_structure(array, batch)


def spec_of(
    data: Pipeline, *lead: int | None, slots: int | None = None
) -> dict[str, tf.TensorSpec]:
    """The spec of a batch as it is read, with the axes `lead` in place of its rows."""
    fields = {"index": Field((), np.int64), "valid": Field((), bool), **data.source.fields}
    if _seeded(data):
        fields[SEEDS] = Field((2,), np.int64)
    shapes = {k: [slots if n is None else n for n in f.shape] for k, f in fields.items()}
    return {k: tf.TensorSpec([*lead, *shapes[k]], tf.as_dtype(f.dtype)) for k, f in fields.items()}


def with_own_fields(data: Pipeline, rows: Rows, block: Block) -> Block:
    """Adds `index`, `valid`, and the seeds if a `random_map` needs them."""
    seeds = {SEEDS: seed_pairs(rows.bits)} if _seeded(data) else {}
    return {**block, "index": rows.index, "valid": rows.valid, **seeds}


def _seeded(data: Pipeline) -> bool:
    return any(random for _, random in data.maps)


def _read(data: Pipeline, epochs: range, skip: int, background: bool) -> tf.data.Dataset:
    size, many = data.batch_size, data._steps_per_read > 1

    def blocks() -> Generator[tuple[Rows, Block], None, None]:
        with closing(data._blocks(epochs, skip)) as read:
            yield from ((rows, with_own_fields(data, rows, block)) for rows, block in read)

    def stacked() -> Generator[Block, None, None]:
        with closing(blocks()) as read:
            for rows, block in read:
                lead = (len(rows.sizes), size) if many else (size,)
                whole = {name: as_rows(field) for name, field in block.items()}
                yield {k: a.reshape(lead + a.shape[1:]) for k, a in whole.items()}

    if data.plan.rows_vary or any(None in f.shape for f in data.source.fields.values()):
        spec = spec_of(data, None if data.plan.rows_vary else size, slots=data.plan.slots)
        return feed_steps(blocks, spec, background)
    if not many:
        return feed(stacked, spec_of(data, size))
    several = feed(stacked, spec_of(data, None, size))
    several = several.prefetch(1) if background else several
    large = size >= rows_in_a_mebibyte(data.source.fields, 2**20)
    return several.flat_map(plain(_views)) if large else several.unbatch()


def _views(block: Batch) -> tf.data.Dataset:
    """Splits a block into steps that share its memory. `unbatch` would copy each step."""
    steps = tf.data.Dataset.range(tf.shape(block["index"], tf.int64)[0])
    return map_inline(steps, lambda step: {name: values[step] for name, values in block.items()})


def with_work(data: Pipeline, batches: tf.data.Dataset, threads: int | None) -> tf.data.Dataset:
    """Applies the builder's parser, and then the user's maps."""
    if data.parser:
        batches = data.parser(batches, data.source)
    if any(NESTING in name for name in batches.element_spec):
        batches = batches.map(plain(nested))
    if data.maps:
        kept = ("index", "valid", *data.source.added)
        batches = batches.map(lambda b: _apply(data.maps, b, kept), num_parallel_calls=threads)
    return batches


def _apply(maps: Maps, batch: Batch, kept: tuple[str, ...]) -> Batch:
    seeds = batch.pop(SEEDS, None)
    own = {name: batch[name] for name in kept}
    for fn, random in maps:
        batch = {**as_fields(fn(batch, seeds) if random else fn(batch)), **own}
        if random:  # each random_map gets seeds of its own
            seeds = (seeds + tf.constant([0x9E3779B9, 0x7F4A7C15], tf.int64)) % 2**32
    return batch


@plain
def as_fields(result: object) -> Batch:
    if not isinstance(result, Mapping):
        raise UsageError(
            f"The function must return a dict of tensors, not a {type(result).__name__}. "
            "To give Keras its tuple, use supervised(x, y)."
        )
    return dict(result)


def _for_keras(batch: Batch, targets: tuple[Fields, Fields]) -> tuple[Any, Any, Any]:
    x, y = (pick(batch, fields) for fields in targets)
    weight = tf.cast(batch.get("sample_weight", batch["valid"]), tf.float32)
    weight = filler.mark(weight, _widened(batch["valid"], weight.shape.rank))
    return x, y, tf.nest.map_structure(lambda target: _weight_for(target, weight), y)


def _weight_for(target: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Adds axes to a weight per row. Keras would broadcast it along a loss's last axis."""
    rank = target.shape.rank or 1
    per_row = rank == 2 and (target.dtype.is_floating or target.shape[1] == 1)
    return weight if per_row else _widened(weight, rank)


def _widened(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    return tensor[(..., *[None] * (rank - tensor.shape.rank))]


def _options(background: bool) -> tf.data.Options:
    options = untuned()
    options.deterministic = True
    if not background:  # some default optimizations add a prefetch
        options.experimental_optimization.apply_default_optimizations = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # A read that waits for the disk must not hold one of the model's threads.
    options.threading.private_threadpool_size = _threads() + 1
    return options


def _threads() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or len(allowed_cores())
