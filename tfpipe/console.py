"""Messages and progress: a bar on a terminal, plain lines in a log. Only rank 0 prints."""

import functools
import gc
import importlib.util
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tfpipe.distributed.world import current_world, idle_tasks
from tfpipe.errors import UsageError

_LOG_EVERY = 30.0  # seconds
_held: ContextVar[list[str] | None] = ContextVar("warnings", default=None)
typed_command: ContextVar[Sequence[str] | None] = ContextVar("typed_command", default=None)


def command_line() -> str:
    """The `tfpipe` command that is running, or else the Python program."""
    return shlex.join(typed_command.get() or ["python", *sys.argv])


def say(text: str) -> None:
    if current_world().rank == 0:
        print(text, flush=True)


def warn(text: str) -> None:
    held = _held.get()
    if held is not None:
        held.append(text)
    elif current_world().rank == 0:
        print(f"Warning: {text}", file=sys.stderr, flush=True)


@functools.cache
def note_idle_tasks() -> None:
    idle = idle_tasks()
    if idle:
        unused = "one task is" if idle == 1 else f"{idle} tasks are"
        warn(
            f"This Slurm job has {idle + 1} tasks, but this process runs alone, so {unused} "
            "unused. For a rank on each, start it with srun or `tfpipe launch`."
        )


@contextmanager
def holding_warnings() -> Iterator[list[str]]:
    """Collects this thread's warnings, for work that one rank does for rank 0 too."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


@contextmanager
def progress(
    title: str, total: int | None, unit: str, done: int = 0, show: bool = True
) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each amount of work done."""
    from tqdm import tqdm

    show = show and current_world().rank == 0
    if not show or sys.stderr.isatty():
        with tqdm(
            desc=title, total=total, unit=f" {unit}", initial=done, leave=False, disable=not show
        ) as bar:
            yield bar.update
        return
    printed_at = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, printed_at
        done += amount
        if time.monotonic() - printed_at > _LOG_EVERY:
            printed_at = time.monotonic()
            of_total = "" if total is None else f" of {total:,}"
            print(f"{title}: {done:,}{of_total} {unit}", file=sys.stderr, flush=True)

    yield advance


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A Markdown table that also reads well in a terminal."""
    cells = [[str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(f"| {line} |" for line in lines)


def import_tensorflow() -> None:
    """Imports it without its start-up messages, unless TF_CPP_MIN_LOG_LEVEL asks for them."""
    if "tensorflow" in sys.modules:
        return
    if not importlib.util.find_spec("tensorflow"):
        raise UsageError("This needs TensorFlow. Install tfpipe without TFPIPE_WITHOUT_TENSORFLOW.")
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        if quiet:  # some messages come before its logging is set up
            os.dup2(nowhere.fileno(), 2)
        collecting = gc.isenabled()
        gc.disable()  # collections would take a fifth of the import's time, and free nothing
        try:
            import tensorflow as tf
        finally:
            if collecting:
                gc.enable()
            os.dup2(stderr, 2)
            os.close(stderr)
    if quiet:
        tf.get_logger().setLevel("ERROR")
