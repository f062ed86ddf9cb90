"""Length-bucketed text, beside the usual ways to pad."""

from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.bench import measure
from tfpipe.bench.measure import Report, Target
from tfpipe.text.pipeline import TextPipeline

BATCH = 32
TOKENIZER = "google-bert/bert-base-multilingual-cased"
LONGEST, RANDOM, NOISY = "padded to the longest", "random batches", "noisy sort"
STOCK, OURS = "`bucket_by_sequence_length`", "`buckets=16`"
Texts = tuple[list[list[int]], list[int]]


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` holds banking77/train.csv, banking77/test.csv and ag_news/test.csv."""
    if data:
        load = partial(
            tfpipe.from_text, tokenizer=TOKENIZER, global_batch_size=BATCH, cache_dir=work
        )
        first = load(data / "banking77/train.csv")
        train, test = (
            _lists(first),
            _lists(load(data / "banking77/test.csv", classes=first.classes)),
        )
        news = _lists(load(data / "ag_news/test.csv", text=(1, 2), label=0, header=False))
        corpora = {"BANKING77": train, "AG News": news}
    else:
        train, test = (
            _synthetic(count, count) for count in ((96, 40) if quick else (10_000, 3000))
        )
        corpora = {"Synthetic": train}
    report = Report("text", f"batch {BATCH}, {'multilingual BERT pieces' if data else 'synthetic'}")

    for name, texts in corpora.items():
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

    many = _synthetic(10_000, 1)[0] * (1 if quick else 100)
    plan = partial(
        measure.timed, lambda: tfpipe.from_sequences(many, global_batch_size=BATCH).shapes
    )
    (planning,) = measure.medians({"plan": plan}, int(rounds)).values()
    report.targets.append(Target("Seconds to store and plan a million", planning, 2, at_most=True))


def _training(report: Report, train: Texts, test: Texts, quick: bool) -> None:
    # Only the pieces that occur get an embedding: updating one for each id would be most of a step.
    pieces = {piece: n for n, piece in enumerate(np.unique(np.concatenate(train[0])).tolist(), 1)}
    train, test = (([[pieces.get(p, 0) for p in row] for row in x], y) for x, y in (train, test))

    def trained(way: str, seed: int, epochs: int, xla: bool = False) -> tuple[Any, list[float]]:
        keras.utils.set_random_seed(seed)
        model = _encoder(len(pieces) + 1, max(train[1]) + 1, depth=1 if quick else 2)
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


def _encoder(pieces: int, classes: int, depth: int, width: int = 64) -> keras.Model:
    layers, ops = keras.layers, keras.ops
    ids, mask = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="bool")
    place = ops.cumsum(ops.cast(mask, "int32"), axis=1)
    x = layers.Embedding(pieces, width)(ids) + layers.Embedding(512, width)(place)
    for _ in range(depth):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, width // 4)(y, y, attention_mask=ops.expand_dims(mask, 1))
        x += layers.Dense(width)(layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x)))
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x), mask=mask)
    scores = layers.Dense(classes, "softmax")(layers.Dropout(0.2)(x))
    return keras.Model({"token_ids": ids, "padding_mask": mask}, scores)


def _ours(texts: Texts, seed: int, buckets: Any = 16) -> tfpipe.Pipeline:
    data = tfpipe.from_sequences(*texts, buckets, global_batch_size=BATCH, seed=seed)
    return data.supervised(["token_ids", "padding_mask"], "label")


def _ways(texts: Texts, seed: int) -> dict[str, tf.data.Dataset]:
    """One epoch of each, as Keras takes it."""
    lengths = np.array(list(map(len, texts[0])))
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(texts[0], dtype=np.int32), lengths)
    # Cached as dense rows, which is the fastest source that stock tf.data has.
    rows = tf.data.Dataset.from_tensor_slices((ragged, texts[1], lengths)).map(lambda *row: row)
    rows = rows.cache().shuffle(len(lengths), seed)
    cuts = np.unique(np.quantile(lengths, np.arange(1, 16) / 16).astype(int) + 1).tolist()

    def size(ids: tf.Tensor, label: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        return tf.cast(length, tf.int32)

    def for_keras(ids: tf.Tensor, label: tf.Tensor, length: tf.Tensor) -> Any:
        mask = tf.sequence_mask(length, tf.shape(ids)[1])
        return {"token_ids": ids, "padding_mask": mask}, label, tf.ones_like(label, tf.float32)

    def finished(batches: tf.data.Dataset) -> tf.data.Dataset:
        return batches.map(for_keras).prefetch(tf.data.AUTOTUNE)

    return {
        LONGEST: finished(rows.padded_batch(BATCH, ([lengths.max()], [], []))),
        RANDOM: finished(rows.padded_batch(BATCH)),
        NOISY: _ours(texts, seed, None).epoch(0),
        STOCK: finished(rows.bucket_by_sequence_length(size, cuts, [BATCH] * (len(cuts) + 1))),
        OURS: _ours(texts, seed).epoch(0),
    }


def _lists(data: TextPipeline) -> Texts:
    x = ["token_ids", "label"]
    rows = tfpipe.predict(lambda batch: batch, data, x=x)
    ids = [row[:n].tolist() for row, n in zip(rows["token_ids"], data.lengths, strict=True)]
    return ids, rows["label"].tolist()


def _synthetic(count: int, seed: int) -> Texts:
    """Log-normal lengths. About a third of the tokens tell the class."""
    random = np.random.default_rng(seed)
    labels = random.integers(20, size=count).tolist()
    lengths = np.clip(random.lognormal(2.65, 0.45, count), 3, 98).astype(int)
    rows = [random.integers(2000, size=length) for length in lengths]
    pairs = zip(rows, labels, strict=True)
    return [np.where(r % 3, r, label * 100 + r % 100).tolist() for r, label in pairs], labels
