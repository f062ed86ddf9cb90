"""Turns items into a block of batches, with or without the user's `collate`."""

import itertools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tfpipe.blocks import Arrays, Block, Ragged
from tfpipe.errors import DataError
from tfpipe.sources import items
from tfpipe.sources.items import Kind
from tfpipe.sources.nesting import leaves

Collate = Callable[[list[Any]], Any]


def failure(what: str) -> DataError:
    """A `DataError` for the exception that is being handled, with its traceback in the message.

    Only the message survives a worker's pipe and TensorFlow's graph.
    """
    if isinstance(error := sys.exc_info()[1], DataError):  # its message is enough
        return DataError(f"{what}: {error}")
    return DataError(f"{what}:\n{traceback.format_exc().rstrip()}")


def slices(sizes: list[int]) -> list[slice]:
    ends = list(itertools.accumulate(sizes))
    return list(map(slice, [0, *ends], ends))


@dataclass
class Batcher:
    """Turns items into a block. With `collate`, each step may have shapes of its own."""

    collate: Collate | None
    kinds: dict[str, Kind] = field(default_factory=dict)

    def learn(self, item: Any) -> None:
        """Takes the fields' shapes and types from the first item."""
        if self.collate:
            found = items.kinds_of(batch := self._collated([item], [0]), "What `collate` returned")
            for name, value in leaves(batch):
                # If the batch size equalled the list's length, swapped axes would go unnoticed.
                if isinstance(value, list) and len(value) > 1 and found[name].shape[1:2] == (1,):
                    raise DataError(
                        f"What `collate` returned, field {name!r}: the rows must be the first "
                        "axis, but it is a list of batches, as PyTorch's default makes of a list. "
                        "Leave collate out, or make that list an array in the item."
                    )
            # One batch can't tell which sizes are fixed.
            self.kinds = {k: Kind((None,) * (len(v.shape) - 1), v.dtype) for k, v in found.items()}
        else:
            self.kinds = items.kinds_of(item, "Item 0")

    def __call__(self, some: list[Any], index: list[int], sizes: list[int]) -> Block:
        if not self.collate:
            return items.stack(some, self.kinds, index)
        return self.block([self.step(some[part], index[part]) for part in slices(sizes)])

    def block(self, steps: list[Arrays]) -> Block:
        return {name: Ragged.of([step[name] for step in steps]) for name in self.kinds}

    def step(self, some: list[Any], index: list[int]) -> Arrays:
        """One step's batch, made by `collate` and checked."""
        fields = dict(leaves(self._collated(some, index)))
        title = f"The batch of items {index}"
        if fields.keys() != self.kinds.keys():
            raise DataError(f"{title} has the fields {list(fields)}, not {list(self.kinds)}.")
        kinds = {k: Kind((len(some), *v.shape), v.dtype, v.given) for k, v in self.kinds.items()}
        # Copied, since `collate` may fill the same arrays again for the next step.
        return {n: items.fitted(fields[n], kind, n, title).copy() for n, kind in kinds.items()}

    def _collated(self, some: list[Any], index: list[int]) -> Any:
        assert self.collate
        try:
            result = self.collate(some)
        except Exception:
            raise failure(f"`collate` failed on the items {index}") from None
        return tuple(result) if isinstance(result, list) else result  # PyTorch's gives a list
