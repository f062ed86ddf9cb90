"""The `mpirun` line that gives each rank one GPU and cores of its own."""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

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

    usable, present = _on_sockets(hardware.usable_cpu_places()), _on_sockets(hardware.cpu_places())
    # Slurm gives a job any share of each socket, and another share on each host.
    hosts_differ = allocated_hosts() > 1 and count > 1 and usable != present
    even = sockets is not None or (len(set(usable)) == 1 and not hosts_differ)
    known = cores is None and not hosts_differ
    sockets = len(present if hosts_differ else usable) if sockets is None else sockets
    cores = sum(usable) if cores is None else cores
    check_int("--sockets", sockets)
    check_int("--cores", cores)

    line = ["mpirun", "-np", str(ranks)]
    if even or cores < per_host:
        line += _binding(per_host, sockets, cores, count > 1, oversubscribe, ranks, version)
    else:
        each = cores // per_host
        # Open MPI 5 lets no rank span two sockets.
        while (
            not _is_before_5(version)
            and _room(each, usable if known else [], sockets, cores) < per_host
        ):
            each -= 1
        line += ["--map-by", f"ppr:{per_host}:node:PE={each}", "--bind-to", "core"]
    line += _network(one_host=count == 1 and not names)
    if hostfile:
        line += ["--hostfile", hostfile]
    elif names:
        line += ["--host", ",".join(f"{name}:{per_host}" for name in names)]
    if os.geteuid() == 0:
        line.append("--allow-run-as-root")
    for name in [*sorted(filter(_FORWARDED.fullmatch, os.environ)), *export]:
        line += ["-x", name]
    return line + _program(arguments)


def _on_sockets(places: hardware.CpuPlaces) -> list[int]:
    """The number of cores on each socket."""
    return sorted(Counter(socket for socket, _ in set(places.values())).values())


def _room(each: int, on_sockets: list[int], sockets: int, cores: int) -> int:
    """How many ranks of `each` cores fit within sockets: those, or else the worst division."""
    if on_sockets:
        return sum(count // each for count in on_sockets)
    return -(-(cores - sockets * (each - 1)) // each)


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
    whole_sockets = total % sharing == 0 or _is_before_5(version)
    by_socket = whole_sockets and (ranks == sharing * sockets or not many_hosts)
    where = f"ppr:{sharing}:socket" if by_socket else f"ppr:{ranks}:node"
    return ["--map-by", f"{where}:PE={each}", "--bind-to", "core"]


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
    return [sys.executable, *arguments] if Path(arguments[0]).suffix == ".py" else list(arguments)
