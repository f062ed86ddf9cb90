"""A folder that answers like a network file system, through `latency.c`."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tfpipe.errors import Error

_COUNTERS = ("opens", "stats", "seeks", "bytes", "most_at_once")


def build(folder: Path) -> Path:
    """The library to name in `LD_PRELOAD`."""
    library = folder / "latency.so"
    source = Path(__file__).with_suffix(".c")
    try:
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Error(f"Simulating slow storage needs a C compiler, as `cc` ({error}).") from error
    return library


@contextmanager
def preloaded(work: Path) -> Iterator[None]:
    """Processes that start inside this block can use `slow`."""
    # The loader splits LD_PRELOAD at spaces and colons, which `work` may hold.
    with (
        open(build(work), "rb") as library,
        mock.patch.dict(os.environ, LD_PRELOAD=f"/proc/{os.getpid()}/fd/{library.fileno()}"),
    ):
        yield


@contextmanager
def slow(folder: Path, seconds: float) -> Iterator[dict[str, int]]:
    """In a process that has preloaded the library. The dict gets the counts at the end."""
    process = ctypes.CDLL(None)
    counts = dict[str, int]()
    counters = {name: ctypes.c_long.in_dll(process, f"latency_{name}") for name in _COUNTERS}
    watched = (ctypes.c_char * 4096).in_dll(process, "latency_folder")
    for counter in counters.values():
        counter.value = 0
    ctypes.c_long.in_dll(process, "latency_microseconds").value = round(seconds * 1e6)
    watched.value = os.fsencode(folder.absolute())
    try:
        yield counts
    finally:
        watched.value = b""
        counts.update({name: counter.value for name, counter in counters.items()})
