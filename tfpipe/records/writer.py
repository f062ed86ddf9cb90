"""`write_records`: examples into TFRecord shards, with their index and schema."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tfpipe.console import say
from tfpipe.errors import DataError, UsageError, check_int
from tfpipe.pipeline import Pipeline
from tfpipe.records import indexing, schema, shard_sets, writable
from tfpipe.records.encoding import Encoded
from tfpipe.records.files import list_shards, shard_name
from tfpipe.records.index import beside
from tfpipe.records.shard_sets import Planned
from tfpipe.records.source import RecordSource
from tfpipe.records.writable import Writable
from tfpipe.source import Source
from tfpipe.storage import PathLike, cache, files, outputs
from tfpipe.team import Team, assembled
from tfpipe.world import World, current_world, own_cores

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
    given = files.named(prefix)
    folder, name = os.path.split(given)
    if name in ("", ".", "..") or folder.endswith(":"):
        raise UsageError(f"The prefix must end in a name, like {given.rstrip('/')}/train.")
    world, prefix = world or current_world(), files.absolute(given)
    drafts = os.path.join(os.path.dirname(prefix), f".writing-{name}")
    source = writable.of(examples)
    if overwrite and isinstance(examples, Pipeline) and not files.is_remote(prefix):
        outputs.check_not_inputs(shard_sets.existing(prefix), _shards_of(examples.source))

    with assembled(world, "write_records") as team, _drafting(drafts, team):
        first = _first(source)
        known = [source.count, source.facts] if isinstance(source, Writable) else None
        team.check_same(
            [prefix, shards, overwrite, known, hashlib.sha256(first.record).hexdigest()],
            "The ranks differ in their examples or options. Give each all the examples, in one "
            "order and without unseeded randomness. They divide the shards themselves.",
        )

        def write(whole: Writable, team: Team) -> int:
            count = shards or -(-whole.count * len(first.record) // shard_sets.SHARD_BYTES)
            planned = _plan(whole, prefix, min(count, whole.count, MAX_SHARDS))
            threads = workers or (own_cores(world) if whole.in_memory else 1)
            _write(planned, prefix, drafts, team, threads, overwrite)
            return len(planned)

        def write_stream(rest: Iterator[Encoded]) -> int:
            with tempfile.TemporaryFile(dir=None if files.is_remote(drafts) else drafts) as file:
                return write(writable.spooled(itertools.chain([first], rest), file), Team())

        if isinstance(source, Writable):
            total = write(source, team)
        else:  # every rank would have to read all of it, so one does the work
            total = team.first(lambda: write_stream(source))
    return [shard_name(os.path.expanduser(given), number, total) for number in range(total)]


def _shards_of(source: Source) -> list[str]:
    """The files that a pipeline reads its records from."""
    if isinstance(source, RecordSource):
        return [shard.name for shard in source.store.shards]
    return [name for part in source.sources for name in _shards_of(part)]


def _first(source: Writable | Iterator[Encoded]) -> Encoded:
    stream = source.read([0][: source.count]) if isinstance(source, Writable) else source
    for example in stream:
        return example
    raise DataError("There are no examples to write.")


@contextmanager
def _drafting(drafts: str, team: Team) -> Iterator[None]:
    """Locks the drafts' folder, and removes it afterwards. After an error, its drafts are kept."""
    try:
        with shard_sets.held(drafts, team):
            yield
            team.first(lambda: files.empty_folder(drafts))
    finally:
        if team.world.rank == 0:
            with suppress(OSError):
                os.rmdir(drafts)


def _plan(source: Writable, prefix: str, count: int) -> list[Planned]:
    planned, key = [], cache.digest([source.count, count, source.facts])
    for number in range(count):
        some = range(source.count * number // count, source.count * (number + 1) // count)
        ends = sorted({0, len(some) // 2, len(some) - 1})
        checked = range(len(some)) if source.in_memory else ends
        path = shard_name(prefix, number, count)
        planned.append(Planned(path, f"{key}-{number}", some, source.read, checked))
    return planned


def _write(
    planned: list[Planned], prefix: str, drafts: str, team: Team, workers: int, overwrite: bool
) -> None:
    marker = os.path.join(drafts, _PUBLISHING)

    def taken() -> bool:
        return bool(shard_sets.existing(prefix) and not files.stat(marker))

    if not overwrite and team.first(taken):
        if not all(team.each(lambda: _already_written(planned, prefix, team.world))):
            raise UsageError(
                f"{prefix}-* holds other records or another number of shards. Use another "
                "prefix, or overwrite=True."
            )
        say(f"{prefix}-* already holds these examples.")
        return
    team.each(lambda: shard_sets.draft_share(drafts, planned, team.world, workers))

    def publish() -> None:
        done = shard_sets.drafts(drafts, planned)
        with files.created(marker):
            pass
        shard_sets.remove(prefix)
        shard_sets.publish(drafts, planned, done)

    team.first(publish)


def _already_written(planned: list[Planned], prefix: str, world: World) -> bool:
    """Whether this rank's share of the existing shards holds exactly the planned examples."""
    if shard_sets.existing(prefix) != [shard.path for shard in planned]:
        return False
    mine = planned[world.rank :: world.size]
    stored = indexing.open_shards(list_shards([s.path for s in mine]), World()) if mine else []
    return bool(files.stat(str(beside(planned[0].path, schema.SUFFIX)))) and all(
        shard_sets.holds(own.index, shard, range(len(shard.numbers)))
        for own, shard in zip(stored, mine, strict=True)
    )
