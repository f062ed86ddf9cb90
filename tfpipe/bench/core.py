"""The core: a huge plan's start and epoch's end, and selections and joins beside their parts."""

import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import tfpipe
from tfpipe import timing
from tfpipe.bench import measure
from tfpipe.bench.report import Report, Result
from tfpipe.core.blocks import Block
from tfpipe.core.requests import Rows
from tfpipe.errors import import_extra
from tfpipe.records import examples, framing

BATCH = 64
HUGE_BATCH = 1024
DEPTH = 96  # slices of a scan. A selection keeps three of every four scans, or stretches as long.
STEP = 0.005  # seconds, of the stand-in for a training step


class Numbers(tfpipe.Source):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        return ({"x": rows.index} for rows in requests)


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """All its data is synthetic."""
    count, seconds, rounds = (10**6, 0.02, 1) if quick else (10**8, 0.5, 15)
    report = Report("core", f"synthetic data, batch {BATCH}, {rounds} rounds of {seconds:g} s")
    trials = [_huge(count, 6 * seconds) for _ in range(1 if quick else 5)]
    start, peak, pause = map(Result.of, zip(*trials, strict=True))
    report.at_most(5, f"Seconds to the first batch of {count:,}, mid-epoch", start)
    report.at_most(500, "That process's peak MiB", peak)
    report.at_most(1, f"Wait at the epoch's end ÷ a step of {STEP * 1e3:g} ms", pause)
    for name, (a, b) in _pairs(work, quick).items():
        ways = {
            "A part": a,
            "`select`": a.select(a.index // DEPTH % 4 != 1),
            "`concat`": tfpipe.concat([a, b]),
            "`mix`": tfpipe.mix([a, b], [2, 1]),
        }
        timings = {way: partial(_rate, pipeline, seconds) for way, pipeline in ways.items()}
        rates = measure.medians(timings, rounds)
        alone = rates.pop("A part")
        report.add("Alone", "Examples/s", {name: alone})
        for way, rate in rates.items():
            report.at_least(0.9, f"{name}: {way} ÷ alone", rate / alone)
    return report


def _huge(count: int, seconds: float) -> tuple[float, float, float]:
    with measure.fresh_process() as call:
        return call(_first_batch, count), call(measure.peak_memory), call(_pause, count, seconds)


def _first_batch(count: int) -> float:
    def resumed() -> Iterator[object]:
        data = tfpipe.from_source(Numbers(count), global_batch_size=HUGE_BATCH)
        return data.batches(None, int(3.5 * data.steps_per_epoch))

    return measure.first_batch(resumed)


def _pause(count: int, seconds: float) -> float:
    """The wait for an epoch's first batch, after `seconds` of steps in the one before."""
    data = tfpipe.from_source(Numbers(count), global_batch_size=HUGE_BATCH)
    steps = int(seconds / STEP)
    batches = data.batches(None, data.steps_per_epoch - steps)
    for _ in range(steps):
        next(batches)
        time.sleep(STEP)
    return timing.timed(lambda: next(batches)) / STEP


def _rate(data: tfpipe.Pipeline, seconds: float) -> float:
    return timing.rate(data.dataset(), BATCH, seconds, warm_up=8)


def _pairs(work: Path, quick: bool) -> dict[str, list[tfpipe.Pipeline]]:
    """Two data sets of each kind, which differ only in their values."""
    random = np.random.default_rng(0)
    nibabel = import_extra("nibabel", "bench")
    count, side, scans = (100, 8, 2) if quick else (2000, 256, 24)

    def records(name: str) -> tfpipe.Pipeline:
        pixels = (random.bytes(side * side) for _ in range(count))
        (work / name).write_bytes(
            b"".join(framing.frame(examples.serialize_with_last({}, "x", p)) for p in pixels)
        )
        spec = {"x": tfpipe.RawFeature((side, side, 1))}
        return tfpipe.from_records(work / name, spec, global_batch_size=BATCH, cache_dir=work)

    def slices(name: str, cache_dir: Path | None) -> tfpipe.Pipeline:
        patients = {n: {"image": work / f"{name}-{n}.nii.gz"} for n in range(scans)}
        for path in (p["image"] for p in patients.values() if not p["image"].exists()):
            voxels = random.integers(64, size=(side // 2, side // 2, DEPTH), dtype=np.int16)
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)
        return tfpipe.from_volumes(patients, None, cache_dir, global_batch_size=BATCH)

    def texts(name: str) -> tfpipe.Pipeline:
        lengths = np.clip(random.lognormal(2.65, 0.45, 10 * count), 3, 98).astype(int)
        return tfpipe.from_sequences([[1] * n for n in lengths], global_batch_size=BATCH)

    def arrays(name: str) -> tfpipe.Pipeline:
        images = random.integers(256, size=(10 * count, 28, 28), dtype=np.uint8)
        return tfpipe.from_source((images, images[:, 0, 0]), global_batch_size=BATCH)

    builders: dict[str, Callable[[str], tfpipe.Pipeline]] = {
        "Records": records,
        "Slices": partial(slices, cache_dir=None),
        "Cached slices": partial(slices, cache_dir=work),
        "Texts": texts,
        "Arrays": arrays,
    }
    return {title: [build(name) for name in "ab"] for title, build in builders.items()}
