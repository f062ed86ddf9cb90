"""`from_source`: anything with `__len__` and `__getitem__`."""

import zlib
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tfpipe import cache
from tfpipe.errors import DataError, UsageError, check_int
from tfpipe.feed import Arrays
from tfpipe.parallel import ahead
from tfpipe.pipeline import Pipeline, Reader
from tfpipe.plan import Plan, Rows
from tfpipe.sources import fields, items, sampling, seeding
from tfpipe.sources import workers as processes
from tfpipe.sources.fetching import Batcher, Collate, Fetcher, failure
from tfpipe.sources.items import Kind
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
) -> Pipeline:
    """A pipeline over a PyTorch-style dataset, a list, an array, or a dict or tuple of arrays.

    Batches have an item's dict keys; a tuple gives `x` and `y`, and a single value `x`. The global
    generators of Python, NumPy and PyTorch are seeded for each item and epoch.

    Args:
        workers: Processes that fetch items. With 0, a thread of this process does.
        threads: Make the workers threads. They share the global generators, and don't seed them.
        spec: A `tf.TensorSpec` for one item's value of any field. The default is the first item's.
        collate: Makes a batch from a list of items, as `sources.pad` does.
        sampler: The order: a PyTorch sampler, a list, a function of the epoch, or
            `sources.weighted`.
    """
    check_int("workers", workers, 0)
    world = world or current_world()
    arrays = _arrays(source)
    size = _length(source, arrays)
    common = global_batch_size, seed, shuffle, remainder
    plan = Plan(size, *common) if sampler is None else _sampled(sampler, size, common)
    rows = max(1, global_batch_size // world.size)

    if arrays:
        source = _Rows(arrays)
    fetcher = Fetcher(source, Batcher(None), rows, seeded=not (threads and workers))
    with seeding.borrowed(0):
        fetcher.batcher = fields.learn(fetcher.items([0], [0])[0], collate, spec)
    kinds, gathered = fetcher.batcher.kinds, arrays and not collate
    if workers and not (threads or gathered):
        processes.pickled(fetcher)  # to fail now, and not inside the graph

    def read(planned: Iterator[Rows]) -> Generator[Any, None, None]:
        if gathered:
            yield from (source.gather(block.index, kinds) for block in planned)
            return
        # Not `plan`: a prediction replaces it.
        tasks = ((b.index.tolist(), b.plan.bits(b).tolist()) for b in planned)
        if workers and not threads:
            yield from processes.fetch(fetcher, tasks, workers)
        elif workers:
            with ThreadPoolExecutor(workers, "tfpipe-source") as pool:
                yield from ahead(pool, lambda task: fetcher(*task), tasks, 2 * workers)
        else:
            yield from (fetcher(*task) for task in tasks)

    identity = [size, type(source).__name__, {name: str(kind) for name, kind in kinds.items()}]
    if gathered:
        sample = source.gather(np.linspace(0, size - 1, 4).astype(int), kinds).values()
        identity += [
            zlib.crc32(repr(a.tolist()).encode() if a.dtype == object else a.tobytes())
            for a in sample
        ]
    block = fields.steps_per_call(kinds, rows, 4096 if gathered else 1024)
    specs = fields.tensor_specs(kinds)
    reader = Reader(read, specs, cache.digest(identity), block, fields.nested, lists=bool(collate))
    return Pipeline(plan, world, reader)


def _sampled(sampler: Any, size: int, common: tuple[int, int, bool, str]) -> Plan:
    if isinstance(sampler, Iterator):
        raise UsageError("A sampler must give an order for each epoch, and an iterator gives one.")
    return sampling.SamplerPlan(
        len(sampling.draw(sampler, size, common[1], 0)), *common, size, sampler
    )


def _arrays(source: Any) -> dict[str, Any] | None:
    """The source's fields, if each is a column of all items."""
    if type(source).__name__ == "TensorDataset":
        source = tuple(source.tensors)

    def is_array(value: Any) -> bool:
        return hasattr(value, "dtype") and len(getattr(value, "shape", ())) > 0

    by_name = isinstance(source, Mapping) and all(isinstance(name, str) for name in source)
    by_place = isinstance(source, tuple) and any(map(is_array, source))
    if not (by_name or by_place or is_array(source)):
        return None
    columns = dict(items.leaves(source))
    for name, column in columns.items():
        if not hasattr(column, "__len__") or isinstance(column, str):
            raise UsageError(f"{name!r} must be an array or a list, with a value for each item.")
    # Tensors and pandas columns become NumPy's. HDF5 and the like stay on disk.
    return {
        n: np.asarray(c) if hasattr(c, "detach") or hasattr(c, "iloc") else c
        for n, c in columns.items()
    }


def _length(source: Any, arrays: dict[str, Any] | None) -> int:
    if arrays:
        lengths = {name: len(column) for name, column in arrays.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(f"The arrays must be equally long, and their lengths are {lengths}.")
    elif not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise UsageError("A source needs __len__ and __getitem__. For a stream, use from_iterable.")
    size = len(next(iter(arrays.values())) if arrays else source)
    if not size:
        raise DataError("The source is empty.")
    return size


class _Rows:
    def __init__(self, columns: dict[str, Any]) -> None:
        self.columns = columns

    def __getitem__(self, number: int) -> dict[str, Any]:
        return {name: column[number] for name, column in self.columns.items()}

    def gather(self, index: np.ndarray, kinds: dict[str, Kind]) -> Arrays:
        arrays = {}
        for name, column in self.columns.items():
            kind = kinds[name]
            if not hasattr(column, "dtype") or column.dtype == object:
                some = [{name: column[number]} for number in index.tolist()]
                arrays[name] = items.stack(some, {name: kind}, index.tolist())[name]
                continue
            if isinstance(column, np.ndarray):
                values = column[index]
            else:  # HDF5 takes only rising numbers
                distinct, back = np.unique(index, return_inverse=True)
                try:
                    values = np.asarray(column[distinct])[back]
                except Exception:
                    raise failure(f"Reading {name!r} failed at the items {distinct}") from None
            whole = Kind((len(index), *kind.shape), kind.dtype, kind.given)
            arrays[name] = items.fitted(values, whole, name, "A block of items")
        return arrays
