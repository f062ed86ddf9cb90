"""The one table reader: CSV, TSV and lists as people and spreadsheets save them."""

import csv
import gzip
import io
import itertools
import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple

from tfpipe.errors import DataError, listing
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike

MAX_LINE = 2**24  # characters, in a line or a cell
_SAMPLE = 200  # rows that decide the separator, and in which the header must lie
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_WHOLE = re.compile(r"0*([0-9]+)(?:[.,]0*)?")


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """`rows` can be read once. Each has exactly as many cells as `header`."""

    path: str
    header: list[str]
    rows: Iterator[Row]

    def find(self, *names: str) -> int | None:
        """The column with the first of these names that is there."""
        for name in names:
            found = [i for i, title in enumerate(self.header) if key(title) == key(name)]
            if len(found) > 1:
                raise DataError(f"{self.path} has {len(found)} columns named {name!r}. Keep one.")
            if found:
                return found[0]
        return None


def key(name: str) -> str:
    """What is left of a name without its case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def spelling(cell: str) -> str:
    """One form for a word's usual spellings: its case, spacing, Unicode form and a final period."""
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).removesuffix(".")


def identifier(cell: str) -> str:
    """An id as a spreadsheet may have changed it: '00000013', '13' and '13.0' are one."""
    number = _WHOLE.fullmatch(cell.strip())
    return number[1] if number else cell.strip()


def lines(path: PathLike) -> Iterator[str]:
    """The lines of a UTF-8 file, plain, `.gz` or `.zip`, with their endings."""
    opener: Any = {"gz": gzip.open, "zip": _zipped}.get(str(path).lower().rpartition(".")[2], open)
    try:
        with io.TextIOWrapper(opener(path, "rb"), "utf-8-sig", "surrogateescape", "") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
                if ("\0" in line or not line.isascii()) and _NOT_UTF8.search(line):
                    raise DataError(
                        f"{path}, line {number} is not UTF-8 text. Save the file with the "
                        "encoding UTF-8 (in a spreadsheet: 'CSV UTF-8')."
                    )
                if len(line) == MAX_LINE:
                    raise DataError(
                        f"{path}, line {number} is longer than the limit of {MAX_LINE:,} "
                        "characters. Split it."
                    )
                yield line
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Can't read {path}: {reason}. Check the path and the file.") from error


def _zipped(path: PathLike, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # the member keeps the file open
        names = [n for n in archive.namelist() if n.rpartition("/")[2][:1] not in ("", ".")]
        if len(names) != 1:
            raise DataError(
                f"{path} holds {len(names):,} files, and must hold one. Unpack the one that you "
                f"mean.{listing(names, 5)}"
            )
        return archive.open(names[0])


def rows(path: PathLike, separator: str | None = None, spaces: bool = False) -> Iterator[Row]:
    """The rows that aren't empty, without their trailing empty cells.

    Args:
        spaces: Whether spaces may be the separator, as they can't be where cells hold prose.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    separator = separator or _separator(path, spaces)
    source = lines(path)
    if separator == " ":
        source = (" ".join(line.split()) for line in source)
    # Many TSV files don't quote at all, and their quotation marks are text.
    quoted = separator != "\t" or _parses(path, separator)
    reader = csv.reader(source, delimiter=separator, strict=True, quotechar='"' if quoted else None)
    start = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {start}: a quotation mark is out of place ({error}). Close it, or "
            "double it inside a quoted cell."
        ) from error


def read(
    path: PathLike,
    find_header: Callable[[list[Row]], int | None],
    separator: str | None = None,
    spaces: bool = False,
) -> Table:
    """A table without its title rows and repeated headers.

    Args:
        find_header: Gives the header's position among the first rows, or None if there is none.
    """
    source = rows(path, separator, spaces)
    first = list(itertools.islice(source, _SAMPLE))
    if not first:
        raise DataError(f"{path} is empty. Check that it is the right file.")
    at = find_header(first)
    header = [""] * max(len(row.cells) for row in first) if at is None else first[at].cells
    body = itertools.chain(first if at is None else first[at + 1 :], source)
    header = [title.strip() for title in header]
    return Table(str(path), header, _even(path, header, body))


def _even(path: PathLike, header: list[str], body: Iterable[Row]) -> Iterator[Row]:
    width = len(header)
    repeated = list(map(key, header)) if width > 1 and any(header) else None
    # `key` is too slow for every row, so a pattern rules most of them out first.
    first_title = re.compile(r"[\W_]*".join(["", *key(header[0]), ""])).fullmatch
    for row in body:
        line, cells = row
        if len(cells) > width:
            raise DataError(
                f"{path}, line {line} has {len(cells)} cells, and the table has {width} columns. "
                "Put cells that hold the separator in quotation marks."
            )
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        if not (
            repeated
            and len(cells[0]) < 99
            and first_title(cells[0].casefold())
            and list(map(key, cells)) == repeated
        ):
            yield row


def _separator(path: PathLike, spaces: bool) -> str:
    """The one that gives the most rows the same width."""
    sample = list(itertools.islice(filter(str.strip, lines(path)), _SAMPLE))

    def agreement(separator: str) -> float:
        text = [" ".join(line.split()) for line in sample] if separator == " " else sample
        widths = [len(cells) for cells in csv.reader(text, delimiter=separator)]
        return max(Counter(w for w in widths if w > 1).values(), default=0) / max(len(widths), 1)

    scores = {separator: agreement(separator) for separator in "\t;,"}
    best = max(scores, key=scores.__getitem__)
    if scores[best] > 0.3:
        return best
    if spaces and agreement(" ") > 0.5:
        return " "
    return "\t" if ".tsv" in str(path).lower()[-7:] else ","


def _parses(path: PathLike, separator: str) -> bool:
    try:
        for _ in csv.reader(lines(path), delimiter=separator, strict=True):
            pass
    except csv.Error:
        return False
    return True


def write(path: PathLike, table: Iterable[Sequence[object]]) -> None:
    """A CSV in which no text is taken for a formula when a spreadsheet opens it."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
        return f"'{cell}" if risky else cell

    with (
        cache.atomic(path) as temporary,
        open(temporary, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(inert, row) for row in table)
