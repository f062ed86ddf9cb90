"""Whether two pieces of work are the same: those of two ranks, or today's and a stored one.

An identity is a dict of JSON values. Where one is stored, its keys and values are part of the
format. So they hold no text that is meant for display, and no name that the code may change.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tfpipe.errors import UsageError, indented_lines
from tfpipe.storage import PathLike, folders, handles

Identity = Mapping[str, Any]
ANY = ...  # a value that matches any other


class Difference(NamedTuple):
    key: str
    first: Any
    second: Any


def differences(first: Identity, second: Identity, absent: Any = ANY) -> list[Difference]:
    """The keys whose values differ. Where one identity lacks a key, its value is `absent`."""
    differing = []
    for key in {**second, **first}:
        values = first.get(key, absent), second.get(key, absent)
        if not any(value is ANY for value in values) and values[0] != values[1]:
            differing.append(Difference(key, *values))
    return differing


def changes(stored: Identity, now: Identity) -> list[Difference]:
    """What has changed since `stored` was written. A later release may have added keys."""
    return differences(stored, as_stored(now))


def check_unchanged(
    stored: Identity,
    now: Identity,
    problem: str,
    describe: Callable[[str, Any], object] = lambda key, value: value,
) -> None:
    """Raises `UsageError` with `problem`, and a line for each change."""
    lines = [
        f"{key}: was {describe(key, before)}, is now {describe(key, after)}"
        for key, before, after in changes(stored, now)
    ]
    if lines:
        raise UsageError(problem + indented_lines(lines))


def as_stored(value: Any) -> Any:
    """The value as it comes back from a JSON file, where a tuple becomes a list."""
    return json.loads(json.dumps(value))


def stable_name(value: object) -> str:
    """The name of a value's class in an identity. Ours state it, so that they can be renamed."""
    return vars(type(value)).get("stable_name", type(value).__name__)


def digest(value: object) -> str:
    """A short name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def sha256_of_files(paths: Iterable[PathLike]) -> str:
    """Of their contents, end to end."""
    sha256 = hashlib.sha256()
    for path in paths:
        with handles.open_file(path) as file:
            while piece := file.read(2**22):
                sha256.update(piece)
    return sha256.hexdigest()


def file_identity(path: PathLike) -> list[object]:
    return [folders.real_path(path), *folders.stamp(path)]
