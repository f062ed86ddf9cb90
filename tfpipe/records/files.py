"""Finds the shards that a pattern or a list names, and checks that the set is complete."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tfpipe.console import warn
from tfpipe.errors import DataError, listing, several
from tfpipe.storage import PathLike
from tfpipe.storage import files as storage
from tfpipe.storage.files import File
from tfpipe.storage.patterns import gaps, matches

Files = PathLike | Iterable[PathLike]


def shard_name(prefix: str, number: int, total: int) -> str:
    return f"{prefix}-{number:05}-of-{total:05}"


def patterns_of(files: Files) -> list[str]:
    if not (patterns := several(files)):
        raise DataError("The list of files is empty. Pass at least one TFRecord file or pattern.")
    return list(map(storage.named, patterns))


def list_shards(files: Files) -> list[File]:
    """Each pattern's matches in name order, and the patterns in the order given."""
    shards, problems = survey(files)
    if problems:
        raise DataError(problems[0])
    return shards


def survey(files: Files) -> tuple[list[File], list[str]]:
    """The shards, and a message for each one that is missing from its set or comes twice."""
    patterns = patterns_of(files)
    shards, problems = [], []
    # A real name wins over its reading as a pattern.
    for pattern, file in zip(patterns, storage.stat_all(patterns), strict=True):
        found, used = ([file], None) if file else matches(pattern)
        shards += found
        problems += gaps([file.name for file in found], used) if used else []
    indexes = dali_indexes(file.name for file in shards)
    shards = [file for file in shards if file.name not in indexes]
    empty = [file.name for file in shards if not file.size]
    if 0 < len(empty) < len(shards):
        warn(f"These shards have 0 bytes. Did their writing or copying fail?{listing(empty, 10)}")
    return shards, [*_repeats(shards), *problems]


def dali_indexes(names: Iterable[str]) -> set[str]:
    """NVIDIA DALI keeps its indexes as SHARD.idx, which a pattern for the shards also matches."""
    known = set(names)
    return known & {f"{name}.idx" for name in known}


def listed_twice(paths: Iterable[str]) -> Iterator[str]:
    for path, count in Counter(paths).items():
        if count > 1:
            yield f"{path} is listed {count} times. List each file once."


def _repeats(shards: Sequence[File]) -> Iterator[str]:
    yield from listed_twice(file.path for file in shards)
    first: dict[object, File] = {}
    for file in (file for file in shards if file.inode and file.size):
        other = first.setdefault((file.inode, file.size, file.modified), file)
        if other.path != file.path:
            yield (
                f"{other.name} and {file.name} are the same file, through a link, so its records "
                "would come twice. Remove the link, or narrow the pattern."
            )
