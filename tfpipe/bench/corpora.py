"""The texts that the benchmarks of text read, and the ways to batch them."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.text.pipeline import TextPipeline

BATCH = 32
TOKENIZER = "google-bert/bert-base-multilingual-cased"
OURS = "`buckets=16`"
NOISY = "`buckets=None`, a noisy sort"
STOCK = "`bucket_by_sequence_length`"
RANDOM = "Random batches"
LONGEST = "Padded to the longest"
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


def bucketed(texts: Texts, seed: int, buckets: int | None = 16) -> tfpipe.Pipeline:
    data = tfpipe.from_sequences(*texts, buckets, global_batch_size=BATCH, seed=seed)
    return data.supervised(["token_ids", "padding_mask"], "label")


def epoch(way: str, texts: Texts, seed: int) -> tf.data.Dataset:
    """One epoch, batched in that way, as Keras takes it."""
    lengths = list(map(len, texts[0]))
    if way in (OURS, NOISY):
        return bucketed(texts, seed, 16 if way == OURS else None).epoch(0)
    if way == STOCK:
        return stock_buckets(texts, seed, np.quantile(lengths, np.arange(1, 16) / 16))
    width = max(lengths) if way == LONGEST else None
    return _for_keras(_stock_rows(texts, seed).padded_batch(BATCH, ([width], [], [])))


def stock_buckets(texts: Texts, seed: int, widths: Any, to_width: bool = False) -> tf.data.Dataset:
    cuts = (np.unique(np.asarray(widths, int)) + 1).tolist()
    batches = _stock_rows(texts, seed).bucket_by_sequence_length(
        lambda ids, label, length: tf.cast(length, tf.int32),
        cuts,
        [BATCH] * (len(cuts) + 1),
        pad_to_bucket_boundary=to_width,
    )
    return _for_keras(batches)


def _stock_rows(texts: Texts, seed: int) -> tf.data.Dataset:
    """`(ids, label, length)`, cached as dense rows: the fastest source that stock tf.data has."""
    lengths = np.array(list(map(len, texts[0])))
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(texts[0], dtype=np.int32), lengths)
    rows = tf.data.Dataset.from_tensor_slices((ragged, texts[1], lengths)).map(lambda *row: row)
    return rows.cache().shuffle(len(lengths), seed)


def _for_keras(batches: tf.data.Dataset) -> tf.data.Dataset:
    def fields(ids: tf.Tensor, label: tf.Tensor, length: tf.Tensor) -> Any:
        mask = tf.sequence_mask(length, tf.shape(ids)[1])
        return {"token_ids": ids, "padding_mask": mask}, label, tf.ones_like(label, tf.float32)

    return batches.map(fields).prefetch(tf.data.AUTOTUNE)
