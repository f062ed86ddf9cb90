"""Runs a benchmark's function on each rank of a new job."""

import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tfpipe
from tfpipe.distributed.horovod_build import mpi_version
from tfpipe.errors import Error


def has_open_mpi() -> bool:
    return "Open" in (mpi_version() or "")


def call(work: Path, ranks: int, backend: str, function: Callable[..., Any], *args: Any) -> Any:
    """Returns what `function(*args)` returns on rank 0."""
    given = work / "call.pickle"
    result = work / "result.pickle"
    given.write_bytes(pickle.dumps((function, args)))
    command = [sys.executable, "-m", __name__, backend, str(given), str(result)]
    if ranks > 1:
        launch = ["launch", "-np", str(ranks), "--oversubscribe", "--"]
        command = [sys.executable, "-m", "tfpipe", *launch, *command]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Error(f"A job of {ranks} rank(s) failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return pickle.loads(result.read_bytes())


def _rank(backend: str, given: str, result: str) -> None:
    world = tfpipe.init(backend)
    function, args = pickle.loads(Path(given).read_bytes())
    returned = function(*args)
    if world.rank == 0:
        Path(result).write_bytes(pickle.dumps(returned))


if __name__ == "__main__":
    _rank(*sys.argv[1:])
