"""An evaluation as one HTML file. It is built as a tree, so users' text can't become markup."""

import base64
import io
import itertools
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from tfpipe.chexnet.mistakes import Mistake
from tfpipe.chexnet.result_tables import Table
from tfpipe.storage import PathLike, writing

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; margin: 2em auto; max-width: 75em;
       padding: 0 1em; overflow-wrap: break-word; }
h2 { margin-top: 1.8em; } img { max-width: 100%; } .wide { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .7em; text-align: right; border-bottom: 1px solid #d8dce4; }
td { white-space: nowrap; } thead th { border-bottom: 2px solid #1c2330; }
th:first-child, td:first-child { text-align: left; white-space: normal; }
.pictures { display: flex; flex-wrap: wrap; gap: 1em; }
figure { margin: 0; width: 224px; font-size: 13px; overflow-wrap: anywhere; }
"""


def write(
    path: PathLike,
    notes: Sequence[str],
    tables: Sequence[Table],
    curves: bytes,
    mistakes: Sequence[Mistake],
) -> None:
    """`curves` is an SVG picture. The first table is the main one."""
    title = "Chest X-ray evaluation"
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", title),
        _tag("style", _STYLE),
    )
    body = _tag(
        "body",
        _tag("h1", title),
        _tag("ul", *(_tag("li", note) for note in notes)),
        _table(tables[0]),
        _tag("h2", "Curves"),
        _image(curves, "svg+xml", "ROC and calibration curves"),
        *map(_table, tables[1:]),
        _tag("h2", "The most confident errors"),
        _tag("p", "Red marks what speaks most for the class." if mistakes else "There are none."),
        *itertools.starmap(_mistakes, itertools.groupby(mistakes, lambda one: one.finding)),
    )
    text = ElementTree.tostring(_tag("html", head, body, lang="en"), "unicode", "html")
    writing.write_bytes(path, f"<!DOCTYPE html>\n{text}\n".encode("utf-8", "backslashreplace"))


def _tag(
    kind: str, /, *inside: str | ElementTree.Element, **attributes: str
) -> ElementTree.Element:
    element = ElementTree.Element(kind, attributes)
    element.text = "".join(one for one in inside if isinstance(one, str))
    element.extend([one for one in inside if not isinstance(one, str)])
    return element


def _table(table: Table) -> ElementTree.Element:
    header = _tag("thead", _tag("tr", *(_tag("th", title) for title in table.header)))
    rows = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in table.rows)
    drawn = _tag("div", _tag("table", header, _tag("tbody", *rows)), **{"class": "wide"})
    return _tag("section", _tag("h2", table.title), drawn)


def _mistakes(finding: str, mistakes: Iterable[Mistake]) -> ElementTree.Element:
    figures = []
    for one in mistakes:
        one.picture.save(file := io.BytesIO(), "JPEG", quality=88)
        kind = f"False {'negative' if one.is_positive else 'positive'}, score {one.score:.3f}"
        caption = _tag("figcaption", _tag("b", kind), _tag("div", one.image))
        figures.append(_tag("figure", _image(file.getvalue(), "jpeg", "Activation map"), caption))
    return _tag("section", _tag("h3", finding), _tag("div", *figures, **{"class": "pictures"}))


def _image(data: bytes, kind: str, description: str) -> ElementTree.Element:
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return _tag("img", src=source, alt=description)
