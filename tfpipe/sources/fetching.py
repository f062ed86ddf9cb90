"""Getting items from a map-style source. This runs in the workers."""

import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tfpipe import seeding
from tfpipe.blocks import Arrays, Block, Ragged
from tfpipe.errors import DataError
from tfpipe.sources import items
from tfpipe.sources.items import Kind

Collate = Callable[[list[Any]], Any]


def failure(what: str) -> DataError:
    """For an `except` block. Only text gets through a process's pipe and TensorFlow's graph."""
    if isinstance(error := sys.exc_info()[1], DataError):  # it explains itself
        return DataError(f"{what}: {error}")
    return DataError(f"{what}:\n{traceback.format_exc().rstrip()}")


def _slices(sizes: list[int]) -> list[slice]:
    ends = list(itertools.accumulate(sizes))
    return list(map(slice, [0, *ends], ends))


@dataclass
class Batcher:
    """Turns items into a block. With `collate`, each step may have shapes of its own."""

    collate: Collate | None
    kinds: dict[str, Kind] = field(default_factory=dict)

    def learn(self, item: Any) -> None:
        if self.collate:
            found = items.kinds_of(self._collated([item], [0]), "What `collate` returned")
            # One batch can't tell which sizes are fixed.
            self.kinds = {k: Kind((None,) * (len(v.shape) - 1), v.dtype) for k, v in found.items()}
        else:
            self.kinds = items.kinds_of(item, "Item 0")

    def __call__(self, some: list[Any], index: list[int], sizes: list[int]) -> Block:
        if not self.collate:
            return items.stack(some, self.kinds, index)
        return self.block([self.step(some[part], index[part]) for part in _slices(sizes)])

    def block(self, steps: list[Arrays]) -> Block:
        return {name: Ragged.of([step[name] for step in steps]) for name in self.kinds}

    def step(self, some: list[Any], index: list[int]) -> Arrays:
        fields = dict(items.leaves(self._collated(some, index)))
        title = f"The batch of items {index}"
        if fields.keys() != self.kinds.keys():
            raise DataError(f"{title} has the fields {list(fields)}, not {list(self.kinds)}.")
        kinds = {k: Kind((len(some), *v.shape), v.dtype, v.given) for k, v in self.kinds.items()}
        return {name: items.fitted(fields[name], kind, name, title) for name, kind in kinds.items()}

    def _collated(self, some: list[Any], index: list[int]) -> Any:
        assert self.collate
        try:
            result = self.collate(some)
        except Exception:
            raise failure(f"`collate` failed on the items {index}") from None
        return tuple(result) if isinstance(result, list) else result  # as PyTorch's own gives


@dataclass
class Fetcher:
    source: Any
    batcher: Batcher
    seeded: bool
    draws: bool = False  # whether `__getitems__` was seen to use the global generators

    def __call__(self, index: list[int], seeds: list[int], sizes: list[int]) -> Block:
        if not self.seeded:
            return self.batcher(self.items(index, seeds), index, sizes)
        with seeding.borrowed(seeds[0]):
            if not self.batcher.collate:
                return self.batcher(self.items(index, seeds), index, sizes)
            steps = []
            for part in _slices(sizes):
                some = self.items(index[part], seeds[part])
                seeding.seed(seeds[part.start] ^ 1)  # `collate` may draw too
                steps.append(self.batcher.step(some, index[part]))
            return self.batcher.block(steps)

    def items(self, index: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        many = getattr(self.source, "__getitems__", None)
        if many and not self.draws:
            before = seeding.state()
            try:
                some = list(many(list(index)))
            except Exception:
                fault = failure(f"The source failed on the items {list(index)}")
                self._singly(index, seeds)  # names the item, if there is one to blame
                raise fault from None
            if len(some) != len(index):
                raise DataError(f"__getitems__ gave {len(some)} items for {len(index)} numbers.")
            # A draw would depend on the batch mates, and so on the number of ranks.
            self.draws = self.seeded and seeding.drawn_since(before)
            if not self.draws:
                return some
        return self._singly(index, seeds)

    def _singly(self, index: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        source, seed, some = self.source, seeding.seed if self.seeded else int, []
        many = getattr(source, "__getitems__", None)
        try:
            for number, bits in zip(index, seeds, strict=True):
                seed(bits)
                some.append(many([number])[0] if many else source[number])
        except Exception:
            raise failure(f"The source failed on item {number}") from None
        return some
