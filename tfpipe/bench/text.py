"""Length-bucketed text beside the usual ways to pad: its input alone, and a small Transformer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe import timing
from tfpipe.bench import corpora, measure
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
    _training(report, train, test, quick)
    return report


def _padding(report: Report, name: str, texts: Texts) -> None:
    shares = {}
    shapes = {}
    for way in (OURS, NOISY, STOCK, RANDOM, LONGEST):
        steps = list(corpora.epoch(way, texts, 0).as_numpy_iterator())
        tokens = sum(x["padding_mask"][weight > 0].sum() for x, _, weight in steps)
        cells = [x["padding_mask"].shape for x, _, _ in steps]
        shares[way] = 100 * (1 - tokens / sum(map(np.prod, cells)))
        shapes[way] = len(set(cells))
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
    timings = {way: partial(timing.rate, data, BATCH, seconds) for way, data in ways.items()}
    rates = measure.medians(timings, rounds)
    report.add("Input alone", "Texts/s", rates)
    report.at_least(5, f"Input alone ÷ {STOCK}", rates[OURS] / rates[STOCK])

    many = corpora.synthetic(10_000, 1)[0] * (1 if quick else 100)
    planning = Result.of(
        timing.timed(lambda: tfpipe.from_sequences(many, global_batch_size=BATCH).shapes)
        for _ in range(rounds)
    )
    report.at_most(2, f"Seconds to store and plan {len(many):,} texts", planning)


def _training(report: Report, train: Texts, test: Texts, quick: bool) -> None:
    # Only the pieces that occur get an embedding: updating one for each id would be most of a step.
    pieces = {piece: n for n, piece in enumerate(np.unique(np.concatenate(train[0])).tolist(), 1)}
    train, test = (([[pieces.get(p, 0) for p in row] for row in x], y) for x, y in (train, test))

    def model(seed: int, packed: bool = False, xla: bool = False) -> keras.Model:
        keras.utils.set_random_seed(seed)
        made = _encoder(len(pieces) + 1, max(train[1]) + 1, 1 if quick else 2, packed)
        made.compile("adam", "sparse_categorical_crossentropy", jit_compile=xla)
        return made

    _epochs(report, model, train, quick)
    if not quick:
        _accuracy(report, model, train, test)


def _epochs(report: Report, model: Callable[..., keras.Model], train: Texts, quick: bool) -> None:
    """All ways take about as many steps. The peer gets the cuts that pad least, which are ours."""
    bucketed = tfpipe.from_sequences(*train, global_batch_size=BATCH)
    width = -(-int(bucketed.lengths.max()) // 8) * 8
    rows = round(BATCH * bucketed.lengths.mean() / width)
    packed = tfpipe.from_sequences(*train, pack=width, global_batch_size=rows)
    pack = f"`pack={width}`, {rows} rows"

    def epoch(way: str, xla: bool) -> Callable[[], float]:
        network = model(0, way == pack, xla)
        if way == pack:
            data = packed.supervised(list(network.input), "label").epoch(0)
        elif way == STOCK:
            widths = [shape[1] for shape in bucketed.shapes]
            data = corpora.stock_buckets(train, 0, widths, to_width=xla)
        else:
            data = corpora.epoch(way, train, 0)
        return partial(timing.timed, partial(network.fit, data, verbose=0, shuffle=False))

    table = "Seconds an epoch"
    ways = {}
    titles = {}
    for way in (OURS, pack, STOCK, LONGEST):
        modes = {xla: epoch(way, xla) for xla in ((False,) if quick else (False, True))}
        firsts = {xla: timing() for xla, timing in modes.items()}
        _, xla = min((timing(), xla) for xla, timing in modes.items())
        ways[way] = modes[xla]
        titles[way] = f"{way} (warm, {'with' if xla else 'without'} XLA)"
        for xla, seconds in firsts.items():
            report.add(table, f"The first{', with XLA' * xla}", {titles[way]: seconds})
    warm = measure.medians(ways, 1 if quick else 5)
    report.add(table, "Warm", {titles[way]: seconds for way, seconds in warm.items()})
    best = min(warm[OURS], warm[pack])
    report.at_least(1.25, f"Warm epoch: {STOCK} ÷ our best", warm[STOCK] / best)
    report.at_least(3, "Warm epoch: padded to the longest ÷ our best", warm[LONGEST] / best)


def _accuracy(report: Report, model: Callable[..., keras.Model], train: Texts, test: Texts) -> None:
    held_out = tfpipe.from_sequences(test[0], global_batch_size=BATCH)

    def accuracy(way: str, seed: int) -> float:
        network = model(seed)
        for epoch in range(3):
            network.fit(corpora.epoch(way, train, 100 * seed + epoch), verbose=0, shuffle=False)
        return 100 * float(np.mean(tfpipe.predict(network, held_out).argmax(1) == test[1]))

    accuracies = {
        way: Result.of(accuracy(way, seed) for seed in range(3)) for way in (OURS, RANDOM)
    }
    report.add("After 3 epochs, 3 seeds", "% accuracy", accuracies)
    gap = abs(float(np.mean(accuracies[RANDOM].rounds) - np.mean(accuracies[OURS].rounds)))
    report.at_most(1, "Points of mean accuracy from random batches", gap)


def _encoder(pieces: int, classes: int, depth: int, packed: bool, width: int = 64) -> keras.Model:
    layers = keras.layers
    ops = keras.ops
    if packed:
        names = ["sequence_ids", "positions", "slot_ids"]
    else:
        names = ["padding_mask"]
    given = {
        name: keras.Input((None,), dtype="bool" if name == "padding_mask" else "int32", name=name)
        for name in ("token_ids", *names)
    }
    if packed:
        place = given["positions"]
        attends = tfpipe.text.attention_mask(given["sequence_ids"])
    else:
        mask = given["padding_mask"]
        place = ops.cumsum(ops.cast(mask, "int32"), axis=1)
        attends = ops.expand_dims(mask, 1)
    x = layers.Embedding(pieces, width)(given["token_ids"]) + layers.Embedding(512, width)(place)
    for _ in range(depth):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, width // 4)(y, y, attention_mask=attends)
        x += layers.Dense(width)(layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x)))
    x = layers.LayerNormalization()(x)
    if packed:
        x = tfpipe.text.pool(x, given["sequence_ids"], given["slot_ids"])
    else:
        x = layers.GlobalAveragePooling1D()(x, mask=mask)
    return keras.Model(given, layers.Dense(classes, "softmax")(layers.Dropout(0.2)(x)))
