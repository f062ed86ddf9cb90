"""Patches of 3D scans: `from_patches` beside TorchIO's queue and MONAI's cache."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tfpipe.bench import measure, scans
from tfpipe.bench import patch_peers as peers
from tfpipe.bench.patch_peers import CACHED, PLAIN, QUEUE, RAM
from tfpipe.bench.report import Report

_WORKERS = {PLAIN: (1, 2), CACHED: (1, 2), QUEUE: (0, 1, 2), RAM: (0, 1, 2)}  # to try


def run(work: Path, data: Path | None, quick: bool) -> Report:
    count, side, rounds = (2, 4, 1) if quick else (24, 96, 3)
    pairs = scans.pairs(work, data, quick)
    job = peers.Job(scans.copies(pairs, work, count), side, 8, work)
    report = Report(
        "patches",
        f"{count} patients (copies of {len(pairs)} {'real' if data else 'synthetic'} pairs), "
        f"{peers.PER_PATIENT} patches of {side}³ each, batch {job.batch}, {rounds} rounds of "
        "whole epochs",
    )
    ways, titles = {}, {}
    with ExitStack() as stack:
        for name, counts in _WORKERS.items():
            with measure.apart() as call:
                settings = [(workers,) for workers in (counts[:1] if quick else counts)]
                (workers,) = measure.fastest(partial(call, peers.trial, name, job), settings)
            # A new process, so that its memory is that of this loader alone.
            call = stack.enter_context(measure.apart())
            call(peers.start, name, job, workers)
            ways[name] = partial(call, peers.rate_and_memory)
            titles[name] = f"{name} (workers: {workers})"
        rates, peaks = measure.several(ways, rounds)
    for unit, found in (("Patches/s", rates), ("Peak MiB", peaks)):
        report.add("Way", unit, {titles[name]: result for name, result in found.items()})
    faster = max((QUEUE, RAM), key=rates.__getitem__)
    for title, ours in (("No cache", PLAIN), ("Cached", CACHED)):
        report.at_least(3, f"{title} ÷ the faster peer", rates[ours] / rates[faster])
        report.at_most(1, f"{title}: memory ÷ that peer's", peaks[ours] / peaks[faster])
    report.at_least(3, "No cache ÷ TorchIO, which has none", rates[PLAIN] / rates[QUEUE])
    return report
