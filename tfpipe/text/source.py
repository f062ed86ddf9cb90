"""Token ids as a source, padded or packed as the plan says."""

import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays, Block, Ragged
from tfpipe.plan import Packs, Rows
from tfpipe.source import Field, Source
from tfpipe.storage import cache
from tfpipe.tables import columns
from tfpipe.text import places
from tfpipe.text.corpus import Corpus
from tfpipe.text.labels import IGNORED, Labels
from tfpipe.text.places import Places


@dataclass
class TokenSource(Source):
    """Reads batches from a `Corpus`. `tfpipe.text.tasks` describes what that holds for each task.

    Attributes:
        lengths, target_lengths: The numbers of tokens, after cutting.
        truncated: Whether each text was cut.
        start_id: A decoder's first input.
        table: Reads the files' other columns.
    """

    tokens: Corpus
    lengths: np.ndarray
    target_lengths: np.ndarray | None
    truncated: np.ndarray
    labels: Labels | None
    pad_id: int
    start_id: int
    padding_side: str
    pack: int | None
    table: Callable[[], Arrays]

    def __post_init__(self) -> None:
        self.task, self.padded = self.tokens.notes["task"], True
        labels, padding = self.labels, [int(self.pad_id), self.padding_side]
        self.fields = self._fields()
        arrays: list[Any] = [self.lengths, labels and labels.values]
        if labels and labels.counts is not None:
            arrays.append(labels.counts)
        if self.task != "plain":
            arrays += [self.tokens.columns.get("second"), self.target_lengths]
            arrays += [np.array(self.start_id), np.array(self.task)]
        crcs = [None if array is None else zlib.crc32(array.tobytes()) for array in arrays]
        self.identity = cache.digest([self.tokens.notes["checksum"], crcs, *padding])
        self.classes, self.unit = labels.classes if labels else None, "texts"
        self.conventions = dict(zip(("pad_id", "padding_side"), padding, strict=True))
        if self.task == "target":
            self.conventions["start_id"] = int(self.start_id)
        if tokenizer := self.tokens.notes.get("tokenizer"):
            self.conventions["the tokenizer"] = tokenizer

    def _fields(self) -> dict[str, Field]:
        """The fields' shapes and types, found by reading a batch of one row."""
        zero, one = np.zeros(1, np.int64), np.ones(1, np.int64)
        packs = Packs(np.arange(2), zero, zero, zero, self.pack, 1) if self.pack else None
        widths = np.ones((1, 2), np.int64) if self.task == "target" else one * (self.pack or 1)
        row = Rows(zero, one > 0, zero, 0, one, widths, packs=packs)
        return {
            name: Field((None, *a.shapes[0, 2:].tolist()), a.values.dtype)
            if isinstance(a, Ragged)
            else Field(a.shape[1:], a.dtype)
            for name, a in self._block(row).items()
        }

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        own = {"length": self.lengths}
        if self.target_lengths is not None:
            own["target_length"] = self.target_lengths
        if self.labels and not self.labels.per_token:
            own["label"] = self.labels.of(np.arange(len(self)))
        return columns.named([*own.items(), *self.table().items()])

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        yield from map(self._block, requests)

    def _block(self, rows: Rows) -> Block:
        """The fields of all steps in `rows`, computed together."""
        if rows.packs:
            return self._packed(rows, rows.packs)
        assert rows.widths is not None
        widths = rows.widths.reshape(len(rows.sizes), -1)
        left = self.padding_side == "left"
        at = places.padded(rows.index, self.lengths, np.repeat(widths[:, 0], rows.sizes), left)
        block = _ragged(self._per_token(at), rows.sizes, widths[:, 0])
        if self.target_lengths is not None:
            width = np.repeat(widths[:, 1], rows.sizes)
            at = places.padded(rows.index, self.target_lengths, width, left=False)
            block |= _ragged(self._targets(at), rows.sizes, widths[:, 1])
        if self.labels and not self.labels.per_token:
            block["label"] = self.labels.of(rows.index)
        return block

    def _packed(self, rows: Rows, packs: Packs) -> Block:
        at, count = places.packed(packs, rows.valid), len(rows.index)
        flat = self._per_token(at)
        number = at.spread((packs.texts + packs.first).astype(np.int32))
        flat["sequence_ids"] = np.where(at.mask, number, np.int32(-1))
        flat["positions"] = (at.position * at.mask).astype(np.int32)
        block: Block = {name: values.reshape(count, -1) for name, values in flat.items()}

        row, slot, start = packs.places()
        each = {"slot_ids": (packs.texts + packs.first).astype(np.int32)}
        each["slot_starts"] = start.astype(np.int32)
        if self.labels and not self.labels.per_token:
            each["label"] = self.labels.of(packs.texts)
            each["sample_weight"] = np.ones(len(row), np.float32)
        real = rows.valid[row]
        for name, values in each.items():
            shape = (packs.slots, *values.shape[1:])
            slots = np.full((count, *shape), -(name == "slot_ids"), values.dtype)
            slots[row[real], slot[real]] = values[real]
            block[name] = Ragged(slots.ravel(), np.array([[size, *shape] for size in rows.sizes]))
        return block

    def _per_token(self, at: Places) -> Arrays:
        tokens, mask = self.tokens, at.mask
        position = at.in_text()
        cells = at.spread(tokens.starts[at.texts]) + position
        flat = {"token_ids": np.where(mask, tokens.at(cells), np.int32(self.pad_id))}
        flat["padding_mask"] = mask
        second = at.spread(tokens.columns["second"][at.texts]) if "second" in tokens.columns else 0
        if self.task == "plain" and "second" in tokens.columns:
            flat["segment_ids"] = (mask & (position >= second)).astype(np.int32)
        if self.task == "words":
            flat["word_ids"] = np.where(mask, tokens.at(cells + second), np.int32(-1))
        if self.task in ("next", "answer"):
            counts = mask & (position + 1 < at.spread(self.lengths[at.texts]))
            return flat | _labelled(tokens.at(cells + counts), counts & (position + 1 >= second))
        if self.labels and self.labels.per_token:
            if self.task == "words":  # tokens hold a label name's code; -1 picks the last, IGNORED
                cells = tokens.at(cells + 2 * second).astype(np.int64)
                if "first_label" in tokens.columns:
                    cells += (cells >= 0) * at.spread(tokens.columns["first_label"][at.texts])
            values = self.labels.values[cells * mask]
            return flat | _labelled(values, mask & (values != IGNORED))
        return flat

    def _targets(self, at: Places) -> Arrays:
        """The decoder's fields. Its input is the target, shifted right by one place."""
        tokens, later = self.tokens, at.mask & (at.position > 0)
        starts = tokens.starts[at.texts] + tokens.columns["second"][at.texts]
        cells = at.spread(starts) + at.in_text()
        first = np.where(at.mask, np.int32(self.start_id), np.int32(self.pad_id))
        return {
            "decoder_token_ids": np.where(later, tokens.at(cells - later), first),
            "decoder_padding_mask": at.mask,
            **_labelled(tokens.at(cells), at.mask),
        }


def _labelled(values: np.ndarray, counts: np.ndarray) -> Arrays:
    values = values.astype(np.int64) if values.dtype.kind == "i" else values
    return {"label": values * counts, "sample_weight": counts.astype(np.float32)}


def _ragged(flat: Arrays, sizes: np.ndarray, widths: np.ndarray) -> Block:
    shapes = np.column_stack([sizes, widths]).astype(np.int64)
    return {name: Ragged(values, shapes) for name, values in flat.items()}
