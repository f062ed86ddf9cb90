"""A pipeline in TensorFlow's graph: its blocks as a dataset, and the work on each batch."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.arguments import FieldNames
from tfpipe.core.blocks import Arrays, Batch, Block, as_ragged, as_rows, step_of_rows
from tfpipe.core.graph_damage import PLACE, Guard, Skipping
from tfpipe.core.reading import BlockReader, ResumingReads, with_index_and_valid
from tfpipe.core.requests import Rows, UnsizedPlan
from tfpipe.core.source import NESTING, SEEDS, Field, Parser, Source, nested, rows_in_a_mebibyte
from tfpipe.core.supervision import ArrayOps, Supervision, origin_for
from tfpipe.errors import DataError, is_damage
from tfpipe.feed import bridge, datasets
from tfpipe.feed.bridge import no_autograph, with_autograph
from tfpipe.feed.maps import as_fields, next_seeds, trace_seeded
from tfpipe.feed.tf_private import map_inline
from tfpipe.plan.order import FOREVER
from tfpipe.plan.packing import slots_of
from tfpipe.plan.randomness import seed_pairs

# While a map is traced, the source of its batches. It tells `augment` which fields are masks.
mapped_source: ContextVar[Source | None] = ContextVar("mapped_source", default=None)
_USE_SEEDS = "Take each row's seed with random_map(lambda batch, seeds: ...)"
_TENSORFLOW = ArrayOps(tf.cast, tf.where, lambda dtype: dtype.is_floating)


@dataclass(frozen=True)
class GraphWork:
    """What happens to a source's batches in the graph: the builder's parser, then users' maps."""

    source: Source
    parser: Parser | None
    maps: tuple[tuple[Callable[..., Batch], bool], ...]
    skipping: Skipping | None = None

    @property
    def needs_seeds(self) -> bool:
        if self.parser and self.parser.seeded:
            return True
        return any(is_random for _, is_random in self.maps)

    def input_spec(self, *rows: int | None, slots: int | None = None) -> dict[str, tf.TensorSpec]:
        """The spec of a batch as it is read. `rows` are the axes before an example's own."""
        fields = {"index": Field((), np.int64), "valid": Field((), bool), **self.source.fields}
        if self.needs_seeds:
            fields[SEEDS] = Field((2,), np.int64)
        if self.skipping:
            fields[PLACE] = Field((2,), np.int64)
        spec = {}
        for name, field in fields.items():
            shape = [slots if size is None else size for size in field.shape]
            spec[name] = tf.TensorSpec([*rows, *shape], tf.as_dtype(field.dtype))
        return spec

    def as_input(self, rows: Rows, block: Block) -> Block:
        """The block with the further fields of `input_spec`."""
        block = with_index_and_valid(rows, block)
        if self.needs_seeds:
            block[SEEDS] = seed_pairs(rows.bits)
        if self.skipping:
            steps = rows.step + step_of_rows(rows.sizes)
            block[PLACE] = np.column_stack([np.full(len(steps), rows.epoch), steps])
        return block

    def apply(
        self, batches: tf.data.Dataset, threads: int | None, knows_index: bool = True
    ) -> tf.data.Dataset:
        """`knows_index` is as in `Guard`."""
        if not (self.parser or self.maps):
            if any(NESTING in name for name in batches.element_spec):
                return batches.map(no_autograph(nested))
            return batches
        parses_singly = bool(self.parser and self.parser.per_record)
        guard = Guard(
            self.source,
            batches.element_spec,
            self.parser,
            parses_singly,
            self._attempt,
            self.skipping,
            knows_index,
        )
        return datasets.with_weightless_filler(guard.apply(batches, threads))

    def _attempt(self, batch: Batch) -> tf.data.Dataset:
        parsed = self.parser(batch) if self.parser else tf.data.Dataset.from_tensors(batch)
        return parsed.map(no_autograph(lambda fields: self.run_maps(fields)))

    def run_maps(self, batch: Batch) -> Batch:
        batch = nested(batch)
        batch.pop(PLACE, None)
        seeds = batch.pop(SEEDS, None)
        always_kept = {name: batch[name] for name in ("index", "valid", *self.source.added)}
        token = mapped_source.set(self.source)
        try:
            for function, is_random in self.maps:
                arguments = (batch, seeds) if is_random else (batch,)
                result = trace_seeded(function, arguments, "A map", _USE_SEEDS)
                batch = as_fields(result) | always_kept
                if is_random:  # each random_map gets seeds of its own
                    seeds = next_seeds(seeds)
        finally:
            mapped_source.reset(token)
        return batch

    def changed_by_maps(self, batch_size: int) -> list[set[str]]:
        """For each `map`, but no `random_map`, the fields that it makes or changes."""
        changes: list[set[str]] = []

        def watched(function: Callable[[Batch], Batch]) -> Callable[[Batch], Batch]:
            @no_autograph
            def call(batch: Batch) -> Batch:
                after = as_fields(with_autograph(function, dict(batch)))
                changes.append({name for name in after if after[name] is not batch.get(name)})
                return after

            return call

        maps = [(fn if is_random else watched(fn), is_random) for fn, is_random in self.maps]
        traced = tf.function(replace(self, maps=tuple(maps)).run_maps, autograph=False)
        traced.get_concrete_function(self.input_spec(batch_size))
        return changes


def fields_of(batch: Batch) -> tuple[dict[str, Field], list[tuple[str, Any]]]:
    """The dense tensors of known rank. Each other tensor is listed with a row's shape, or None."""
    fields = {}
    others = []
    for name, value in batch.items():
        for leaf in tf.nest.flatten(value):
            shape = tf.TensorShape(getattr(leaf, "shape", ()))
            of_row = None if shape.rank is None else tuple(shape[1:])
            is_sparse = isinstance(leaf, tf.SparseTensor | tf.RaggedTensor)
            if leaf is value and tf.is_tensor(leaf) and not is_sparse and of_row is not None:
                fields[name] = Field(of_row, _for_numpy(leaf).dtype.as_numpy_dtype)
            else:
                others.append((name, of_row))
    return fields, others


def _for_numpy(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor


def with_numpy(
    function: Callable[[np.ndarray, Any, list[np.ndarray]], list[np.ndarray]],
    batch: Batch,
    names: list[str],
    seeds: tf.Tensor,
) -> Batch:
    """Replaces fields by `function(row_bits, index, arrays)`, which keeps their shapes and types.

    `index` is None if the batch has none.
    """

    def call(pairs: np.ndarray, index: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        high, low = pairs.astype(np.uint64).T
        return function(high << np.uint64(32) ^ low, index if index.ndim else None, list(arrays))

    tensors = [_for_numpy(batch[name]) for name in names]
    arguments = [seeds, batch.get("index", 0), *tensors]
    results = tf.numpy_function(call, arguments, [t.dtype for t in tensors], stateful=False)
    changed = dict(batch)
    for name, result in zip(names, tf.nest.flatten(results), strict=True):
        changed[name] = tf.cast(tf.ensure_shape(result, batch[name].shape), batch[name].dtype)
    return changed


def _with_skipping(work: GraphWork, reader: BlockReader) -> GraphWork:
    if reader.skip_log is None or not (work.parser or work.maps):
        return work

    def spares() -> Iterator[Arrays]:
        for rows in reader.spares():
            try:
                (block,) = reader.source.read(iter([rows]))
            except DataError as error:
                if not is_damage(error):
                    raise
                continue
            yield {name: as_rows(field) for name, field in skipping.as_input(rows, block).items()}

    skipping = replace(work, skipping=Skipping(reader.skip_log, reader.tally(), spares))
    return skipping


def build_dataset(
    reader: BlockReader,
    work: GraphWork,
    targets: tuple[FieldNames, FieldNames] | None,
    facts: dict[str, Any],
    epochs: range,
    skip: int,
) -> tf.data.Dataset:
    """The batches of `epochs`, after the first `skip`. Ranks compare `facts` before training."""
    plan = reader.plan
    background = reader.background
    work = _with_skipping(work, reader)
    batches = _read(reader, work, epochs, skip, background)
    batches = work.apply(batches, datasets.thread_count() if background else None)

    supervision = None
    if targets:
        supervision = Supervision(reader.source, batches.element_spec, *targets)
        batches = map_inline(batches, partial(supervision.as_tuple, ops=_TENSORFLOW))

    is_stream = isinstance(plan, UnsizedPlan)
    if epochs.stop == FOREVER:
        batches = datasets.with_length(batches, None)
    elif not is_stream:
        batches = datasets.with_length(batches, max(len(epochs) * plan.steps_per_epoch - skip, 0))
    if is_stream:
        start: int | str = f"epoch {epochs.start}, step {skip}"
    else:
        start = epochs.start * plan.steps_per_epoch + skip

    origin = origin_for(reader, supervision, facts | {"start": start}, bool(work.maps))
    return datasets.for_the_user(batches, origin)


def _read(
    reader: BlockReader, work: GraphWork, epochs: range, skip: int, background: bool
) -> tf.data.Dataset:
    """A dataset of the batches as the source reads them."""
    fields = reader.source.fields
    batch_size = reader.batch_size
    start = partial(ResumingReads, reader, epochs, skip)

    def flat(rows: Rows, block: Block) -> bridge.FlatSteps:
        inputs = work.as_input(rows, block)
        ragged = {name: as_ragged(field, rows.sizes) for name, field in inputs.items()}
        return {name: (field.values, field.shapes) for name, field in ragged.items()}

    def one_step(rows: Rows, block: Block) -> Block:
        return {name: as_rows(field) for name, field in work.as_input(rows, block).items()}

    def stacked_steps(rows: Rows, block: Block) -> Block:
        arrays = one_step(rows, block)
        steps = len(rows.sizes)
        return {name: a.reshape(steps, batch_size, *a.shape[1:]) for name, a in arrays.items()}

    rows_vary = reader.plan.rows_vary
    if rows_vary or any(None in field.shape for field in fields.values()):
        spec = work.input_spec(None if rows_vary else batch_size, slots=slots_of(reader.plan))
        return bridge.from_flat_steps(start, flat, spec, background)
    if reader.steps_per_read == 1:
        return bridge.from_blocks(start, one_step, work.input_spec(batch_size))
    blocks = bridge.from_blocks(start, stacked_steps, work.input_spec(None, batch_size))
    if background:
        blocks = blocks.prefetch(1)
    steps_are_large = batch_size >= rows_in_a_mebibyte(fields, 2**20)
    if steps_are_large:
        return datasets.unbatch_as_views(blocks)
    return blocks.unbatch()
