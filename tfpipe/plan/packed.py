"""Plans that put several texts in a row. An ordinary plan then orders the rows."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from tfpipe.errors import UsageError
from tfpipe.plan import mixing, packing
from tfpipe.plan.base import Layout, Plan
from tfpipe.plan.mixing import Part
from tfpipe.plan.randomness import AUGMENT, random_bits
from tfpipe.plan.rows import Packs, spans

_TRIALS = 3  # epochs whose packing decides the number of rows


@dataclass(frozen=True, kw_only=True)
class _Packed(Plan, abc.ABC):
    """`num_examples` and `select` count texts, and `of_rows` orders the packed rows."""

    pack: int
    lengths: np.ndarray = field(repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        rows = self._rows_plan().num_examples if self.remainder == "drop" else None
        if rows and rows < self.global_batch_size:
            raise UsageError(
                f"The texts pack into {rows} rows, which don't fill a batch of "
                f"{self.global_batch_size}. Use remainder='pad' or a smaller batch."
            )

    @abc.abstractmethod
    def packs(self, epoch: int) -> Packs:
        """The epoch's packed rows. Their number is the same in every epoch."""

    @abc.abstractmethod
    def _rows_plan(self) -> Plan:
        """The plan over those rows, with the remainder padded."""

    @cached_property
    def of_rows(self) -> Plan:
        return replace(self._rows_plan(), remainder=self.remainder)

    @property
    def steps_per_epoch(self) -> int:
        return self.of_rows.steps_per_epoch

    @property
    def windowed(self) -> bool:
        return False

    def examples_in(self, epoch: int, steps: range) -> int:
        layout, size = self.layout(epoch), self.global_batch_size
        rows = np.flatnonzero(layout.valid)[steps.start * size : steps.stop * size]
        assert layout.packs
        return int(np.count_nonzero(layout.packs.take(rows).offsets == 0)) if len(rows) else 0

    def bits(self, epoch: int, index: np.ndarray, places: np.ndarray) -> np.ndarray:
        return random_bits(places, AUGMENT, self.seed, epoch)

    def layout(self, epoch: int, steps: range | None = None) -> Layout:
        rows = self.of_rows.layout(epoch)
        packs = self.packs(epoch).take(rows.index)
        widths = np.full(self.steps_per_epoch, self.pack)
        return Layout(packs.texts[packs.bounds[:-1]], rows.valid, rows.bounds, widths, packs)


@dataclass(frozen=True, kw_only=True)
class PackedPlan(_Packed):
    """Each epoch is packed anew. A text longer than `pack` is split into pieces."""

    @property
    def slots(self) -> int:
        # Add a margin for later epochs. Never equal the width, so that an output's shape shows
        # whether it is per text or per token.
        slots = self._room[1] + 1 + self._room[1] // 8
        return slots + (slots == self.pack)

    def once(self) -> Plan:
        return replace(self, shuffle=True, remainder="pad")

    def select(self, positions: np.ndarray) -> Plan:
        return replace(self, num_examples=len(positions), lengths=self.lengths[positions])

    def packs(self, epoch: int) -> Packs:
        texts, offsets, lengths = self._pieces
        if not self.shuffle:
            return Packs(self._in_order, texts, offsets, lengths, self.pack, self.slots)
        order, bounds = self._packer.rows(self._fitting(epoch), self.seed, epoch)
        # If this epoch needs fewer rows than the fixed number, split some, so that none is empty.
        begins = np.zeros(len(order) + 1, bool)
        begins[bounds] = True
        begins[np.flatnonzero(~begins)[: self._room[0] + 1 - len(bounds)]] = True
        each = texts[order], offsets[order], lengths[order]
        return Packs(np.flatnonzero(begins), *each, self.pack, self.slots)

    def _rows_plan(self) -> Plan:
        return Plan(self._room[0], self.global_batch_size, self.seed, self.shuffle)

    @cached_property
    def _pieces(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each piece's text, offset and length, after long texts are cut to `pack` tokens."""
        counts = np.maximum(-(-self.lengths // self.pack), 1)
        texts = np.repeat(np.arange(len(counts)), counts)
        offsets = spans(np.zeros_like(counts), counts) * self.pack
        lengths = np.minimum(self.lengths[texts] - offsets, self.pack)
        return texts, offsets.astype(np.int32), lengths.astype(np.int32)

    @cached_property
    def _packer(self) -> packing.Packer:
        return packing.Packer(np.maximum(self._pieces[2], 1), self.pack)

    @cached_property
    def _in_order(self) -> np.ndarray:
        return packing.in_order(np.maximum(self._pieces[2], 1), self.pack)

    @cached_property
    def _room(self) -> tuple[int, int]:
        """The number of rows, and the most texts in one."""
        if not self.shuffle:
            return len(self._in_order) - 1, int(np.diff(self._in_order).max())
        trials = [self._packer.patterns(self.seed, epoch, 0) for epoch in range(_TRIALS)]
        rows = min(max(map(len, trials)) * self._packer.repeats, len(self._pieces[0]))
        return rows, max(len(row) for patterns in trials for row in patterns)

    def _fitting(self, epoch: int) -> list[list[int]]:
        """Patterns that fit the fixed rows and slots. If no attempt does, a trial epoch's."""
        for attempt in range(_TRIALS):
            patterns = self._packer.patterns(self.seed, epoch, attempt)
            rows = min(len(patterns) * self._packer.repeats, len(self._pieces[0]))
            if rows <= self._room[0] and max(map(len, patterns)) < self.slots:
                return patterns
        return self._packer.patterns(self.seed, epoch % _TRIALS, 0)


def joined(plans: Sequence[Plan], weights: Any) -> Plan:
    """Like `mixing.joined`, in rows. A row holds the texts of one part."""
    packed = cast(Sequence[_Packed], plans)
    mixing.joined([plan.of_rows for plan in packed], weights)  # checks the weights
    first, lengths = packed[0], np.concatenate([plan.lengths for plan in packed])
    return _JoinedPacks(
        len(lengths),
        first.global_batch_size,
        first.seed,
        any(plan.shuffle for plan in plans),
        first.remainder,
        pack=first.pack,
        lengths=lengths,
        parts=mixing.parts_of(plans),
        weights=None if weights is None else [*weights],
    )


@dataclass(frozen=True, kw_only=True)
class _JoinedPacks(_Packed):
    parts: Sequence[Part] = field(repr=False, compare=False)
    weights: Sequence[float] | None = field(repr=False)

    @property
    def _plans(self) -> list[_Packed]:
        return [cast(_Packed, part.plan) for part in self.parts]

    @property
    def slots(self) -> int:
        return max(plan.slots or 0 for plan in self._plans)

    @cached_property
    def examples_per_epoch(self) -> int:
        """For a mixture, this is the first epoch's count, since other rows repeat in each."""
        if self.of_rows is self.of_rows.base:
            return self.num_examples
        return self.examples_in(0, range(self.steps_per_epoch))

    def settings(self) -> dict[str, object]:
        parts = [{"examples": plan.num_examples, **plan.settings()} for plan in self._plans]
        return super().settings() | {
            "parts": parts,
            "shares": self.of_rows.settings().get("shares"),
        }

    def once(self) -> Plan:
        parts = [replace(part, plan=part.plan.once()) for part in self.parts]
        return replace(self, parts=parts, weights=None, remainder="pad")

    def select(self, positions: np.ndarray) -> Plan:
        kept = mixing.selected(self.parts, positions)
        return replace(
            self,
            num_examples=len(positions),
            lengths=self.lengths[positions],
            parts=[*kept.values()],
            weights=self.weights and [self.weights[number] for number in kept],
        )

    def packs(self, epoch: int) -> Packs:
        own = [plan.packs(epoch) for plan in self._plans]
        return Packs(
            np.append(0, np.cumsum(np.concatenate([np.diff(packs.bounds) for packs in own]))),
            np.concatenate(
                [p.outer(packs.texts) for p, packs in zip(self.parts, own, strict=True)]
            ),
            np.concatenate([packs.offsets for packs in own]),
            np.concatenate([packs.lengths for packs in own]),
            self.pack,
            self.slots,
        )

    def _rows_plan(self) -> Plan:
        return mixing.joined([plan.of_rows for plan in self._plans], self.weights)
