"""What the commands share."""

import argparse
from collections.abc import Callable
from typing import Any

MODELS = "densenet121 (the default), another network of keras.applications, resnet18 or small"


def command(commands: Any, name: str, function: Callable[..., Any]) -> argparse.ArgumentParser:
    """Adds a command that calls `function`. Options that aren't given keep its defaults."""
    summary = (function.__doc__ or "").splitlines()[0]
    parser = commands.add_parser(
        name,
        help=summary[0].lower() + summary[1:].rstrip("."),
        description=function.__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # or each new flag could break an abbreviation in users' scripts
    )
    parser.set_defaults(command=function)
    return parser


def add_backend(parser: Any) -> None:
    parser.add_argument(
        "--backend",
        choices=("auto", "horovod", "tensorflow"),
        help="how ranks communicate (default: Horovod wherever it can start, on GPUs with NCCL)",
    )


def add_layout(parser: Any) -> None:
    parser.add_argument(
        "--layout",
        metavar="NAME",
        help="of a folder of patients: nnunet, decathlon, pairs, brats, bids, cases or scans",
    )
