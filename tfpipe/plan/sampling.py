"""Plans that draw examples, so that an epoch may repeat some and leave out others."""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tfpipe import seeding
from tfpipe.arguments import check_int
from tfpipe.errors import DataError, UsageError
from tfpipe.plan.order import Cells, Plan
from tfpipe.plan.randomness import AUGMENT, ORDER, RUNS, random_bits, uniform
from tfpipe.plan.splitting import squeeze_classes


@dataclass(frozen=True)
class Weighted:
    shares: np.ndarray  # cumulative, ending in 1
    count: int


def weighted(weights: Sequence[float] | np.ndarray, count: int | None = None) -> Weighted:
    """Returns a sampler for `Pipeline.sample` that draws examples with replacement.

    `weights` has a number for each example, and an example's chance is in proportion to it. An
    epoch has `count` draws, by default as many as there are examples. It raises `UsageError` if a
    weight is negative or not finite, or if all are 0.
    """
    try:
        values = np.asarray(weights, float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"weights must be a number for each item ({error}).") from error
    if values.ndim != 1 or not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise UsageError("weights must be a finite number for each item: none below 0, not all 0.")
    if count is None:
        count = len(values)
    check_int("count", count)
    totals = np.cumsum(values)
    return Weighted(totals / totals[-1], count)


def balanced(labels: Sequence[Any] | np.ndarray, count: int | None = None) -> Weighted:
    """Returns a sampler for `Pipeline.sample` that draws every class equally often.

    `labels` has a class for each example, or a row of 0/1 flags. With flags, a draw picks a class
    and then an example that has it, and having no flag counts as a class. `count` is as in
    `weighted`.
    """
    values = squeeze_classes(np.asarray(labels))
    if values.ndim == 2:
        flags = np.column_stack([values > 0, ~(values > 0).any(axis=1)])
        return weighted((flags / np.maximum(flags.sum(axis=0), 1)).sum(axis=1), count)
    _, class_of, class_sizes = np.unique(values, return_inverse=True, return_counts=True)
    return weighted(1 / class_sizes[class_of], count)


@dataclass(frozen=True, kw_only=True)
class DrawnPlan(Plan):
    """`num_examples` counts an epoch's draws from the examples of `over`, a builder's plan."""

    over: Plan = field(repr=False)

    @property
    def base(self) -> Plan:
        return self.over

    def settings(self) -> dict[str, object]:
        return self.over.settings() | {"seed": int(self.seed), "remainder": self.remainder}

    def once(self) -> Plan:
        return self.over.once()

    def bits(self, epoch: int, index: np.ndarray, places: np.ndarray) -> np.ndarray:
        # By place, so that an example that is drawn twice is augmented in two ways.
        return random_bits(places, AUGMENT, self.seed, epoch)

    def _over(self, positions: np.ndarray) -> Plan:
        return replace(self.over, seed=self.seed).select(positions)

    def _dealt(self, draws: np.ndarray, epoch: int) -> np.ndarray:
        """A whole epoch's draws, in the order that is cheapest to read."""
        size = self.global_batch_size
        kept = min(len(draws), self.steps_per_epoch * size)  # drop at random, before dealing
        dealt = self.over.deal(draws[:kept], Cells.of_batches(kept, size), RUNS, self.seed, epoch)
        return np.concatenate([dealt, draws[kept:]])


def drawn_from(base: Plan, remainder: str) -> dict[str, Any]:
    """The arguments of a `DrawnPlan` over `base`, which may have less than a batch of examples."""
    common = {name: getattr(base, name) for name in ("global_batch_size", "seed", "shuffle")}
    return {"over": replace(base, remainder="pad"), "remainder": remainder, **common}


def sampled(base: Plan, sampler: Any, remainder: str) -> Plan:
    if isinstance(sampler, Weighted):
        if len(sampler.shares) != base.size:
            raise UsageError(f"There are {len(sampler.shares):,} weights for {base.size:,} items.")
        return WeightedPlan(sampler.count, **drawn_from(base, remainder), shares=sampler.shares)
    if isinstance(sampler, Iterator):
        raise UsageError("A sampler must give an order for each epoch, and an iterator gives one.")
    if isinstance(sampler, str) or not (callable(sampler) or isinstance(sampler, Iterable)):
        raise UsageError(
            "A sampler is sources.weighted(...), sources.balanced(...), a PyTorch sampler, a list "
            f"or a function of the epoch, not {sampler!r}."
        )
    if getattr(sampler, "num_replicas", 1) > 1:
        raise UsageError("tfpipe divides the order among the ranks. Drop the DistributedSampler.")
    order_of = partial(_order_from, sampler, base)
    first = order_of(0)
    return SamplerPlan(len(first), **drawn_from(base, remainder), order_of=order_of, first=first)


def _epoch_seed(seed: int, epoch: int) -> int:
    return int(random_bits(np.zeros(1), ORDER, seed, epoch)[0])


def _sampler_settings(
    size: int, first_draws: np.ndarray, all_draws: np.ndarray
) -> dict[str, object]:
    return {
        "size": size,
        "sampler's first draws": first_draws.tolist(),
        "sampler": zlib.crc32(all_draws.data),
    }


@dataclass(frozen=True, kw_only=True)
class WeightedPlan(DrawnPlan):
    shares: np.ndarray = field(repr=False, compare=False)

    @property
    def windowed(self) -> bool:
        return self.over.windowed

    def settings(self) -> dict[str, object]:
        # Compare in single precision, so that weights computed on another machine still match.
        first = self._draws(0, 0, min(8, self.num_examples))
        shares = self.shares.astype("f4")
        return super().settings() | _sampler_settings(self.size, first, shares)

    def select(self, positions: np.ndarray) -> Plan:
        weights = np.diff(self.shares, prepend=0)[positions]
        count = max(1, round(self.num_examples * len(positions) / self.size))
        return sampled(self._over(positions), weighted(weights, count), self.remainder)

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        if self.windowed:
            return self._draws(epoch, start, self.num_examples if stop is None else stop)
        return self._dealt(self._draws(epoch, 0, self.num_examples), epoch)[start:stop]

    def _draws(self, epoch: int, start: int, stop: int) -> np.ndarray:
        chances = uniform(np.arange(start, stop), _epoch_seed(self.seed, epoch))
        return np.searchsorted(self.shares, chances, "right")


@dataclass(frozen=True, kw_only=True)
class SamplerPlan(DrawnPlan):
    """An order of the user's own, which is kept as it is."""

    order_of: Callable[[int], np.ndarray] = field(repr=False)
    first: np.ndarray = field(repr=False, compare=False)  # the order of epoch 0

    @property
    def windowed(self) -> bool:
        return False

    @property
    def background(self) -> bool:
        return False  # the sampler is the user's code, and may draw from the global generators

    def settings(self) -> dict[str, object]:
        return super().settings() | _sampler_settings(self.size, self.first[:8], self.first)

    def select(self, positions: np.ndarray) -> Plan:
        position = np.full(self.size, -1)
        position[positions] = np.arange(len(positions))

        def order_of(epoch: int) -> np.ndarray:
            order = position[self.order_of(epoch)]
            return order[order >= 0]

        first, *later = map(order_of, range(4))
        if not len(first) or any(len(order) != len(first) for order in later):
            raise UsageError(
                "The sampler must draw from the selection equally often in every epoch. "
                "Call select() or split() first, and then sample()."
            )
        base = drawn_from(self._over(positions), self.remainder)
        return SamplerPlan(len(first), **base, order_of=order_of, first=first)

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        order = self.order_of(epoch)
        if len(order) != self.num_examples:
            raise DataError(
                f"The sampler gave {len(order):,} items in epoch {epoch}, but "
                f"{self.num_examples:,} in the first. It must give as many in each."
            )
        return order[start:stop]


def _order_from(sampler: Any, base: Plan, epoch: int) -> np.ndarray:
    """Asks a user's sampler for an epoch's order. Seeding makes it the same on all ranks."""
    with seeding.temporary_seed(_epoch_seed(base.seed, epoch)):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        if getattr(sampler, "generator", None) is not None:  # its state depends on past epochs
            sampler = copy.copy(sampler)
            sampler.generator = None
        order = np.array(list(sampler(epoch) if callable(sampler) else sampler))
    are_numbers = order.ndim == 1 and order.dtype.kind in "iu"
    if not (are_numbers and 0 <= order.min() <= order.max() < base.size):
        raise DataError(
            f"In epoch {epoch}, the sampler must give item numbers from 0 to {base.size - 1}. "
            "It can't be a batch sampler, or an iterator that is used up."
        )
    return order.astype(np.int64)
