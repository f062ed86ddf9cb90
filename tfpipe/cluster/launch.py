"""The `mpirun` line that gives each rank one GPU and cores of its own."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tfpipe import tables
from tfpipe.errors import UsageError, check_int
from tfpipe.training import hardware
from tfpipe.training.horovod_build import mpi_version
from tfpipe.world import allocated_hosts, allowed_cores

# The variables that ranks inherit. CUDA_VISIBLE_DEVICES is left out: it differs between hosts.
_FORWARDED = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHONPATH|VIRTUAL_ENV|(TFPIPE|TF|XLA|KERAS|HOROVOD|NCCL|UCX|HF)_\w+"
)


def command_line(
    arguments: Sequence[str],
    *,
    ranks: int | None = None,
    hostfile: str | None = None,
    hosts: str | None = None,
    sockets: int | None = None,
    cores: int | None = None,
    gpus: int | None = None,
    export: Sequence[str] = (),
    oversubscribe: bool = False,
) -> list[str]:
    """`sockets`, `cores` and `gpus` are per host. By default all hosts are like this one."""
    version = mpi_version() or "Open MPI"
    if "Open MPI" not in version and "OpenRTE" not in version:
        raise UsageError(f"This writes Open MPI's options, but mpirun is {version!r}. Use srun.")
    listed = tables.lines(hostfile) if hostfile else (hosts or "").split(",")
    names = list(dict.fromkeys(m[1] for text in listed if (m := re.match(r"\s*([^\s#:]+)", text))))
    count = len(names) or allocated_hosts()
    gpus = len(hardware.gpus()) if gpus is None else gpus
    if ranks is None and not gpus:
        raise UsageError("There is no GPU here to count. Give the number of ranks with -np.")
    ranks = gpus * count if ranks is None else ranks
    check_int("-np", ranks)
    per_host = -(-ranks // count)
    if 0 < gpus < per_host:
        raise UsageError(
            f"{per_host} ranks on a host can't share {gpus} GPUs. Use -np {gpus * count}."
        )

    places = hardware.places()
    if "HWLOC_SYNTHETIC" not in os.environ:
        places = {cpu: places[cpu] for cpu in allowed_cores()}
    sockets = len({socket for socket, _ in places.values()}) if sockets is None else sockets
    cores = len(set(places.values())) if cores is None else cores
    check_int("--sockets", sockets)
    check_int("--cores", cores)

    line = ["mpirun", "-np", str(ranks)]
    line += _binding(per_host, sockets, cores, count > 1, oversubscribe, ranks, version)
    if hostfile:
        line += ["--hostfile", hostfile]
    elif names:
        line += ["--host", ",".join(f"{name}:{per_host}" for name in names)]
    if os.geteuid() == 0:
        line.append("--allow-run-as-root")
    for name in [*sorted(filter(_FORWARDED.fullmatch, os.environ)), *export]:
        line += ["-x", name]
    return line + _program(arguments)


def _binding(
    ranks: int,
    sockets: int,
    cores: int,
    many_hosts: bool,
    oversubscribe: bool,
    total: int,
    version: str,
) -> list[str]:
    """The binding options, for `ranks` ranks on each host and `total` in all."""
    sharing = -(-ranks // sockets)
    each = cores // sockets // sharing
    if not each:
        if not oversubscribe:
            raise UsageError(
                f"{ranks} ranks on a host need more than its {cores} cores. "
                "Use fewer ranks, or --oversubscribe."
            )
        return [
            "--oversubscribe",
            "--map-by",
            "node" if many_hosts else "socket",
            "--bind-to",
            "none",
        ]
    if sharing == 1 and not many_hosts:
        return ["--map-by", "socket", "--bind-to", "socket"]
    # `ppr` fills a socket at a time, and keeps mpirun from filling one host before the next.
    # Open MPI 5 fills the last socket too, even beyond -np.
    whole_sockets = total % sharing == 0 or re.search(r"\) [1-4]\.", version)
    by_socket = whole_sockets and (ranks == sharing * sockets or not many_hosts)
    where = f"ppr:{sharing}:socket" if by_socket else f"ppr:{ranks}:node"
    return ["--map-by", f"{where}:PE={each}", "--bind-to", "core"]


def _program(arguments: Sequence[str]) -> list[str]:
    if not arguments or arguments[0].startswith("-"):
        return [sys.executable, "-m", "tfpipe", "train", *arguments]
    return [sys.executable, *arguments] if Path(arguments[0]).suffix == ".py" else list(arguments)
