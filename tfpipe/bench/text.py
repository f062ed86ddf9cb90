"""Length-bucketed text beside tf.data's buckets: its padding, and a small Transformer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe import timing
from tfpipe.bench import corpora, measure
from tfpipe.bench.corpora import BATCH, Texts
from tfpipe.bench.report import Report

_OURS = "tfpipe, `buckets=16`"
_STOCK = "`bucket_by_sequence_length`"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` holds banking77/train.csv."""
    seconds, rounds = (0.05, 1) if quick else (1.0, 3)
    texts = corpora.queries(work, data, quick)
    report = Report(
        "text",
        f"{len(texts[1]):,} {'queries of BANKING77' if data else 'synthetic texts'}, "
        f"batch {BATCH}, {rounds} rounds",
    )
    ours = _for_keras(tfpipe.from_sequences(*texts, global_batch_size=BATCH))
    lengths = list(map(len, texts[0]))
    stock = _stock_buckets(texts, np.quantile(lengths, np.arange(1, 16) / 16))

    streams = {_OURS: ours.dataset(), _STOCK: stock.repeat()}
    ways = {name: partial(timing.rate, stream, BATCH, seconds) for name, stream in streams.items()}
    rates = measure.medians(ways, rounds)
    report.compare("Input alone", "Texts/s", rates)
    padding = {_OURS: _padding(ours.epoch(0)), _STOCK: _padding(stock)}
    report.add("Input alone", "% padding", padding)
    report.at_least(5, f"Input alone: tfpipe ÷ {_STOCK}", rates[_OURS] / rates[_STOCK])

    rates = measure.medians(_epochs(texts, 1 if quick else 2), rounds)
    report.compare("Training", "Texts/s", rates)
    report.at_least(1, f"Training: tfpipe ÷ {_STOCK}", rates[_OURS] / rates[_STOCK])
    return report


def _for_keras(data: tfpipe.Pipeline) -> tfpipe.Pipeline:
    return data.supervised(["token_ids", "padding_mask"], "label")


def _stock_buckets(texts: Texts, widths: Any) -> tf.data.Dataset:
    """One epoch, from dense rows in a cache: the fastest source that stock tf.data has."""

    def fields(ids: tf.Tensor, label: tf.Tensor, length: tf.Tensor) -> Any:
        mask = tf.sequence_mask(length, tf.shape(ids)[1])
        return {"token_ids": ids, "padding_mask": mask}, label, tf.ones_like(label, tf.float32)

    lengths = np.array(list(map(len, texts[0])))
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(texts[0], dtype=np.int32), lengths)
    rows = tf.data.Dataset.from_tensor_slices((ragged, texts[1], lengths)).map(lambda *row: row)
    rows = rows.cache().shuffle(len(lengths), 0)
    cuts = (np.unique(np.asarray(widths, int)) + 1).tolist()
    batches = rows.bucket_by_sequence_length(
        lambda ids, label, length: tf.cast(length, tf.int32), cuts, [BATCH] * (len(cuts) + 1)
    )
    return batches.map(fields).prefetch(tf.data.AUTOTUNE)


def _padding(epoch: tf.data.Dataset) -> float:
    """In percent."""
    steps = list(epoch.as_numpy_iterator())
    tokens = sum(x["padding_mask"][weight > 0].sum() for x, _, weight in steps)
    return 100 * (1 - tokens / sum(x["padding_mask"].size for x, _, _ in steps))


def _epochs(texts: Texts, depth: int) -> dict[str, Callable[[], float]]:
    """Each way trains an epoch, and gives its rate. The peer gets our cuts, which pad least."""
    # Only the pieces that occur get an embedding: updating one for each id would be most of a step.
    pieces = {piece: n for n, piece in enumerate(np.unique(np.concatenate(texts[0])).tolist(), 1)}
    texts = [[pieces[piece] for piece in row] for row in texts[0]], texts[1]
    model = _encoder(len(pieces) + 1, max(texts[1]) + 1, depth)
    model.compile("adam", "sparse_categorical_crossentropy")

    def rate(epoch: tf.data.Dataset) -> float:
        return len(texts[1]) / timing.timed(partial(model.fit, epoch, verbose=0, shuffle=False))

    ours = tfpipe.from_sequences(*texts, global_batch_size=BATCH)
    stock = _stock_buckets(texts, [shape[1] for shape in ours.shapes])
    ways = {_OURS: partial(rate, _for_keras(ours).epoch(0)), _STOCK: partial(rate, stock)}
    for way in ways.values():
        way()  # traces the step
    return dict(ways)


def _encoder(pieces: int, classes: int, depth: int, width: int = 64) -> keras.Model:
    layers = keras.layers
    ids = keras.Input((None,), dtype="int32", name="token_ids")
    mask = keras.Input((None,), dtype="bool", name="padding_mask")
    place = keras.ops.cumsum(keras.ops.cast(mask, "int32"), axis=1)
    attends = keras.ops.expand_dims(mask, 1)
    x = layers.Embedding(pieces, width)(ids) + layers.Embedding(512, width)(place)
    for _ in range(depth):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, width // 4)(y, y, attention_mask=attends)
        x += layers.Dense(width)(layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x)))
    x = layers.LayerNormalization()(x)
    x = layers.GlobalAveragePooling1D()(x, mask=mask)
    scores = layers.Dense(classes, "softmax")(layers.Dropout(0.2)(x))
    return keras.Model({"token_ids": ids, "padding_mask": mask}, scores)
