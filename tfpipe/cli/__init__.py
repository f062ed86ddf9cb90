"""The `tfpipe` command. TensorFlow is imported only once a command runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import tfpipe
from tfpipe.cli import bench, cache, chexnet, chunks, cluster, config, inspection
from tfpipe.console import typed_command
from tfpipe.distributed.world import current_world, end_job
from tfpipe.errors import Error, UsageError, data_errors


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="tfpipe", description=tfpipe.__doc__, allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"tfpipe {tfpipe.__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (chexnet, chunks, inspection, bench, cache, cluster):
        module.add_commands(commands)
    return top


def _parse(words: list[str]) -> dict[str, Any]:
    command = words[0] if words else None
    if command == "infer" and len(words) > 1 and words[1] not in (*chunks.ACTIONS, "-h", "--help"):
        words.insert(1, "run")
    if command == "train":
        words[1:1] = config.as_words(chexnet.train_parser(), words[1:])
    if command != "launch":
        return vars(parser().parse_args(words))
    # `launch` passes on what it doesn't know, and everything after `--`.
    dashes = words.index("--") if "--" in words else len(words)
    options, unknown = parser().parse_known_args(words[:dashes])
    return vars(options) | {"arguments": unknown + words[dashes + 1 :]}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. docs/commands.md lists the statuses."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often have an ASCII locale
    token = typed_command.set(["tfpipe", *words])
    try:
        options = _parse(words)
        with data_errors():
            return options.pop("command")(**options) or 0
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        return _report(error)
    except KeyboardInterrupt:
        return 130
    finally:
        typed_command.reset(token)


def _report(error: Error | OSError) -> int:
    """Prints the error, ends the job's other ranks, and returns the exit status."""
    status = 2 if isinstance(error, UsageError) else 1
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    world = current_world()
    if world.size > 1:
        name = f"tfpipe (rank {world.rank})"
    else:
        name = "tfpipe"

    def show() -> None:
        print(f"{name}: error: {text}", file=sys.stderr)

    if world.size > 1:
        end_job(show, status)
    show()
    return status
