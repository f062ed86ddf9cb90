"""The one table reader: CSV, TSV and lists as users and spreadsheets save them."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tfpipe.console import warn
from tfpipe.errors import DataError
from tfpipe.storage import PathLike, writing
from tfpipe.tables import quote_checks
from tfpipe.tables.cells import key
from tfpipe.tables.decoding import MAX_LINE, SAMPLE, lines

_SENTENCE_MARK = re.compile("[.,:;!?]")

_LONGEST_TITLE = 98  # characters
_ENOUGH = 0.3  # the share of rows that must have one width


class Row(NamedTuple):
    line: int
    cells: list[str]


class Body(NamedTuple):
    """Where a table's rows are in its file, for a reader that takes whole columns."""

    first_line: int
    separator: str


@dataclass(frozen=True)
class Table:
    """`rows` can be read once. Each has exactly as many cells as `header`."""

    path: str
    header: list[str]
    rows: Iterator[Row]
    body: Body | None = None

    def find(self, *names: str) -> int | None:
        return find_column(self.path, self.header, *names)


def find_column(path: str, titles: Sequence[str], *names: str) -> int | None:
    """The place of the first of these names that is among `titles`, in any case or spacing."""
    for name in names:
        places = [place for place, title in enumerate(titles) if key(title) == key(name)]
        if len(places) > 1:
            raise DataError(f"{path} has {len(places)} columns named {name!r}. Keep one.")
        if places:
            return places[0]
    return None


def rows(
    path: PathLike,
    separator: str | None = None,
    spaces: bool = False,
    prose: bool = False,
    quoted: bool | None = None,
) -> Iterator[Row]:
    """The rows that aren't empty, without their trailing empty cells.

    Args:
        spaces: Whether spaces may be the separator, as they can't be where cells hold prose.
        prose: Whether cells hold sentences. Messages then offer the user `quoted=`.
        quoted: Whether quotation marks enclose cells, or are text. None decides by the file.
    """
    _allow_long_cells()
    separator = separator or _detect_separator(path, spaces, prose, quoted is not False)

    def read_lines() -> Iterator[str]:
        if separator == " ":
            return _single_spaced(lines(path))
        return lines(path)

    read_rows = functools.partial(quote_checks.parsed_rows, read_lines, separator)

    # Many TSV files don't quote at all, and their quotation marks are text.
    if quoted is None and separator == "\t" and not _parses(read_lines(), separator):
        quote_checks.check_unquoted(path, read_rows, separator, prose)
        quoted = False
    mark = None if quoted is False else '"'

    # These two checks read the file again, so run them only once a row gives a reason to.
    @functools.cache
    def check_quotes() -> None:
        quote_checks.check_quotes(path, read_rows, separator, prose)

    def check_ends() -> None:
        quote_checks.check_ends(path, functools.partial(read_rows, mark))

    watched = _watch_for_carriage_return(read_lines(), check_ends)
    reader = csv.reader(watched, delimiter=separator, strict=True, quotechar=mark)
    first_line = 1
    try:
        for cells in reader:
            if reader.line_num != first_line and quoted is None:
                check_quotes()
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(first_line, cells)
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {first_line}: a quotation mark is out of place ({error}). Close it, or "
            f"double it inside a quoted cell.{quote_checks.AS_TEXT if prose else ''}"
        ) from error


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))


def _single_spaced(source: Iterable[str]) -> Iterator[str]:
    return (" ".join(line.split()) + "\n" for line in source)


def _watch_for_carriage_return(source: Iterator[str], check: Callable[[], None]) -> Iterator[str]:
    """Calls `check` before the first line that ends with a lone carriage return."""
    for line in source:
        if line[-1] == "\r":
            check()
            yield line
            break
        yield line
    yield from source


def _parses(source: Iterator[str], separator: str) -> bool:
    try:
        for _ in csv.reader(source, delimiter=separator, strict=True):
            pass
    except csv.Error:
        return False
    return True


def read(
    path: PathLike,
    find_header: Callable[[list[Row]], int | None],
    separator: str | None = None,
    spaces: bool = False,
    prose: bool = False,
    quoted: bool | None = None,
) -> Table:
    """A table without its title rows and repeated headers.

    Args:
        find_header: Gives the header's position among the first rows, or None if there is none.
    """
    separator = separator or _detect_separator(path, spaces, prose, quoted is not False)
    source = rows(path, separator, spaces, prose, quoted)
    first = list(itertools.islice(source, SAMPLE))
    if not first:
        raise DataError(f"{path} is empty. Check that it is the right file.")

    header_place = find_header(first)
    is_markdown_block = bool(header_place) and first[0].cells[0].startswith("```")
    if header_place is None:
        header = [""] * max(len(row.cells) for row in first)
    else:
        header = [title.strip() for title in first[header_place].cells]
        first = first[header_place + 1 :]
    below: Iterator[Row] = itertools.chain(first, source)
    if is_markdown_block:
        below = (row for row in below if row.cells != ["```"])

    is_plain_csv = separator != " " and len(header) > 1 and quoted is None and not prose
    body = None
    if first and is_plain_csv:
        body = Body(first[0].line, separator)
    return Table(str(path), header, _full_rows(path, header, below, prose), body)


def _full_rows(
    path: PathLike, header: list[str], below: Iterable[Row], prose: bool
) -> Iterator[Row]:
    """Pads short rows to the header's width, and leaves out repeated headers."""
    width = len(header)
    may_repeat = width > 1 and any(header)
    keys = list(map(key, header))
    # `key` is too slow for every row, so a pattern rules most of them out first.
    first_title = re.compile(r"[\W_]*".join(["", *keys[0], ""]))

    def repeats_header(cells: list[str]) -> bool:
        if len(cells[0]) > _LONGEST_TITLE or not first_title.fullmatch(cells[0].casefold()):
            return False
        if prose and _marks(cells) != _marks(header):
            return False
        return list(map(key, cells)) == keys

    warned = False
    for row in below:
        line, cells = row
        if len(cells) > width:
            raise DataError(
                f"{path}, line {line} has {len(cells)} cells, and the table has {width} columns. "
                "Put cells that hold the separator in quotation marks."
            )
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        if not (may_repeat and repeats_header(cells)):
            yield row
        elif prose and not warned:
            warn(f"{path}, line {line} repeats the header. Such rows are no examples.")
            warned = True


def _marks(cells: list[str]) -> list[str]:
    """The punctuation, which tells the texts 'Question?' and 'Answer.' from column titles."""
    return _SENTENCE_MARK.findall("".join(cells))


def write(path: PathLike, table: Iterable[Sequence[object]]) -> None:
    """A CSV in which no text is taken for a formula when a spreadsheet opens it."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
        return f"'{cell}" if risky else cell

    text = io.StringIO(newline="")
    csv.writer(text).writerows(map(inert, row) for row in table)
    writing.write_bytes(path, text.getvalue().encode("utf-8", "backslashreplace"))


def _detect_separator(path: PathLike, spaces: bool, prose: bool, quoted: bool) -> str:
    """The separator that gives the most rows the same number of cells."""
    _allow_long_cells()
    sample = list(itertools.islice(filter(str.strip, lines(path)), SAMPLE))
    by_suffix = "\t" if ".tsv" in str(path).lower()[-8:] else ","

    def score(separator: str) -> tuple[float, bool]:
        """The share of rows with the usual width, and whether it can't be just punctuation."""
        text = _single_spaced(sample) if separator == " " else sample
        parsed = list(csv.reader(text, delimiter=separator, quotechar='"' if quoted else None))
        widths = Counter(len(cells) for cells in parsed if len(cells) > 1)
        share = max(widths.values(), default=0) / max(len(parsed), 1)
        if not prose or separator == "\t":
            return share, True
        # In a sentence, a space follows a comma or a semicolon.
        without_space = sum(any(cell[:1].strip() for cell in cells[1:]) for cells in parsed)
        if 2 * without_space >= widths.total():
            return share, True
        below_titles = itertools.dropwhile(lambda cells: len(cells) < 2, parsed)
        if by_suffix != "\t" and all(len(cells) > 1 for cells in below_titles):
            return share, False
        return 0, False

    scores = {separator: score(separator) for separator in "\t;,"}
    best = max(scores, key=scores.__getitem__)
    if scores[best][0] > _ENOUGH:
        return best
    if spaces and score(" ")[0] > 0.5:
        return " "
    return by_suffix
