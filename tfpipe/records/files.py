"""From a pattern or a list to the shards that it means, and what is wrong with that set."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tfpipe.console import warn
from tfpipe.errors import DataError, listing
from tfpipe.storage import files as storage
from tfpipe.storage.cache import PathLike
from tfpipe.storage.files import File, is_remote

Files = PathLike | Iterable[PathLike]

NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,6})(-of-)(\d{1,6})(\D.*)?", re.DOTALL)


def shard_name(prefix: str, number: int, total: int) -> str:
    return f"{prefix}-{number:05}-of-{total:05}"


def patterns_of(files: Files) -> list[str]:
    patterns = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not patterns:
        raise DataError("The list of files is empty. Pass at least one TFRecord file or pattern.")
    return list(map(storage.named, patterns))


def list_shards(files: Files) -> list[File]:
    """Each pattern's matches in name order, and the patterns in the order given."""
    shards, problems = survey(files)
    if problems:
        raise DataError(problems[0])
    return shards


def survey(files: Files) -> tuple[list[File], list[str]]:
    """The shards, and the faults of the set that leave each of them readable."""
    patterns = patterns_of(files)
    shards, problems = [], []
    # A real name wins over its reading as a pattern.
    for pattern, file in zip(patterns, storage.stat_all(patterns), strict=True):
        found, used = ([file], None) if file else _matches(pattern)
        shards += found
        problems += gaps([file.name for file in found], used) if used else []
    indexes = dali_indexes(file.name for file in shards)
    shards = [file for file in shards if file.name not in indexes]
    empty = [file.name for file in shards if not file.size]
    if 0 < len(empty) < len(shards):
        warn(f"These shards have 0 bytes. Did their writing or copying fail?{listing(empty, 10)}")
    return shards, [*_repeats(shards), *problems]


def _matches(pattern: str) -> tuple[list[File], str]:
    """Brackets are first taken as part of a name, as in `run [2]`, and then as wildcards."""
    parts = (pattern if is_remote(pattern) else os.path.expanduser(pattern)).split("/")
    plain = [part.replace("[", "[[]") for part in parts]
    readings = ("/".join(plain[:count] + parts[count:]) for count in range(len(parts), -1, -1))
    for reading in dict.fromkeys(readings):
        if found := storage.matching(reading):
            return found, reading
    hint = "the bucket's name" if is_remote(pattern) else "the working directory"
    raise DataError(f"No file matches {pattern}. Check the path, and {hint}.")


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


def gaps(names: Sequence[str], pattern: str) -> list[str]:
    """Of sets named like `-00001-of-00004`: the shards that `pattern` would match, but are missing.

    A set may be spread over folders, and several folders may each hold a set of one name.
    """
    sets: dict[tuple[str, str, str], list[tuple[str, str]]] = defaultdict(list)
    for folder, name in map(os.path.split, names):
        if found := NUMBERED.fullmatch(name):
            sets[found[1], found[4], found[5] or ""].append((folder, found[2]))
    problems, wanted = [], os.path.basename(pattern).replace("**", "*")
    for (start, total, end), members in sets.items():
        counts = Counter(int(number) for _, number in members)
        first = int(not counts[0] and counts[int(total)] > 0)  # some writers count from 1
        most, width = max(counts.values()), min(len(number) for _, number in members)
        missing = []
        for number in (n for n in range(first, first + int(total)) if counts[n] < most):
            name = f"{start}{number:0{width}}-of-{total}{end}"
            having = {folder for folder, own in members if int(own) == number} if most > 1 else ()
            if storage.matches(name, wanted):
                folder = next((f for f, _ in members if f not in having), members[0][0])
                missing.append(os.path.join(folder, name))
        if missing:
            problems.append(
                f"{len(missing):,} of {int(total):,} shards are missing. Copy or write them again. "
                f"To read only some, pass a list of their names.{listing(missing, 10)}"
            )
    kinds = Counter((m[0][0], start, end) for (start, _, end), m in sets.items())
    for folder, start, _ in (kind for kind, count in kinds.items() if count > 1):
        warn(
            f"{os.path.join(folder, start)}* holds sets with different numbers of shards. If one "
            "is an older copy, its records come twice."
        )
    return problems
