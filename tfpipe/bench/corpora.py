"""The texts that the benchmarks of text read, as multilingual BERT's pieces."""

from pathlib import Path
from typing import Any

import numpy as np

import tfpipe

BATCH = 32
TOKENIZER = "google-bert/bert-base-multilingual-cased"
Texts = tuple[list[list[int]], list[int]]


def queries(work: Path, data: Path | None, quick: bool) -> Texts:
    if data:
        return _tokenized(data / "banking77/train.csv", cache_dir=work)
    return synthetic(96 if quick else 10_000, 0)


def news(work: Path, data: Path | None) -> Texts:
    if data:
        path = data / "ag_news/test.csv"
        return _tokenized(path, text=(1, 2), label=0, header=False, cache_dir=work)
    return synthetic(1000, 0)


def _tokenized(path: Path, **options: Any) -> Texts:
    data = tfpipe.from_text(path, TOKENIZER, global_batch_size=BATCH, **options)
    rows = tfpipe.predict(lambda batch: batch, data, x=["token_ids", "label"])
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
