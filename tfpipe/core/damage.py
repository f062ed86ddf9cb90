"""Damaged examples: finding them in a request that failed, and noting those that are skipped."""

import itertools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from tfpipe.arguments import check_choice
from tfpipe.core.blocks import Block, step_of_rows
from tfpipe.core.requests import Rows
from tfpipe.errors import DataError, SystemFault, is_damage

Read = Callable[[Iterator[Rows]], Generator[Block, None, None]]
A = TypeVar("A")
B = TypeVar("B")

MOST_SHARE = 0.05  # of an epoch's examples
ALWAYS_ALLOWED = 3  # faults in an epoch, or a small set could have none
MOST_TRIES = 64  # examples that are tried in search of a sound one


class Skip(NamedTuple):
    """One row that became filler. `step` counts from the start of the iterator's epochs."""

    number: int  # the example's index
    epoch: int
    step: int
    problem: str


@dataclass(eq=False)
class SkipLog:
    """What this process has skipped. Pipelines that are made from one another share it.

    Attributes:
        is_drained: Someone takes the `skips`, and reports them.
        problems: Each example's first problem, by its index.
    """

    is_drained: bool = False
    skips: list[Skip] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)

    def note(self, skip: Skip) -> None:
        is_new = skip.number not in self.problems
        self.problems.setdefault(skip.number, skip.problem)
        if self.is_drained:
            self.skips.append(skip)
        elif is_new:  # on any rank, since no other sees it
            print(f"Warning: {report_of(skip)}", file=sys.stderr, flush=True)


def skip_log_for(on_error: str) -> SkipLog | None:
    """None if damage is to be raised."""
    check_choice("on_error", on_error, ("raise", "skip"))
    return SkipLog() if on_error == "skip" else None


def report_of(skip: Skip) -> str:
    return f"Skipping index {skip.number}: {skip.problem}"


class Tally:
    """Counts each epoch's damaged examples, and raises `DataError` once they are too many.

    Args:
        examples: How many an epoch has. For a stream, `seen` raises this number as it goes.
    """

    def __init__(self, examples: int) -> None:
        self.examples = examples
        self._problems: dict[int, dict[int, str]] = defaultdict(dict)
        self._lock = threading.Lock()

    def seen(self, examples: int) -> None:
        self.examples = max(self.examples, examples)

    def count(self, epoch: int, number: int, problem: str) -> None:
        with self._lock:
            problems = self._problems[epoch]
            problems[number] = problem
            if len(problems) <= MOST_SHARE * self.examples:
                return
            # A damaged scan is one fault, however many slices it has.
            if len(set(problems.values())) > ALWAYS_ALLOWED:
                raise SystemFault(
                    f"Over {MOST_SHARE:.0%} of an epoch's examples are damaged, which is too many "
                    f"to skip. The last has the index {number}: {problem}"
                )


def first_sound(attempt: Callable[[A], B], candidates: Iterable[A], skips: bool) -> B:
    """`attempt` on the first candidate or, if damage is skipped, on the first sound one."""
    failures = []
    for candidate in itertools.islice(candidates, MOST_TRIES if skips else 1):
        try:
            return attempt(candidate)
        except DataError as error:
            if not is_damage(error):
                raise
            failures.append(error)
    raise failures[0]


def sound_or(
    stand_in: A, read: Callable[[np.ndarray], Sequence[B]], index: np.ndarray
) -> Sequence[A | B]:
    """`read(index)`, with `stand_in` for each damaged example. Those are found by halving."""
    try:
        return read(index)
    except DataError as error:
        if not is_damage(error):
            raise
    if len(index) == 1:
        return [stand_in]
    return [value for half in np.array_split(index, 2) for value in sound_or(stand_in, read, half)]


def failing_rows(
    read: Read, rows: Rows, known: Container[int] = ()
) -> Iterator[tuple[int, DataError]]:
    """Reads each row by itself, and yields those that are damaged. Other faults are raised.

    `known` holds the examples that need no try, and may grow meanwhile.
    """
    waiting = np.argsort(rows.index, kind="stable").tolist()  # so that a scan is loaded once
    while waiting := [row for row in waiting if int(rows.index[row]) not in known]:
        done = 0
        try:
            with closing(read(map(rows.only, waiting))) as blocks:
                for _ in blocks:
                    done += 1
            return
        except DataError as error:
            if not is_damage(error) or done == len(waiting):
                raise
            failure = error
        yield waiting[done], failure
        waiting = waiting[done + 1 :]


def donors(is_bad: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each row, the row whose content it gets. Some row must be good.

    A bad row gets a good one of its own step if it can, which is the cheapest to read.
    """
    step = step_of_rows(sizes)
    good = np.flatnonzero(~is_bad)
    first_of_step = good[np.minimum(step[good].searchsorted(step), len(good) - 1)]
    return np.where(is_bad, first_of_step, np.arange(len(is_bad)))


def read_around_damage(read_block: Callable[[Rows], Block], rows: Rows) -> Block:
    """`read_block(rows)`. If the request takes `faults`, damaged rows are replaced at once.

    The pipeline would do that too, but it would lose all that was read ahead.
    """
    try:
        return read_block(rows)
    except DataError as error:
        if rows.faults is None or not is_damage(error):
            raise
        failure = error
    faults = dict(failing_rows(lambda singles: (read_block(row) for row in singles), rows))
    is_bad = np.isin(np.arange(len(rows.index)), list(faults))
    if is_bad.all() or not faults:
        raise failure
    rows.faults.update(faults)
    return read_block(rows.with_content_of(donors(is_bad, rows.sizes)))
