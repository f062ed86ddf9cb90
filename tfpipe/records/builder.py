"""`from_records`: TFRecord files in any order, each record once."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tfpipe.blocks import Arrays
from tfpipe.errors import DataError, UsageError, check_int
from tfpipe.pipeline import Parser, Pipeline
from tfpipe.plan import RunPlan
from tfpipe.records import columns as record_columns
from tfpipe.records import schema
from tfpipe.records.copies import Stage
from tfpipe.records.files import Files, list_shards
from tfpipe.records.indexing import open_shards
from tfpipe.records.raw import Parse
from tfpipe.records.source import RecordSource
from tfpipe.records.store import Store
from tfpipe.source import check_fields
from tfpipe.storage import PathLike
from tfpipe.world import World, current_world

_BLOCK_BYTES = 2**25  # in a request; large ones mean fewer hand-overs between threads
_MAX_BLOCK = 16  # steps in a request


def from_records(
    files: Files,
    parse: Parse | Literal["auto"] = None,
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
    stage: PathLike | None = None,
) -> Pipeline:
    """Returns a pipeline over TFRecord files from any writer: plain, gzip or zlib.

    `files` is a pattern, or a list of files and patterns. Each is a path, or an `s3://`, `gs://` or
    `az://` URL. `parse` decides the batches' fields:

    - None gives each record's bytes, as the field `record`.
    - "auto" gives the fields as they were written, and needs no TensorFlow.
    - A feature spec, as for `tf.io.parse_example`, gives its features. It may hold `RawFeature`s.
    - A function from one record to a dict of tensors gives that dict's entries. If it takes
      `(record, seed)`, it also gets a seed for `tf.random.stateless_*`.

    `global_batch_size`, `seed`, `shuffle`, `remainder` and `world` are as for every builder.

    - `run_length`: How many neighbouring records are read together. 1 shuffles fully. More means
      fewer seeks and a coarser shuffle, and each read holds that many batches in memory.
    - `parallel_reads`: The least number of reads under way at once. Slow storage gets more.
    - `cache_dir`: The folder for indexes and decompressed copies, in place of the user's cache.
    - `columns`: The names of small features for `Pipeline.columns`, which reads them on first use.
    - `stage`: A folder on the node's own disk. The shards are copied there in the background, and
      each is read there once it has arrived.

    It raises `UsageError` for wrong arguments, and `DataError` if files are missing, truncated or
    listed twice. A damaged record, or one that `parse` fails on, raises `DataError` when it is
    read.
    """
    auto = isinstance(parse, str) and parse == "auto"
    if isinstance(parse, Mapping) and parse:
        _check_spec(parse)
    elif not (auto or parse is None or callable(parse)):
        raise UsageError(
            f"parse must be a feature spec, a function, 'auto' or None, not {parse!r}."
        )
    names = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"columns takes the names of features, not {columns!r}.")
    check_int("run_length", run_length)
    check_int("parallel_reads", parallel_reads)
    own_world = world or current_world()
    found = list_shards(files)
    shards = open_shards(found, own_world, cache_dir)
    if not any(map(len, shards)):
        first = ", ".join(file.name for file in found[:5])
        raise DataError(f"There are no records in {first}. Write the files again.")
    digests = [shard.index.digest for shard in shards]
    copies = Stage([shard.file for shard in shards], digests, stage, own_world) if stage else None
    store = Store(shards, copies)
    plan = RunPlan(len(store), global_batch_size, seed, shuffle, remainder, run_length)
    spec = _check_spec(schema.of_shards(found, store)) if auto else parse

    def read_columns(names: Sequence[str]) -> Arrays:
        return record_columns.read(store, names, own_world, cache_dir) if names else {}

    source = RecordSource(store, spec, auto, parallel_reads, names, read_columns)
    rows = max(1, global_batch_size // own_world.size)
    runs = int(np.clip(_BLOCK_BYTES / (store.sizes.mean() * rows), 1, _MAX_BLOCK)) // run_length
    source.rows_per_read = max(runs, 1) * run_length * rows
    parser: Parser | None = None
    if callable(parse) or source.rest:
        from tfpipe.records.parse import GraphParser

        parser = GraphParser(parse if callable(parse) else source.rest)
    return Pipeline(plan, own_world, source, parser=parser)


def _check_spec(spec: Mapping[str, Any]) -> Mapping[str, Any]:
    renamed = {getattr(feature, "field", None) or name: 0 for name, feature in spec.items()}
    check_fields(renamed, "a parse function, in place of the feature spec")
    return spec
