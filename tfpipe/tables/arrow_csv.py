"""Reads a regular CSV file's cells with Arrow, several times faster than row by row.

A file is regular if each line is one full row, and each quotation mark is in its place. Arrow
forgives marks that `reading.rows` refuses, and knows no line numbers, so it gets no other files.
"""

import csv
import itertools
import re

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tfpipe.tables.decoding import open_text
from tfpipe.tables.reading import Body

_BLOCK = 2**22  # characters that are parsed at once, up to the end of their last line
_LONGEST_LINE = 2**20


def read_cells(path: str, body: Body, width: int) -> list[pa.ChunkedArray] | None:
    """`width` columns with a cell for each line of the body, or None if the file isn't regular."""
    parts = []
    with open_text(path) as file:
        above = "".join(itertools.islice(file, body.first_line - 1))
        if not _is_regular(above, body.separator):
            return None
        while block := file.read(_BLOCK):
            rest_of_line = file.readline(_LONGEST_LINE)
            if len(rest_of_line) == _LONGEST_LINE:
                return None
            part = _parse(block + rest_of_line, body.separator, width)
            if part is None:
                return None
            parts.append(part)
    return pa.concat_tables(parts).columns if parts else None


def _is_regular(text: str, separator: str) -> bool:
    """Whether each quoted cell is closed on its line, and no lone carriage return ends a line."""
    between = re.escape(separator)
    never = r"\r\n\x00\x{FEFF}"  # Arrow would drop a byte-order mark at the start of a block
    quoted = f'"(?:[^"{never}]|"")*"'
    unquoted = f'[^"{between}{never}][^{between}{never}]*'
    cell = f"(?:{quoted}|{unquoted})?"
    whole = rf"\A{cell}(?:(?:{between}|\r?\n){cell})*\z"
    try:
        return pc.match_substring_regex(pa.scalar(text, pa.large_string()), whole).as_py()
    except UnicodeEncodeError:  # the file isn't UTF-8
        return False


def _parse(text: str, separator: str, width: int) -> pa.Table | None:
    if not _is_regular(text, separator):
        return None
    # Spreadsheets may end every row with empty cells.
    first_line = text.partition("\n")[0]
    first_row = next(csv.reader([first_line], delimiter=separator))
    names = [str(place) for place in range(max(width, len(first_row)))]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:  # a row of another width, or a very long one
        return None
    if any(pc.any(pc.not_equal(extra, "")).as_py() for extra in table.columns[width:]):
        return None
    return table.select(names[:width])
