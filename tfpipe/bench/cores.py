"""The cores that a GPU needs for its input, in three kinds of training."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from tfpipe.bench import jobs, latency, measure, nnunet, photos, xrays
from tfpipe.bench.jobs import Build, Job, Peer
from tfpipe.bench.report import Report
from tfpipe.timing import rates

# Each job, and where its real data is.
_JOBS = {xrays.job: "cxr/images", photos.job: "photos", nnunet.job: "volumes/ms_lesions"}
_DELAYS = {"page cache": 0, "2 ms storage": 2e-3, "20 ms storage": 20e-3}
_OURS = "tfpipe, page cache"
_WARM_UP = 0.6  # seconds of the GPU's, in which reading ahead reaches its depth

Figures = tuple[float, float]  # cores, and examples a second


def _prepared(work: Path, data: Path | None, quick: bool) -> Iterable[Job]:
    for number, (prepare, folder) in enumerate(_JOBS.items()):
        (work / str(number)).mkdir()
        yield prepare(work.absolute() / str(number), data and data / folder, quick)


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` holds the folders that `_JOBS` names."""
    rounds = 1 if quick else 3
    all_jobs = list(_prepared(work, data, quick))
    report = Report("cores", f"{'; '.join(job.about for job in all_jobs)}; {rounds} rounds")
    with (
        latency.preloaded(work),
        measure.fresh_process(with_tensorflow=True) as call,
        measure.fresh_process() as call_peer,
    ):
        for job in all_jobs:
            seconds = 0 if quick else job.seconds
            ours = partial(call, _ours, job, seconds)
            ways: dict[str, Callable[[], Figures]] = {}
            for name, delay in _DELAYS.items():
                ways[f"tfpipe, {name}"] = partial(ours, job.pipeline, delay)
            for name, build in job.variants.items():
                ways[f"tfpipe, {name}"] = partial(ours, build)
            peers = {}
            for peer in job.peers:
                if peer.is_installed:
                    in_process = call if "tensorflow" in peer.packages else call_peer
                    theirs = partial(in_process, _theirs, job, peer)
                    setting = _thriftiest(partial(theirs, seconds / 3), peer, quick)
                    peers[peer.name.format(*setting)] = peer
                    ways[peer.name.format(*setting)] = partial(theirs, seconds, *setting)
            cores, reached = measure.medians_of_figures(ways, rounds)

            table = f"{job.title}, {job.rate:,.0f} a second"
            ratios = {name: cores[name] / cores[_OURS] for name in peers}
            report.add(table, "Cores", cores)
            report.add(table, "÷ tfpipe's", ratios)
            report.add(table, "Rate reached", reached)
            for name, peer in peers.items():
                if peer.goal:
                    report.at_least(peer.goal, f"{job.title}: {name} ÷ tfpipe", ratios[name])
    return report


def _thriftiest(trial: Callable[..., Figures], peer: Peer, quick: bool) -> tuple[Any, ...]:
    settings = peer.settings[: 1 if quick else None]
    return measure.fastest(lambda *setting: 1 / trial(*setting)[0], settings)


def _ours(job: Job, seconds: float, build: Build, delay: float = 0) -> Figures:
    with (
        jobs.first_epoch(build, job.batch) as data,
        latency.slow(job.storage, delay) if delay else nullcontext(),
    ):
        return _fed(job, data.dataset(), seconds)


def _theirs(job: Job, peer: Peer, seconds: float, *setting: Any) -> Figures:
    return _fed(job, peer.batches(job.batch, *setting), seconds)


def _fed(job: Job, batches: Iterable[Any], seconds: float) -> Figures:
    """Where the GPU's rate isn't reached, the CPU time is scaled up to it."""
    step = job.batch / job.rate
    warm_up = math.ceil(min(seconds, _WARM_UP) / step) + 1
    per_second, per_cpu_second = rates(measure.paced(batches, step), job.batch, seconds, warm_up)
    return job.rate / per_cpu_second, per_second
