"""Atomic writes, and the cache of files derived from users' data."""

import hashlib
import json
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import filelock
import platformdirs

from tfpipe.errors import DataError, Error, UsageError

T = TypeVar("T")
PathLike = str | os.PathLike[str]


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
def atomic(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` once the block has ended without an error."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hidden from globs, and with the same suffix, by which libraries choose a format.
    temporary = path.with_name(f".tmp-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary
        with open(temporary, "rb") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path, name: str = "*") -> None:
    """Deletes what killed writers left. Call it only with the lock that writers there hold."""
    for path in folder.glob(f".tmp-????????-{name}"):
        path.unlink(missing_ok=True)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Holds `folder` for this process. The kernel frees the lock however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(
            f"Another job is writing to {folder}. Wait for it, end it, or use another folder."
        ) from None
    with held:
        remove_leftovers(folder)
        yield


def cached(
    kind: str, key: object, make: Callable[[Path], object], cache_dir: PathLike | None = None
) -> Path:
    """The cache's file for `key`, written by `make(path)` in one process while the others wait.

    `kind` names the format and its version. `key` holds the source and every setting.
    """
    path = cache_root(cache_dir) / kind / digest(key)
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                remove_leftovers(path.parent, path.name)
                with atomic(path) as temporary:
                    make(temporary)
    except OSError as error:
        if not str(error.filename).startswith(str(path.parents[1])) and path.parent.is_dir():
            raise
        raise Error(
            f"Can't write to the cache {path.parents[1]}: {error.strerror}. "
            "Set TFPIPE_CACHE or cache_dir to a writable folder with room."
        ) from error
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
        path.unlink(missing_ok=True)
        return read(cached(kind, key, make, cache_dir))


def read_npz(file: IO[bytes]) -> dict[str, Any]:
    """All its arrays. Damage of any kind is a ValueError."""
    import numpy as np

    try:
        # NumPy alone would act on a damaged header before the checksum is reached.
        if bad := zipfile.ZipFile(file).testzip():
            raise ValueError(f"the checksum of {bad} is wrong")
        file.seek(0)
        with np.load(file) as stored:
            return dict(stored)
    except Exception as error:  # zipfile has some ten types for it
        raise ValueError(str(error)) from error


def write_json(path: PathLike, value: object) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """One of our versioned JSON files."""
    try:
        value = json.loads(path.read_bytes())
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
