"""The texts and the model that the benchmarks of text share."""

from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.text.pipeline import TextPipeline

BATCH = 32
TOKENIZER = "google-bert/bert-base-multilingual-cased"
Texts = tuple[list[list[int]], list[int]]


def load(work: Path, data: Path | None, quick: bool) -> tuple[dict[str, Texts], Texts]:
    """Corpora by name, and the first one's test set.

    `data` holds banking77/train.csv, banking77/test.csv and ag_news/test.csv.
    """
    if not data:
        train, test = (synthetic(count, count) for count in ((96, 40) if quick else (10_000, 3000)))
        return {"Synthetic": train}, test
    read = partial(tfpipe.from_text, tokenizer=TOKENIZER, global_batch_size=BATCH, cache_dir=work)
    first = read(data / "banking77/train.csv")
    news = read(data / "ag_news/test.csv", text=(1, 2), label=0, header=False)
    test = _lists(read(data / "banking77/test.csv", classes=first.classes))
    return {"BANKING77": _lists(first), "AG News": _lists(news)}, test


def _lists(data: TextPipeline) -> Texts:
    x = ["token_ids", "label"]
    rows = tfpipe.predict(lambda batch: batch, data, x=x)
    ids = [row[:n].tolist() for row, n in zip(rows["token_ids"], data.lengths, strict=True)]
    return ids, rows["label"].tolist()


def synthetic(count: int, seed: int) -> Texts:
    """Log-normal lengths. About a third of the tokens tell the class."""
    random = np.random.default_rng(seed)
    labels = random.integers(20, size=count).tolist()
    lengths = np.clip(random.lognormal(2.65, 0.45, count), 3, 98).astype(int)
    rows = [random.integers(2000, size=length) for length in lengths]
    pairs = zip(rows, labels, strict=True)
    return [np.where(r % 3, r, label * 100 + r % 100).tolist() for r, label in pairs], labels


def renumbered(train: Texts, test: Texts) -> tuple[int, Texts, Texts]:
    """Only the pieces that occur get an embedding: updating one for each id would be most of a
    step. Returns how many ids there are then."""
    pieces = {piece: n for n, piece in enumerate(np.unique(np.concatenate(train[0])).tolist(), 1)}
    train, test = (([[pieces.get(p, 0) for p in row] for row in x], y) for x, y in (train, test))
    return len(pieces) + 1, train, test


def encoder(
    pieces: int, classes: int, depth: int, packed: bool = False, width: int = 64
) -> keras.Model:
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


def stock_rows(texts: Texts, seed: int) -> tf.data.Dataset:
    """`(ids, label, length)`, cached as dense rows: the fastest source that stock tf.data has."""
    lengths = np.array(list(map(len, texts[0])))
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(texts[0], dtype=np.int32), lengths)
    rows = tf.data.Dataset.from_tensor_slices((ragged, texts[1], lengths)).map(lambda *row: row)
    return rows.cache().shuffle(len(lengths), seed)


def stock_buckets(rows: tf.data.Dataset, widths: Any, to_width: bool = False) -> tf.data.Dataset:
    cuts = (np.unique(widths).astype(int) + 1).tolist()
    return rows.bucket_by_sequence_length(
        lambda ids, label, length: tf.cast(length, tf.int32),
        cuts,
        [BATCH] * (len(cuts) + 1),
        pad_to_bucket_boundary=to_width,
    )


def for_keras(batches: tf.data.Dataset) -> tf.data.Dataset:
    def fields(ids: tf.Tensor, label: tf.Tensor, length: tf.Tensor) -> Any:
        mask = tf.sequence_mask(length, tf.shape(ids)[1])
        return {"token_ids": ids, "padding_mask": mask}, label, tf.ones_like(label, tf.float32)

    return batches.map(fields).prefetch(tf.data.AUTOTUNE)
