"""Items that are lists of samples, such as MONAI's crops of one scan. Each sample is an example.

With `count` samples in each item, example `n` is sample `n % count` of item `n // count`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfpipe.core.items import is_samples, pad
from tfpipe.core.requests import Rows
from tfpipe.errors import DataError
from tfpipe.plan import sampling
from tfpipe.plan.order import Plan, concat_ranges
from tfpipe.plan.randomness import AUGMENT, ORDER, bits_before, permutation, random_bits

ITEM = "item"  # the column of each example's item


def takes_samples(collate: Any) -> bool:
    """Whether `collate` gets single samples. A user's own function gets whole items instead."""
    function = getattr(collate, "func", collate)
    is_monai = str(getattr(function, "__module__", "")).startswith("monai.")
    return collate is None or function is pad or is_monai


def item_bits(rows: Rows, count: int) -> np.ndarray:
    """The seed of each row's item. It is equal for samples that can come from one reading."""
    if count == 1:
        return rows.bits
    item, sample = np.divmod(rows.index, count)
    # With a sampler, bits depend on a row's position, so two items' may be equal. Mix the item in.
    return bits_before(rows.bits, sample) ^ random_bits(item, AUGMENT)


def fetch_samples(
    fetch: Callable[[list[int], list[int]], list[Any]],
    index: Sequence[int],
    seeds: Sequence[int],
    count: int,
) -> list[Any]:
    """Returns the samples numbered `index`, and fetches each of their items only once."""
    wanted = [(number // count, bits) for number, bits in zip(index, seeds, strict=True)]
    distinct = list(dict.fromkeys(wanted))
    fetched = fetch([item for item, _ in distinct], [bits for _, bits in distinct])
    for (number, _), item in zip(distinct, fetched, strict=True):
        if not is_samples(item) or len(item) != count:
            if is_samples(item) or item == []:
                has = f"has {len(item)}"
            else:
                has = "is no list of dicts"
            raise DataError(
                f"Item 0 is a list of {count} samples, but item {number} {has}. Every item must "
                "have as many, so that an epoch's length is known. If that can't be, yield the "
                "samples to from_iterable."
            )
    by_key = dict(zip(distinct, fetched, strict=True))
    return [by_key[key][number % count] for key, number in zip(wanted, index, strict=True)]


def whole_items(rows: int, batch_size: int, count: int) -> int:
    """Rounds a request's `rows` so that few items are divided between two requests."""
    both = math.lcm(batch_size, count)
    if both <= 4 * max(batch_size, count):
        unit = both
    else:
        unit = batch_size * -(-count // batch_size)
    return max(rows // unit, 1) * unit


def sampler_of_samples(sampler: Any, items: Plan, count: int) -> Callable[[int], np.ndarray]:
    """Turns a sampler of items into one that draws all samples of each of those items."""
    drawn = sampling.sampled(items, sampler, "pad")
    return lambda epoch: (drawn.order(epoch)[:, None] * count + np.arange(count)).ravel()


@dataclass(frozen=True, kw_only=True)
class SamplePlan(Plan):
    """Shuffles the items, and keeps each one's samples together, so that it is read once.

    Attributes:
        sizes: How many of the plan's examples each item has.
    """

    sizes: np.ndarray = field(repr=False, compare=False)

    def order(self, epoch: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        if not self.shuffle:
            return super().order(epoch, start, stop)
        items = permutation(len(self.sizes), ORDER, self.seed, epoch)
        starts = np.cumsum(self.sizes) - self.sizes
        return concat_ranges(starts[items], self.sizes[items])[start:stop]

    def select(self, positions: np.ndarray) -> Plan:
        item = np.cumsum(self.sizes).searchsorted(positions, "right")
        bounds = np.flatnonzero(np.diff(item, prepend=-1, append=-1))
        return replace(self, num_examples=len(positions), sizes=np.diff(bounds))

    def join(self, plans: Sequence[Plan]) -> Plan:
        sizes = np.concatenate(
            [p.sizes if isinstance(p, SamplePlan) else np.ones(p.num_examples, int) for p in plans]
        )
        return replace(self, num_examples=int(sizes.sum()), sizes=sizes)
