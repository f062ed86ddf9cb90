"""The errors that tfpipe raises, and how they cross TensorFlow's graph."""

import importlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from numbers import Integral, Real
from types import ModuleType
from typing import Any


class Error(Exception):
    """The base of tfpipe's errors. The message says what went wrong, and what to do about it."""

    # Without this, AutoGraph turns an error that a map raises into a `StagingError`.
    ag_pass_through = True


class DataError(Error):
    """Bad data. The message names the file, the record, row or patient, and the remedy."""


class StorageError(DataError):
    """The storage kept failing. That says nothing about the file, so it never counts as damage."""


class UsageError(Error, ValueError):
    """A wrong argument, or a job that was launched in a way that can't work."""


def check_int(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def seconds_from(variable: str, default: float) -> float:
    """The seconds that an environment variable gives."""
    text = os.environ.get(variable) or default
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise UsageError(f"{variable} must be a number of seconds, not {text!r}.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def is_list(value: object) -> bool:
    """Whether `value` is a list, a tuple, a range or an array with one axis."""
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", None) == 1


def several(given: Any) -> list[Any]:
    """An argument that is one name or path, or a list of them, as a list."""
    if given is None:
        return []
    return [given] if isinstance(given, str | os.PathLike) else list(in_fixed_order(given))


def in_fixed_order(given: Any) -> Any:
    """Sorts a set whose order differs between processes: one that holds more than numbers."""

    def numeric(value: object) -> bool:
        return all(map(numeric, value)) if isinstance(value, tuple) else isinstance(value, Real)

    varies = isinstance(given, set | frozenset) and not all(map(numeric, given))
    return sorted(given, key=str) if varies else given


def check_not_a_path(builder: str, given: object) -> None:
    if isinstance(given, str | bytes | os.PathLike):
        raise UsageError(
            f"{builder} takes examples, not the path or text {given!r:.100}. For files, use "
            "from_records, from_volumes or from_text, or a dataset that reads them."
        )


def listing(problems: Sequence[str], most: int = 50) -> str:
    """Indented lines, to follow a message's first line."""
    more = [f"... and {len(problems) - most} more"] if len(problems) > most else []
    return "".join(f"\n  {line}" for line in [*problems[:most], *more])


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed. Run: pip install 'tfpipe[{extra}]'"
        ) from error


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns any other exception into a `DataError`, since each library has its own types."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise DataError(f"{what} can't be read: {reason[:400].rstrip('.')}.") from error


# TensorFlow keeps only the text of an exception that is raised inside a dataset.
_IN_GRAPH = re.compile(r"DataError: \[\[(.*?)\]\]\n", re.DOTALL)


def for_graph(error: DataError) -> DataError:
    """`error`, with marks around its text that let `data_errors` find it again."""
    return DataError(f"[[{error}]]")


@contextmanager
def data_errors() -> Iterator[None]:
    """A context manager that raises a dataset's `DataError` as itself.

    TensorFlow wraps an error that is raised inside a dataset in an `OpError`. Put your own loop
    over a dataset in `with tfpipe.data_errors():` to get the `DataError` back. Other errors pass
    through unchanged.
    """
    try:
        yield
    except Exception as error:
        found = _IN_GRAPH.search(str(error))
        if found is None:
            raise
        raise DataError(found[1]) from None
