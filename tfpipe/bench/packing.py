"""Packed text: its padding, and its speed beside Grain's packing."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import tfpipe
from tfpipe.bench import corpora, measure
from tfpipe.bench.report import Report
from tfpipe.errors import import_extra

ROWS = 8
BINS = 1024
WIDTHS = {"BANKING77": 128, "AG News": 512, "Synthetic": 128}


def run(work: Path, data: Path | None, quick: bool) -> Report:
    count, rounds = (300, 1) if quick else (1_000_000, 3)
    named, _ = corpora.load(work, data, quick)
    report = Report(
        "packing",
        f"{'multilingual BERT pieces' if data else 'synthetic texts'}, {ROWS} rows a batch, "
        f"{rounds} rounds",
    )
    for name, (rows, _) in named.items():
        packed = tfpipe.from_sequences(rows, pack=WIDTHS[name], global_batch_size=ROWS)
        places = sum(batch["padding_mask"][batch["valid"]].size for batch in packed.batches())
        share = 100 * (1 - packed.lengths.sum() / places)
        report.at_most(1, f"% padding on {name} at {WIDTHS[name]}", share)
        report.at_most(1, f"Shapes on {name}", len(packed.shapes))

    name, (rows, _) = list(named.items())[-1]
    rates, shares = measure.medians_of_figures(_ways(rows, count, WIDTHS[name]), rounds)
    table = f"{count:,} texts of {name}, at {WIDTHS[name]}"
    report.add(table, "Texts/s", rates)
    report.add(table, "% padding", shares)
    ours, theirs = rates.values()
    our_share, their_share = shares.values()
    report.at_least(5, "`pack` ÷ Grain", ours / theirs)
    report.at_most(1, "Its padding ÷ Grain's", our_share / their_share)
    return report


def _ways(
    rows: list[list[int]], count: int, width: int
) -> dict[str, Callable[[], tuple[float, float]]]:
    """From texts in memory to an epoch's shuffled batches of ids, segments and positions."""
    picks = np.random.default_rng(0).integers(len(rows), size=count).tolist()
    texts = [rows[n] for n in picks]
    tokens = sum(len(rows[n]) for n in picks)
    arrays = [{"ids": np.array(row, np.int32)} for row in rows]
    grain = import_extra("grain", "bench")

    def ours() -> int:
        data = tfpipe.from_sequences(texts, pack=width, global_batch_size=ROWS)
        return sum(int(batch["valid"].sum()) for batch in data.batches())

    def theirs() -> int:
        source = grain.MapDataset.source([arrays[n] for n in picks]).shuffle(0)
        stream = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        packed = grain.experimental.FirstFitPackIterDataset(
            stream, length_struct={"ids": width}, num_packing_bins=BINS
        )
        return sum(len(batch["ids"]) for batch in packed.batch(ROWS))

    def rate_and_padding(pack: Callable[[], int]) -> tuple[float, float]:
        start = time.perf_counter()
        places = pack() * width
        return count / (time.perf_counter() - start), 100 * (1 - tokens / places)

    ways = {"`pack`": ours, f"Grain's first fit, {BINS:,} bins": theirs}
    return {name: partial(rate_and_padding, way) for name, way in ways.items()}
