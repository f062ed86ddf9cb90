"""Length-bucketed text, beside the usual ways to pad."""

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

LONGEST, RANDOM, NOISY = "padded to the longest", "random batches", "noisy sort"
STOCK, OURS = "`bucket_by_sequence_length`", "`buckets=16`"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    named, test = corpora.load(work, data, quick)
    train = next(iter(named.values()))
    report = Report("text", f"batch {BATCH}, {'multilingual BERT pieces' if data else 'synthetic'}")

    for name, texts in named.items():
        for way, batches in _ways(texts, 0).items():
            steps = list(batches.as_numpy_iterator())
            masks = [x["padding_mask"][weight > 0] for x, _, weight in steps]
            cells = [x["padding_mask"].shape for x, _, _ in steps]
            share = 100 * (1 - sum(m.sum() for m in masks) / sum(map(np.prod, cells)))
            report.add({f"{name}, {way}: {len(set(cells))} shapes": share}, "% padding")
            if way == OURS:
                report.targets.append(Target(f"% padding on {name}", share, 5.5, at_most=True))
                report.targets.append(
                    Target(f"Shapes on {name}", len(set(cells)), 16, at_most=True)
                )

    _input(report, train, quick)
    _training(report, train, test, quick)
    return report


def _input(report: Report, train: Texts, quick: bool) -> None:
    ours, seconds, rounds = _ours(train, 0).dataset(), *((0.05, 1) if quick else (2.0, 5))
    ways = {STOCK: _ways(train, 0)[STOCK].repeat(), OURS: ours}
    ways["the ceiling: one batch, repeated"] = tf.data.Dataset.from_tensors(
        next(iter(ours))
    ).repeat()
    timings = {way: partial(measure.rate, data, BATCH, seconds) for way, data in ways.items()}
    rates = measure.medians(timings, int(rounds))
    report.add({f"Input alone, {way}": rate for way, rate in rates.items()}, "texts/s")
    report.targets.append(Target(f"Input alone ÷ {STOCK}", rates[OURS] / rates[STOCK], 5))

    many = corpora.synthetic(10_000, 1)[0] * (1 if quick else 100)
    plan = partial(
        measure.timed, lambda: tfpipe.from_sequences(many, global_batch_size=BATCH).shapes
    )
    (planning,) = measure.medians({"plan": plan}, int(rounds)).values()
    report.targets.append(Target("Seconds to store and plan a million", planning, 2, at_most=True))


def _training(report: Report, train: Texts, test: Texts, quick: bool) -> None:
    pieces, train, test = corpora.renumbered(train, test)

    def trained(way: str, seed: int, epochs: int, xla: bool = False) -> tuple[Any, list[float]]:
        keras.utils.set_random_seed(seed)
        model = corpora.encoder(pieces, max(train[1]) + 1, depth=1 if quick else 2)
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=xla)
        fit = partial(model.fit, verbose=0, shuffle=False)
        data = (_ways(train, 100 * seed + epoch)[way] for epoch in range(epochs))
        return model, [measure.timed(partial(fit, batches)) for batches in data]

    warm = {}
    runs = [(LONGEST, False), (OURS, False)]
    if not quick:
        runs += [(LONGEST, True), (OURS, True)]
    for way, xla in runs:
        first, warm[way, xla] = trained(way, 0, 2, xla)[1]
        title = f"Warm epoch{' with XLA' * xla}, {way} (the first: {first:.1f})"
        report.add({title: warm[way, xla]}, "s")
    fastest = {w: min(t for (way, _), t in warm.items() if way == w) for w in (LONGEST, OURS)}
    report.targets.append(
        Target(f"Warm epoch: {LONGEST} ÷ ours", fastest[LONGEST] / fastest[OURS], 3)
    )
    if quick:
        return

    held_out = tfpipe.from_sequences(test[0], global_batch_size=BATCH)
    accuracy = {}
    for way in (RANDOM, OURS):
        found = [tfpipe.predict(trained(way, seed, 3)[0], held_out).argmax(1) for seed in range(3)]
        accuracy[way] = 100 * float(np.mean(np.equal(found, test[1])))
        report.add({f"Accuracy after 3 epochs, mean of 3 seeds, {way}": accuracy[way]}, "%")
    gap = abs(accuracy[RANDOM] - accuracy[OURS])
    report.targets.append(Target("Points of accuracy from random batches", gap, 1, at_most=True))


def _ours(texts: Texts, seed: int, buckets: Any = 16) -> tfpipe.Pipeline:
    data = tfpipe.from_sequences(*texts, buckets, global_batch_size=BATCH, seed=seed)
    return data.supervised(["token_ids", "padding_mask"], "label")


def _ways(texts: Texts, seed: int) -> dict[str, tf.data.Dataset]:
    """One epoch of each, as Keras takes it."""
    lengths, rows = list(map(len, texts[0])), corpora.stock_rows(texts, seed)
    cuts = np.quantile(lengths, np.arange(1, 16) / 16).astype(int)
    return {
        LONGEST: corpora.for_keras(rows.padded_batch(BATCH, ([max(lengths)], [], []))),
        RANDOM: corpora.for_keras(rows.padded_batch(BATCH)),
        NOISY: _ours(texts, seed, None).epoch(0),
        STOCK: corpora.for_keras(corpora.stock_buckets(rows, cuts)),
        OURS: _ours(texts, seed).epoch(0),
    }
