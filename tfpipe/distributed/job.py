"""Joining the running job, and talking to its other ranks."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfpipe.arguments import check_choice
from tfpipe.console import note_idle_tasks, say, warn
from tfpipe.distributed import backends, devices, hardware, rendezvous, watchdog
from tfpipe.distributed.group import RANKS_DIFFER, Group
from tfpipe.distributed.world import World, current_world, end_job, set_all_reduce
from tfpipe.errors import Error, UsageError
from tfpipe.storage import faults
from tfpipe.training import keras_patches

T = TypeVar("T")
CPU = "/CPU:0"
_PIECE = 2**28  # bytes in one collective, well below the 2 GiB that MPI and gRPC can count

_joined: tuple[World, backends.Backend] | None = None


def init(backend: str = "auto") -> World:
    """Joins the job that started this process, alone or under a launcher, and returns its `World`.

    Call it on every rank, before any other use of TensorFlow. It gives this rank one GPU and
    threads for its own cores. From then on, an uncaught exception or a stall on one rank ends all
    ranks. Calling it again returns the same `World`.

    `backend` is the library through which ranks communicate: "horovod", "tensorflow", or "auto" for
    Horovod wherever it can start. On GPUs, "auto" takes Horovod only if it was built with NCCL.

    Raises `UsageError` if the back end can't start, if the job was given GPUs that TensorFlow can't
    use, or if some ranks have no GPU of their own while others do.
    """
    if _joined and backend == "auto":
        return _joined[0]
    check_choice("backend", backend, backends.NAMES)
    if _joined:
        world, running = _joined
        if world.size > 1 and backend != running.name:
            raise UsageError(f"This job already runs on {running.name}, not on {backend}.")
        return world
    world = current_world()
    if world.size > 1:
        show = sys.excepthook
        sys.excepthook = lambda *fault: end_job(lambda: show(*fault))
    faults.stall_timeout()  # raises for a wrong value, before any rank waits
    gpu = devices.claim(world)
    problem = devices.gpu_problem()
    note_idle_tasks()
    if gpu or problem:
        for conflict in hardware.wheel_problems():
            warn(f"{conflict.problem} Cure: {conflict.cure}")
    devices.refuse_unused_gpus(problem)
    keras_patches.refuse_horovods_optimizer()
    chosen = backends.choose(backend, world, on_gpus=bool(gpu or problem))
    join(world, backends.start(chosen, world))
    places = group().gather(devices.own_place(world, gpu, problem))
    devices.check_places(places)
    if devices.set_up_nccl(places):
        warn(f"{devices.HIDDEN_GPUS} Cure: {devices.SHOW_GPUS}")
    if gpu and world.size > 1:
        _report_backend()
    return world


def join(world: World, backend: backends.Backend) -> None:
    """Makes `backend` this process's back end, and starts the watchdog."""
    global _joined
    _joined = world, backend
    set_all_reduce(lambda array: total(array, "input").numpy())
    if world.size > 1 and not watchdog.is_running():
        try:
            # All ranks are up by now, so a short wait is enough.
            _, connections = rendezvous.meet(
                world, 30.0, lambda note: group().from_first(lambda: note)
            )
            watchdog.start(world, connections)
        except Error as error:  # MPI may work where plain TCP doesn't
            warn(f"A rank that stalls will go unnoticed. {error}")


def _report_backend() -> None:
    if has_nccl():
        say(f"The GPUs all-reduce through NCCL, on the back end {backend_name()}.")
    else:
        warn(
            "This Horovod has no NCCL, so gradients travel through host memory. "
            "Run `tfpipe install-horovod --gpu`, or use --backend tensorflow."
        )


def backend_name() -> str:
    return _backend().name


def has_nccl() -> bool:
    return _backend().nccl


def _backend() -> backends.Backend:
    init()
    assert _joined
    return _joined[1]


def total(tensor: Any, name: str, device: str = CPU) -> tf.Tensor:
    """The sum over all ranks."""
    with watchdog.waiting(f"the all-reduce of {name}", tf.executing_eagerly()):
        return _backend().sum(tf.convert_to_tensor(tensor), name, device)


def stacked(tensor: Any, name: str, device: str = CPU) -> tf.Tensor:
    """All ranks' tensors, which have one shape, along a new first axis."""
    with watchdog.waiting(f"the gather of {name}", tf.executing_eagerly()):
        return _backend().gather(tf.convert_to_tensor(tensor)[None], name, device)


class CollectiveGroup(Group):
    """The job's ranks, whose messages travel through the back end."""

    def _gather_bytes(self, message: bytes, name: str) -> list[Any]:
        longest = stacked(np.int64(len(message)), name).numpy().max()
        pieces = _pieces(message, longest, _PIECE // self.world.size)
        return list(np.hstack([stacked(piece, f"{name}_data") for piece in pieces]))

    def _broadcast_bytes(self, message: bytes) -> Any:
        def share(array: np.ndarray, name: str) -> np.ndarray:
            return _backend().broadcast(tf.constant(array), name, CPU).numpy()

        with watchdog.waiting("a broadcast from rank 0"):
            (size,) = share(np.array([len(message)], np.int64), "broadcast")
            pieces = [share(piece, "broadcast_data") for piece in _pieces(message, size, _PIECE)]
        return np.hstack(pieces)


def group() -> Group:
    return CollectiveGroup(init())


def check_same(facts: Mapping[str, object]) -> None:
    """Raises `UsageError` on all ranks, unless each has rank 0's data and settings."""
    group().check_same(facts, RANKS_DIFFER)


def _pieces(data: bytes, size: int, most: int) -> list[np.ndarray]:
    """`data` as int32, which every collective takes, padded to few distinct lengths."""
    padded = np.zeros(-(-size // 4096) * 1024, np.int32)
    padded.view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
    return np.split(padded, range(most // 4, len(padded), most // 4))
