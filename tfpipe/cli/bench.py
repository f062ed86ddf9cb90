"""The command `bench`."""

from pathlib import Path
from typing import Any

from tfpipe.cli.common import command
from tfpipe.console import import_tensorflow
from tfpipe.errors import UsageError

BENCHMARKS = (
    "cores",
    "train",
    "records",
    "storage",
    "volumes",
    "patches",
    "text",
    "packing",
    "tokens",
    "sources",
    "chunks",
    "chexnet",
    "growth",
)


def add_commands(commands: Any) -> None:
    add = command(commands, "bench", bench).add_argument
    add("name", nargs="?", default="all", choices=("all", *BENCHMARKS), help="(default: all)")
    add("--data", type=Path, metavar="PATH", help="real data (default: synthetic)")
    add("--work", metavar="DIR", help="for up to 3 GB of temporary files")
    add("--json", metavar="FILE", help="also write the figures to this file")
    add("--plot", metavar="PNG", help="also draw each result against its target")
    add("--quick", action="store_true", help="tiny sizes: shows that it runs, and measures nothing")


def bench(
    name: str,
    data: Path | None = None,
    work: str | None = None,
    json: str | None = None,
    plot: str | None = None,
    quick: bool = False,
) -> None:
    """Measure tfpipe beside other ways to do the same job. Run it on a quiet machine."""
    if data and not data.exists():
        raise UsageError(f"--data {data} does not exist.")
    import_tensorflow()
    from tfpipe import plots
    from tfpipe.bench import suite
    from tfpipe.storage import writing

    if plot:
        plots.check_output(plot, "--plot")
    if json:
        writing.check_replaceable([json], (), suite.is_report, remedy="Give --json another name.")
    suite.run(BENCHMARKS if name == "all" else [name], data, work, json, plot, quick)
