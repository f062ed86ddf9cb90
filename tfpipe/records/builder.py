"""`from_records`: TFRecord files in any order, each record once."""

from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tfpipe import cache
from tfpipe.cache import PathLike
from tfpipe.errors import DataError, UsageError, check_int
from tfpipe.feed import Arrays
from tfpipe.parallel import ahead, staggered
from tfpipe.pipeline import Pipeline, Reader
from tfpipe.plan import Rows, RunPlan
from tfpipe.records.files import Files, is_remote, list_shards
from tfpipe.records.index import open_shard
from tfpipe.records.parse import Parse, check_parse, parse_batches
from tfpipe.records.raw import largest_raw, read_raw
from tfpipe.records.store import OpenStore, Store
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
    """
    check_parse(parse)
    check_int("run_length", run_length)
    check_int("parallel_reads", parallel_reads)
    world = world or current_world()
    store = open_store(files, world, cache_dir)
    plan = RunPlan(len(store), global_batch_size, seed, shuffle, remainder, run_length)

    spec = {"record": tf.TensorSpec((), tf.string)}
    direct = largest_raw(parse) if isinstance(parse, Mapping) else None
    if direct and isinstance(parse, Mapping):
        spec[direct[1].field or direct[0]] = tf.TensorSpec(direct[1].shape, direct[1].dtype)
        parse = {name: feature for name, feature in parse.items() if name != direct[0]}

    def read(planned: Iterator[Rows]) -> Generator[Arrays, None, None]:
        opened = OpenStore(store)

        def block(rows: Rows) -> Arrays:
            if direct:
                return read_raw(opened, rows.index, *direct)
            return {"record": np.array(opened.read(rows.index)[0], object)}

        with ThreadPoolExecutor(parallel_reads, "tfpipe-records") as pool:
            yield from ahead(pool, block, planned, parallel_reads + 1)

    batch_bytes = store.sizes.mean() * global_batch_size / world.size
    runs = int(np.clip(_BLOCK_BYTES / batch_bytes, 1, _MAX_BLOCK)) // run_length
    reader = Reader(
        read,
        spec,
        source=cache.digest([shard.digest for shard in store.shards]),
        block=max(runs, 1) * run_length,
        finish=lambda batches: parse_batches(batches, parse, store.locate),
    )
    return Pipeline(plan, world, reader)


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
