"""ROC and calibration curves, drawn into a Matplotlib figure."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfpipe.chexnet import metrics

MOST = 60  # classes in a figure
_PER_ROW = 10  # there are ten colours
WIDTH, _ROW_HEIGHT = 12.0, 4.2  # inches


def drawable(areas: Mapping[str, float | None], labels: np.ndarray) -> list[np.ndarray]:
    """The indices of the `MOST` commonest classes that have a curve, in rows of the figure."""
    defined = np.flatnonzero([area is not None for area in areas.values()])
    commonest = np.argsort(-(labels[:, defined] == 1).sum(axis=0), kind="stable")[:MOST]
    chosen = np.sort(defined[commonest])
    return np.array_split(chosen, max(1, -(-len(chosen) // _PER_ROW)))


def height(rows: Sequence[np.ndarray]) -> float:
    return _ROW_HEIGHT * len(rows)


def draw(
    figure: Any,
    rows: Sequence[np.ndarray],
    areas: Mapping[str, float | None],
    labels: np.ndarray,
    scores: np.ndarray,
) -> None:
    names = list(areas)
    for places, (left, right, side) in zip(
        rows, figure.subplots(len(rows), 3, squeeze=False), strict=True
    ):
        left.set(title="ROC", xlabel="False positive rate", ylabel="True positive rate")
        right.set(title="Calibration", xlabel="Mean score", ylabel="Share of positives")
        lines = []
        for at in places:
            lines += left.plot(*metrics.roc(labels[:, at], scores[:, at]) or ())
            right.plot(*metrics.calibration(labels[:, at], scores[:, at]), "o-", markersize=3)
        # The scores of rare findings are low, and would all lie in one corner.
        highest = max((np.max(line.get_xydata()) for line in right.lines), default=1)
        for axes, end in ((left, 1), (right, highest)):
            axes.plot([0, end], [0, end], ":", color="grey")
        side.set_axis_off()
        # The texts are set afterwards, since Matplotlib skips a label that starts with `_`.
        legend = side.legend(lines, ["."] * len(lines), loc="center left", title="AUROC")
        for text, at in zip(legend.get_texts(), places, strict=True):
            text.set_text(f"{areas[names[at]]:.3f}  {_short(names[at])}")


def _short(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return textwrap.fill(printable, 32, max_lines=2, placeholder="…")
