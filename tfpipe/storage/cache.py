"""Atomic writes, and the cache of files derived from users' data."""

import fcntl
import functools
import hashlib
import json
import os
import shutil
import struct
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import platformdirs

from tfpipe.errors import DataError, Error, UsageError
from tfpipe.parallel import parsing_safely
from tfpipe.storage import ownership

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_ABANDONED = 7 * 24 * 3600  # seconds without a write, for another machine's temporary file


class Unwritable(Error):
    def __init__(self, folder: Path, reason: str | None) -> None:
        super().__init__(folder, reason)
        self.folder, self.reason = folder, reason

    def __str__(self) -> str:
        return (
            f"Can't write to the cache {self.folder}: {self.reason}. "
            "Set TFPIPE_CACHE or cache_dir to a writable folder with room."
        )


def cache_root(cache_dir: PathLike | None = None) -> Path:
    chosen = cache_dir or os.environ.get("TFPIPE_CACHE") or platformdirs.user_cache_dir("tfpipe")
    return Path(chosen).expanduser().absolute()


def digest(value: object) -> str:
    """A short name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def stamp(file: PathLike | int) -> tuple[int, int, int]:
    """Changes whenever the file does; ctime catches a rewrite that kept the size and mtime."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def source_key(path: PathLike) -> list[object]:
    return [os.path.realpath(path), *stamp(path)]


@contextmanager
def atomic(path: PathLike, replace: bool = True) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` once the block has ended without an error.

    Args:
        replace: If false, a file that another process made meanwhile stays. Replacing it would
            break that process's open handles on NFS.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hidden from globs, and with the same suffix, by which libraries choose a format.
    name = f".tmp-{ownership.process_name()}-{path.name}"
    temporary = ownership.temporary_folder(path.parent) / name
    try:
        yield temporary
        with open(temporary, "rb") as file:
            os.fsync(file.fileno())
        ownership.check_still_owned(path.parent)
        if replace:
            os.replace(temporary, path)
        else:
            _keep_first(temporary, path)
    except OSError as error:
        ownership.check_still_owned(path.parent)
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _keep_first(temporary: Path, path: Path) -> None:
    """Gives the temporary file its name, unless another process has made that file first."""
    try:
        os.link(temporary, path)
    except OSError:
        if not path.exists():  # a file system without hard links
            os.replace(temporary, path)


def remove_leftovers(folder: Path) -> None:
    """Deletes what killed writers left, and nothing that a writer may still be using."""
    for path in folder.glob(".tmp-*-*"):
        running = ownership.is_running(path.name.split("-")[1])
        with suppress(OSError):
            old = time.time() - path.stat().st_mtime > _ABANDONED
            if running is False or (running is None and old):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


# Once for each folder, since listing it for each new file would take quadratic time.
_remove_leftovers_once = functools.cache(remove_leftovers)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Holds `folder` for this process. If another job takes it over, `atomic` writes fail."""
    with ownership.claimed(folder):
        remove_leftovers(folder)
        yield


@contextmanager
def taking_turns(lock: Path) -> Iterator[None]:
    """A lock that only saves work. Where locks fail, all enter, so no result may depend on it."""
    # Unlike `flock`, an OFD lock spans nodes on GPFS. Unlike `lockf`, it also excludes threads.
    whole_file = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    with open(lock, "ab") as file:
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_OFD_SETLKW, whole_file)
        try:
            yield
        finally:
            with suppress(OSError):  # closing isn't enough if a child was forked meanwhile
                unlock = struct.pack("hhqqi", fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, unlock)


def cached(
    kind: str,
    key: object,
    make: Callable[[Path], object],
    cache_dir: PathLike | None = None,
    again: bool = False,
) -> Path:
    """The cache's file for `key`, which `make(path)` writes if it is missing, or `again`.

    `kind` names the format and its version. `key` holds the source and every setting.
    """
    path = cache_root(cache_dir) / kind / digest(key)
    if path.exists() and not again:
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with taking_turns(path.with_suffix(".lock")):
            if again or not path.exists():
                _remove_leftovers_once(path.parent)
                with atomic(path, replace=again) as temporary:
                    make(temporary)
    except OSError as error:
        if not str(error.filename).startswith(str(path.parents[1])) and path.parent.is_dir():
            raise
        raise Unwritable(path.parents[1], error.strerror) from error
    return path


def opened(
    kind: str,
    key: object,
    make: Callable[[Path], object],
    read: Callable[[Path], T],
    cache_dir: PathLike | None = None,
) -> T:
    """`read` of a cached file. A ValueError from it means damage, and the file is made again."""
    path = cached(kind, key, make, cache_dir)
    try:
        return read(path)
    except ValueError:
        return read(cached(kind, key, make, cache_dir, again=True))


def read_npz(file: IO[bytes]) -> dict[str, Any]:
    """All arrays of an `.npz` file. Damage of any kind raises `ValueError`."""
    import numpy as np

    try:
        # NumPy alone would act on a damaged header before the checksum is reached.
        if bad := zipfile.ZipFile(file).testzip():
            raise ValueError(f"the checksum of {bad} is wrong")
        file.seek(0)
        with np.load(file) as stored:
            return parsing_safely(lambda: dict(stored))
    except Exception as error:  # zipfile raises about ten types for a damaged file
        raise ValueError(str(error)) from error


def write_json(path: PathLike, value: object) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """Reads one of tfpipe's JSON files, whose `version` may be up to `newest`."""
    return parse_json(path.read_bytes(), path, newest)


def parse_json(data: bytes, path: PathLike, newest: int) -> dict[str, Any]:
    try:
        value = json.loads(data)
        version = int(value["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is damaged, or was not written by tfpipe ({error!r}).") from error
    check_version(path, version, newest)
    return value


def check_version(path: PathLike, version: int, newest: int) -> None:
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, and this tfpipe reads up to {newest}. "
            "Upgrade tfpipe."
        )
