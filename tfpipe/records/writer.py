"""`write_records`: examples into TFRecord shards, with their index and schema."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tfpipe.arguments import check_int
from tfpipe.console import say
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.source import Source, all_sources
from tfpipe.distributed.group import Group, SocketGroup, connect
from tfpipe.distributed.world import World, current_world, own_cores
from tfpipe.errors import DataError, UsageError
from tfpipe.records import encoding, index, schema, shard_sets
from tfpipe.records.builder import RecordSource
from tfpipe.records.encoding import EncodedExample, Writable
from tfpipe.records.files import list_shards, shard_name
from tfpipe.records.index import set_file
from tfpipe.records.shard_sets import PlannedShard
from tfpipe.storage import PathLike, files, identity, writing

MAX_SHARDS = 99_999
_PUBLISHING = "publishing"  # a marker among the drafts: the old shards may already be deleted


def write_records(
    examples: Any,
    prefix: PathLike,
    *,
    shards: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    world: World | None = None,
) -> list[str]:
    """Writes examples to TFRecord shards, in their order, and returns the shards' names.

    The shards are named `PREFIX-00000-of-00008` and so on. `from_records(f"{prefix}-*", "auto")`
    gives the fields back. Repeating an interrupted call finishes it. Under a launcher, every rank
    must call it with the same examples, and the ranks divide the shards.

    - `examples`: A list, dataset or iterable of dicts of numbers, text and arrays; a dict of arrays
      or a DataFrame; or a pipeline.
    - `prefix`: A path, or a URL in a bucket, that ends in a name such as `train`.
    - `shards`: The number of shards, at most one for each example. By default, each has about 128
      MiB.
    - `workers`: How many shards a rank writes at once, on threads. The default is one for each core
      if the examples are in memory. Otherwise it is 1, since a dataset may not be thread-safe.
    - `overwrite`: Replaces other shards that have this prefix, once the new ones are written. It
      never replaces those that `examples` is read from.
    - `world`: The ranks that write. `tfpipe.World()` writes on this rank alone.

    It raises `DataError` if there are no examples, or if one can't be stored or differs from the
    others in its fields. It raises `UsageError` for wrong arguments, and if the prefix already
    holds other records.
    """
    for name, value in (("shards", shards), ("workers", workers)):
        check_int(name, 1 if value is None else value)
    if (shards or 0) > MAX_SHARDS:
        raise UsageError(f"shards must be at most {MAX_SHARDS:,}, not {shards:,}.")
    given = files.path_as_text(prefix)
    folder, name = os.path.split(given)
    if name in ("", ".", "..") or folder.endswith(":"):
        raise UsageError(f"The prefix must end in a name, like {given.rstrip('/')}/train.")
    world = world or current_world()
    prefix = files.absolute(given)
    drafts = os.path.join(os.path.dirname(prefix), f".writing-{name}")
    source = encoding.as_writable(examples)
    if overwrite and isinstance(examples, Pipeline) and not files.is_remote(prefix):
        writing.check_not_inputs(shard_sets.existing(prefix), _shards_of(examples.source))

    with connect(world, "write_records") as group, _drafting(drafts, group):
        first = _first(source)
        facts = {"prefix": prefix, "shards": shards, "overwrite": overwrite}
        facts["first example"] = hashlib.sha256(first.record).hexdigest()[:12]
        if isinstance(source, Writable):
            facts |= {"examples": source.count, "source": identity.digest(source.facts)[:12]}
        group.check_same(
            facts,
            "The ranks differ in their examples or options. Give each all the examples, in one "
            "order and without unseeded randomness. They divide the shards themselves.",
        )

        def write(whole: Writable, group: Group) -> int:
            count = shards or -(-whole.count * len(first.record) // shard_sets.SHARD_BYTES)
            planned = _plan(whole, prefix, min(count, whole.count, MAX_SHARDS))
            threads = workers or (own_cores(world) if whole.in_memory else 1)
            _write(planned, prefix, drafts, group, threads, overwrite)
            return len(planned)

        def write_stream(rest: Iterator[EncodedExample]) -> int:
            with tempfile.TemporaryFile(dir=None if files.is_remote(drafts) else drafts) as file:
                return write(
                    encoding.spool_stream(itertools.chain([first], rest), file), SocketGroup()
                )

        if isinstance(source, Writable):
            total = write(source, group)
        else:  # every rank would have to read all of it, so one does the work
            total = group.from_first(lambda: write_stream(source))
    return [shard_name(os.path.expanduser(given), number, total) for number in range(total)]


def _shards_of(source: Source) -> list[str]:
    """The files that a pipeline reads its records from."""
    stores = (part.store for part in all_sources(source) if isinstance(part, RecordSource))
    return [shard.name for store in stores for shard in store.shards]


def _first(source: Writable | Iterator[EncodedExample]) -> EncodedExample:
    if isinstance(source, Writable):
        stream = source.read([0][: source.count])
    else:
        stream = source
    example = next(iter(stream), None)
    if example is None:
        raise DataError("There are no examples to write.")
    return example


@contextmanager
def _drafting(drafts: str, group: Group) -> Iterator[None]:
    """Locks the drafts' folder, and removes it afterwards. After an error, its drafts are kept."""
    try:
        with shard_sets.locked_folder(drafts, group):
            yield
            group.from_first(lambda: files.empty_folder(drafts))
    finally:
        if group.world.rank == 0:
            with suppress(OSError):
                os.rmdir(drafts)


def _plan(source: Writable, prefix: str, count: int) -> list[PlannedShard]:
    planned = []
    key = identity.digest([source.count, count, source.facts])
    for number in range(count):
        numbers = range(source.count * number // count, source.count * (number + 1) // count)
        ends = sorted({0, len(numbers) // 2, len(numbers) - 1})
        checked = range(len(numbers)) if source.in_memory else ends
        path = shard_name(prefix, number, count)
        planned.append(PlannedShard(path, f"{key}-{number}", numbers, source.read, checked))
    return planned


def _write(
    planned: list[PlannedShard],
    prefix: str,
    drafts: str,
    group: Group,
    workers: int,
    overwrite: bool,
) -> None:
    marker = os.path.join(drafts, _PUBLISHING)

    def taken() -> bool:
        return bool(shard_sets.existing(prefix) and not files.stat(marker))

    if not overwrite and group.from_first(taken):
        if not all(group.each(lambda: _already_written(planned, prefix, group.world))):
            raise UsageError(
                f"{prefix}-* holds other records or another number of shards. Use another "
                "prefix, or overwrite=True."
            )
        say(f"{prefix}-* already holds these examples.")
        return
    group.each(lambda: shard_sets.draft_share(drafts, planned, group.world, workers))

    def publish() -> None:
        done = shard_sets.drafts(drafts, planned)
        with files.creating(marker):
            pass
        shard_sets.remove(prefix)
        shard_sets.publish(drafts, planned, done)

    group.from_first(publish)


def _already_written(planned: list[PlannedShard], prefix: str, world: World) -> bool:
    """Whether this rank's share of the existing shards holds exactly the planned examples."""
    if shard_sets.existing(prefix) != [shard.path for shard in planned]:
        return False
    share = planned[world.rank :: world.size]
    if share:
        stored = index.open_shards(list_shards([s.path for s in share]), World())
    else:
        stored = []
    return bool(files.stat(str(set_file(planned[0].path, schema.SUFFIX)))) and all(
        shard_sets.holds(existing.index, shard, range(len(shard.numbers)))
        for existing, shard in zip(stored, share, strict=True)
    )
