"""The report: one HTML file. It is built as a tree, so users' text can't become markup."""

import base64
import io
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from tfpipe.chexnet import activation_maps, metrics
from tfpipe.chexnet.curves import ClassCurves, Picture
from tfpipe.chexnet.figure_tables import FigureTable
from tfpipe.chexnet.mistakes import Mistake
from tfpipe.errors import some_names
from tfpipe.storage import PathLike, writing

_TITLE = "Chest X-ray evaluation"
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; margin: 2em auto; max-width: 80em;
       padding: 0 1em; overflow-wrap: break-word; }
h2 { margin-top: 1.8em; } img { max-width: 100%; } .wide { overflow-x: auto; }
ul { padding-left: 1.2em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .7em; text-align: right; border-bottom: 1px solid #d8dce4; }
td { white-space: nowrap; } thead th { border-bottom: 2px solid #1c2330; }
th:first-child, td:first-child { text-align: left; white-space: normal; position: sticky; left: 0;
                                 background: white; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .3em 1.2em; }
dt { font-weight: 600; } dd { margin: 0; overflow-wrap: anywhere; }
.pictures { display: flex; flex-wrap: wrap; align-items: flex-start; gap: 1em; }
figure { margin: 0; width: 452px; max-width: 100%; font-size: 13px; overflow-wrap: anywhere; }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 4px; }
.scale { display: grid; grid-template-columns: auto 1fr auto; gap: .5em; align-items: center;
         max-width: 452px; font-size: 13px; margin-bottom: .6em; }
.scale img { width: 100%; height: 12px; }
@media (max-width: 56em) { .wide::after { content: "Scroll sideways for more."; color: #667; } }
@media (max-width: 36em) { dl { display: block; } dd { margin-bottom: .5em; } }
"""


class Training(NamedTuple):
    """How one run was trained."""

    folder: str
    recipe: Sequence[tuple[str, str]]
    pictures: Sequence[Picture]


def write(
    path: PathLike,
    notes: Sequence[str],
    tables: Sequence[FigureTable],
    curves: ClassCurves,
    trainings: Sequence[Training],
    mistakes: Sequence[Mistake],
) -> None:
    """The first table is the main one."""
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", _TITLE),
        _tag("style", _STYLE),
    )
    body = _tag(
        "body",
        _tag("h1", _TITLE),
        _tag("ul", *(_tag("li", note) for note in notes)),
        _table_section(tables[0]),
        _curves_section(curves),
        *map(_table_section, tables[1:]),
        *(_training_section(training, len(trainings) > 1) for training in trainings),
        _mistakes_section(mistakes),
    )
    text = ElementTree.tostring(_tag("html", head, body, lang="en"), "unicode", "html")
    writing.write_bytes(path, f"<!DOCTYPE html>\n{text}\n".encode("utf-8", "backslashreplace"))


def _table_section(table: FigureTable) -> Element:
    header = _tag("thead", _tag("tr", *(_tag("th", title) for title in table.header)))
    rows = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in table.rows)
    drawn = _box("wide", _tag("table", header, _tag("tbody", *rows)))
    return _tag("section", _tag("h2", table.title), drawn)


def _curves_section(curves: ClassCurves) -> Element:
    section = _tag("section", _tag("h2", "Curves"), _svg_pictures(curves.pictures()))
    if curves.uncalibrated():
        reason = (
            f"A calibration curve needs {metrics.FEWEST_CALIBRATED} images, with "
            f"{metrics.FEWEST_OF_EACH_LABEL} positives and as many negatives. These classes have "
            f"too few: {some_names(curves.uncalibrated())}."
        )
        section.append(_tag("p", reason))
    return section


def _training_section(training: Training, is_one_of_several: bool) -> Element:
    title = f"How {training.folder} was trained" if is_one_of_several else "What was trained"
    recipe = _tag("dl")
    for name, text in training.recipe:
        recipe.extend([_tag("dt", name), _tag("dd", text)])
    return _tag("section", _tag("h2", title), recipe, _svg_pictures(training.pictures))


def _mistakes_section(mistakes: Sequence[Mistake]) -> Element:
    text = "Beside each X-ray is a map of the evidence for the class. Each has a scale of its own."
    section = _tag(
        "section",
        _tag("h2", "Where scores and labels disagree most"),
        _tag("p", text if mistakes else "There are no errors."),
    )
    for finding, of_class in itertools.groupby(mistakes, lambda mistake: mistake.finding):
        pairs = _box("pictures", *map(_pair, of_class))
        section.append(_tag("section", _tag("h3", finding), _colour_scale(), pairs))
    return section


def _pair(mistake: Mistake) -> Element:
    pictures = _box("pair", _jpeg(mistake.x_ray, "X-ray"), _jpeg(mistake.heat_map, "Heat map"))
    title = _tag("b", f"{mistake.kind}, score {mistake.score:.3f}")
    return _tag("figure", pictures, _tag("figcaption", title, _tag("div", mistake.image)))


def _colour_scale() -> Element:
    """The heat maps' colours, as they look over a middle grey."""
    warmth = np.linspace(0, 1, 256)[None]
    bar = _jpeg(activation_maps.overlay(np.full(warmth.shape, 128), warmth), "Colour scale")
    return _box("scale", _tag("span", "Evidence: least"), bar, _tag("span", "most"))


def _svg_pictures(pictures: Iterable[Picture]) -> Element:
    return _box("pictures", *(_image(svg, "svg+xml", description) for description, svg in pictures))


def _jpeg(picture: Image.Image, description: str) -> Element:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=88)
    return _image(file.getvalue(), "jpeg", description)


def _image(data: bytes, kind: str, description: str) -> Element:
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return _tag("img", src=source, alt=description)


def _box(style: str, *inside: Element) -> Element:
    return _tag("div", *inside, **{"class": style})


def _tag(kind: str, /, *inside: str | Element, **attributes: str) -> Element:
    element = Element(kind, attributes)
    element.text = "".join(part for part in inside if isinstance(part, str))
    element.extend([part for part in inside if not isinstance(part, str)])
    return element
