"""Joining the running job, and talking to its other ranks."""

import pickle
import socket
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfpipe.errors import UsageError, check_choice
from tfpipe.training import backends, devices
from tfpipe.world import World, current_world, end_job

T = TypeVar("T")
CPU = "/CPU:0"

_joined: tuple[World, backends.Backend] | None = None


def init(backend: str = "auto") -> World:
    """Joins the job that started this process: alone, under `mpirun` or under `srun`.

    Call it before any other use of TensorFlow. It gives this rank one GPU and threads for its
    own cores, and makes an uncaught exception here end every rank.

    Args:
        backend: "horovod", "tensorflow", or "auto" for Horovod wherever it can start.
    """
    check_choice("backend", backend, backends.NAMES)
    if _joined:
        world, running = _joined
        if world.size > 1 and backend not in ("auto", running.name):
            raise UsageError(f"This job already runs on {running.name}, not on {backend}.")
        return world
    world = current_world()
    if world.size > 1:
        show = sys.excepthook
        sys.excepthook = lambda *fault: end_job(lambda: show(*fault))
    gpu = devices.claim(world)
    join(world, backends.start(backend, world))
    devices.check_gpus(gather((socket.gethostname(), gpu)))
    return world


def join(world: World, backend: backends.Backend) -> None:
    global _joined
    _joined = world, backend


def backend_name() -> str:
    return _backend().name


def _backend() -> backends.Backend:
    init()
    assert _joined
    return _joined[1]


def total(tensor: Any, name: str, device: str = CPU) -> tf.Tensor:
    """The sum over all ranks."""
    return _backend().sum(tf.convert_to_tensor(tensor), name, device)


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    world = init()
    if world.size == 1:
        return [value]
    data = pickle.dumps(value, protocol=5)
    sizes = np.zeros(world.size, np.int64)
    sizes[world.rank] = len(data)
    edges = np.concatenate([[0], np.cumsum(total(sizes, "sizes"))])
    # Each rank fills its own stretch, and integers add up exactly.
    buffer = np.zeros(-(-edges[-1] // 4096) * 4096, np.uint8)
    buffer[edges[world.rank] : edges[world.rank + 1]] = np.frombuffer(data, np.uint8)
    pieces = np.split(buffer.view(np.int32), range(2**26, len(buffer) // 4, 2**26))
    buffer = np.concatenate([total(piece, "gather") for piece in pieces]).view(np.uint8)
    return [pickle.loads(buffer[edges[r] : edges[r + 1]].data) for r in range(world.size)]


def from_first(function: Callable[[], T]) -> T:
    """Calls `function` on rank 0 alone. All ranks wait for its result."""
    results: list[Any] = gather(function() if init().rank == 0 else None)
    return results[0]
