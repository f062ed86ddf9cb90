"""The plan for texts with targets, whose batches have two widths."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tfpipe.errors import UsageError
from tfpipe.plan import Plan
from tfpipe.text.buckets import BucketPlan


class _Bucket(NamedTuple):
    """Some examples, sorted so that the best way to split them is after the first `cut`."""

    examples: np.ndarray
    cut: int
    saving: int  # the padding tokens that this split saves


@dataclass(frozen=True)
class PairPlan(BucketPlan):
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
        return np.column_stack([BucketPlan._widths(self, side) for side in both])[:-1]

    @cached_property
    def _buckets(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's bucket, and each bucket's widths."""
        needed, size = self._rounded_up(self.sizes), self.global_batch_size
        most = self.buckets if isinstance(self.buckets, int) else (len(self.buckets or ()) + 1) ** 2
        found = [_best_cut(np.arange(self.num_examples), needed, size)]
        while len(found) < most and (savings := [b.saving for b in found]) and max(savings):
            examples, cut, _ = found[at := savings.index(max(savings))]
            found[at : at + 1] = [_best_cut(e, needed, size) for e in np.split(examples, [cut])]
        owner = np.empty(self.num_examples, np.int32)
        for number, bucket in enumerate(found):
            owner[bucket.examples] = number
        return owner, np.array([needed[bucket.examples].max(axis=0) for bucket in found])

    @cached_property
    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        (owner, shapes), size = self._buckets, self.global_batch_size
        rows: list[int] = []
        buckets: list[int] = []
        for number, count in enumerate(np.bincount(owner).tolist()):
            batches = count // size if self.remainder == "drop" else -(-count // size)
            together = max(1, (self.max_tokens or 0) // (size * int(shapes[number].sum())))
            whole, rest = divmod(batches, together)
            rows += [together * size] * whole + [rest * size] * bool(rest)
            buckets += [number] * (whole + bool(rest))
        return np.array(rows), shapes[buckets]

    def _in_buckets(self, count: int, epoch: int) -> np.ndarray:
        every = self._shuffled(self.num_examples, epoch)
        return every[np.argsort(self._buckets[0][every], kind="stable")][:count]


def _best_cut(examples: np.ndarray, needed: np.ndarray, size: int) -> _Bucket:
    """The split of `examples`, after a whole number of batches, that saves the most padding."""
    best, count = _Bucket(examples, 0, 0), len(examples)
    cuts = np.arange(size, count - size + 1, size)
    for side in (0, 1) if len(cuts) else ():
        own = needed[examples]
        order = np.lexsort((-own[:, 1 - side], -own[:, side]))
        head = np.maximum.accumulate(own[order]).sum(axis=1)
        tail = np.maximum.accumulate(own[order[::-1]]).sum(axis=1)[::-1]
        savings = count * head[-1] - cuts * head[cuts - 1] - (count - cuts) * tail[cuts]
        if savings.max() > best.saving:
            best = _Bucket(examples[order], int(cuts[savings.argmax()]), int(savings.max()))
    return best
