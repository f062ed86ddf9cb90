"""A whole table in memory, column by column. Each cell keeps its file and line for messages."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfpipe.errors import UsageError
from tfpipe.tables.reading import Table


def coded(values: Iterable[Hashable]) -> tuple[list[Any], np.ndarray]:
    """The distinct values in order of appearance, and each value's place among them."""
    values = list(values)
    place = dict(zip(dict.fromkeys(values), itertools.count()))
    return list(place), np.fromiter(map(place.__getitem__, values), np.int64, len(values))


@dataclass(frozen=True, eq=False)
class Column:
    title: str
    path: str
    cells: np.ndarray  # of stripped text
    lines: np.ndarray  # 0 where a join found no row

    def take(self, rows: np.ndarray) -> "Column":
        return replace(self, cells=self.cells[rows], lines=self.lines[rows])

    def parsed(self, function: Callable[[str], Any], dtype: Any = object) -> np.ndarray:
        """`function` of each cell. It is called once for each distinct one."""
        distinct, places = coded(self.cells.tolist())
        return np.fromiter(map(function, distinct), dtype, len(distinct))[places]

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


@dataclass(frozen=True)
class Frame:
    path: str
    columns: list[Column]

    def __len__(self) -> int:
        return len(self.columns[0].cells)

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
    lines: list[int] = []
    cells: list[str] = []
    for line, row in table.rows:  # one flat list, which spares the garbage collector
        lines.append(line)
        cells += row
    grid = np.fromiter(map(str.strip, cells), object, len(cells)).reshape(-1, len(table.header))
    at = np.array(lines, np.int64)
    titled = zip(table.header, grid.T, strict=True)
    return Frame(table.path, [Column(title, table.path, own, at) for title, own in titled])
