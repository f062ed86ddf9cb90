"""What an evaluation shows and writes: tables, scores, curves, mistakes and a page of all."""

import base64
import csv
import io
import itertools
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tensorflow as tf
from PIL import Image

from tfpipe import plots, tables
from tfpipe.chexnet import activation_maps, dataset, metrics, run_folder
from tfpipe.chexnet.metrics import Figures
from tfpipe.chexnet.results import ScoredSplit
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed.world import World
from tfpipe.storage import PathLike, folders, handles, identity, writing
from tfpipe.tables import cells


class FigureTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def check_folder(folder: Path) -> None:
    """Raises `UsageError` if an evaluation would replace a file of the user's in `folder`."""
    remedy = "Use another folder for --out."
    tables = [folder / "scores.csv", *folders.named_like(folder, "scores-run[0-9]*.csv")]
    writing.check_replaceable(tables, (), is_scores, remedy=remedy)
    writing.check_replaceable([folder / run_folder.METRICS], (), _is_metrics, remedy=remedy)
    if not folders.exists(folder / "scores.csv"):  # which an earlier evaluation wrote first
        others = [folder / "report.html", *folders.named_like(folder, "roc-*.png")]
        writing.check_replaceable(others, (), lambda _: False, remedy=remedy)


def is_scores(path: Path) -> bool:
    """Whether it is a table of images and their probabilities, and not of their labels."""
    file = io.StringIO(handles.read_bytes(path, 2**17).decode(errors="replace"), newline="")
    header, first = (next(csv.reader([file.readline(2**16)]), []) for _ in range(2))
    scores = list(map(cells.number, first[1:]))
    if header[:1] != ["image"] or not all(n is not None and 0 <= n <= 1 for n in scores):
        return False
    return any(n not in (0, 1) for n in scores)


def _is_metrics(path: Path) -> bool:
    text = handles.read_bytes(path)
    return b'"version"' in text and b'"mean_auroc"' in text


def write_results(
    result: ScoredSplit,
    out: PathLike | None,
    is_own: bool,
    figures: Figures,
    notes: list[str],
    shown: list[FigureTable],
) -> Path:
    """Returns the folder that it wrote to. `is_own` says that the run trained on this data."""
    run = result.members[0]
    in_run = out is None and (is_own or run_folder.may_be_own(run.folder, result.split, figures))
    name = f"{os.path.basename(result.sets.folders[0])[:60]}-{result.split}"
    other = Path(run.folder, "evaluations", f"{name}-{identity.digest(result.sets.digests())[:8]}")
    folder = Path(run.folder if in_run else out or other)
    ending = f"-{result.split}" if in_run else ""

    names = result.images.columns[dataset.NAME].tolist()
    scores = result.scores
    files = {f"scores{ending}.csv": scores}
    if len(result.of_runs) > 1:
        files |= {f"scores-run{n}.csv": of_run for n, of_run in enumerate(result.of_runs, 1)}
    for title, values in files.items():
        rows = ([image, *row.tolist()] for image, row in zip(names, values, strict=True))
        tables.write(folder / title, [["image", *result.sets.classes], *rows])

    labels = result.images.columns[dataset.LABEL]
    places = result.matched
    rows_of_curves = _curve_rows(figures["auroc"], labels[:, places])
    svg = io.BytesIO()
    png = folder / f"roc-{result.split}.png"
    with plots.figure(png, _FIGURE_WIDTH, _figure_height(rows_of_curves)) as drawn:
        _draw_curves(drawn, rows_of_curves, figures["auroc"], labels[:, places], scores[:, places])
        drawn.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
    cuts = [figures["threshold"].get(name) for name in result.sets.classes]
    models = [(member.model, member.places) for member in result.members]
    wrong = _pictured(_worst_errors(labels, scores, cuts), result.images, scores, models)
    _write_page(folder / f"report{ending}.html", notes, shown, svg.getvalue(), wrong)
    run_folder.record_metrics(folder, result.split, figures, keep=in_run)
    return folder


_RATES = {
    "average_precision": "average precision",
    "threshold": "threshold",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "f1": "F1",
}


def figure_tables(split: str, figures: Figures) -> Iterator[FigureTable]:
    if "runs" in figures:
        ensemble = f", ensemble of {len(figures['runs'])} runs"
    else:
        ensemble = ""
    yield _by_class(f"{split}{ensemble}", figures)
    for column, groups in figures.get("by", {}).items():
        without_cuts = re.sub(r":[-0-9., ]+$", "", column)
        for value, part in groups.items():
            yield _by_class(f"{without_cuts}: {value}", part)
    runs = figures.get("runs", {})
    for name, part in runs.items():
        yield _by_class(f"The run {name}", part)
    for name, part in figures.get("comparison", {}).items():
        tests = [*part["auroc"].items(), ("mean", part["mean_auroc"])]
        rows = [
            [what, _number(t["difference"], "+.4f"), _range(t["interval"]), _number(t["p"], ".3f")]
            for what, t in tests
            if t
        ]
        header = ["class", "difference", "95% interval", "p"]
        yield FigureTable(f"The AUROC of {name}, less that of {next(iter(runs))}", header, rows)


def _by_class(title: str, figures: Figures) -> FigureTable:
    rows = [
        [
            name,
            *(f"{figures[count][name]:,}" for count in ("positives", "negatives")),
            _number(area, ".4f"),
            _range(figures["auroc_interval"][name]),
            *(_number(figures[k][name], ".3g" if k == "threshold" else ".3f") for k in _RATES),
        ]
        for name, area in figures["auroc"].items()
    ]
    mean = [_number(figures["mean_auroc"], ".4f"), _range(figures["mean_auroc_interval"])]
    return FigureTable(
        f"{title} ({figures['count']:,} images of {figures['patients']:,} patients)",
        ["class", "positives", "negatives", "AUROC", "95% interval", *_RATES.values()],
        [*rows, ["mean", "", "", *mean, *[""] * len(_RATES)]],
    )


def _number(value: Any, form: str) -> str:
    return "none" if value is None else format(value, form)


def _range(ends: list[float] | None) -> str:
    if ends is None:
        return "none"
    return f"{ends[0]:.3f} to {ends[1]:.3f}"


_MOST_CURVES = 60  # classes in a figure
_PER_ROW = 10  # there are ten colours
_FIGURE_WIDTH, _ROW_HEIGHT = 12.0, 4.2  # inches


def _curve_rows(areas: Mapping[str, float | None], labels: np.ndarray) -> list[np.ndarray]:
    """The indexes of the `_MOST_CURVES` commonest classes with a curve, in the figure's rows."""
    defined = np.flatnonzero([area is not None for area in areas.values()])
    commonest = np.argsort(-(labels[:, defined] == 1).sum(axis=0), kind="stable")[:_MOST_CURVES]
    chosen = np.sort(defined[commonest])
    return np.array_split(chosen, max(1, -(-len(chosen) // _PER_ROW)))


def _figure_height(rows: Sequence[np.ndarray]) -> float:
    return _ROW_HEIGHT * len(rows)


def _draw_curves(
    figure: Any,
    rows: Sequence[np.ndarray],
    areas: Mapping[str, float | None],
    labels: np.ndarray,
    scores: np.ndarray,
) -> None:
    names = list(areas)
    grid = figure.subplots(len(rows), 3, squeeze=False)
    for places, (left, right, side) in zip(rows, grid, strict=True):
        left.set(title="ROC", xlabel="False positive rate", ylabel="True positive rate")
        right.set(title="Calibration", xlabel="Mean score", ylabel="Share of positives")
        lines = []
        for place in places:
            lines += left.plot(*metrics.roc(labels[:, place], scores[:, place]) or ())
            right.plot(*metrics.calibration(labels[:, place], scores[:, place]), "o-", markersize=3)
        # The scores of rare findings are low, and would all lie in one corner.
        highest = max((np.max(line.get_xydata()) for line in right.lines), default=1)
        for axes, end in ((left, 1), (right, highest)):
            axes.plot([0, end], [0, end], ":", color="grey")
        side.set_axis_off()
        # The texts are set afterwards, since Matplotlib skips a label that starts with `_`.
        legend = side.legend(lines, ["."] * len(lines), loc="center left", title="AUROC")
        for text, place in zip(legend.get_texts(), places, strict=True):
            text.set_text(f"{areas[names[place]]:.3f}  {_short(names[place])}")


def _short(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return textwrap.fill(printable, 32, max_lines=2, placeholder="…")


_ERRORS_OF_A_KIND = 2  # false positives of a class, and as many false negatives
_MOST_CLASSES = 20
_SIDE = 224


class Mistake(NamedTuple):
    finding: str
    image: str
    is_positive: bool
    score: float
    picture: Image.Image


def _worst_errors(
    labels: np.ndarray, scores: np.ndarray, thresholds: Sequence[float | None]
) -> list[tuple[int, int]]:
    """The commonest classes' worst errors, as (row, class). A missing threshold is 0.5."""
    errors = []
    for number in sorted(np.argsort(-(labels == 1).sum(axis=0), kind="stable")[:_MOST_CLASSES]):
        label = labels[:, number]
        score = scores[:, number]
        threshold = thresholds[number]
        said = score >= (0.5 if threshold is None else threshold)
        for wrong, sign in (((label == 0) & said, -1), ((label == 1) & ~said, 1)):
            rows = np.flatnonzero(wrong)[
                np.argsort(sign * score[wrong], kind="stable")[:_ERRORS_OF_A_KIND]
            ]
            errors += [(int(row), int(number)) for row in rows]
    return errors


def _pictured(
    pairs: list[tuple[int, int]],
    images: Pipeline,
    scores: np.ndarray,
    models: Sequence[tuple[Any, Sequence[int]]],
) -> list[Mistake]:
    """Draws the activation map of each (row, class) pair. An ensemble's maps are averaged.

    `models` has each model, and the classes' indices among its outputs.
    """
    rows = sorted({row for row, _ in pairs})
    if not rows:
        return []
    batches = replace(images, world=World()).select(rows).batches()
    pixels = np.concatenate([batch["image"][batch["valid"]] for batch in batches])
    size = images.batch_size
    activations = []
    for model, places in models:
        call = tf.function(activation_maps.activation_maps(model), reduce_retracing=True)
        of_batches = [
            call(pixels[number : number + size])[1] for number in range(0, len(rows), size)
        ]
        activations.append(np.concatenate(of_batches)[..., places])

    def mistake(row: int, number: int) -> Mistake:
        place = rows.index(row)
        grey = Image.fromarray(pixels[place, ..., 0]).resize((_SIDE, _SIDE))
        warmth = np.mean(
            [activation_maps.heat(of_model[place, ..., number], _SIDE) for of_model in activations],
            axis=0,
        )
        finding = (images.source.classes or ())[number]
        label = images.columns[dataset.LABEL][row, number]
        name = images.columns[dataset.NAME][row]
        picture = activation_maps.overlay(np.asarray(grey), warmth)
        return Mistake(finding, str(name), bool(label), float(scores[row, number]), picture)

    return [mistake(*pair) for pair in pairs]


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


def _write_page(
    path: PathLike,
    notes: Sequence[str],
    tables: Sequence[FigureTable],
    curves: bytes,
    mistakes: Sequence[Mistake],
) -> None:
    """Writes one HTML file. It is built as a tree, so users' text can't become markup.

    `curves` is an SVG picture. The first table is the main one.
    """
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
        _table_section(tables[0]),
        _tag("h2", "Curves"),
        _image(curves, "svg+xml", "ROC and calibration curves"),
        *map(_table_section, tables[1:]),
        _tag("h2", "The most confident errors"),
        _tag("p", "Red marks what speaks most for the class." if mistakes else "There are none."),
        *itertools.starmap(
            _mistakes_section, itertools.groupby(mistakes, lambda mistake: mistake.finding)
        ),
    )
    text = ElementTree.tostring(_tag("html", head, body, lang="en"), "unicode", "html")
    writing.write_bytes(path, f"<!DOCTYPE html>\n{text}\n".encode("utf-8", "backslashreplace"))


def _tag(
    kind: str, /, *inside: str | ElementTree.Element, **attributes: str
) -> ElementTree.Element:
    element = ElementTree.Element(kind, attributes)
    element.text = "".join(part for part in inside if isinstance(part, str))
    element.extend([part for part in inside if not isinstance(part, str)])
    return element


def _table_section(table: FigureTable) -> ElementTree.Element:
    header = _tag("thead", _tag("tr", *(_tag("th", title) for title in table.header)))
    rows = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in table.rows)
    drawn = _tag("div", _tag("table", header, _tag("tbody", *rows)), **{"class": "wide"})
    return _tag("section", _tag("h2", table.title), drawn)


def _mistakes_section(finding: str, mistakes: Iterable[Mistake]) -> ElementTree.Element:
    figures = []
    for mistake in mistakes:
        file = io.BytesIO()
        mistake.picture.save(file, "JPEG", quality=88)
        kind = (
            f"False {'negative' if mistake.is_positive else 'positive'}, score {mistake.score:.3f}"
        )
        caption = _tag("figcaption", _tag("b", kind), _tag("div", mistake.image))
        figures.append(_tag("figure", _image(file.getvalue(), "jpeg", "Activation map"), caption))
    return _tag("section", _tag("h3", finding), _tag("div", *figures, **{"class": "pictures"}))


def _image(data: bytes, kind: str, description: str) -> ElementTree.Element:
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return _tag("img", src=source, alt=description)
