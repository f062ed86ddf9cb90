"""The `tfpipe` command. TensorFlow is imported only once a command runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import tfpipe
from tfpipe.cli import cache, chexnet, chunks, cluster, tools
from tfpipe.distributed.world import current_world, end_job
from tfpipe.errors import Error, UsageError, data_errors


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="tfpipe", description=tfpipe.__doc__, allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"tfpipe {tfpipe.__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (chexnet, chunks, tools, cache, cluster):
        module.add_commands(commands)
    return top


def _parse(words: list[str]) -> dict[str, Any]:
    if words[:1] == ["infer"] and words[1:] and words[1] not in (*chunks.ACTIONS, "-h", "--help"):
        words.insert(1, "run")
    if words[:1] != ["launch"]:
        return vars(parser().parse_args(words))
    cut = words.index("--") if "--" in words else len(words)
    options, others = parser().parse_known_args(words[:cut])
    return vars(options) | {"arguments": others + words[cut + 1 :]}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. docs/commands.md lists the statuses."""
    options = _parse(list(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often have an ASCII locale
    try:
        with data_errors():
            return options.pop("command")(**options) or 0
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        world, status = current_world(), 2 if isinstance(error, UsageError) else 1
        named = isinstance(error, OSError) and error.filename
        text = f"{error.filename}: {error.strerror}" if named else error  # type: ignore[union-attr]
        message = f"tfpipe{f' (rank {world.rank})' if world.size > 1 else ''}: error: {text}"
        if world.size > 1:
            end_job(lambda: print(message, file=sys.stderr), status)
        print(message, file=sys.stderr)
        return status
    except KeyboardInterrupt:
        return 130
