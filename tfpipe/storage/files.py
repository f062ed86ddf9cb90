"""Finding, writing and removing files, alike in a folder and in a bucket."""

import fnmatch
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO, NamedTuple, TypeVar

from tfpipe.errors import DataError, indented_lines
from tfpipe.parallel import threaded_map
from tfpipe.storage import PathLike, buckets, folders, writing
from tfpipe.storage.faults import storage_call

A = TypeVar("A")
B = TypeVar("B")
_AT_ONCE = 32  # concurrent requests to a metadata server

NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,6})(-of-)(\d{1,6})(\D.*)?", re.DOTALL)
_BRACES = re.compile(r"\{(?:(\d{1,9})\.\.(\d{1,9})|([^{}/]*,[^{}/]*))\}")
_MOST_EXPANDED = 10**6
_OWN_HASH = re.compile(r"^-[0-9a-f]{16}(?=\.)")  # after the numbers, in some of Hugging Face's sets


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


def repeats(files: Iterable[File]) -> Iterator[tuple[File, File]]:
    """Each file that came before, also through a link, paired with its first mention."""
    first: dict[object, File] = {}
    for file in files:
        # Size and date must agree too, since a mount may make up its inodes.
        key = (file.inode, file.size, file.modified) if file.inode and file.size else file.path
        if key in first:
            yield first[key], file
        else:
            first[key] = file


def is_remote(name: str) -> bool:
    return "://" in name


def path_as_text(path: PathLike) -> str:
    """The path as text. `Path` collapses the two slashes of a URL, so this restores them."""
    return re.sub(rf"^({'|'.join(buckets.SCHEMES)}):/(?!/)", r"\1://", os.fspath(path))


def absolute(path: PathLike) -> str:
    name = path_as_text(path)
    if is_remote(name):
        return name
    return os.path.abspath(os.path.expanduser(name))


def stat(name: str) -> File | None:
    """None if there is nothing of that name."""
    if is_remote(name):
        with suppress(FileNotFoundError):
            return _object(name, buckets.head(name))
        return None
    status = folders.status(name)
    if status is None:
        return None
    if not S_ISREG(status.st_mode):
        raise DataError(f"{name} is not a file. Give a pattern for the shards, like DIR/train-*.")
    inode = None
    if status.st_ino:
        inode = (status.st_dev, status.st_ino)
    version = str(status.st_ctime_ns)
    return File(name, os.path.abspath(name), status.st_size, status.st_mtime_ns, version, inode)


def is_folder(name: str) -> bool:
    """In a bucket, that is any name without wildcards that is no object."""
    if not is_remote(name):
        return folders.is_folder(name)
    if re.search(r"[*?[{]", name):
        return False
    return name.endswith("/") or name.count("/") == 2 or not stat(name)


def stat_all(names: Sequence[str]) -> list[File | None]:
    return map_concurrently(stat, names)


def map_concurrently(ask: Callable[[A], B], names: Sequence[A]) -> list[B]:
    """`map`, for many short questions to a metadata server."""
    shares = [names[first::_AT_ONCE] for first in range(min(len(names), _AT_ONCE))]
    answers = list(threaded_map(lambda some: list(map(ask, some)), shares, _AT_ONCE, name="stat"))
    return [answers[number % _AT_ONCE][number // _AT_ONCE] for number in range(len(names))]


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
            objects = sorted(buckets.list_objects(folder, deep).items())
            return [_object(url, meta) for url, meta in objects if matches(url, pattern)]
        return []
    names = folders.glob(pattern)
    files = stat_all(names)
    if None in files:
        raise folders.broken_link(names[files.index(None)])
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


def names_in(folder: str) -> list[str]:
    """The names of a folder's files, without the folder. A missing folder has none."""
    if not is_remote(folder):
        return [child.name for child in folders.children(folder, True) if not child.is_folder]
    with suppress(FileNotFoundError):
        return sorted(map(os.path.basename, buckets.list_objects(folder, deep=False)))
    return []


@contextmanager
def creating(name: str) -> Iterator[BinaryIO]:
    """A file to write, which gets its name only if the block ends without an error."""
    if is_remote(name):
        with tempfile.NamedTemporaryFile(prefix="tfpipe-") as spool:
            yield spool  # type: ignore[misc]
            spool.flush()
            buckets.upload(name, Path(spool.name))
    else:
        with writing.atomic(name) as path, storage_call(name, lambda: open(path, "wb")) as file:
            yield file


def move(source: str, target: str) -> None:
    rename = buckets.move if is_remote(source) else os.replace
    storage_call(source, lambda: rename(source, target))


def remove(name: str) -> None:
    with suppress(FileNotFoundError):
        storage_call(name, lambda: (buckets.remove if is_remote(name) else os.unlink)(name))


def empty_folder(folder: str) -> None:
    """Removes the files that are directly in it."""
    names = [os.path.join(folder, name) for name in names_in(folder)]
    list(threaded_map(remove, names, _AT_ONCE, name="remove"))


def expand_pattern(pattern: str) -> tuple[list[File], str]:
    """The files, and the pattern as it was read.

    Brackets are first taken as part of a name, as in `run [2]`, and then as wildcards.
    """
    parts = (pattern if is_remote(pattern) else os.path.expanduser(pattern)).split("/")
    escaped = [part.replace("[", "[[]") for part in parts]
    readings = ("/".join(escaped[:count] + parts[count:]) for count in range(len(parts), -1, -1))
    for reading in dict.fromkeys(readings):
        files = matching(reading)
        if files:
            return files, reading
    if is_remote(pattern):
        hint = "the bucket's name"
    else:
        hint = "the working directory"
    raise DataError(f"No file matches {pattern}. Check the path, and {hint}.")


def expand_braces(pattern: str) -> list[str]:
    """The patterns that `{000..099}` and `{a,b}` stand for, as in a shell."""
    braces = _BRACES.search(pattern)
    if not braces:
        return [pattern]
    first, last, listed = braces.groups()
    if listed:
        words = listed.split(",")
    else:
        width = len(first) if first.startswith("0") else 0
        numbers = range(int(first), int(last) + 1)[: _MOST_EXPANDED + 1]
        words = [f"{number:0{width}}" for number in numbers]
    rests = expand_braces(pattern[braces.end() :])
    if not 0 < len(words) * len(rests) <= _MOST_EXPANDED:
        raise DataError(
            f"{pattern} must stand for 1 to {_MOST_EXPANDED:,} names. Check its braces."
        )
    return [pattern[: braces.start()] + word + rest for word in words for rest in rests]


class _SetName(NamedTuple):
    """Its shards are named `{start}{digits}-of-{total}{end}`."""

    start: str
    total: str
    end: str


class _ShardOfSet(NamedTuple):
    folder: str
    digits: str


def missing_shards(names: Sequence[str], pattern: str) -> list[str]:
    """Of sets named like `-00001-of-00004`: the shards that `pattern` would match, but are missing.

    A set may be spread over folders, and several folders may each hold a set of one name.
    """
    sets: dict[_SetName, list[_ShardOfSet]] = defaultdict(list)
    for folder, name in map(os.path.split, names):
        numbered = NUMBERED.fullmatch(name)
        if numbered:
            start, digits, _, total, end = numbered.groups("")
            sets[_SetName(start, total, _OWN_HASH.sub("", end))].append(_ShardOfSet(folder, digits))

    problems = []
    name_pattern = os.path.basename(pattern).replace("**", "*")
    for set_name, members in sets.items():
        missing = _missing_members(set_name, members, name_pattern)
        if missing:
            problems.append(
                f"{len(missing):,} of {int(set_name.total):,} shards are missing. Copy or write "
                "them again. To read only some, pass a list of their names."
                + indented_lines(missing, 10)
            )

    places = Counter((members[0].folder, name.start, name.end) for name, members in sets.items())
    for (folder, start, _), set_count in places.items():
        if set_count > 1:
            problems.append(
                f"{os.path.join(folder, start)}* holds sets with different numbers of shards, so "
                "one may be an older copy. Delete it, or pass a list with a pattern for each set."
            )
    return problems


def _missing_members(
    set_name: _SetName, members: list[_ShardOfSet], name_pattern: str
) -> list[str]:
    total = int(set_name.total)
    counts = Counter(int(member.digits) for member in members)
    first = 1 if not counts[0] and counts[total] else 0  # some writers count from 1
    copies = max(counts.values())
    width = min(len(member.digits) for member in members)
    missing = []
    for number in range(first, first + total):
        if counts[number] == copies:
            continue
        name = f"{set_name.start}{number:0{width}}-of-{set_name.total}{set_name.end}"
        if matches(name, name_pattern):
            having = {m.folder for m in members if int(m.digits) == number} if copies > 1 else ()
            lacking = (member.folder for member in members if member.folder not in having)
            missing.append(os.path.join(next(lacking, members[0].folder), name))
    return missing
