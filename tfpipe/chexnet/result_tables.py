"""An evaluation's figures as tables of text, for the terminal and the report."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfpipe.chexnet.metrics import Figures

_RATES = {
    "average_precision": "average precision",
    "threshold": "threshold",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "f1": "F1",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def of_figures(split: str, figures: Figures) -> Iterator[Table]:
    ensemble = f", ensemble of {len(figures['runs'])} runs" if "runs" in figures else ""
    yield _by_class(f"{split}{ensemble}", figures)
    for column, groups in figures.get("by", {}).items():
        without_cuts = re.sub(r":[-0-9., ]+$", "", column)
        for value, own in groups.items():
            yield _by_class(f"{without_cuts}: {value}", own)
    runs = figures.get("runs", {})
    for name, own in runs.items():
        yield _by_class(f"The run {name}", own)
    for name, own in figures.get("comparison", {}).items():
        tests = [*own["auroc"].items(), ("mean", own["mean_auroc"])]
        rows = [
            [what, _number(t["difference"], "+.4f"), _range(t["interval"]), _number(t["p"], ".3f")]
            for what, t in tests
            if t
        ]
        header = ["class", "difference", "95% interval", "p"]
        yield Table(f"The AUROC of {name}, less that of {next(iter(runs))}", header, rows)


def _by_class(title: str, figures: Figures) -> Table:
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
    return Table(
        f"{title} ({figures['count']:,} images of {figures['patients']:,} patients)",
        ["class", "positives", "negatives", "AUROC", "95% interval", *_RATES.values()],
        [*rows, ["mean", "", "", *mean, *[""] * len(_RATES)]],
    )


def _number(value: Any, form: str) -> str:
    return "none" if value is None else format(value, form)


def _range(ends: list[float] | None) -> str:
    return "none" if ends is None else f"{ends[0]:.3f} to {ends[1]:.3f}"
