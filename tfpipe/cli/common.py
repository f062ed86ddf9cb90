"""What the commands share."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any


def command(commands: Any, name: str, function: Callable[..., Any]) -> argparse.ArgumentParser:
    """A command that calls `function` with the options given. The others keep its defaults."""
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


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=("auto", "horovod", "tensorflow"),
        help="how ranks communicate (default: Horovod wherever it can start)",
    )


def import_tensorflow() -> None:
    """Without its start-up messages, unless TF_CPP_MIN_LOG_LEVEL asks for them."""
    if "tensorflow" in sys.modules:
        return
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        if quiet:  # some messages come before its logging is set up
            os.dup2(nowhere.fileno(), 2)
        try:
            import tensorflow as tf
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
    if quiet:
        tf.get_logger().setLevel("ERROR")
