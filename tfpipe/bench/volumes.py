"""Slices of 3D scans: `from_volumes` beside PyTorch's and MONAI's loaders."""

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfpipe
from tfpipe.bench import measure
from tfpipe.bench import volume_peers as peers
from tfpipe.bench.measure import Report, Target
from tfpipe.errors import DataError, import_extra

SLICES = 32
_PLAIN, _CACHED = "`from_volumes`", "`from_volumes`, cached"
_NUMPY = "`from_volumes`, cached, as NumPy batches"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` has a folder for each patient, with FLAIR.nii.gz and GOLD_STANDARD.nii.gz."""
    count, rounds = (2, 1) if quick else (24, 3)
    pairs = pairs_of(work, data, quick)
    patients = copies(pairs, work, 10 * count, count)
    some = dict(itertools.islice(patients.items(), count))
    depth = import_extra("nibabel", "bench").load(pairs[0][0]).shape[2]
    slices = range((depth - SLICES) // 2, (depth + SLICES) // 2)
    sweep = [(1, 32)] if quick else list(itertools.product((1, 2), (16, 64)))
    report = Report(
        "volumes",
        f"{count} patients (copies of {len(pairs)} {'real' if data else 'synthetic'} pairs), "
        f"{SLICES} slices each, whole epochs, warm page cache, median of {rounds}; in brackets, "
        "workers×batch size: rate",
    )

    def ours(
        workers: int, batch: int, cache_dir: Path | None = None, numpy: bool = False
    ) -> Callable[[], float]:
        data = tfpipe.from_volumes(
            some, slices, cache_dir, global_batch_size=batch, workers=workers
        )
        epochs = 10 if cache_dir else 2
        dataset = data.dataset(epochs)

        def drain() -> None:
            measure.drain(data.batches(epochs) if numpy else dataset)

        return lambda: epochs * data.num_examples / measure.timed(drain)

    with measure.apart() as call:

        def theirs(name: str, workers: int, batch: int) -> Callable[[], float]:
            return partial(call, peers.rate, name, some, slices, work, workers, batch)

        ways: dict[tuple[str, int, int], Callable[[], float]] = {}
        for workers, batch in sweep:
            ways |= {(name, workers, batch): theirs(name, workers, batch) for name in peers.NAMES}
            ways[_PLAIN, workers, batch] = ours(workers, batch)
            ways[_CACHED, workers, batch] = ours(workers, batch, work / "cache")
            ways[_NUMPY, workers, batch] = ours(workers, batch, work / "cache", numpy=True)
        for _, batch in sweep:
            ways |= {(name, 0, batch): theirs(name, 0, batch) for name in (peers.RAM, peers.MAPS)}
        rates = measure.medians(ways, rounds)

    best = {}
    for name in (*peers.NAMES, _PLAIN, _CACHED, _NUMPY):
        own = {(w, b): rate for (way, w, b), rate in rates.items() if way == name}
        best[name] = max(own.values())
        settings = ", ".join(f"{w}×{b}: {rate:,.0f}" for (w, b), rate in sorted(own.items()))
        report.add({f"{name} ({settings})": best[name]}, "slices/s")
    peaks = [
        measure.in_new_process(partial(_peak, group, slices, 10 * count))
        for group in (some, patients)
    ]
    report.add(
        {f"Peak memory, {n} patients": m for n, m in zip((count, 10 * count), peaks, strict=True)},
        "MiB",
    )
    report.targets = [
        Target("No cache ÷ one worker per patient", best[_PLAIN] / best[peers.ONE_EACH], 3),
        Target("Cached ÷ one worker per patient", best[_CACHED] / best[peers.ONE_EACH], 20),
        Target("Cached ÷ MONAI's RAM cache", best[_CACHED] / best[peers.RAM], 10),
        Target("Cached ÷ memory maps", best[_CACHED] / best[peers.MAPS], 1),
        Target("As NumPy batches ÷ memory maps", best[_NUMPY] / best[peers.MAPS], 1),
        Target("Peak memory, ten times the patients", peaks[1] / peaks[0], 1.1, at_most=True),
    ]
    return report


def pairs_of(work: Path, data: Path | None, quick: bool) -> list[tuple[Path, Path]]:
    return _real(data) if data else _synthetic(work, (8, 8, 40) if quick else (182, 218, 182))


def _real(folder: Path) -> list[tuple[Path, Path]]:
    images = sorted(folder.glob("*/FLAIR.nii.gz"))
    if not images:
        raise DataError(
            f"{folder} needs patient folders with FLAIR.nii.gz and GOLD_STANDARD.nii.gz."
        )
    return [(image, image.with_name("GOLD_STANDARD.nii.gz")) for image in images]


def _synthetic(work: Path, shape: tuple[int, int, int]) -> list[tuple[Path, Path]]:
    nibabel = import_extra("nibabel", "bench")
    radius = sum(np.square(axis) for axis in np.ix_(*(np.linspace(-1, 1, n) for n in shape)))
    image = np.random.default_rng(0).integers(4096, size=shape).astype(np.float32) * (radius < 0.6)
    pair = work / "image.nii.gz", work / "mask.nii.gz"
    for voxels, path in zip((image, np.asarray(radius < 0.02, np.uint8)), pair, strict=True):
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)
    return [pair]


def copies(pairs: list[tuple[Path, Path]], work: Path, count: int, real: int) -> dict[str, Any]:
    """Those past the first `real` are links, to save space."""
    patients: dict[str, Any] = {}
    for number, pair in zip(range(count), itertools.cycle(pairs)):
        patients[f"P{number}"] = {key: work / f"{key}-{number}.nii.gz" for key in ("image", "mask")}
        for source, path in zip(pair, patients[f"P{number}"].values(), strict=True):
            if number < real:
                shutil.copyfile(source, path)
            else:
                path.symlink_to(source.absolute())
    return patients


def _peak(patients: dict[str, Any], slices: range, steps: int) -> float:
    """Over as many steps for few patients as for many."""
    data = tfpipe.from_volumes(patients, slices, global_batch_size=32)
    measure.drain(data.dataset().take(steps))
    return measure.peak_memory()
