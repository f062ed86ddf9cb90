"""ROC, calibration and training curves."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfpipe import plots
from tfpipe.chexnet import metrics

_MOST_CURVES = 60  # classes
_PER_PANEL = 10  # there are ten colours
# In inches. A page has a picture for each panel, so that it is legible on a narrow screen.
_PANEL_WIDTH = 4.0
_PANEL_HEIGHT = 3.8
_LEGEND_LINE = 0.22

_TRAINING_PANELS = {
    "Loss": {"loss": "training", "val_loss": "validation"},
    "Mean AUROC": {"val_auroc": "validation"},
    "Learning rate": {"learning_rate": "at the epoch's end"},
}


class Picture(NamedTuple):
    description: str
    svg: bytes


@dataclass(frozen=True)
class ClassCurves:
    """`labels` and `scores` have a column for each class in `areas`."""

    areas: Mapping[str, float | None]
    labels: np.ndarray
    scores: np.ndarray

    @cached_property
    def panels(self) -> list[list[int]]:
        """The columns of the commonest classes that have a curve, for each panel."""
        defined = np.flatnonzero([area is not None for area in self.areas.values()])
        commonest = np.argsort(-(self.labels[:, defined] == 1).sum(axis=0), kind="stable")
        chosen = np.sort(defined[commonest[:_MOST_CURVES]])
        count = max(1, -(-len(chosen) // _PER_PANEL))
        return [part.tolist() for part in np.array_split(chosen, count)]

    def uncalibrated(self) -> list[str]:
        """The classes that have a ROC curve, but too few images for a calibration curve."""
        names = list(self.areas)
        return [names[c] for panel in self.panels for c in panel if not self._is_calibrated(c)]

    def _is_calibrated(self, column: int) -> bool:
        return metrics.can_be_calibrated(self.labels[:, column])

    def save(self, path: Path) -> None:
        with plots.figure(path, 3 * _PANEL_WIDTH, _PANEL_HEIGHT * len(self.panels)) as figure:
            grid = figure.subplots(len(self.panels), 3, squeeze=False)
            for panel, (left, right, side) in zip(self.panels, grid, strict=True):
                lines = self._draw_roc(left, panel)
                if not self._draw_calibration(right, panel):
                    right.remove()
                side.set_axis_off()
                self._name_lines(side, lines, "center left")

    def pictures(self) -> list[Picture]:
        pictures = []
        for panel in filter(None, self.panels):
            kinds = [("ROC curves", self._draw_roc, len(panel))]
            calibrated = sum(map(self._is_calibrated, panel))
            if calibrated:
                kinds.append(("Calibration curves", self._draw_calibration, calibrated))
            for description, draw, lines in kinds:
                height = _PANEL_HEIGHT + _LEGEND_LINE * (lines + 1)
                svg = plots.svg(partial(self._with_legend, draw, panel), _PANEL_WIDTH, height)
                pictures.append(Picture(description, svg))
        return pictures

    def _with_legend(self, draw: Any, panel: list[int], figure: Any) -> None:
        self._name_lines(figure, draw(figure.subplots(), panel), "outside lower center")

    def _draw_roc(self, axes: Any, panel: list[int]) -> dict[int, Any]:
        """Returns each column's line."""
        axes.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity")
        axes.plot([0, 1], [0, 1], ":", color="grey")
        lines = {}
        for colour, column in enumerate(panel):
            points = metrics.roc(self.labels[:, column], self.scores[:, column]) or ()
            (lines[column],) = axes.plot(*points, color=f"C{colour}")
        return lines

    def _draw_calibration(self, axes: Any, panel: list[int]) -> dict[int, Any]:
        axes.set(title="Calibration", xlabel="Mean score", ylabel="Share of positives")
        lines = {}
        for colour, column in enumerate(panel):
            if self._is_calibrated(column):
                points = metrics.calibration(self.labels[:, column], self.scores[:, column])
                (lines[column],) = axes.plot(*points, "o-", markersize=3, color=f"C{colour}")
        # The scores of rare findings are low, and would all lie in one corner.
        highest = max((np.max(line.get_xydata()) for line in lines.values()), default=1)
        axes.plot([0, highest], [0, highest], ":", color="grey")
        return lines

    def _name_lines(self, owner: Any, lines: dict[int, Any], place: str) -> None:
        names = list(self.areas)
        # The texts are set afterwards, since Matplotlib skips a label that starts with `_`.
        legend = owner.legend([*lines.values()], ["."] * len(lines), loc=place, frameon=False)
        for text, column in zip(legend.get_texts(), lines, strict=True):
            text.set_text(f"{_short(names[column])} (AUROC {self.areas[names[column]]:.3f})")


def _short(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return textwrap.fill(printable, 28, max_lines=2, placeholder="…")


def training_pictures(epochs: Sequence[Mapping[str, Any]], chosen: int | None) -> list[Picture]:
    """`epochs` has each epoch's logs. An earlier release logged no AUROC."""
    pictures = []
    for title, curves in _TRAINING_PANELS.items():
        if any(key in logs for key in curves for logs in epochs):
            draw = partial(_draw_training, title, epochs, chosen)
            pictures.append(Picture(f"{title} by epoch", plots.svg(draw, _PANEL_WIDTH, 3)))
    return pictures


def _draw_training(
    title: str, epochs: Sequence[Mapping[str, Any]], chosen: int | None, figure: Any
) -> None:
    axes = figure.subplots()
    axes.set(title=title, xlabel="Epoch")
    numbers = range(1, len(epochs) + 1)
    for key, label in _TRAINING_PANELS[title].items():
        colour = "C1" if label == "validation" else "C0"
        values = [logs.get(key, np.nan) for logs in epochs]
        axes.plot(numbers, values, "o-", markersize=3, color=colour, label=label)
    if chosen:
        axes.axvline(chosen, linestyle=":", color="grey", label="chosen epoch")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.legend()
