"""From a file's bytes to its lines."""

import gzip
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from tfpipe.errors import DataError, indented_lines
from tfpipe.storage import PathLike, handles

MAX_LINE = 2**24  # characters, in a line or a cell
SAMPLE = 200  # lines or rows that decide how a file is read
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


@contextmanager
def open_text(path: PathLike, newline: str = "") -> Iterator[IO[str]]:
    """A UTF-8 file, which may be compressed. Bytes that aren't UTF-8 become lone surrogates."""
    try:
        with handles.open_file(path, 2**18) as data:
            unpacked = _unpacked(path, data)
            with io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape", newline) as file:
                yield file
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Can't read {path}: {reason}. Check the path and the file.") from error


def lines(path: PathLike, newline: str = "") -> Iterator[str]:
    """The lines of a UTF-8 file, which may be compressed, with their endings."""
    with open_text(path, newline) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
            if ("\0" in line or not line.isascii()) and _NOT_UTF8.search(line):
                raise DataError(
                    f"{path}, line {number} is not UTF-8 text. Save the file with the "
                    "encoding UTF-8 (in a spreadsheet: 'CSV UTF-8'), without NUL characters."
                )
            if len(line) == MAX_LINE:
                raise DataError(
                    f"{path}, line {number} is longer than the limit of {MAX_LINE:,} "
                    "characters. Split it."
                )
            yield line


def _unpacked(path: PathLike, data: IO[bytes]) -> Any:
    suffix = str(path).lower().rpartition(".")[2]
    if suffix in ("zst", "zstd"):
        import pyarrow as pa

        return io.BufferedReader(pa.CompressedInputStream(data, "zstd"), 2**16)
    if suffix != "zip":
        return gzip.open(data) if suffix == "gz" else data
    with zipfile.ZipFile(data) as archive:  # the member stays open
        names = [n for n in archive.namelist() if n.rpartition("/")[2][:1] not in ("", ".")]
        if len(names) != 1:
            raise DataError(
                f"{path} holds {len(names):,} files, and must hold one. Unpack the one that you "
                f"mean.{indented_lines(names, 5)}"
            )
        return archive.open(names[0])


def whole_lines(path: PathLike, remedy: str = "Remove it.") -> Iterator[str]:
    """The lines without their endings, for formats in which each line counts.

    A carriage return ends a line in a file that has no line feeds. A mixture is a `DataError`.
    """
    source = lines(path)
    first = list(itertools.islice(source, SAMPLE))
    end = "\n" if any(line[-1] == "\n" for line in first) else "\r"
    number = 1
    text = ""
    for line in itertools.chain(first, source):
        more = line.rstrip("\r\n")
        if (text and more) or (end == "\r" and line[-1] == "\n"):
            raise DataError(
                f"{path}, line {number} has a carriage return that may be text or a line's end, "
                f"since the file has line feeds too. {remedy}"
            )
        text += more
        if line[-1] == end:
            yield text
            number = number + 1
            text = ""
    if text:
        yield text
