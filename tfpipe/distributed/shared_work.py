"""Work that a job's ranks share through the cache. No rank depends on another's coming.

Locks and entries only save work here: a rank that finds neither does all of it.
"""

import itertools
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from tfpipe.console import holding_warnings, progress, warn
from tfpipe.core.blocks import Arrays
from tfpipe.distributed.world import World, current_world
from tfpipe.errors import Error
from tfpipe.parallel import threaded_map
from tfpipe.storage import PathLike, cache, folders, identity
from tfpipe.storage.cache import Entry
from tfpipe.storage.serialization import read_arrays, read_value, write_arrays, write_value
from tfpipe.storage.writing import Write

A = TypeVar("A")
P = TypeVar("P")
T = TypeVar("T")
PARTS = ".parts"

_PART = 256  # items at most, so that a killed job has kept most of its work
_MOST_SHARING = 256  # ranks; where locks fail, each rank opens that many parts
_FILES_AT_ONCE = 4
_MOST_PLACES = 8
_LAUNCHES = 64  # whose calls an entry remembers
_calls: Counter[Path] = Counter()


class _Finished(Exception):
    """Another rank has joined the parts."""


def in_parts(items: Sequence[A], world: World) -> list[Sequence[A]]:
    if not items:
        return []
    count = max(min(world.size, _MOST_SHARING), -(-len(items) // _PART))
    count = min(count, len(items))
    cuts = [len(items) * number // count for number in range(count + 1)]
    return [items[start:stop] for start, stop in itertools.pairwise(cuts)]


def divide_work(
    entry: Entry,
    parts: Sequence[Write],
    read_part: Callable[[Path], P],
    join: Callable[[Callable[[], Iterator[P]]], T],
    load: Callable[[], T | None],
    world: World,
) -> T:
    """Each rank writes its own `parts`. One rank then joins them all, and the others load that.

    So the job opens each part twice, however many ranks it has. The parts are then deleted.

    Args:
        entry: Gives the work its name and sources.
        join: Stores the result where `load` finds it, and returns it. Its argument yields the
            parts, from the first at each call.
        load: Returns the stored result, or None if there is none.
    """
    folder = entry.path.with_name(entry.path.name + PARTS)

    def part(number: int) -> Entry:
        return Entry(entry.cache, folder / f"{number}-of-{len(parts)}", entry.sources[:1])

    def all_parts() -> Iterator[P]:
        for number, write in enumerate(parts):
            yield part(number).load(partial(unless_finished, write), read_part)

    def unless_finished(write: Write, path: Path) -> None:
        if load() is not None:
            raise _Finished
        write(path)

    def attempt() -> T | None:
        entry.cache.prepare(folder)
        for number in range(world.rank, len(parts), world.size):
            part(number).make(partial(unless_finished, parts[number]))
        # Where each host has a cache of its own, the other hosts' parts are this host's work too.
        if 1 < world.local_size < world.size:
            for number in range(world.local_rank, len(parts), world.local_size):
                if not folders.exists(part(number).about):
                    part(number).make(partial(unless_finished, parts[number]))
        with Entry(entry.cache, folder / "joined", entry.sources).locked():
            # Whoever had the lock before has removed the folder, unless it failed.
            if folders.exists(folder) and load() is None:
                result = join(all_parts)
                shutil.rmtree(folder, ignore_errors=True)
                return result
        return load()

    result = load()
    if result is not None:
        return result
    while result is None:
        try:
            result = attempt()
        except (_Finished, Error, OSError) as error:
            # The folder may have gone from under this rank, because the work is done.
            result = load()
            if result is None and not isinstance(error, _Finished):
                raise
    shutil.rmtree(folder, ignore_errors=True)
    return result


def divide_items(
    entry: Entry,
    items: Sequence[A],
    compute: Callable[[Sequence[A]], T],
    combine: Callable[[Iterator[T]], T],
    write: Callable[[T, Path], None],
    read: Callable[[Path], T],
    world: World,
    uses: Iterable[Entry] = (),
) -> T:
    """`compute` of each of the items' parts, combined. It is made once, and kept in `entry`."""

    def write_part(part: Sequence[A], path: Path) -> None:
        write(compute(part), path)

    def join(parts: Callable[[], Iterator[T]]) -> T:
        result = combine(parts())
        entry.store(partial(write, result), uses=uses)
        return result

    parts = [partial(write_part, part) for part in in_parts(items, world)]
    return divide_work(entry, parts, read, join, partial(entry.read, read), world)


def divide_list(
    entry: Entry,
    items: Sequence[A],
    compute: Callable[[Sequence[A]], list[Any]],
    world: World,
    uses: Iterable[Entry] = (),
) -> list[Any]:
    """`compute(items)`, which is a JSON value for each item."""

    def joined(parts: Iterable[list[Any]]) -> list[Any]:
        return list(itertools.chain.from_iterable(parts))

    return divide_items(entry, items, compute, joined, write_value, read_value, world, uses)


def divide_arrays(
    entry: Entry, files: Sequence[A], compute: Callable[[A], Arrays], world: World, title: str
) -> Arrays:
    """`compute` of each file, end to end under each name."""

    def joined(parts: Iterable[Arrays]) -> Arrays:
        listed = list(parts)
        return {name: np.concatenate([part[name] for part in listed]) for name in listed[0]}

    def of_file(file: A) -> Arrays:
        arrays = compute(file)
        advance(1)
        return arrays

    def of_part(part: Sequence[A]) -> Arrays:
        return joined(threaded_map(of_file, part, _FILES_AT_ONCE, name="index"))

    with progress(title, len(files), "files") as advance:
        try:
            return divide_items(entry, files, of_part, joined, write_arrays, read_arrays, world)
        except cache.Unwritable as error:
            warn(f"The files are read anew at each start. {error}")
            return of_part(files)


def once_for_all_ranks(
    kind: str, key: object, paths: Sequence[PathLike], compute: Callable[[], Any]
) -> Any:
    """`compute()`, a JSON value that tells how `paths` are now. One rank asks for the whole job.

    A rank takes the answer to the same call of the same launch, if it is younger than the rank.
    """
    world = current_world()
    if world.size == 1 or not world.job:
        return compute()
    names = list(map(os.path.abspath, paths))
    entry = cache.Cache.at().entry(kind, [key, names, _which_copies(names)], names[:1])
    _calls[entry.path] += 1
    call = identity.digest([world.launcher, world.job, _calls[entry.path]])
    started = psutil.Process().create_time()  # a job that is requeued keeps its name

    def stored() -> dict[str, Any]:
        return entry.read(read_value) or {"calls": {}}

    def answers_this_call(answer: dict[str, Any]) -> bool:
        return answer["calls"].get(call, 0) >= started

    answer = stored()
    if not answers_this_call(answer):
        with suppress(cache.Unwritable), entry.locked():
            answer = stored()
            if not answers_this_call(answer):
                calls = dict(list(answer["calls"].items())[-_LAUNCHES:]) | {call: time.time()}
                with holding_warnings() as warnings:
                    answer = {"calls": calls, "value": compute(), "warnings": warnings}
                entry.store(partial(write_value, answer))
    if not answers_this_call(answer):
        return compute()
    for text in answer["warnings"]:
        warn(text)
    return answer["value"]


def _which_copies(names: Sequence[str]) -> list[object]:
    """Tells apart the hosts that have their own copies at one path, by a file in each place."""
    places = {tuple(os.path.dirname(name).split("/")[:3]): name for name in names}
    statuses = map(folders.status, list(places.values())[:_MOST_PLACES])
    return [status and [status.st_ino, status.st_ctime_ns] for status in statuses]
