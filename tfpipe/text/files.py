"""Items from CSV, TSV, JSON Lines and plain lines."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from tfpipe import tables
from tfpipe.errors import DataError, is_list
from tfpipe.tables import Row, columns, decoding, key
from tfpipe.text import fields, rows
from tfpipe.text.items import Item, Options

_TITLE_ROWS = 10  # the header is looked for in this many rows, since titles may stand above it


def plain_lines(path: str, options: Options) -> Iterator[Item]:
    if options.separator == "\n":
        lines: Iterator[str] = (line.rstrip("\r\n") for line in tables.lines(path, "\n"))
    else:
        lines = decoding.whole_lines(path, 'Remove it, or pass separator="\\n" if it is text.')
    return (Item(number, line, None) for number, line in enumerate(lines, 1) if line.strip())


def table(path: str, options: Options) -> Iterator[Item]:
    found, chosen = _open_table(path, options)
    named = any(found.header)
    names = [title.lower() if named else str(at) for at, title in enumerate(found.header)]
    rest = [at for at, name in enumerate(names) if name and at not in chosen.columns]
    titles = dict(zip(rest, columns.distinct(names[at] for at in rest), strict=True))
    kept = {at: at for at in chosen.columns if isinstance(at, int)} | titles
    cells = ((line, {name: own[at] for at, name in kept.items()}) for line, own in found.rows)
    yield from map(_with_line_feeds, rows.items(f"{path}, line", cells, chosen, options))


def table_classes(path: str, options: Options) -> list[str] | None:
    return _open_table(path, options)[1].flags if is_list(options.label) else None


def json_lines(path: str, options: Options) -> Iterator[Item]:
    objects = _objects(path)
    if first := next(objects, None):
        chosen = fields.choose(path, list(first[1]), first[1], options)
        found = rows.items(f"{path}, line", itertools.chain([first], objects), chosen, options)
        yield from map(_with_line_feeds, found)


def json_classes(path: str, options: Options) -> list[str] | None:
    first = next(_objects(path), None) if is_list(options.label) else None
    return fields.choose(path, list(first[1]), first[1], options).flags if first else None


def _objects(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(tables.lines(path), 1):
        if not line.strip():
            continue
        try:
            found = json.loads(line)
            if not isinstance(found, dict | str):
                raise ValueError(f"it is {found!r:.40}")
        except (ValueError, RecursionError) as error:
            array = " Save a JSON array as one object a line." * line.startswith("[")
            raise DataError(
                f"{path}, line {number} must be one JSON object whose text is a string "
                f"({error}).{array}"
            ) from error
        yield number, {"text": found} if isinstance(found, str) else found


def _open_table(path: str, options: Options) -> tuple[tables.Table, fields.Fields]:
    header = partial(_header, path, options)
    found = tables.read(path, header, options.separator, prose=True, quoted=options.quoted)
    return found, fields.choose(path, found.header, dict(enumerate(found.header)), options)


def _header(path: str, options: Options, first: list[Row]) -> int | None:
    """The header's position among the table's `first` rows, or None if it has no header."""
    if options.header is False:
        return None
    asked = map(fields.listed, (options.text, options.label, options.output))
    given = [column for column in itertools.chain(*asked) if isinstance(column, str)]
    wanted = set(map(key, given or (*fields.usual_texts(options), *fields.LABEL))) - {""}
    names = [len(wanted & set(map(key, row.cells))) for row in first[:_TITLE_ROWS]]
    width = Counter(len(row.cells) for row in first).most_common(1)[0][0]
    # A title above the header has fewer cells than the table, or none of the column names.
    full = [at for at, row in enumerate(first) if len(row.cells) >= width]
    at = next((at for at in full if at < len(names) and names[at]), None)
    if options.header:
        # A header looks narrow when most texts hold a separator that isn't quoted.
        narrow = (above for above, count in enumerate(names[: full[0]]) if count)
        return full[0] if at == full[0] else next(narrow, full[0])
    if at is None:
        row = first[full[0]]
        raise DataError(
            f"{path} has no header with {' or '.join(given or fields.TEXT[:2])}; line {row.line} "
            f"is {[cell[:30] for cell in row.cells]}. Give text= and label= as its names; or as "
            "numbers from 0, with header=True or header=False."
        )
    if not given and names[at] == 1 and (at != full[0] or _recurs(first[at], first[at + 1 :])):
        raise DataError(
            f"{path}, line {first[at].line} may be the header or an example: {first[at].cells}. "
            "If it is the header, give text= as its name. If not, give text= and label= as "
            "numbers from 0, with header=True or header=False."
        )
    return at


def _recurs(row: Row, below: list[Row]) -> bool:
    """Whether `row` looks like an example: a cell of it comes again below, as labels do."""
    usual = {*fields.TEXT, *fields.LABEL, ""}
    own = {(at, cell) for at, cell in enumerate(row.cells) if key(cell) not in usual}
    return any(other.cells != row.cells and own & set(enumerate(other.cells)) for other in below)


def _with_line_feeds(item: Item) -> Item:
    """Turns CRLF inside the texts into LF, so that it doesn't matter how the file was saved."""
    line, text, label, others, output = item
    if isinstance(text, str):
        text = text.replace("\r\n", "\n")
    elif isinstance(text, tuple):
        text = tuple(part.replace("\r\n", "\n") for part in text)
    return Item(line, text, label, others, output and output.replace("\r\n", "\n"))
