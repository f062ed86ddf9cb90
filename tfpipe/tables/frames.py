"""A whole table in memory, its filters and its joins. Each cell keeps its line for messages."""

import itertools
import operator
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfpipe.console import warn
from tfpipe.errors import DataError, UsageError
from tfpipe.plan.order import concat_ranges
from tfpipe.tables import columns
from tfpipe.tables.cells import comparable, key
from tfpipe.tables.columns import from_cells
from tfpipe.tables.reading import Table

_ROWS_AT_ONCE = 256  # few enough to stay in the processor's cache

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

MOST_ROWS = 20_000_000


def factorize(values: Iterable[Hashable]) -> tuple[list[Any], np.ndarray]:
    """The distinct values in order of appearance, and each value's place among them."""
    numbers: dict[Any, int] = defaultdict(itertools.count().__next__)
    places = np.fromiter(map(numbers.__getitem__, values), np.int64)
    return list(numbers), places


@dataclass(frozen=True, eq=False)
class Column:
    """A column that holds each distinct text once, which saves memory and parsing."""

    title: str
    path: str
    texts: tuple[str, ...]  # stripped. The first is "", and some may be in no row.
    codes: np.ndarray  # each row's place in `texts`
    lines: np.ndarray  # 0 where a join found no row

    def __getitem__(self, row: int) -> str:
        return self.texts[self.codes[row]]

    @property
    def is_empty(self) -> np.ndarray:
        return self.codes == 0

    def take(self, rows: np.ndarray) -> "Column":
        return replace(self, codes=self.codes[rows], lines=self.lines[rows])

    def used(self) -> tuple[list[str], np.ndarray]:
        """The texts that rows have, and each row's place among them."""
        has = np.bincount(self.codes, minlength=len(self.texts)) > 0
        return list(itertools.compress(self.texts, has)), (np.cumsum(has) - 1)[self.codes]

    def parsed(self, function: Callable[[str], Any], dtype: Any = object) -> np.ndarray:
        """`function` of each row's text. It is called once for each distinct one."""
        return np.fromiter(map(function, self.texts), dtype, len(self.texts))[self.codes]

    def typed(self, measured: bool = False) -> np.ndarray:
        """Numbers if all cells are, and else text."""
        texts, places = self.used()
        return from_cells(self.title, texts, measured)[places]

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


@dataclass(frozen=True)
class Frame:
    path: str
    columns: list[Column]

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    def find(self, *titles: str) -> Column | None:
        """The column with the first of these titles that is there."""
        at = Table(self.path, [c.title for c in self.columns], iter(())).find(*titles)
        return None if at is None else self.columns[at]

    def need(self, title: str, option: str) -> Column:
        if (column := self.find(title)) is None:
            raise UsageError(
                f"{option}: {self.path} has no column {title!r}. Its columns are {self.titles()}."
            )
        return column

    def titles(self) -> str:
        return ", ".join(column.title for column in self.columns)

    def take(self, rows: np.ndarray) -> "Frame":
        return replace(self, columns=[column.take(rows) for column in self.columns])


def load(table: Table) -> Frame:
    lines = array("q")
    numbers = [defaultdict(itertools.count(1).__next__, {"": 0}) for _ in table.header]
    codes = [array("i") for _ in table.header]
    while rows := list(itertools.islice(table.rows, _ROWS_AT_ONCE)):
        at, cells = zip(*rows, strict=True)
        lines.extend(at)
        for own, number, column in zip(codes, numbers, zip(*cells, strict=True), strict=True):
            own.fromlist(list(map(number.__getitem__, column)))

    def built(title: str, raw: Iterable[str], own: Any) -> Column:
        texts, own = list(map(str.strip, raw)), np.asarray(own)
        if texts != list(raw):
            texts, places = factorize(texts)
            own = places[own]
        return Column(title, table.path, tuple(texts), own, np.asarray(lines))

    return Frame(table.path, list(map(built, table.header, numbers, codes)))


def matching_rows(frame: Frame, condition: str) -> np.ndarray:
    """For each row, whether it meets the condition."""
    parts = re.fullmatch(r"(.+?)(==?|!=|<=?|>=?)(.*)", condition, re.DOTALL)
    if not parts:
        raise UsageError(f"--where takes COLUMN=A,B, COLUMN!=A or COLUMN>=N, not {condition!r}.")
    column, sign, value = frame.need(parts[1].strip(), "--where"), parts[2], parts[3].strip()
    if sign not in _ORDERS:
        return _is_among(column, value) != (sign == "!=")
    numbers = column.typed(measured=True)
    limit = columns.from_cells(condition, [value])
    if numbers.dtype.kind not in "if" or limit.dtype.kind not in "if":
        raise UsageError(f"--where {condition!r} needs a column of numbers, and a number.")
    return _ORDERS[sign](numbers, limit[0])


def _is_among(column: Column, listed: str) -> np.ndarray:
    forms = column.parsed(comparable)
    there = set(forms.tolist())
    values = [listed] if comparable(listed) in there else re.split("[,|]", listed)
    for value in values:
        if comparable(value) not in there:
            some = ", ".join(map(repr, sorted(column.used()[0])[:10]))
            warn(f"No row has the {column.title} {value.strip()!r}. Its values include {some}.")
    return np.logical_or.reduce([forms == comparable(value) for value in values])


def join(
    left: Frame, right: Frame, on: Sequence[tuple[Column, Column]], form: Callable[[str], str]
) -> tuple[Frame, int]:
    """A left join, and the number of `right`'s rows that it didn't use.

    Args:
        on: Pairs of key columns. An empty key matches nothing.
        form: Normalises a key's cell before it is compared.
    """
    ours, theirs = _key_numbers(on, form)
    order = np.argsort(theirs, kind="stable")
    first, last = (theirs[order].searchsorted(ours, side) for side in ("left", "right"))
    counts = np.maximum(last - first, 1)
    if counts.sum() > MOST_ROWS:
        raise DataError(
            f"Joining {right.path} on {', '.join(a.title for a, _ in on)} gives {counts.sum():,} "
            f"rows, above the limit of {MOST_ROWS:,}. Name a better key with --join-on."
        )
    rows = np.repeat(np.arange(len(left)), counts)
    found = np.append(order, -1)[concat_ranges(np.where(last > first, first, len(order)), counts)]
    joined, keys = left.take(rows), [column for _, column in on]

    added = []
    for column in right.columns:
        if column in keys or not key(column.title) or key(column.title).startswith("unnamed"):
            continue
        with_empty = replace(
            column, codes=np.append(column.codes, 0), lines=np.append(column.lines, 0)
        )
        if (own := joined.find(column.title)) is None:
            added.append(with_empty.take(found))
        else:
            _check_equal(own, with_empty.take(found))
    unused = int(np.count_nonzero(~np.isin(theirs, ours)))
    return Frame(f"{left.path} with {right.path}", joined.columns + added), unused


def _key_numbers(
    on: Sequence[tuple[Column, Column]], form: Callable[[str], str]
) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row of both sides. Equal keys have equal numbers."""
    count = len(on[0][0].codes)
    numbers = np.zeros(count + len(on[0][1].codes), np.int64)
    empty = np.zeros(len(numbers), bool)
    for ours, theirs in on:
        forms, places = factorize(ours.texts + theirs.texts)
        if len(forms) > min(len(ours.texts), len(theirs.texts)):  # some have no exact match
            forms, of_text = factorize(map(form, forms))
            places = of_text[places]
        own = places[np.concatenate([ours.codes, theirs.codes + len(ours.texts)])]
        numbers = np.unique(numbers * len(forms) + own, return_inverse=True)[1]
        empty |= own == 0
    return np.where(empty, -1, numbers)[:count], np.where(empty, -2, numbers)[count:]


def _check_equal(ours: Column, theirs: Column) -> None:
    differs = (ours.parsed(comparable) != theirs.parsed(comparable)) & (theirs.lines > 0)
    for row in np.flatnonzero(differs)[:1].tolist():
        raise DataError(
            f"{ours.title} is {ours[row]!r} in {ours.place(row)}, but {theirs[row]!r} in "
            f"{theirs.place(row)}. Remove or rename that column in one of the tables."
        )
