"""Runs benchmarks, and writes their reports out."""

import dataclasses
import importlib
import platform
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from tfpipe import plots
from tfpipe.bench.measure import Report
from tfpipe.storage import cache
from tfpipe.world import allowed_cores


def run(
    names: Sequence[str],
    data: Path | None,
    work: str | None,
    json: str | None,
    plot: str | None,
    quick: bool,
) -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = (
        f"{len(allowed_cores())} cores of {cpu[1] if cpu else platform.machine()}, "
        f"Python {platform.python_version()}, TensorFlow {tf.__version__}"
    )
    print(machine + ("\nWith --quick, the figures mean nothing." if quick else ""))
    reports = []
    for name in names:
        with tempfile.TemporaryDirectory(prefix="tfpipe-bench-", dir=work) as folder:
            benchmark = importlib.import_module(f"tfpipe.bench.{name}")
            reports.append(benchmark.run(Path(folder), data, quick))
        print(f"\n{reports[-1]}", flush=True)
    if json:
        listed = list(map(dataclasses.asdict, reports))
        cache.write_json(
            json, {"version": 1, "machine": machine, "quick": quick, "reports": listed}
        )
    if plot:
        _plot(plot, reports)


def _plot(path: str, reports: list[Report]) -> None:
    margins = {
        f"{report.name}: {t.what}".replace("`", ""): (t.value / t.limit) ** (-1 if t.at_most else 1)
        for report in reports
        for t in report.targets
        if t.value > 0
    }
    with plots.figure(path, 11, 1 + 0.3 * len(margins)) as figure:
        axes = figure.add_subplot(xscale="log", xlabel="Times better than the target")
        colours = ["tab:green" if margin >= 1 else "tab:red" for margin in margins.values()]
        axes.barh(list(margins), [m - 1 for m in margins.values()], left=1, color=colours)
        axes.axvline(1, color="black")
        axes.invert_yaxis()
