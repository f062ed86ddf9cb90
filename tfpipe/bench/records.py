"""X-rays from TFRecords, without steps: tfpipe beside DALI and hand-tuned tf.data."""

from functools import partial
from pathlib import Path

from tfpipe import chexnet
from tfpipe.bench import jobs, measure, record_peers, xrays
from tfpipe.bench.record_peers import SIZE
from tfpipe.bench.report import Report
from tfpipe.bench.xrays import BATCH

_SHARDS = 8
_OURS = "tfpipe"
_DALI = "NVIDIA DALI"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """All its data is synthetic: once images are converted, their content costs nothing."""
    count, seconds, rounds = (128, 0.05, 1) if quick else (4096, 1.5, 5)
    folder = xrays.converted(work, None, count, _SHARDS)
    shards = xrays.shards_of(folder)
    report = Report(
        "records",
        f"{count:,} images of {SIZE} px, batch {BATCH}, {rounds} rounds of {seconds:g} s",
    )
    rate = partial(measure.rate_of, batch=BATCH, seconds=seconds)
    trial = partial(rate, seconds=seconds / 2)
    tried = 1 if quick else None  # of a peer's settings

    ours = chexnet.load(folder, global_batch_size=BATCH)
    tuned = partial(record_peers.hand_tuned, shards, BATCH)
    settings = record_peers.hand_tuned_settings(2, _SHARDS)[:tried]
    best = measure.fastest(partial(trial, tuned), settings)
    tuned_name = record_peers.hand_tuned_name(*best)
    ways = {
        _OURS: partial(rate, ours.dataset),
        "tfpipe, `batches()`": partial(rate, ours.batches, None),
        tuned_name: partial(rate, tuned, *best),
    }
    with measure.fresh_process() as call:
        if jobs.is_installed("nvidia.dali"):
            indexes = record_peers.dali_indexes(shards, work)
            dali = partial(record_peers.dali, shards, indexes, BATCH)
            setting = measure.fastest(
                partial(call, trial, dali), record_peers.DALI_SETTINGS[:tried]
            )
            ways[_DALI] = partial(call, rate, dali, *setting)
        rates = measure.medians(ways, rounds)
    report.compare("From the page cache", "Images/s", rates)
    report.at_least(2, "tfpipe ÷ hand-tuned tf.data", rates[_OURS] / rates[tuned_name])
    if _DALI in rates:
        report.at_least(1, "tfpipe ÷ DALI", rates[_OURS] / rates[_DALI])
    return report
