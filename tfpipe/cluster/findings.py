"""Problems with where a job's ranks run, and the flags that cure them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tfpipe.distributed.messages import sendable


@sendable
@dataclass(frozen=True)
class Rank:
    rank: int
    host: str
    sockets: list[int]
    cpus: list[int]
    cores: int  # physical ones
    threads: int
    gpu: str | None = None
    gpu_numa_node: int | None = None
    gpu_cpus: list[int] = field(default_factory=list)  # those of its socket
    gpu_problem: str | None = None  # why TensorFlow has no GPU where it should


@sendable
@dataclass(frozen=True)
class Finding:
    code: str
    problem: str
    cure: str


def about_places(ranks: Sequence[Rank]) -> Iterator[Finding]:
    def named(some: Sequence[Rank]) -> str:
        numbers = sorted({rank.rank for rank in some})
        return f"Rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"

    if starved := [rank for rank in ranks if rank.cores == 1]:
        yield Finding(
            "one-core",
            f"{named(starved)}: bound to one core, which the model and tf.data must share.",
            "mpirun --map-by socket, or tfpipe launch, or srun --cpus-per-task=N",
        )
    pairs = [(a, b) for a, b in itertools.combinations(ranks, 2) if a.host == b.host]
    if crowded := [rank for a, b in pairs if set(a.cpus) & set(b.cpus) for rank in (a, b)]:
        first = crowded[0]
        sharing = sum(r.host == first.host and bool(set(r.cpus) & set(first.cpus)) for r in ranks)
        each = max(1, first.cores // sharing)
        yield Finding(
            "overlap",
            f"{named(crowded)}: their bindings overlap, so their threads compete for cores.",
            f"mpirun --map-by ppr:{sharing}:socket:PE={each}, or tfpipe launch, or "
            "srun --cpus-per-task=N --cpu-bind=cores",
        )
    if far := [rank for rank in ranks if rank.gpu_cpus and not set(rank.gpu_cpus) & set(rank.cpus)]:
        yield Finding(
            "far-gpu",
            f"{named(far)}: the GPU is on another socket, so every batch crosses between sockets.",
            "as many ranks on each socket as it has GPUs; in Slurm, --gres-flags=enforce-binding",
        )
    unused = [rank for rank in ranks if rank.gpu_problem]
    if any(rank.gpu for rank in ranks):
        unused = [rank for rank in ranks if not rank.gpu]
    if unused:
        yield Finding(
            "no-gpu",
            f"{named(unused)}: on the CPU, though this job has GPUs.",
            unused[0].gpu_problem or "hosts that all have GPUs; check CUDA_VISIBLE_DEVICES",
        )
    if doubled := [rank for a, b in pairs if a.gpu and a.gpu == b.gpu for rank in (a, b)]:
        yield Finding(
            "shared-gpu",
            f"{named(doubled)}: two ranks are on one GPU.",
            "one rank per GPU: mpirun --map-by ppr:GPUS:node, or srun --ntasks-per-node=GPUS",
        )
