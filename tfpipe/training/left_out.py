"""The examples that a run doesn't see: those that `without` leaves out, and the damaged ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe import tables
from tfpipe.console import say, warn
from tfpipe.core.damage import Skip, SkipLog, report_of
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed import job
from tfpipe.storage import files, folders, serialization, writing

WITHOUT = "without.json"
SKIPPED = "skipped.csv"
VERSION = 1

Pipelines = Mapping[str, Pipeline]  # under "train" and "validation"
Since = dict[str, dict[int, int]]  # for each of those, the step from which each index is left out


def read_since(run: Path) -> Since:
    if not folders.exists(run / WITHOUT):
        return {}
    stored = serialization.read_json(run / WITHOUT, VERSION)
    since: Since = {}
    for entry in stored["without"]:
        of_entry = dict.fromkeys(entry["indexes"], entry["since_step"])
        since.setdefault(entry["data"], {}).update(of_entry)
    return since


def with_earlier_ones(pipelines: Pipelines, since: Since) -> dict[str, Pipeline]:
    """What a run has left out stays out, since a patient may have withdrawn consent."""
    return {name: data.without(list(since.get(name, ()))) for name, data in pipelines.items()}


def record_without(run: Path, pipelines: Pipelines, earlier: Since, step: int) -> None:
    """Notes that what the `pipelines` leave out is out from `step` on, unless it was before."""
    entries = []
    for name, data in pipelines.items():
        if data.left_out is None:
            continue
        before = earlier.get(name, {})
        steps = np.array([min(before.get(number, step), step) for number in data.left_out.tolist()])
        for first in np.unique(steps).tolist():
            indexes = data.left_out[steps == first].tolist()
            entries.append({"data": name, "since_step": first, "indexes": indexes})
            say(f"Leaving out {len(indexes):,} example(s) of {name}, from step {first:,} on.")
    if entries:
        writing.write_json(run / WITHOUT, {"version": VERSION, "without": entries})
    else:  # of an attempt that left no checkpoint
        files.remove(str(run / WITHOUT))


def with_own_log(data: Pipeline) -> Pipeline:
    """The pipeline, whose skipped examples `SkippedExamples` is to report."""
    return replace(data, skip_log=data.skip_log and SkipLog(is_drained=True))


@dataclass
class SkippedExamples:
    """Gathers what the ranks have skipped. Every rank must make the same calls.

    Attributes:
        first: For each set and index, the step and the problem of its first skip.
        counts: For each set, its skipped rows in this epoch.
    """

    pipelines: Pipelines
    run: Path | None
    first: dict[tuple[str, int], tuple[int, str]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def gather(self, name: str, step: int) -> None:
        """Takes in the skips of the steps before `step`. Later ones were only read ahead."""
        data = self.pipelines.get(name)
        if data is None or data.skip_log is None:
            return
        skips = data.skip_log.skips
        noted = skips[:]
        del skips[: len(noted)]  # readers go on appending
        due = {skip for skip in noted if name != "train" or skip.step < step}
        skips += [skip for skip in noted if skip not in due]
        gathered: list[Any] = job.group().gather(list(map(list, due)), "skips")

        known = len(self.first)
        for skip in sorted({Skip(*values) for of_rank in gathered for values in of_rank}):
            self.counts[name] = self.counts.get(name, 0) + 1
            if (name, skip.number) not in self.first:
                self.first[name, skip.number] = skip.step if name == "train" else step, skip.problem
                warn(report_of(skip))
        if self.run and len(self.first) > known:
            job.group().from_first(self._write)

    def _write(self) -> None:
        assert self.run
        rows = [[*key, *value] for key, value in sorted(self.first.items())]
        tables.write(self.run / SKIPPED, [["data", "index", "first_step", "problem"], *rows])

    def take_counts(self) -> dict[str, int]:
        """The epoch's entries in the history."""
        titles = {"train": "skipped", "validation": "val_skipped"}
        skipping = [name for name, data in self.pipelines.items() if data.skip_log]
        return {titles[name]: self.counts.pop(name, 0) for name in skipping}

    def state(self) -> dict[str, Any]:
        first = [[*key, *value] for key, value in self.first.items()]
        return {"first": first, "counts": self.counts}

    def restore(self, state: dict[str, Any] | None) -> None:
        if state:
            self.first = {(name, n): (step, problem) for name, n, step, problem in state["first"]}
            self.counts = dict(state["counts"])
