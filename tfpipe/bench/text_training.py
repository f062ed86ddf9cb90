"""Training a small Transformer: the time of an epoch and the accuracy, by how texts are batched."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np

import tfpipe
from tfpipe.bench import corpora, measure
from tfpipe.bench.corpora import BATCH, LONGEST, OURS, RANDOM, STOCK, Texts
from tfpipe.bench.report import Report, Result


def add_to(report: Report, train: Texts, test: Texts, quick: bool) -> None:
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
        return partial(measure.timed, partial(network.fit, data, verbose=0, shuffle=False))

    table, ways, titles = "Seconds an epoch", {}, {}
    for way in (OURS, pack, STOCK, LONGEST):
        modes = {xla: epoch(way, xla) for xla in ((False,) if quick else (False, True))}
        firsts = {xla: timing() for xla, timing in modes.items()}
        _, xla = min((timing(), xla) for xla, timing in modes.items())
        ways[way], titles[way] = modes[xla], f"{way} (warm, {'with' if xla else 'without'} XLA)"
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

    found = {way: Result.of(accuracy(way, seed) for seed in range(3)) for way in (OURS, RANDOM)}
    report.add("After 3 epochs, 3 seeds", "% accuracy", found)
    gap = abs(float(np.mean(found[RANDOM].rounds) - np.mean(found[OURS].rounds)))
    report.at_most(1, "Points of mean accuracy from random batches", gap)


def _encoder(pieces: int, classes: int, depth: int, packed: bool, width: int = 64) -> keras.Model:
    layers, ops = keras.layers, keras.ops
    names = ["sequence_ids", "positions", "slot_ids"] if packed else ["padding_mask"]
    given = {
        name: keras.Input((None,), dtype="bool" if name == "padding_mask" else "int32", name=name)
        for name in ("token_ids", *names)
    }
    if packed:
        place, attends = given["positions"], tfpipe.text.attention_mask(given["sequence_ids"])
    else:
        mask = given["padding_mask"]
        place, attends = ops.cumsum(ops.cast(mask, "int32"), axis=1), ops.expand_dims(mask, 1)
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
