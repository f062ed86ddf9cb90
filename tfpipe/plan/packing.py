"""Plans that put several texts in a row. It is integer arithmetic, so every machine agrees."""

import abc
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from tfpipe.errors import UsageError
from tfpipe.plan import mixing
from tfpipe.plan.mixing import JoinedPart
from tfpipe.plan.order import GlobalBatches, Packs, Plan, concat_ranges
from tfpipe.plan.randomness import AUGMENT, ORDER, RUNS, permutation, random_bits

_PATTERNS = 2048  # rows that are worked out one by one; a larger corpus repeats each

_TRIALS = 3  # epochs whose packing decides the number of rows


def _bounds_in_order(lengths: np.ndarray, width: int) -> np.ndarray:
    """The bounds of rows that keep the texts' order: a row ends where the next doesn't fit."""
    ends = np.cumsum(lengths)
    following = ends.searchsorted(ends - lengths + width, "right")
    bounds = [0]
    while bounds[-1] < len(lengths):
        bounds.append(int(following[bounds[-1]]))
    return np.array(bounds)


class _Packer:
    """Packs texts whose lengths run from 1 to `width`, in another way for each key.

    The texts are sorted by length and cut into groups of `repeats`. Only each group's longest is
    packed, and every row that results stands for `repeats` rows. That wastes at most `repeats`
    rows, and makes the work in Python independent of the corpus's size.
    """

    def __init__(self, lengths: np.ndarray, width: int) -> None:
        self.lengths = lengths
        self.width = width
        self.repeats = max(1, int(lengths.sum()) // width // _PATTERNS)
        self.groups = np.sort(lengths)[::-1][:: self.repeats].copy()

    def patterns(self, *key: int) -> list[list[int]]:
        """The patterns: for each packed row of groups, the lengths in it."""
        return list(_Stock(self.groups, key).rows(self.width))

    def rows(self, patterns: list[list[int]], *key: int) -> tuple[np.ndarray, np.ndarray]:
        """The texts in their rows' order, and the rows' bounds."""
        count = len(self.lengths)
        # The texts from the longest to the shortest, with ties in random order.
        texts = permutation(count, ORDER, *key)
        shortfall = (self.width - self.lengths).astype(np.min_scalar_type(self.width))
        texts = texts[np.argsort(shortfall[texts], kind="stable")]  # a radix sort, up to 16 bits

        # The longest entry of all patterns stands for the first group of texts, and so on.
        group_of_entry = np.empty(len(self.groups), np.int64)
        by_length = np.argsort(-np.concatenate(patterns), kind="stable")
        group_of_entry[by_length] = np.arange(len(self.groups))

        repeat = np.arange(self.repeats)[:, None]
        places = []
        row_sizes = []
        first_entry = 0
        for pattern in patterns:
            groups = group_of_entry[first_entry : first_entry + len(pattern)]
            first_entry += len(pattern)
            place = groups * self.repeats + repeat
            exists = place < count  # the last group may be short
            places.append(place[exists])
            row_sizes.append(exists.sum(axis=1))
        sizes = np.concatenate(row_sizes)
        return texts[np.concatenate(places)], np.append(0, np.cumsum(sizes[sizes > 0]))


class _Stock:
    """The lengths that are still to be packed."""

    def __init__(self, lengths: np.ndarray, key: tuple[int, ...]) -> None:
        self.left = np.bincount(lengths)  # how many texts there are of each length
        self.longest = int(lengths.max())
        self.shuffled = deque(lengths[permutation(len(lengths), RUNS, *key)].tolist())
        self.chances = iter(random_bits(np.arange(len(lengths)), RUNS, *key, 1).tolist())
        self.reserve = int(np.sort(lengths)[len(lengths) // 2]) * 3 // 2

    def rows(self, width: int) -> Iterator[list[int]]:
        """Each row starts with the longest text left, since that is the hardest to place later."""
        while self.longest:
            room = width - self.longest
            row = [self._take(self.longest)]
            while room:
                more = self._random(room) or self._exact(room) or self._best(room)
                if not more:
                    break
                row += more
                room -= sum(more)
            yield row

    def _take(self, length: int) -> int:
        self.left[length] -= 1
        while self.longest and not self.left[self.longest]:
            self.longest -= 1
        return length

    def _random(self, room: int) -> list[int]:
        """Any text that leaves room for about two more, which can then fill the row exactly."""
        while self.shuffled and not self.left[self.shuffled[0]]:
            self.shuffled.popleft()
        self.shuffled.rotate(-1)
        fits = self.shuffled and room - self.shuffled[-1] >= self.reserve
        return [self._take(self.shuffled[-1])] if fits else []

    def _exact(self, room: int) -> list[int]:
        """One or two texts that fill the row. Common lengths are the likeliest."""
        if room > 2 * self.longest:
            return []
        if room <= self.longest and self.left[room]:
            return [self._take(room)]
        short = np.arange(max(room - self.longest, 1), room // 2 + 1)
        ways = np.cumsum(self.left[short] * (self.left[room - short] - (2 * short == room)))
        if not len(ways) or not ways[-1]:
            return []
        first = int(short[ways.searchsorted(next(self.chances) % int(ways[-1]), "right")])
        return [self._take(room - first), self._take(first)]

    def _best(self, room: int) -> list[int]:
        """The longest text that fits."""
        fitting = self.left[: min(room, self.longest) + 1].nonzero()[0]
        if len(fitting):
            return [self._take(int(fitting[-1]))]
        return []


class _Pieces(NamedTuple):
    """The texts, after those that are longer than a row have been cut."""

    texts: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray


class _Capacity(NamedTuple):
    """What every epoch has room for."""

    rows: int
    texts_in_a_row: int


@dataclass(frozen=True, kw_only=True)
class PackedRows(Plan, abc.ABC):
    """`num_examples` and `select` count texts, and `of_rows` orders the packed rows."""

    pack: int
    lengths: np.ndarray = field(repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.remainder == "pad":
            return
        rows = self._rows_plan().num_examples
        if 0 < rows < self.global_batch_size:
            raise UsageError(
                f"The texts pack into {rows} rows, which don't fill a batch of "
                f"{self.global_batch_size}. Use remainder='pad' or a smaller batch."
            )

    @property
    @abc.abstractmethod
    def slots(self) -> int:
        """The length of the fields that have an entry for each text in a row."""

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
        layout = self.layout(epoch)
        size = self.global_batch_size
        rows = np.flatnonzero(layout.valid)[steps.start * size : steps.stop * size]
        assert layout.packs
        if not len(rows):
            return 0
        return int(np.count_nonzero(layout.packs.take(rows).offsets == 0))

    def bits(self, epoch: int, index: np.ndarray, places: np.ndarray) -> np.ndarray:
        return random_bits(places, AUGMENT, self.seed, epoch)

    def layout(self, epoch: int, steps: range | None = None) -> GlobalBatches:
        rows = self.of_rows.layout(epoch)
        packs = self.packs(epoch).take(rows.index)
        widths = np.full(self.steps_per_epoch, self.pack)
        return GlobalBatches(packs.texts[packs.bounds[:-1]], rows.valid, rows.bounds, widths, packs)


def slots_of(plan: Plan) -> int | None:
    """None unless the plan packs several texts into a row."""
    return plan.slots if isinstance(plan, PackedRows) else None


@dataclass(frozen=True, kw_only=True)
class PackedPlan(PackedRows):
    """Each epoch is packed anew. A text longer than `pack` is split into pieces."""

    @property
    def slots(self) -> int:
        # Add a margin for later epochs. Never equal the width, so that an output's shape shows
        # whether it is per text or per token.
        most = self._capacity.texts_in_a_row
        slots = most + 1 + most // 8
        return slots + 1 if slots == self.pack else slots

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
        spare_rows = self._capacity.rows + 1 - len(bounds)
        begins[np.flatnonzero(~begins)[:spare_rows]] = True
        bounds = np.flatnonzero(begins)
        return Packs(bounds, texts[order], offsets[order], lengths[order], self.pack, self.slots)

    def _rows_plan(self) -> Plan:
        return Plan(self._capacity.rows, self.global_batch_size, self.seed, self.shuffle)

    @cached_property
    def _pieces(self) -> _Pieces:
        counts = np.maximum(-(-self.lengths // self.pack), 1)
        texts = np.repeat(np.arange(len(counts)), counts)
        offsets = concat_ranges(np.zeros_like(counts), counts) * self.pack
        lengths = np.minimum(self.lengths[texts] - offsets, self.pack)
        return _Pieces(texts, offsets.astype(np.int32), lengths.astype(np.int32))

    @cached_property
    def _packer(self) -> _Packer:
        return _Packer(np.maximum(self._pieces.lengths, 1), self.pack)

    @cached_property
    def _in_order(self) -> np.ndarray:
        return _bounds_in_order(np.maximum(self._pieces.lengths, 1), self.pack)

    @cached_property
    def _capacity(self) -> _Capacity:
        if not self.shuffle:
            return _Capacity(len(self._in_order) - 1, int(np.diff(self._in_order).max()))
        trials = [self._packer.patterns(self.seed, epoch, 0) for epoch in range(_TRIALS)]
        rows = min(max(map(len, trials)) * self._packer.repeats, len(self._pieces.texts))
        return _Capacity(rows, max(len(row) for patterns in trials for row in patterns))

    def _fitting(self, epoch: int) -> list[list[int]]:
        """Patterns that fit the fixed rows and slots. If no attempt does, a trial epoch's."""
        for attempt in range(_TRIALS):
            patterns = self._packer.patterns(self.seed, epoch, attempt)
            rows = min(len(patterns) * self._packer.repeats, len(self._pieces.texts))
            if rows <= self._capacity.rows and max(map(len, patterns)) < self.slots:
                return patterns
        return self._packer.patterns(self.seed, epoch % _TRIALS, 0)


def joined(plans: Sequence[Plan], weights: Any) -> Plan:
    """Like `mixing.joined`, in rows. A row holds the texts of one part."""
    packed = cast(Sequence[PackedRows], plans)
    mixing.joined([plan.of_rows for plan in packed], weights)  # checks the weights
    first = packed[0]
    lengths = np.concatenate([plan.lengths for plan in packed])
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
class _JoinedPacks(PackedRows):
    parts: Sequence[JoinedPart] = field(repr=False, compare=False)
    weights: Sequence[float] | None = field(repr=False)

    @property
    def _plans(self) -> list[PackedRows]:
        return [cast(PackedRows, part.plan) for part in self.parts]

    @property
    def slots(self) -> int:
        return max(plan.slots for plan in self._plans)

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
        kept = mixing.selected_parts(self.parts, positions)
        return replace(
            self,
            num_examples=len(positions),
            lengths=self.lengths[positions],
            parts=[*kept.values()],
            weights=self.weights and [self.weights[number] for number in kept],
        )

    def packs(self, epoch: int) -> Packs:
        of_parts = [plan.packs(epoch) for plan in self._plans]
        return Packs(
            np.append(0, np.cumsum(np.concatenate([np.diff(packs.bounds) for packs in of_parts]))),
            np.concatenate(
                [p.outer(packs.texts) for p, packs in zip(self.parts, of_parts, strict=True)]
            ),
            np.concatenate([packs.offsets for packs in of_parts]),
            np.concatenate([packs.lengths for packs in of_parts]),
            self.pack,
            self.slots,
        )

    def _rows_plan(self) -> Plan:
        return mixing.joined([plan.of_rows for plan in self._plans], self.weights)
