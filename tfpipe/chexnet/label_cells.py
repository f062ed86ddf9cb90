"""From a table's cells to classes and labels: columns of flags, or findings by name."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from tfpipe.chexnet.classes import plain
from tfpipe.chexnet.presets import FINDINGS, NIH, Layout, is_id
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.tables.cells import flag, is_missing, key
from tfpipe.tables.frames import Column, Frame

# The codes of cells that are neither 0 nor 1.
UNCERTAIN, BLANK, UNLABELLED, BAD = -1, -2, -3, -4

_NIH = {key(finding): finding for finding in FINDINGS}
_HEALTHY = {"nofinding", "nofindings", "normal"}
_NO_CLASS = re.compile(
    r"followup|patientage|patientgender|patientsex|viewposition|unnamed\d*|index|"
)


@dataclass(frozen=True)
class Cells:
    """`values` has a row for each of the table's, and a column for each class."""

    classes: tuple[str, ...]
    values: np.ndarray
    columns: list[Column]  # where each class is read
    faults: dict[str, str]  # why each bad cell in a column of findings is bad


def read(frame: Frame, layout: Layout, taken: Collection[Column | None]) -> Cells:
    """The table's classes, and every row's labels. Columns in `taken` have other roles."""
    listed = layout.findings_column and frame.need(layout.findings_column, "--findings-column")
    sources = dict(layout.classes)
    found = _Findings(listed, layout, frame) if listed else None
    if not sources:
        sources = found.classes() if found else _flag_columns(frame, layout, taken)
    if not sources and found and found.faults:
        raise DataError(f"{frame.path} names no finding.{indented_lines([*found.faults.values()])}")
    if not sources:
        raise DataError(
            f"{frame.path} has neither findings nor a column of 0 and 1. Its columns are "
            f"{frame.titles()}. Name the labels with --findings-column or --classes, or add their "
            "table with --join."
        )
    values, columns = np.empty((len(frame), len(sources)), np.int8), []
    for at, source in enumerate(sources.values()):
        if found and found.knows(source):
            column, values[:, at] = found.column, found.flags(source)
        elif found and not frame.find(source):
            raise UsageError(
                f"--classes: {source!r} is no column of {frame.path}, and none of its findings: "
                f"{', '.join(found.classes())}."
            )
        else:
            column = frame.need(source, "--classes")
            values[:, at] = np.where(column.lines, column.parsed(_flag, np.int8), UNLABELLED)
        columns.append(column)
    return Cells(tuple(sources), values, columns, found.faults if found else {})


def _flag(cell: str) -> int:
    if is_missing(cell):
        return BLANK
    value = flag(cell)
    return BAD if value is None else value


def _flag_columns(frame: Frame, layout: Layout, taken: Collection[Column | None]) -> dict[str, str]:
    """Finds the columns of 0 and 1. Returns each class's name, and its column's title."""
    titles = []
    for column in frame.columns:
        if column not in taken and not _NO_CLASS.fullmatch(key(column.title)):
            # A column of labels with some bad cells is still one, and those cells are errors.
            flags = column.parsed(_flag, np.int8)[~column.is_empty]
            share = np.mean(flags >= UNCERTAIN) if len(flags) else 0
            if key(column.title) in _NIH or share >= (1 if is_id(column.title) else 0.5):
                titles.append(column.title)
    if layout.name:
        return {title: title for title in titles if key(title) not in _HEALTHY}
    # Put NIH's findings in their usual order and spelling. Other classes keep their positions.
    nih = [name for own, name in _NIH.items() if own in map(key, titles)]
    for title in titles:
        frame.find(title)  # raises if two columns have this title
    usual = iter(nih)
    names = (next(usual) if key(title) in _NIH else title for title in titles)
    return {name: name for name in names if not (nih and key(name) == "nofinding")}


class _Findings:
    """A column that names one finding or a list of them. Each distinct cell is read once."""

    def __init__(self, column: Column, layout: Layout, frame: Frame) -> None:
        self.column, self.frame = column, frame
        self.is_nih = layout.name == NIH and all(
            key(source) in _NIH or frame.find(source) for source in layout.classes.values()
        )
        self.form = key if self.is_nih else plain
        self.cells, self.places = column.used()
        self.faults: dict[str, str] = {}
        self.spellings: Counter[str] = Counter()
        self.cells_with: dict[str, list[int]] = {name: [] for name in _NIH if self.is_nih}
        self.if_absent = np.zeros(len(self.cells), np.int8)  # for findings that a cell lacks
        for at, (cell, rows) in enumerate(zip(self.cells, np.bincount(self.places), strict=True)):
            try:
                names = self._checked(list(_names(cell, single=layout.merge_rows)))
            except ValueError as error:
                self.faults[cell], self.if_absent[at], names = str(error), BAD, []
            else:
                self.if_absent[at] = 0 if names else UNLABELLED
            self.spellings.update(dict.fromkeys(names, rows))
            for name in names:
                self.cells_with.setdefault(self.form(name), []).append(at)

    def _checked(self, names: list[str]) -> list[str]:
        for name in names if self.is_nih else ():
            if key(name) == "nofinding" and len(set(map(key, names))) > 1:
                raise ValueError(f"{'|'.join(names)!r} has both 'No Finding' and a finding")
            if key(name) not in (*_NIH, "nofinding"):
                raise ValueError(
                    f"{name!r} is not one of NIH's 14 findings (--findings-column takes any)"
                )
        return names

    def classes(self) -> dict[str, str]:
        """The findings in alphabetical order, each in its most common spelling."""
        rarest_first = sorted(self.spellings, key=lambda name: (self.spellings[name], name))
        names = {self.form(name): name for name in rarest_first if key(name) not in _HEALTHY}
        return {name: name for name in sorted(names.values(), key=str.casefold)}

    def knows(self, finding: str) -> bool:
        return self.form(finding) in self.cells_with

    def flags(self, finding: str) -> np.ndarray:
        of_cell = self.if_absent.copy()
        of_cell[self.cells_with[self.form(finding)]] = 1
        flags = of_cell[self.places]
        if self.is_nih and (twice := self.frame.find(finding)):
            for row in np.flatnonzero((twice.parsed(_flag, np.int8) != flags) & (flags >= 0))[:1]:
                raise DataError(
                    f"{twice.place(row)}: the column {finding} contradicts "
                    f"{self.column[row]!r}. Correct it."
                )
        return flags


def _names(cell: str, single: bool) -> Iterator[str]:
    """The findings in `A|B`, `A, B` or `['A', 'B']`. With `single`, commas don't separate."""
    if not re.search(r"^\[|\[\s*['\"]", cell):
        names = re.split("[|]" if single else "[|,;]", cell)
    else:
        try:
            names = ast.literal_eval(" ".join(cell.split()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            names = [None]
        # Python would read NumPy's ['A' 'B'] as ['AB'].
        is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
        if not is_list or re.search(r"['\"]\s+['\"]", cell):
            raise ValueError(f"{cell!r:.100} is not a list such as ['mass', 'nodule']")
    cleaned = (" ".join(name.split()) for name in names)
    return (name for name in cleaned if not is_missing(name))
