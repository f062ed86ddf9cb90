"""Copies of shards: decompressed ones in the cache, and staged ones on a node's own disk."""

import atexit
import os
import shutil
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.console import warn
from tfpipe.distributed.world import World
from tfpipe.errors import Error, UsageError
from tfpipe.records import framing
from tfpipe.storage import PathLike, cache, files, folders, handles
from tfpipe.storage.cache import Cache, Entry
from tfpipe.storage.files import File
from tfpipe.storage.writing import Write

Inflate = Callable[[Iterable[bytearray], str], Iterator[bytes]]

_COPYING_THREADS = 4
_SHARE = "TFPIPE_STAGE_SHARE"
_IN_PLACE = "The rest are read in place."


@dataclass(frozen=True)
class CachedCopy:
    """A file in the cache that can be made again, such as a compressed shard's plain copy."""

    name: str
    entry: Entry
    write: Write

    @classmethod
    def inflated(
        cls, source: File, cache_dir: PathLike | None, inflate: Inflate = framing.inflate
    ) -> "CachedCopy":
        if files.is_remote(source.path):
            path = source.path
        else:
            path = folders.real_path(source.path)
        key = [path, source.size, source.modified, source.version]

        entry = Cache.at(cache_dir).entry("inflated-v1", key, [source.path])
        return cls(source.name, entry, partial(_write_inflated, source, inflate))

    def file(self, size: int) -> File:
        return File(self.name, str(self.entry.path), size)

    def make(self) -> File:
        """Makes the copy, or replaces the one that is there."""
        self.entry.make(self.write, self.entry.status())
        return self.file(folders.stamp(self.entry.path)[0])

    def ensure(self, size: int) -> File:
        """Makes the copy unless there is one of that size."""

        def whole(path: Path) -> File:
            if folders.stamp(path)[0] != size:
                raise ValueError("its size is wrong")
            return self.file(size)

        return self.entry.load(self.write, whole)


def _write_inflated(source: File, inflate: Inflate, path: Path) -> None:
    with open(path, "wb") as out:
        out.writelines(inflate(handles.pieces(source), source.name))


class _CopyAbandoned(Exception):
    """The disk is full enough, or the copy is no longer wanted."""


class Stage:
    """Copies files to `folder` in the background. The ranks of a host share the copying.

    Args:
        keys: What identifies each file's content.

    Attributes:
        copies: Where each file's copy is, or will be.
        ready: Whether each copy can be read.
    """

    def __init__(
        self, sources: Sequence[File], keys: Sequence[str], folder: PathLike, world: World
    ) -> None:
        copier = _Copier(sources, keys, folder, world)
        self._copier = copier
        self.ready = copier.ready
        self.copies = [
            File(f"{source.name} (staged as {entry.path})", str(entry.path), source.size)
            for source, entry in zip(sources, copier.entries, strict=True)
        ]
        self._arguments = sources, keys, folder, world
        weakref.finalize(self, copier.stopped.set)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stage, self._arguments  # another process finds the copies on its own host

    def start(self) -> None:
        self._copier.start()

    def redo(self, number: int) -> None:
        """Replaces a copy that was found damaged."""
        self._copier.redo(number)


class _Copier:
    """Apart from `Stage`, so that its threads don't keep a pipeline that nobody uses alive."""

    def __init__(
        self, sources: Sequence[File], keys: Sequence[str], folder: PathLike, world: World
    ) -> None:
        self.sources = sources
        self.folder = folder
        self.share = _disk_share()
        self.stopped = threading.Event()
        disk = Cache.at(folder)
        try:
            disk.prepare()
        except cache.Unwritable as error:
            raise Error(f"Can't stage the shards in {folder}: {error.reason}.") from error
        self.entries = [
            disk.entry("staged-v1", key, [files.absolute(source.name)])
            for source, key in zip(sources, keys, strict=True)
        ]
        self.ready = np.zeros(len(sources), bool)
        self._waiting: deque[tuple[int, os.stat_result | None]] = deque()
        # Each rank of the host begins at other files.
        first = len(sources) * (world.local_rank % world.local_size) // world.local_size
        for number in np.roll(np.arange(len(sources)), -first).tolist():
            status = self.entries[number].status()
            if status and status.st_size == sources[number].size:
                self.ready[number] = True
                self.entries[number].note_use()
            else:
                self._waiting.append((number, status))
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._has_warned = False

    def start(self) -> None:
        with self._lock:
            while len(self._threads) < min(_COPYING_THREADS, len(self._waiting)):
                # A daemon, since the program's end shouldn't wait for the copies.
                thread = threading.Thread(target=self._work, name="tfpipe-stage", daemon=True)
                self._threads.append(thread)
                _copiers.add(self)
                thread.start()

    def redo(self, number: int) -> None:
        with self._lock:
            self._waiting.append((number, self.entries[number].status()))
        self.start()

    def stop(self) -> None:
        self.stopped.set()
        for thread in list(self._threads):
            thread.join(1.0)  # long enough to delete its temporary file

    def _work(self) -> None:
        while True:
            with self._lock:
                if self.stopped.is_set() or not self._waiting:
                    self._threads.remove(threading.current_thread())
                    return
                number, damaged = self._waiting.popleft()
            try:
                self.entries[number].make(lambda path: self._copy(number, path), damaged)  # noqa: B023
                self.ready[number] = True
            except (_CopyAbandoned, Error, OSError) as error:
                # A fault of the source's own is raised by the read that needs it.
                if not (self._has_warned or self.stopped.is_set()):
                    self._has_warned = True
                    reason = getattr(error, "reason", None) or str(error).rstrip(".")
                    warn(f"Not all shards are staged in {self.folder}: {reason}. {_IN_PLACE}")

    def _copy(self, number: int, path: Path) -> None:
        source = self.sources[number]
        with open(path, "wb") as out:
            with self._lock:
                disk = shutil.disk_usage(path.parent)
                if disk.used + source.size > self.share * (disk.used + disk.free):
                    raise _CopyAbandoned(f"the disk would be over {self.share:.0%} full ({_SHARE})")
                if source.size:  # so that the next copy counts this one
                    os.posix_fallocate(out.fileno(), 0, source.size)
            for piece in handles.pieces(source):
                if self.stopped.is_set():
                    raise _CopyAbandoned
                out.write(piece)


def _disk_share() -> float:
    text = os.environ.get(_SHARE) or "0.8"
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise UsageError(f"{_SHARE} must be a share from 0 to 1, not {text!r}.")


_copiers: weakref.WeakSet[_Copier] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    for copier in list(_copiers):
        copier.stop()
