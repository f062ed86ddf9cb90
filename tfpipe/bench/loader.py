"""What PyTorch's loader costs over `batches()`, on augmented X-rays."""

from functools import partial
from pathlib import Path

from tfpipe import chexnet
from tfpipe.bench import measure, xrays
from tfpipe.bench.report import Report
from tfpipe.bench.xrays import BATCH, SIZE
from tfpipe.timing import rate
from tfpipe.torch import Loader

_WARM_UP = 40  # batches, after which reading ahead has its full depth


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` is a folder of PNG images."""
    count, seconds, rounds = (128, 0.05, 1) if quick else (4400, 2.0, 9)
    converted, _ = xrays.converted(work, data, count, quick)
    images = chexnet.load(converted, global_batch_size=BATCH)
    images = images.transform(*chexnet.augmentations("all"))
    report = Report(
        "loader",
        f"{images.num_examples:,} {'real' if data else 'synthetic'} images at {SIZE} px, "
        f"`--augment all`, batch {BATCH}, {rounds} rounds of {seconds:g} s",
    )
    speed = partial(rate, batch_size=BATCH, seconds=seconds, warm_up=2 if quick else _WARM_UP)
    ways = {
        "`Loader`": lambda: speed(Loader(images, epochs=10**6)),
        "`batches()`": lambda: speed(images.batches(None)),
    }
    rates = measure.medians(ways, rounds)
    report.add("Way", "Images/s", rates)
    report.at_least(0.95, "`Loader` ÷ `batches()`", rates["`Loader`"] / rates["`batches()`"])
    return report
