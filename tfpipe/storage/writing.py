"""Atomic writes: a file has its name only once it is whole."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tfpipe.errors import DataError
from tfpipe.storage import PathLike, folders, ownership
from tfpipe.storage.retries import patiently, retrying

Write = Callable[[Path], object]  # writes a whole file at the given path

_ABANDONED = 7 * 24 * 3600  # seconds without a write, for another machine's temporary file


@contextmanager
def atomic(path: PathLike, replace: bool = True) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` once the block has ended without an error.

    Args:
        replace: If false, a file that another process made meanwhile stays. Replacing it would
            break that process's open handles on NFS.
    """
    path = Path(path)
    patiently(path.parent, lambda: path.parent.mkdir(parents=True, exist_ok=True))
    # Hidden from globs, and with the same suffix, by which libraries choose a format.
    name = f".tmp-{ownership.process_name()}-{path.name}"
    temporary = ownership.temporary_folder(path.parent) / name
    try:
        yield temporary
        with patiently(path, lambda: open(temporary, "rb")) as file:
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
        if not folders.exists(path):  # a file system without hard links
            os.replace(temporary, path)


def remove_leftovers(folder: Path) -> None:
    """Deletes what killed writers left, and nothing that a writer may still be using."""
    for child in folders.children(folder, hidden=True):
        if not child.name.startswith(".tmp-"):
            continue
        running = ownership.is_running(child.name.split("-")[1])
        with suppress(OSError, DataError):
            old = time.time() - child.path.stat().st_mtime > _ABANDONED
            if running is False or (running is None and old):
                shutil.rmtree(child.path) if child.is_folder else child.path.unlink()


def write(path: PathLike, write_file: Write, replace: bool = True) -> None:
    """Writes a file with `atomic`, and does so again after a passing fault."""

    def attempt() -> None:
        with atomic(path, replace) as temporary:
            write_file(temporary)

    retrying(path, attempt)


def write_bytes(path: PathLike, data: bytes) -> None:
    write(path, lambda temporary: temporary.write_bytes(data))


def write_json(path: PathLike, value: object) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Holds `folder` for this process. If another job takes it over, `atomic` writes fail."""
    with ownership.claimed(folder):
        remove_leftovers(folder)
        yield
