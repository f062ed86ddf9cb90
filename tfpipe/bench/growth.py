"""Each builder at ten times its data, beside itself."""

import io
import itertools
import math
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

import tfpipe
from tfpipe import chunks, timing, transforms
from tfpipe.bench import corpora, measure, peers, scans, tokens
from tfpipe.bench.report import Report
from tfpipe.imaging.photos import as_jpeg

BATCH = 64
# The smaller size of each builder's data, and its unit.
_SIZES = {
    "from_records": (20_000, "records"),
    "from_images": (10_000, "JPEGs"),
    "from_volumes": (32, "patients"),
    "from_patches": (32, "patients"),
    "from_text": (100_000, "texts"),
    "from_tokens": (50_000, "windows"),
    "from_source": (100_000, "items"),
    "chunks.save": (64, "planes"),
}
_PLANE = (512, 512)
_CHUNK = (32, 256, 256)


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """All its data is synthetic."""
    seconds, rounds = (0.02, 1) if quick else (1.0, 3)
    report = Report(
        "growth",
        f"synthetic data, batch {BATCH}, through tf.data, {rounds} rounds of {seconds:g} s",
    )
    for name, (size, unit) in _SIZES.items():
        if quick:
            size = max(size // 100, 2)
        with (
            measure.fresh_process(True, here=quick) as one,
            measure.fresh_process(True, here=quick) as other,
        ):
            ways = {}
            for call, count in ((one, size), (other, 10 * size)):
                folder = _files(work, unit, count, quick)
                if unit != "planes":
                    _build(name, folder, count)  # which indexes or tokenizes, once
                ways[count] = partial(call, _measured, name, folder, count, seconds)
            (slow, fast), (small, large) = (
                f.values() for f in measure.medians_of_figures(ways, rounds)
            )
        way = f"`{name}`, {size:,} {unit}"
        columns = {
            "A second": slow,
            "At 10× ÷ that": fast / slow,
            "Peak MiB": small,
            "Peak at 10×": large,
        }
        for column, result in columns.items():
            report.add("Builder", column, {way: result})
        report.at_least(0.9, f"`{name}`: rate at 10× ÷ at 1×", fast / slow)
        report.at_most(1.1, f"`{name}`: memory at 10× ÷ at 1×", large / small)
    return report


def _measured(name: str, folder: Path, count: int, seconds: float) -> tuple[float, float]:
    """The rate, and the peak memory of building and reading."""
    with measure.sampled(measure.memory, 0.05) as used:
        if name == "chunks.save":
            rate = count / _seconds_to_infer(folder)
        else:
            rate = timing.rate(_build(name, folder, count).dataset(), BATCH, seconds, warm_up=8)
    return rate, max(used)


def _seconds_to_infer(folder: Path) -> float:
    """From disk to disk, with a network that costs nothing."""
    result = chunks.infer(folder / "in", lambda b: b / 64, patch=(20, 128, 128), output="uint8")
    with tempfile.TemporaryDirectory(dir=folder) as out, redirect_stdout(io.StringIO()):
        return timing.timed(lambda: chunks.save(result, Path(out, "out"), chunk=_CHUNK))


def _files(work: Path, unit: str, count: int, quick: bool) -> Path:
    folder = work / f"{unit}-{count}"
    if folder.exists():
        return folder
    folder.mkdir()
    random = np.random.default_rng(0)
    images = random.integers(256, size=(100, 64, 64, 1), dtype=np.uint8)
    write = partial(tfpipe.write_records, prefix=folder / "train", shards=math.ceil(count / 2500))
    if unit == "records":
        write({"x": images[number % 100]} for number in range(count))
    elif unit == "JPEGs":
        jpegs = [as_jpeg(image, 75) for image in images]
        write({"image/encoded": jpegs[n % 100], "image/class/label": n % 10} for n in range(count))
    elif unit == "windows":
        tokens.write_tokens(folder / "tokens.bin", count * tokens.LENGTH)
    elif unit == "planes":
        plane = random.integers(64, size=_PLANE, dtype=np.uint8)
        chunks.save(np.broadcast_to(plane, (count, *_PLANE)), folder / "in", chunk=_CHUNK)
    elif unit == "patients":
        scans.copies([scans.synthetic(folder, (16 if quick else 96,) * 3)], folder, count)
    elif unit == "texts":
        (folder / "texts.txt").write_text("".join(f"{str(row)[1:-1]}\n" for row in _rows(count)))
    return folder


def _build(name: str, folder: Path, count: int) -> tfpipe.Pipeline:
    build = partial(getattr(tfpipe, name), global_batch_size=BATCH)
    patients = (
        {key: folder / f"{key}-{number}.nii.gz" for key in ("image", "mask")}
        for number in range(count)
    )
    match name:
        case "from_records":
            return build(folder / "train-*", "auto")
        case "from_images":
            return build(folder / "train-*").transform(transforms.RandomResizedCrop(32))
        case "from_volumes":
            return build(dict(enumerate(patients)))
        case "from_patches":
            return build(dict(enumerate(patients)), 16, per_patient=64, foreground=0.5)
        case "from_text":
            return build(folder / "texts.txt", _ids, tokenizer_key="ids", cache_dir=folder)
        case "from_tokens":
            return build(folder / "tokens.bin", tokens.LENGTH, "uint16")
    return build(peers.Blanks(count))


def _rows(count: int) -> Iterator[list[int]]:
    return itertools.islice(itertools.cycle(corpora.synthetic(1000, 0)[0]), count)


def _ids(text: str) -> list[int]:
    return list(map(int, text.split(",")))
