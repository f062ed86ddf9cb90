"""A source, a plan and a world: one rank's batches."""

import hashlib
import pickle
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tfpipe.arguments import FieldNames, as_list, check_int
from tfpipe.console import note_idle_tasks
from tfpipe.core import subsets
from tfpipe.core.blocks import Batch, each_step, step_of_rows
from tfpipe.core.damage import SkipLog, first_sound
from tfpipe.core.reading import BlockReader, with_index_and_valid
from tfpipe.core.requests import Rows, UnsizedPlan, check_start, planned_requests
from tfpipe.core.source import NESTING, Parser, Source, nested
from tfpipe.core.steps import Preset
from tfpipe.core.supervision import NUMPY, Supervision, origin_for, spec_of
from tfpipe.distributed.world import World, check_not_one_of_several_workers
from tfpipe.errors import UsageError
from tfpipe.feed import gpus
from tfpipe.parallel import refusing_forks
from tfpipe.plan import sampling, splitting
from tfpipe.plan.order import FOREVER, Plan
from tfpipe.plan.packing import slots_of
from tfpipe.tables.classes import check_same_classes
from tfpipe.tables.columns import Columns, names_a_person

if TYPE_CHECKING:
    import tensorflow as tf

    from tfpipe.core.graph import GraphWork


MapFunctions = tuple[
    tuple[Callable[..., Batch], bool], ...
]  # each function, and whether it takes seeds
P = TypeVar("P", bound="Pipeline")

_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class Pipeline:
    """One rank's share of a data set. Builders such as `from_records` return one.

    A pipeline is immutable: its methods return something new. A batch is a dict of fields. It
    always has `index`, each example's number in the source, and `valid`, which is false on the
    filler rows that complete an epoch's last batch or stand for a skipped example. `world` says
    whose share this is.

    Iterating over bad data raises `DataError`. A stream has no length, so its `index`, `columns`,
    `select`, `split` and `sample` raise `UsageError`.
    """

    plan: Plan
    world: World
    source: Source = field(repr=False)
    maps: MapFunctions = field(default=(), repr=False)
    targets: tuple[FieldNames, FieldNames] | None = None
    parser: Parser | None = field(default=None, repr=False)
    selection: np.ndarray | None = field(default=None, repr=False)  # numbers in the source
    draws_places: bool = field(default=False, repr=False)  # as the source of patches does
    left_out: np.ndarray | None = field(default=None, repr=False)  # the indexes of `without`
    skip_log: SkipLog | None = field(default=None, repr=False)  # None if damage is raised

    def __post_init__(self) -> None:
        check_divides(self.global_batch_size, self.world)
        if self.world.size == 1:
            note_idle_tasks()

    def __getstate__(self) -> bytes:
        """With cloudpickle, since maps, steps and tokenizers are often lambdas."""
        import cloudpickle

        return cloudpickle.dumps({part.name: getattr(self, part.name) for part in fields(self)})

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    @property
    def num_examples(self) -> int:
        """The examples in an epoch, over all ranks, before `remainder="drop"` leaves any out.

        After `sample` or `mix`, an example counts each time that it is drawn.
        """
        return self.plan.examples_per_epoch

    @property
    def steps_per_epoch(self) -> int:
        """The steps in an epoch, which are the same on every rank."""
        return self.plan.steps_per_epoch

    @property
    def global_batch_size(self) -> int:
        """The rows of a step, over all ranks."""
        return self.plan.global_batch_size

    @property
    def batch_size(self) -> int:
        """The rows of a step on this rank."""
        return self.global_batch_size // self.world.size

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """What each label number stands for, or None if the builder doesn't know.

        Pass it as `classes=` to the builder of a test set, so that both number their labels alike.
        """
        return self.source.classes

    def check_classes(self, trained: "Pipeline | Sequence[Any] | None") -> None:
        """Raises `UsageError` unless a label's number means here what it does in `trained`.

        `trained` is the training set, or its `classes`, which you may have saved with the model.
        """
        if isinstance(trained, Pipeline):
            trained = trained.classes
        check_same_classes(as_list(trained), self.classes)

    def examples_in(self, epoch: int, steps: range) -> int:
        """Returns how many examples all ranks have in those `steps` of an epoch, without filler.

        `steps` is a range of consecutive steps, counted from the epoch's start.
        """
        return self.plan.examples_in(epoch, steps)

    @property
    def index(self) -> np.ndarray:
        """Each example's `index`, in the order of `columns` and of `predict`'s rows."""
        if self.selection is None:
            return np.arange(self.plan.size)
        return self.selection.copy()

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        """Facts about the examples, as `{name: array}` with an entry for each example.

        The arrays are read-only. A name is also found in another case or spacing, and an unknown
        one raises `KeyError`.
        """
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
        """All that decides the global batches, as a dict of JSON values.

        It is equal on all ranks. It has the settings of tfpipe's own transforms. It names or counts
        your functions, but doesn't cover what they compute.
        """
        return self._facts() | self.source.facts()

    def _facts(self) -> dict[str, Any]:
        """The part of the fingerprint that needs no reading."""
        # Users store fingerprints and compare them later, so no key or value here may change.
        is_stream = isinstance(self.plan, UnsizedPlan)
        kinds = self.source.fields.items()
        facts = {
            "examples": "a stream" if is_stream else int(self.plan.num_examples),
            "files or source": self.source.identity[:12],
            "fields": {name.replace(NESTING, "."): str(kind) for name, kind in kinds},
            **self.plan.settings(),
            "maps": ["random_map" if random else "map" for _, random in self.maps],
            "targets": self.targets and [t if isinstance(t, str) else [*t] for t in self.targets],
        }
        transforms = self.source.transform_settings()
        if transforms:
            facts["transforms"] = transforms
        if self._repeats_draws:
            facts["places"] = "the same in every epoch"
        if self.parser:
            facts["parse"] = self.parser.describe()
        if self.selection is not None:
            facts["selection"] = hashlib.sha256(self.selection.data).hexdigest()[:12]
        if self.left_out is not None:
            facts["without"] = hashlib.sha256(self.left_out.data).hexdigest()[:12]
        return facts

    def _shared_facts(self) -> dict[str, Any]:
        """What the ranks compare before they work together."""
        return self._facts() | self.source.checked_among_ranks()

    @property
    def skipped(self) -> dict[int, str]:
        """The problem of each damaged example that this rank has skipped so far, by its `index`."""
        return dict(self.skip_log.problems) if self.skip_log else {}

    def without(self: P, indexes: Any) -> P:
        """Returns a pipeline in which the rows of those examples are filler, with `valid` false.

        The steps and all other rows stay as they are, so a run resumes with it. The examples are no
        longer read. `indexes` lists values of the batches' `index`, or is a bool for each example
        in `columns`. It raises `UsageError` for a number that the source doesn't have.
        """
        chosen = self._checked_indexes("without", indexes)
        if not chosen.size:
            return self
        if self.left_out is not None:
            chosen = np.union1d(self.left_out, chosen)
        return replace(self, left_out=chosen)

    def batch_at(self, step: int) -> Any:
        """Returns the batch that `batches` gives in that step, counted from the run's start."""
        check_int("step", step, 0)
        with closing(self._batches(None, step)) as batches:
            return next(batches)

    def steps_with(self, indexes: Any, epochs: int = 1) -> list[int]:
        """Returns the steps of the first `epochs` in which any rank has one of those examples.

        `indexes` is as in `without`. Nothing is read, so a stream raises `UsageError`.
        """
        check_int("epochs", epochs, 0)
        wanted = np.intersect1d(self.index, self._checked_indexes("steps_with", indexes))
        steps_per_read = max(1, _ROWS_AT_ONCE // self.global_batch_size)
        requests = planned_requests(
            self.plan, World(), range(epochs), 0, steps_per_read, self.selection
        )
        steps: list[int] = []
        first = 0
        for rows in requests:
            if rows.packs:
                is_wanted = np.isin(rows.packs.texts, wanted)
                has_one = np.logical_or.reduceat(is_wanted, rows.packs.bounds[:-1])
            else:
                has_one = np.isin(rows.index, wanted)
            step = first + step_of_rows(rows.sizes)
            steps += np.unique(step[has_one & rows.valid]).tolist()
            first += len(rows.sizes)
        return steps

    def _checked_indexes(self, method: str, indexes: Any) -> np.ndarray:
        size = FOREVER if isinstance(self.plan, UnsizedPlan) else len(self.source)
        return subsets.checked_indexes(method, indexes, size, lambda: self.index)

    def select(self: P, which: Any) -> P:
        """Returns a pipeline of some of the examples. Each keeps its `index`.

        `which` is a bool for each example, or a list of positions in `columns`, whose order is
        kept. It raises `UsageError` for an empty selection, a mask of the wrong length, or a
        position that is repeated or out of range.
        """
        positions = subsets.checked_positions(which, self.plan.size)
        if self.selection is None:
            numbers = positions
        else:
            numbers = self.selection[positions]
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
        """Divides the examples into folds or shares.

        With `folds`, which is 5 by default, it returns a `(rest, fold)` pair of pipelines for each
        fold. With `shares`, numbers that add up to 1, it returns a pipeline for each share.

        - `by`: a column's name, or a value for each example. Examples with equal values stay
          together, and an empty value raises `DataError`. By default, all that the source knows to
          belong together stays together: a person's examples, or an item's samples. A column such
          as `"patient"` does the same. `False` splits the examples singly.
        - `stratify`: a column's name, a list of names, or a value for each example. These classes,
          measurements or rows of 0/1 flags are spread evenly over the parts.
        - `seed`: decides the split. The pipeline's own seed doesn't.

        It raises `UsageError` for an unknown column, or if there are fewer groups than parts.
        """
        size = self.plan.size
        groups = self._groups(by)
        labels = subsets.checked_column("stratify", stratify, size, lambda: self.columns)
        part = subsets.assign_parts(size, folds, shares, seed, groups, labels)
        if labels is None:
            labels = self.columns.get("label", self.columns.get("y"))
        subsets.report_lacking_classes(part, groups, labels)
        numbers = range(part.max() + 1)
        if shares is not None:
            return [self.select(part == number) for number in numbers]
        return [(self.select(part != number), self.select(part == number)) for number in numbers]

    def _groups(self, by: Any) -> np.ndarray | None:
        """A value for each example, which is equal for those that `split` keeps together."""
        if by is False:
            return None
        size = self.plan.size
        given = [] if by is None else [by]
        if by is None or (isinstance(by, str) and names_a_person(by)):
            rows = slice(size) if self.selection is None else self.selection
            given += [np.asarray(values)[rows] for values in self.source.groups().values()]
        ties: list[Any] = [
            subsets.checked_column("by", values, size, lambda: self.columns) for values in given
        ]
        return splitting.connected_groups(ties) if ties else None

    def sample(self: P, sampler: Any) -> P:
        """Returns a pipeline whose epochs `sampler` draws, in place of any earlier sampler or mix.

        `sampler` is `sources.weighted(...)`, `sources.balanced(...)`, a PyTorch sampler, a list, or
        a function of the epoch. It gives positions in `columns`, and equally many in each epoch.

        It raises `UsageError` for any other `sampler`, and for packed texts. A position that is out
        of range, or an epoch of another length, raises `DataError`.
        """
        if slots_of(self.plan):
            raise UsageError(
                "Drawn texts would pack into another number of steps in each epoch. Sample without "
                "pack=, or weigh selections of the packed texts with tfpipe.mix."
            )
        return replace(self, plan=sampling.sampled(self.plan.base, sampler, self.plan.remainder))

    def transform(
        self: P,
        *steps: Any,
        workers: int = 0,
        images: FieldNames | None = None,
        masks: FieldNames | None = None,
    ) -> P:
        """Returns a pipeline in which each example goes through `steps`, in order.

        A step is one of `tfpipe.transforms`, or a function `step(example, rng)` that returns the
        changed dict of NumPy arrays. Its draws depend on the seed, the epoch and the example, never
        on the rank. Examples may differ in size before the steps, and must agree after them. For
        slices of scans, a function that has a parameter `scans` also gets the patient's scans.

        - `workers`: The number of processes that run the steps, for functions that hold the GIL or
          use global generators. With 0, the steps run on a thread for each of the rank's cores.
        - `images`, `masks`: The fields of each kind, where their names and types don't tell. With
          both given, all other fields stay as they are.

        It raises `UsageError` for a wrong step, for fields that the steps can't work on, and after
        `map` or `supervised`. A step that fails raises `DataError`, which names the example.
        """
        from tfpipe.core.functions import as_step
        from tfpipe.core.transformed import Transform, TransformedSource

        check_int("workers", workers, 0)
        if self.maps or self.targets:
            raise UsageError("Call transform() before map(), random_map() and supervised().")
        if not steps:
            return self
        transform = Transform(
            list(map(as_step, steps)),
            int(workers),
            None if images is None else as_list(images),
            None if masks is None else as_list(masks),
        )
        source = self.source
        if self.parser:
            from tfpipe.core.mapped import MappedSource

            source = MappedSource(self._work)
        elif isinstance(source, TransformedSource):
            transform = source.transform.then(transform)
            source = source.inner
        transformed = first_sound(
            partial(TransformedSource, source, transform),
            _when_asked(self._reader.spares()),
            skips=bool(self.skip_log),
        )
        return replace(self, source=transformed, parser=None)

    def map(self: P, fn: Callable[[Batch], Batch]) -> P:
        """Returns a pipeline that replaces each batch with `fn(batch)`, in TensorFlow's graph.

        `fn` takes and returns a dict of tensors. The fields `index` and `valid` are kept whatever
        it returns. After `supervised`, this raises `UsageError`. So does making a dataset, if `fn`
        draws random numbers: use `random_map` for that.
        """
        return self._with_map(fn, random=False)

    def random_map(self: P, fn: Callable[[Batch, "tf.Tensor"], Batch]) -> P:
        """Like `map`, for `fn(batch, seeds)`. `seeds[row]` is a seed for `tf.random.stateless_*`.

        A row's seed depends on the pipeline's seed, the epoch and the example, never on the rank.
        """
        if isinstance(fn, Preset) and not (self.maps or self.targets):
            steps = fn.steps_for(self.source)
            if steps is not None:
                return self.transform(*steps)
        return self._with_map(fn, random=True)

    def _with_map(self: P, fn: Callable[..., Batch], random: bool) -> P:
        if self.targets:
            raise UsageError("supervised() comes last: call map() and random_map() before it.")
        return replace(self, maps=(*self.maps, (fn, random)))

    def supervised(self: P, x: FieldNames, y: FieldNames) -> P:
        """Returns a pipeline of Keras's `(x, y, weight)` tuples. Call it after the maps.

        `x` and `y` each name a field, and a list of names gives a dict of those fields. A real
        row's weight is 1, or its `sample_weight` field. Filler rows have the weight 0, and Keras's
        `fit` and `evaluate` leave them out. An unknown name raises `UsageError` when a dataset is
        made.
        """
        _patch_keras_if_loaded()
        return replace(self, targets=(x, y))

    def epoch(self, epoch: int = 0) -> "tf.data.Dataset":
        """Returns one epoch, counted from 0, as a `tf.data.Dataset` of known length."""
        check_int("epoch", epoch, 0)
        return self._dataset(range(epoch, epoch + 1), 0)

    def dataset(self, epochs: int | None = None, start_step: int = 0) -> "tf.data.Dataset":
        """Returns a `tf.data.Dataset` from `start_step` to the end of `epochs` epochs.

        Both count from the run's start, so a resumed run passes the same `epochs`. If `epochs` is
        None, the dataset has no end. Only a stream reads the steps before `start_step`. A
        `start_step` past the end raises `UsageError`.
        """
        return self._dataset(*self._epochs_and_skip(epochs, start_step))

    def batches(self, epochs: int | None = 1, start_step: int = 0) -> Iterator[Any]:
        """Returns an iterator over the batches of `dataset`, as NumPy arrays. Text is bytes.

        TensorFlow is imported only for work in its graph: a map, a parse function, or a spec with
        TensorFlow's features.
        """
        check_not_one_of_several_workers(self.world)
        return self._batches(epochs, start_step)

    def _batches(self, epochs: int | None, start_step: int) -> Generator[Any, None, None]:
        span = self._epochs_and_skip(epochs, start_step)
        if self.parser or self.maps:
            from tfpipe.feed import datasets

            gpus.take_only_what_is_used()
            return datasets.as_numpy(self._dataset(*span))
        steps = self._steps(*span)
        if self.targets:
            supervision = Supervision(self.source, spec_of(self.source), *self.targets)
            return refusing_forks(self._as_tuples(steps, supervision))
        return refusing_forks(steps)

    def _epochs_and_skip(self, epochs: int | None, start_step: int) -> tuple[range, int]:
        """The epochs to go through, and the number of steps to skip at their start."""
        check_int("start_step", start_step, 0)
        if epochs is None:
            return range(FOREVER), int(start_step)
        check_int("epochs", epochs, 0)
        if start_step and not isinstance(self.plan, UnsizedPlan):
            check_start(start_step, epochs * self.plan.steps_per_epoch)
        return range(epochs), int(start_step)

    def _steps(self, epochs: range, skip: int) -> Generator[Batch, None, None]:
        is_nested = any(NESTING in name for name in self.source.fields)
        reader = self._reader
        with closing(reader.read(epochs, skip, reader.steps_per_read)) as reads:
            for rows, block in reads:
                steps = each_step(with_index_and_valid(rows, block), rows.sizes)
                yield from map(nested, steps) if is_nested else steps

    def _as_tuples(
        self, steps: Generator[Batch, None, None], supervision: Supervision
    ) -> Generator[tuple[Any, Any, Any], None, None]:
        origin = origin_for(self._reader, supervision, {}, is_mapped=False)
        _patch_keras_if_loaded()
        with closing(steps):
            for batch in steps:
                as_tuple = supervision.as_tuple(batch, NUMPY)
                origin.note(as_tuple)
                yield as_tuple

    def _dataset(self, epochs: range, skip: int) -> "tf.data.Dataset":
        from tfpipe.core import graph

        if self.targets:
            from tfpipe.training import keras_patches

            keras_patches.install()
        facts = self._shared_facts()
        return graph.build_dataset(self._reader, self._work, self.targets, facts, epochs, skip)

    @property
    def _reader(self) -> BlockReader:
        return BlockReader(
            self.source,
            self.plan,
            self.world,
            self.selection,
            self._repeats_draws,
            self.left_out,
            self.skip_log,
        )

    @property
    def _work(self) -> "GraphWork":
        from tfpipe.core.graph import GraphWork

        return GraphWork(self.source, self.parser, self.maps)

    @property
    def _repeats_draws(self) -> bool:
        """Whether the source's own draws are the same in every epoch. A sampler's never are."""
        return self.draws_places and not self.plan.shuffle and self.plan.base is self.plan


def _patch_keras_if_loaded() -> None:
    if sys.modules.get("keras"):
        from tfpipe.training import keras_patches

        keras_patches.install()


def _when_asked(rows: Iterator[Rows]) -> Iterator[Callable[[], Rows]]:
    """Most steps are tried on zeros, so the plan shouldn't be laid out unless they ask."""
    yield partial(next, rows)
    for row in rows:
        yield partial(replace, row)


def check_divides(global_batch_size: int, world: World) -> None:
    if global_batch_size % world.size:
        above = -(-global_batch_size // world.size) * world.size
        raise UsageError(
            f"A global batch of {global_batch_size} can't be divided among {world.size} ranks. "
            f"Use a multiple of {world.size}, such as {above}, or another number of ranks."
        )
