"""Finds the shards that a pattern or a list names, and checks that the set is complete."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tfpipe.arguments import as_list
from tfpipe.console import warn
from tfpipe.errors import DataError, indented_lines
from tfpipe.storage import PathLike, folders
from tfpipe.storage import files as storage
from tfpipe.storage.files import File, expand_pattern, missing_shards

ShardPatterns = PathLike | Iterable[PathLike]


def shard_name(prefix: str, number: int, total: int) -> str:
    return f"{prefix}-{number:05}-of-{total:05}"


def patterns_of(files: ShardPatterns) -> list[str]:
    patterns = as_list(files)
    if not patterns:
        raise DataError("The list of files is empty. Pass at least one TFRecord file or pattern.")
    return list(map(storage.path_as_text, patterns))


def list_shards(files: ShardPatterns) -> list[File]:
    """Each pattern's matches in name order, and the patterns in the order given."""
    shards, problems = survey(files)
    if problems:
        raise DataError(problems[0])
    return shards


def survey(files: ShardPatterns) -> tuple[list[File], list[str]]:
    """The shards, and a message for each one that is missing from its set or comes twice."""
    patterns = [word for pattern in patterns_of(files) for word in _without_braces(pattern)]
    shards = []
    problems = []
    # A real name wins over its reading as a pattern.
    for pattern, file in zip(patterns, storage.stat_all(patterns), strict=True):
        if file:
            shards.append(file)
            continue
        matches, reading = expand_pattern(pattern)
        shards += matches
        problems += missing_shards([match.name for match in matches], reading)
    indexes = dali_indexes(file.name for file in shards)
    shards = [file for file in shards if file.name not in indexes]
    empty = [file.name for file in shards if not file.size]
    if 0 < len(empty) < len(shards):
        warn(
            "These shards have 0 bytes. Did their writing or copying fail?"
            + indented_lines(empty, 10)
        )
    return shards, [*_repeats(shards), *problems]


def _without_braces(pattern: str) -> list[str]:
    """A folder may have braces in its name."""
    if "{" not in pattern:
        return [pattern]
    folder, name = os.path.split(pattern)
    if storage.stat(pattern) or ("{" not in name and folders.is_folder(folder)):
        return [pattern]
    return storage.expand_braces(pattern)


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
    for other, file in storage.repeats(shards):
        if other.path != file.path:
            yield (
                f"{other.name} and {file.name} are the same file, through a link, so its records "
                "would come twice. Remove the link, or narrow the pattern."
            )
