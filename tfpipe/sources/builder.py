"""`from_source`: anything with `__len__` and `__getitem__`, or a `tfpipe.Source`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError, check_int, check_not_a_path
from tfpipe.pipeline import Pipeline
from tfpipe.plan import Plan, sampling
from tfpipe.source import Source
from tfpipe.sources import arrays, fields
from tfpipe.sources.custom import CustomSource
from tfpipe.sources.dataset import DatasetSource
from tfpipe.sources.fetching import Collate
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
    """A pipeline over a PyTorch-style dataset, a list, an array, a dict or tuple of arrays, or a
    `tfpipe.Source`.

    Batches have an item's dict keys; a tuple gives `x` and `y`, and a single value `x`. The global
    generators of Python, NumPy and PyTorch are seeded for each item and epoch.

    Args:
        workers: Processes that fetch items ahead. With 0, they are fetched when they are needed.
        threads: Make the workers threads. They share the global generators, and don't seed them.
        spec: A `tfpipe.Field` or `tf.TensorSpec` for one item's value of any field. The default
            is the first item's.
        collate: Makes a batch from a list of items, as `sources.pad` does.
        sampler: As in `Pipeline.sample`.
        columns: `{name: a value for each item}`, for `select` and `split`.
    """
    check_int("workers", workers, 0)
    check_int("global_batch_size", global_batch_size)
    check_not_a_path("from_source", source)
    if not isinstance(columns, Mapping | None):
        raise UsageError(f"columns is a dict with a value for each item, not {columns!r:.100}.")
    world = world or current_world()
    table = None if isinstance(source, Source) else arrays.as_table(source)
    size = _length(source if table is None else table)
    plan = Plan(size, global_batch_size, seed, shuffle, remainder if sampler is None else "pad")

    ours: Source
    if isinstance(source, Source):
        if workers or spec or collate:
            raise UsageError("A tfpipe.Source reads by itself: drop workers, spec and collate.")
        ours = CustomSource(source)
    elif table is not None and not collate:
        ours = arrays.ArraySource(table, spec)
    else:
        ours = DatasetSource(source if table is None else table, workers, threads, spec, collate)
    known = {**(ours.columns if table is None else table.small_columns()), **(columns or {})}
    ours.columns = {name: _column(name, values, size) for name, values in known.items()}
    if sampler is not None:  # which may draw a whole batch from fewer items
        plan = sampling.sampled(plan, sampler, remainder)
    return Pipeline(plan, world, ours)


def _length(source: Any) -> int:
    readable = isinstance(source, Source) or hasattr(source, "__getitem__")
    if not (readable and hasattr(source, "__len__")):
        raise UsageError("A source needs __len__ and __getitem__. For a stream, use from_iterable.")
    if not (size := len(source)):
        raise DataError("The source is empty.")
    return size


def _column(name: str, values: Any, size: int) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UsageError(f"The column {name!r} must have values of one shape.") from error
    if array.shape[:1] != (size,):
        raise UsageError(
            f"The column {name!r} has the shape {array.shape}, and there are {size:,} items."
        )
    return array
