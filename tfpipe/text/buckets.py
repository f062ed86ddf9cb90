"""The plan for padded texts: the batches' widths, and which texts share a batch."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tfpipe.errors import UsageError, check_int
from tfpipe.plan import (
    BATCHES,
    ORDER,
    RUNS,
    Cells,
    Layout,
    Plan,
    permutation,
    random_bits,
    spans,
    uniform,
)


@dataclass(frozen=True)
class BucketPlan(Plan):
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
            for number in (
                self.buckets or [0] if isinstance(self.buckets, tuple) else [self.buckets]
            ):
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
        return len(self._steps[0]) if self._bucketed else super().steps_per_epoch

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
        texts = [plan.lengths for plan in plans if type(plan) is BucketPlan]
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
        dealt[np.argsort(random_bits(cells.step, *key), kind="stable")] = self._noisy(
            examples, *key
        )
        return dealt

    def widths(self, index: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """The widths of a sampler's or a mixture's batches, chosen among this plan's own."""
        longest = np.maximum.reduceat(self.lengths[index], bounds[:-1])
        if self.buckets is None:
            return self._widths(longest)
        allowed = np.unique(self._steps[1])
        return allowed[np.searchsorted(allowed, longest)]

    def layout(self, epoch: int, steps: range | None = None) -> Layout:
        if not self.shuffle:
            plain = Plan(self.size, self.global_batch_size, 0, False, self.remainder).layout(epoch)
            longest = np.maximum.reduceat(self.sizes[plain.index], plain.bounds[:-1])
            return replace(plain, widths=self._widths(longest))
        if self._bucketed:
            rows, widths = self._steps
        else:
            rows = np.full(self.steps_per_epoch, self.global_batch_size)
        starts = np.cumsum(rows) - rows
        if self._bucketed:
            index = self._in_buckets(int(rows.sum()), epoch)
        else:
            index = self._noisy(self._shuffled(int(rows.sum()), epoch), RUNS, self.seed, epoch)
        count = len(index)
        index = np.concatenate([index, np.resize(index[starts[-1] :], rows.sum() - count)])
        if not self._bucketed:
            widths = self._widths(np.maximum.reduceat(self.sizes[index], starts))

        full = len(rows) - (count < len(index))
        turn = np.append(permutation(full, BATCHES, self.seed, epoch), np.arange(full, len(rows)))
        cells = spans(starts[turn], rows[turn])
        bounds = np.concatenate([[0], np.cumsum(rows[turn])])
        return Layout(index[cells], cells < count, bounds, widths[turn])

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
            many = size * max(1, (self.max_tokens or 0) // (size * width))
            until = min(size * int(np.count_nonzero(needed >= width)), self.num_examples)
            count = max(0, -(-(until - taken) // many))  # narrower examples fill its last batch
            rows += [many] * count
            widths += [width] * count
            taken += many * count
        steps = len(rows) - (self.remainder == "drop" and taken > self.num_examples)
        return np.array(rows[:steps]), np.array(widths[:steps])

    def _shuffled(self, count: int, epoch: int) -> np.ndarray:
        """The epoch's first `count` examples in random order. The others are dropped."""
        order = permutation(self.num_examples, ORDER, self.seed, epoch)[:count]
        # Not `_narrow`: the layout keeps this type, and sums of 8 or 16 bits would overflow.
        return order.astype(np.int32) if self.num_examples < 2**31 else order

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
        total = self.sizes[order].reshape(len(order), -1).sum(axis=1) if len(order) else shift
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
    widths, before = distinct[::-1].tolist(), [0, *np.cumsum(counts[::-1]).tolist()]
    # Dynamic programming with the convex hull trick. Each round allows one more bucket, and cost[j]
    # is the least total width of the batches that need the j largest widths. A last bucket from i
    # adds widths[i] * (before[j] - before[i]), which is a line in before[j].
    cost = [widths[0] * count for count in before]
    origins = []
    for _ in range(most - 1):
        hull: deque[tuple[int, int, int]] = deque()
        better, origin = [0], [0]
        for i, slope in enumerate(widths):
            offset, x = cost[i] - slope * before[i], before[i + 1]
            while len(hull) > 1:
                (s1, o1, _), (s2, o2, _) = hull[-2], hull[-1]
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
    chosen, end = {widths[0]}, len(widths)
    for origin in reversed(origins):
        end = origin[end]
        chosen.add(widths[end])
    return np.array(sorted(chosen))
