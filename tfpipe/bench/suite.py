"""Runs benchmarks, and writes their reports out."""

import dataclasses
import importlib
import io
import platform
import re
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import tensorflow as tf

from tfpipe import plots
from tfpipe.bench import measure
from tfpipe.bench.report import Report
from tfpipe.distributed.world import allowed_cores
from tfpipe.errors import UsageError
from tfpipe.storage import writing

# Where each benchmark finds its real data, when all of them share one folder.
_FOLDERS = {
    "cores": ".",
    "volumes": "volumes/ms_lesions",
    "patches": "volumes/ms_lesions",
    "text": "text",
    "packing": "text",
    "tokens": "text",
    "sources": ".",
    "chunks": "em/isbi2012/image",
    "chexnet": "cxr/images",
}


def run(
    names: Sequence[str],
    data: Path | None,
    work: str | None,
    json: str | None,
    plot: str | None,
    quick: bool,
) -> None:
    if data and len(names) > 1:
        paths = _folders(data)
    else:
        paths = dict.fromkeys(names, data)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = (
        f"{len(allowed_cores())} cores of {cpu[1] if cpu else platform.machine()}, "
        f"Python {platform.python_version()}, TensorFlow {tf.__version__}"
    )
    print(machine)
    print("With --quick, the figures mean nothing." if quick else "Medians (lowest to highest).")
    reports = []
    for name in names:
        # A process for each, since peers retune malloc and leave threads behind.
        with (
            tempfile.TemporaryDirectory(prefix="tfpipe-bench-", dir=work) as folder,
            measure.fresh_process(with_tensorflow=True, here=quick or len(names) == 1) as call,
        ):
            reports.append(call(_one, name, Path(folder), paths.get(name), quick))
        print(f"\n{reports[-1]}", flush=True)
        if json:  # after each, so that a later failure loses nothing
            listed = list(map(dataclasses.asdict, reports))
            about = {"version": 1, "machine": machine, "quick": quick, "reports": listed}
            writing.write_json(json, about)
    if plot:
        _plot(plot, reports)


def _folders(data: Path) -> dict[str, Path | None]:
    wanted = dict.fromkeys([*_FOLDERS.values(), "photos", "idx/mnist"])
    missing = [folder for folder in wanted if not (data / folder).is_dir()]
    if missing:
        raise UsageError(
            f"For all benchmarks, {data} needs the folders {', '.join(missing)}. "
            "Or name one benchmark, and give --data its own folder."
        )
    return {name: data / folder for name, folder in _FOLDERS.items()}


def _one(name: str, work: Path, data: Path | None, quick: bool) -> Report:
    with redirect_stdout(io.StringIO()):  # keeps the measured commands' messages out of the tables
        return importlib.import_module(f"tfpipe.bench.{name}").run(work, data, quick)


def is_report(path: Path) -> bool:
    text = path.read_bytes()
    return b'"reports"' in text and b'"targets"' in text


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
