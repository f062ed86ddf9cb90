"""Finds the quotation marks and line breaks in cells that would join or split a table's rows."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfpipe.errors import DataError
from tfpipe.storage import PathLike
from tfpipe.tables.decoding import SAMPLE

AS_TEXT = " If quotation marks are text in this file, pass quoted=False."
_SENTENCE = 4  # words; too many for a column of single words
_FEW_ROWS = 5  # in fewer rows, labels too may all differ


class _ParsedRow(NamedTuple):
    """What the CSV parser takes for one row. It has no cells if it is empty or doesn't parse."""

    line: int
    lines: list[str]
    cells: list[str]

    @property
    def last_line(self) -> int:
        return self.line + len(self.lines) - 1


_ParsedRows = Callable[[], Iterator[_ParsedRow]]


def parsed_rows(
    source: Callable[[], Iterator[str]], separator: str, mark: str | None = '"'
) -> Iterator[_ParsedRow]:
    parsed, raw = itertools.tee(source())
    reader = csv.reader(parsed, delimiter=separator, strict=True, quotechar=mark)
    while True:
        done = reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = []
        lines = list(itertools.islice(raw, reader.line_num - done))
        if not any(map(str.strip, cells)):
            cells = []
        yield _ParsedRow(done + 1, lines, cells)


def check_quotes(path: PathLike, read: _ParsedRows, separator: str, prose: bool) -> None:
    """Raises if a quoted cell of several lines may as well be several rows.

    Such a cell is trusted if the file quotes properly elsewhere, and its lines don't hold the
    values that other rows have in the same columns.
    """
    sample, width = _sample(read)
    label_values = _label_values(sample)
    terse_ends = _terse_ends(sample)
    # Some writers quote all text, the header included.
    quotes_properly = len(sample) > 1 and all('"' in row.lines[0] for row in sample)
    has_bare_marks = False
    first_doubtful = None
    for row in read():
        raw = "".join(row.lines)
        if '"' not in raw or not row.cells:
            continue
        with_marks = [cell for cell in row.cells if '"' in cell]
        if any(_quoted(cell) not in raw for cell in with_marks):
            has_bare_marks = True
        if len(row.cells) > 1 and raw.rstrip("\r\n") == separator.join(map(_quoted, row.cells)):
            quotes_properly = True
            continue
        as_rows = _as_rows(row, separator, width, terse_ends)
        if as_rows:
            if width > 1 and _has_known_column(as_rows, row, label_values):
                raise _ambiguous(path, row, prose)
            first_doubtful = first_doubtful or row
        elif len(row.cells) >= width:
            has_separator = any(separator in cell for cell in row.cells)
            if with_marks or has_separator or len(row.lines) > 1:
                quotes_properly = True
    if first_doubtful and (has_bare_marks or not quotes_properly):
        raise _ambiguous(path, first_doubtful, prose)


def check_unquoted(path: PathLike, read: _ParsedRows, separator: str, prose: bool) -> None:
    """Raises if a file whose quotation marks seem to be text has a quoted cell of several lines."""
    _, width = _sample(read)
    for row in read():
        if row.cells and len(row.lines) > 1 and not _as_rows(row, separator, width, []):
            raise _ambiguous(path, row, prose)


def check_ends(path: PathLike, read: _ParsedRows) -> None:
    """Raises if rows end in two ways, and an end of the rarer kind may have cut a row in two."""
    _, width = _sample(read)
    counts: Counter[str] = Counter()
    first_cuts: dict[str, int] = {}  # for each kind of end, the first line that it may have cut
    previous = None
    end = ""  # of the previous row: a line feed, if it or an empty line below it has one
    for row in read():
        if row.cells:
            if previous:
                counts[end] += 1
                if width == 1 or min(len(previous.cells), len(row.cells)) < width:
                    first_cuts.setdefault(end, previous.last_line)
            previous = row
            end = "\r"
        if row.lines[-1].endswith("\n"):
            end = "\n"
    if end == "\n":
        counts[end] += 1

    rare_end = "\r"
    name = "carriage return"
    if counts["\n"] < counts["\r"] and "\n" in first_cuts:
        rare_end = "\n"
        name = "line feed"
    if counts["\n"] and rare_end in first_cuts:
        raise DataError(
            f"{path}, line {first_cuts[rare_end]} has a {name} that may be text or a row's end, "
            "since other rows end in another way. Remove it, or put its cell in quotation marks."
        )


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _sample(read: _ParsedRows) -> tuple[list[_ParsedRow], int]:
    """The first rows, and their usual number of cells."""
    sample = list(itertools.islice((row for row in read() if row.cells), SAMPLE))
    widths = Counter(len(row.cells) for row in sample)
    return sample, max(widths, key=lambda width: (widths[width], width), default=1)


def _terse_ends(sample: list[_ParsedRow]) -> list[int]:
    """Those of the first (0) and last (-1) column that hold only single words."""
    return [place for place in (0, -1) if all(len(row.cells[place].split()) < 2 for row in sample)]


def _as_rows(row: _ParsedRow, separator: str, width: int, terse: list[int]) -> list[list[str]]:
    """The row's lines that look like rows, if at least two and half of them do."""
    cells = row.cells
    if separator in ",;" and not any(cell[:1] == " " and "\n" not in cell for cell in cells[1:]):
        # Unless the table pads its cells, a comma before a space belongs to a sentence.
        cells = [re.sub(rf"{separator}(?=\s)", "", cell) for cell in cells]
    lines = [line for line in re.split("[\r\n]", separator.join(cells)) if line.strip()]
    rows = [line.split(separator) for line in lines]
    full = [pieces for pieces in rows if len(pieces) >= min(width, len(cells))]
    full = [
        pieces for pieces in full if all(len(pieces[place].split()) < _SENTENCE for place in terse)
    ]
    return full if len(full) >= max(2, len(rows) / 2) else []


def _label_values(sample: list[_ParsedRow]) -> dict[int, set[str]]:
    """The values of each column, except of those in which none comes twice, such as ids."""
    columns = itertools.zip_longest(*(row.cells for row in sample), fillvalue="")
    values = (set(map(str.strip, column)) for column in columns)
    return {
        place: distinct
        for place, distinct in enumerate(values)
        if len(distinct) < max(len(sample), _FEW_ROWS)
    }


def _has_known_column(rows: list[list[str]], row: _ParsedRow, known: dict[int, set[str]]) -> bool:
    """Whether the lines hold, in some column, only values that other rows have there."""
    for place, column in enumerate(zip(*rows, strict=False)):
        values = set(map(str.strip, column))
        if (
            place in known
            and all(values)
            and values <= known[place].union(row.cells[place : place + 1])
        ):
            return True
    return False


def _ambiguous(path: PathLike, row: _ParsedRow, prose: bool) -> DataError:
    remedy = "Remove the marks or the line breaks, or save the table with all cells quoted."
    if prose:
        remedy = f"If they are one, pass quoted=True.{AS_TEXT}"
    return DataError(
        f"{path}, line {row.line} opens a quotation mark that line {row.last_line} closes, "
        f"so these lines may be one row or several. {remedy}"
    )
