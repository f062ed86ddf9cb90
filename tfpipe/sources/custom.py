"""Wraps a user's own `Source`, and checks everything that it returns."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.blocks import Block
from tfpipe.errors import DataError, Error, UsageError
from tfpipe.plan import Rows
from tfpipe.source import Field, Source, check_fields
from tfpipe.sources import fields, items
from tfpipe.sources.batching import failure
from tfpipe.sources.items import Kind
from tfpipe.sources.nesting import leaves
from tfpipe.storage import cache
from tfpipe.storage.retries import Patience, retrying


class CustomSource(Source):
    def __init__(self, inner: Source) -> None:
        self.inner, self.name = inner, type(inner).__name__
        for name, given in inner.fields.items():
            if not isinstance(given, Field) or None in given.shape:
                raise UsageError(f"fields[{name!r}] must be a tfpipe.Field of a fixed shape.")
        self.kinds = {k: Kind(f.shape, f.dtype, given=True) for k, f in inner.fields.items()}
        self._one(0)  # this read learns the fields, unless they are given
        check_fields(self.kinds, self.name)
        self.fields, self.columns = self.kinds, inner.columns
        self.identity = cache.digest([str(inner.identity) or self.name, len(self)])
        for name in ("classes", "conventions", "unit", "background"):
            setattr(self, name, getattr(inner, name))
        if "rows_per_read" in {*vars(inner), *vars(type(inner))}:
            self.rows_per_read = inner.rows_per_read

    def __len__(self) -> int:
        return retrying(self.name, self.inner.__len__)

    def groups(self) -> Mapping[str, np.ndarray]:
        if type(self.inner).groups is Source.groups or not callable(self.inner.groups):
            return super().groups()  # with the columns that were given to `from_source`
        return self.inner.groups()

    def facts(self) -> dict[str, object]:
        return self.inner.facts() | ({} if self.inner.identity else self._samples)

    @cached_property
    def _samples(self) -> dict[str, object]:
        return fields.samples(self._one, len(self))

    def _one(self, number: int) -> Block:
        rows = Rows(
            np.array([number]), np.ones(1, bool), np.zeros(1, np.uint64), 0, np.ones(1, int)
        )
        (block,) = self.read(iter([rows]))
        return block

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        waiting: deque[Rows] = deque()

        def noted(again: Iterator[Rows]) -> Iterator[Rows]:
            for rows in itertools.chain(again, requests):
                waiting.append(rows)
                index = rows.index.copy()
                index.flags.writeable = False  # sorting it would pair rows with other examples
                yield replace(rows, index=index, shared=None)

        rule, patience = f"{self.name}.read must yield one dict for each request.", Patience()
        again: list[Rows] = []  # the requests that a passing fault left unanswered
        while True:
            earlier = iter(again)
            try:
                for block in self.inner.read(pending := noted(earlier)):
                    if not (waiting and isinstance(block, Mapping)):
                        raise UsageError(rule)
                    yield self._checked(block, waiting[0].index)
                    waiting.popleft()
                    patience = Patience()
                break
            except Error:
                raise
            except Exception as error:
                if not patience.wait(self.name, error):
                    which = f" on the examples {waiting[0].index}" if waiting else ""
                    raise failure(f"{self.name}.read failed{which}") from None
            again = [*waiting, *earlier]
            waiting.clear()
        if waiting or next(pending, None) is not None:
            raise UsageError(rule)

    def _checked(self, block: Mapping[str, Any], index: np.ndarray) -> Block:
        title = f"What {self.name} read for the examples {index}"
        if not self.kinds:
            first = items.kinds_of(block, title)
            self.kinds = {name: Kind(k.shape[1:], k.dtype) for name, k in first.items()}
        values = dict(leaves(block))
        if values.keys() != self.kinds.keys():
            raise DataError(f"{title} has the fields {list(values)}, not {list(self.kinds)}.")
        kinds = {n: Kind((len(index), *k.shape), k.dtype, k.given) for n, k in self.kinds.items()}
        # Copied, in case the source fills the same arrays again.
        return {n: items.fitted(values[n], kind, n, title).copy() for n, kind in kinds.items()}
