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
        own = list(itertools.islice(raw, reader.line_num - done))
        yield _ParsedRow(done + 1, own, cells if any(map(str.strip, cells)) else [])


def check_quotes(path: PathLike, read: _ParsedRows, separator: str, prose: bool) -> None:
    """Raises if a quoted cell of several lines may as well be several rows.

    Such a cell is trusted if the file quotes properly elsewhere, and its lines don't hold the
    values that other rows have in the same columns.
    """
    sample, width = _sample(read)
    known, terse = _label_values(sample), _terse_ends(sample)
    # Some writers quote all text, the header included.
    proper = len(sample) > 1 and all('"' in record.lines[0] for record in sample)
    bare, doubtful = False, None
    for record in read():
        raw = "".join(record.lines)
        if '"' not in raw or not record.cells:
            continue
        marked = [cell for cell in record.cells if '"' in cell]
        bare = bare or any(_quoted(cell) not in raw for cell in marked)
        all_quoted = separator.join(map(_quoted, record.cells))
        if len(record.cells) > 1 and raw.rstrip("\r\n") == all_quoted:
            proper = True
        elif rows := _as_rows(record, separator, width, terse):
            if width > 1 and _has_known_column(rows, record, known):
                raise _ambiguous(path, record, prose)
            doubtful = doubtful or record
        elif len(record.cells) >= width:
            needs_quotes = marked or any(separator in cell for cell in record.cells)
            proper = proper or len(record.lines) > 1 or bool(needs_quotes)
    if doubtful and (bare or not proper):
        raise _ambiguous(path, doubtful, prose)


def check_unquoted(path: PathLike, read: _ParsedRows, separator: str, prose: bool) -> None:
    """Raises if a file whose quotation marks seem to be text has a quoted cell of several lines."""
    _, width = _sample(read)
    for record in read():
        if record.cells and len(record.lines) > 1 and not _as_rows(record, separator, width, []):
            raise _ambiguous(path, record, prose)


def check_ends(path: PathLike, read: _ParsedRows) -> None:
    """Raises if rows end in two ways, and an end of the rarer kind may have cut a row in two."""
    _, width = _sample(read)
    counts: Counter[str] = Counter()
    cuts: dict[str, int] = {}
    before, end = None, ""
    for record in read():
        if record.cells:
            if before:
                counts[end] += 1
                if width == 1 or min(len(before.cells), len(record.cells)) < width:
                    cuts.setdefault(end, before.line + len(before.lines) - 1)
            before, end = record, "\r"
        if record.lines[-1][-1] == "\n":
            end = "\n"
    counts["\n"] += end == "\n"
    odd = "\n" if counts["\n"] < counts["\r"] and "\n" in cuts else "\r"
    if counts["\n"] and odd in cuts:
        name = "line feed" if odd == "\n" else "carriage return"
        raise DataError(
            f"{path}, line {cuts[odd]} has a {name} that may be text or a row's end, since other "
            "rows end in another way. Remove it, or put its cell in quotation marks."
        )


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _sample(read: _ParsedRows) -> tuple[list[_ParsedRow], int]:
    """The first rows, and their usual number of cells."""
    sample = list(itertools.islice((record for record in read() if record.cells), SAMPLE))
    widths = Counter(len(record.cells) for record in sample)
    return sample, max(widths, key=lambda width: (widths[width], width), default=1)


def _terse_ends(sample: list[_ParsedRow]) -> list[int]:
    """Those of the first (0) and last (-1) column that hold only single words."""
    return [at for at in (0, -1) if all(len(record.cells[at].split()) < 2 for record in sample)]


def _as_rows(record: _ParsedRow, separator: str, width: int, terse: list[int]) -> list[list[str]]:
    """The record's lines that look like rows, if at least two and half of them do."""
    cells = record.cells
    if separator in ",;" and not any(cell[:1] == " " and "\n" not in cell for cell in cells[1:]):
        # Unless the table pads its cells, a comma before a space belongs to a sentence.
        cells = [re.sub(rf"{separator}(?=\s)", "", cell) for cell in cells]
    lines = [line for line in re.split("[\r\n]", separator.join(cells)) if line.strip()]
    rows = [line.split(separator) for line in lines]
    full = [row for row in rows if len(row) >= min(width, len(cells))]
    full = [row for row in full if all(len(row[at].split()) < _SENTENCE for at in terse)]
    return full if len(full) >= max(2, len(rows) / 2) else []


def _label_values(sample: list[_ParsedRow]) -> dict[int, set[str]]:
    """The values of each column, except of those in which none comes twice, such as ids."""
    columns = itertools.zip_longest(*(record.cells for record in sample), fillvalue="")
    values = (set(map(str.strip, column)) for column in columns)
    return {at: own for at, own in enumerate(values) if len(own) < max(len(sample), _FEW_ROWS)}


def _has_known_column(
    rows: list[list[str]], record: _ParsedRow, known: dict[int, set[str]]
) -> bool:
    for at, column in enumerate(zip(*rows, strict=False)):
        values = set(map(str.strip, column))
        if at in known and all(values) and values <= known[at].union(record.cells[at : at + 1]):
            return True
    return False


def _ambiguous(path: PathLike, record: _ParsedRow, prose: bool) -> DataError:
    remedy = (
        f"If they are one, pass quoted=True.{AS_TEXT}"
        if prose
        else "Remove the marks or the line breaks, or save the table with all cells quoted."
    )
    last = record.line + len(record.lines) - 1
    return DataError(
        f"{path}, line {record.line} opens a quotation mark that line {last} closes, so these "
        f"lines may be one row or several. {remedy}"
    )
