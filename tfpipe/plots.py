"""Figures, drawn without a display."""

import io
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.storage import PathLike, handles, writing

_MARK = "Drawn by tfpipe"
_MARKS: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": _MARK}},
    ".svg": {"metadata": {"Creator": _MARK}},
    ".pdf": {"metadata": {"Creator": _MARK}},
    ".jpg": {"pil_kwargs": {"comment": _MARK}},
    ".jpeg": {"pil_kwargs": {"comment": _MARK}},
}


@dataclass(frozen=True)
class Inspection:
    """What `tfpipe inspect` shows."""

    text: str
    problems: list[str]
    images: dict[str, np.ndarray] = field(default_factory=dict)  # by title
    masks: dict[str, np.ndarray] = field(default_factory=dict)


def check_output(path: PathLike, option: str) -> None:
    """Raises `UsageError` if a figure would replace a file that is no earlier figure."""

    def is_figure(path: Path) -> bool:
        return _MARK.encode() in handles.read_bytes(path, 2**26)

    writing.check_replaceable([path], (), is_figure, remedy=f"Give {option} another name.")


@contextmanager
def figure(path: PathLike, width: float, height: float) -> Iterator[Any]:
    """Yields a Matplotlib figure of that many inches, and saves it."""
    with _new_figure(width, height) as drawn:
        yield drawn
        marks = _MARKS.get(Path(path).suffix.lower(), {})
        writing.write(path, lambda temporary: drawn.savefig(temporary, dpi=110, **marks))


def svg(draw: Callable[[Any], object], width: float, height: float) -> bytes:
    """A picture for a page. `draw` gets a Matplotlib figure of that many inches."""
    file = io.BytesIO()
    with _new_figure(width, height) as drawn:
        draw(drawn)
        drawn.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
    return file.getvalue()


@contextmanager
def _new_figure(width: float, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    # Names may hold dollar signs, and letters that only the fonts of an SVG's viewer have.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        yield Figure(figsize=(width, height), layout="constrained")


def contact_sheet(path: PathLike, inspection: Inspection) -> None:
    columns = int(np.ceil(np.sqrt(len(inspection.images))))
    rows = -(-len(inspection.images) // columns)
    with figure(path, 2.2 * columns, 2.4 * rows) as sheet:
        for number, (title, image) in enumerate(inspection.images.items()):
            axes = sheet.add_subplot(rows, columns, number + 1)
            axes.imshow(image, cmap="gray")
            if title in inspection.masks:
                shown = np.ma.masked_equal(inspection.masks[title], 0)
                axes.imshow(shown, cmap="autumn", alpha=0.5, interpolation="nearest")
            name, _, notes = title.partition("\n")
            axes.set_title("\n".join([name[-32:], *textwrap.wrap(notes, 32)]), fontsize=8)
            axes.set_axis_off()
