"""Finding, writing and removing files, alike in a folder and in a bucket."""

import fnmatch
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO, TypeVar

from tfpipe.errors import DataError
from tfpipe.parallel import threaded
from tfpipe.storage import PathLike, buckets, folders, writing
from tfpipe.storage.retries import patiently

A = TypeVar("A")
B = TypeVar("B")
_AT_ONCE = 32  # concurrent requests to a metadata server


@dataclass(frozen=True)
class File:
    """A file or an object, as it was when it was found.

    Attributes:
        name: As the user knows it.
        path: An absolute path, or a URL.
        modified: In nanoseconds. None if a later time doesn't count as a change.
        version: Differs after any write, even one that keeps the date: the ctime, or the ETag.
        inode: The device and inode, which a file's links share.
    """

    name: str
    path: str
    size: int
    modified: int | None = None
    version: str = ""
    inode: tuple[int, int] | None = None


def is_remote(name: str) -> bool:
    return "://" in name


def named(path: PathLike) -> str:
    """The path as text. `Path` collapses the two slashes of a URL, so this restores them."""
    return re.sub(rf"^({'|'.join(buckets.SCHEMES)}):/(?!/)", r"\1://", os.fspath(path))


def absolute(path: PathLike) -> str:
    name = named(path)
    return name if is_remote(name) else os.path.abspath(os.path.expanduser(name))


def stat(name: str) -> File | None:
    """None if there is nothing of that name."""
    if is_remote(name):
        with suppress(FileNotFoundError):
            return _object(name, buckets.head(name))
        return None
    if (status := folders.status(name)) is None:
        return None
    if not S_ISREG(status.st_mode):
        raise DataError(f"{name} is not a file. Give a pattern for the shards, like DIR/train-*.")
    inode = (status.st_dev, status.st_ino) if status.st_ino else None
    times = status.st_mtime_ns, str(status.st_ctime_ns)
    return File(name, os.path.abspath(name), status.st_size, *times, inode)


def stat_all(names: Sequence[str]) -> list[File | None]:
    return ask_all(stat, names)


def ask_all(ask: Callable[[A], B], names: Sequence[A]) -> list[B]:
    """`map`, for many short questions to a metadata server."""
    shares = [names[first::_AT_ONCE] for first in range(min(len(names), _AT_ONCE))]
    found = list(threaded(lambda some: list(map(ask, some)), shares, _AT_ONCE, name="stat"))
    return [found[number % _AT_ONCE][number // _AT_ONCE] for number in range(len(names))]


def _object(url: str, meta: buckets.Meta) -> File:
    modified = int(meta["last_modified"].timestamp()) * 10**9
    return File(url, url, meta["size"], modified, meta["e_tag"] or "")


def matching(pattern: str) -> list[File]:
    """What `glob` finds, in name order."""
    if is_remote(pattern):
        fixed = re.split(r"[*?[]", pattern.replace("[[]", "\0"))[0].replace("\0", "[")
        folder = fixed.rpartition("/")[0]
        deep = "**" in pattern or pattern.count("/") > folder.count("/") + 1
        with suppress(FileNotFoundError):
            found = sorted(buckets.listed(folder, deep).items())
            return [_object(url, meta) for url, meta in found if matches(url, pattern)]
        return []
    names = folders.glob(pattern)
    files = stat_all(names)
    for name in (name for name, file in zip(names, files, strict=True) if file is None):
        raise folders.broken_link(name)
    return list(filter(None, files))


def matches(name: str, pattern: str) -> bool:
    """As in `glob`: no wildcard stands for a slash or a leading dot, and `**` is any folders."""

    def fits(parts: list[str], wanted: list[str]) -> bool:
        if not parts or not wanted:
            return parts == wanted
        if parts[0].startswith(".") and not wanted[0].startswith("."):
            return wanted[0] == "**" and fits(parts, wanted[1:])
        if wanted[0] == "**":
            return fits(parts, wanted[1:]) or fits(parts[1:], wanted) or fits(parts[1:], wanted[1:])
        return fnmatch.fnmatchcase(parts[0], wanted[0]) and fits(parts[1:], wanted[1:])

    return fits(name.split("/"), pattern.split("/"))


def inside(folder: str) -> list[str]:
    """The names of a folder's files, without the folder. A missing folder has none."""
    if not is_remote(folder):
        return [child.name for child in folders.children(folder, True) if not child.is_folder]
    with suppress(FileNotFoundError):
        return sorted(map(os.path.basename, buckets.listed(folder, deep=False)))
    return []


@contextmanager
def created(name: str) -> Iterator[BinaryIO]:
    """A file to write, which gets its name only if the block ends without an error."""
    if is_remote(name):
        with tempfile.NamedTemporaryFile(prefix="tfpipe-") as spool:
            yield spool  # type: ignore[misc]
            spool.flush()
            buckets.upload(name, Path(spool.name))
    else:
        with writing.atomic(name) as path, patiently(name, lambda: open(path, "wb")) as file:
            yield file


def move(source: str, target: str) -> None:
    rename = buckets.move if is_remote(source) else os.replace
    patiently(source, lambda: rename(source, target))


def remove(name: str) -> None:
    with suppress(FileNotFoundError):
        patiently(name, lambda: (buckets.remove if is_remote(name) else os.unlink)(name))


def empty_folder(folder: str) -> None:
    """Removes the files that are directly in it."""
    names = [os.path.join(folder, name) for name in inside(folder)]
    list(threaded(remove, names, _AT_ONCE, name="remove"))
