"""Length-bucketed text, beside the usual ways to pad."""

from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.bench import corpora, measure, text_training
from tfpipe.bench.corpora import BATCH, LONGEST, NOISY, OURS, RANDOM, STOCK, Texts
from tfpipe.bench.report import Report, Result
from tfpipe.feed import tf_private
from tfpipe.feed.datasets import without_autotuning


def run(work: Path, data: Path | None, quick: bool) -> Report:
    named, test = corpora.load(work, data, quick)
    train = next(iter(named.values()))
    report = Report(
        "text",
        f"{'multilingual BERT pieces' if data else 'synthetic texts'}, batch {BATCH}, "
        f"{1 if quick else 5} rounds",
    )
    for name, texts in named.items():
        _padding(report, name, texts)
    _input(report, train, quick)
    text_training.add_to(report, train, test, quick)
    return report


def _padding(report: Report, name: str, texts: Texts) -> None:
    shares, shapes = {}, {}
    for way in (OURS, NOISY, STOCK, RANDOM, LONGEST):
        steps = list(corpora.epoch(way, texts, 0).as_numpy_iterator())
        tokens = sum(x["padding_mask"][weight > 0].sum() for x, _, weight in steps)
        cells = [x["padding_mask"].shape for x, _, _ in steps]
        shares[way], shapes[way] = 100 * (1 - tokens / sum(map(np.prod, cells))), len(set(cells))
    report.add("Padding", f"{name}, %", shares)
    report.add("Padding", f"{name}, shapes", shapes)
    report.at_most(5.5, f"% padding on {name}", shares[OURS])
    report.at_most(16, f"Shapes on {name}", shapes[OURS])


def _input(report: Report, train: Texts, quick: bool) -> None:
    seconds, rounds = (0.05, 1) if quick else (2.0, 5)
    ours = corpora.bucketed(train, 0).dataset()
    ready = tf.data.Dataset.from_tensors(next(iter(ours))).repeat()
    ways = {
        OURS: ours,
        STOCK: corpora.epoch(STOCK, train, 0).repeat(),
        "The ceiling: one batch, repeated": tf_private.with_fast_iterator(
            ready.with_options(without_autotuning())
        ),
    }
    timings = {way: partial(measure.rate, data, BATCH, seconds) for way, data in ways.items()}
    rates = measure.medians(timings, rounds)
    report.add("Input alone", "Texts/s", rates)
    report.at_least(5, f"Input alone ÷ {STOCK}", rates[OURS] / rates[STOCK])

    many = corpora.synthetic(10_000, 1)[0] * (1 if quick else 100)
    planning = Result.of(
        measure.timed(lambda: tfpipe.from_sequences(many, global_batch_size=BATCH).shapes)
        for _ in range(rounds)
    )
    report.at_most(2, f"Seconds to store and plan {len(many):,} texts", planning)
