"""The command `inspect`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfpipe.cli.common import add_layout, command
from tfpipe.console import import_tensorflow
from tfpipe.errors import DataError, UsageError, indented_lines

if TYPE_CHECKING:
    from tfpipe.plots import Inspection

_OF_IMAGES = ("images", "split", "image", "root")


def add_commands(commands: Any) -> None:
    parser = command(commands, "inspect", inspect)
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="TFRecords, tars or their folder; images; volumes; patients; texts; or a run",
    )
    add("--out", metavar="PNG", help="for the picture (default: inspect.png)")
    add("--label", type=_column, metavar="COLUMN")
    add_layout(parser)

    add = parser.add_argument_group("images", "The others are as in from_images.").add_argument
    add("--images", action=argparse.BooleanOptionalAction, help="whether they are, or else slices")
    add("--split", metavar="NAME")
    add("--image", metavar="COLUMN")
    add("--root", metavar="DIR")

    add = parser.add_argument_group("a run of `tfpipe train`").add_argument
    add("--step", type=int, metavar="N", help="draw that step's batch, counted from 0")
    add("--data", nargs="+", help="the run's folders, if they have moved")

    add = parser.add_argument_group("text files").add_argument
    add("--tokenizer", metavar="NAME", help="a Hugging Face name or folder")
    add("--text", nargs="+", type=_column, metavar="COLUMN", help="by name, or number from 0")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the text table has one")
    add("--buckets", type=int, metavar="N", help="(default: 16)")
    add("--max-length", type=int, metavar="TOKENS")
    add("--global-batch-size", type=int, metavar="N", help="(default: 32)")


def _column(word: str) -> str | int:
    return int(word) if word.isdecimal() else word


def inspect(paths: list[str], out: str = "inspect.png", **options: Any) -> None:
    """Show what data holds, find damage, and draw a sample."""
    from tfpipe import plots

    plots.check_output(out, "--out")
    if "tokenizer" in options:
        from tfpipe.text.builders import from_text
        from tfpipe.text.corpus import MAX_TOKENS
        from tfpipe.text.pipeline import describe

        _refuse(options, (*_OF_IMAGES, "layout", "step", "data"), "text files")
        options.setdefault("global_batch_size", 32)
        options.setdefault("max_length", MAX_TOKENS)  # also shows texts that the model can't take
        print(describe(from_text(paths, **options), out))
        return
    if options.keys() & {"text", "header", "buckets", "max_length", "global_batch_size"}:
        raise UsageError("Those options are for text files, with --tokenizer.")
    report = (
        _of_run(paths, options) if options.keys() & {"step", "data"} else _of_data(paths, options)
    )
    print(report.text)
    if report.images:
        plots.contact_sheet(out, report)
        print(f"\nDrew {len(report.images)} of them in {out}.")
    if report.problems:
        raise DataError(f"{len(report.problems)} problem(s).{indented_lines(report.problems)}")


def _refuse(options: dict[str, Any], names: tuple[str, ...], kind: str) -> None:
    for name in names:
        if name in options:
            raise UsageError(f"--{name} doesn't apply to {kind}.")


def _of_run(paths: list[str], options: dict[str, Any]) -> "Inspection":
    import_tensorflow()
    from tfpipe.chexnet.replay import inspect_step

    _refuse(options, (*_OF_IMAGES, "layout", "label"), "a run")
    if len(paths) > 1 or "step" not in options:
        raise UsageError("Give one run's folder, and its --step.")
    return inspect_step(paths[0], options["step"], options.get("data"))


def _of_data(paths: list[str], options: dict[str, Any]) -> "Inspection":
    from tfpipe.images import inspection as images
    from tfpipe.imaging import reading
    from tfpipe.records import inspection as records
    from tfpipe.storage import folders
    from tfpipe.volumes import inspection as volumes

    first = Path(paths[0])
    if "layout" in options:
        _refuse(options, (*_OF_IMAGES, "label"), "patients")
        return _of_patients(paths, options["layout"])
    are_images = options.pop("images", None)
    if are_images is None:
        are_images = bool(options) or images.recognises(paths[0])
    if are_images:
        return images.inspect(paths, **{name: str(value) for name, value in options.items()})
    shards = any(folders.named_like(first, pattern) for pattern in ("*-of-[0-9]*", "*.tfrec*"))
    if not shards and volumes.is_for_patients(first):
        return _of_patients(paths)
    if not shards and reading.recognises(first):
        return volumes.inspect({path: {"image": path} for path in paths})
    return records.inspect(paths, images.inspect_shards)


def _of_patients(paths: list[str], layout: str | None = None) -> "Inspection":
    from tfpipe.volumes.inspection import inspect

    if len(paths) > 1:
        raise UsageError("Inspect one manifest or folder of patients at a time.")
    return inspect(Path(paths[0]), layout)
