"""The errors that tfpipe raises, and how they cross TensorFlow's graph."""

import importlib
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from types import ModuleType


class Error(Exception):
    """The base of tfpipe's errors. The message says what went wrong, and what to do about it."""

    # Without this, AutoGraph turns an error that a map raises into a `StagingError`.
    ag_pass_through = True


class DataError(Error):
    """Bad data. The message names the file, the record, row or patient, and the remedy.

    If one example of a pipeline is at fault, `index` is its number.
    """

    index: int | None = None
    spoils_file = False  # whether all examples from the same file would fail too


class Undecodable(DataError):
    """A damaged image. The message is to follow the image's name, which the decoder lacks."""


class SystemFault(DataError):
    """Something other than an example is at fault, so skipping one would hide the cause."""


class StorageError(SystemFault):
    """The storage kept failing. That says nothing about the file, so it never counts as damage."""


class UsageError(Error, ValueError):
    """A wrong argument, or a job that was launched in a way that can't work."""


def is_damage(error: BaseException | None) -> bool:
    """Whether `error` tells of an example, and not of the storage, the network or the memory."""
    while error is not None:
        if isinstance(error, _OF_THE_SYSTEM) or (isinstance(error, OSError) and error.errno):
            return False
        if isinstance(error, ValueError) and "os_error_code" in str(error):  # TensorStore's
            return False
        error = error.__cause__ or error.__context__
    return True


_OF_THE_SYSTEM = (SystemFault, MemoryError, ConnectionError, TimeoutError, BrokenExecutor)


def with_index(error: DataError, index: int) -> DataError:
    gap = "\n" if "\n" in str(error) else " "
    named = DataError(f"{error}{gap}{_INDEX_IS}{index}.")
    named.index = index
    return named


_INDEX_IS = "The example's index is "


def indented_lines(problems: Sequence[str], most: int = 50) -> str:
    """Indented lines, to follow a message's first line."""
    lines = [line if "\n" in line else shortened(line, 600) for line in problems[:most]]
    if len(problems) > most:
        lines.append(f"... and {len(problems) - most} more")
    return "".join(f"\n  {line}" for line in lines)


def shortened(text: str, most: int = 60) -> str:
    """A user's text for a message: on one line, and without its middle if it is long."""
    if len(text) > most:
        text = f"{text[: most // 2]}...{text[-most // 2 :]}"
    return " ".join(text.splitlines())


def some_names(names: Iterable[str], most: int = 30) -> str:
    """Titles or classes for a message, with commas between them."""
    names = list(names)
    listed = ", ".join(map(shortened, names[:most]))
    if len(names) > most:
        return f"{listed} and {len(names) - most:,} more"
    return listed


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed. Run: pip install 'tfpipe[{extra}]'"
        ) from error


@contextmanager
def as_data_error(what: object) -> Iterator[None]:
    """Turns any other exception into a `DataError`, since each library has its own types."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise DataError(f"{what} can't be read: {reason[:400].rstrip('.')}.") from error


def current_error(what: str) -> DataError:
    """A `DataError` for the exception that is being handled, with its traceback in the message.

    Only the message survives a worker's pipe and TensorFlow's graph.
    """
    error = sys.exc_info()[1]
    kind = DataError if is_damage(error) else SystemFault
    if isinstance(error, Undecodable):  # images are decoded late, by whatever needs their pixels
        return kind(str(error))
    if isinstance(error, DataError):  # its message is enough
        return kind(f"{what}: {error}")
    return kind(f"{what}:\n{traceback.format_exc().rstrip()}")


# TensorFlow keeps only the text of an exception that is raised inside a dataset.
_IN_GRAPH = re.compile(r"(DataError|SystemFault): \[\[(.*?)\]\]\n", re.DOTALL)


def marked_for_graph(error: DataError) -> DataError:
    """`error`, with marks around its text that let `data_errors` find it again."""
    kind = DataError if is_damage(error) else SystemFault
    return kind(f"[[{error}]]")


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
        marked = _IN_GRAPH.search(str(error))
        if marked is None:
            raise
        raise _from_graph(*marked.groups()) from None


def _from_graph(kind: str, text: str) -> DataError:
    error = SystemFault(text) if kind == "SystemFault" else DataError(text)
    index = re.search(rf"{_INDEX_IS}(\d+)\.$", text)
    if index:
        error.index = int(index[1])
    return error
