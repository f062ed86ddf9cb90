"""Token ids as a source, padded to the widths that the plan chooses."""

import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.plan import Rows
from tfpipe.source import Arrays, Block, Field, Source
from tfpipe.storage import cache
from tfpipe.tables import columns
from tfpipe.text.corpus import Corpus
from tfpipe.text.labels import IGNORED, Labels


@dataclass
class TokenSource(Source):
    """`lengths` are those after `max_length`. `table` reads a file's other columns."""

    tokens: Corpus
    lengths: np.ndarray
    labels: Labels | None
    pad_id: int
    padding_side: str
    table: Callable[[], Arrays]

    def __post_init__(self) -> None:
        narrow, wide = (self._batch(np.zeros(1, int), width) for width in (1, 2))
        self.fields = {
            name: Field(a.shape[1:] if a.shape == wide[name].shape else (None,), a.dtype)
            for name, a in narrow.items()
        }
        labels, padding = self.labels, [int(self.pad_id), self.padding_side]
        marks = [zlib.crc32(self.lengths.tobytes()), labels and zlib.crc32(labels.values.tobytes())]
        self.identity = cache.digest([self.tokens.notes["checksum"], marks, *padding])
        self.classes, self.unit = labels.classes if labels else None, "texts"
        self.conventions = dict(zip(("pad_id", "padding_side"), padding, strict=True))
        if tokenizer := self.tokens.notes.get("tokenizer"):
            self.conventions["the tokenizer"] = tokenizer

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        own = {"length": self.lengths}
        if self.labels and not self.labels.per_token:
            own["label"] = self.labels.values
        return columns.named([*own.items(), *self.table().items()])

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        for rows in requests:
            assert rows.widths is not None
            steps = list(map(self._batch, rows.by_step(rows.index), rows.widths))
            yield {name: [step[name] for step in steps] for name in self.fields}

    def _batch(self, index: np.ndarray, width: int) -> Arrays:
        tokens, labels, at_right = self.tokens, self.labels, self.padding_side == "right"
        length, position = self.lengths[index, None], np.arange(width)
        if not at_right:
            position = position - (width - length)
        mask = position < length if at_right else position >= 0
        cells = tokens.starts[index, None] + position * mask
        arrays = {"token_ids": np.where(mask, tokens.tokens[cells], np.int32(self.pad_id))}
        arrays["padding_mask"] = mask
        if (
            second := tokens.columns.get("second")
        ) is not None:  # where a pair's second text starts
            arrays["segment_ids"] = (mask & (position >= second[index, None])).astype(np.int32)
        if labels and labels.per_token:
            counts = mask & (labels.values[cells] != IGNORED)
            arrays["label"] = labels.values[cells] * counts
            arrays["sample_weight"] = counts.astype(np.float32)
        elif labels:
            arrays["label"] = labels.values[index]
        return arrays
