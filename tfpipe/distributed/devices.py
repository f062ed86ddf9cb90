"""Gives a rank its GPU and its share of the cores, and notices GPUs that go unused."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tfpipe.console import warn
from tfpipe.distributed import hardware, rendezvous
from tfpipe.distributed.messages import sendable
from tfpipe.distributed.world import World, allowed_cores, own_cores
from tfpipe.errors import UsageError
from tfpipe.feed.gpus import take_only_what_is_used

USE_CPU = "To run on the CPU, set CUDA_VISIBLE_DEVICES to an empty value."
HIDDEN_GPUS = (
    "The ranks of a host can't open each other's GPUs, so NCCL goes through host memory "
    "(NCCL_P2P_DISABLE=1), which is slower."
)
SHOW_GPUS = "srun --gpu-bind=none, or --gres=gpu:N in place of --gpus-per-task"
_NONE = ("", "-1", "NoDevFiles")  # the last is Slurm's, in a job without GPUs
_agreed: str | None = None  # the GPU that `claim` got for this rank


@sendable
class RankPlace(NamedTuple):
    host: str
    gpu: str | None
    problem: str | None = None
    reachable: tuple[str, ...] | None = None  # the GPUs that NCCL can open, if that matters


def own_place(world: World, gpu: str | None, problem: str | None) -> RankPlace:
    has_peers = world.local_size > 1 and gpu in hardware.gpus()
    reachable = None
    if has_peers:
        reachable = tuple(hardware.reachable_gpus())
    return RankPlace(socket.gethostname(), gpu, problem, reachable)


def current() -> str:
    """The device that holds this rank's model."""
    import tensorflow as tf

    if tf.config.get_visible_devices("GPU"):
        return "/GPU:0"
    return "/CPU:0"


def assign_gpus(choices: Sequence[dict[str, int]]) -> list[str | None]:
    """A GPU for each of a host's ranks, or None where none is left.

    `choices` has, for each rank, the GPUs that it sees, each with its `hardware.nearness`.
    """
    owners: dict[str, int] = {}

    def seat(rank: int, least: int, tried: set[str]) -> bool:
        """Looks for an augmenting path, as in bipartite matching."""
        gpus = [gpu for gpu, nearness in choices[rank].items() if nearness >= least]
        for gpu in sorted(gpus, key=lambda gpu: gpu in owners):
            if gpu not in tried:
                tried.add(gpu)
                if gpu not in owners or seat(owners[gpu], least, tried):  # move its owner
                    owners[gpu] = rank
                    return True
        return False

    for least in (hardware.SAME_NODE, hardware.SAME_SOCKET, hardware.FAR):
        for rank in range(len(choices)):
            if rank not in owners.values():
                seat(rank, least, set())
    taken = {rank: gpu for gpu, rank in owners.items()}
    return [taken.get(rank) for rank in range(len(choices))]


def choose_gpu(world: World, visible: Sequence[str]) -> str | None:
    """Which of the `visible` GPUs this rank takes. The host's other ranks must call it too."""
    cores = allowed_cores()
    nearness = {gpu: hardware.nearness(gpu, cores) for gpu in visible}
    if world.local_size == 1:
        return assign_gpus([nearness])[0]
    # Launchers assign ranks to sockets in different orders, so a rank can't work this out alone.
    choices = rendezvous.gather_on_host(world, nearness)
    chosen = assign_gpus(choices)
    if any(len(gpus) > 1 and gpu is None for gpus, gpu in zip(choices, chosen, strict=True)):
        count = len(set().union(*choices))
        raise UsageError(
            f"There are {world.local_size} ranks on {socket.gethostname()}, which see {count} "
            f"GPU(s). Start one rank per GPU: --map-by ppr:{count}:node, or "
            f"--ntasks-per-node={count}. Check CUDA_VISIBLE_DEVICES too."
        )
    # Workers of `infer` may share a single GPU. In training, `check_places` raises for that.
    return chosen[world.local_rank] or next(iter(visible), None)


def claim(world: World) -> str | None:
    """Configures TensorFlow for this rank, and returns its GPU's PCI address."""
    global _agreed
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    addresses = hardware.gpus() if gpus else []
    if len(addresses) != len(gpus):  # not NVIDIA's, or TensorFlow has left some out
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
        addresses = [f"{number} of {hidden or 'all'}" for number in range(len(gpus))]
    chosen = choose_gpu(world, addresses) if gpus else None
    _agreed = chosen
    if not gpus:
        claim_for_others(world)
    threads = tf.config.threading
    try:
        if chosen:
            gpu = gpus[addresses.index(chosen)]
            tf.config.set_visible_devices(gpu, "GPU")
            tf.config.experimental.set_memory_growth(gpu, True)
        if not threads.get_intra_op_parallelism_threads():
            threads.set_intra_op_parallelism_threads(_threads("INTRAOP", own_cores(world)))
            if not threads.get_inter_op_parallelism_threads():
                threads.set_inter_op_parallelism_threads(_threads("INTEROP", 2))
    except RuntimeError as error:
        if world.size > 1 and gpus:  # elsewhere TensorFlow's own choices are merely slower
            raise UsageError(
                "Call tfpipe.init() first, before any other use of TensorFlow."
            ) from error
    return chosen


def claim_for_others(world: World) -> None:
    """Agrees with the host's other ranks on a GPU for PyTorch or ONNX Runtime."""
    global _agreed
    if hardware.has_gpus():
        with suppress(UsageError):  # more ranks than GPUs is no fault in a job on the CPU
            _agreed = choose_gpu(world, hardware.gpus())


def ordinal(world: World, count: int) -> int:
    """This rank's GPU among the `count` that another library sees. It waits for no other rank."""
    take_only_what_is_used()
    visible = hardware.gpus()
    chosen = _agreed or (choose_gpu(world, visible) if world.local_size == 1 else None)
    if chosen and chosen in visible and len(visible) == count:
        return visible.index(chosen)
    return world.local_rank % count


def _threads(kind: str, default: int) -> int:
    given = os.environ.get(f"TF_NUM_{kind}_THREADS", "").strip()
    return int(given) if given.isdecimal() else default


def given_gpus() -> str | None:
    """The variable which shows that the user or the scheduler gave this job GPUs."""
    names = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE")
    for name in names:
        value = os.environ.get(name, "")
        if value not in _NONE and (name, value) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"{name}={value}"
    return None


def gpu_problem() -> str | None:
    """Why TensorFlow has no GPU where it should have one, and the remedy."""
    import tensorflow as tf

    asked_for_cpu = os.environ.get("CUDA_VISIBLE_DEVICES") in _NONE
    if asked_for_cpu or tf.config.list_physical_devices("GPU"):
        return None
    if not (given_gpus() or hardware.has_gpus()):
        return None
    start = f"TensorFlow can use no GPU on {socket.gethostname()}:"
    install = "pip install 'tensorflow[and-cuda]'"
    if not hardware.gpus():
        return (
            f"{start} NVIDIA's driver (libcuda.so.1) is missing or shows this process no device. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES there. A container needs --nv or --gpus."
        )
    if not tf.test.is_built_with_cuda():
        return f"{start} this build is for the CPU alone. Uninstall it, and run: {install}."
    return (
        f"{start} its CUDA libraries are missing or don't suit the driver. Run `scripts/setup "
        f"--gpu`, or: {install}. TF_CPP_VMODULE=dso_loader=1 with TF_CPP_MIN_LOG_LEVEL=0 says more."
    )


def refuse_unused_gpus(problem: str | None) -> None:
    """Raises `UsageError` if there is a `problem` with GPUs that this job was given."""
    given = given_gpus()
    if problem and given:
        raise UsageError(f"This job was given GPUs ({given}), but {problem} {USE_CPU}")


def check_cpu_is_meant(problem: str | None) -> None:
    """For a model that will run on the CPU. `problem` says why, should this host have a GPU."""
    if problem and os.environ.get("CUDA_VISIBLE_DEVICES") not in _NONE:
        refuse_unused_gpus(problem)
        if hardware.has_gpus():
            warn(f"This job runs on the CPU. {problem} {USE_CPU}")


def set_up_nccl(places: Sequence[RankPlace]) -> bool:
    """Sets NCCL's variables alike on all ranks. Returns whether peer-to-peer had to be turned off.

    Slurm can hide the other tasks' GPUs. NCCL would still try to open them, and fail.
    """
    used: dict[str, set[str | None]] = {}
    for place in places:
        used.setdefault(place.host, set()).add(place.gpu)
    interface = "lo" if len(used) == 1 else os.environ.get("TFPIPE_INTERFACE")
    if interface and len(places) > 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    hidden = any(
        place.reachable and used[place.host] - {*place.reachable, None} for place in places
    )
    return hidden and os.environ.setdefault("NCCL_P2P_DISABLE", "1") == "1"


def check_places(places: Sequence[RankPlace]) -> None:
    """Raises `UsageError` if only some ranks have a GPU, or two ranks share one."""
    without = [rank for rank, place in enumerate(places) if not place.gpu]
    if 0 < len(without) < len(places):
        host, _, problem, _ = places[without[0]]
        raise UsageError(
            f"Only some ranks have a GPU: rank {without[0]} on {host} has none, and all would run "
            f"at its pace. {problem or 'Check the hosts, and CUDA_VISIBLE_DEVICES.'}"
        )
    first_rank_on: dict[tuple[str, str], int] = {}
    for rank, place in enumerate(places):
        if place.gpu:
            first = first_rank_on.setdefault((place.host, place.gpu), rank)
        else:
            first = rank
        if first != rank:
            raise UsageError(
                f"Ranks {first} and {rank} are both on GPU {place.gpu} of {place.host}. Start no "
                "more ranks on a host than it has GPUs, and check CUDA_VISIBLE_DEVICES."
            )
    problem = next((place.problem for place in places if place.problem), None)
    if problem:
        warn(f"This job runs on the CPU. {problem} {USE_CPU}")
