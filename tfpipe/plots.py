"""Figures, drawn without a display."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike


@dataclass(frozen=True)
class Findings:
    """What `tfpipe inspect` shows."""

    text: str
    problems: list[str]
    images: dict[str, np.ndarray] = field(default_factory=dict)  # by title
    masks: dict[str, np.ndarray] = field(default_factory=dict)


@contextmanager
def figure(path: PathLike, width: float, height: float) -> Iterator[Any]:
    """Yields a Matplotlib figure of that many inches, and saves it."""
    import matplotlib
    from matplotlib.figure import Figure

    # Names may hold dollar signs, and letters that only the fonts of an SVG's viewer have.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        drawn = Figure(figsize=(width, height), layout="constrained")
        yield drawn
        with cache.atomic(path) as temporary:
            drawn.savefig(temporary, dpi=110)


def contact_sheet(path: PathLike, found: Findings) -> None:
    columns = int(np.ceil(np.sqrt(len(found.images))))
    rows = -(-len(found.images) // columns)
    with figure(path, 2.2 * columns, 2.4 * rows) as sheet:
        for number, (title, image) in enumerate(found.images.items()):
            axes = sheet.add_subplot(rows, columns, number + 1)
            axes.imshow(image, cmap="gray")
            if title in found.masks:
                shown = np.ma.masked_equal(found.masks[title], 0)
                axes.imshow(shown, cmap="autumn", alpha=0.5, interpolation="nearest")
            axes.set_title(title[-32:], fontsize=8)
            axes.set_axis_off()
