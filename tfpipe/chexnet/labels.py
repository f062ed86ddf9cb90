"""`read_labels`: each image's patient, labels and other facts, from one table or several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tfpipe.arguments import as_list, check_choice, check_int
from tfpipe.chexnet import label_cells, label_tables, presets
from tfpipe.chexnet.classes import plain
from tfpipe.chexnet.label_cells import BLANK, UNCERTAIN, UNLABELLED
from tfpipe.chexnet.label_rows import IGNORED, POLICIES, Example, ImageRows, Roles
from tfpipe.chexnet.presets import Layout
from tfpipe.console import table
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.storage import PathLike
from tfpipe.tables import frames


@dataclass(frozen=True)
class Labels:
    """What `read_labels` found. Print it for a summary.

    `examples` has each image's `image` name, `patient`, `label` and `split`. A label has a value
    for each of `classes`. `columns` has the table's other columns, with an entry for each example.
    """

    classes: tuple[str, ...]
    examples: tuple[Example, ...]
    columns: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)  # what was understood and left out

    def __str__(self) -> str:
        labels = np.array([example.label for example in self.examples], np.int8)
        counts = ([f"{n:,}" for n in (labels == value).sum(axis=0)] for value in (1, 0, IGNORED))
        rows = list(zip(self.classes, *counts, strict=True))
        people = len({example.patient for example in self.examples})
        total = f"{len(labels):,} images of {people:,} patients:"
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
    - `classes`: the columns or findings that are classes, in order. `NAME=COLUMN` renames one.
    - `merge_rows`: an image may have a row for each finding or box.
    - `uncertain`, `blank`: what -1 and an empty cell mean: "zeros", "ones" or "ignore".
    - `unlabelled`: what to do with an image that has no labels: "skip", "zeros" or "ignore".

    Raises one `DataError` that names all bad rows, or `UsageError` for a wrong argument.
    """
    check_int("min_readers", min_readers)
    check_choice("uncertain", uncertain, (None, *POLICIES))
    check_choice("blank", blank, (None, *POLICIES))
    check_choice("unlabelled", unlabelled, (None, "skip", "zeros", "ignore"))
    if patient_column and patient_pattern:
        raise UsageError("Give --patient-column or --patient-pattern, not both.")
    titles = image_column, patient_column, patient_pattern, split_column, findings_column
    given = Layout("", *titles, reader_column, _renamed(classes), merge_rows, blank, no_patients)
    frame, unused = label_tables.read([path, *as_list(join)], given, as_list(join_on))
    layout = presets.completed(given, frame)
    roles = Roles.of(frame, layout)
    if min_readers > 1 and roles.reader is None:
        raise UsageError("--min-readers needs the readers' column. Name it with --reader-column.")
    cells = label_cells.read(frame, layout, vars(roles).values())

    recognised = f" in the layout of {layout.name}" if layout.name else ""
    notes = [f"Read {len(frame):,} rows{recognised}."]
    notes += [f"{n:,} rows of {name} belong to no image." for name, n in unused.items() if n]
    kept = np.ones(len(frame), bool)
    tests = [(f"by --where {one}", frames.matching_rows(frame, one)) for one in as_list(where)]
    if unlabelled == "skip":
        tests.append(("without labels", (cells.values != UNLABELLED).all(axis=1)))
    for reason, passed in tests:
        if count := np.count_nonzero(kept & ~passed):
            notes.append(f"Left out {count:,} rows {reason}.")
        kept &= passed
    if not kept.any():
        raise DataError(f"No row of {frame.path} is left.{indented_lines(notes)}")

    rows = ImageRows(np.flatnonzero(kept), roles, layout)
    policies = {UNCERTAIN: uncertain, BLANK: layout.blank, UNLABELLED: unlabelled}
    values = rows.resolved(cells, policies)
    for code, what in ((UNCERTAIN, "uncertain"), (BLANK, "blank"), (UNLABELLED, "missing")):
        if count := np.count_nonzero(cells.values[kept] == code):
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
    listed = listed[0].split(",") if len(listed) == 1 else listed
    parts = [one.partition("=") for one in listed if one.strip()]
    if len({plain(name) for name, _, _ in parts}) < len(parts):
        raise UsageError(f"--classes names a class twice: {', '.join(listed)}.")
    return {name.strip(): (source or name).strip() for name, _, source in parts}
