"""The plans for padded texts: the batches' widths, and which texts share a batch."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tfpipe.arguments import check_int
from tfpipe.errors import UsageError
from tfpipe.plan.order import Cells, GlobalBatches, Plan, concat_ranges
from tfpipe.plan.randomness import BATCHES, ORDER, RUNS, permutation, random_bits, uniform


@dataclass(frozen=True)
class LengthBucketPlan(Plan):
    """Sorts the examples, longest first, and cuts them into whole batches.

    So only the narrowest batch has filler rows.
    """

    buckets: int | tuple[int, ...] | None = 16
    noise: float = 0.1
    pad_to_multiple_of: int = 1
    max_tokens: int | None = None
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("pad_to_multiple_of", self.pad_to_multiple_of)
        if self.buckets is not None:
            if isinstance(self.buckets, tuple):
                numbers = self.buckets
            else:
                numbers = (self.buckets,)
            for number in numbers or (0,):
                check_int("buckets", number)
        if not 0 <= self.noise <= 1:
            raise UsageError(f"noise is a share from 0 to 1, not {self.noise!r}.")
        if self.max_tokens is not None:
            check_int("max_tokens", self.max_tokens)
            if self.buckets is None:
                raise UsageError("max_tokens needs buckets, or epochs would differ in length.")
            widest = int(self._widest().sum())
            if self.max_tokens < widest * self.global_batch_size:
                raise UsageError(
                    f"A batch of the longest texts has {self.global_batch_size} x {widest} tokens, "
                    f"more than max_tokens={self.max_tokens}. Raise it, or set max_length."
                )
            if not self.steps_per_epoch:
                raise UsageError("No batch is full, so remainder='drop' leaves nothing.")

    @property
    def sizes(self) -> np.ndarray:
        """Each example's length. `PairPlan` has two for each."""
        return self.lengths

    @property
    def steps_per_epoch(self) -> int:
        if self._bucketed:
            return len(self._steps[0])
        return super().steps_per_epoch

    @property
    def rows_vary(self) -> bool:
        return self.max_tokens is not None

    @property
    def windowed(self) -> bool:
        return False

    def examples_in(self, epoch: int, steps: range) -> int:
        if not (self._bucketed and self.rows_vary):
            return super().examples_in(epoch, steps)
        layout = self.layout(epoch)
        return int(layout.valid[layout.bounds[steps.start] : layout.bounds[steps.stop]].sum())

    def once(self) -> Plan:
        return replace(self, shuffle=True, remainder="pad")

    def select(self, positions: np.ndarray) -> Plan:
        return self._over(self.lengths[positions])

    def join(self, plans: Sequence[Plan]) -> Plan:
        texts = [plan.lengths for plan in plans if type(plan) is LengthBucketPlan]
        if len(texts) < len(plans):
            raise UsageError(
                "Texts from from_text or from_sequences can only be joined with texts, and those "
                "with targets only with others that have some."
            )
        return self._over(np.concatenate(texts))

    def _over(self, lengths: np.ndarray) -> Plan:
        return replace(self, num_examples=len(lengths), lengths=lengths)

    def deal(self, examples: np.ndarray, cells: Cells, *key: int) -> np.ndarray:
        """Arranges drawn examples so that those of similar length share a step.

        The steps are ranked at random, and the longest examples go to the first. All parts of a
        mixture use the same ranking, so their long examples land in the same batches.
        """
        if not self.shuffle:
            return examples
        dealt = np.empty_like(examples)
        by_rank_of_step = np.argsort(random_bits(cells.step, *key), kind="stable")
        dealt[by_rank_of_step] = self._noisy(examples, *key)
        return dealt

    def widths(self, index: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """The widths of a sampler's or a mixture's batches, chosen among this plan's own."""
        longest = np.maximum.reduceat(self.lengths[index], bounds[:-1])
        if self.buckets is None:
            return self._widths(longest)
        allowed = np.unique(self._steps[1])
        return allowed[np.searchsorted(allowed, longest)]

    def layout(self, epoch: int, steps: range | None = None) -> GlobalBatches:
        if not self.shuffle:
            plain = Plan(self.size, self.global_batch_size, 0, False, self.remainder).layout(epoch)
            longest = np.maximum.reduceat(self.sizes[plain.index], plain.bounds[:-1])
            return replace(plain, widths=self._widths(longest))
        if self._bucketed:
            rows, widths = self._steps
            index = self._in_buckets(int(rows.sum()), epoch)
        else:
            rows = np.full(self.steps_per_epoch, self.global_batch_size)
            index = self._noisy(self._shuffled(int(rows.sum()), epoch), RUNS, self.seed, epoch)
        starts = np.cumsum(rows) - rows
        real_rows = len(index)
        filler = np.resize(index[starts[-1] :], rows.sum() - real_rows)
        index = np.concatenate([index, filler])
        if not self._bucketed:
            widths = self._widths(np.maximum.reduceat(self.sizes[index], starts))

        # Shuffle the steps. The one with filler stays last.
        full_steps = len(rows) - 1 if len(filler) else len(rows)
        shuffled = permutation(full_steps, BATCHES, self.seed, epoch)
        step_order = np.append(shuffled, np.arange(full_steps, len(rows)))
        cells = concat_ranges(starts[step_order], rows[step_order])
        bounds = np.concatenate([[0], np.cumsum(rows[step_order])])
        return GlobalBatches(index[cells], cells < real_rows, bounds, widths[step_order])

    @property
    def _bucketed(self) -> bool:
        return self.shuffle and self.buckets is not None

    @cached_property
    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Each step's rows and width, widest first.

        They fit every epoch: dropping examples can only move the others to wider batches.
        """
        size = self.global_batch_size
        needed = self._widths(np.sort(self.lengths)[::-1][::size])
        rows: list[int] = []
        widths: list[int] = []
        taken = 0
        for width in np.unique(needed)[::-1].tolist():
            rows_in_step = size * max(1, (self.max_tokens or 0) // (size * width))
            until = min(size * int(np.count_nonzero(needed >= width)), self.num_examples)
            count = max(
                0, -(-(until - taken) // rows_in_step)
            )  # narrower examples fill its last batch
            rows += [rows_in_step] * count
            widths += [width] * count
            taken += rows_in_step * count
        steps = len(rows) - (self.remainder == "drop" and taken > self.num_examples)
        return np.array(rows[:steps]), np.array(widths[:steps])

    def _shuffled(self, count: int, epoch: int) -> np.ndarray:
        """The epoch's first `count` examples in random order. The others are dropped."""
        order = permutation(self.num_examples, ORDER, self.seed, epoch)[:count]
        # Not `_narrow`: the layout keeps this type, and sums of 8 or 16 bits would overflow.
        if self.num_examples < 2**31:
            return order.astype(np.int32)
        return order

    def _in_buckets(self, count: int, epoch: int) -> np.ndarray:
        """At most `count` examples, sorted by bucket, widest first, and shuffled within each."""
        rows, widths = self._steps
        order = self._shuffled(count, epoch)
        order = order[np.argsort(~_narrow(self.lengths)[order], kind="stable")]
        mixed = _narrow(permutation(len(order), RUNS, self.seed, epoch))
        return order[mixed[np.argsort(~np.repeat(_narrow(widths), rows)[mixed], kind="stable")]]

    def _noisy(self, order: np.ndarray, *key: int) -> np.ndarray:
        """Sorts `order` longest first, after varying each length at random by up to `noise`."""
        shift = 2 * uniform(order, *key) - 1
        if len(order):
            total = self.sizes[order].reshape(len(order), -1).sum(axis=1)
        else:
            total = shift
        return order[np.argsort(-total * (1 + self.noise * shift), kind="stable")]

    def _rounded(self, lengths: np.ndarray) -> np.ndarray:
        return -(-np.maximum(lengths, 1) // self.pad_to_multiple_of) * self.pad_to_multiple_of

    def _widest(self) -> np.ndarray:
        return self._widths(self.sizes.max(axis=0, keepdims=True))

    def _widths(self, longest: np.ndarray) -> np.ndarray:
        """A width for each batch, given the length of its longest example."""
        needed = self._rounded(longest.astype(np.int64))
        if self.buckets is None:
            return needed
        if isinstance(self.buckets, tuple):
            allowed = np.unique(self._rounded(np.array(self.buckets)))
            allowed = np.append(allowed, max(allowed[-1], needed.max()))
        else:
            allowed = best_widths(needed, self.buckets)
        return allowed[np.searchsorted(allowed, needed)]


def _narrow(numbers: np.ndarray) -> np.ndarray:
    """In the smallest signed type, which saves memory and lets NumPy sort by radix."""
    return numbers.astype(np.min_scalar_type(~int(numbers.max())))


def best_widths(needed: np.ndarray, most: int) -> np.ndarray:
    """The widths, at most `most` and ascending, that pad the `needed` widths the least."""
    distinct, counts = np.unique(needed, return_counts=True)
    if len(distinct) <= most:
        return distinct
    widths = distinct[::-1].tolist()
    before = [0, *np.cumsum(counts[::-1]).tolist()]
    # Dynamic programming with the convex hull trick. Each round allows one more bucket, and cost[j]
    # is the least total width of the batches that need the j largest widths. A last bucket from i
    # adds widths[i] * (before[j] - before[i]), which is a line in before[j].
    cost = [widths[0] * count for count in before]
    origins = []
    for _ in range(most - 1):
        hull: deque[tuple[int, int, int]] = deque()
        better = [0]
        origin = [0]
        for i, slope in enumerate(widths):
            offset = cost[i] - slope * before[i]
            x = before[i + 1]
            while len(hull) > 1:
                s1, o1, _ = hull[-2]
                s2, o2, _ = hull[-1]
                if (offset - o1) * (s1 - s2) > (o2 - o1) * (s1 - slope):
                    break
                hull.pop()
            hull.append((slope, offset, i))
            while len(hull) > 1 and hull[1][0] * x + hull[1][1] <= hull[0][0] * x + hull[0][1]:
                hull.popleft()
            better.append(hull[0][0] * x + hull[0][1])
            origin.append(hull[0][2])
        cost = better
        origins.append(origin)
    chosen = {widths[0]}
    end = len(widths)
    for origin in reversed(origins):
        end = origin[end]
        chosen.add(widths[end])
    return np.array(sorted(chosen))


class _LengthBucket(NamedTuple):
    """Some examples, sorted so that the best way to split them is after the first `cut`."""

    examples: np.ndarray
    cut: int
    saving: int  # the padding tokens that this split saves


@dataclass(frozen=True)
class PairPlan(LengthBucketPlan):
    """Makes buckets by repeated splits, on the text's length or the target's.

    Each split is the one that saves the most padding. All buckets but the last hold whole batches,
    so the last one gets the filler rows, or loses the remainder.
    """

    targets: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False, compare=False)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.column_stack([self.lengths, self.targets])

    def select(self, positions: np.ndarray) -> Plan:
        return self._of(self.sizes[positions])

    def join(self, plans: Sequence[Plan]) -> Plan:
        pairs = [plan.sizes for plan in plans if isinstance(plan, PairPlan)]
        if len(pairs) < len(plans):
            raise UsageError("Texts with targets can only be joined with texts with targets.")
        return self._of(np.concatenate(pairs))

    def _of(self, sizes: np.ndarray) -> Plan:
        return replace(self, num_examples=len(sizes), lengths=sizes[:, 0], targets=sizes[:, 1])

    def widths(self, index: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        return self._widths(np.maximum.reduceat(self.sizes[index], bounds[:-1]))

    def _widths(self, longest: np.ndarray) -> np.ndarray:
        """For batches that mix buckets: the smallest shape that fits each, or else the widest."""
        if not isinstance(self.buckets, int):
            return self._rounded_up(longest)
        shapes = self._buckets[1]
        shapes = np.vstack([shapes[np.argsort(shapes.sum(axis=1), kind="stable")], shapes.max(0)])
        return shapes[(shapes >= longest[:, None]).all(axis=2).argmax(axis=1)]

    def _rounded_up(self, sizes: np.ndarray) -> np.ndarray:
        if not isinstance(self.buckets, tuple):
            return self._rounded(sizes)
        # Add the longest example, so that the width beyond the listed ones is always the same.
        both = np.vstack([sizes, self.sizes.max(axis=0)]).T
        return np.column_stack([LengthBucketPlan._widths(self, side) for side in both])[:-1]

    @cached_property
    def _buckets(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's bucket, and each bucket's widths."""
        needed = self._rounded_up(self.sizes)
        size = self.global_batch_size
        if isinstance(self.buckets, int):
            most = self.buckets
        else:
            most = (len(self.buckets or ()) + 1) ** 2
        buckets = [_best_cut(np.arange(self.num_examples), needed, size)]
        while len(buckets) < most:
            savings = [bucket.saving for bucket in buckets]
            if not max(savings):
                break
            best = savings.index(max(savings))
            halves = np.split(buckets[best].examples, [buckets[best].cut])
            buckets[best : best + 1] = [_best_cut(half, needed, size) for half in halves]
        owner = np.empty(self.num_examples, np.int32)
        for number, bucket in enumerate(buckets):
            owner[bucket.examples] = number
        return owner, np.array([needed[bucket.examples].max(axis=0) for bucket in buckets])

    @cached_property
    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        owner, shapes = self._buckets
        size = self.global_batch_size
        rows: list[int] = []
        buckets: list[int] = []
        for number, count in enumerate(np.bincount(owner).tolist()):
            if self.remainder == "drop":
                batches = count // size
            else:
                batches = -(-count // size)
            together = max(1, (self.max_tokens or 0) // (size * int(shapes[number].sum())))
            whole, rest = divmod(batches, together)
            rows += [together * size] * whole + [rest * size] * bool(rest)
            buckets += [number] * (whole + bool(rest))
        return np.array(rows), shapes[buckets]

    def _in_buckets(self, count: int, epoch: int) -> np.ndarray:
        every = self._shuffled(self.num_examples, epoch)
        return every[np.argsort(self._buckets[0][every], kind="stable")][:count]


def _best_cut(examples: np.ndarray, needed: np.ndarray, size: int) -> _LengthBucket:
    """The split of `examples`, after a whole number of batches, that saves the most padding."""
    best = _LengthBucket(examples, 0, 0)
    count = len(examples)
    cuts = np.arange(size, count - size + 1, size)
    if not len(cuts):
        return best
    widths = needed[examples]
    for side in (0, 1):
        order = np.lexsort((-widths[:, 1 - side], -widths[:, side]))
        head = np.maximum.accumulate(widths[order]).sum(axis=1)
        tail = np.maximum.accumulate(widths[order[::-1]]).sum(axis=1)[::-1]
        savings = count * head[-1] - cuts * head[cuts - 1] - (count - cuts) * tail[cuts]
        if savings.max() > best.saving:
            best = _LengthBucket(examples[order], int(cuts[savings.argmax()]), int(savings.max()))
    return best
