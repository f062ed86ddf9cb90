"""The one lister of folders, and the tests of what a path is.

`glob`, `os.walk` and `os.path.exists` take any error for "nothing there", which would leave data
out without a word. These functions wait for a passing fault, and raise `DataError` for others.
"""

import errno
import fnmatch
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from glob import has_magic
from pathlib import Path
from typing import TypeVar

from tfpipe.errors import DataError
from tfpipe.storage import PathLike
from tfpipe.storage.faults import storage_call

T = TypeVar("T")
Stamp = tuple[int, int, int]

_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
_remembered: ContextVar[dict[str, dict[str, "Child"]] | None] = ContextVar("listings", default=None)


def _unless_missing(path: PathLike, verb: str, call: Callable[[], T]) -> T | None:
    """The result of `call`, or None if there is nothing at `path`."""
    try:
        return storage_call(path, call)
    except OSError as error:
        if error.errno in _NOTHING_THERE:
            return None
        raise DataError(f"Can't {verb} {path}: {error.strerror}.") from error


def status(path: PathLike) -> os.stat_result | None:
    """None if there is nothing of that name."""
    return _unless_missing(path, "read", lambda: os.stat(path))


def exists(path: PathLike) -> bool:
    return status(path) is not None


def is_folder(path: PathLike) -> bool:
    siblings = _listed_beside(path)
    if siblings is not None:
        child = siblings.get(os.path.basename(path))
        return child is not None and child.is_folder
    stat_result = status(path)
    return stat_result is not None and stat.S_ISDIR(stat_result.st_mode)


def is_file(path: PathLike) -> bool:
    siblings = _listed_beside(path)
    if siblings is not None:
        child = siblings.get(os.path.basename(path))
        return child is not None and child.is_file
    stat_result = status(path)
    return stat_result is not None and stat.S_ISREG(stat_result.st_mode)


def _listed_beside(path: PathLike) -> dict[str, "Child"] | None:
    """The entries of the folder that `path` is in, if `listing_once` remembers them."""
    folder, name = os.path.split(path)
    listings = _remembered.get()
    if listings is None or name in ("", ".", ".."):
        return None
    return listings.get(folder or ".")


def real_path(path: PathLike) -> str:
    """The absolute path without links. That of a missing file is only made absolute."""
    resolved = _unless_missing(path, "read", lambda: os.path.realpath(path, strict=True))
    return resolved or os.path.abspath(path)


def common_folder(paths: Iterable[PathLike]) -> list[str]:
    """The deepest folder that holds them all, in a list, which is empty if there are none."""
    parents = {os.path.dirname(os.path.abspath(path)) for path in paths}
    if parents:
        return [os.path.commonpath(list(parents))]
    return []


def stamp(path: PathLike) -> Stamp:
    """Changes whenever the file does; ctime catches a rewrite that kept the size and mtime."""
    return stamp_of(storage_call(path, lambda: os.stat(path)))


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Child:
    """An entry of a folder. Unless it is a link, the listing has said what it is."""

    def __init__(self, entry: os.DirEntry[str], path: str) -> None:
        self.name = entry.name
        self.text = path
        self._entry = entry

    @property
    def path(self) -> Path:
        return Path(self.text)

    @cached_property
    def is_folder(self) -> bool:
        return bool(_unless_missing(self.text, "read", self._entry.is_dir))

    @cached_property
    def is_file(self) -> bool:
        return bool(_unless_missing(self.text, "read", self._entry.is_file))

    def check_not_broken(self) -> None:
        """Raises `DataError` for a link that leads nowhere. Its target may not be mounted."""
        if not (self.is_folder or self.is_file or exists(self.text)):
            raise broken_link(self.text)


def broken_link(name: str) -> DataError:
    return DataError(f"{name} is a broken link, or has just been deleted. Restore or remove it.")


def children(folder: PathLike, hidden: bool = False) -> list[Child]:
    """A folder's entries in name order. A missing folder has none."""
    folder = os.fspath(folder)
    remembered = _remembered.get()
    listings = {} if remembered is None else remembered
    name = folder or "."
    if name not in listings:
        entries = _unless_missing(name, "list", lambda: list(os.scandir(name))) or []
        entries.sort(key=lambda entry: entry.name)
        listings[name] = {e.name: Child(e, os.path.join(folder, e.name)) for e in entries}
    # lost+found is the file system's own, and only root may list it.
    listed = [child for child in listings[name].values() if child.name != "lost+found"]
    if hidden:
        return listed
    return [child for child in listed if not child.name.startswith(".")]


@contextmanager
def listing_once() -> Iterator[None]:
    """Inside, this thread lists each folder only once, and learns from that what a path is."""
    outer = _remembered.get()
    token = _remembered.set({} if outer is None else outer)
    try:
        yield
    finally:
        _remembered.reset(token)


def files_below(folder: PathLike, hidden: bool = False) -> Iterator[Child]:
    """All but the folders below `folder`. Links to folders are followed, once each."""
    seen: set[str] = set()

    def walk(parent: PathLike) -> Iterator[Child]:
        inside = children(parent, hidden)
        yield from (child for child in inside if not child.is_folder)
        for child in inside:
            if child.is_folder:
                if not seen:
                    seen.add(real_path(folder))
                real = real_path(child.text)
                if real not in seen:
                    seen.add(real)
                    yield from walk(child.text)

    return walk(folder)


def named_like(folder: PathLike, pattern: str) -> list[Path]:
    """The entries whose names match. Nothing in `folder` is taken for a wildcard."""
    return [child.path for child in children(folder) if fnmatch.fnmatchcase(child.name, pattern)]


def glob(pattern: str) -> list[str]:
    """The paths that match, in name order. `**` is any folders, and wildcards skip hidden names."""
    start = "/" if pattern.startswith("/") else ""
    parts = pattern.removeprefix("/").split("/")
    return sorted(set(_matching(start, parts, ())))


def _matching(path: str, parts: list[str], above: tuple[str, ...]) -> Iterator[str]:
    """`above` holds the real folders that `**` is inside, so that a loop of links ends."""
    part = parts[0]
    rest = parts[1:]
    if not has_magic(part):
        inner = os.path.join(path, part)
        if rest:
            yield from _matching(inner, rest, ())
        elif _unless_missing(inner, "read", lambda: os.lstat(inner)):
            yield inner
        return
    if part == "**":
        real = real_path(path or ".")
        if real in above:
            return
        yield from _matching(path, rest or ["*"], ())
        rest = parts
        above = (*above, real)
    for child in children(path, hidden=part.startswith(".")):
        if not fnmatch.fnmatchcase(child.name, part):
            continue
        if not rest:
            yield child.text
            continue
        child.check_not_broken()
        if child.is_folder:
            yield from _matching(child.text, rest, above)
