"""Runs code in a process whose calls to the storage are counted, and fail as the code asks."""

import ctypes
import errno
import functools
import inspect
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support import PYTHON, ROOT, run

OPEN, STAT, READ, LIST, WRITE = (1 << bit for bit in range(5))
ANY, HANG = 31, 0


@functools.cache
def _library():
    folder = tempfile.TemporaryDirectory()
    source = ROOT / "tests/programs/faults.c"
    run(["gcc", "-O1", "-shared", "-fPIC", "-o", f"{folder.name}/faults.so", source, "-ldl"])
    return folder


def environment(folder=None, kinds=ANY, first=0, every=0, error=errno.EIO):
    faults = {"FAULTS": f"{folder} {kinds} {first} {every} {error}"} if folder else {}
    return {"LD_PRELOAD": f"{_library().name}/faults.so", **faults}


def command(function, *arguments):
    """Calls a test module's function. Paths arrive as paths, and the rest as literals."""
    module = inspect.getmodule(function).__name__
    call = f"{function.__name__}(*{arguments!r})"
    return [PYTHON, "-c", f"from pathlib import PosixPath; import {module} as m; m.{call}"]


def with_faults(function, *arguments, **options):
    return run(command(function, *arguments), env=environment(), **options)


def _variable(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"fault_{name}")


@contextmanager
def failing(folder, kinds=ANY, first=0, every=0, error=errno.EIO):
    """The `first` call of those kinds fails, and then `every` so many. Without `first`, none.

    The result has the numbers of `calls` and `faults` afterwards.
    """
    settings = {"calls": 0, "count": 0, "first": first, "every": every, "error": error}
    (ctypes.c_char * 4096).in_dll(ctypes.CDLL(None), "fault_folder").value = bytes(folder)
    for name, value in (settings | {"kinds": kinds}).items():
        _variable(name).value = value
    counted = SimpleNamespace()
    try:
        yield counted
    finally:
        _variable("kinds").value = 0
        counted.calls, counted.faults = _variable("calls").value, _variable("count").value
