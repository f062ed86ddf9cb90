"""The `mpirun` line that gives each rank one GPU and cores of its own."""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tfpipe import tables
from tfpipe.arguments import check_int
from tfpipe.distributed import hardware
from tfpipe.distributed.horovod_build import mpi_version
from tfpipe.distributed.world import allocated_hosts
from tfpipe.errors import UsageError

# The variables that ranks inherit. CUDA_VISIBLE_DEVICES is left out: it differs between hosts.
# Only names go on the command line, which every user of the host can read.
_FORWARDED = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHONPATH|VIRTUAL_ENV|XDG_CACHE_HOME"
    r"|(TFPIPE|TF|XLA|KERAS|HOROVOD|NCCL|UCX|FI|HF|AWS|GOOGLE|AZURE|TENSORSTORE)_\w+"
)


class _Placement(NamedTuple):
    ranks: int
    hosts: int
    before_open_mpi_5: bool

    @property
    def per_host(self) -> int:
        return -(-self.ranks // self.hosts)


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
    host_names = _host_names(hostfile, hosts)
    host_count = len(host_names) or allocated_hosts()
    if gpus is None:
        gpus = len(hardware.gpus())
    if ranks is None:
        if not gpus:
            raise UsageError("There is no GPU here to count. Give the number of ranks with -np.")
        ranks = gpus * host_count
    check_int("-np", ranks)
    placement = _Placement(ranks, host_count, _is_before_5(version))
    if 0 < gpus < placement.per_host:
        raise UsageError(
            f"{placement.per_host} ranks on a host can't share {gpus} GPUs. "
            f"Use -np {gpus * host_count}."
        )

    line = ["mpirun", "-np", str(ranks)]
    line += _binding(placement, sockets, cores, oversubscribe)
    line += _network(one_host=host_count == 1 and not host_names)
    if hostfile:
        line += ["--hostfile", hostfile]
    elif host_names:
        line += ["--host", ",".join(f"{name}:{placement.per_host}" for name in host_names)]
    if os.geteuid() == 0:
        line.append("--allow-run-as-root")
    for name in [*sorted(filter(_FORWARDED.fullmatch, os.environ)), *export]:
        line += ["-x", name]
    return line + _program(arguments)


def _host_names(hostfile: str | None, hosts: str | None) -> list[str]:
    """Each host once, without its slots and comments."""
    entries = tables.lines(hostfile) if hostfile else (hosts or "").split(",")
    matches = (re.match(r"\s*([^\s#:]+)", entry) for entry in entries)
    return list(dict.fromkeys(match[1] for match in matches if match))


def _binding(
    placement: _Placement, sockets: int | None, cores: int | None, oversubscribe: bool
) -> list[str]:
    """The options that bind each rank to cores of its own."""
    usable = _on_sockets(hardware.usable_cpu_places())
    present = _on_sockets(hardware.cpu_places())
    # Slurm gives a job any share of each socket, and another share on each host.
    hosts_differ = allocated_hosts() > 1 and placement.hosts > 1 and usable != present
    sockets_are_even = sockets is not None or (len(set(usable)) == 1 and not hosts_differ)
    known_sockets = usable if cores is None and not hosts_differ else []
    if sockets is None:
        sockets = len(present if hosts_differ else usable)
    if cores is None:
        cores = sum(usable)
    check_int("--sockets", sockets)
    check_int("--cores", cores)
    if sockets_are_even or cores < placement.per_host:
        return _binding_by_socket(placement, sockets, cores, oversubscribe)

    cores_each = cores // placement.per_host
    if not placement.before_open_mpi_5:  # Open MPI 5 lets no rank span two sockets
        while _room(cores_each, known_sockets, sockets, cores) < placement.per_host:
            cores_each -= 1
    return ["--map-by", f"ppr:{placement.per_host}:node:PE={cores_each}", "--bind-to", "core"]


def _binding_by_socket(
    placement: _Placement, sockets: int, cores: int, oversubscribe: bool
) -> list[str]:
    per_host = placement.per_host
    one_host = placement.hosts == 1
    per_socket = -(-per_host // sockets)
    cores_each = cores // sockets // per_socket
    if not cores_each:
        if not oversubscribe:
            raise UsageError(
                f"{per_host} ranks on a host need more than its {cores} cores. "
                "Use fewer ranks, or --oversubscribe."
            )
        unit = "socket" if one_host else "node"
        return ["--oversubscribe", "--map-by", unit, "--bind-to", "none"]
    if per_socket == 1 and one_host:
        return ["--map-by", "socket", "--bind-to", "socket"]
    # `ppr` fills a socket at a time, and keeps mpirun from filling one host before the next.
    # Open MPI 5 fills the last socket too, even beyond -np.
    whole_sockets = placement.ranks % per_socket == 0 or placement.before_open_mpi_5
    if whole_sockets and (one_host or per_host == per_socket * sockets):
        mapping = f"ppr:{per_socket}:socket"
    else:
        mapping = f"ppr:{per_host}:node"
    return ["--map-by", f"{mapping}:PE={cores_each}", "--bind-to", "core"]


def _on_sockets(places: hardware.CpuPlaces) -> list[int]:
    """The number of cores on each socket."""
    return sorted(Counter(socket for socket, _ in set(places.values())).values())


def _room(each: int, on_sockets: list[int], sockets: int, cores: int) -> int:
    """How many ranks of `each` cores fit within sockets: those, or else the worst division."""
    if on_sockets:
        return sum(count // each for count in on_sockets)
    return -(-(cores - sockets * (each - 1)) // each)


def _network(one_host: bool) -> list[str]:
    """Keeps Open MPI's ports off other networks, unless the user's variables choose them."""
    interface = os.environ.get("TFPIPE_INTERFACE")
    settings = {}
    if one_host:
        settings = {"pml": "ob1", "btl": "self,vader"}  # shared memory alone
    elif interface:
        settings = {"btl_tcp_if_include": interface, "oob_tcp_if_include": interface}
    chosen = {name.removeprefix("OMPI_MCA_")[:3] for name in os.environ if "OMPI_MCA_" in name}
    pairs = [(name, value) for name, value in settings.items() if name[:3] not in chosen]
    return [word for name, value in pairs for word in ("--mca", name, value)]


def _is_before_5(version: str) -> bool:
    return bool(re.search(r"\) [1-4]\.", version))


def _program(arguments: Sequence[str]) -> list[str]:
    if not arguments or arguments[0].startswith("-"):
        return [sys.executable, "-m", "tfpipe", "train", *arguments]
    if Path(arguments[0]).suffix == ".py":
        return [sys.executable, *arguments]
    return list(arguments)
