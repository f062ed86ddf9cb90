"""Packed text: its padding, its speed beside Grain's packing, and a training epoch."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.bench import corpora, measure
from tfpipe.bench.corpora import BATCH, Texts
from tfpipe.bench.measure import Report, Target
from tfpipe.errors import import_extra

ROWS = 8
WIDTHS = {"BANKING77": 128, "AG News": 512, "Synthetic": 128}
STOCK = "`bucket_by_sequence_length`"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    named, test = corpora.load(work, data, quick)
    report = Report("packing", "multilingual BERT pieces" if data else "synthetic")
    for name, (rows, _) in named.items():
        packed = tfpipe.from_sequences(rows, pack=WIDTHS[name], global_batch_size=ROWS)
        places = sum(batch["padding_mask"][batch["valid"]].size for batch in packed.batches())
        share = 100 * (1 - packed.lengths.sum() / places)
        report.targets += [
            Target(f"% padding on {name} at {WIDTHS[name]}", share, 1, at_most=True),
            Target(f"Shapes on {name}", len(packed.shapes), 1, at_most=True),
        ]
    name, (rows, _) = list(named.items())[-1]
    _packing(report, rows, WIDTHS[name], quick)
    _training(report, next(iter(named.values())), test, quick)
    return report


def _packing(report: Report, rows: list[list[int]], width: int, quick: bool) -> None:
    """From texts in memory to an epoch's shuffled batches of ids, segments and positions."""
    count = 300 if quick else 1_000_000
    picks = np.random.default_rng(0).integers(len(rows), size=count).tolist()
    texts, tokens = [rows[n] for n in picks], sum(len(rows[n]) for n in picks)
    arrays = [{"ids": np.array(row, np.int32)} for row in rows]
    grain = import_extra("grain", "bench")
    padding = {}

    def ours() -> int:
        data = tfpipe.from_sequences(texts, pack=width, global_batch_size=ROWS)
        return sum(int(batch["valid"].sum()) for batch in data.batches())

    def theirs(bins: int) -> int:
        source = grain.MapDataset.source([arrays[n] for n in picks]).shuffle(0)
        stream = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        packed = grain.experimental.FirstFitPackIterDataset(
            stream, length_struct={"ids": width}, num_packing_bins=bins
        )
        return sum(len(batch["ids"]) for batch in packed.batch(ROWS))

    def rate(way: str, work: Callable[[], int]) -> float:
        start = time.perf_counter()
        padding[way] = 100 * (1 - tokens / (work() * width))
        return count / (time.perf_counter() - start)

    ways = {f"Grain's first fit, {bins:,} bins": partial(theirs, bins) for bins in (128, 4096)}
    ways["`pack`"] = partial(ours)
    rates = measure.medians({k: partial(rate, k, w) for k, w in ways.items()}, 1 if quick else 3)
    report.add({f"{way}: {padding[way]:.2f}% padding": r for way, r in rates.items()}, "texts/s")
    own, own_padding = rates.pop("`pack`"), padding.pop("`pack`")
    report.targets += [
        Target(f"Packing {count:,} texts ÷ Grain's fastest", own / max(rates.values()), 5),
        Target("Its padding ÷ Grain's least", own_padding / min(padding.values()), 1, at_most=True),
    ]


def _training(report: Report, train: Texts, test: Texts, quick: bool) -> None:
    """All ways take about as many steps. The peer gets the cuts that pad least, which are ours."""
    pieces, train, _ = corpora.renumbered(train, test)
    bucketed = tfpipe.from_sequences(*train, global_batch_size=BATCH)
    width = -(-int(bucketed.lengths.max()) // 8) * 8
    rows = round(BATCH * bucketed.lengths.mean() / width)
    packed = tfpipe.from_sequences(*train, pack=width, global_batch_size=rows)

    def stock(xla: bool, inputs: list[str]) -> tf.data.Dataset:
        widths = [shape[1] for shape in bucketed.shapes]
        return corpora.for_keras(corpora.stock_buckets(corpora.stock_rows(train, 0), widths, xla))

    def ours(data: tfpipe.Pipeline, inputs: list[str]) -> tf.data.Dataset:
        return data.supervised(inputs, "label").epoch(0)

    epochs: dict[tuple[str, str], Any] = {}
    first = {}
    for xla in (False,) if quick else (False, True):
        ways = {STOCK: partial(stock, xla), "`buckets=16`": partial(ours, bucketed)}
        ways[f"`pack={width}`, {rows} rows"] = partial(ours, packed)
        for way, make in ways.items():
            keras.utils.set_random_seed(0)
            model = corpora.encoder(pieces, max(train[1]) + 1, 2 - quick, "pack" in way)
            model.compile("adam", "sparse_categorical_crossentropy", jit_compile=xla)
            fit = partial(model.fit, make(list(model.input)), verbose=0, shuffle=False)
            key = way, " with XLA" * xla
            first[key], epochs[key] = measure.timed(fit), partial(measure.timed, fit)
    warm = measure.medians(epochs, 1 if quick else 5)
    for (way, mode), seconds in warm.items():
        report.add({f"Warm epoch{mode}, {way} (the first: {first[way, mode]:.1f})": seconds}, "s")
    theirs, own = (min(t for k, t in warm.items() if (k[0] == STOCK) == peer) for peer in (1, 0))
    report.targets.append(Target(f"Warm epoch: {STOCK} ÷ our best", theirs / own, 1.25))
