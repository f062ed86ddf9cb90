"""`from_source`: anything with `__len__` and `__getitem__`, or a `tfpipe.Source`."""

import inspect
import itertools
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from tfpipe.arguments import check_int, check_not_a_path
from tfpipe.core.blocks import Block
from tfpipe.core.damage import first_sound, skip_log_for
from tfpipe.core.items import is_samples
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import Rows
from tfpipe.core.source import Source, rows_in_a_mebibyte
from tfpipe.distributed.world import World, current_world
from tfpipe.errors import DataError, UsageError
from tfpipe.parallel import threaded_map
from tfpipe.plan import sampling
from tfpipe.plan.order import Plan
from tfpipe.plan.randomness import AUGMENT, random_bits
from tfpipe.sources import arrays, batching, fetching, samples
from tfpipe.sources.batching import Batcher, Collate
from tfpipe.sources.custom import CustomSource
from tfpipe.sources.fetching import Fetcher, FetchTask
from tfpipe.storage import identity
from tfpipe.storage.faults import retrying


def from_source(
    source: Any,
    workers: int = 0,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    on_error: str = "raise",
    threads: bool = False,
    spec: batching.Spec = None,
    collate: Collate | None = None,
    sampler: Any = None,
    columns: Mapping[str, Any] | None = None,
) -> Pipeline:
    """Returns a pipeline over any object with `__len__` and `__getitem__`, such as a `Dataset`.

    `source` may also be an array, a dict or tuple of arrays, or a `tfpipe.Source`. An item that is
    a dict gives a field for each key, a tuple or a list of arrays gives `x` and `y`, and a single
    value gives `x`. An item that is a list of dicts gives an example for each dict.

    The global random generators of Python, NumPy and PyTorch, and those that the dataset and its
    transforms hold, are seeded for each item and epoch.

    `global_batch_size`, `seed`, `shuffle`, `remainder`, `world` and `on_error` are as for every
    builder.

    - `workers`: The number of processes that fetch items ahead. With 0, items are fetched when they
      are needed.
    - `threads`: Makes the workers threads. They share the generators, so nothing is seeded.
    - `spec`: For any field, a `tfpipe.Field` or `tf.TensorSpec` with the shape and type of one
      item's value. By default, the first item decides.
    - `collate`: A function that makes a batch from a list of items, such as `tfpipe.sources.pad`.
    - `sampler`: Draws each epoch's items. It takes the same values as `Pipeline.sample`.
    - `columns`: `{name: a value for each item}`, for `select` and `split`.

    It raises `UsageError` for wrong arguments, and `DataError` for an empty source. An item that
    fails to load, or doesn't fit the fields, raises `DataError` when it is read.
    """
    check_int("workers", workers, 0)
    check_int("global_batch_size", global_batch_size)
    skip_log = skip_log_for(on_error)
    check_not_a_path("from_source", source)
    batching.check_options(world, spec, collate)
    if not isinstance(threads, Integral | np.bool_ | None):
        raise UsageError(f"threads is True or False, not {threads!r:.100}.")
    if not isinstance(columns, Mapping | None):
        raise UsageError(f"columns is a dict with a value for each item, not {columns!r:.100}.")
    if inspect.isfunction(sampler):
        try:
            inspect.signature(sampler).bind(0)
        except TypeError as error:
            raise UsageError(f"A sampler function takes the epoch alone ({error}).") from error
    world = world or current_world()
    is_plain = not isinstance(source, Source | type)
    table = arrays.as_table(source) if is_plain else None
    size = _length(source if table is None else table)
    plan = Plan(size, global_batch_size, seed, shuffle)

    checked: Source
    if isinstance(source, Source):
        if workers or spec or collate:
            raise UsageError("A tfpipe.Source reads by itself: drop workers, spec and collate.")
        checked = CustomSource(source, bool(skip_log))
    elif table is not None and not collate and table.is_flat():
        checked = arrays.ArraySource(table, spec)
    else:
        dataset = source if table is None else table
        checked = DatasetSource(dataset, workers, threads, spec, collate, bool(skip_log))
    known = {**(checked.columns if table is None else table.small_columns()), **(columns or {})}
    checked.columns = {name: _column(name, values, size) for name, values in known.items()}
    count = len(checked) // size
    if count > 1:
        of_items = {samples.ITEM: np.arange(size), **checked.columns}
        checked.columns = {name: values.repeat(count, axis=0) for name, values in of_items.items()}
        rows = max(global_batch_size // world.size, 1)
        checked.rows_per_read = samples.whole_items(checked.rows_per_read, rows, count)
        if sampler is None:
            sampler = None
        else:
            sampler = samples.sampler_of_samples(sampler, plan, count)
        sizes = np.full(size, count)
        plan = samples.SamplePlan(len(checked), global_batch_size, seed, shuffle, sizes=sizes)
    if sampler is None:
        return Pipeline(replace(plan, remainder=remainder), world, checked, skip_log=skip_log)
    # `plan` keeps remainder="pad", since a sampler may draw a whole batch from fewer items.
    return Pipeline(sampling.sampled(plan, sampler, remainder), world, checked, skip_log=skip_log)


def _length(source: Any) -> int:
    if isinstance(source, type):
        raise UsageError(f"Pass an instance, as in {source.__name__}(...), and not the class.")
    if hasattr(source, "iloc"):
        raise UsageError("A data frame's [0] is no row. Pass dict(frame), which is its columns.")
    if any((k.__module__[:7], k.__name__) == ("torchio", "Queue") for k in type(source).__mro__):
        raise UsageError(
            "TorchIO's Queue ignores which item is asked for, so patches would be lost and "
            "repeated. Use from_patches, or return a scan's patches as a list."
        )
    # PyTorch's IterableDataset inherits a `__getitem__` that only raises.
    inherited = getattr(getattr(source, "__getitem__", None), "__qualname__", "")
    is_stream = inherited == "Dataset.__getitem__" and any(
        kind.__name__ == "IterableDataset" for kind in type(source).__mro__
    )
    readable = isinstance(source, Source) or (hasattr(source, "__getitem__") and not is_stream)
    if not (readable and hasattr(source, "__len__")):
        raise UsageError(
            f"A source needs __len__ and __getitem__, and a {type(source).__name__} lacks one. "
            "For a stream, use from_iterable."
        )
    try:
        size = retrying("the source's length", lambda: len(source))
    except TypeError as error:
        raise UsageError(f"The source has no length: {error}.") from error
    if not size:
        raise DataError("The source is empty.")
    return size


def _column(name: str, values: Any, size: int) -> np.ndarray:
    if not isinstance(name, str):
        raise UsageError(f"A column's name is text, not {name!r}.")
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The column {name!r} must have values of one shape.") from error
    if array.shape[:1] != (size,):
        raise UsageError(
            f"The column {name!r} has the shape {array.shape}, and there are {size:,} items."
        )
    return array


class DatasetSource(Source):
    """Reads a dataset in which each item is one example, or a list of `count` examples."""

    def __init__(
        self,
        dataset: Any,
        workers: int,
        threads: bool,
        spec: batching.Spec,
        collate: Collate | None,
        skips: bool,
    ) -> None:
        self.workers = workers
        self.threads = threads
        fetcher = Fetcher(dataset, Batcher(collate))
        with fetcher.temporary_seed(0, 0):
            numbers = range(retrying("the source", lambda: len(dataset)))
            number, first = first_sound(lambda n: (n, fetcher.probe(n)), numbers, skips)
            if threads and workers > 1 and fetcher.refills(number):
                raise UsageError(
                    "The source fills one array for all its items, so threads would mix them up. "
                    "Leave out threads=True."
                )
            if is_samples(first) and samples.takes_samples(collate):
                first, fetcher.samples = first[0], len(first)
            fetcher.batcher = batching.batcher_for(first, collate, spec)
        seeded = not (threads and workers)
        self.fetcher = replace(fetcher, seeded=seeded, draws=seeded and fetcher.draws)
        if workers and not threads:
            fetching.pickled(self.fetcher)  # to fail now, and not inside the graph
        self.fields = fetcher.batcher.fields
        self.count = fetcher.samples or 1
        self.size = len(numbers) * self.count
        several = [self.count] * (self.count > 1)
        self.identity = identity.digest(batching.dataset_identity(dataset, self.fields) + several)
        self.rows_per_read = rows_in_a_mebibyte(self.fields, 1024)
        # Without workers, the items draw from the same global generators as the user's loop.
        self.background = workers > 0
        self.untried = ("source workers", "write_records")

    def __len__(self) -> int:
        return self.size

    def groups(self) -> Mapping[str, np.ndarray]:
        if self.count == 1:
            return super().groups()
        return {f"item of {self.identity}": self.columns[samples.ITEM], **super().groups()}

    def facts(self) -> dict[str, object]:
        return self._samples

    @cached_property
    def _samples(self) -> dict[str, object]:
        """Digests of a few items, for the fingerprint.

        The dataset's own generators get a new seed for each reading, so the fields that they change
        are left out. Stored runs have no digest of those fields.
        """
        fetcher = replace(self.fetcher, seeded=True)
        readings = itertools.count()

        def read(number: int) -> Block:
            fetcher.salt = int(random_bits(np.array([next(readings)]), AUGMENT)[0])
            return fetcher(FetchTask([number], [0], [1], 0, unstacked=True))

        return batching.sample_digests(read, self.size)

    def locate(self, number: int) -> str:
        item, sample = divmod(number, self.count)
        if self.count > 1:
            return f"Sample {sample} of item {item}"
        return super().locate(number)

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        fetcher = replace(self.fetcher)
        tasks = map(self._task, requests)
        if not self.workers:
            return (fetcher(task) for task in tasks)
        if self.threads:
            return threaded_map(fetcher, tasks, self.workers, name="source")
        return fetching.fetch_in_processes(fetcher, tasks, self.workers)

    def _task(self, rows: Rows) -> FetchTask:
        seeds = samples.item_bits(rows, self.count)
        sizes = rows.sizes.tolist()
        return FetchTask(rows.index.tolist(), seeds.tolist(), sizes, rows.epoch, rows.unstacked)
