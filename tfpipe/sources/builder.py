"""`from_source`: anything with `__len__` and `__getitem__`, or a `tfpipe.Source`."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError, check_int, check_not_a_path
from tfpipe.pipeline import Pipeline
from tfpipe.plan import Plan, sampling
from tfpipe.source import Source
from tfpipe.sources import arrays, fields, samples
from tfpipe.sources.batching import Collate
from tfpipe.sources.custom import CustomSource
from tfpipe.sources.dataset import DatasetSource
from tfpipe.storage.retries import retrying
from tfpipe.world import World, current_world


def from_source(
    source: Any,
    workers: int = 0,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    threads: bool = False,
    spec: fields.Spec = None,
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

    `global_batch_size`, `seed`, `shuffle`, `remainder` and `world` are as for every builder.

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
    check_not_a_path("from_source", source)
    fields.check_options(world, spec, collate)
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

    ours: Source
    if isinstance(source, Source):
        if workers or spec or collate:
            raise UsageError("A tfpipe.Source reads by itself: drop workers, spec and collate.")
        ours = CustomSource(source)
    elif table is not None and not collate and table.is_flat():
        ours = arrays.ArraySource(table, spec)
    else:
        ours = DatasetSource(source if table is None else table, workers, threads, spec, collate)
    known = {**(ours.columns if table is None else table.small_columns()), **(columns or {})}
    ours.columns = {name: _column(name, values, size) for name, values in known.items()}
    if (count := len(ours) // size) > 1:
        each = {samples.ITEM: np.arange(size), **ours.columns}
        ours.columns = {name: values.repeat(count, axis=0) for name, values in each.items()}
        rows = max(global_batch_size // world.size, 1)
        ours.rows_per_read = samples.whole_items(ours.rows_per_read, rows, count)
        sampler = None if sampler is None else samples.sampler_of_samples(sampler, plan, count)
        sizes = np.full(size, count)
        plan = samples.SamplePlan(len(ours), global_batch_size, seed, shuffle, sizes=sizes)
    if sampler is None:
        return Pipeline(replace(plan, remainder=remainder), world, ours)
    # `plan` keeps remainder="pad", since a sampler may draw a whole batch from fewer items.
    return Pipeline(sampling.sampled(plan, sampler, remainder), world, ours)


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
