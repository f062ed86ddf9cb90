"""inspect and bench."""

import os
from pathlib import Path
from typing import Any

from tfpipe.cli.common import command, import_tensorflow
from tfpipe.errors import DataError, listing


def add_commands(commands: Any) -> None:
    add = command(commands, "inspect", inspect).add_argument
    add("paths", nargs="+", metavar="PATH", help="TFRecord files, patterns or a folder of them")
    add("--out", metavar="PNG", help="for the picture (default: inspect.png)")


def inspect(paths: list[str], out: str = "inspect.png") -> None:
    """Show what data holds, find damage, and draw a sample."""
    import_tensorflow()
    from tfpipe import plots
    from tfpipe.records.inspection import inspect

    report = inspect([file for path in paths for file in _shards(path)])
    print(report.text)
    if report.images:
        plots.contact_sheet(out, list(report.images.values()), list(report.images))
        print(f"\nDrew {len(report.images)} of them in {out}.")
    if report.problems:
        raise DataError(f"{len(report.problems)} problem(s).{listing(report.problems)}")


def _shards(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    files = sorted(file for file in Path(path).iterdir() if file.is_file())
    return [str(f) for f in files if f.name[0] != "." and f.suffix not in (".json", ".txt", ".md")]
