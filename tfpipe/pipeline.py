"""A source, a plan and a world: one rank's batches."""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from tfpipe import subsets
from tfpipe.blocks import Block, each_step
from tfpipe.errors import UsageError, check_int
from tfpipe.plan import FOREVER, Plan, Rows, sampling
from tfpipe.reader import Reader
from tfpipe.source import NESTING, Source, nested
from tfpipe.tables.columns import Columns
from tfpipe.world import World

if TYPE_CHECKING:
    import tensorflow as tf

Batch = dict[str, Any]
Fields = str | tuple[str, ...] | list[str]
Maps = tuple[tuple[Callable[..., Batch], bool], ...]  # each with whether it takes seeds
P = TypeVar("P", bound="Pipeline")


class Parser(Protocol):
    """A builder's own work in the graph, which comes before the user's maps."""

    def __call__(self, batches: "tf.data.Dataset", source: Source) -> "tf.data.Dataset": ...

    def describe(self) -> object:
        """A JSON value for the fingerprint."""


@dataclass(frozen=True, eq=False)
class Pipeline:
    """One rank's share of a data set. It is immutable: its methods return something new.

    A batch is a dict. It always has `index`, each example's number in the source, and `valid`,
    which is false on the repeats that fill an epoch's last batch.
    """

    plan: Plan
    world: World
    source: Source = field(repr=False)
    maps: Maps = field(default=(), repr=False)
    targets: tuple[Fields, Fields] | None = None
    parser: Parser | None = field(default=None, repr=False)
    selection: np.ndarray | None = field(default=None, repr=False)  # numbers in the source

    def __post_init__(self) -> None:
        check_divides(self.global_batch_size, self.world)
        if isinstance(self.source, Reader):
            object.__setattr__(self, "source", self.source.as_source(self.plan, self.batch_size))

    @property
    def num_examples(self) -> int:
        """In an epoch. After `sample` or `mix`, an example counts each time that it is drawn."""
        return self.plan.examples_per_epoch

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

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """What each label number stands for, if the builder knows. Pass it to the test set's."""
        return self.source.classes

    def examples_in(self, epoch: int, steps: range) -> int:
        """How many real rows all ranks have in those steps of an epoch."""
        return self.plan.examples_in(epoch, steps)

    @property
    def index(self) -> np.ndarray:
        """Each example's `index`, in the order of `columns` and of `predict`'s rows."""
        return np.arange(self.plan.size) if self.selection is None else self.selection.copy()

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        """`{name: array}`, with an entry for each example. The arrays are read-only."""
        return Columns(self._columns)

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        rows = slice(self.plan.size) if self.selection is None else self.selection
        columns = {name: values[rows] for name, values in self.source.columns.items()}
        for values in columns.values():
            values.flags.writeable = False
        return columns

    @property
    def fingerprint(self) -> dict[str, Any]:
        """All that decides the global batches, as JSON values. It is equal on all ranks."""
        return self._facts() | self.source.facts()

    def _facts(self) -> dict[str, Any]:
        """The part of the fingerprint that needs no reading."""
        count, fields = self.plan.num_examples, self.source.fields.items()
        facts = {
            "examples": "a stream" if count == FOREVER else int(count),
            "files or source": self.source.identity[:12],
            "fields": {name.replace(NESTING, "."): str(kind) for name, kind in fields},
            **self.plan.settings(),
            "maps": ["random_map" if random else "map" for _, random in self.maps],
            "targets": self.targets and [t if isinstance(t, str) else [*t] for t in self.targets],
        }
        if self.parser:
            facts["parse"] = self.parser.describe()
        if self.selection is not None:
            facts["selection"] = hashlib.sha256(self.selection.data).hexdigest()[:12]
        return facts

    def select(self: P, which: Any) -> P:
        """A pipeline of some examples, whose `index` stays the same.

        Args:
            which: A bool for each example, or their places in `columns`, in the order wanted.
        """
        positions = subsets.positions(which, self.plan.size)
        numbers = positions if self.selection is None else self.selection[positions]
        return replace(self, plan=self.plan.select(positions), selection=numbers)

    def split(
        self: P,
        folds: int | None = None,
        *,
        shares: Sequence[float] | None = None,
        by: Any = None,
        stratify: Any = None,
        seed: int = 0,
    ) -> list[Any]:
        """A `(rest, fold)` pair for each of `folds`, 5 by default; or a pipeline for each share.

        Args:
            by: A column's name, or a value for each example. Equal values stay together.
            stratify: Likewise, for classes, measurements or rows of 0/1 flags to spread evenly.
            seed: Decides the split. The pipeline's own seed plays no part.
        """
        size = self.plan.size
        groups = subsets.column("by", by, size, lambda: self.columns)
        labels = subsets.column("stratify", stratify, size, lambda: self.columns)
        part = subsets.parts(size, folds, shares, seed, groups, labels)
        numbers = range(part.max() + 1)
        if shares is not None:
            return [self.select(part == number) for number in numbers]
        return [(self.select(part != number), self.select(part == number)) for number in numbers]

    def sample(self: P, sampler: Any) -> P:
        """A pipeline whose epochs `sampler` draws. It replaces an earlier sampler or mix weights.

        Args:
            sampler: `sources.weighted`, `sources.balanced`, a PyTorch sampler, a list or a
                function of the epoch. Its numbers are places in `columns`.
        """
        return replace(self, plan=sampling.sampled(self.plan.base, sampler, self.plan.remainder))

    def map(self: P, fn: Callable[[Batch], Batch]) -> P:
        """Applies `fn` to whole batches. `index` and `valid` are kept whatever it returns."""
        return self._then(fn, random=False)

    def random_map(self: P, fn: Callable[[Batch, "tf.Tensor"], Batch]) -> P:
        """Like `map`, for `fn(batch, seeds)`; `seeds[row]` suits `tf.random.stateless_*`.

        A row's seed depends on the pipeline's seed, the epoch and the example, never on the rank.
        """
        return self._then(fn, random=True)

    def _then(self: P, fn: Callable[..., Batch], random: bool) -> P:
        if self.targets:
            raise UsageError("supervised() comes last: call map() and random_map() before it.")
        return replace(self, maps=(*self.maps, (fn, random)))

    def supervised(self: P, x: Fields, y: Fields) -> P:
        """Yields Keras's `(x, y, weight)`, with weight 0 on filler rows.

        A list of names gives a dict of those fields. A batch's own `sample_weight` field is
        multiplied in. Keras's `fit` and `evaluate` then leave the filler rows out.
        """
        from tfpipe.feed import keras_patches

        keras_patches.install()
        return replace(self, targets=(x, y))

    def epoch(self, epoch: int = 0) -> "tf.data.Dataset":
        """One epoch, as a dataset of known length."""
        check_int("epoch", epoch, 0)
        return self._dataset(range(epoch, epoch + 1), 0)

    def dataset(self, epochs: int | None = None, start_step: int = 0) -> "tf.data.Dataset":
        """Steps from `start_step` to the end of `epochs` epochs, both counted from the run's start.

        It has no end if `epochs` is None. Nothing before `start_step` is read.
        """
        return self._dataset(*_span(epochs, start_step))

    def batches(self, epochs: int | None = 1, start_step: int = 0) -> Iterator[Any]:
        """What `dataset` gives, as NumPy arrays. Text is bytes.

        TensorFlow is imported only for work in its graph: a map, `supervised` or a feature spec.
        """
        span = _span(epochs, start_step)
        if self.parser or self.maps or self.targets:
            from tfpipe.feed import datasets

            return datasets.as_numpy(self._dataset(*span))
        return self._steps(*span)

    def _steps(self, epochs: range, skip: int) -> Generator[Batch, None, None]:
        flat = not any(NESTING in name for name in self.source.fields)
        with closing(self._blocks(epochs, skip)) as blocks:
            for rows, block in blocks:
                steps = each_step({**block, "index": rows.index, "valid": rows.valid}, rows.sizes)
                yield from steps if flat else map(nested, steps)

    def _dataset(self, epochs: range, skip: int) -> "tf.data.Dataset":
        from tfpipe.feed import datasets

        return datasets.build(self, epochs, skip)

    @property
    def _steps_per_read(self) -> int:
        return max(1, self.source.rows_per_read // self.batch_size)

    def _blocks(self, epochs: range, skip: int) -> Generator[tuple[Rows, Block], None, None]:
        planned = self.plan.rows(self.world, epochs, skip, self._steps_per_read, self.selection)
        with closing(planned):
            # Where reads wait for storage, the first step must not wait for its whole block.
            first = itertools.islice(planned, 1 if self.source.paces else 0)
            parts = [part for rows in first for part in rows.split()]
            yield from answered(self.source, itertools.chain(parts, planned))


def answered(source: Source, requests: Iterator[Rows]) -> Generator[tuple[Rows, Block], None, None]:
    """Each request with what the source read for it. The source may take requests early."""
    waiting: deque[Rows] = deque()

    def noted() -> Iterator[Rows]:
        for rows in requests:
            waiting.append(rows)
            yield rows

    with closing(source.read(noted())) as blocks:
        for block in blocks:
            yield waiting.popleft(), block


def _span(epochs: int | None, start_step: int) -> tuple[range, int]:
    check_int("start_step", start_step, 0)
    if epochs is not None:
        check_int("epochs", epochs, 0)
    return range(FOREVER if epochs is None else epochs), int(start_step)


def pick(batch: Batch, fields: Fields) -> Any:
    if not isinstance(fields, str):
        return {name: pick(batch, name) for name in fields}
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
