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
WIDTH = 512


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` holds ag_news/test.csv."""
    count, rounds = (300, 1) if quick else (50_000, 3)
    rows, _ = corpora.news(work, data)
    report = Report(
        "packing",
        f"{count:,} {'items of AG News' if data else 'synthetic texts'}, repeated, in rows of "
        f"{WIDTH}, {ROWS} rows a batch, {rounds} rounds",
    )
    rates, shares = measure.medians_of_figures(_ways(rows, count, WIDTH), rounds)
    report.compare("Packing", "Texts/s", rates)
    report.add("Packing", "% padding", shares)
    ours, theirs = rates.values()
    report.at_least(5, "tfpipe ÷ Grain", ours / theirs)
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

    ways = {"tfpipe": ours, f"Grain's first fit, {BINS:,} bins": theirs}
    return {name: partial(rate_and_padding, way) for name, way in ways.items()}
