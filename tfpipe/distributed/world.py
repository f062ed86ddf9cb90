"""Which rank this process is. The one place that knows the launchers."""

import functools
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import psutil

from tfpipe.arguments import check_int
from tfpipe.errors import UsageError

# Slurm numbers its batch, extern and interactive steps from here; none of them is a parallel job.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0

RANK_VARIABLES = (
    *("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID", "HOROVOD_RANK"),
)

# The user's own name for a launch; then the job's in Slurm, PBS, LSF and Grid Engine.
_SCHEDULERS_IDS = (
    *("TFPIPE_JOB", "SLURM_JOB_ID", "PBS_JOBID"),
    *("LSB_JOBID", "LSB_JOBINDEX", "JOB_ID", "SGE_TASK_ID"),
)

AllReduce = Callable[[Any], Any]
_all_reduce: AllReduce | None = None


@dataclass(frozen=True)
class World:
    """One process's place in a job: it is rank `rank`, counted from 0, of `size` ranks.

    Builders find the running job's world by themselves. Pass `world=World(rank, size)` to get any
    other rank's share of the data. It raises `UsageError` unless `rank` is from 0 to `size - 1`.

    - `local_rank`, `local_size`: the same two numbers among the ranks on this host.
    - `launcher`: `"openmpi"`, `"hydra"`, `"srun"` or `"torchrun"`, or None without a launcher.
    - `job`: text that is equal on all ranks of one launch, or empty if nothing names it.
    - `is_found`: whether tfpipe found this world. One that you made is never replaced.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str | None = field(default=None, compare=False)
    job: str = field(default="", compare=False, repr=False)
    is_found: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_int("size", self.size)
        check_int("rank", self.rank, 0)
        if self.rank >= self.size:
            raise UsageError(f"rank must be from 0 to {self.size - 1}, not {self.rank}.")


def current_world(env: Mapping[str, str] = os.environ) -> World:
    """The running job, as its launcher describes it.

    The MPI launchers come first: inside an allocation they start their own daemons with `srun`,
    so their ranks inherit Slurm's variables too. `torchrun` is itself started by either, so it
    comes before both. `RANK` and `WORLD_SIZE` alone come last, since job scripts often export them.
    Without any of those, PyTorch's process group tells.
    """
    return replace(_from_launchers(env), is_found=True)


def _from_launchers(env: Mapping[str, str]) -> World:
    if "TORCHELASTIC_RUN_ID" in env and "RANK" in env:
        return _from_rank_variables(env)
    world = _from_cluster(env)
    if world.size > 1:
        return world
    if env.get("RANK") and env.get("WORLD_SIZE", "") not in ("", "1"):
        return _from_rank_variables(env)
    group = torch_distributed()
    if group and group.get_world_size() > 1:  # Lightning and `spawn` start ranks without `RANK`
        place = {"RANK": str(group.get_rank()), "WORLD_SIZE": str(group.get_world_size())}
        return _from_rank_variables({**env, **place})
    return world


def torch_distributed() -> Any:
    """The module `torch.distributed` if this process has joined its process group, else None."""
    module = sys.modules.get("torch.distributed")
    is_initialized = getattr(module, "is_initialized", None)  # a build may lack it
    return module if is_initialized and is_initialized() else None


def check_not_one_of_several_workers(world: World) -> None:
    """Each worker of a DataLoader runs all of an `IterableDataset`, and is the same rank."""
    loading: Any = sys.modules.get("torch.utils.data")
    worker = loading and loading.get_worker_info()
    is_one_of_several = worker and worker.num_workers > 1
    if is_one_of_several and world.is_found and isinstance(worker.dataset, loading.IterableDataset):
        raise UsageError(
            "Each worker of the DataLoader would give all of this rank's examples. Use "
            "tfpipe.torch.Loader in place of the DataLoader, or give each worker its own world=."
        )


def _from_rank_variables(env: Mapping[str, str]) -> World:
    """From `RANK` and `WORLD_SIZE`, which are PyTorch's names. Other launchers set them too."""
    try:
        rank = int(env["RANK"])
        size = int(env["WORLD_SIZE"])
        local_rank = int(env.get("LOCAL_RANK", 0))
        local_size = int(env.get("LOCAL_WORLD_SIZE", 1))
    except (KeyError, ValueError) as error:
        raise UsageError(f"RANK and WORLD_SIZE must be set to whole numbers ({error}).") from error
    names = "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"
    job = _values(env, *names) or _values(env, *_SCHEDULERS_IDS)
    return World(rank, size, local_rank, local_size, "torchrun", job)


def _from_cluster(env: Mapping[str, str]) -> World:
    if "OMPI_COMM_WORLD_SIZE" in env:
        keys = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        rank, size, local_rank, local_size = (int(env[f"OMPI_COMM_WORLD_{k}"]) for k in keys)
        job = env.get("PMIX_NAMESPACE", "") + env.get("OMPI_MCA_orte_hnp_uri", "")
        return World(rank, size, local_rank, local_size, "openmpi", job)
    if "MPI_LOCALNRANKS" in env and "PMI_SIZE" in env:
        keys = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
        rank, size, local_rank, local_size = (int(env[key]) for key in keys)
        # Hydra (MPICH, Intel MPI) exports no job name. On one host, its proxy is all ranks' parent.
        launch = _hydras_port() or (str(os.getppid()) if local_size == size else "")
        job = f"{_values(env, *_SCHEDULERS_IDS)} {launch}".strip()
        return World(rank, size, local_rank, local_size, "hydra", job)
    if "SLURM_STEP_NUM_TASKS" in env and 0 <= int(env["SLURM_STEP_ID"]) < _SLURM_SPECIAL_STEPS:
        return World(
            int(env["SLURM_PROCID"]),
            int(env["SLURM_STEP_NUM_TASKS"]),
            int(env["SLURM_LOCALID"]),
            _tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])],
            "srun",
            f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}",
        )
    return World()


def _values(env: Mapping[str, str], *names: str) -> str:
    return " ".join(filter(None, map(env.get, names)))


@functools.cache
def _hydras_port() -> str:
    """The host and port of MPICH's `mpiexec`, which its proxy on each host was started with."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            words = parent.cmdline()
            if "--control-port" in words[:-1]:
                return words[words.index("--control-port") + 1]
    return ""


def idle_tasks(env: Mapping[str, str] = os.environ) -> int:
    """How many of a Slurm job's tasks do nothing, because no launcher started this process."""
    tasks = env.get("SLURM_NTASKS", "")
    if not tasks.isdecimal() or current_world(env).launcher:
        return 0
    return max(int(tasks) - 1, 0)


def set_all_reduce(function: AllReduce) -> None:
    global _all_reduce
    _all_reduce = function


def all_reduce() -> AllReduce | None:
    """The sum of an array over the job's ranks, once `tfpipe.init` has connected them."""
    return _all_reduce


def can_start_mpi(world: World, env: Mapping[str, str] = os.environ) -> bool:
    """False under plain `srun`, where MPI_Init aborts the process."""
    return world.launcher != "srun" or "PMIX_RANK" in env or "PMI_RANK" in env


def allocated_hosts() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1))


def end_job(report: Callable[[], object], status: int = 1) -> NoReturn:
    """Reports a fault and exits at once, which makes the launcher end the other ranks."""
    if current_world().rank:
        time.sleep(1.0)  # most faults occur on all ranks, so let rank 0 report first
    report()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # an orderly exit would wait in MPI_Finalize for ranks that wait for us


def _tasks_per_node(text: str) -> list[int]:
    """Slurm's '2(x3),1' as [2, 2, 2, 1]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0)


def own_cores(world: World) -> int:
    """How many cores this rank can keep busy without taking them from a neighbour."""
    mine = allowed_cores()
    if world.local_size == 1:
        return len(mine)
    # To learn the job's cpuset, ask for every core: the kernel grants only those in it.
    os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    shared = allowed_cores()
    os.sched_setaffinity(0, mine)
    return max(1, min(len(mine), len(shared) // world.local_size))
