"""The cache of files that are derived from users' data. It is private, unless a group shares it.

An entry is the file `FOLDER/tfpipe-UID/KIND/DIGEST`. Beside it, `DIGEST.about` names its sources.
That file is also the entry's lock, and its date is the entry's last use.
"""

import functools
import grp
import json
import os
import re
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from tfpipe.distributed.world import current_world
from tfpipe.errors import DataError, Error, StorageError, UsageError
from tfpipe.storage import PathLike, files, folders, handles, writing
from tfpipe.storage.faults import storage_call
from tfpipe.storage.identity import digest
from tfpipe.storage.serialization import read_value, write_value
from tfpipe.storage.writing import Write, best_effort_lock

T = TypeVar("T")
ABOUT = ".about"
# Once for each folder, since listing it for each new file would take quadratic time.
_remove_leftovers_once = functools.cache(writing.remove_leftovers)

_NAME = re.compile(r"(?:\.tmp-.*-)?([0-9a-f]{32})(\..*)?")
_DAY = 24 * 3600


class Unwritable(Error):
    def __init__(self, folder: Path, reason: str | None) -> None:
        super().__init__(folder, reason)
        self.folder = folder
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"Can't write to the cache {self.folder}: {self.reason}. "
            "Set TFPIPE_CACHE or cache_dir to a writable folder with room."
        )


@dataclass(frozen=True)
class Cache:
    """One user's or one group's folder, inside the folder that was chosen for the cache."""

    folder: Path
    group: int | None = None

    @classmethod
    def private(cls, cache_dir: PathLike | None = None) -> "Cache":
        """The user's own, for what no group may share: secrets and code."""
        chosen = cache_dir or os.environ.get("TFPIPE_CACHE")
        parent = Path(chosen or platformdirs.user_cache_dir("tfpipe")).expanduser().absolute()
        return cls(parent / f"tfpipe-{os.geteuid()}")

    @classmethod
    def at(cls, cache_dir: PathLike | None = None) -> "Cache":
        private = cls.private(cache_dir)
        name = os.environ.get("TFPIPE_CACHE_GROUP")
        if not name:
            return private
        group = _group_id(name)
        return cls(private.folder.with_name(f"tfpipe-group-{group}"), group)

    def entry(self, kind: str, key: object, sources: Iterable[PathLike] = ()) -> "Entry":
        """`kind` names the format and its version. `key` holds the sources' state and settings."""
        names = (name if "://" in name else os.path.abspath(name) for name in map(str, sources))
        return Entry(self, self.folder / kind / digest(key), tuple(names))

    def trusts(self, status: os.stat_result) -> bool:
        """Whether a file or folder is this user's, or this group's."""
        if self.group is None:
            return status.st_uid == os.geteuid()
        return status.st_gid == self.group

    def prepare(self, inner: Path | None = None) -> None:
        """Makes the folder, and the folder `inner` below it. It refuses someone else's."""
        parts = (inner or self.folder).relative_to(self.folder).parts
        try:
            storage_call(self.folder, lambda: self.folder.parent.mkdir(parents=True, exist_ok=True))
            for depth in range(len(parts) + 1):
                folder = self.folder.joinpath(*parts[:depth])
                storage_call(folder, functools.partial(self._prepare_one, folder))
        except OSError as error:
            raise Unwritable(self.folder, error.strerror) from error

    def _prepare_one(self, folder: Path) -> None:
        with suppress(FileExistsError):
            folder.mkdir(0o700)
        status = folder.lstat()
        if status.st_uid == os.geteuid():
            mode = 0o700 if self.group is None else 0o2770
            if stat.S_IMODE(status.st_mode) != mode or not self.trusts(status):
                self._set_access(folder, mode)
        elif not self.trusts(status) or status.st_mode & stat.S_IWOTH:
            raise Unwritable(
                self.folder,
                f"{folder} belongs to the user {status.st_uid}, who could read or change the "
                "copies. A group shares a cache with TFPIPE_CACHE_GROUP",
            )

    def protect(self, file: Path) -> None:
        self._set_access(file, 0o600 if self.group is None else 0o660)

    def _set_access(self, path: Path, mode: int) -> None:
        if self.group is not None:
            os.chown(path, -1, self.group)
        os.chmod(path, mode)


def _group_id(name: str) -> int:
    with suppress(KeyError):
        group = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
        if group in (os.getegid(), *os.getgroups()):
            return group
    raise UsageError(f"TFPIPE_CACHE_GROUP must name one of your groups, not {name!r}.")


@dataclass(frozen=True)
class Entry:
    """A file in the cache, which may not have been made yet."""

    cache: Cache
    path: Path
    sources: tuple[str, ...] = ()

    @property
    def about(self) -> Path:
        return self.path.with_name(self.path.name + ABOUT)

    def status(self) -> os.stat_result | None:
        """None if the file is missing, or someone else's."""
        try:
            status = folders.status(self.path)
        except StorageError:
            raise
        except DataError:  # making the file will name the cause
            return None
        if status and self.cache.trusts(status):
            return status
        return None

    def read(self, read: Callable[[Path], T]) -> T | None:
        """None if the file is missing, or damaged: `read` raises ValueError for that."""
        if self.status():
            with suppress(ValueError, FileNotFoundError):
                value = read(self.path)
                self.note_use()
                return value
        return None

    def load(self, write: Write, read: Callable[[Path], T]) -> T:
        """Reads the file, which is first made if it is missing or damaged."""
        before = self.status()
        if before:
            value = self.read(read)
            if value is not None:
                return value
        self.make(write, before)
        return read(self.path)

    def value(self, compute: Callable[[], Any]) -> Any:
        """A JSON value, which is computed only if the file is missing or damaged."""
        return self.load(lambda path: write_value(compute(), path), read_value)

    def make(self, write: Write, damaged: os.stat_result | None = None) -> None:
        """Makes the file unless it is there. With `damaged`, it replaces that very file."""
        with self.locked():
            now = self.status()
            if now is None or (damaged and folders.stamp_of(now) == folders.stamp_of(damaged)):
                self.store(write, replace=bool(now) or folders.exists(self.path))

    def store(self, write: Write, replace: bool = True, uses: Iterable["Entry"] = ()) -> None:
        """Writes the file. `uses` are the entries that count as used whenever this one is."""

        def write_privately(temporary: Path) -> None:
            write(temporary)
            self.cache.protect(temporary)

        self.cache.prepare(self.path.parent)
        _remove_leftovers_once(self.path.parent)
        used = [str(entry.path.relative_to(self.cache.folder)) for entry in uses]
        about = json.dumps({"sources": self.sources, "uses": used})
        with self._naming_the_cache():
            writing.write(self.path, write_privately, replace)
            storage_call(self.about, lambda: self._write_about(about))

    def _write_about(self, text: str | None) -> None:
        # In place, since it is the lock too. Another member of a group owns it, perhaps.
        with open(self.about, "a" if text is None else "w") as file:
            file.write(text or "")
        with suppress(PermissionError):
            self.cache.protect(self.about)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.cache.prepare(self.path.parent)
        with self._naming_the_cache():
            storage_call(self.about, lambda: self._write_about(None))
            with best_effort_lock(self.about):
                yield

    @contextmanager
    def _naming_the_cache(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not str(error.filename).startswith(str(self.cache.folder)):
                raise
            raise Unwritable(self.cache.folder, error.strerror) from error

    def note_use(self) -> None:
        if current_world().local_rank == 0:
            with suppress(OSError):
                os.utime(self.about)


@dataclass
class EntryFiles:
    """An entry with all its files. `used` is in seconds since 1970."""

    kind: str
    paths: list[Path]
    size: int
    used: float
    sources: list[str]
    uses: list[Path]


def list_entries(cache_dir: PathLike | None) -> list[EntryFiles]:
    """The user's and the group's entries, from the one that was used last."""
    homes = dict.fromkeys([Cache.at(cache_dir).folder, Cache.private(cache_dir).folder])
    kinds = [child for home in homes for child in folders.children(home)]
    entries = {path: entry for kind in kinds for path, entry in _entries(kind.path)}
    for entry in entries.values():
        for other in filter(None, map(entries.get, entry.uses)):
            other.used = max(other.used, entry.used)
    return sorted(entries.values(), key=lambda entry: -entry.used)


def _entries(kind: Path) -> Iterator[tuple[Path, EntryFiles]]:
    grouped = defaultdict(list)
    for child in folders.children(kind, hidden=True):
        named = _NAME.fullmatch(child.name)
        if named:
            grouped[kind / named[1]].append(child)
    for path, children in grouped.items():
        paths = [child.path for child in children]
        inside = []
        for child in children:
            if child.is_folder:
                inside += [file.path for file in folders.files_below(child.path, hidden=True)]
        statuses = list(filter(None, map(folders.status, paths + inside)))
        about = {}
        with suppress(FileNotFoundError, ValueError, handles.FileChanged):
            about = json.loads(handles.read_bytes(f"{path}{ABOUT}"))
        size = sum(status.st_size for status in statuses)
        used = max((status.st_mtime for status in statuses), default=0)
        uses = [kind.parent / name for name in about.get("uses", ())]
        yield path, EntryFiles(kind.name, paths, size, used, about.get("sources", []), uses)


def choose_entries(
    entries: Sequence[EntryFiles], older_than: float | None, beyond: int | None, source: str | None
) -> list[EntryFiles]:
    """Those of the `entries` that meet every condition that is given.

    Args:
        older_than: Days without a use.
        beyond: Bytes. The entries that were used last, up to that size, aren't chosen.
        source: A file, or a folder above it.
    """
    chosen = list(entries)
    if source is not None:
        names = {files.absolute(source).rstrip("/"), folders.real_path(source)}
        starts = tuple(f"{name}/" for name in names)
        chosen = [
            entry for entry in chosen if any(f"{s}/".startswith(starts) for s in entry.sources)
        ]
    while beyond is not None and chosen and chosen[0].size <= beyond:
        beyond -= chosen.pop(0).size
    if older_than is not None:
        chosen = [entry for entry in chosen if entry.used < time.time() - older_than * _DAY]
    return chosen


def delete_entry(entry: EntryFiles) -> None:
    for path in entry.paths:
        if folders.is_folder(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            files.remove(str(path))
