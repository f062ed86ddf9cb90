"""Token ids as a source, padded or packed as the plan says."""

import bisect
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tfpipe.core.blocks import Arrays, Block, Ragged
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field, Source
from tfpipe.plan.order import Packs, concat_ranges
from tfpipe.storage import identity
from tfpipe.tables import columns
from tfpipe.text.corpus import Corpus
from tfpipe.text.labels import IGNORED, EncodedLabels


class _TokenPlaces(NamedTuple):
    """Text `texts[n]` takes the next `sizes[n]` places, its padding included.

    Attributes:
        offsets: For each text, the first token to take. None if that is 0 for all of them.
        position: For each place, its token, counted from the text's offset.
        mask: For each place, whether it holds a token and not padding.
    """

    texts: np.ndarray
    sizes: np.ndarray
    offsets: np.ndarray | None
    position: np.ndarray
    mask: np.ndarray

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Repeats each text's value for each of its places."""
        return np.repeat(values, self.sizes)

    def in_text(self) -> np.ndarray:
        """Each place's token, counted from its text's first. Padding gets 0."""
        shift = 0 if self.offsets is None else self.spread(self.offsets)
        return (self.position + shift) * self.mask


def _padded_places(
    texts: np.ndarray, lengths: np.ndarray, widths: np.ndarray, left: bool
) -> _TokenPlaces:
    """The places of a padded row for each of `texts`. `lengths` covers the whole source."""
    length = lengths[texts]
    position = concat_ranges(length - widths if left else np.zeros_like(length), widths)
    if left:
        mask = position >= 0
    else:
        mask = position < np.repeat(length, widths)
    return _TokenPlaces(texts, widths, None, position, mask)


def _packed_places(packs: Packs, valid: np.ndarray) -> _TokenPlaces:
    """The places of packed rows. A row's padding counts as part of its last text."""
    row, _, start = packs.places()
    sizes = np.diff(np.append(row * packs.width + start, len(valid) * packs.width))
    position = concat_ranges(np.zeros_like(sizes), sizes)
    mask = position < np.repeat(packs.lengths * packs.is_real(valid), sizes)
    return _TokenPlaces(
        packs.texts, sizes, packs.offsets if packs.offsets.any() else None, position, mask
    )


@dataclass
class TokenSource(Source):
    """Reads batches from a `Corpus`. tasks.py describes what that holds for each task.

    Attributes:
        lengths, target_lengths: The numbers of tokens, after cutting.
        truncated: Whether each text was cut.
        start_id: A decoder's first input.
        table: Reads the files' other columns.
        files: The names of the files that the corpus was made from.
    """

    tokens: Corpus
    lengths: np.ndarray
    target_lengths: np.ndarray | None
    truncated: np.ndarray
    labels: EncodedLabels | None
    pad_id: int
    start_id: int
    padding_side: str
    pack: int | None
    table: Callable[[], Arrays]
    files: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.task = self.tokens.notes["task"]
        self.padded = True
        self.untried = ()
        labels = self.labels
        padding = [int(self.pad_id), self.padding_side]
        self.fields = self._fields()
        arrays: list[Any] = [self.lengths, labels and labels.values]
        if labels and labels.counts is not None:
            arrays.append(labels.counts)
        if self.task != "plain":
            arrays += [self.tokens.columns.get("second"), self.target_lengths]
            arrays += [np.array(self.start_id), np.array(self.task)]
        crcs = [None if array is None else zlib.crc32(array.tobytes()) for array in arrays]
        self.identity = identity.digest([self.tokens.notes["checksum"], crcs, *padding])
        self.classes = labels.classes if labels else None
        self.unit = "texts"
        self.conventions = dict(zip(("pad_id", "padding_side"), padding, strict=True))
        if self.task == "target":
            self.conventions["start_id"] = int(self.start_id)
        tokenizer = self.tokens.notes.get("tokenizer")
        if tokenizer:
            self.conventions["the tokenizer"] = tokenizer

    def _fields(self) -> dict[str, Field]:
        """The fields' shapes and types, found by reading a batch of one row."""
        zero = np.zeros(1, np.int64)
        one = np.ones(1, np.int64)
        packs = None
        if self.pack:
            packs = Packs(np.arange(2), zero, zero, zero, self.pack, 1)
        widths = np.ones((1, 2), np.int64) if self.task == "target" else one * (self.pack or 1)
        row = Rows(zero, one > 0, zero, 0, one, widths, packs=packs)
        fields = {}
        for name, field in self._block(row).items():
            if isinstance(field, Ragged):
                fields[name] = Field((None, *field.shapes[0, 2:].tolist()), field.values.dtype)
            else:
                fields[name] = Field(field.shape[1:], field.dtype)
        return fields

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        known = {"length": self.lengths}
        if self.target_lengths is not None:
            known["target_length"] = self.target_lengths
        if self.labels and not self.labels.per_token:
            known["label"] = self.labels.of(np.arange(len(self)))
        return columns.named([*known.items(), *self.table().items()])

    def locate(self, number: int) -> str:
        if not self.files:
            return super().locate(number)
        starts = [place["rows"][0] for place in self.tokens.notes.get("inputs", ())] or [0]
        file = bisect.bisect_right(starts, number) - 1
        return f"{self.files[file]}, text {number - starts[file]}"

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        yield from map(self._block, requests)

    def _block(self, rows: Rows) -> Block:
        """The fields of all steps in `rows`, computed together."""
        if rows.packs:
            return self._packed(rows, rows.packs)
        assert rows.widths is not None
        widths = rows.widths.reshape(len(rows.sizes), -1)
        left = self.padding_side == "left"
        places = _padded_places(rows.index, self.lengths, np.repeat(widths[:, 0], rows.sizes), left)
        block = _ragged(self._per_token(places), rows.sizes, widths[:, 0])
        if self.target_lengths is not None:
            width = np.repeat(widths[:, 1], rows.sizes)
            places = _padded_places(rows.index, self.target_lengths, width, left=False)
            block |= _ragged(self._targets(places), rows.sizes, widths[:, 1])
        if self.labels and not self.labels.per_token:
            block["label"] = self.labels.of(rows.index)
        return block

    def _packed(self, rows: Rows, packs: Packs) -> Block:
        places = _packed_places(packs, rows.valid)
        count = len(rows.index)
        flat = self._per_token(places)
        number = places.spread((packs.texts + packs.first).astype(np.int32))
        flat["sequence_ids"] = np.where(places.mask, number, np.int32(-1))
        flat["positions"] = (places.position * places.mask).astype(np.int32)
        block: Block = {name: values.reshape(count, -1) for name, values in flat.items()}

        row, slot, start = packs.places()
        per_text = {"slot_ids": (packs.texts + packs.first).astype(np.int32)}
        per_text["slot_starts"] = start.astype(np.int32)
        if self.labels and not self.labels.per_token:
            per_text["label"] = self.labels.of(packs.texts)
            per_text["sample_weight"] = np.ones(len(row), np.float32)
        real = packs.is_real(rows.valid)
        for name, values in per_text.items():
            shape = (packs.slots, *values.shape[1:])
            unused = -1 if name == "slot_ids" else 0
            slots = np.full((count, *shape), unused, values.dtype)
            slots[row[real], slot[real]] = values[real]
            block[name] = Ragged(slots.ravel(), np.array([[size, *shape] for size in rows.sizes]))
        return block

    def _per_token(self, places: _TokenPlaces) -> Arrays:
        tokens = self.tokens
        mask = places.mask
        position = places.in_text()
        cells = places.spread(tokens.starts[places.texts]) + position
        flat = {"token_ids": np.where(mask, tokens.at(cells), np.int32(self.pad_id))}
        flat["padding_mask"] = mask
        second = (
            places.spread(tokens.columns["second"][places.texts])
            if "second" in tokens.columns
            else 0
        )
        if self.task == "plain" and "second" in tokens.columns:
            flat["segment_ids"] = (mask & (position >= second)).astype(np.int32)
        if self.task == "words":
            flat["word_ids"] = np.where(mask, tokens.at(cells + second), np.int32(-1))
        if self.task in ("next", "answer", "counted"):
            has_next = mask & (position + 1 < places.spread(self.lengths[places.texts]))
            following = cells + has_next
            if self.task == "counted":
                counts = tokens.at(following + second) > 0
            else:
                counts = position + 1 >= second
            return flat | _labelled(tokens.at(following), has_next & counts)
        if self.labels and self.labels.per_token:
            if self.task == "words":  # tokens hold a label name's code; -1 picks the last, IGNORED
                cells = tokens.at(cells + 2 * second).astype(np.int64)
                if "first_label" in tokens.columns:
                    cells += (cells >= 0) * places.spread(
                        tokens.columns["first_label"][places.texts]
                    )
            values = self.labels.values[cells * mask]
            return flat | _labelled(values, mask & (values != IGNORED))
        return flat

    def _targets(self, places: _TokenPlaces) -> Arrays:
        """The decoder's fields. Its input is the target, shifted right by one place."""
        tokens = self.tokens
        later = places.mask & (places.position > 0)
        starts = tokens.starts[places.texts] + tokens.columns["second"][places.texts]
        cells = places.spread(starts) + places.in_text()
        first = np.where(places.mask, np.int32(self.start_id), np.int32(self.pad_id))
        return {
            "decoder_token_ids": np.where(later, tokens.at(cells - later), first),
            "decoder_padding_mask": places.mask,
            **_labelled(tokens.at(cells), places.mask),
        }


def _labelled(values: np.ndarray, counts: np.ndarray) -> Arrays:
    if values.dtype.kind == "i":
        values = values.astype(np.int64)
    return {"label": values * counts, "sample_weight": counts.astype(np.float32)}


def _ragged(flat: Arrays, sizes: np.ndarray, widths: np.ndarray) -> Block:
    shapes = np.column_stack([sizes, widths]).astype(np.int64)
    return {name: Ragged(values, shapes) for name, values in flat.items()}
