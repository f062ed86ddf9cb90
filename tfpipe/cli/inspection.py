"""The command `inspect`."""

import argparse
from pathlib import Path
from typing import Any

from tfpipe.cli.common import command
from tfpipe.console import import_tensorflow
from tfpipe.errors import DataError, UsageError, indented_lines


def add_commands(commands: Any) -> None:
    add = command(commands, "inspect", inspect).add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="TFRecord files, their folder or their bucket; volumes; patients; or texts",
    )
    add("--out", metavar="PNG", help="for the picture (default: inspect.png)")
    add("--tokenizer", metavar="NAME", help="for text files: a Hugging Face name or folder")
    add("--text", nargs="+", type=_column, metavar="COLUMN", help="by name, or number from 0")
    add("--label", type=_column, metavar="COLUMN")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the text table has one")
    add("--buckets", type=int, metavar="N", help="(default: 16)")
    add("--max-length", type=int, metavar="TOKENS")
    add("--global-batch-size", type=int, metavar="N", help="(default: 32)")


def _column(word: str) -> str | int:
    return int(word) if word.isdecimal() else word


def inspect(paths: list[str], out: str = "inspect.png", **text: Any) -> None:
    """Show what data holds, find damage, and draw a sample."""
    import_tensorflow()
    from tfpipe import plots
    from tfpipe.imaging import reading
    from tfpipe.records import inspection as records
    from tfpipe.storage import folders
    from tfpipe.volumes import inspection as volumes

    plots.check_output(out, "--out")
    first = Path(paths[0])
    if text:
        from tfpipe.text.builders import from_text
        from tfpipe.text.pipeline import describe

        if "tokenizer" not in text:
            raise UsageError("Those options are for text files, with --tokenizer.")
        print(describe(from_text(paths, **{"global_batch_size": 32, **text}), out))
        return
    shards = any(folders.named_like(first, pattern) for pattern in ("*-of-[0-9]*", "*.tfrec*"))
    if not shards and volumes.is_for_patients(first):
        if len(paths) > 1:
            raise UsageError("Inspect one manifest at a time.")
        report = volumes.inspect(first)
    elif not shards and reading.recognises(first):
        report = volumes.inspect({path: {"image": path} for path in paths})
    else:
        report = records.inspect(paths)
    print(report.text)
    if report.images:
        plots.contact_sheet(out, report)
        print(f"\nDrew {len(report.images)} of them in {out}.")
    if report.problems:
        raise DataError(f"{len(report.problems)} problem(s).{indented_lines(report.problems)}")
