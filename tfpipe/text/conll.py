"""Items from CoNLL files: a word a line, and an empty line after each sentence."""

import re
from collections.abc import Iterator

from tfpipe.errors import DataError
from tfpipe.tables import Row, decoding
from tfpipe.text import fields
from tfpipe.text.items import Column, Item, Options

_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_FIRST_ID = re.compile(r"1|1-[0-9]+|0\.1")
_NO_WORD = re.compile(r"[0-9]+[-.][0-9]+")  # a multiword range, or an empty node
_COMMENT = re.compile(r"# \w[^\t=]* = ")  # as in "# sent_id = 1"; any other # may be a word
# Not `str.split()`, which also cuts at a form feed or a no-break space inside a word.
_TABS, _SPACES = re.compile(r" *\t[ \t]*"), re.compile(" +")


def items(path: str, options: Options, universal: bool = False) -> Iterator[Item]:
    """The file's sentences. It is CoNLL-U if `universal` is set, or if it has those ten columns."""
    universal = universal or _is_universal(path)
    width = text = 0
    label = None
    for sentence in _sentences(path, universal):
        if not width:
            width = len(_CONLLU) if universal else len(sentence[0].cells)
            text, label = _columns(path, options, sentence, width, universal)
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
        labels = None if label is None else [row.cells[label].strip() for row in sentence]
        yield Item(sentence[0].line, [row.cells[text] for row in sentence], labels)


def _is_universal(path: str) -> bool:
    lines = (line for line in decoding.whole_lines(path) if line.strip() and line[0] != "#")
    cells = _cells(next(lines, ""))
    return len(cells) == len(_CONLLU) and bool(_FIRST_ID.fullmatch(cells[0]))


def _cells(line: str) -> list[str]:
    line = line.strip(" \t")
    return (_TABS if "\t" in line else _SPACES).split(line)


def _sentences(path: str, universal: bool) -> Iterator[list[Row]]:
    words: list[Row] = []
    for number, line in enumerate(decoding.whole_lines(path), 1):
        line = line.lstrip("\ufeff \t")  # joined files keep their byte-order marks
        cells = _cells(line)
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


def _columns(
    path: str, options: Options, first: list[Row], width: int, universal: bool
) -> tuple[int, int | None]:
    """The numbers of the word's column and the label's. `first` is the first sentence."""

    def find(given: list[Column], default: int) -> int:
        column = given[0] if given else default
        if universal and str(column).lower() in _CONLLU:
            return _CONLLU.index(str(column).lower())
        if isinstance(column, str) or not 0 <= column < width:
            names = f", or one of {', '.join(_CONLLU).upper()}" if universal else ""
            raise DataError(
                f"{path} has no column {column!r}. Give a number from 0 to {width - 1}{names}."
            )
        return column

    texts = fields.listed(options.text)
    numbered = all(row.cells[0] == str(number) for number, row in enumerate(first, 1))
    if numbered and len(first) > 1 and width > 2 and not universal and not texts:
        raise DataError(
            f"{path}, line {first[0].line}: the first column counts the words. Say with text= "
            "and label= which columns to read, as numbers from 0."
        )
    text = find(texts, _CONLLU.index("form") if universal else 0)
    if options.label is False:
        return text, None
    label = find(fields.listed(options.label), _CONLLU.index("upos") if universal else width - 1)
    return text, None if label == text else label
