"""A pipeline as a `tf.data.Dataset`, with its work in the graph."""

from collections.abc import Callable, Generator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.blocks import Block, as_rows
from tfpipe.errors import DataError, UsageError, data_errors
from tfpipe.feed import filler, tf_private, unseeded
from tfpipe.feed.bridge import feed, feed_steps, plain, untuned, with_autograph, with_length
from tfpipe.feed.origin import Origin, origin_of
from tfpipe.feed.tf_private import map_inline
from tfpipe.pipeline import Batch, Fields, Pipeline, pick, with_rows
from tfpipe.plan import FOREVER, Rows
from tfpipe.plan.randomness import seed_pairs
from tfpipe.source import NESTING, SEEDS, Field, Source, nested, rows_in_a_mebibyte
from tfpipe.world import allowed_cores

# While a map is traced, the source of its batches. It tells `augment` which fields are masks.
mapped_source: ContextVar[Source | None] = ContextVar("mapped_source", default=None)

_USE_SEEDS = "Take each row's seed with random_map(lambda batch, seeds: ...)"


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
    if epochs.stop == FOREVER:
        batches = with_length(batches, None)
    elif (length := data.plan.length(epochs, skip)) is not None:
        batches = with_length(batches, length)
    batches = (batches.prefetch(2) if background else batches).with_options(_options(background))
    before = data.plan.length(range(epochs.start), 0)
    start = f"epoch {epochs.start}, step {skip}" if before is None else before + skip
    origin = Origin(
        data.world.rank,
        data.world.size,
        data._facts() | data.source.checked_among_ranks() | {"start": start},
        supervised=bool(targets),
        unit_weights=bool(targets) and not weighted,
        padded_labels=bool(targets) and padded,
        packed=bool(data.plan.slots),
        background=background,
        has_filler=data.plan.has_filler,
        classes=None if data.maps else data.classes,  # a map may number them anew
    )
    return origin.attach(tf_private.quick(batches, origin.note if targets else None))


def as_numpy(dataset: tf.data.Dataset) -> Generator[Any, None, None]:
    """Unlike those of `as_numpy_iterator`, the arrays are writable, as PyTorch wants them."""

    def array(value: Any) -> Any:
        return (tf.sparse.to_dense(value) if isinstance(value, tf.SparseTensor) else value).numpy()

    origin = origin_of(dataset)
    with data_errors():
        for batch in dataset:
            arrays = tf.nest.map_structure(array, batch)
            if origin and origin.supervised:
                origin.note(arrays)
            yield arrays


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
    """Adds `index`, `valid`, and the seeds if a `random_map` or the parser needs them."""
    seeds = {SEEDS: seed_pairs(rows.bits)} if _seeded(data) else {}
    return {**with_rows(rows, block), **seeds}


def _seeded(data: Pipeline) -> bool:
    return any(random for _, random in data.maps) or bool(data.parser and data.parser.seeded)


class _Blocks:
    """A pipeline's blocks. If it is asked again after bad data, it leaves out only that step.

    A generator would end there, and `ignore_errors` would lose the rest of the run.
    """

    def __init__(self, data: Pipeline, epochs: range, skip: int) -> None:
        self.data, self.epochs, self.step = data, epochs, skip
        self.steps_per_read = data._steps_per_read
        self.blocks = data._blocks(epochs, skip, self.steps_per_read)

    def __next__(self) -> tuple[Rows, Block]:
        try:
            rows, block = next(self.blocks)
        except DataError:
            self._start_again()
            raise
        self.step += len(rows.sizes)
        return rows, with_own_fields(self.data, rows, block)

    def _start_again(self) -> None:
        if self.data.plan.num_examples == FOREVER:
            return  # a stream would fail again on its way to the next step
        if self.steps_per_read == 1:
            self.step += 1
        self.steps_per_read = 1  # which finds the bad step among those of a block
        self.blocks = self.data._blocks(self.epochs, self.step, 1)

    def close(self) -> None:
        self.blocks.close()


def _read(data: Pipeline, epochs: range, skip: int, background: bool) -> tf.data.Dataset:
    size, many = data.batch_size, data._steps_per_read > 1
    blocks = partial(_Blocks, data, epochs, skip)

    def stacked(rows: Rows, block: Block) -> Block:
        lead = (len(rows.sizes), size) if many else (size,)
        whole = {name: as_rows(field) for name, field in block.items()}
        return {k: a.reshape(lead + a.shape[1:]) for k, a in whole.items()}

    if data.plan.rows_vary or any(None in f.shape for f in data.source.fields.values()):
        spec = spec_of(data, None if data.plan.rows_vary else size, slots=data.plan.slots)
        return feed_steps(blocks, spec, background)
    if not many:
        return feed(blocks, stacked, spec_of(data, size))
    several = feed(blocks, stacked, spec_of(data, None, size))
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
        if not data.maps and SEEDS in batches.element_spec:
            batches = map_inline(batches, lambda b: {k: v for k, v in b.items() if k != SEEDS})
    if any(NESTING in name for name in batches.element_spec):
        batches = batches.map(plain(nested))
    if data.maps:
        batches = batches.map(plain(lambda batch: mapped(data, batch)), num_parallel_calls=threads)
    if (data.parser or data.maps) and _is_dense(batches.element_spec.get("sample_weight")):
        batches = map_inline(batches, _without_fillers_weight)
    return batches


def _is_dense(spec: object) -> bool:
    return isinstance(spec, tf.TensorSpec) and bool(spec.shape.rank) and spec.dtype != tf.string


def _without_fillers_weight(batch: Batch) -> Batch:
    weight = batch["sample_weight"]
    valid = _widened(batch["valid"], weight.shape.rank)
    return {**batch, "sample_weight": tf.where(valid, weight, tf.zeros((), weight.dtype))}


def mapped(data: Pipeline, batch: Batch) -> Batch:
    """The batch after the user's maps."""
    batch = dict(batch)
    seeds = batch.pop(SEEDS, None)
    own = {name: batch[name] for name in ("index", "valid", *data.source.added)}
    token = mapped_source.set(data.source)
    try:
        for fn, random in data.maps:
            arguments = (batch, seeds) if random else (batch,)
            batch = {**as_fields(unseeded.call(fn, arguments, "A map", _USE_SEEDS)), **own}
            if random:  # each random_map gets seeds of its own
                seeds = next_seeds(seeds)
    finally:
        mapped_source.reset(token)
    return batch


def changed_by_maps(data: Pipeline) -> list[set[str]]:
    """For each `map`, but no `random_map`, the fields that it makes or changes."""
    changes: list[set[str]] = []

    def watched(fn: Callable[[Batch], Batch]) -> Callable[[Batch], Batch]:
        @plain
        def call(batch: Batch) -> Batch:
            after = as_fields(with_autograph(fn, dict(batch)))
            changes.append({name for name in after if after[name] is not batch.get(name)})
            return after

        return call

    maps = tuple((fn if random else watched(fn), random) for fn, random in data.maps)
    traced = tf.function(lambda batch: mapped(replace(data, maps=maps), batch), autograph=False)
    traced.get_concrete_function(spec_of(data, data.batch_size))
    return changes


def next_seeds(seeds: tf.Tensor, steps: int = 1) -> tf.Tensor:
    return (seeds + steps * tf.constant([0x9E3779B9, 0x7F4A7C15], tf.int64)) % 2**32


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
