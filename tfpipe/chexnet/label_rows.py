"""From a label table's rows to one example for each image."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tfpipe.chexnet import label_tables, patients
from tfpipe.chexnet.classes import plain
from tfpipe.chexnet.label_cells import BAD, BLANK, UNCERTAIN, UNLABELLED, Cells
from tfpipe.chexnet.presets import Layout
from tfpipe.console import warn
from tfpipe.errors import DataError, UsageError
from tfpipe.tables import columns, identifier, key
from tfpipe.tables.cells import is_missing
from tfpipe.tables.frames import Column, Frame, factorize

IGNORED = -1  # in `Example.label`
POLICIES = {"zeros": 0, "ones": 1, "ignore": IGNORED}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LONGEST = 100  # characters in a kept column. Longer cells are reports, which may name a patient.


@dataclass(frozen=True, slots=True)
class Example:
    image: str
    patient: str
    label: tuple[int, ...]
    split: str | None = None


@dataclass(frozen=True)
class Roles:
    """The columns that name each row's image, patient, split and reader."""

    image: Column
    patient: Column | None
    split: Column | None
    reader: Column | None

    @classmethod
    def of(cls, frame: Frame, layout: Layout) -> "Roles":
        def named(title: str | None, option: str) -> Column | None:
            return frame.need(title, option) if title else None

        image = named(layout.image_column, "--image-column")
        if (image := image or label_tables.image_column(frame, layout)) is None:
            raise DataError(
                f"{frame.path} has no column of image names. Its columns are {frame.titles()}. "
                "Name it with --image-column, or add the table that has it with --join."
            )
        split = named(layout.split_column, "--split-column")
        reader = named(layout.reader_column, "--reader-column")
        return cls(image, patients.column(frame, layout), split, reader)


class ImageRows:
    """The rows that are kept, grouped by image. It collects their faults in `problems`."""

    def __init__(self, rows: np.ndarray, roles: Roles, layout: Layout) -> None:
        self.rows, self.roles, self.image = rows, roles, roles.image.take(rows)
        self.merges = layout.merge_rows or roles.reader is not None
        self.problems: list[tuple[int, str]] = []
        self.names, self.group = factorize(self.image.parsed(lambda name: name.replace("\\", "/")))
        self.first = np.unique(self.group, return_index=True)[1]
        self._fault(self.image.is_empty, self.image, "the image's name is empty")
        self.patients = self._patients(layout.patient_pattern, layout.no_patients)
        self._same(self.patients, "another patient")
        self.splits = np.full(len(rows), None)
        if roles.split:
            split = roles.split.take(rows)
            self.splits = split.parsed(lambda cell: _SPLITS.get(key(cell)))
            unknown = ~self.splits.astype(bool)
            self._fault(unknown, split, "the split is {!r}, not train, val or test")
            self._same(self.splits, "another split")

    def _fault(self, bad: np.ndarray, column: Column, text: str) -> None:
        """Notes a problem for each `bad` row. `text` may have a `{}` for the cell."""
        for row in np.flatnonzero(bad).tolist():
            if column.lines[row]:
                fault = f"{column.place(row)}: {text.format(column[row])}"
            else:
                fault = f"{self.image.place(row)}: {column.path} has no {column.title} for it"
            self.problems.append((row, fault))

    def _same(self, values: np.ndarray, what: str) -> None:
        """Notes a problem for each row whose value differs from its image's first row."""
        earlier = self.first[self.group]
        differs = (values != values[earlier]).reshape(len(values), -1).any(axis=1)
        for row in np.flatnonzero(differs).tolist():
            text = f"{self.image[row]} has {what} on line {self.image.lines[earlier[row]]}"
            self.problems.append((row, f"{self.image.place(row)}: {text}"))

    def _patients(self, pattern: str | None, no_patients: bool) -> np.ndarray:
        if self.roles.patient:
            column = self.roles.patient.take(self.rows)
            ids = patients.from_column(column)
            missing = column.parsed(is_missing, bool)
            self._fault(missing, column, "the patient id is empty")
            rounded = (ids == "") & ~missing
            self._fault(rounded, column, "a spreadsheet has rounded the patient id to {}")
            return ids
        names = np.array(self.names, object)
        ids = patients.from_paths(names, pattern)
        if pattern:
            self._fault(ids[self.group] == "", self.image, "--patient-pattern finds nothing in {}")
        elif not no_patients and (unknown := list(filter(None, names[ids == ""]))):
            raise UsageError(
                f"{self.image.path} names no patient for {unknown[0]}, so one patient's images "
                "could land in two splits. Give --patient-column or --patient-pattern. If each "
                "image is of another patient, give --no-patients."
            )
        return np.where(ids == "", names, ids)[self.group]

    def resolved(self, cells: Cells, policies: Mapping[int, str | None]) -> np.ndarray:
        """0, 1 or `IGNORED` for each row and class."""
        raw = cells.values[self.rows]
        values = raw.copy()
        for code, policy in policies.items():
            values[raw == code] = POLICIES.get(policy or "", 0)
        unusable = np.isin(raw, [BAD, *(code for code, policy in policies.items() if not policy)])
        for row in np.flatnonzero(unusable.any(axis=1)).tolist():
            at = int(unusable[row].argmax())
            place, text = _cell_problem(cells, int(self.rows[row]), at)
            self.problems.append((row, f"{place or self.image.place(row)}: {text}"))
        return values

    def merged(self, values: np.ndarray, min_readers: int) -> np.ndarray:
        """Each image's labels. A label is ignored if the ignored votes could decide it."""
        if not self.merges:
            self._same(values, "other labels (--merge-rows would join them)")
            return values[self.first]
        readers = np.zeros(len(values), np.int64)
        if self.roles.reader:
            column = self.roles.reader.take(self.rows)
            unknown = column.is_empty & values.any(axis=1) & (min_readers > 1)
            self._fault(unknown, column, "the reader is empty")
            readers = factorize(column.parsed(lambda cell: plain(identifier(cell))).tolist())[1]
        many = readers.max() + 1

        def enough(votes: np.ndarray) -> np.ndarray:
            voters = np.unique((self.group * many + readers)[votes])
            return np.bincount(voters // many, minlength=len(self.names)) >= min_readers

        if few := np.count_nonzero(~enough(np.ones(len(values), bool))):
            warn(f"{few:,} images have fewer than {min_readers} readers, and so no finding.")
        each = (np.where(enough(own == 1), 1, IGNORED * enough(own != 0)) for own in values.T)
        return np.column_stack(list(each))

    def examples(self, labels: np.ndarray) -> tuple[Example, ...]:
        packed = np.ascontiguousarray(labels, np.int8).view(f"V{labels.shape[1]}").ravel()
        distinct, kind = factorize(packed.tolist())  # images with equal labels share one tuple
        tuples = list(struct.iter_unpack(f"{labels.shape[1]}b", b"".join(distinct)))
        own = (tuples[at] for at in kind.tolist())
        return tuple(
            map(Example, self.names, self.patients[self.first], own, self.splits[self.first])
        )

    def other_columns(self, others: list[Column]) -> tuple[dict[str, np.ndarray], list[str]]:
        """The columns that have one value for each image, and notes on those left out."""
        kept, dropped = [], {}
        for column in others:
            own = column.take(self.rows)
            if not key(own.title) or key(own.title).startswith("unnamed"):
                continue
            if patients.is_private(own.title) or max(map(len, own.texts)) > _LONGEST:
                dropped[own.title] = "may identify patients"
            elif (own.codes != own.codes[self.first][self.group]).any():
                dropped[own.title] = "differ between an image's rows"
            else:
                kept.append((own.title.lower(), own.take(self.first).typed()))
        notes = [
            f"Left out the columns that {reason}: "
            f"{', '.join(title for title, own in dropped.items() if own == reason)}."
            for reason in dict.fromkeys(dropped.values())
        ]
        return columns.named(kept), notes


def _cell_problem(cells: Cells, row: int, at: int) -> tuple[str | None, str]:
    """Where a cell is, and why it can't be used."""
    column, name, code = cells.columns[at], cells.classes[at], cells.values[row, at]
    cell, place = column[row], column.place(row) if column.lines[row] else None
    if code == UNLABELLED:
        fault = "the findings are empty" if place else f"{column.path} has no row for it"
        return place, f"{fault} (--unlabelled skip|zeros|ignore)"
    if code == BLANK:
        return place, f"{name} is empty (--blank zeros|ones|ignore)"
    if code == UNCERTAIN:
        return place, f"{name} is {cell!r}, which is uncertain (--uncertain zeros|ones|ignore)"
    return place, cells.faults.get(cell, f"{name} is {cell!r}, and must be 0 or 1")
