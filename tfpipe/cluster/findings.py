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
    one_core = [rank for rank in ranks if rank.cores == 1]
    if one_core:
        yield Finding(
            "one-core",
            f"{_named(one_core)}: bound to one core, which the model and tf.data must share.",
            "mpirun --map-by socket, or tfpipe launch, or srun --cpus-per-task=N",
        )

    neighbours = [(a, b) for a, b in itertools.combinations(ranks, 2) if a.host == b.host]
    crowded = [rank for a, b in neighbours if _overlap(a.cpus, b.cpus) for rank in (a, b)]
    if crowded:
        first = crowded[0]
        sharing = sum(rank.host == first.host and _overlap(rank.cpus, first.cpus) for rank in ranks)
        cores_each = max(1, first.cores // sharing)
        yield Finding(
            "overlap",
            f"{_named(crowded)}: their bindings overlap, so their threads compete for cores.",
            f"mpirun --map-by ppr:{sharing}:socket:PE={cores_each}, or tfpipe launch, or "
            "srun --cpus-per-task=N --cpu-bind=cores",
        )

    far = [rank for rank in ranks if rank.gpu_cpus and not _overlap(rank.gpu_cpus, rank.cpus)]
    if far:
        yield Finding(
            "far-gpu",
            f"{_named(far)}: the GPU is on another socket, so every batch crosses between sockets.",
            "as many ranks on each socket as it has GPUs; in Slurm, --gres-flags=enforce-binding",
        )

    if any(rank.gpu for rank in ranks):
        on_cpu = [rank for rank in ranks if not rank.gpu]
    else:
        on_cpu = [rank for rank in ranks if rank.gpu_problem]
    if on_cpu:
        yield Finding(
            "no-gpu",
            f"{_named(on_cpu)}: on the CPU, though this job has GPUs.",
            on_cpu[0].gpu_problem or "hosts that all have GPUs; check CUDA_VISIBLE_DEVICES",
        )

    on_one_gpu = [rank for a, b in neighbours if a.gpu and a.gpu == b.gpu for rank in (a, b)]
    if on_one_gpu:
        yield Finding(
            "shared-gpu",
            f"{_named(on_one_gpu)}: two ranks are on one GPU.",
            "one rank per GPU: mpirun --map-by ppr:GPUS:node, or srun --ntasks-per-node=GPUS",
        )


def _overlap(cpus: list[int], others: list[int]) -> bool:
    return not set(cpus).isdisjoint(others)


def _named(ranks: Sequence[Rank]) -> str:
    numbers = sorted({rank.rank for rank in ranks})
    noun = "Ranks" if len(numbers) > 1 else "Rank"
    return f"{noun} {', '.join(map(str, numbers))}"
