"""`from_records`: TFRecord files in any order, each record once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tfpipe.arguments import as_list, check_int
from tfpipe.console import progress
from tfpipe.core.blocks import Arrays, Block
from tfpipe.core.damage import skip_log_for
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field, Parser, ThreadedSource
from tfpipe.distributed import shared_work
from tfpipe.distributed.world import World, current_world, own_cores
from tfpipe.errors import DataError, UsageError
from tfpipe.plan.order import RunPlan
from tfpipe.records import examples, features, schema, specs
from tfpipe.records.copies import Stage
from tfpipe.records.features import Feature, ParseOption, RawFeature
from tfpipe.records.files import ShardPatterns, list_shards
from tfpipe.records.image_feature import BLOCK_IMAGES, ImageFeature
from tfpipe.records.index import Shard, open_shards
from tfpipe.records.store import OpenRecords, RecordStore, all_records
from tfpipe.storage import PathLike, files, identity
from tfpipe.storage.cache import Cache
from tfpipe.storage.serialization import read_arrays, write_arrays
from tfpipe.tables.columns import names_a_person, person_columns

_BLOCK_BYTES = 2**25  # in a request; large ones mean fewer hand-overs between threads
_MAX_BLOCK = 16  # steps in a request


def from_records(
    files: ShardPatterns,
    parse: ParseOption | Literal["auto"] = None,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    on_error: str = "raise",
    run_length: int = 1,
    parallel_reads: int = 2,
    cache_dir: PathLike | None = None,
    columns: Sequence[str] = (),
    stage: PathLike | None = None,
    fields: Sequence[str] | None = None,
) -> Pipeline:
    """Returns a pipeline over TFRecord files from any writer: plain, gzip or zlib.

    `files` is a pattern, or a list of files and patterns. Each is a path, or an `s3://`, `gs://` or
    `az://` URL. `parse` decides the batches' fields:

    - None gives each record's bytes, as the field `record`.
    - "auto" gives the fields as they were written, and needs no TensorFlow. `fields` picks some.
    - A feature spec, as for `tf.io.parse_example`, gives its features. It may hold `RawFeature`s,
      `ImageFeature`s and `Field`s, which need no TensorFlow.
    - A function from one record to a dict of tensors gives that dict's entries. If it takes
      `(record, seed)`, it also gets a seed for `tf.random.stateless_*`.

    `global_batch_size`, `seed`, `shuffle`, `remainder`, `world` and `on_error` are as for every
    builder.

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
        specs.check_names(parse)
    elif not (auto or parse is None or callable(parse)):
        raise UsageError(
            f"parse must be a feature spec, a function, 'auto' or None, not {parse!r}."
        )
    picked = None if fields is None else as_list(fields)
    if picked is not None and not (auto and picked):
        raise UsageError("fields picks one or more of the features that 'auto' finds.")
    if isinstance(columns, str):
        names = [columns]
    else:
        names = list(dict.fromkeys(columns))
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"columns takes the names of features, not {columns!r}.")
    skip_log = skip_log_for(on_error)
    check_int("run_length", run_length)
    check_int("parallel_reads", parallel_reads)
    rank_world = world or current_world()
    shard_files = list_shards(files)
    shards = open_shards(shard_files, rank_world, cache_dir)
    if not any(map(len, shards)):
        first = ", ".join(file.name for file in shard_files[:5])
        raise DataError(f"There are no records in {first}. Write the files again.")
    digests = [shard.index.digest for shard in shards]
    staging = None
    if stage:
        staging = Stage([shard.file for shard in shards], digests, stage, rank_world)
    store = RecordStore(shards, staging)
    plan = RunPlan(len(store), global_batch_size, seed, shuffle, remainder, run_length)
    spec = specs.check_names(schema.of_shards(shard_files, store, picked)) if auto else parse
    if isinstance(spec, Mapping):
        _check_lists_exist(spec, store)

    def read_columns(names: Sequence[str]) -> Arrays:
        if names:
            return read_columns_of(store, names, rank_world, cache_dir)
        return {}

    source = RecordSource(store, spec, auto and not picked, parallel_reads, names, read_columns)
    if source.spec.images:  # without a transform, these threads decode
        source.workers = max(parallel_reads, own_cores(rank_world))
    rows = max(1, global_batch_size // rank_world.size)
    steps = int(np.clip(_BLOCK_BYTES / (store.sizes.mean() * rows), 1, _MAX_BLOCK))
    if source.spec.images:
        steps = min(steps, max(1, BLOCK_IMAGES // rows))
    source.rows_per_read = plan.steps_in_whole_runs(steps) * rows
    untried = {
        "stage": not stage,
        "run_length": run_length < 16,
        "spec": callable(parse),
        "write_records": callable(parse) or parse is None,
    }
    source.untried = [remedy for remedy, applies in untried.items() if applies]
    parser: Parser | None = None
    if callable(parse) or source.rest:
        from tfpipe.records.parse import GraphParser

        parser = GraphParser(parse if callable(parse) else source.rest)
    return Pipeline(plan, rank_world, source, parser=parser, skip_log=skip_log)


def _check_lists_exist(spec: Mapping[str, Any], store: RecordStore) -> None:
    """A list that a record lacks is empty, so a wrong name would otherwise go unnoticed."""
    lists = [name for name, f in spec.items() if isinstance(f, Field) and None in f.shape]
    if not lists:
        return
    present = set().union(*map(examples.feature_messages, schema.sample_of(store).values()))
    for name in lists:
        if name not in present:
            raise UsageError(
                f"No sampled record has {name!r}. They have {', '.join(sorted(present))}."
            )


class RecordSource(ThreadedSource):
    """Reads and parses the features that need no TensorFlow. The others stay in the field `record`.

    Attributes:
        parsed: The features that are parsed here.
        spec: Those, without `direct`.
        direct: The name of the one that goes from the file into the batch without a copy.
        rest: The remainder of the feature spec, which TensorFlow parses.
        complete: Whether the spec should name all of a record's features, as with "auto".
    """

    def __init__(
        self,
        store: RecordStore,
        spec: Any,
        complete: bool,
        workers: int,
        column_names: Sequence[str],
        read_columns: Callable[[Sequence[str]], Arrays],
    ) -> None:
        self.store = store
        self.complete = complete
        self.workers = workers
        self._column_names = column_names
        self._read_columns = read_columns
        self.identity = identity.digest([shard.index.digest for shard in store.shards])
        self.read_timings = [store.timings]
        named = spec if isinstance(spec, Mapping) else {}
        if specs.is_for_numpy(named):
            self.parsed = dict(specs.NumpySpec.of(named).stored)
        else:
            self.parsed = {name: f for name, f in named.items() if isinstance(f, Feature)}
        raw = {name: f for name, f in named.items() if isinstance(f, RawFeature)}
        self.direct = max(raw, key=lambda name: raw[name].nbytes, default=None)
        if self.direct is not None:
            self.parsed[self.direct] = specs.as_feature(self.direct, raw[self.direct])
        elif not specs.is_for_numpy(named):
            largest = features.largest(self.parsed)
            last = None if largest is None else self.parsed[largest]
            if last and not last.varies and last.dtype == last.stored_dtype:
                self.direct = largest
        self.spec = specs.NumpySpec(
            {name: feature for name, feature in self.parsed.items() if name != self.direct},
            {name: feature for name, feature in named.items() if isinstance(feature, ImageFeature)},
        )
        self.rest = {name: feature for name, feature in named.items() if name not in self.parsed}
        self._keeps_records = bool(self.rest or not named)
        self.fields = features.fields_of(self.parsed) | self.spec.fields
        if self._keeps_records:
            self.fields["record"] = Field((), object)

    def __len__(self) -> int:
        return len(self.store)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        columns = self._read_columns(self._column_names)
        fixed = {
            k: f for k, f in self.parsed.items() if f.encoding != "raw" and None not in f.shape
        }
        listed = {k: f for k, f in fixed.items() if k in columns}
        # Give a column the shape that its feature has in a batch, even if that is (1,).
        return columns | {k: columns[k].reshape(len(self), *f.shape) for k, f in listed.items()}

    def groups(self) -> Mapping[str, np.ndarray]:
        """The features that name a person, whether or not they are parsed or columns."""
        with closing(OpenRecords(self.store)) as opened:
            (first,) = opened.read(np.zeros(1, np.int64), 0)
        return person_columns(
            self._read_columns([*filter(names_a_person, examples.features(first))])
        )

    def locate(self, number: int) -> str:
        return self.store.locate(number)

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        def read_block(rows: Rows) -> Block:
            arrays: Arrays = {}
            if self.direct is None:
                records = opened.read(rows.index, rows.epoch)
            else:
                last = self.parsed[self.direct]
                records, arrays[last.field] = features.read_last(opened, rows, self.direct, last)
            if self.spec.stored or self.complete:
                parsed = self.spec.parse(
                    records,
                    lambda row: self.locate(rows.index[row]),
                    rows.sizes,
                    rows.unstacked,
                    self.complete,
                )
                arrays = parsed | arrays
            if not self._keeps_records:
                return arrays
            return {"record": np.array(records, object), **arrays}

        if self.store.stage:
            self.store.stage.start()
        with closing(OpenRecords(self.store)) as opened:
            yield read_block


MAX_COLUMN_BYTES = 1024  # of one record's value in a column
_COLUMN_REMEDY = "Name only small features that every record has, as `tfpipe inspect` shows them."


def read_columns_of(
    store: RecordStore, names: Sequence[str], world: World, cache_dir: PathLike | None
) -> Arrays:
    shards = [shard for shard in store.shards if len(shard)]
    key = [[shard.index.digest for shard in shards], names]
    sources = [files.absolute(shard.name) for shard in shards]
    entry = Cache.at(cache_dir).entry("record-columns-v2", key, sources)

    def of_part(part: Sequence[Shard]) -> Arrays:
        of_shards = []
        for shard in part:
            of_shards.append(_columns_of_shard(shard, names))
            advance(1)
        return _joined_columns(names, part, of_shards)

    def joined(of_parts: Iterator[Arrays]) -> Arrays:
        first_shards = [part[0] for part in shared_work.in_parts(shards, world)]
        return _joined_columns(names, first_shards, [list(part.values()) for part in of_parts])

    with progress("Reading columns", len(shards), "files") as advance:
        arrays = shared_work.divide_items(
            entry, shards, of_part, joined, write_arrays, read_arrays, world
        )
    named = zip(names, arrays.values(), strict=True)
    return {name: column[:, 0] if column.shape[1] == 1 else column for name, column in named}


def _joined_columns(
    names: Sequence[str], shards: Sequence[Shard], of_shards: list[list[np.ndarray]]
) -> Arrays:
    """Joins the columns that begin in each of `shards`. They are stored by number."""
    columns = []
    for name, parts in zip(names, zip(*of_shards, strict=True), strict=True):
        for shard, part in zip(shards, parts, strict=True):
            if (part.dtype.kind, part.shape[1:]) != (parts[0].dtype.kind, parts[0].shape[1:]):
                raise DataError(
                    f"The feature {name!r} has another type or length in {shard.name} than in "
                    f"{shards[0].name}. {_COLUMN_REMEDY}"
                )
        columns.append(np.concatenate(parts))
    return {str(number): column for number, column in enumerate(columns)}


def _columns_of_shard(shard: Shard, names: Sequence[str]) -> list[np.ndarray]:
    store = RecordStore([shard])
    first: dict[str, tuple[str, int]] = {}  # each feature's type and length
    rows: dict[str, list[Any]] = {name: [] for name in names}
    for number, record in enumerate(all_records(store)):
        features = examples.features(record)
        for name in names:
            if name not in features:
                raise DataError(f"{store.locate(number)} has no feature {name!r}. {_COLUMN_REMEDY}")
            kind, values = features[name]
            if kind == "bytes":
                size = sum(map(len, values))
            else:
                size = 4 * len(values)
            form = (kind, len(values))
            too_large = size > MAX_COLUMN_BYTES
            if too_large or first.setdefault(name, form) != form:
                if too_large:
                    fault = f"over {MAX_COLUMN_BYTES:,} bytes"
                else:
                    fault = "another type or length"
                raise DataError(
                    f"In {store.locate(number)}, {name!r} has {fault}. {_COLUMN_REMEDY}"
                )
            texts = (value.decode(errors="backslashreplace") for value in values)
            rows[name].append(list(texts if kind == "bytes" else values))
    types = {"bytes": str, "float": np.float32, "int64": np.int64}
    return [np.array(rows[name], types[first[name][0]]) for name in names]
