"""The cache of files that are derived from users' data. It is private, unless a group shares it.

An entry is the file `FOLDER/tfpipe-UID/KIND/DIGEST`. Beside it, `DIGEST.about` names its sources.
That file is also the entry's lock, and its date is the entry's last use.
"""

import fcntl
import functools
import grp
import hashlib
import json
import os
import stat
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from fastcrc import crc32

from tfpipe.errors import DataError, Error, StorageError, UsageError
from tfpipe.storage import PathLike, folders, handles, writing
from tfpipe.storage.retries import patiently
from tfpipe.storage.writing import Write
from tfpipe.world import current_world

T = TypeVar("T")
ABOUT = ".about"


class Unwritable(Error):
    def __init__(self, folder: Path, reason: str | None) -> None:
        super().__init__(folder, reason)
        self.folder, self.reason = folder, reason

    def __str__(self) -> str:
        return (
            f"Can't write to the cache {self.folder}: {self.reason}. "
            "Set TFPIPE_CACHE or cache_dir to a writable folder with room."
        )


def digest(value: object) -> str:
    """A short name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def source_key(path: PathLike) -> list[object]:
    return [folders.real_path(path), *folders.stamp(path)]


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
        own = cls.private(cache_dir)
        name = os.environ.get("TFPIPE_CACHE_GROUP")
        if not name:
            return own
        group = _group_id(name)
        return cls(own.folder.with_name(f"tfpipe-group-{group}"), group)

    def entry(self, kind: str, key: object, sources: Iterable[PathLike] = ()) -> "Entry":
        """`kind` names the format and its version. `key` holds the sources' state and settings."""
        names = (name if "://" in name else os.path.abspath(name) for name in map(str, sources))
        return Entry(self, self.folder / kind / digest(key), tuple(names))

    def trusts(self, found: os.stat_result) -> bool:
        """Whether a file or folder is this user's, or this group's."""
        if self.group is None:
            return found.st_uid == os.geteuid()
        return found.st_gid == self.group

    def prepare(self, inner: Path | None = None) -> None:
        """Makes the folder, and the folder `inner` below it. It refuses someone else's."""
        parts = (inner or self.folder).relative_to(self.folder).parts
        try:
            patiently(self.folder, lambda: self.folder.parent.mkdir(parents=True, exist_ok=True))
            for depth in range(len(parts) + 1):
                folder = self.folder.joinpath(*parts[:depth])
                patiently(folder, functools.partial(self._prepare_one, folder))
        except OSError as error:
            raise Unwritable(self.folder, error.strerror) from error

    def _prepare_one(self, folder: Path) -> None:
        with suppress(FileExistsError):
            folder.mkdir(0o700)
        found = folder.lstat()
        if found.st_uid == os.geteuid():
            mode = 0o700 if self.group is None else 0o2770
            if stat.S_IMODE(found.st_mode) != mode or not self.trusts(found):
                self._set_access(folder, mode)
        elif not self.trusts(found) or found.st_mode & stat.S_IWOTH:
            raise Unwritable(
                self.folder,
                f"{folder} belongs to the user {found.st_uid}, who could read or change the "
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
            found = folders.status(self.path)
        except StorageError:
            raise
        except DataError:  # making the file will name the cause
            return None
        return found if found and self.cache.trusts(found) else None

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
        value = self.read(read) if before else None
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
            patiently(self.about, lambda: self._write_about(about))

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
            patiently(self.about, lambda: self._write_about(None))
            with taking_turns(self.about):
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


# Once for each folder, since listing it for each new file would take quadratic time.
_remove_leftovers_once = functools.cache(writing.remove_leftovers)


@contextmanager
def taking_turns(lock: Path) -> Iterator[None]:
    """A lock that only saves work. Where locks fail, all enter, so no result may depend on it."""
    # Unlike `flock`, an OFD lock spans nodes on GPFS. Unlike `lockf`, it also excludes threads.
    whole_file = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    with patiently(lock, lambda: open(lock, "ab")) as file:
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_OFD_SETLKW, whole_file)
        try:
            yield
        finally:
            with suppress(OSError):  # closing isn't enough if a child was forked meanwhile
                unlock = struct.pack("hhqqi", fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, unlock)


def with_checksum(value: object, length: int = 0) -> bytes:
    """A JSON value after its checksum, padded to at least `length` bytes."""
    data = json.dumps(value, separators=(",", ":")).encode().ljust(length - 8)
    return b"%08x" % crc32.iscsi(data) + data


def checked(data: bytes) -> Any:
    """The reverse of `with_checksum`. It raises `ValueError` for damage."""
    if data[:8] != b"%08x" % crc32.iscsi(data[8:]):
        raise ValueError("its checksum is wrong")
    return json.loads(data[8:])


def write_value(value: object, path: Path) -> None:
    path.write_bytes(with_checksum(value))


def read_value(path: Path) -> Any:
    return checked(handles.read_bytes(path))
