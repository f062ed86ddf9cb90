"""Token ids as a source, padded to the widths that the plan chooses."""

import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays, Block, Ragged
from tfpipe.plan import Rows, spans
from tfpipe.source import Field, Source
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
        one = np.ones(1, np.int64)
        self.fields = {
            name: Field((None,), a.values.dtype)
            if isinstance(a, Ragged)
            else Field(a.shape[1:], a.dtype)
            for name, a in self._block(one - 1, one, one).items()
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
            yield self._block(rows.index, rows.sizes, rows.widths)

    def _block(self, index: np.ndarray, sizes: np.ndarray, widths: np.ndarray) -> Block:
        """All steps at once, with an entry for each place in each row."""
        tokens, labels, length = self.tokens, self.labels, self.lengths[index]
        width = np.repeat(widths, sizes)
        at_right = self.padding_side == "right"
        position = spans(np.zeros_like(length) if at_right else length - width, width)
        mask = position < np.repeat(length, width) if at_right else position >= 0
        cells = np.repeat(tokens.starts[index], width) + position * mask
        flat = {"token_ids": np.where(mask, tokens.tokens[cells], np.int32(self.pad_id))}
        flat["padding_mask"] = mask
        if "second" in tokens.columns:  # where a pair's second text starts
            second = np.repeat(tokens.columns["second"][index], width)
            flat["segment_ids"] = (mask & (position >= second)).astype(np.int32)
        if labels and labels.per_token:
            counts = mask & (labels.values[cells] != IGNORED)
            flat["label"] = labels.values[cells] * counts
            flat["sample_weight"] = counts.astype(np.float32)
        shapes = np.column_stack([sizes, widths]).astype(np.int64)
        block: Block = {name: Ragged(values, shapes) for name, values in flat.items()}
        if labels and not labels.per_token:
            block["label"] = labels.values[index]
        return block
