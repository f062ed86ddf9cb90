"""A label for each patient, from a column of the manifest."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfpipe import tables
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.imaging.manifest import PatientFiles, PatientRecord
from tfpipe.tables.cells import class_numbers, is_missing, is_whole, label_values
from tfpipe.tables.classes import checked_classes


def per_patient(
    patients_files: dict[str, PatientFiles],
    table: dict[str, list[str]],
    label: str,
    classes: Sequence[Any] | None,
) -> tuple[np.ndarray, tuple[Any, ...] | None]:
    """A value for each patient of `read_manifest`'s results, and the classes if they are numbered.

    `classes` are numbered from 0 in their order. Without them, whole numbers stay (int32),
    fractions are float32, and text is numbered in sorted order, ignoring case. The whole original
    manifest decides which of these holds, and what the classes are, so that all its folds agree.
    """
    title = _title(table, label)
    cells = dict(zip(patients_files, (cell.strip() for cell in table[title]), strict=True))
    records = {
        name: files for name, files in patients_files.items() if isinstance(files, PatientRecord)
    }
    twice = [name for name, record in records.items() if title in record.disputed]
    if twice:
        raise DataError(
            f"These patients are listed twice, with different values of {title!r}. Keep one row "
            f"for each.{indented_lines(twice)}"
        )
    classes = checked_classes(classes)
    if classes == []:
        raise UsageError("classes is empty. List the column's values, or leave it out.")
    if classes is not None:
        return _numbered(title, cells, tuple(classes))

    empty = [name for name, cell in cells.items() if is_missing(cell)]
    if empty:
        raise DataError(
            f"These patients have no {title!r}. Fill it in, or leave them out. If their cell is a "
            f"class, give classes=.{indented_lines([f'{name}: {cells[name]!r}' for name in empty])}"
        )
    known_cells = [record.cells[title] for record in records.values() if title in record.cells]
    origins = {id(cell.column): cell.column for cell in known_cells}
    whole = Counter(cell.strip() for column in origins.values() for cell in column)
    whole.update(set(cells.values()) - set(whole))
    known = [cell for cell in whole if not is_missing(cell)]
    values = label_values(known, [whole[cell] for cell in known], lambda _: f"A cell of {title!r}")
    if isinstance(values[0], str):
        return _numbered(title, cells, tuple(sorted(known, key=tables.spelling)))
    value = dict(zip(known, _as_array(title, known, values), strict=True))
    return np.array([value[cell] for cell in cells.values()]), None


def _title(table: dict[str, list[str]], label: str) -> str:
    alike = [title for title in table if tables.key(title) == tables.key(str(label))]
    if label not in table and len(alike) != 1:
        raise UsageError(
            f"label={label!r} must name one of the manifest's columns that hold no paths: "
            f"{', '.join(table) or 'it has none'}. In a dict of patients, only numbers are columns."
        )
    return label if label in table else alike[0]


def _as_array(title: str, known: list[str], values: list[Any]) -> np.ndarray:
    numbers = np.array(values)
    if np.abs(numbers).max() >= 2**31:
        raise DataError(
            f"The column {title!r} holds numbers that are too large for a label, such as "
            f"{known[np.abs(numbers).argmax()]!r}. List them in classes=."
        )
    if numbers.min() < 0 and all(map(is_whole, known)):
        raise DataError(
            f"The column {title!r} holds {numbers.min()}, but class numbers start at 0. List the "
            "values in classes=, or write them with a decimal point if they are measurements."
        )
    counts = numbers.dtype.kind == "i" and numbers.min() >= 0
    return numbers.astype(np.int32 if counts else np.float32)


def _numbered(
    title: str, cells: dict[str, str], classes: tuple[Any, ...]
) -> tuple[np.ndarray, tuple[Any, ...]]:
    numbers = dict(zip(cells, class_numbers(classes, list(cells.values())), strict=True))
    unknown = [f"{name}: {cells[name]!r}" for name, n in numbers.items() if n is None]
    if unknown:
        raise DataError(
            f"These patients' {title!r} is none of the classes {', '.join(map(repr, classes))}. "
            f"Correct it, or leave them out.{indented_lines(unknown)}"
        )
    return np.array(list(numbers.values()), np.int32), classes
