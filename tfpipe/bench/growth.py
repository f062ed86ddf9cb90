"""Each builder at ten times its data, beside itself."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe import timing
from tfpipe.bench import corpora, measure, peers, scans
from tfpipe.bench.report import Report

BATCH = 64
# The smaller size of each builder's data, and its unit.
_SIZES = {
    "from_records": (20_000, "records"),
    "interleave_records": (20_000, "records"),
    "from_volumes": (32, "patients"),
    "from_patches": (32, "patients"),
    "from_sequences": (100_000, "texts"),
    "from_text": (100_000, "texts"),
    "from_source": (100_000, "items"),
    "from_iterable": (100_000, "items"),
}


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """All its data is synthetic."""
    seconds, rounds = (0.02, 1) if quick else (2.0, 5)
    report = Report(
        "growth",
        f"synthetic data, batch {BATCH}, through tf.data, {rounds} rounds of {seconds:g} s",
    )
    for name, (size, unit) in _SIZES.items():
        if quick:
            size = max(size // 100, 1)
        with (
            measure.fresh_process(True, here=quick) as one,
            measure.fresh_process(True, here=quick) as other,
        ):
            ways = {}
            for call, count in ((one, size), (other, 10 * size)):
                folder = _files(work, unit, count, quick)
                _build(name, folder, count)  # which indexes or tokenizes, once
                ways[count] = partial(call, _measured, name, folder, count, seconds)
            (slow, fast), (small, large) = (
                f.values() for f in measure.medians_of_figures(ways, rounds)
            )
        way = f"`{name}`, {size:,} {unit}"
        columns = {"Examples/s": slow, "At 10×": fast, "Peak MiB": small, "Peak at 10×": large}
        for column, result in columns.items():
            report.add("Builder", column, {way: result})
        report.at_least(0.9, f"`{name}`: rate at 10× ÷ at 1×", fast / slow)
        report.at_most(1.1, f"`{name}`: memory at 10× ÷ at 1×", large / small)
    return report


def _measured(name: str, folder: Path, count: int, seconds: float) -> tuple[float, float]:
    """The rate, and the peak memory of building and reading."""
    with measure.sampled(measure.memory, 0.05) as used:
        rate = timing.rate(_build(name, folder, count), BATCH, seconds, warm_up=8)
    return rate, max(used)


def _files(work: Path, unit: str, count: int, quick: bool) -> Path:
    folder = work / f"{unit}-{count}"
    if folder.exists():
        return folder
    folder.mkdir()
    if unit == "records":
        images = np.random.default_rng(0).integers(256, size=(100, 64, 64), dtype=np.uint8)
        examples = ({"x": images[number % 100]} for number in range(count))
        tfpipe.write_records(examples, folder / "train", shards=max(count // 2500, 1))
    elif unit == "patients":
        scans.copies([scans.synthetic(folder, (16 if quick else 96,) * 3)], folder, count)
    elif unit == "texts":
        (folder / "texts.txt").write_text("".join(f"{str(row)[1:-1]}\n" for row in _rows(count)))
    return folder


def _build(name: str, folder: Path, count: int) -> tf.data.Dataset:
    build = partial(getattr(tfpipe, name), global_batch_size=BATCH)
    patients = (
        {key: folder / f"{key}-{number}.nii.gz" for key in ("image", "mask")}
        for number in range(count)
    )
    match name:
        case "interleave_records":
            return build(folder / "train-*", _parse)
        case "from_records":
            data = build(folder / "train-*", "auto")
        case "from_volumes":
            data = build(dict(enumerate(patients)))
        case "from_patches":
            data = build(dict(enumerate(patients)), 16, per_patient=64, foreground=0.5)
        case "from_sequences":
            data = build(_rows(count))
        case "from_text":
            data = build(folder / "texts.txt", _ids, tokenizer_key="ids", cache_dir=folder)
        case "from_source":
            data = build(peers.Blanks(count))
        case _:
            data = build(lambda: map(peers.Blanks(count).__getitem__, range(count)))
    return data.dataset()


def _rows(count: int) -> Iterator[list[int]]:
    return itertools.islice(itertools.cycle(corpora.synthetic(1000, 0)[0]), count)


def _ids(text: str) -> list[int]:
    return list(map(int, text.split(",")))


def _parse(record: tf.Tensor) -> dict[str, Any]:
    fields = tf.io.parse_single_example(record, {"x": tf.io.FixedLenFeature((), tf.string)})
    return {"x": tf.reshape(tf.io.decode_raw(fields["x"], tf.uint8), (64, 64))}
