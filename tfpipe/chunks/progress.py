"""How far a job is, from its output alone."""

import math
import os
from collections import Counter
from typing import Any

import numpy as np

from tfpipe import plots
from tfpipe.chunks.ledger import Ledger, open_ledger
from tfpipe.imaging import stores
from tfpipe.imaging.volume import sides
from tfpipe.storage import PathLike

_RECENT = 40  # chunks that the speed is taken from


def status(out: PathLike, png: PathLike | None = None) -> dict[str, Any]:
    """Returns the progress of the job in `out`, which may still be running.

    The dict has the numbers of `chunks` and of those `done`, a line for each `failed` chunk,
    `voxels_per_second`, `seconds_left`, `seconds_per_chunk` for each step, and the share of
    `repeated_patches`. `png` is a file to draw an overview into. It raises `UsageError` if `out`
    holds no job.
    """
    ledger = open_ledger(os.fspath(out))
    chunks = ledger.chunks()
    ends = {n: (int(key.rpartition("-")[2]) / 1e9, key) for n, key in ledger.done_keys().items()}
    recent = sorted(ends, key=ends.__getitem__)[-_RECENT:]
    notes = [ledger.get(ends[number][1]) for number in recent]
    seconds: Counter[str] = Counter()
    busy = reached = 0.0  # the time in which any worker ran, without pauses between runs
    spans = [(note["started"], ends[n][0]) for n, note in zip(recent, notes, strict=True)]
    for started, ended in sorted(spans):
        busy += max(0, ended - max(started, reached))
        reached = max(reached, ended)
    for note in notes:
        seconds.update({step: time / len(notes) for step, time in note["seconds"].items()})
    speed = None
    if busy:
        speed = sum(math.prod(sides(chunks[n])) for n in recent) / busy
    left = math.prod(chunks.shape) - sum(math.prod(sides(chunks[n])) for n in ends)
    if png:
        _overview(ledger, list(ends), png)
    return {
        "version": 1,
        "chunks": len(chunks),
        "done": len(ends),
        "failed": ledger.failures(),
        "voxels_per_second": speed,
        "seconds_left": speed and left / speed,
        "seconds_per_chunk": dict(seconds),
        "repeated_patches": ledger.settings()["repeated"],
    }


def describe_status(report: dict[str, Any]) -> str:
    lines = [
        f"{report['done']:,} of {report['chunks']:,} chunks done, {len(report['failed'])} "
        f"set aside; {report['repeated_patches']:.1%} of the patches are repeats."
    ]
    if report["voxels_per_second"]:
        steps = ", ".join(f"{step} {s:.2f}" for step, s in report["seconds_per_chunk"].items())
        lines.append(
            f"{report['voxels_per_second']:,.0f} voxels/s, {report['seconds_left']:,.0f} s left."
        )
        lines.append(f"Seconds per chunk: {steps}.")
    return "\n".join(lines + report["failed"])


def _overview(ledger: Ledger, done: list[int], png: PathLike) -> None:
    chunks = ledger.chunks()
    finished = np.isin(np.arange(len(chunks)), done).reshape(chunks.counts)
    layer = int(finished.sum(axis=(1, 2)).argmax())
    z = (layer * chunks.chunk[0] + min((layer + 1) * chunks.chunk[0], chunks.shape[0])) // 2
    array = stores.pyramid(stores.folder(ledger.name))[-1].array
    step = max(1, max(array.shape[1:3]) // 1024)
    plots.check_output(png, "--png")
    with plots.figure(png, 11, 5) as figure:
        left, right = figure.subplots(1, 2)
        extent = (0, chunks.shape[2], chunks.shape[1], 0)
        plane = stores.result_of(array, array[z, ::step, ::step, array.shape[3] - 1].read)
        left.imshow(plane.astype(np.float32), "gray", extent=extent)
        left.set_title(f"Last channel, at z = {z}")
        shown = right.imshow(finished.mean(axis=0), "Greens", vmin=0, vmax=1)
        right.set_title(f"{len(done):,} of {len(chunks):,} chunks, seen along z")
        right.set_axis_off()
        figure.colorbar(shown, label="Share done")
