"""A plan paired with a way to read."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe import filler, keras_patches
from tfpipe.errors import UsageError, check_int
from tfpipe.feed import FOREVER, feed, feed_lists, map_inline, plain, untuned
from tfpipe.origin import Origin
from tfpipe.plan import Plan, Rows, parts, rank_rows, seed_pairs
from tfpipe.world import World, allowed_cores

Batch = dict[str, Any]
Fields = str | tuple[str, ...] | list[str]

_SEEDS = "_seeds"
_OWN = ("index", "valid", _SEEDS)


@dataclass(frozen=True)
class Reader:
    """How a builder turns planned rows into batches.

    Attributes:
        read: Yields one dict of arrays for each `Rows`, with a row per index. Streams have none.
        spec: One row of each of those arrays.
        source: Identifies the data, wherever it is stored, so that a resume can refuse other data.
        block: Steps per `Rows`. More of them spread the cost of a call into Python.
        finish: The builder's work in the graph, on a dataset of batches.
        lists: `read` yields a list of such dicts, one for each step, since their shapes differ.
        lockstep: Reading talks to the other ranks, so nothing may run ahead of the consumer.
        unit: What reports call the examples.
        about: What the builder's own helpers need to know of them.
    """

    read: Callable[[Iterator[Rows]], Generator[Any, None, None]] | None
    spec: dict[str, tf.TensorSpec]
    source: str
    block: int = 1
    finish: Callable[[tf.data.Dataset], tf.data.Dataset] = lambda batches: batches
    lists: bool = False
    lockstep: bool = False
    unit: str = "examples"
    about: Any = None


@dataclass(frozen=True)
class Block:
    """The rows of some steps, end to end, and what was read for them."""

    index: np.ndarray
    valid: np.ndarray
    bits: np.ndarray | None
    sizes: np.ndarray
    data: Any


@dataclass(frozen=True)
class Pipeline:
    """One rank's share of a data set. It is immutable: its methods return something new.

    A batch is a dict of tensors. It always has `index`, each example's number in the source,
    and `valid`, which is false on the repeats that fill an epoch's last batch.
    """

    plan: Plan
    world: World
    reader: Reader = field(repr=False)
    maps: tuple[tuple[Callable[..., Batch], bool], ...] = field(default=(), repr=False)
    targets: tuple[Fields, Fields] | None = None

    def __post_init__(self) -> None:
        check_divides(self.global_batch_size, self.world)

    @property
    def num_examples(self) -> int:
        return self.plan.num_examples

    @property
    def steps_per_epoch(self) -> int:
        return self.plan.steps_per_epoch

    @property
    def global_batch_size(self) -> int:
        return self.plan.global_batch_size

    @property
    def batch_size(self) -> int:
        """This rank's rows in each step."""
        return self.global_batch_size // self.world.size

    def map(self, fn: Callable[[Batch], Batch]) -> "Pipeline":
        """Applies `fn` to whole batches. `index` and `valid` are kept whatever it returns."""
        return self._then(fn, random=False)

    def random_map(self, fn: Callable[[Batch, tf.Tensor], Batch]) -> "Pipeline":
        """Like `map`, for `fn(batch, seeds)`; `seeds[row]` suits `tf.random.stateless_*`.

        A row's seed depends on the pipeline's seed, the epoch and the example, never on the rank.
        """
        return self._then(fn, random=True)

    def supervised(self, x: Fields, y: Fields) -> "Pipeline":
        """Yields Keras's `(x, y, weight)`, with weight 0 on filler rows.

        A list of names gives a dict of those fields. A batch's own `sample_weight` field is
        multiplied in. Keras's `fit` and `evaluate` then leave the filler rows out.
        """
        keras_patches.install()
        return replace(self, targets=(x, y))

    def epoch(self, epoch: int = 0) -> tf.data.Dataset:
        """One epoch, as a dataset of known length."""
        check_int("epoch", epoch, 0)
        return self.dataset(epochs=epoch + 1, start_step=epoch * self.steps_per_epoch)

    def dataset(self, epochs: int | None = None, start_step: int = 0) -> tf.data.Dataset:
        """Steps from `start_step` to the end of `epochs` epochs, both counted from the run's start.

        It has no end if `epochs` is None. Nothing before `start_step` is read.
        """
        check_int("start_step", start_step, 0)
        if epochs is None:
            stop, length = FOREVER, tf.data.INFINITE_CARDINALITY
        else:
            check_int("epochs", epochs, 0)
            stop = epochs * self.steps_per_epoch
            length = max(stop - start_step, 0)

        return self._dataset(lambda: self._blocks(start_step, stop), length, start_step)

    def examples_in(self, epoch: int, steps: range) -> int:
        """How many real rows all ranks have in those steps of an epoch."""
        layout = self.plan.layout(epoch)
        return int(layout.valid[layout.bounds[steps.start] : layout.bounds[steps.stop]].sum())

    def _then(self, fn: Callable[..., Batch], random: bool) -> "Pipeline":
        if self.targets:
            raise UsageError("supervised() comes last: call map() and random_map() before it.")
        return replace(self, maps=(*self.maps, (fn, random)))

    def _blocks(self, start: int, stop: int) -> Generator[Block, None, None]:
        asked: deque[Rows] = deque()  # the reader may run ahead of its results

        def planned() -> Iterator[Rows]:
            for rows in rank_rows(self.plan, self.world, start, stop, self.reader.block):
                asked.append(rows)
                yield rows

        assert self.reader.read
        with closing(self.reader.read(planned())) as results:
            for data in results:
                rows = asked.popleft()
                bits = self.plan.bits(rows) if self._seeded else None
                yield Block(rows.index, rows.valid, bits, rows.sizes, data)

    @property
    def _seeded(self) -> bool:
        return any(random for _, random in self.maps)

    def _dataset(
        self, blocks: Callable[[], Iterator[Block]], length: int | None, start: object
    ) -> tf.data.Dataset:
        ahead = not self.reader.lockstep
        batches = self.reader.finish(self._feed(blocks))
        if self.maps:
            calls = _threads() if ahead else None
            batches = batches.map(lambda batch: _apply(self.maps, batch), num_parallel_calls=calls)
        weighted = "sample_weight" in batches.element_spec
        if self.targets:
            batches = map_inline(batches, self._for_keras)
        if length is not None:
            batches = batches.apply(tf.data.experimental.assert_cardinality(length))
        batches = (batches.prefetch(2) if ahead else batches).with_options(self._options(start))
        # Not an option, which would outlive a user's `map` that changes the weights.
        batches.unit_weights = bool(self.targets) and not weighted
        return batches

    def _feed(self, blocks: Callable[[], Iterator[Block]]) -> tf.data.Dataset:
        reader, size = self.reader, self.batch_size
        spec = {"index": tf.TensorSpec((), tf.int64), "valid": tf.TensorSpec((), tf.bool)}
        if self._seeded:
            spec[_SEEDS] = tf.TensorSpec((2,), tf.int64)
        spec |= reader.spec

        def elements() -> Generator[Any, None, None]:
            for block in blocks():
                own = {"index": block.index, "valid": block.valid}
                if block.bits is not None:
                    own[_SEEDS] = seed_pairs(block.bits)
                if reader.lists:
                    steps = zip(parts(block.sizes), block.data, strict=True)
                    yield [step | {k: a[part] for k, a in own.items()} for part, step in steps]
                else:
                    lead = (len(block.sizes), size) if reader.block > 1 else (size,)
                    yield {k: a.reshape(lead + a.shape[1:]) for k, a in (block.data | own).items()}

        def with_axes(*lead: int | None) -> dict[str, tf.TensorSpec]:
            return {k: tf.TensorSpec([*lead, *s.shape], s.dtype) for k, s in spec.items()}

        if reader.lists:
            rows = None if self.plan.rows_vary else size
            return feed_lists(elements, with_axes(rows), prefetch=not reader.lockstep)
        if reader.block > 1:
            return feed(elements, with_axes(None, size)).prefetch(1).unbatch()
        return feed(elements, with_axes(size))

    def _for_keras(self, batch: Batch) -> tuple[Any, Any, Any]:
        assert self.targets
        x, y = (select(batch, fields) for fields in self.targets)
        weight = tf.cast(batch.get("sample_weight", batch["valid"]), tf.float32)
        weight = filler.mark(weight, _widened(batch["valid"], weight.shape.rank))
        return x, y, tf.nest.map_structure(lambda target: _weight_for(target, weight), y)

    def _origin(self, start: object) -> Origin:
        count = self.plan.num_examples
        facts = {
            "examples": "a stream" if count == FOREVER else count,
            "files or source": self.reader.source[:12],
            **self.plan.settings(),
            "start": start,
            "maps": len(self.maps),
            "targets": self.targets,
        }
        world, lockstep = self.world, self.reader.lockstep
        return Origin(world.rank, world.size, bool(self.targets), lockstep, facts)

    def _options(self, start: object) -> tf.data.Options:
        options = untuned()
        options.dataset_name = self._origin(start).as_name()
        options.deterministic = True
        if self.reader.lockstep:
            options.experimental_optimization.apply_default_optimizations = False
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        # A read that waits for the disk must not hold one of the model's threads.
        options.threading.private_threadpool_size = _threads() + 1
        return options


def _threads() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or len(allowed_cores())


def _weight_for(target: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Keras would spread a weight per row along the last axis of a loss per pixel or token."""
    rank = target.shape.rank or 1
    per_row = rank == 2 and (target.dtype.is_floating or target.shape[1] == 1)
    return weight if per_row else _widened(weight, rank)


def _widened(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    return tensor[(..., *[None] * (rank - tensor.shape.rank))]


def _apply(maps: tuple[tuple[Callable[..., Batch], bool], ...], batch: Batch) -> Batch:
    seeds = batch.pop(_SEEDS, None)
    own = {"index": batch["index"], "valid": batch["valid"]}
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


def select(batch: Batch, fields: Fields) -> Any:
    if not isinstance(fields, str):
        return {name: select(batch, name) for name in fields}
    if fields not in batch:
        raise UsageError(f"Batches have no field {fields!r}; they have {', '.join(sorted(batch))}.")
    return batch[fields]


def check_divides(global_batch_size: int, world: World) -> None:
    if global_batch_size % world.size:
        above = -(-global_batch_size // world.size) * world.size
        raise UsageError(
            f"A global batch of {global_batch_size} can't be divided among {world.size} ranks. "
            f"Use a multiple of {world.size}, such as {above}, or another number of ranks."
        )


def check_fields(names: Mapping[str, object], origin: str, also: tuple[str, ...] = ()) -> None:
    """Refuses users' fields that a batch's own would silently replace."""
    for name in _OWN + also:
        if name in names:
            raise UsageError(f"Every batch has its own {name!r}. Rename that field in {origin}.")
