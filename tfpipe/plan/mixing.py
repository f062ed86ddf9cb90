"""Plans over the examples of several others: all of them together, or mixed by weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from tfpipe.arguments import is_list
from tfpipe.errors import UsageError
from tfpipe.plan.order import Cells, GlobalBatches, Plan, concat_ranges
from tfpipe.plan.randomness import ORDER, PARTS, RUNS, permutation, random_bits
from tfpipe.plan.sampling import DrawnPlan, drawn_from

_LONGEST_CYCLE = 2**14  # steps after which the parts' numbers of rows repeat


def joined(plans: Sequence[Plan], weights: Any) -> Plan:
    """A mixture of the plans, or without weights their concatenation."""
    if weights is None:
        return concatenated(plans)
    return mixed(plans, weights)


def concatenated(plans: Sequence[Plan]) -> Plan:
    base = _common_base(plans)
    remainder = plans[0].remainder
    if all(plan is plan.base for plan in plans):
        return replace(base, remainder=remainder)
    return _chain(base, remainder, parts_of(plans))


def mixed(plans: Sequence[Plan], weights: Any) -> Plan:
    if not is_list(weights) or len(weights) != len(plans):
        raise UsageError(f"weights needs a number for each of {len(plans)} parts, not {weights!r}.")
    for weight in weights:
        if not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
            raise UsageError(
                f"Each weight must be a number above 0, not {weight!r}. Leave unwanted parts out."
            )
    largest = float(max(weights))
    # As fractions, so that 0.7 to 0.3 is exactly 7 to 3.
    ratios = [Fraction(float(weight) / largest).limit_denominator(10**6) for weight in weights]
    return _mix(_common_base(plans), plans[0].remainder, parts_of(plans), ratios)


def _common_base(plans: Sequence[Plan]) -> Plan:
    bases = [plan.base for plan in plans]
    first_with_own_order = next((base for base in bases if not base.windowed), bases[0])
    shuffle = any(base.shuffle for base in bases)
    return replace(first_with_own_order.join(bases), seed=bases[0].seed, shuffle=shuffle)


@dataclass(frozen=True)
class JoinedPart:
    """One of the plans in a join."""

    plan: Plan
    positions: range | np.ndarray  # its examples' numbers in the joined plan

    def outer(self, examples: np.ndarray) -> np.ndarray:
        """Turns the part's own example numbers into those of the joined plan."""
        if isinstance(self.positions, range):
            return examples + self.positions.start
        return self.positions[examples]

    def select(self, position: np.ndarray) -> "JoinedPart | None":
        """`position` has each joined example's position in the selection, or -1 if it is out."""
        new_positions = position[self.outer(np.arange(self.plan.size))]
        kept = np.flatnonzero(new_positions >= 0)
        kept = kept[np.argsort(new_positions[kept])]
        if not len(kept):
            return None
        return JoinedPart(self.plan.select(kept), new_positions[kept])


def parts_of(plans: Sequence[Plan]) -> list[JoinedPart]:
    parts = []
    first = 0
    for number, plan in enumerate(plans):
        # Give each part its own seed, or parts of equal size would be shuffled alike.
        seed = int(random_bits(np.array([number]), PARTS, plan.seed)[0])
        plan = replace(plan, seed=seed, remainder="pad")
        parts.append(JoinedPart(plan, range(first, first + plan.size)))
        first += plan.size
    return parts


@dataclass(frozen=True, kw_only=True)
class JoinedPlan(DrawnPlan):
    parts: Sequence[JoinedPart] = field(repr=False, compare=False)

    @property
    def background(self) -> bool:
        return all(part.plan.background for part in self.parts)

    def settings(self) -> dict[str, object]:
        parts = [{"examples": p.plan.num_examples, **p.plan.settings()} for p in self.parts]
        return super().settings() | {"parts": parts}


def selected_parts(parts: Sequence[JoinedPart], positions: np.ndarray) -> dict[int, JoinedPart]:
    """The parts that keep any example in a selection, by their numbers."""
    position = np.full(sum(part.plan.size for part in parts), -1)
    position[positions] = np.arange(len(positions))
    selected = [part.select(position) for part in parts]
    return {number: part for number, part in enumerate(selected) if part}


def _chain(base: Plan, remainder: str, parts: Sequence[JoinedPart]) -> Plan:
    count = sum(part.plan.num_examples for part in parts)
    return ChainPlan(count, **drawn_from(base, remainder), parts=parts)


@dataclass(frozen=True, kw_only=True)
class ChainPlan(JoinedPlan):
    """An epoch of each part, shuffled together. Only parts that draw examples need it."""

    @property
    def windowed(self) -> bool:
        return False

    def select(self, positions: np.ndarray) -> Plan:
        kept = selected_parts(self.parts, positions)
        return _chain(self._over(positions), self.remainder, [*kept.values()])

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        draws = np.concatenate([part.outer(part.plan.order(epoch)) for part in self.parts])
        if self.shuffle:
            draws = self._dealt(draws[permutation(len(draws), ORDER, self.seed, epoch)], epoch)
        return draws[start:stop]


class Schedule:
    """Which part of a mixture each row belongs to.

    A part's rows are spread evenly over a batch, so that each rank gets about the same shares too.
    """

    def __init__(self, weights: Sequence[Fraction], rows: int) -> None:
        counts = _cycle([rows * weight / sum(weights) for weight in weights], rows)
        if not counts.any(axis=0).all():
            raise UsageError(f"A weight is too small to get a row in {len(counts):,} batches.")
        # For each step of the cycle, and for its end: the rows that each part has had before.
        self.before = np.vstack([np.zeros_like(counts[0]), np.cumsum(counts, axis=0)])
        distinct_counts, pattern_of_step = np.unique(counts, axis=0, return_inverse=True)
        self.patterns = np.array([_spread(of_step) for of_step in distinct_counts])
        self.pattern_of_step = pattern_of_step.ravel()
        self.cycle_length = len(counts)

    def owners(self, steps: range) -> np.ndarray:
        """The part of each row, as `(steps, rows)`."""
        in_cycle = np.arange(steps.start, steps.stop) % self.cycle_length
        return self.patterns[self.pattern_of_step[in_cycle]]

    def drawn(self, step: int) -> np.ndarray:
        """How many rows each part has before that step."""
        cycles, rest = divmod(step, self.cycle_length)
        return cycles * self.before[-1] + self.before[rest]

    def place(self, part: int, draw: int) -> int:
        """The position in the epoch of a part's row number `draw`."""
        cycles, rest = divmod(draw, int(self.before[-1, part]))
        step = int(np.searchsorted(self.before[:, part], rest, "right")) - 1
        pattern = self.patterns[self.pattern_of_step[step]]
        row = np.flatnonzero(pattern == part)[rest - self.before[step, part]]
        return (cycles * self.cycle_length + step) * len(pattern) + int(row)


def _cycle(shares: list[Fraction], rows: int) -> np.ndarray:
    """Each part's number of rows in each step, until the pattern repeats.

    A part gets the whole rows of its share. Spare rows go to those with the most fractions carried.
    """
    unit = math.lcm(*(share.denominator for share in shares))
    counts = np.tile([int(share) for share in shares], (min(unit, _LONGEST_CYCLE), 1))
    earns = {part: int(share % 1 * unit) for part, share in enumerate(shares) if share % 1}
    owed = dict.fromkeys(earns, 0)
    spare = rows - int(counts[0].sum())
    for step in range(len(counts)):
        owed = {part: owed[part] + earns[part] for part in earns}
        for part in sorted(owed, key=owed.__getitem__, reverse=True)[:spare]:
            owed[part] -= unit
            counts[step, part] += 1
    return counts


def _spread(counts: np.ndarray) -> np.ndarray:
    """Each row's part in a batch with `counts` rows of the parts, evenly interleaved."""
    places = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    parts = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return parts[np.argsort(places, kind="stable")]


def _mix(
    base: Plan, remainder: str, parts: Sequence[JoinedPart], weights: Sequence[Fraction]
) -> Plan:
    schedule = Schedule(weights, base.global_batch_size)
    count = 1 + max(schedule.place(k, part.plan.num_examples - 1) for k, part in enumerate(parts))
    return MixPlan(
        count, **drawn_from(base, remainder), parts=parts, weights=weights, schedule=schedule
    )


@dataclass(frozen=True, kw_only=True)
class MixPlan(JoinedPlan):
    """Each part repeats its own epochs, until every part has finished one."""

    weights: Sequence[Fraction] = field(repr=False)
    schedule: Schedule = field(repr=False, compare=False)

    @property
    def windowed(self) -> bool:
        return all(part.plan.windowed for part in self.parts)

    def settings(self) -> dict[str, object]:
        shares = [str(weight / sum(self.weights)) for weight in self.weights]
        return super().settings() | {"shares": shares}

    def select(self, positions: np.ndarray) -> Plan:
        kept = selected_parts(self.parts, positions)
        return _mix(
            self._over(positions), self.remainder, [*kept.values()], [self.weights[k] for k in kept]
        )

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        if stop is None:
            stop = self.num_examples
        if self.windowed:
            steps = range(start // self.global_batch_size, -(-stop // self.global_batch_size))
        else:
            steps = range(-(-self.num_examples // self.global_batch_size))
        first = steps.start * self.global_batch_size
        return self.layout(epoch, steps).index[start - first : stop - first]

    def layout(self, epoch: int, steps: range | None = None) -> GlobalBatches:
        steps = steps or range(self.steps_per_epoch)
        size = self.global_batch_size
        owners = self.schedule.owners(steps)
        index: np.ndarray = np.empty(owners.shape, np.int64)
        for number, part in enumerate(self.parts):
            in_part = owners == number
            index[in_part] = part.outer(
                self._draws(number, epoch, steps.start, in_part.sum(axis=1))
            )
        bounds = np.arange(len(steps) + 1) * size
        index = index.ravel()
        valid = np.arange(len(index)) < self.num_examples - steps.start * size
        return GlobalBatches(index, valid, bounds, self.over.widths(index, bounds))

    def _draws(self, number: int, epoch: int, step: int, rows: np.ndarray) -> np.ndarray:
        """A part's examples for some steps from `step` on, in each of which it has `rows`."""
        plan = self.parts[number].plan
        last_step, real_in_last_step = divmod(self.num_examples, self.global_batch_size)
        in_last_step = self.schedule.owners(range(last_step, last_step + 1))[0] == number
        before_last_step = self.schedule.drawn(last_step)[number]
        draws_in_epoch = int(before_last_step + in_last_step[:real_in_last_step].sum())

        wanted = np.arange(rows.sum()) + self.schedule.drawn(step)[number]
        # Filler repeats the previous step's examples, which are still in memory.
        is_filler = wanted >= draws_in_epoch
        wanted[is_filler] = np.maximum(wanted[is_filler] - in_last_step.sum(), 0)
        if not len(wanted):
            return wanted
        if not self.windowed:
            cells = Cells(
                step=np.repeat(np.arange(len(rows)), rows),
                row=concat_ranges(np.zeros_like(rows), rows),
                rows=np.repeat(rows, rows),
            )

        # The part goes through its own epochs, one after another. Each is a pass.
        low = int(wanted.min())
        high = int(wanted.max()) + 1
        passes_per_epoch = -(-draws_in_epoch // plan.num_examples)
        passes = []
        for pass_start in range(low - low % plan.num_examples, high, plan.num_examples):
            start = max(low, pass_start)
            stop = min(high, pass_start + plan.num_examples)
            part_epoch = epoch * passes_per_epoch + pass_start // plan.num_examples
            order = plan.draws(part_epoch, start - pass_start, stop - pass_start)
            if not plan.base.windowed:
                cells_of_pass = Cells(*(array[start:stop] for array in cells))
                order = plan.base.deal(order, cells_of_pass, RUNS, self.seed, epoch)
            passes.append(order)
        return np.concatenate(passes)[wanted - low]
