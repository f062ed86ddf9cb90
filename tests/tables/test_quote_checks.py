"""No character inside a text silently changes the number of examples."""

import csv
import itertools
import json

import pandas
import pytest

from tests.support import shared
from tfpipe import DataError
from tfpipe.text import inputs
from tfpipe.text.items import ReadOptions

QUOTATION = ['"It begins', "goes on", 'and ends"', "last"]
STRAYS = ["\r", "\r\r", "\f", "\v", "\x1a", "\x1c", "\x85", "\u2028", "\u2029", "\xa0", "\\", '"']


def texts(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode())
    return [
        item.text for one in inputs.resolve(path, ReadOptions(**options)) for item in one.items()
    ]


def unquoted(own, separator, layout):
    rows = [{"text": text, "label": "ab"[n % 2], "id": str(n)} for n, text in enumerate(own)]
    lines = [layout, *([row[name] for name in layout] for row in rows)]
    return "".join(separator.join(line) + "\n" for line in lines)


LAYOUTS = [["text", "label"], ["label", "text"], ["id", "text", "label"], ["text"]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "separator"), [("t.tsv", "\t"), ("t.csv", ","), ("t.csv", ";")])
def test_a_quotation_over_three_rows(tmp_path, name, separator, layout):
    content = unquoted(QUOTATION, separator, layout)
    with pytest.raises(DataError, match=r"line 2 opens .* line 4 closes.*quoted=False"):
        texts(tmp_path / name, content)
    assert texts(tmp_path / name, quoted=False) == QUOTATION
    assert len(texts(tmp_path / name, quoted=True)) == 2


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"one, two",a\n"open,b\nmore,a\nclose",b\n',
        'text,label\n"one, two",a\nsay "hi",b\n"open,x\nclose",y\n',
        'text,label\n"open, and on,b\nmore,a\nclose",b\n',
        'text,label\n"open"",b\nmore,c\n""close",d\n',
        'text, label\n"open, b\nmore, a\nclose", b\n',
        'text\tother\tlabel\n"open\tx\ta\ny\tclose"\tb\nz\tz\ta\n',
        'text\tlabel\n"open\ta\n\nno label\nclose"\tb\n',
        'label\ttext\na\t"two\nlines"\nb\t"Hi" he said\n',
    ],
)
def test_other_doubtful_quotations(tmp_path, content):
    with pytest.raises(DataError, match="opens a quotation mark"):
        texts(tmp_path / "t.csv", content)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_quoted_cells_of_several_lines(tmp_path, layout, separator, end):
    own = ["Hi,\nthanks", "a, b; c\n\nd, e", "1,000\n2,500", 'a "b"', "\nfirst", "plain"]
    frame = pandas.DataFrame({"id": range(6), "text": own, "label": list("ababab")})[layout]
    quoting = csv.QUOTE_NONNUMERIC if end == "\r" else csv.QUOTE_MINIMAL
    path = tmp_path / ("t.tsv" if separator == "\t" else "t.csv")
    frame.to_csv(path, sep=separator, index=False, lineterminator=end, quoting=quoting)
    assert texts(path, separator=separator if len(layout) == 1 else None) == own


def test_prose_alone_does_not_look_like_rows(tmp_path):
    assert texts(tmp_path / "t.csv", 'text,label\n"Hi, you\nthere",a\n') == ["Hi, you\nthere"]
    text = "Hi\nit costs more than 1,000"
    assert texts(tmp_path / "t.csv", f'label,text\na,"{text}"\n') == [text]


@pytest.mark.parametrize(
    "content", ['"text","label"\n"1,2\n3,4",5\n', 'text,label\n"1,2\n3,4","5"\n']
)
def test_a_writer_that_quotes_all_text_is_trusted(tmp_path, content):
    assert texts(tmp_path / "t.csv", content) == ["1,2\n3,4"]
    assert texts(tmp_path / "t.csv", '"text"\n"one\ntwo"\n') == ["one\ntwo"]


def test_a_line_feed_among_carriage_returns_is_named(tmp_path):
    with pytest.raises(DataError, match="line 4 has a line feed"):
        texts(tmp_path / "t.csv", "label,text\ra,one\rb,two\ra,cut\nin two")


def test_banking77_keeps_its_cells_of_several_lines():
    path = shared("text/banking77/train.csv")
    expected = pandas.read_csv(path)["text"].tolist()
    assert texts(path) == expected and any("\n" in text for text in expected)


WRITERS = {
    "t.txt": lambda own: "".join(f"{text}\n" for text in own),
    "t.jsonl": lambda own: "".join(json.dumps({"text": "%s"}) % text + "\n" for text in own),
    "t.conll": lambda own: "".join(f"{text} O\nend O\n\n" for text in own),
    "first.tsv": lambda own: unquoted(own, "\t", ["text", "label"]),
    "last.tsv": lambda own: unquoted(own, "\t", ["label", "text"]),
    "first.csv": lambda own: unquoted(own, ",", ["text", "label"]),
    "last.csv": lambda own: unquoted(own, ";", ["label", "text"]),
    "only.csv": lambda own: unquoted(own, ",", ["text"]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_stray_character_keeps_the_count_or_is_named(tmp_path, name):
    places = ["{}ab", "a{}b", "ab{}"]
    for stray, one, other in itertools.product(STRAYS, places, [*places, "ab"]):
        own = [one.format(stray), "two", other.format(stray), "four"]
        try:
            found = texts(tmp_path / name, WRITERS[name](own))
        except DataError as error:
            assert ", line " in str(error) and (stray[0] in '\r"' or name == "t.jsonl")
        else:
            assert len(found) == 4, own


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("end", ["\r", "\r\n", "\r\r\n"])
def test_other_line_ends(tmp_path, name, end):
    content = WRITERS[name](["one", "t\x85w\u2028o", "three"])
    expected = texts(tmp_path / name, content)
    assert texts(tmp_path / name, content.replace("\n", end)) == expected and len(expected) == 3


def test_a_carriage_return_can_be_declared_text(tmp_path):
    with pytest.raises(DataError, match=r"line 2 has a carriage return.*separator="):
        texts(tmp_path / "t.txt", "a\nb\rc\r\n")
    assert texts(tmp_path / "t.txt", separator="\n") == ["a", "b\rc"]


def test_texts_that_look_like_the_header(tmp_path, capsys):
    path = tmp_path / "t.csv"
    assert texts(path, "text\ntext\nText\n") == ["text", "Text"]
    assert texts(path, "text,label\ntext,a\n") == ["text"]
    pairs = "question,answer\nQuestion?,Answer.\nQuestion,Answer\nb,c\n"
    assert texts(path, pairs, output="answer") == ["Question?", "b"]
    assert "line 3 repeats the header" in capsys.readouterr().err
    for content in ("good,a\nReview,b\nbad,a\n", "Review,a\ngood,b\nbad,a\n"):
        with pytest.raises(DataError, match="may be the header or an example"):
            texts(path, content, text=0, label=1)
        assert len(texts(path, text=0, label=1, header=False)) == 3
    with pytest.raises(DataError, match="line 2 has 2 cells"):
        texts(path, "text\na, b\nc, d\n", text=0, header=True)


def test_punctuation_is_not_taken_for_the_separator(tmp_path):
    options = {"text": 0, "header": False}
    assert texts(tmp_path / "t.csv", "a; b,1\nc; d,0\n", **options) == ["a; b", "c; d"]
    assert texts(tmp_path / "t.tsv", "a, b\nc, d\n", **options) == ["a, b", "c, d"]
    assert texts(tmp_path / "t.csv", "text\na; b\nc; d\ne\n") == ["a; b", "c; d", "e"]
    assert texts(tmp_path / "t.csv", "text; label\na; 1\nb; 0\n") == ["a", "b"]
