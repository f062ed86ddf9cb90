"""`from_records`: TFRecord files in any order, each record once."""

from collections.abc import Mapping, Sequence

import numpy as np

from tfpipe.blocks import Arrays
from tfpipe.errors import DataError, UsageError, check_int
from tfpipe.parallel import staggered
from tfpipe.pipeline import Parser, Pipeline
from tfpipe.plan import RunPlan
from tfpipe.records import columns as record_columns
from tfpipe.records.files import Files, is_remote, list_shards
from tfpipe.records.index import open_shard
from tfpipe.records.raw import Parse
from tfpipe.records.source import RecordSource
from tfpipe.records.store import Store
from tfpipe.source import check_fields
from tfpipe.storage.cache import PathLike
from tfpipe.world import World, current_world

_BLOCK_BYTES = 2**25  # per read: fewer hand-overs between threads
_MAX_BLOCK = 16


def from_records(
    files: Files,
    parse: Parse = None,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    run_length: int = 1,
    parallel_reads: int = 2,
    cache_dir: PathLike | None = None,
    columns: Sequence[str] = (),
) -> Pipeline:
    """A pipeline over TFRecord files from any writer: plain, gzip or zlib.

    Args:
        files: A pattern, or a list of files and patterns.
        parse: A feature spec, which is parsed a batch at a time; or a function from one record
            to a dict of tensors. With None, batches hold the bytes as `record`.
        run_length: Read this many neighbouring records at once. 1 is a full permutation; more
            means fewer seeks and a coarser shuffle, and keeps that many batches per read.
        parallel_reads: Reads under way at once. Raise it where the storage is slow to answer.
        cache_dir: Where indexes and inflated copies go, in place of the user's cache.
        columns: Small features for `Pipeline.columns`, which reads them when it is first used.
    """
    if isinstance(parse, Mapping) and parse:
        renamed = {getattr(feature, "field", None) or name: 0 for name, feature in parse.items()}
        check_fields(renamed, "a parse function, in place of the feature spec")
    elif parse is not None and not callable(parse):
        raise UsageError(f"parse must be a feature spec, a function or None, not {parse!r}.")
    names = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"columns takes the names of features, not {columns!r}.")
    check_int("run_length", run_length)
    check_int("parallel_reads", parallel_reads)
    own_world = world or current_world()
    store = open_store(files, own_world, cache_dir)
    plan = RunPlan(len(store), global_batch_size, seed, shuffle, remainder, run_length)

    def read_columns() -> Arrays:
        return record_columns.read(store, names, own_world, cache_dir) if names else {}

    source = RecordSource(store, parse, parallel_reads, read_columns)
    rows = max(1, global_batch_size // own_world.size)
    runs = int(np.clip(_BLOCK_BYTES / (store.sizes.mean() * rows), 1, _MAX_BLOCK)) // run_length
    source.rows_per_read = max(runs, 1) * run_length * rows
    parser: Parser | None = None
    if callable(parse) or source.rest:
        from tfpipe.records.parse import GraphParser

        parser = GraphParser(parse if callable(parse) else source.rest)
    return Pipeline(plan, own_world, source, parser=parser)


def open_store(files: Files, world: World, cache_dir: PathLike | None = None) -> Store:
    names = list_shards(files)
    for name in filter(is_remote, names):
        raise UsageError(
            f"from_records seeks in local files, and {name} is remote. "
            "Copy the shards here, or use interleave_records."
        )
    store = Store(staggered(lambda some: [open_shard(n, cache_dir) for n in some], names, world))
    if not len(store):
        raise DataError(f"There are no records in {', '.join(names[:5])}. Write the files again.")
    return store
