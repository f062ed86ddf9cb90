"""Patches of 3D scans: `from_patches` beside TorchIO's queue and MONAI's cache."""

import statistics
from pathlib import Path

from tfpipe.bench import measure, volumes
from tfpipe.bench import patch_peers as peers
from tfpipe.bench.measure import Report, Target


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` is as for the benchmark of slices."""
    count, side, rounds = (2, 4, 1) if quick else (24, 96, 3)
    pairs = volumes.pairs_of(work, data, quick)
    job = peers.Job(volumes.copies(pairs, work, count, count), side, 8, work)
    report = Report(
        "patches",
        f"{count} patients (copies of {len(pairs)} {'real' if data else 'synthetic'} pairs), "
        f"{peers.PER_PATIENT} patches of {side}³ each, batch {job.batch}, whole epochs, warm page "
        f"cache, median of {rounds}; in brackets, workers: rate",
    )
    sweep = {
        peers.QUEUE: (0, 1, 2),
        peers.RAM: (0, 1, 2),
        peers.PLAIN: (1, 2),
        peers.CACHED: (1, 2),
    }
    rate, memory = {}, {}
    for name, counts in sweep.items():
        found = {}
        for workers in counts[:1] if quick else counts:
            with measure.apart() as call:  # a process for each, so that its memory is its own
                rates, peak = call(peers.measured, name, job, workers, rounds)
            found[workers] = statistics.median(rates), peak
        rate[name], memory[name] = max(found.values())
        settings = ", ".join(f"{workers}: {own:,.0f}" for workers, (own, _) in found.items())
        report.add({f"{name} ({settings})": rate[name]}, "patches/s")
    report.add({f"Peak memory, {name}": peak for name, peak in memory.items()}, "MiB")
    faster = max((peers.QUEUE, peers.RAM), key=rate.__getitem__)
    for title, ours in (("No cache", peers.PLAIN), ("Cached", peers.CACHED)):
        report.targets += [
            Target(f"{title} ÷ the faster peer", rate[ours] / rate[faster], 3),
            Target(
                f"{title}: memory ÷ that peer's", memory[ours] / memory[faster], 1, at_most=True
            ),
        ]
    report.targets.append(
        Target("No cache ÷ TorchIO, which has none", rate[peers.PLAIN] / rate[peers.QUEUE], 3)
    )
    return report
