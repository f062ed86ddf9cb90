"""Items from CSV, TSV, JSON Lines, CoNLL and plain lines."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from tfpipe import tables
from tfpipe.arguments import is_list
from tfpipe.errors import DataError
from tfpipe.tables import Row, columns, decoding, key
from tfpipe.text import items
from tfpipe.text.items import ColumnRef, Item, ReadOptions, columns_named
from tfpipe.text.rows import items_of_rows

_TITLE_ROWS = 10  # the header is looked for in this many rows, since titles may stand above it

_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_FIRST_ID = re.compile(r"1|1-[0-9]+|0\.1")
_NO_WORD = re.compile(r"[0-9]+[-.][0-9]+")  # a multiword range, or an empty node
_COMMENT = re.compile(r"# \w[^\t=]* = ")  # as in "# sent_id = 1"; any other # may be a word
# Not `str.split()`, which also cuts at a form feed or a no-break space inside a word.
_TABS = re.compile(r" *\t[ \t]*")
_SPACES = re.compile(" +")


def plain_lines(path: str, options: ReadOptions) -> Iterator[Item]:
    if options.separator == "\n":
        lines: Iterator[str] = (line.rstrip("\r\n") for line in tables.lines(path, "\n"))
    else:
        lines = decoding.whole_lines(path, 'Remove it, or pass separator="\\n" if it is text.')
    return (Item(number, line, None) for number, line in enumerate(lines, 1) if line.strip())


def table(path: str, options: ReadOptions) -> Iterator[Item]:
    table_file, chosen = _open_table(path, options)
    named = any(table_file.header)
    names = [
        title.lower() if named else str(place) for place, title in enumerate(table_file.header)
    ]
    rest = [place for place, name in enumerate(names) if name and place not in chosen.columns]
    titles = dict(zip(rest, columns.distinct(names[place] for place in rest), strict=True))
    kept = {place: place for place in chosen.columns if isinstance(place, int)} | titles
    cells = (
        (line, {name: row[place] for place, name in kept.items()}) for line, row in table_file.rows
    )
    yield from map(_with_line_feeds, items_of_rows(f"{path}, line", cells, chosen, options))


def table_classes(path: str, options: ReadOptions) -> list[str] | None:
    if not is_list(options.label):
        return None
    return _open_table(path, options)[1].flags


def json_lines(path: str, options: ReadOptions) -> Iterator[Item]:
    objects = _objects(path)
    first = next(objects, None)
    if first:
        chosen = items.choose_columns(path, list(first[1]), first[1], options)
        rows = items_of_rows(f"{path}, line", itertools.chain([first], objects), chosen, options)
        yield from map(_with_line_feeds, rows)


def json_classes(path: str, options: ReadOptions) -> list[str] | None:
    first = None
    if is_list(options.label):
        first = next(_objects(path), None)
    if first is None:
        return None
    _, row = first
    return items.choose_columns(path, list(row), row, options).flags


def _objects(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(tables.lines(path), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
            if not isinstance(value, dict | str):
                raise ValueError(f"it is {value!r:.40}")
        except (ValueError, RecursionError) as error:
            array = " Save a JSON array as one object a line." * line.startswith("[")
            raise DataError(
                f"{path}, line {number} must be one JSON object whose text is a string "
                f"({error}).{array}"
            ) from error
        yield number, {"text": value} if isinstance(value, str) else value


def _open_table(path: str, options: ReadOptions) -> tuple[tables.Table, items.ChosenColumns]:
    header = partial(_header, path, options)
    table_file = tables.read(path, header, options.separator, prose=True, quoted=options.quoted)
    return table_file, items.choose_columns(
        path, table_file.header, dict(enumerate(table_file.header)), options
    )


def _header(path: str, options: ReadOptions, first: list[Row]) -> int | None:
    """The header's position among the table's `first` rows, or None if it has no header."""
    if options.header is False:
        return None
    asked = map(items.columns_named, (options.text, options.label, options.output))
    given = [column for column in itertools.chain(*asked) if isinstance(column, str)]
    titles = set(map(key, given or (*items.usual_texts(options), *items.IDS, *items.LABEL))) - {""}
    titles_in_row = [len(titles & set(map(key, row.cells))) for row in first[:_TITLE_ROWS]]
    width = Counter(len(row.cells) for row in first).most_common(1)[0][0]

    # A title above the header has fewer cells than the table, or none of the column names.
    full_rows = [place for place, row in enumerate(first) if len(row.cells) >= width]
    first_full = full_rows[0]
    with_titles = [place for place, count in enumerate(titles_in_row) if count]
    header = next((place for place in with_titles if place in full_rows), None)
    if options.header:
        # A header looks narrow when most texts hold a separator that isn't quoted.
        if header == first_full:
            return first_full
        return min([first_full, *with_titles])
    if header is None:
        row = first[first_full]
        raise DataError(
            f"{path} has no header with {' or '.join(given or items.TEXT[:2])}; line {row.line} "
            f"is {[cell[:30] for cell in row.cells]}. Give text= and label= as its names; or as "
            "numbers from 0, with header=True or header=False."
        )
    row = first[header]
    is_weak_match = not given and titles_in_row[header] == 1
    if is_weak_match and (header != first_full or _recurs(row, first[header + 1 :])):
        raise DataError(
            f"{path}, line {row.line} may be the header or an example: {row.cells}. "
            "If it is the header, give text= as its name. If not, give text= and label= as "
            "numbers from 0, with header=True or header=False."
        )
    return header


def _recurs(row: Row, below: list[Row]) -> bool:
    """Whether `row` looks like an example: a cell of it comes again below, as labels do."""
    usual = {*items.TEXT, *items.LABEL, ""}
    unusual = {(place, cell) for place, cell in enumerate(row.cells) if key(cell) not in usual}
    return any(
        other.cells != row.cells and unusual & set(enumerate(other.cells)) for other in below
    )


def _with_line_feeds(item: Item) -> Item:
    """Turns CRLF inside the texts into LF, so that it doesn't matter how the file was saved."""
    line, text, label, others, output = item
    if isinstance(text, str):
        text = text.replace("\r\n", "\n")
    elif isinstance(text, tuple):
        text = tuple(part.replace("\r\n", "\n") for part in text)
    if isinstance(output, str):
        output = output.replace("\r\n", "\n")
    return Item(line, text, label, others, output)


def conll_items(path: str, options: ReadOptions, universal: bool = False) -> Iterator[Item]:
    """The file's sentences. It is CoNLL-U if `universal` is set, or if it has those ten columns."""
    universal = universal or _is_universal(path)
    width = text = 0
    label = None
    for sentence in _sentences(path, universal):
        if not width:
            width = len(_CONLLU) if universal else len(sentence[0].cells)
            text, label = _conll_columns(path, options, sentence, width, universal)
        for number, (line, cells) in enumerate(sentence, 1):
            if len(cells) != width:
                raise DataError(
                    f"{path}, line {line} has {len(cells)} columns, and the file has {width}. "
                    "Give each word all columns, with tabs between them if a word holds a space."
                )
            if universal and cells[0] != str(number):
                raise DataError(
                    f"{path}, line {line} has the ID {cells[0]!r}, but is word {number} of its "
                    "sentence. Put an empty line between sentences, and none inside them."
                )
        if label is None:
            labels = None
        else:
            labels = [row.cells[label].strip() for row in sentence]
        yield Item(sentence[0].line, [row.cells[text] for row in sentence], labels)


def _is_universal(path: str) -> bool:
    lines = (line for line in decoding.whole_lines(path) if line.strip() and line[0] != "#")
    cells = _conll_cells(next(lines, ""))
    return len(cells) == len(_CONLLU) and bool(_FIRST_ID.fullmatch(cells[0]))


def _conll_cells(line: str) -> list[str]:
    line = line.strip(" \t")
    return (_TABS if "\t" in line else _SPACES).split(line)


def _sentences(path: str, universal: bool) -> Iterator[list[Row]]:
    words: list[Row] = []
    for number, line in enumerate(decoding.whole_lines(path), 1):
        line = line.lstrip("\ufeff \t")  # joined files keep their byte-order marks
        cells = _conll_cells(line)
        if cells[0] in ("", "-DOCSTART-"):
            if words:
                yield words
            words = []
        elif universal:
            if line[0] != "#" and not _NO_WORD.fullmatch(cells[0]):
                words.append(Row(number, cells))
        elif words or not _COMMENT.match(line):
            words.append(Row(number, cells))
    if words:
        yield words


def _conll_columns(
    path: str, options: ReadOptions, first: list[Row], width: int, universal: bool
) -> tuple[int, int | None]:
    """The numbers of the word's column and the label's. `first` is the first sentence."""

    def find(given: list[ColumnRef], default: int) -> int:
        column = given[0] if given else default
        if universal and str(column).lower() in _CONLLU:
            return _CONLLU.index(str(column).lower())
        if isinstance(column, str) or not 0 <= column < width:
            if universal:
                names = f", or one of {', '.join(_CONLLU).upper()}"
            else:
                names = ""
            raise DataError(
                f"{path} has no column {column!r}. Give a number from 0 to {width - 1}{names}."
            )
        return column

    texts = columns_named(options.text)
    numbered = all(row.cells[0] == str(number) for number, row in enumerate(first, 1))
    if numbered and len(first) > 1 and width > 2 and not universal and not texts:
        raise DataError(
            f"{path}, line {first[0].line}: the first column counts the words. Say with text= "
            "and label= which columns to read, as numbers from 0."
        )
    text = find(texts, _CONLLU.index("form") if universal else 0)
    if options.label is False:
        return text, None
    label = find(columns_named(options.label), _CONLLU.index("upos") if universal else width - 1)
    return text, None if label == text else label
