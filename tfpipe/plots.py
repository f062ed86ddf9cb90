"""Figures, drawn without a display."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfpipe import cache
from tfpipe.cache import PathLike


@contextmanager
def figure(path: PathLike, width: float, height: float) -> Iterator[Any]:
    """Yields a Matplotlib figure of that many inches, and saves it."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}):  # names may hold dollar signs
        drawn = Figure(figsize=(width, height), layout="constrained")
        yield drawn
        with cache.atomic(path) as temporary:
            drawn.savefig(temporary, dpi=110)


def contact_sheet(
    path: PathLike,
    images: Sequence[np.ndarray],
    titles: Sequence[str],
    masks: Sequence[np.ndarray] = (),
) -> None:
    columns = int(np.ceil(np.sqrt(len(images))))
    rows = -(-len(images) // columns)
    with figure(path, 2.2 * columns, 2.4 * rows) as sheet:
        for number, (image, title) in enumerate(zip(images, titles, strict=True)):
            axes = sheet.add_subplot(rows, columns, number + 1)
            axes.imshow(image, cmap="gray")
            if masks:
                shown = np.ma.masked_equal(masks[number], 0)
                axes.imshow(shown, cmap="autumn", alpha=0.5, interpolation="nearest")
            axes.set_title(title[-32:], fontsize=8)
            axes.set_axis_off()
