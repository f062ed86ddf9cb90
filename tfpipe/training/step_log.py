"""Each step's own loss and learning rate: `RUN/steps.csv`, and the losses that stand out."""

import math
import statistics
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tfpipe.errors import Error
from tfpipe.storage import folders, handles, writing
from tfpipe.storage.faults import storage_call
from tfpipe.training import checkpoints

FILE = "steps.csv"
_HEADER = "step,loss,learning_rate,rows,stands_out\n"

_WINDOW = 50  # the earlier steps that a loss is compared with
_FEWEST = 10
_DEVIATIONS = 8
_LEAST_RISE = 0.25  # of the usual loss
_NORMAL_MAD = 0.6745  # the median distance from the median, in a normal distribution's deviations
_NAMED = 5  # steps in a report
_BUFFERED = 200  # lines


class StepFigures(NamedTuple):
    """`rows` counts the real rows of all ranks, or their labels where those are padded."""

    step: int
    loss: float
    rate: float
    rows: float


class StepLog:
    """Only one rank has a `path`. Lines are appended, so a resume drops those of later steps."""

    def __init__(self, path: Path | None, first_step: int) -> None:
        self.path = path
        self._recent: deque[StepFigures] = deque(maxlen=_WINDOW)
        self._spikes: list[tuple[StepFigures, float]] = []
        self._lines: list[str] = []
        if path:
            self._keep_before(path, first_step)

    def _keep_before(self, path: Path, first_step: int) -> None:
        lines = []
        if folders.exists(path):
            lines = handles.read_bytes(path).decode(errors="replace").splitlines(keepends=True)
        kept = {}  # an append that was tried again has repeated its lines
        for line in lines:
            figures = _parsed(line)
            if figures and figures.step < first_step:
                kept[figures.step] = line
                self._remember(figures)
        writing.write_bytes(path, "".join([_HEADER, *kept.values()]).encode())

    def add(self, figures: StepFigures) -> None:
        usual = self._usual_loss_below(figures)
        if usual is not None:
            self._spikes.append((figures, usual))
        self._remember(figures)
        if self.path:
            step, *numbers = figures
            cells = [str(step), *(f"{n:.7g}" for n in numbers), str(int(usual is not None))]
            self._lines.append(",".join(cells) + "\n")
            if len(self._lines) >= _BUFFERED:
                self.flush()

    def _remember(self, figures: StepFigures) -> None:
        if math.isfinite(figures.loss):
            self._recent.append(figures)

    def _usual_loss_below(self, figures: StepFigures) -> float | None:
        """The median of the recent losses, if this one is far above it."""
        if len(self._recent) < _FEWEST or not figures.rows:
            return None
        losses = sorted(earlier.loss for earlier in self._recent)
        if not figures.loss > losses[-3]:  # the usual case, decided cheaply
            return None
        usual = statistics.median(losses)
        deviation = statistics.median(abs(loss - usual) for loss in losses) / _NORMAL_MAD
        # The mean of fewer rows varies more.
        noise = math.sqrt(max(earlier.rows for earlier in self._recent) / figures.rows)
        least = max(_DEVIATIONS * deviation, _LEAST_RISE * abs(usual)) * max(noise, 1)
        return usual if figures.loss - usual > least else None

    def flush(self) -> None:
        path = self.path
        if not (path and self._lines):
            return

        def append() -> None:
            with open(path, "a") as file:
                file.write("".join(self._lines))

        writing.check_still_owned(path.with_name(checkpoints.FOLDER))
        storage_call(path, append)
        self._lines.clear()

    def close(self) -> None:
        """Also after an error, which the log may explain and must not hide."""
        with suppress(Error, OSError):
            self.flush()

    def take_report(self) -> str:
        """Names the highest losses that have stood out since the last call. It may be empty."""
        spikes = sorted(self._spikes, key=lambda spike: spike[1] - spike[0].loss)
        self._spikes = []
        if not spikes:
            return ""
        named = [
            f"{figures.step} ({figures.loss:.3g}, usually {usual:.3g})"
            for figures, usual in spikes[:_NAMED]
        ]
        more = f", and {len(spikes) - _NAMED:,} more" if len(spikes) > _NAMED else ""
        return f"\n  The loss stands out at step {', '.join(named)}{more}."


def _parsed(line: str) -> StepFigures | None:
    """None for the header, and for a line that a kill has cut."""
    try:
        step, loss, rate, rows, _ = line.split(",")
        figures = StepFigures(int(step), float(loss), float(rate), float(rows))
    except ValueError:
        return None
    return figures if line.endswith("\n") else None
