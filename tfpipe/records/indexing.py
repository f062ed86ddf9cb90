"""Gives each shard its index: from beside it, from the cache, or made by all ranks together."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tfpipe.console import progress, warn
from tfpipe.errors import DataError, StorageError
from tfpipe.parallel import staggered, threaded
from tfpipe.records import framing, index
from tfpipe.records.copies import Inflated
from tfpipe.records.framing import FOOTER, HEADER
from tfpipe.records.index import Index
from tfpipe.storage import PathLike, cache, division, files, handles
from tfpipe.storage.cache import Cache, Entry
from tfpipe.storage.files import File
from tfpipe.storage.pace import MOST_IN_FLIGHT, Pace
from tfpipe.storage.ranges import OpenFiles, Part
from tfpipe.world import World

_KIND = f"record-index-v{index.VERSION}"
_AT_ONCE = 32  # shards that a rank scans at a time

Indexes = dict[str, Index]  # by the shards' paths


@dataclass(frozen=True)
class Shard:
    """A shard with its index.

    Attributes:
        file: The file to read: the shard, or its decompressed copy under the shard's name.
        index_file: The index file that came with the data, if it matches this shard.
        inflated: Can make that copy again.
    """

    file: File
    index: Index
    index_file: str | None = None
    inflated: Inflated | None = None

    @property
    def name(self) -> str:
        return self.file.name

    def __len__(self) -> int:
        return len(self.index.sizes)


@dataclass(frozen=True)
class _Written:
    """A shard's entry in the index that its writer stored, and that index's file."""

    index: Index
    file: File


def open_shards(
    found: Sequence[File], world: World, cache_dir: PathLike | None = None
) -> list[Shard]:
    """The shards with their indexes.

    The writer's index is trusted if the shard is no newer than it. Otherwise the index comes from
    the cache, or is made and cached.
    """
    written = _written(found)
    indexes: Indexes = {}
    unknown = []
    for file in found:
        own = written.get(file.path)
        is_older = own and (file.modified or 0) <= (own.file.modified or 0)
        if own and is_older and own.index.size == file.size:
            indexes[file.path] = own.index
        else:
            unknown.append(file)
    if unknown:
        indexes |= _cached_or_made(unknown, written, world, cache_dir)

    def shard(file: File) -> Shard:
        own, source = indexes[file.path], written.get(file.path)
        if source and len(own.sizes) < len(source.index.sizes) and source.index.starts_with(own):
            raise _cut_short(file, len(own.sizes), len(source.index.sizes), source.file)
        vouched = source.file.name if source and source.index.digest == own.digest else None
        if not own.compression:
            return Shard(file, own, vouched)
        copy = Inflated.of(file, cache_dir)
        return Shard(copy.ensure(own.size), own, vouched, copy)

    return staggered(lambda some: list(map(shard, some)), found, world)


def _cut_short(file: File, count: int, written: int, index_file: File) -> DataError:
    return DataError(
        f"{file.name} is cut short: it has {count:,} of the {written:,} records that were "
        f"written. {stale(index_file.name)}"
    )


def _state(file: File, written: _Written | None) -> str:
    return f"{file.size} {file.modified} {file.version} {written and written.file.version}"


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """A scan can stand in for an index that is damaged, or that this user may not read."""
    try:
        yield
    except StorageError:
        raise
    except (ValueError, DataError):
        return


def _written(found: Sequence[File]) -> dict[str, _Written]:
    """The writer's index of each shard that has one, by path."""
    places = {file.path: index.beside(file.path, ".npz") for file in found}

    def load(name: str) -> tuple[Indexes, File] | None:
        with _unless_unreadable():
            stored = files.stat(name)
            return (index.load(handles.contents(stored)), stored) if stored else None
        return None

    names = sorted(set(filter(None, places.values())))
    sets = dict(zip(names, files.ask_all(load, names), strict=True))
    written = {}
    for file in found:
        if own_set := sets.get(places[file.path] or ""):
            indexes, stored = own_set
            if own := indexes.get(os.path.basename(file.path)):
                written[file.path] = _Written(own, stored)
    return written


def _read(path: Path) -> Indexes:
    return index.load(handles.read_bytes(path))


def _write(indexes: Indexes, path: Path) -> None:
    with open(path, "wb") as out:
        index.save(out, indexes)


def _cached_or_made(
    shards: list[File], written: dict[str, _Written], world: World, cache_dir: PathLike | None
) -> Indexes:
    """The cache has one entry for each folder of shards. The ranks divide what it lacks."""
    states = {file.path: _state(file, written.get(file.path)) for file in shards}
    in_folder = defaultdict(list)
    for path in states:
        in_folder[os.path.dirname(path)].append(path)
    own_cache = Cache.at(cache_dir)

    def entry_of(folder: str) -> Entry:
        return own_cache.entry(_KIND, folder, [folder])

    def cached() -> Indexes:
        found: Indexes = {}
        for folder in in_folder:
            stored = entry_of(folder).read(_read) or {}
            found |= {path: own for path, own in stored.items() if own.seen == states.get(path)}
        return found

    known = cached()
    missing = [file for file in shards if file.path not in known]
    if not missing:
        return known

    def scanned(part: Sequence[File]) -> Indexes:
        earlier = _first_version_finder(part)

        def one(file: File) -> tuple[str, Index]:
            at_once = min(len(part), _AT_ONCE)
            made = _make(file, written.get(file.path), earlier(file), at_once, cache_dir)
            advance(1)
            return file.path, replace(made, seen=states[file.path])

        return dict(threaded(one, part, _AT_ONCE, name="index"))

    def write_part(part: Sequence[File], path: Path) -> None:
        _write(scanned(part), path)

    def join(parts: Callable[[], Iterator[Indexes]]) -> Indexes:
        indexes = known | {path: own for part in parts() for path, own in part.items()}
        for folder in {os.path.dirname(file.path) for file in missing}:
            entry = entry_of(folder)
            with entry.locked():  # the indexes of the folder's other sets stay
                merged = (entry.read(_read) or {}) | {p: indexes[p] for p in in_folder[folder]}
                entry.store(partial(_write, merged))
        return indexes

    def load() -> Indexes | None:
        found = cached()
        return found if len(found) == len(states) else None

    work = own_cache.entry(_KIND, [[file.path, states[file.path]] for file in missing], in_folder)
    parts = [partial(write_part, part) for part in division.in_parts(missing, world)]
    with progress("Indexing", len(missing), "files") as advance:
        try:
            return division.divided(work, parts, _read, join, load, world)
        except cache.Unwritable as error:
            warn(f"The shards are indexed anew at each start. {error}")
            return known | scanned(missing)


def _make(
    file: File,
    written: _Written | None,
    earlier: File | None,
    at_once: int,
    cache_dir: PathLike | None,
) -> Index:
    """One shard's index: the writer's if it still fits, an upgraded version 1, or a new scan."""
    with closing(handles.Handle(file)) as handle:
        # Copying makes a shard newer than its index. Every read still checks its own record.
        if written and written.index.size == file.size:
            last = handle.read(max(0, file.size - FOOTER.size), FOOTER.size)
            if last == written.index.checksums[-1:].tobytes():
                return written.index
        compression = framing.compression_of(bytes(handle.read(0, HEADER.size)), file.name)
        if not compression:
            return _upgraded(file, earlier) or index.scan(handle, at_once)
    # A copy that is there already has no index to vouch for it.
    with closing(handles.Handle(Inflated.of(file, cache_dir).make())) as handle:
        made = _upgraded(handle.file, earlier) or index.scan(handle, at_once)
    return replace(made, compression=compression)


def _first_version_finder(shards: Sequence[File]) -> Callable[[File], File | None]:
    """A function that finds a shard's version 1 index, `.index/SHARD.npz`."""
    beside = set()
    for folder in {os.path.dirname(file.path) for file in shards}:
        with _unless_unreadable():
            names = files.inside(os.path.join(folder, index.FOLDER))
            beside |= {os.path.join(folder, index.FOLDER, name) for name in names}

    def find(file: File) -> File | None:
        folder, name = os.path.split(file.path)
        path = os.path.join(folder, index.FOLDER, f"{name}.npz")
        return files.stat(path) if path in beside else None

    return find


def _upgraded(file: File, stored: File | None) -> Index | None:
    """Completes a version 1 index with the records' checksums. None if it doesn't fit the file."""
    if stored is None:
        return None
    offsets, digest = np.zeros(0, np.int64), ""
    with _unless_unreadable():
        offsets, digest = index.load_first_version(handles.contents(stored))
    if file.size in offsets[:-1]:
        raise _cut_short(file, offsets.tolist().index(file.size), len(offsets) - 1, stored)
    if file.size not in offsets:
        return None
    footers = np.empty(len(offsets) - 1, "<u4")
    with closing(OpenFiles([file], Pace(most=MOST_IN_FLIGHT // _AT_ONCE))) as opened:
        for first in range(0, len(footers), 2**16):
            ends = offsets[1:][first : first + 2**16]
            into = Part(footers.view(np.uint8), 4 * np.arange(first, first + len(ends)), 4)
            opened.read(np.zeros(len(ends), int), ends - FOOTER.size, [into])
    made = Index.of(np.diff(offsets), footers)
    if made.digest == digest:
        return made
    if file.modified is not None and file.modified <= (stored.modified or 0):
        raise DataError(f"{file.name} isn't the file that was indexed. {stale(stored.name)}")
    return None


def stale(index_file: str | None) -> str:
    """The remedy for a shard that differs from its index."""
    if index_file is None:
        return "It changed while it was in use. Once it is written, start again."
    return f"Copy the right one back, or, to read it as it is now, delete {index_file}."
