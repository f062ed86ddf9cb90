"""A whole table in memory, its filters and its joins. Each cell keeps its line for messages."""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.console import warn
from tfpipe.errors import DataError, UsageError, shortened, some_names
from tfpipe.plan.order import concat_ranges
from tfpipe.tables import arrow_csv
from tfpipe.tables.cells import PLAIN_NUMBER, comparable, key
from tfpipe.tables.columns import factorize, from_cells
from tfpipe.tables.reading import Table, find_column

_ROWS_AT_ONCE = 4096

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

MOST_ROWS = 20_000_000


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

    @property
    def is_untitled(self) -> bool:
        """Whether it has no title, or the one that pandas gives to a saved index."""
        return not key(self.title) or key(self.title).startswith("unnamed")

    def take(self, rows: np.ndarray) -> "Column":
        return replace(self, codes=self.codes[rows], lines=self.lines[rows])

    def used(self) -> tuple[list[str], np.ndarray]:
        """The texts that rows have, and each row's place among them."""
        is_used = np.bincount(self.codes, minlength=len(self.texts)) > 0
        return list(itertools.compress(self.texts, is_used)), (np.cumsum(is_used) - 1)[self.codes]

    def parsed(self, function: Callable[[str], Any], dtype: Any = object) -> np.ndarray:
        """`function` of each row's text. It is called once for each distinct one."""
        return np.fromiter(map(function, self.texts), dtype, len(self.texts))[self.codes]

    def typed(self, measured: bool = False) -> np.ndarray:
        """Numbers if all cells are, and else text."""
        texts, places = self.used()
        numbers = _plain_numbers(texts)
        if numbers is None:
            return from_cells(self.title, texts, measured)[places]
        return numbers[places]

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


def _plain_numbers(texts: list[str]) -> np.ndarray | None:
    """What `from_cells` gives for distinct texts, if none of them needs a second look."""
    cells = pa.array(texts, pa.string())
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if not pc.all(pc.match_substring_regex(cells, f"^{PLAIN_NUMBER.pattern}$")).as_py():
        return None
    numbers = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if len(np.unique(numbers)) < len(numbers):  # 1.1 and 1.10 may be two codes
        return None
    if cells.null_count or pc.any(pc.match_substring(cells, ".")).as_py():
        return numbers
    return numbers.astype(np.int64)


@dataclass(frozen=True)
class Frame:
    path: str
    columns: list[Column]

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    def find(self, *titles: str) -> Column | None:
        """The column with the first of these titles that is there."""
        place = find_column(self.path, [column.title for column in self.columns], *titles)
        return None if place is None else self.columns[place]

    def need(self, title: str, option: str) -> Column:
        column = self.find(title)
        if column is None:
            raise UsageError(
                f"{option}: {self.path} has no column {title!r}. Its columns are {self.titles()}."
            )
        return column

    def titles(self) -> str:
        return some_names(column.title for column in self.columns)

    def take(self, rows: np.ndarray) -> "Frame":
        return replace(self, columns=[column.take(rows) for column in self.columns])


def load(table: Table) -> Frame:
    frame = _load_regular(table)
    return _load_by_rows(table) if frame is None else frame


def _load_regular(table: Table) -> Frame | None:
    if table.body is None:
        return None
    cells = arrow_csv.read_cells(table.path, table.body, len(table.header))
    if cells is None:
        return None
    frame = _frame(table, cells, table.body.first_line + np.arange(len(cells[0])))
    if _repeats_header(frame):
        return None
    is_empty = np.logical_and.reduce([column.is_empty for column in frame.columns])
    if not is_empty.any():
        return frame
    return frame.take(np.flatnonzero(~is_empty))


def _repeats_header(frame: Frame) -> bool:
    rows = np.arange(len(frame))
    for column in sorted(frame.columns, key=lambda column: len(column.texts)):  # cheapest first
        codes = np.unique(column.codes[rows])
        titles = [code for code in codes.tolist() if key(column.texts[code]) == key(column.title)]
        rows = rows[np.isin(column.codes[rows], titles)]
    return bool(rows.size)


def _load_by_rows(table: Table) -> Frame:
    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in table.header]
    while rows := list(itertools.islice(table.rows, _ROWS_AT_ONCE)):
        lines += [row.line for row in rows]
        by_column = zip(*(row.cells for row in rows), strict=True)
        for of_column, cells in zip(chunks, by_column, strict=True):
            of_column.append(pa.array(cells, pa.string()))
    joined = [pa.chunked_array(of_column, pa.string()) for of_column in chunks]
    return _frame(table, joined, np.array(lines, np.int64))


def _frame(table: Table, cells: list[pa.ChunkedArray], lines: np.ndarray) -> Frame:
    def column(title: str, of_column: pa.ChunkedArray) -> Column:
        with_empty = pa.chunked_array([[""], *of_column.chunks], pa.string())  # so its code is 0
        encoded = pc.utf8_trim_whitespace(with_empty).dictionary_encode().combine_chunks()
        texts = tuple(encoded.dictionary.to_numpy(zero_copy_only=False))
        return Column(title, table.path, texts, encoded.indices.to_numpy()[1:], lines)

    return Frame(table.path, list(map(column, table.header, cells)))


def matching_rows(frame: Frame, condition: str) -> np.ndarray:
    """For each row, whether it meets the condition."""
    parts = re.fullmatch(r"(.+?)(==?|!=|<=?|>=?)(.*)", condition, re.DOTALL)
    if not parts:
        raise UsageError(f"--where takes COLUMN=A,B, COLUMN!=A or COLUMN>=N, not {condition!r}.")
    title, sign, value = map(str.strip, parts.groups())
    column = frame.need(title, "--where")
    if sign not in _ORDERS:
        return _is_among(column, value) != (sign == "!=")
    numbers = column.typed(measured=True)
    limit = from_cells(condition, [value])
    if numbers.dtype.kind not in "if" or limit.dtype.kind not in "if":
        raise UsageError(f"--where {condition!r} needs a column of numbers, and a number.")
    return _ORDERS[sign](numbers, limit[0])


def _is_among(column: Column, listed: str) -> np.ndarray:
    forms = column.parsed(comparable)
    present = set(forms.tolist())
    if comparable(listed) in present:
        values = [listed]
    else:
        values = re.split("[,|]", listed)
    for value in values:
        if comparable(value) not in present:
            samples = ", ".join(map(repr, sorted(column.used()[0])[:10]))
            warn(f"No row has the {column.title} {value.strip()!r}. Its values include {samples}.")
    return np.logical_or.reduce([forms == comparable(value) for value in values])


def join(
    left: Frame, right: Frame, on: Sequence[tuple[Column, Column]], form: Callable[[str], str]
) -> tuple[Frame, int]:
    """A left join, and the number of `right`'s rows that it didn't use.

    Args:
        on: Pairs of key columns. An empty key matches nothing.
        form: Normalises a key's cell before it is compared.
    """
    left_keys, right_keys = _key_numbers(on, form)
    order = np.argsort(right_keys, kind="stable")
    first = right_keys[order].searchsorted(left_keys, "left")
    matches = right_keys[order].searchsorted(left_keys, "right") - first
    counts = np.maximum(matches, 1)  # a row without a match stays
    if counts.sum() > MOST_ROWS:
        raise DataError(
            f"Joining {right.path} on {', '.join(a.title for a, _ in on)} gives {counts.sum():,} "
            f"rows, above the limit of {MOST_ROWS:,}. Name a better key with --join-on."
        )
    joined = left.take(np.repeat(np.arange(len(left)), counts))
    # A row without a match gets row -1, an empty one that is appended to each column.
    places = concat_ranges(np.where(matches > 0, first, len(order)), counts)
    right_rows = np.append(order, -1)[places]

    key_columns = [column for _, column in on]
    added = []
    for column in right.columns:
        if column in key_columns or column.is_untitled:
            continue
        with_empty = replace(
            column, codes=np.append(column.codes, 0), lines=np.append(column.lines, 0)
        )
        existing = joined.find(column.title)
        if existing is None:
            added.append(with_empty.take(right_rows))
        else:
            _check_equal(existing, with_empty.take(right_rows))
    unused = int(np.count_nonzero(~np.isin(right_keys, left_keys)))
    return Frame(f"{left.path} with {right.path}", joined.columns + added), unused


def _key_numbers(
    on: Sequence[tuple[Column, Column]], form: Callable[[str], str]
) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row of both sides. Equal keys have equal numbers."""
    left_count = len(on[0][0].codes)
    numbers = np.zeros(left_count + len(on[0][1].codes), np.int64)
    is_empty = np.zeros(len(numbers), bool)
    for left, right in on:
        encoded = pa.array(left.texts + right.texts, pa.string()).dictionary_encode()
        forms = encoded.dictionary
        form_of_text = encoded.indices.to_numpy()
        if len(forms) > min(len(left.texts), len(right.texts)):  # some have no exact match
            forms, normalised = factorize(map(form, forms.to_pylist()))
            form_of_text = normalised[form_of_text]
        form_of_row = form_of_text[np.concatenate([left.codes, right.codes + len(left.texts)])]
        numbers = np.unique(numbers * len(forms) + form_of_row, return_inverse=True)[1]
        is_empty |= form_of_row == 0
    # Empty keys get another number on each side, so that they match nothing.
    return np.where(is_empty, -1, numbers)[:left_count], np.where(is_empty, -2, numbers)[
        left_count:
    ]


def _check_equal(left: Column, right: Column) -> None:
    differs = (left.parsed(comparable) != right.parsed(comparable)) & (right.lines > 0)
    if differs.any():
        row = int(differs.argmax())
        raise DataError(
            f"{shortened(left.title)} is {shortened(left[row])!r} in {left.place(row)}, but "
            f"{shortened(right[row])!r} in {right.place(row)}. Remove or rename that column in one "
            "of the tables."
        )
