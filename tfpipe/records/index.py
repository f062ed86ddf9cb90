"""A shard's index, which lists each record's size and checksum.

It comes from beside the shard, from the cache, or from a scan that all ranks share.
"""

import hashlib
import json
import os
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfpipe.console import progress, warn
from tfpipe.distributed import shared_work
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, StorageError
from tfpipe.parallel import staggered, threaded_map
from tfpipe.records import framing
from tfpipe.records.copies import CachedCopy
from tfpipe.records.framing import FOOTER, HEADER, OVERHEAD
from tfpipe.storage import PathLike, cache, files, handles, serialization
from tfpipe.storage.cache import Cache, Entry
from tfpipe.storage.files import NUMBERED, File
from tfpipe.storage.handles import Handle
from tfpipe.storage.ranges import Destination, OpenFiles
from tfpipe.storage.read_concurrency import MOST_IN_PYTHON, ReadTimings

VERSION = 2
FOLDER = ".index"  # beside shards that we wrote; hidden, so that no pattern for shards matches it

_CHUNK = 2**21
_SMALL = 2**14  # records below this size are always read through
_BYTES_PER_SECOND = 5e8


@dataclass(frozen=True)
class Index:
    """The records of one shard.

    Attributes:
        sizes: Each record's size with its header and footer, as uint32.
        checksums: Each record's footer, as uint32.
        digest: The SHA-256 of all headers and footers.
        compression: "GZIP", "ZLIB" or "". The other attributes describe the decompressed file.
        seen: For an index in the cache, the size, time and version of the file that was indexed.
    """

    sizes: np.ndarray
    checksums: np.ndarray
    digest: str
    compression: str = ""
    seen: str = ""

    @classmethod
    def of(cls, sizes: Any, checksums: Any) -> "Index":
        sizes = np.asarray(sizes, np.uint32)
        checksums = np.asarray(checksums, np.uint32)
        lengths, which = np.unique(sizes - OVERHEAD, return_inverse=True)
        headers = b"".join(framing.header_for(n) + bytes(FOOTER.size) for n in lengths.tolist())
        frames = np.frombuffer(headers, "<u4").reshape(-1, 4)[which]
        frames[:, 3] = checksums
        return cls(sizes, checksums, hashlib.sha256(frames.tobytes()).hexdigest())

    @property
    def size(self) -> int:
        return int(self.sizes.sum(dtype=np.int64))

    def starts_with(self, other: "Index") -> bool:
        return np.array_equal(self.checksums[: len(other.checksums)], other.checksums)


def set_file(shard: str, suffix: str) -> str | None:
    """Where a file that describes the shard's whole set is kept: `.index/train-of-00008SUFFIX`."""
    folder, name = os.path.split(shard)
    numbered = NUMBERED.fullmatch(name)
    return numbered and os.path.join(folder, FOLDER, f"{numbered[1]}of-{numbered[4]}{suffix}")


def scan(handle: Handle, at_once: int = 1) -> Index:
    """Indexes a shard by walking its headers. The data's own CRCs are checked when it is read.

    Args:
        at_once: How many files are being scanned at once, and share the bandwidth.
    """
    file = handle.file
    sizes = array("I")
    footers = bytearray()
    offset = 0
    began = time.perf_counter()
    chunk = handle.read(0, HEADER.size)
    chunk_start = 0
    wait = time.perf_counter() - began
    while offset < file.size:
        header = bytes(chunk[offset - chunk_start : offset - chunk_start + HEADER.size])
        length = framing.record_length(header)
        if length is None or length > min(framing.MAX_RECORD_BYTES, file.size - offset - OVERHEAD):
            raise framing.bad_frame(file.name, len(sizes), offset, header)
        offset += length + OVERHEAD
        if min(offset + HEADER.size, file.size) > chunk_start + len(chunk):
            # Reading through small records is faster than waiting for a seek past each.
            read_through = length < max(_SMALL, min(wait * _BYTES_PER_SECOND / at_once, _CHUNK / 4))
            began = time.perf_counter()
            chunk_start = offset - FOOTER.size
            chunk = handle.read(chunk_start, _CHUNK if read_through else OVERHEAD)
            wait = min(wait, time.perf_counter() - began)
        sizes.append(length + OVERHEAD)
        footers += chunk[offset - chunk_start - FOOTER.size : offset - chunk_start]
    return Index.of(sizes, np.frombuffer(footers, "<u4"))


def save_indexes(file: IO[bytes], indexes: Mapping[str, Index]) -> None:
    """Writes the indexes of many shards, by name, into one file."""
    shards = [[name, len(i.sizes), i.digest, i.compression, i.seen] for name, i in indexes.items()]
    np.savez(
        file,
        version=VERSION,
        shards=np.frombuffer(json.dumps(shards).encode(), np.uint8),
        sizes=np.concatenate([index.sizes for index in indexes.values()]),
        checksums=np.concatenate([index.checksums for index in indexes.values()]),
    )


def load_indexes(data: bytes) -> dict[str, Index]:
    """Reads what `save` wrote. Anything else raises ValueError."""
    stored = _arrays(data, VERSION, {"shards", "sizes", "checksums"})
    if stored["sizes"].min(initial=OVERHEAD) < OVERHEAD:
        raise ValueError("a record is smaller than its frame")
    indexes = {}
    first = 0
    for name, count, *rest in json.loads(stored["shards"].tobytes()):
        records = slice(first, first + count)
        indexes[name] = Index(stored["sizes"][records], stored["checksums"][records], *rest)
        first += count
    return indexes


def _arrays(data: bytes, version: int, names: set[str]) -> dict[str, np.ndarray]:
    stored = serialization.read_npz(data)
    if stored.keys() != {"version", *names} or stored["version"] != version:
        raise ValueError("it is another kind of file")
    return stored


_KIND = f"record-index-v{VERSION}"
_AT_ONCE = 32  # shards that a rank scans at a time

Indexes = dict[str, Index]  # by the shards' paths


@dataclass(frozen=True)
class Shard:
    """A shard with its index.

    Attributes:
        file: The file to read: the shard, or its decompressed copy under the shard's name.
        index_file: The index file that came with the data, if it matches this shard.
        copy: Can make that copy again.
    """

    file: File
    index: Index
    index_file: str | None = None
    copy: CachedCopy | None = None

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

    def vouches_for(self, shard: File) -> bool:
        is_no_newer = (shard.modified or 0) <= (self.file.modified or 0)
        return is_no_newer and self.index.size == shard.size


def open_shards(
    shard_files: Sequence[File], world: World, cache_dir: PathLike | None = None
) -> list[Shard]:
    """The shards with their indexes.

    The writer's index is trusted if the shard is no newer than it. Otherwise the index comes from
    the cache, or is made and cached.
    """
    written = _written(shard_files)
    indexes: Indexes = {}
    unknown = []
    for file in shard_files:
        if file.path in written and written[file.path].vouches_for(file):
            indexes[file.path] = written[file.path].index
        else:
            unknown.append(file)
    if unknown:
        indexes |= _cached_or_made(unknown, written, world, cache_dir)

    def as_shard(file: File) -> Shard:
        actual = indexes[file.path]
        index_file = None
        if file.path in written:
            writers = written[file.path]
            if len(actual.sizes) < len(writers.index.sizes) and writers.index.starts_with(actual):
                raise _cut_short(file, len(actual.sizes), len(writers.index.sizes), writers.file)
            if writers.index.digest == actual.digest:
                index_file = writers.file.name
        if not actual.compression:
            return Shard(file, actual, index_file)
        copy = CachedCopy.inflated(file, cache_dir)
        return Shard(copy.ensure(actual.size), actual, index_file, copy)

    return staggered(lambda shards: list(map(as_shard, shards)), shard_files, world)


def _cut_short(file: File, count: int, written: int, index_file: File) -> DataError:
    return DataError(
        f"{file.name} is cut short: it has {count:,} of the {written:,} records that were "
        f"written. {stale_index_remedy(index_file.name)}"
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


def _written(shard_files: Sequence[File]) -> dict[str, _Written]:
    """The writer's index of each shard that has one, by path."""
    places = {file.path: set_file(file.path, ".npz") for file in shard_files}

    def load(name: str) -> tuple[Indexes, File] | None:
        with _unless_unreadable():
            stored = files.stat(name)
            if not stored:
                return None
            return (load_indexes(handles.contents(stored)), stored)
        return None

    names = sorted(set(filter(None, places.values())))
    sets = dict(zip(names, files.map_concurrently(load, names), strict=True))
    written = {}
    for file in shard_files:
        of_set = sets.get(places[file.path] or "")
        if of_set:
            indexes, index_file = of_set
            name = os.path.basename(file.path)
            if name in indexes:
                written[file.path] = _Written(indexes[name], index_file)
    return written


def _read(path: Path) -> Indexes:
    return load_indexes(handles.read_bytes(path))


def _write(indexes: Indexes, path: Path) -> None:
    with open(path, "wb") as out:
        save_indexes(out, indexes)


def _cached_or_made(
    shards: list[File], written: dict[str, _Written], world: World, cache_dir: PathLike | None
) -> Indexes:
    """The cache has one entry for each folder of shards. The ranks divide what it lacks."""
    states = {file.path: _state(file, written.get(file.path)) for file in shards}
    in_folder = defaultdict(list)
    for path in states:
        in_folder[os.path.dirname(path)].append(path)
    user_cache = Cache.at(cache_dir)

    def entry_of(folder: str) -> Entry:
        return user_cache.entry(_KIND, folder, [folder])

    def cached() -> Indexes:
        current: Indexes = {}
        for folder in in_folder:
            stored = entry_of(folder).read(_read) or {}
            current |= {
                path: entry_index
                for path, entry_index in stored.items()
                if entry_index.seen == states.get(path)
            }
        return current

    known = cached()
    missing = [file for file in shards if file.path not in known]
    if not missing:
        return known

    def scanned(part: Sequence[File]) -> Indexes:
        earlier = _first_version_finder(part)

        def scan_one(file: File) -> tuple[str, Index]:
            at_once = min(len(part), _AT_ONCE)
            made = _make(file, written.get(file.path), earlier(file), at_once, cache_dir)
            advance(1)
            return file.path, replace(made, seen=states[file.path])

        return dict(threaded_map(scan_one, part, _AT_ONCE, name="index"))

    def write_part(part: Sequence[File], path: Path) -> None:
        _write(scanned(part), path)

    def join(parts: Callable[[], Iterator[Indexes]]) -> Indexes:
        indexes = known | {
            path: entry_index for part in parts() for path, entry_index in part.items()
        }
        for folder in {os.path.dirname(file.path) for file in missing}:
            entry = entry_of(folder)
            with entry.locked():  # the indexes of the folder's other sets stay
                merged = (entry.read(_read) or {}) | {p: indexes[p] for p in in_folder[folder]}
                entry.store(partial(_write, merged))
        return indexes

    def load() -> Indexes | None:
        current = cached()
        return current if len(current) == len(states) else None

    work = user_cache.entry(_KIND, [[file.path, states[file.path]] for file in missing], in_folder)
    parts = [partial(write_part, part) for part in shared_work.in_parts(missing, world)]
    with progress("Indexing", len(missing), "files") as advance:
        try:
            return shared_work.divide_work(work, parts, _read, join, load, world)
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
            return _upgraded(file, earlier) or scan(handle, at_once)
    # A copy that is there already has no index to vouch for it.
    with closing(handles.Handle(CachedCopy.inflated(file, cache_dir).make())) as handle:
        made = _upgraded(handle.file, earlier) or scan(handle, at_once)
    return replace(made, compression=compression)


def stale_index_remedy(index_file: str | None) -> str:
    """The remedy for a shard that differs from its index."""
    if index_file is None:
        return "It changed while it was in use. Once it is written, start again."
    return f"Copy the right one back, or, to read it as it is now, delete {index_file}."


# Readers of stored data: version 1 of the index, which tfpipe 0.1.0 wrote for each shard.


def load_first_version(data: bytes) -> tuple[np.ndarray, str]:
    """The offsets and digest in a version 1 index. Anything else raises ValueError."""
    stored = _arrays(data, 1, {"offsets", "digest"})
    offsets = stored["offsets"]
    if offsets[0] != 0 or (np.diff(offsets) < OVERHEAD).any():
        raise ValueError("it is another file's index")
    return offsets, str(stored["digest"])


def _first_version_finder(shards: Sequence[File]) -> Callable[[File], File | None]:
    """A function that finds a shard's version 1 index, `.index/SHARD.npz`."""
    beside = set()
    for folder in {os.path.dirname(file.path) for file in shards}:
        with _unless_unreadable():
            names = files.names_in(os.path.join(folder, FOLDER))
            beside |= {os.path.join(folder, FOLDER, name) for name in names}

    def find(file: File) -> File | None:
        folder, name = os.path.split(file.path)
        path = os.path.join(folder, FOLDER, f"{name}.npz")
        return files.stat(path) if path in beside else None

    return find


def _upgraded(file: File, stored: File | None) -> Index | None:
    """Completes a version 1 index with the records' checksums. None if it doesn't fit the file."""
    if stored is None:
        return None
    offsets = np.zeros(0, np.int64)
    digest = ""
    with _unless_unreadable():
        offsets, digest = load_first_version(handles.contents(stored))
    if file.size in offsets[:-1]:
        raise _cut_short(file, offsets.tolist().index(file.size), len(offsets) - 1, stored)
    if file.size not in offsets:
        return None
    footers = np.empty(len(offsets) - 1, "<u4")
    with closing(OpenFiles([file], ReadTimings(most=MOST_IN_PYTHON // _AT_ONCE))) as opened:
        for first in range(0, len(footers), 2**16):
            ends = offsets[1:][first : first + 2**16]
            into = Destination(footers.view(np.uint8), 4 * np.arange(first, first + len(ends)), 4)
            opened.read(np.zeros(len(ends), int), ends - FOOTER.size, [into])
    made = Index.of(np.diff(offsets), footers)
    if made.digest == digest:
        return made
    if file.modified is not None and file.modified <= (stored.modified or 0):
        raise DataError(
            f"{file.name} isn't the file that was indexed. {stale_index_remedy(stored.name)}"
        )
    return None
