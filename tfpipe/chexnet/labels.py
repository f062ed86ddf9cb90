"""`read_labels`: each image's patient, labels and other facts, from one table or several."""

import ast
import re
import struct
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tfpipe.arguments import as_list, check_choice, check_int
from tfpipe.chexnet import label_tables
from tfpipe.chexnet.classes import plain_name
from tfpipe.chexnet.label_tables import FINDINGS, NIH, TableLayout, is_id
from tfpipe.console import table, warn
from tfpipe.errors import DataError, UsageError, indented_lines, shortened, some_names
from tfpipe.storage import PathLike
from tfpipe.tables import columns, frames
from tfpipe.tables.cells import flag, identifier, is_missing, key
from tfpipe.tables.columns import factorize
from tfpipe.tables.frames import Column, Frame

# The codes of cells that are neither 0 nor 1.
UNCERTAIN = -1
BLANK = -2
UNLABELLED = -3
BAD = -4


_NIH = {key(finding): finding for finding in FINDINGS}


_HEALTHY = {"nofinding", "nofindings", "normal"}


_NO_CLASS = re.compile(
    r"followup|patientage|patientgender|patientsex|viewposition|unnamed\d*|index|"
)


IGNORED = -1  # in `LabelledImage.label`


POLICIES = {"zeros": 0, "ones": 1, "ignore": IGNORED}


_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


_MOST_KINDS = 5  # of faults in a message
_MOST_LINES = 10  # named for each kind


_LONGEST = 100  # characters in a kept column. Longer cells are reports, which may name a patient.


@dataclass(frozen=True)
class LabelCells:
    """`values` has a row for each of the table's, and a column for each class."""

    classes: tuple[str, ...]
    values: np.ndarray
    columns: list[Column]  # where each class is read
    faults: dict[str, str]  # why each bad cell in a column of findings is bad


def _read_cells(frame: Frame, layout: TableLayout, taken: Collection[Column | None]) -> LabelCells:
    """The table's classes, and every row's labels. Columns in `taken` have other roles."""
    listed = layout.findings_column and frame.need(layout.findings_column, "--findings-column")
    sources = dict(layout.classes)
    findings = _Findings(listed, layout, frame) if listed else None
    if not sources:
        if findings:
            sources = findings.classes()
        else:
            sources = _flag_columns(frame, layout, taken)
    if not sources and findings and findings.faults:
        faults = indented_lines([*findings.faults.values()], _MOST_KINDS)
        raise DataError(f"{frame.path} names no finding.{faults}")
    if not sources:
        raise DataError(
            f"{frame.path} has neither findings nor a column of 0 and 1. Its columns are "
            f"{frame.titles()}. Name the labels with --findings-column or --classes, or add their "
            "table with --join."
        )
    values = np.empty((len(frame), len(sources)), np.int8)
    columns = []
    for place, source in enumerate(sources.values()):
        if findings and findings.knows(source) and not _means_column(source, frame, layout):
            column = findings.column
            values[:, place] = findings.flags(source)
        elif findings and not frame.find(source):
            raise UsageError(
                f"--classes: {source!r} is no column of {frame.path}, and none of its findings: "
                f"{some_names(findings.classes())}."
            )
        else:
            column = frame.need(source, "--classes")
            values[:, place] = np.where(column.lines, column.parsed(_flag, np.int8), UNLABELLED)
        columns.append(column)
    return LabelCells(tuple(sources), values, columns, findings.faults if findings else {})


def _means_column(finding: str, frame: Frame, layout: TableLayout) -> bool:
    return layout.prefers_columns and _share_of_flags(frame.find(finding)) > 0


def _flag(cell: str) -> int:
    if is_missing(cell):
        return BLANK
    value = flag(cell)
    return BAD if value is None else value


def _share_of_flags(column: Column | None) -> float:
    """Among the cells that aren't empty."""
    if column is None or column.is_empty.all():
        return 0
    return np.mean(column.parsed(_flag, np.int8)[~column.is_empty] >= UNCERTAIN)


def _flag_columns(
    frame: Frame, layout: TableLayout, taken: Collection[Column | None]
) -> dict[str, str]:
    """Finds the columns of 0 and 1. Returns each class's name, and its column's title."""
    titles = []
    for column in frame.columns:
        if column not in taken and not _NO_CLASS.fullmatch(key(column.title)):
            # A column of labels with some bad cells is still one, and those cells are errors.
            share = _share_of_flags(column)
            if key(column.title) in _NIH or share >= (1 if is_id(column.title) else 0.5):
                titles.append(column.title)
    if layout.name:
        return {title: title for title in titles if key(title) not in _HEALTHY}
    # Put NIH's findings in their usual order and spelling. Other classes keep their positions.
    nih = [name for form, name in _NIH.items() if form in map(key, titles)]
    for title in titles:
        frame.find(title)  # raises if two columns have this title
    usual = iter(nih)
    names = (next(usual) if key(title) in _NIH else title for title in titles)
    return {name: name for name in names if not (nih and key(name) == "nofinding")}


class _Findings:
    """A column that names one finding or a list of them. Each distinct cell is read once."""

    def __init__(self, column: Column, layout: TableLayout, frame: Frame) -> None:
        self.column = column
        self.frame = frame
        self.is_nih = layout.name == NIH and all(
            key(source) in _NIH or frame.find(source) for source in layout.classes.values()
        )
        self.form = key if self.is_nih else plain_name
        self.cells, self.places = column.used()
        self.faults: dict[str, str] = {}
        self.spellings: Counter[str] = Counter()
        self.cells_with: dict[str, list[int]] = {name: [] for name in _NIH if self.is_nih}
        self.if_absent = np.zeros(len(self.cells), np.int8)  # for findings that a cell lacks
        for place, (cell, rows) in enumerate(
            zip(self.cells, np.bincount(self.places), strict=True)
        ):
            try:
                names = self._checked(list(_finding_names(cell, single=layout.merge_rows)))
            except ValueError as error:
                self.faults[cell] = str(error)
                self.if_absent[place] = BAD
                names = []
            else:
                self.if_absent[place] = 0 if names else UNLABELLED
            self.spellings.update(dict.fromkeys(names, rows))
            for name in names:
                self.cells_with.setdefault(self.form(name), []).append(place)

    def _checked(self, names: list[str]) -> list[str]:
        if not self.is_nih:
            return names
        for name in names:
            if key(name) == "nofinding" and len(set(map(key, names))) > 1:
                raise ValueError(
                    f"{shortened('|'.join(names))!r} has both 'No Finding' and a finding"
                )
            if key(name) not in (*_NIH, "nofinding"):
                raise ValueError(
                    f"{shortened(name)!r} is not one of NIH's 14 findings "
                    "(--findings-column takes any)"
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
        twice = self.frame.find(finding) if self.is_nih else None
        if twice:
            contradicts = (twice.parsed(_flag, np.int8) != flags) & (flags >= 0)
            if contradicts.any():
                row = int(contradicts.argmax())
                raise DataError(
                    f"{twice.place(row)}: the column {finding} contradicts "
                    f"{shortened(self.column[row])!r}. Correct it. If that column is the label, "
                    f"name it with --classes {finding}."
                )
        return flags


def _finding_names(cell: str, single: bool) -> Iterator[str]:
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
            raise ValueError(f"{shortened(cell)!r} is not a list such as ['mass', 'nodule']")
    cleaned = (" ".join(name.split()) for name in names)
    return (name for name in cleaned if not is_missing(name))


@dataclass(frozen=True, slots=True)
class LabelledImage:
    image: str
    patient: str
    label: tuple[int, ...]
    split: str | None = None


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that name each row's image, patient, split and reader."""

    image: Column
    patient: Column | None
    split: Column | None
    reader: Column | None

    @classmethod
    def of(cls, frame: Frame, layout: TableLayout) -> "ColumnRoles":
        def named(title: str | None, option: str) -> Column | None:
            return frame.need(title, option) if title else None

        image = named(layout.image_column, "--image-column")
        image = image or label_tables.find_image_column(frame, layout)
        if image is None:
            raise DataError(
                f"{frame.path} has no column of image names. Its columns are {frame.titles()}. "
                "Name it with --image-column, or add the table that has it with --join."
            )
        split = named(layout.split_column, "--split-column")
        reader = named(layout.reader_column, "--reader-column")
        return cls(image, label_tables.find_patient_column(frame, layout), split, reader)


class ImageRows:
    """The rows that are kept, grouped by image. It collects their faults in `problems`."""

    def __init__(self, rows: np.ndarray, roles: ColumnRoles, layout: TableLayout) -> None:
        self.rows = rows
        self.roles = roles
        self.image = roles.image.take(rows)
        self.merges = layout.merge_rows or roles.reader is not None
        self.problems: list[tuple[int, str]] = []  # each kind's first row, and its text
        self.names, self.group = factorize(self.image.parsed(lambda name: name.replace("\\", "/")))
        self.first = np.unique(self.group, return_index=True)[1]
        self._fault(self.image.is_empty, self.image, "the image's name is empty")
        self.patients = self._patients(layout.patient_pattern, layout.no_patients)
        self._same(self.patients, "another patient")
        self.splits = np.full(len(rows), None)
        if roles.split:
            split = roles.split.take(rows)
            self.splits = split.parsed(lambda cell: _SPLIT_NAMES.get(key(cell)))
            unknown = ~self.splits.astype(bool)
            self._fault(unknown, split, "the split is {!r}, not train, val or test")
            self._same(self.splits, "another split")

    def _problem(self, rows: np.ndarray, first: str) -> None:
        """Notes a fault that all `rows` have. `first` describes it in the first of them."""
        others = rows[1:]
        if others.size:
            lines = some_names(map(str, self.image.lines[others].tolist()), _MOST_LINES)
            table = "" if first.startswith(self.image.path) else f" of {self.image.path}"
            first += f". Likewise line{'s' * (len(others) > 1)} {lines}{table}."
        self.problems.append((int(rows[0]), first))

    def _fault(self, bad: np.ndarray, column: Column, text: str) -> None:
        """Notes a problem of the `bad` rows. `text` may have a `{}` for the cell."""
        rows = np.flatnonzero(bad)
        if not rows.size:
            return
        row = rows[0]
        if column.lines[row]:
            first = f"{column.place(row)}: {text.format(shortened(column[row]))}"
        else:
            first = f"{self.image.place(row)}: {column.path} has no {column.title} for it"
        self._problem(rows, first)

    def _same(self, values: np.ndarray, what: str) -> None:
        """Notes a problem of the rows whose value differs from their image's first row."""
        earlier = self.first[self.group]
        rows = np.flatnonzero((values != values[earlier]).reshape(len(values), -1).any(axis=1))
        if rows.size:
            row = rows[0]
            text = (
                f"{shortened(self.image[row])} has {what} on line {self.image.lines[earlier[row]]}"
            )
            self._problem(rows, f"{self.image.place(row)}: {text}")

    def _patients(self, pattern: str | None, no_patients: bool) -> np.ndarray:
        if self.roles.patient:
            column = self.roles.patient.take(self.rows)
            ids = label_tables.patients_from_column(column)
            missing = column.parsed(is_missing, bool)
            self._fault(missing, column, "the patient id is empty")
            rounded = (ids == "") & ~missing
            self._fault(rounded, column, "a spreadsheet has rounded the patient id to {}")
            return ids
        names = np.array(self.names, object)
        ids = label_tables.patients_from_paths(names, pattern)
        unknown = list(filter(None, names[ids == ""]))
        if pattern:
            self._fault(ids[self.group] == "", self.image, "--patient-pattern finds nothing in {}")
        elif unknown and not no_patients:
            raise UsageError(
                f"{self.image.path} names no patient for {shortened(unknown[0])}, so one patient's "
                "images could land in two splits. Give --patient-column or --patient-pattern. If "
                "each image is of another patient, give --no-patients."
            )
        return np.where(ids == "", names, ids)[self.group]

    def resolved(self, cells: LabelCells, policies: Mapping[int, str | None]) -> np.ndarray:
        """0, 1 or `IGNORED` for each row and class."""
        raw = cells.values[self.rows]
        values = raw.copy()
        for code, policy in policies.items():
            values[raw == code] = POLICIES.get(policy or "", 0)
        for code in (BAD, *(code for code, policy in policies.items() if not policy)):
            unusable = raw == code
            rows = np.flatnonzero(unusable.any(axis=1))
            if rows.size:
                row = rows[0]
                place, text = _cell_problem(cells, int(self.rows[row]), int(unusable[row].argmax()))
                self._problem(rows, f"{place or self.image.place(row)}: {text}")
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
            names = column.parsed(lambda cell: plain_name(identifier(cell)))
            _, readers = factorize(names.tolist())
        reader_count = readers.max() + 1

        def enough(votes: np.ndarray) -> np.ndarray:
            voters = np.unique((self.group * reader_count + readers)[votes])
            return np.bincount(voters // reader_count, minlength=len(self.names)) >= min_readers

        few = np.count_nonzero(~enough(np.ones(len(values), bool)))
        if few:
            warn(f"{few:,} images have fewer than {min_readers} readers, and so no finding.")
        of_classes = (
            np.where(enough(of_class == 1), 1, IGNORED * enough(of_class != 0))
            for of_class in values.T
        )
        return np.column_stack(list(of_classes))

    def examples(self, labels: np.ndarray) -> tuple[LabelledImage, ...]:
        packed = np.ascontiguousarray(labels, np.int8).view(f"V{labels.shape[1]}").ravel()
        distinct, kind = factorize(packed.tolist())  # images with equal labels share one tuple
        tuples = list(struct.iter_unpack(f"{labels.shape[1]}b", b"".join(distinct)))
        of_images = (tuples[number] for number in kind.tolist())
        return tuple(
            map(
                LabelledImage,
                self.names,
                self.patients[self.first],
                of_images,
                self.splits[self.first],
            )
        )

    def other_columns(self, others: list[Column]) -> tuple[dict[str, np.ndarray], list[str]]:
        """The columns that have one value for each image, and notes on those left out."""
        kept = []
        dropped = {}
        for column in others:
            kept_rows = column.take(self.rows)
            if column.is_untitled:
                continue
            if (
                label_tables.is_private(kept_rows.title)
                or max(map(len, kept_rows.texts)) > _LONGEST
            ):
                dropped[kept_rows.title] = "may identify patients"
            elif (kept_rows.codes != kept_rows.codes[self.first][self.group]).any():
                dropped[kept_rows.title] = "differ between an image's rows"
            else:
                kept.append((kept_rows.title.lower(), kept_rows.take(self.first).typed()))
        notes = [
            f"Left out the columns that {reason}: "
            f"{', '.join(title for title, why in dropped.items() if why == reason)}."
            for reason in dict.fromkeys(dropped.values())
        ]
        return columns.named(kept), notes


def _cell_problem(cells: LabelCells, row: int, number: int) -> tuple[str | None, str]:
    """Where a cell is, and why it can't be used."""
    column = cells.columns[number]
    name = shortened(cells.classes[number])
    code = cells.values[row, number]
    cell = column[row]
    place = column.place(row) if column.lines[row] else None
    if code == UNLABELLED:
        if place:
            fault = "the findings are empty"
        else:
            fault = f"{column.path} has no row for it"
        return place, f"{fault} (--unlabelled skip|zeros|ignore)"
    if code == BLANK:
        return place, f"{name} is empty (--blank zeros|ones|ignore)"
    if code == UNCERTAIN:
        return place, f"{name} is {cell!r}, which is uncertain (--uncertain zeros|ones|ignore)"
    no_flag = (
        f"{name} is {shortened(cell)!r}, and must be 0 or 1 (--classes chooses the columns of "
        "labels, and --findings-column makes a class of each grade or word)"
    )
    return place, cells.faults.get(cell, no_flag)


@dataclass(frozen=True)
class Labels:
    """What `read_labels` found. Print it for a summary.

    `examples` has each image's `image` name, `patient`, `label` and `split`. A label has a value
    for each of `classes`. `columns` has the table's other columns, with an entry for each example.
    """

    classes: tuple[str, ...]
    examples: tuple[LabelledImage, ...]
    columns: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)  # what was understood and left out

    def __str__(self) -> str:
        labels = np.array([example.label for example in self.examples], np.int8)
        counts = ([f"{n:,}" for n in (labels == value).sum(axis=0)] for value in (1, 0, IGNORED))
        rows = list(zip(self.classes, *counts, strict=True))
        patients = len({example.patient for example in self.examples})
        total = f"{len(labels):,} images of {patients:,} patients:"
        return "\n".join([*self.notes, total, table(["class", "yes", "no", "ignored"], rows)])


def read_labels(
    path: PathLike,
    *,
    join: PathLike | Sequence[PathLike] = (),
    join_on: str | Sequence[str] = (),
    where: str | Sequence[str] = (),
    image_column: str | None = None,
    patient_column: str | None = None,
    patient_pattern: str | None = None,
    split_column: str | None = None,
    findings_column: str | None = None,
    reader_column: str | None = None,
    classes: str | Sequence[str] = (),
    merge_rows: bool = False,
    min_readers: int = 1,
    uncertain: str | None = None,
    blank: str | None = None,
    no_patients: bool = False,
    unlabelled: str | None = None,
) -> Labels:
    """Reads a label table, without the images, and returns its `classes` and `examples`.

    Each example has an `image` name, a `patient` and a `label`. The label has a value for each
    class: 0, 1, or -1 if it is ignored. The result's `columns` are the table's other columns. The
    public sets are recognised by their column titles, and an argument replaces the set's default.

    - `join`: more tables about the same images. Rows are matched by the id columns that they share.
    - `join_on`: the columns to match instead, as `COLUMN`, or `COLUMN=THEIRS` if the titles differ.
    - `where`: conditions that a row must meet, such as `View=AP,PA` or `Age>=18`.
    - `image_column`, `patient_column`: the titles of the image names and of the patient ids.
    - `patient_pattern`: a regular expression that finds the patient id in an image's name.
    - `no_patients`: an image whose patient isn't named counts as a patient of its own.
    - `split_column`: a column that holds `train`, `val` or `test`.
    - `findings_column`: a column that names one finding, or a list of them.
    - `reader_column`, `min_readers`: a finding counts if that many distinct readers saw it.
    - `classes`: the columns or findings that are classes, in order. `NAME=COLUMN` renames one. A
      name that is both means the column, unless `findings_column` is given.
    - `merge_rows`: an image may have a row for each finding or box.
    - `uncertain`, `blank`: what -1 and an empty cell mean: "zeros", "ones" or "ignore".
    - `unlabelled`: what to do with an image that has no labels: "skip", "zeros" or "ignore".

    Raises one `DataError` with a line for each kind of bad row, or `UsageError` for a wrong
    argument.
    """
    check_int("min_readers", min_readers)
    check_choice("uncertain", uncertain, (None, *POLICIES))
    check_choice("blank", blank, (None, *POLICIES))
    check_choice("unlabelled", unlabelled, (None, "skip", "zeros", "ignore"))
    if patient_column and patient_pattern:
        raise UsageError("Give --patient-column or --patient-pattern, not both.")
    if as_list(join_on) and not as_list(join):
        raise UsageError("--join-on needs the tables to join. Name them with --join.")
    given = TableLayout(
        image_column=image_column,
        patient_column=patient_column,
        patient_pattern=patient_pattern,
        split_column=split_column,
        findings_column=findings_column,
        reader_column=reader_column,
        classes=_renamed(classes),
        merge_rows=merge_rows,
        blank=blank,
        no_patients=no_patients,
        prefers_columns=bool(as_list(classes)) and not findings_column,
    )
    frame, unused = label_tables.read_joined([path, *as_list(join)], given, as_list(join_on))
    layout = label_tables.completed_layout(given, frame)
    roles = ColumnRoles.of(frame, layout)
    if min_readers > 1 and roles.reader is None:
        raise UsageError("--min-readers needs the readers' column. Name it with --reader-column.")
    cells = _read_cells(frame, layout, vars(roles).values())

    recognised = f" in the layout of {layout.name}" if layout.name else ""
    notes = [f"Read {len(frame):,} rows{recognised}."]
    notes += [f"{n:,} rows of {name} belong to no image." for name, n in unused.items() if n]
    kept = np.ones(len(frame), bool)
    tests = [
        (f"by --where {condition}", frames.matching_rows(frame, condition))
        for condition in as_list(where)
    ]
    if unlabelled == "skip":
        tests.append(("without labels", (cells.values != UNLABELLED).all(axis=1)))
    for reason, passed in tests:
        count = np.count_nonzero(kept & ~passed)
        if count:
            notes.append(f"Left out {count:,} rows {reason}.")
        kept &= passed
    if not kept.any():
        raise DataError(f"No row of {frame.path} is left.{indented_lines(notes)}")

    rows = ImageRows(np.flatnonzero(kept), roles, layout)
    policies = {UNCERTAIN: uncertain, BLANK: layout.blank, UNLABELLED: unlabelled}
    values = rows.resolved(cells, policies)
    for code, what in ((UNCERTAIN, "uncertain"), (BLANK, "blank"), (UNLABELLED, "missing")):
        count = np.count_nonzero(cells.values[kept] == code)
        if count:
            notes.append(f"{count:,} {what} labels: {policies[code]}.")
    labels = rows.merged(values, min_readers)
    if rows.problems:
        raise DataError(
            f"{frame.path} has rows that can't be used. Correct them, or give the option that is "
            f"named.{indented_lines([text for _, text in sorted(rows.problems)])}"
        )
    used = {*cells.columns, roles.image, roles.patient, roles.reader}
    others, dropped = rows.other_columns([c for c in frame.columns if c not in used])
    if others:
        notes.append(f"Other columns: {', '.join(others)}.")
    return Labels(cells.classes, rows.examples(labels), others, (*notes, *dropped))


def _renamed(classes: str | Sequence[str]) -> dict[str, str]:
    """Each class's name, and the column or finding that it is read from."""
    listed = as_list(classes)
    if len(listed) == 1:
        listed = listed[0].split(",")
    parts = [text.partition("=") for text in listed if text.strip()]
    if len({plain_name(name) for name, _, _ in parts}) < len(parts):
        raise UsageError(f"--classes names a class twice: {', '.join(listed)}.")
    return {name.strip(): (source or name).strip() for name, _, source in parts}
