"""A whole table in memory, column by column. Each cell keeps its file and line for messages."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfpipe.errors import UsageError
from tfpipe.tables.columns import from_cells
from tfpipe.tables.reading import Table

_ROWS_AT_ONCE = 256  # few enough to stay in the processor's cache


def coded(values: Iterable[Hashable]) -> tuple[list[Any], np.ndarray]:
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
            texts, places = coded(texts)
            own = places[own]
        return Column(title, table.path, tuple(texts), own, np.asarray(lines))

    return Frame(table.path, list(map(built, table.header, numbers, codes)))
