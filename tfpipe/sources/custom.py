"""Wraps a user's own `Source`, and checks everything that it returns."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.core import items
from tfpipe.core.blocks import Block
from tfpipe.core.damage import first_sound
from tfpipe.core.items import ItemField
from tfpipe.core.requests import Rows
from tfpipe.core.source import (
    Field,
    Source,
    WrappedSource,
    check_reserved_names,
    rows_in_a_mebibyte,
)
from tfpipe.errors import Error, UsageError, current_error
from tfpipe.sources import batching
from tfpipe.storage import identity
from tfpipe.storage.faults import RetryBudget, retrying


class CustomSource(WrappedSource):
    # The user's class may use the names of our other attributes for its own purposes.
    forwarded = WrappedSource.public_attributes
    locate = Source.locate
    fields: dict[str, ItemField]

    def __init__(self, inner: Source, skips: bool) -> None:
        super().__init__(inner)
        self.sources = ()
        self.name = type(inner).__name__
        for name, given in inner.fields.items():
            if not isinstance(given, Field) or None in given.shape:
                raise UsageError(f"fields[{name!r}] must be a tfpipe.Field of a fixed shape.")
        self.fields = {k: ItemField(f.shape, f.dtype, given=True) for k, f in inner.fields.items()}
        first_sound(self._read_one, range(len(self)), skips)  # to learn the fields
        check_reserved_names(self.fields, self.name)
        self.identity = identity.digest([str(inner.identity) or self.name, len(self)])
        if "rows_per_read" not in {*vars(inner), *vars(type(inner))}:
            self.rows_per_read = rows_in_a_mebibyte(self.fields, 4096)

    def __len__(self) -> int:
        return retrying(self.name, self.inner.__len__)

    def groups(self) -> Mapping[str, np.ndarray]:
        if type(self.inner).groups is Source.groups or not callable(self.inner.groups):
            return Source.groups(self)  # with the columns that were given to `from_source`
        return self.inner.groups()

    def facts(self) -> dict[str, object]:
        return self.inner.facts() | ({} if self.inner.identity else self._samples)

    @cached_property
    def _samples(self) -> dict[str, object]:
        return batching.sample_digests(self._read_one, len(self))

    def _read_one(self, number: int) -> Block:
        rows = Rows(
            np.array([number]), np.ones(1, bool), np.zeros(1, np.uint64), 0, np.ones(1, int)
        )
        (block,) = self.read(iter([replace(rows, unstacked=True)]))
        return block

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        unanswered: deque[Rows] = deque()

        def noted_requests(again: Iterator[Rows]) -> Iterator[Rows]:
            for rows in itertools.chain(again, requests):
                unanswered.append(rows)
                index = rows.index.copy()
                index.flags.writeable = False  # sorting it would pair rows with other examples
                yield replace(rows, index=index, shared=None, faults=None)

        rule = f"{self.name}.read must yield one dict for each request."
        budget = RetryBudget()
        again: list[Rows] = []  # the requests that a passing fault left unanswered
        while True:
            earlier = iter(again)
            try:
                for block in self.inner.read(pending := noted_requests(earlier)):
                    if not (unanswered and isinstance(block, Mapping)):
                        raise UsageError(rule)
                    yield self._checked(block, unanswered[0])
                    unanswered.popleft()
                    budget = RetryBudget()
                break
            except Error:
                raise
            except Exception as error:
                if not budget.wait(self.name, error):
                    if unanswered:
                        which = f" on the examples {unanswered[0].index}"
                    else:
                        which = ""
                    raise current_error(f"{self.name}.read failed{which}") from None
            again = [*unanswered, *earlier]
            unanswered.clear()
        if unanswered or next(pending, None) is not None:
            raise UsageError(rule)

    def _checked(self, block: Mapping[str, Any], rows: Rows) -> Block:
        title = f"What {self.name} read for the examples {rows.index}"
        if not self.fields:
            first = items.fields_of(block, title)
            self.fields = {name: ItemField(k.shape[1:], k.dtype) for name, k in first.items()}
        return items.checked_batch(block, self.fields, len(rows.index), title, rows.unstacked)
