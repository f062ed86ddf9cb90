"""`tfpipe doctor`: where each rank runs, what works, and what limits a run."""

import dataclasses
import importlib.metadata
import platform
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

import tfpipe
from tfpipe import chexnet
from tfpipe.chexnet.model import checked_name
from tfpipe.cluster import trial
from tfpipe.cluster.findings import Finding, Rank, about_places
from tfpipe.console import table
from tfpipe.distributed import backends, devices, hardware, horovod_build, job, rendezvous
from tfpipe.distributed.world import World, allowed_cores, current_world
from tfpipe.errors import Error, UsageError
from tfpipe.storage import PathLike
from tfpipe.timing import rate


def examine(
    data: PathLike | None = None,
    model: str = "densenet121",
    batch_size: int = 16,
    backend: str = "auto",
) -> dict[str, Any]:
    """Returns the report on all ranks. Each must call it, before any other use of TensorFlow."""
    checked_name(model)
    world = current_world()
    try:
        gpu = devices.claim(world)
    except UsageError:  # more ranks than GPUs, which the findings will say
        visible = hardware.gpus()
        gpu = None
        if visible:
            gpu = visible[world.local_rank % len(visible)]
    problem = devices.gpu_problem()
    working = _try_backends(world, backend, bool(gpu or problem))
    ranks = job.group().gather(_this_rank(world, gpu, problem))
    findings = list(about_places(ranks))
    if devices.set_up_nccl(job.group().gather(devices.own_place(world, gpu, problem))):
        findings.append(Finding("hidden-gpus", devices.HIDDEN_GPUS, devices.SHOW_GPUS))
    of_wheels = job.group().gather([Finding(*problem) for problem in hardware.wheel_problems()])
    findings += dict.fromkeys(finding for of_rank in of_wheels for finding in of_rank)
    # NCCL would hang or fail on ranks that lack a GPU of their own.
    each_has_a_gpu = all(r.gpu for r in ranks) and "shared-gpu" not in {f.code for f in findings}
    reduced = trained = None
    if each_has_a_gpu or not any(rank.gpu for rank in ranks):
        reduced = trial.all_reduce()
        trained = trial.training()
        findings += _about_trial(reduced, trained, world)

    built = horovod_build.built_for()
    running = horovod_build.mpi_version()
    if "another MPI" in working["horovod"] or (built and running and built != running):
        findings.append(
            Finding(
                "wrong-mpi",
                f"Horovod was built for {built or 'another MPI'}, and this job doesn't run on it.",
                "load that MPI, or run `tfpipe install-horovod` again, or --backend tensorflow",
            )
        )
    speed = None
    if data:
        speed = _speed(data, model, batch_size, world)
    if speed and speed["limit"] == "input":
        findings.append(
            Finding(
                "slow-input",
                "The input is slower than the model.",
                "--stage LOCAL_DIR or --run-length 16 for slow storage; else more cores per rank",
            )
        )
    return {
        "version": 1,
        "launcher": world.launcher,
        "ranks": list(map(dataclasses.asdict, ranks)),
        "versions": _versions(running),
        "backends": working,
        "all_reduce": reduced,
        "training": trained,
        "speed": speed,
        "findings": list(map(dataclasses.asdict, findings)),
    }


def _try_backends(world: World, wanted: str, on_gpus: bool) -> dict[str, str]:
    """Joins the job on the back end that training would take, or else on one that works."""
    with suppress(UsageError):  # a Horovod that can't be loaded is reported below
        wanted = backends.choose(wanted, world, on_gpus)
    patience = rendezvous.PATIENCE if wanted == "tensorflow" else 45.0
    starts = {
        "tensorflow": lambda: backends.tensorflow(world, patience),
        "horovod": lambda: backends.horovod(world),
    }
    results = {}
    usable = {}
    for name, start in starts.items():
        try:
            backend = start()
            total = int(backend.sum(tf.constant(world.rank + 1.0), "doctor", job.CPU))
            if total != world.size * (world.size + 1) // 2:
                raise Error(f"Its all-reduce gave the wrong sum, {total}.")
            results[name] = "works"
            usable[name] = backend
        except (Error, tf.errors.OpError) as error:
            results[name] = str(error)
    if not usable:
        raise Error(f"No back end works. {' '.join(results.values())}")
    if wanted != "auto" and wanted not in usable and "another MPI" not in results[wanted]:
        raise Error(f"Training would take the back end {wanted}, which fails: {results[wanted]}")
    job.join(world, usable.get(wanted) or next(iter(usable.values())))
    return results


def _about_trial(
    reduced: dict[str, Any], trained: dict[str, Any], world: World
) -> Iterator[Finding]:
    if reduced["device"] == "GPU" and not reduced["nccl"] and world.size > 1:
        yield Finding(
            "no-nccl",
            "Gradients travel through host memory, since this Horovod has no NCCL.",
            "tfpipe install-horovod --gpu, or --backend tensorflow",
        )
    if not (reduced["correct"] and trained["distance"] < trial.TOLERANCE):
        yield Finding(
            "wrong-result",
            f"On the back end {reduced['backend']}, the ranks don't compute what one process does.",
            "don't train on it: try the other --backend, and NCCL_DEBUG=INFO for the cause",
        )


def _this_rank(world: World, gpu: str | None, problem: str | None) -> Rank:
    cpus = sorted(allowed_cores())
    places = hardware.cpu_places()
    cores = {places.get(cpu, (0, cpu)) for cpu in cpus}
    return Rank(
        world.rank,
        socket.gethostname(),
        sorted({socket for socket, _ in cores}),
        cpus,
        len(cores),
        tf.config.threading.get_intra_op_parallelism_threads() or len(cpus),
        gpu,
        hardware.numa_node_of(gpu)[0] if gpu else None,
        hardware.socket_cpus(gpu) if gpu else [],
        problem,
    )


def _versions(mpi: str | None) -> dict[str, str | None]:
    horovod = None
    with suppress(importlib.metadata.PackageNotFoundError):
        horovod = importlib.metadata.version("horovod")
    return {
        "tfpipe": tfpipe.__version__,
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "horovod": horovod,
        "mpi": mpi,
    }


def _speed(data: PathLike, name: str, batch_size: int, world: World) -> dict[str, Any]:
    """Images a second over the whole job, at the pace of its slowest rank."""
    about = chexnet.manifest(data)
    images = chexnet.load(data, global_batch_size=batch_size * world.size)
    batches = images.supervised("image", "label").dataset()
    reading = min(job.group().gather(rate(batches, images.global_batch_size, 2.0)))

    model = chexnet.build_model(len(about["classes"]), about["size"], name, "none")
    model.compile("adam", chexnet.masked_loss)
    batch = next(iter(batches))
    steps = iter(lambda: model.train_on_batch(*batch), None)
    training = min(job.group().gather(rate(steps, images.global_batch_size, 2.0)))
    return {
        "input": reading,
        "model": training,
        "limit": "input" if reading < training else "model",
    }


def describe(report: dict[str, Any]) -> str:
    def shown(value: object) -> object:
        if isinstance(value, list):
            return _spans(value)
        return "-" if value is None else value

    fields = ("rank", "host", "sockets", "cpus", "cores", "threads", "gpu", "gpu_numa_node")
    rows = [[shown(rank[name]) for name in fields] for rank in report["ranks"]]
    lines = [table([name.replace("_", " ") for name in fields], rows), ""]
    lines.append(", ".join(f"{name} {v or 'not found'}" for name, v in report["versions"].items()))
    lines += [f"Back end {name}: {result}" for name, result in report["backends"].items()]
    reduced = report["all_reduce"]
    if reduced and len(rows) > 1:
        lines.append(
            f"All-reduce of {reduced['megabytes']:.0f} MB on the {reduced['device']}, by "
            f"{reduced['backend']}{' with NCCL' * reduced['nccl']}: "
            f"{reduced['milliseconds']:,.1f} ms, {reduced['gigabytes_per_second']:.2f} GB/s."
        )
    trained = report["training"]
    if trained:
        lines.append(
            f"After {trained['steps']} training steps under XLA, the weights are within "
            f"{trained['distance']:.1g} of one process's."
        )
    speed = report["speed"]
    if speed:
        lines.append(
            f"Input alone: {speed['input']:,.1f} images/s. Model alone: {speed['model']:,.1f} "
            f"images/s. The {speed['limit']} limits the run."
        )
    findings = [f"\n{f['problem']}\n  Cure: {f['cure']}" for f in report["findings"]]
    return "\n".join(lines + (findings or ["\nNo findings."]))


def _spans(numbers: list[int]) -> str:
    """[0, 1, 2, 8] as '0-2,8'."""
    firsts = [n for n in numbers if n - 1 not in numbers]
    lasts = [n for n in numbers if n + 1 not in numbers]
    return ",".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(firsts, lasts, strict=True))
