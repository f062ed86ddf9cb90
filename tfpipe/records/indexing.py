"""Gives each shard its index: from beside it, from the cache, or made by all ranks together."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tfpipe.console import progress, warn
from tfpipe.errors import DataError
from tfpipe.parallel import staggered, threaded
from tfpipe.records import framing, index
from tfpipe.records.framing import FOOTER, HEADER
from tfpipe.records.index import Index
from tfpipe.storage import cache, files, handles
from tfpipe.storage.cache import PathLike
from tfpipe.storage.files import File
from tfpipe.storage.pace import MOST_IN_FLIGHT, Pace
from tfpipe.storage.ranges import OpenFiles, Part
from tfpipe.world import World

_KIND = f"record-index-v{index.VERSION}"
_AT_ONCE = 32  # shards that a rank scans at a time
_PART = 256  # shards whose indexes are cached together, so a killed job keeps its finished parts


@dataclass(frozen=True)
class Shard:
    """A shard with its index.

    Attributes:
        file: The file to read: the shard, or a decompressed or staged copy under the shard's name.
        index_file: The index file that came with the data, if it matches this shard.
    """

    file: File
    index: Index
    index_file: str | None = None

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
    indexes: dict[str, Index] = {}
    folders = defaultdict(list)
    for file in found:
        own = written.get(file.path)
        if own and (file.modified or 0) <= (own.file.modified or 0):
            indexes[file.path] = own.index
        else:
            folders[os.path.dirname(file.path)].append(file)

    stored = {folder: _from_cache(folder, cache_dir) for folder in folders}
    missing = []
    for folder, members in folders.items():
        for file in members:
            known = stored[folder].get(file.path)
            if known and known.seen == _state(file, written.get(file.path)):
                indexes[file.path] = known
            else:
                missing.append(file)
    if missing:
        made = _make_all(missing, written, world, cache_dir)
        indexes |= made
        for folder in {os.path.dirname(path) for path in made} if not world.local_rank else ():
            # Keep the indexes of other sets in this folder. If two jobs write at once, one's
            # entries are lost, and it makes them again next time.
            merged = stored[folder] | {file.path: indexes[file.path] for file in folders[folder]}
            with suppress(OSError), files.created(str(_cache_path(folder, cache_dir))) as out:
                index.save(out, merged)

    def shard(file: File) -> Shard:
        own, source = indexes[file.path], written.get(file.path)
        vouched = source.file.name if source and source.index.digest == own.digest else None
        return Shard(_inflated(file, cache_dir) if own.compression else file, own, vouched)

    return staggered(lambda some: list(map(shard, some)), found, world)


def _state(file: File, written: _Written | None) -> str:
    return f"{file.size} {file.modified} {file.version} {written and written.file.version}"


def _written(found: Sequence[File]) -> dict[str, _Written]:
    """The writer's index of each shard that has one of the right size, by path."""
    places = {file.path: index.beside(file.path, ".npz") for file in found}
    names = sorted(set(filter(None, places.values())))
    sets = {}
    with suppress(DataError):  # a scan can stand in for an index that can't be read
        for stored in filter(None, files.stat_all(names)):
            with suppress(ValueError):
                sets[stored.name] = index.load(handles.contents(stored)), stored
    written = {}
    for file in found:
        if (place := places[file.path]) in sets:
            indexes, stored = sets[place]
            own = indexes.get(os.path.basename(file.path))
            if own and own.size == file.size:
                written[file.path] = _Written(own, stored)
    return written


def _cache_path(folder: str, cache_dir: PathLike | None) -> Path:
    return cache.cache_root(cache_dir) / _KIND / cache.digest(folder)


def _from_cache(folder: str, cache_dir: PathLike | None) -> dict[str, Index]:
    with suppress(OSError, ValueError):
        return index.load(_cache_path(folder, cache_dir).read_bytes())
    return {}


def _make_all(
    missing: list[File], written: dict[str, _Written], world: World, cache_dir: PathLike | None
) -> dict[str, Index]:
    """Each rank starts at its own part of the shards, and finds the others' in the cache."""
    count = min(len(missing), max(world.size, -(-len(missing) // _PART)))
    parts = [missing[number::count] for number in range(count)]
    earlier = _first_version_finder(missing, cache_dir)

    def scanned(part: list[File]) -> dict[str, Index]:
        def one(file: File) -> tuple[str, Index]:
            own, at_once = written.get(file.path), min(len(part), _AT_ONCE)
            made = _make(file, own, earlier, at_once, cache_dir)
            return file.path, replace(made, seen=_state(file, own))

        return dict(threaded(one, part, _AT_ONCE, name="index"))

    def shared(part: list[File]) -> dict[str, Index]:
        def make(path: Path) -> None:
            with open(path, "wb") as out:
                index.save(out, scanned(part))

        key = [[file.path, _state(file, written.get(file.path))] for file in part]
        try:
            made = cache.opened(_KIND, key, make, lambda p: index.load(p.read_bytes()), cache_dir)
        except cache.Unwritable as error:
            if part is parts[0]:
                warn(f"The shards are indexed anew at each start. {error}")
            made = scanned(part)
        advance(len(part))
        return made

    with progress("Indexing", len(missing), "files") as advance:
        made = staggered(lambda some: list(map(shared, some)), parts, world)
    return {path: own for part in made for path, own in part.items()}


def _make(
    file: File,
    written: _Written | None,
    earlier: Callable[[File], File | None],
    at_once: int,
    cache_dir: PathLike | None,
) -> Index:
    """One shard's index: the writer's if it still fits, an upgraded version 1, or a new scan."""
    with closing(handles.Handle(file)) as handle:
        # Copying makes a shard newer than its index. Every read still checks its own record.
        if written:
            last = handle.read(max(0, file.size - FOOTER.size), FOOTER.size)
            if last == written.index.checksums[-1:].tobytes():
                return written.index
        compression = framing.compression_of(bytes(handle.read(0, HEADER.size)), file.name)
        if not compression:
            return _upgraded(file, earlier(file)) or index.scan(handle, at_once)
    with closing(handles.Handle(_inflated(file, cache_dir))) as handle:
        made = _upgraded(handle.file, earlier(file)) or index.scan(handle, at_once)
    return replace(made, compression=compression)


def _inflated(file: File, cache_dir: PathLike | None) -> File:
    def make(path: Path) -> None:
        with open(path, "wb") as out:
            out.writelines(framing.inflate(handles.pieces(file), file.name))

    path = cache.cached("inflated-v1", _key(file), make, cache_dir)
    return File(file.name, str(path), path.stat().st_size)


def _key(file: File) -> list[object]:
    if files.is_remote(file.path):
        return [file.path, file.size, file.modified, file.version]
    return [os.path.realpath(file.path), file.size, file.modified, int(file.version)]


def _first_version_finder(
    shards: Sequence[File], cache_dir: PathLike | None
) -> Callable[[File], File | None]:
    """A function that finds a shard's version 1 index: `.index/SHARD.npz`, or one in the cache."""
    old_cache = cache.cache_root(cache_dir) / "record-index-v1"
    cached = old_cache.is_dir()
    beside = set()
    for folder in {os.path.dirname(file.path) for file in shards}:
        with suppress(OSError, DataError):
            names = files.inside(os.path.join(folder, index.FOLDER))
            beside |= {os.path.join(folder, index.FOLDER, name) for name in names}

    def find(file: File) -> File | None:
        folder, name = os.path.split(file.path)
        if (path := os.path.join(folder, index.FOLDER, f"{name}.npz")) in beside:
            return files.stat(path)
        return files.stat(str(old_cache / cache.digest(_key(file)))) if cached else None

    return find


def _upgraded(file: File, stored: File | None) -> Index | None:
    """Completes a version 1 index with the records' checksums. None if it doesn't fit the file."""
    if stored is None:
        return None
    try:
        offsets, digest = index.load_first_version(handles.contents(stored), file.size)
    except (ValueError, DataError):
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
