"""Reads a source, and makes filler of the rows that are left out or damaged.

Such a row keeps its `index`, but holds a copy of another example. So no other row changes, and the
example itself is not read.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfpipe.core.blocks import Block, step_of_rows
from tfpipe.core.damage import Skip, SkipLog, Tally, donors, failing_rows
from tfpipe.core.requests import Rows
from tfpipe.core.source import Source
from tfpipe.errors import DataError, SystemFault, is_damage, with_index

Reads = Generator[tuple[Rows, Block], None, None]  # each request, and the block read for it

_MOST_SUSPECTS = 8  # requests. A user's source may fail on one that it reads ahead.


class _Request(NamedTuple):
    """`problems` has those of the `planned` rows that were known to be damaged."""

    planned: Rows
    asked: Rows
    problems: dict[int, str]


class Screening:
    """The state of one iterator.

    Args:
        for_source: Gives a request its last form.
        left_out: The indexes of `Pipeline.without`.
        log: None if damage is to be raised.
        spares: Yields single rows, for a request that has no good one.
    """

    def __init__(
        self,
        source: Source,
        for_source: Callable[[Rows], Rows],
        left_out: np.ndarray | None,
        log: SkipLog | None,
        tally: Tally,
        spares: Callable[[], Iterator[Rows]],
    ) -> None:
        self.source = source
        self.for_source = for_source
        self.left_out = left_out
        self.log = log
        self.tally = tally
        self.spares = spares
        # A failure may depend on the draws, so each epoch tries again, as a resumed run would.
        self._bad_rows: dict[tuple[int, int, int], str] = {}  # by epoch, index and bits
        self._bad_examples: dict[int, dict[int, str]] = {}  # by epoch and index
        self._plan_failed = False

    def read(self, requests: Iterator[Rows], first_step: int) -> Reads:
        planned = self._numbered(requests, first_step)
        again: deque[Rows] = deque()
        unanswered: deque[_Request] = deque()

        def asked() -> Iterator[Rows]:
            while rows := again.popleft() if again else next(planned, None):
                unanswered.append(self._request(rows))
                yield self.for_source(unanswered[-1].asked)

        while True:
            try:
                with closing(self.source.read(asked())) as blocks:
                    for block in blocks:
                        yield self._answered(unanswered.popleft()), block
                return
            except DataError as error:
                if self._plan_failed or not is_damage(error):
                    raise
                failure = error
            suspects = itertools.islice(unanswered, _MOST_SUSPECTS if self.log else 1)
            if not any(self._find_damage(request.asked) for request in suspects):
                raise failure  # no single example is at fault
            again.extendleft(request.planned for request in reversed(unanswered))
            unanswered.clear()

    def _numbered(self, requests: Iterator[Rows], step: int) -> Iterator[Rows]:
        try:
            if not self.log:
                yield from requests
                return
            for _, of_epoch in itertools.groupby(requests, lambda rows: rows.epoch):
                seen = 0
                for rows in of_epoch:
                    seen += int(rows.valid.sum())
                    self.tally.seen(seen)
                    yield replace(rows, step=step)
                    step += len(rows.sizes)
        except DataError:
            self._plan_failed = True  # a stream can't go on
            raise

    def _request(self, rows: Rows) -> _Request:
        if self.log is None and self.left_out is None:
            return _Request(rows, rows, {})
        is_bad = np.zeros(len(rows.index), bool)
        if self.left_out is not None:
            rows = rows.without(self.left_out)
            if not rows.packs:
                is_bad = np.isin(rows.index, self.left_out)
        problems = self._known_problems(rows)
        is_bad[list(problems)] = True

        asked = rows
        if is_bad.all():
            spare = self._spare(rows).with_content_of(np.zeros(len(is_bad), int))
            asked = replace(spare, sizes=rows.sizes, widths=rows.widths)
        elif is_bad.any():
            asked = rows.with_content_of(donors(is_bad, rows.sizes))
        faults: dict[int, DataError] | None = {} if self.log else None
        return _Request(rows, replace(asked, valid=rows.valid & ~is_bad, faults=faults), problems)

    def _known_problems(self, rows: Rows) -> dict[int, str]:
        of_examples = self._bad_examples.get(rows.epoch, {})
        if not (self._bad_rows or of_examples):
            return {}
        pairs = zip(rows.index.tolist(), rows.bits.tolist(), strict=True)
        found = (of_examples.get(n) or self._bad_rows.get((rows.epoch, n, b)) for n, b in pairs)
        return {row: problem for row, problem in enumerate(found) if problem}

    def _spare(self, rows: Rows) -> Rows:
        for spare in self.spares():
            spare = replace(spare, epoch=rows.epoch)
            if not self._known_problems(spare):
                return spare
        raise SystemFault("All examples are damaged or left out, so none can fill a batch.")

    def _find_damage(self, rows: Rows) -> bool:
        """Whether any row fails by itself. Unless those are skipped, the first is raised."""

        def read(singles: Iterator[Rows]) -> Generator[Block, None, None]:
            return self.source.read(map(self.for_source, singles))

        found = False
        known = self._bad_examples.setdefault(rows.epoch, {})
        for row, error in failing_rows(read, rows, known):
            if not self.log:
                raise with_index(error, int(rows.index[row])) from None
            self._remember(rows, row, error)
            found = True
        return found

    def _remember(self, rows: Rows, row: int, error: DataError) -> None:
        number = int(rows.index[row])
        self._bad_rows[rows.epoch, number, int(rows.bits[row])] = str(error)
        self.tally.count(rows.epoch, number, str(error))
        if error.spoils_file:
            siblings = self.source.siblings(number).tolist()
            self._bad_examples.setdefault(rows.epoch, {}).update(
                dict.fromkeys(siblings, str(error))
            )

    def _answered(self, request: _Request) -> Rows:
        rows, asked, problems = request
        if not self.log:
            return rows
        for row, error in (asked.faults or {}).items():
            self._remember(asked, row, error)
        problems = {row: str(error) for row, error in (asked.faults or {}).items()} | problems
        valid = rows.valid.copy()
        steps = rows.step + step_of_rows(rows.sizes)
        for row, problem in problems.items():
            if valid[row]:
                valid[row] = False
                for number in rows.examples_in(row):
                    self.tally.count(rows.epoch, number, problem)
                    self.log.note(Skip(number, rows.epoch, int(steps[row]), problem))
        return replace(rows, valid=valid)
