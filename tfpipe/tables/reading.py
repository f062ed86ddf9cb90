"""The one table reader: CSV, TSV and lists as people and spreadsheets save them."""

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

_ENOUGH = 0.3  # the share of rows that must have one width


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
        """The column with the first of these names that is there, in any case or spacing."""
        for name in names:
            found = [i for i, title in enumerate(self.header) if key(title) == key(name)]
            if len(found) > 1:
                raise DataError(f"{self.path} has {len(found)} columns named {name!r}. Keep one.")
            if found:
                return found[0]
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
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    separator = separator or _detect_separator(path, spaces, prose, quoted is not False)

    def source() -> Iterator[str]:
        found = lines(path)
        return (" ".join(line.split()) + "\n" for line in found) if separator == " " else found

    records = functools.partial(quote_checks.parsed_rows, source, separator)
    # These checks read the file again, so run them only once a row gives a reason to.
    check_quotes = functools.cache(
        lambda: quote_checks.check_quotes(path, records, separator, prose)
    )
    # Many TSV files don't quote at all, and their quotation marks are text.
    if quoted is None and separator == "\t" and not _parses(source(), separator):
        quote_checks.check_unquoted(path, records, separator, prose)
        quoted = False
    mark = None if quoted is False else '"'
    watched = _watch(
        source(), lambda: quote_checks.check_ends(path, functools.partial(records, mark))
    )
    reader = csv.reader(watched, delimiter=separator, strict=True, quotechar=mark)
    start = 1
    try:
        for cells in reader:
            if (end := reader.line_num) != start and quoted is None:
                check_quotes()
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(start, cells)
            start = end + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {start}: a quotation mark is out of place ({error}). Close it, or "
            f"double it inside a quoted cell.{quote_checks.AS_TEXT if prose else ''}"
        ) from error


def _watch(source: Iterator[str], check: Callable[[], None]) -> Iterator[str]:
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
    source = rows(path, separator, spaces, prose, quoted)
    first = list(itertools.islice(source, SAMPLE))
    if not first:
        raise DataError(f"{path} is empty. Check that it is the right file.")
    at = find_header(first)
    header = [""] * max(len(row.cells) for row in first) if at is None else first[at].cells
    body: Iterator[Row] = itertools.chain(first if at is None else first[at + 1 :], source)
    if at and first[0].cells[0].startswith("```"):  # pasted as a Markdown block
        body = (row for row in body if row.cells != ["```"])
    header = [title.strip() for title in header]
    return Table(str(path), header, _even(path, header, body, prose))


def _even(path: PathLike, header: list[str], body: Iterable[Row], prose: bool) -> Iterator[Row]:
    """Pads short rows to the header's width, and leaves out repeated headers."""
    width = len(header)
    repeated = list(map(key, header)) if width > 1 and any(header) else None
    # `key` is too slow for every row, so a pattern rules most of them out first.
    first_title = re.compile(r"[\W_]*".join(["", *key(header[0]), ""])).fullmatch
    warned = False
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
            and not (prose and _marks(cells) != _marks(header))
        ):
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
    sample = list(itertools.islice(filter(str.strip, lines(path)), SAMPLE))
    by_suffix = "\t" if ".tsv" in str(path).lower()[-8:] else ","

    def score(separator: str) -> tuple[float, bool]:
        text = [" ".join(line.split()) for line in sample] if separator == " " else sample
        rows = list(csv.reader(text, delimiter=separator, quotechar='"' if quoted else None))
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        if not prose or separator == "\t":
            return share, True
        # In a sentence, a space follows a comma or a semicolon.
        tight = sum(any(cell[:1].strip() for cell in cells[1:]) for cells in rows)
        if 2 * tight >= widths.total():
            return share, True
        below_titles = itertools.dropwhile(lambda cells: len(cells) < 2, rows)
        in_all = by_suffix != "\t" and all(len(cells) > 1 for cells in below_titles)
        return share if in_all else 0, False

    scores = {separator: score(separator) for separator in "\t;,"}
    best = max(scores, key=scores.__getitem__)
    if scores[best][0] > _ENOUGH:
        return best
    return " " if spaces and score(" ")[0] > 0.5 else by_suffix
