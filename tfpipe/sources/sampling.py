"""Orders of the user's own."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError, check_int
from tfpipe.plan import AUGMENT, ORDER, Plan, Rows, random_bits, uniform
from tfpipe.sources import seeding


@dataclass(frozen=True)
class Weighted:
    shares: np.ndarray  # cumulative, ending in 1
    count: int

    def draw(self, bits: int) -> np.ndarray:
        return np.searchsorted(self.shares, uniform(np.arange(self.count), bits), "right")


def weighted(weights: Sequence[float] | np.ndarray, count: int | None = None) -> Weighted:
    """A sampler that draws `count` items an epoch, with replacement, each by its weight."""
    values = np.asarray(weights, float)
    if values.ndim != 1 or not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise UsageError("weights must be a finite number for each item: none below 0, not all 0.")
    check_int("count", count := len(values) if count is None else count)
    totals = np.cumsum(values)
    return Weighted(totals / totals[-1], count)


def balanced(labels: Sequence[Any], count: int | None = None) -> Weighted:
    """A sampler that draws every class equally often."""
    _, kind, sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    return weighted(1 / sizes[kind], count)


def draw(sampler: Any, size: int, seed: int, epoch: int) -> np.ndarray:
    """An epoch's order. It is the same on all ranks, since the global generators are seeded."""
    bits = int(random_bits(np.zeros(1), ORDER, seed, epoch)[0])
    if isinstance(sampler, Weighted):
        if len(sampler.shares) != size:
            raise UsageError(f"There are {len(sampler.shares):,} weights for {size:,} items.")
        return sampler.draw(bits)
    if getattr(sampler, "num_replicas", 1) > 1:
        raise UsageError("tfpipe divides the order among the ranks. Drop the DistributedSampler.")
    with seeding.borrowed(bits):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        if getattr(sampler, "generator", None) is not None:  # its state would depend on the past
            sampler = copy.copy(sampler)
            sampler.generator = None
        order = np.array(list(sampler(epoch) if callable(sampler) else sampler))
    if not (
        order.ndim == 1 and order.dtype.kind in "iu" and 0 <= order.min() <= order.max() < size
    ):
        raise DataError(
            f"In epoch {epoch}, the sampler must give item numbers from 0 to {size - 1}. "
            "It can't be a batch sampler, or an iterator that is used up."
        )
    return order.astype(np.int64)


@dataclass(frozen=True)
class SamplerPlan(Plan):
    """`num_examples` counts the draws of an epoch, and `size` the source's items."""

    size: int = 0
    sampler: Any = field(default=None, repr=False, compare=False)

    def settings(self) -> dict[str, object]:
        return super().settings() | {"sampler's first draws": self.order(0)[:8].tolist()}

    def once(self) -> Plan:
        return Plan(self.size, self.global_batch_size, self.seed, shuffle=False)

    def order(self, epoch: int) -> np.ndarray:
        order = draw(self.sampler, self.size, self.seed, epoch)
        if len(order) != self.num_examples:
            raise DataError(
                f"The sampler gave {len(order):,} items in epoch {epoch}, but "
                f"{self.num_examples:,} in the first. It must give as many in each."
            )
        return order

    def bits(self, rows: Rows) -> np.ndarray:
        # By place, so that an item that is drawn twice is augmented in two ways.
        return random_bits(rows.cells, AUGMENT, self.seed, rows.epoch)
