"""Fetches a dataset's items, each with its own seed. This runs in the workers, if there are any."""

import bisect
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tfpipe import seeding
from tfpipe.blocks import Block
from tfpipe.errors import DataError, StorageError
from tfpipe.seeding.held import Held, held_by
from tfpipe.sources import samples
from tfpipe.sources.batching import Batcher, failure, slices
from tfpipe.sources.drawless import cannot_draw, cannot_refill
from tfpipe.sources.items import contents
from tfpipe.sources.nesting import copied
from tfpipe.storage.retries import Patience, retrying

ALL = -1  # in `current`: all the task's items
_MIN_UNSEEDED = 16  # items; seeding fewer is faster than checking that none of them drew


@dataclass(frozen=True)
class Task:
    index: list[int]
    seeds: list[int]
    sizes: list[int]  # of the steps
    epoch: int


@dataclass
class Fetcher:
    """Turns a `Task` into a block, and seeds the random generators for each item.

    If the source has `__getitems__`, or code that can't draw random numbers, it skips that seeding
    until it sees a generator's state change.

    Attributes:
        seeded: False on threads, which share the generators.
        samples: The number of samples in each item; 0 if an item is one example.
        draws: Whether the source has been seen to draw.
        salt: Changes the seeds of the generators that the source holds.
        current: Its first entry is the item being fetched, for the report if the process dies.
    """

    source: Any
    batcher: Batcher
    seeded: bool = True
    samples: int = 0
    draws: bool = False
    salt: int = 0
    # Every copy works these out for itself, since it may be in another process.
    current: Any = field(default_factory=lambda: [ALL], init=False)
    held: Held = field(default_factory=Held, init=False)
    drawless: bool = field(default=False, init=False)
    copies: bool = field(default=True, init=False)
    epoch: int | None = field(default=None, init=False)

    def __call__(self, task: Task) -> Block:
        if not self.seeded:
            return self.batcher(*self._examples(task.index, task.seeds), task.sizes)
        is_first = self.epoch is None
        with self.borrowed(task.seeds[0], task.epoch):
            block = self._seeded_block(task)
        if is_first:  # a source may make its generators on first use
            before, self.held = self.held, held_by(self.source, self.batcher.collate)
            if self.held.paths - before.paths:
                return self(task)
        return block

    def borrowed(self, bits: int, epoch: int) -> AbstractContextManager[None]:
        """A context in which the generators are seeded with `bits`. It restores them afterwards."""
        if epoch != self.epoch:  # the program may have given the source other transforms
            self.held, self.epoch = held_by(self.source, self.batcher.collate), epoch
            self.drawless = cannot_draw(self.source)
            self.copies = not (self.drawless and cannot_refill(self.source))
        return self.held.borrowed(bits)

    def _seed(self, bits: int, number: int | None = None) -> None:
        seeding.seed(bits)
        if (held := self.held).found:
            # Each of a ConcatDataset's many parts may have transforms of its own.
            if number is not None and (part := _part(self.source, number)) is not self.source:
                held = held.within(part)
            held.seed(bits ^ self.salt)

    def _seeded_block(self, task: Task) -> Block:
        if not self.batcher.collate:
            return self.batcher(*self._examples(task.index, task.seeds), task.sizes)
        steps = []
        for part in slices(task.sizes):
            some, numbers = self._examples(task.index[part], task.seeds[part])
            self._seed(task.seeds[part.start] ^ 1)  # `collate` may draw too
            steps.append(self.batcher.step(some, numbers))
        return self.batcher.block(steps)

    def _examples(self, index: list[int], seeds: list[int]) -> tuple[list[Any], list[int]]:
        """The examples `index`, and the number of each one's item."""
        if not self.samples:
            return self.items(index, seeds), index
        some = samples.picked(self.items, index, seeds, self.samples)
        return some, [number // self.samples for number in index]

    def items(self, index: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        batched = _is_batched(self.source)
        if not self.draws and (batched or (self.drawless and len(index) >= _MIN_UNSEEDED)):
            before, own = seeding.state(), self.held.state()
            some = self._together(index, seeds) if batched else self._singly(index, None)
            # Unseeded draws would depend on the batch's other items, and so on the number of ranks.
            self.draws = self.seeded and (seeding.drawn_since(before) or self.held.drawn_since(own))
            if not self.draws:
                return some
        return self._singly(index, seeds if self.seeded else None)

    def refills(self) -> bool:
        """Whether fetching another item changes one that was fetched before."""
        first = retrying("item 0", lambda: self.source[0])
        before = contents(first)
        self.items([len(self.source) - 1], [0])
        return contents(first) != before

    def _together(self, index: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        try:
            some = retrying("the source", lambda: list(self.source.__getitems__(list(index))))
        except StorageError:
            raise
        except Exception:
            fault = failure(f"The source failed on the items {list(index)}")
            self._singly(index, seeds if self.seeded else None)  # raises for the item at fault
            raise fault from None
        if len(some) != len(index):
            raise DataError(f"__getitems__ gave {len(some)} items for {len(index)} numbers.")
        return some

    def _singly(self, index: Sequence[int], seeds: Sequence[int] | None) -> list[Any]:
        source, current, some = self.source, self.current, list[Any]()
        many, copies = getattr(source, "__getitems__", None), self.copies
        waits: defaultdict[int, Patience] = defaultdict(Patience)
        while len(some) < len(index):
            try:
                for place, number in enumerate(index[len(some) :], len(some)):
                    current[0] = number
                    if seeds:
                        self._seed(seeds[place], number)
                    item = many([number])[0] if many else source[number]
                    some.append(copied(item) if copies else item)
            except Exception as error:
                if not waits[place].wait(f"item {number}", error):
                    raise failure(f"The source failed on item {number}") from None
        current[0] = ALL
        return some


def _is_batched(source: Any) -> bool:
    """Whether the source really fetches many items at once.

    PyTorch's `Subset` has `__getitems__` even where it can only loop over the items.
    """
    if _is_stock(source, "Subset"):
        return _is_batched(source.dataset)
    return callable(getattr(source, "__getitems__", None))


def _part(source: Any, number: int) -> Any:
    """The dataset that holds item `number`, inside PyTorch's `Subset` and `ConcatDataset`."""
    if _is_stock(source, "Subset"):
        return _part(source.dataset, source.indices[number])
    if _is_stock(source, "ConcatDataset"):
        ends, number = source.cumulative_sizes, int(number) % len(source)
        place = bisect.bisect_right(ends, number)
        return _part(source.datasets[place], number - (ends[place - 1] if place else 0))
    return source


def _is_stock(source: Any, name: str) -> bool:
    """Whether `source` is exactly PyTorch's class `name`, and not a subclass."""
    return type(source) is getattr(sys.modules.get("torch.utils.data"), name, None)
