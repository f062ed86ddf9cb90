"""Label tables: NIH's own, 0/1 columns, and lists of a name and 14 flags."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from tfpipe import tables
from tfpipe.chexnet.images import is_image
from tfpipe.console import warn
from tfpipe.errors import DataError, listing
from tfpipe.storage.cache import PathLike
from tfpipe.tables import Row, Table, key

FINDINGS = (
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia"),
    *("Pneumothorax", "Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural_Thickening"),
    "Hernia",
)
_POSITION = {key(finding): position for position, finding in enumerate(FINDINGS)}
_IMAGE = (
    "Image Index",
    "image",
    "image name",
    "file name",
    "file",
    "path",
    "image path",
    "image id",
)
_PATIENT = ("Patient ID", "patient", "subject id", "subject")
_FINDINGS = ("Finding Labels", "finding label", "findings")
_NO_CLASS = re.compile(
    r"followup|patientage|patientgender|patientsex|viewposition|unnamed\d*|index|"
)
_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


@dataclass(frozen=True)
class Example:
    image: str
    patient: str
    label: tuple[int, ...]


@dataclass(frozen=True)
class Labels:
    classes: tuple[str, ...]
    examples: tuple[Example, ...]


def read_labels(path: PathLike) -> Labels:
    """The classes, and each image's patient and 0/1 labels. All bad rows are named in one error."""
    table = tables.read(path, _header, spaces=True)
    rows = [Row(line, [cell.strip() for cell in cells]) for line, cells in table.rows]
    if not any(table.header):
        table, rows = _name_and_flags(table, rows)
    image, patient = _image_column(table, rows), table.find(*_PATIENT)
    classes, label_of = _label_reader(table, rows, {image, patient})

    found: dict[str, tuple[int, Example]] = {}
    problems = []
    for line, cells in rows:
        try:
            name = cells[image].replace("\\", "/")
            if not name:
                raise ValueError("the image's name is empty")
            who = _patient(name, None if patient is None else cells[patient])
            example = Example(name, who, label_of(cells))
            first, same = found.setdefault(name, (line, example))
            if same != example:
                raise ValueError(f"{name} has other labels or another patient on line {first}")
        except ValueError as error:
            problems.append(f"line {line}: {error}")
    if problems:
        raise DataError(f"{path} has rows that can't be used. Correct them.{listing(problems)}")
    examples = tuple(example for _, example in found.values())
    if patient is None and any(example.patient == example.image for example in examples):
        warn(f"{path} has no 'Patient ID' column, so each image counts as a patient of its own.")
    return Labels(classes, examples)


def _header(rows: list[Row]) -> int | None:
    data = next((i for i, row in enumerate(rows) if any(map(is_image, row.cells))), len(rows))
    known = set(map(key, _IMAGE))
    for at in reversed(range(data)):
        if len(rows[at].cells) > 1 and known & set(map(key, rows[at].cells)):
            return at
    above = 0 < data < len(rows) and len(rows[data - 1].cells) >= len(rows[data].cells)
    return data - 1 if above else None


def _name_and_flags(table: Table, rows: list[Row]) -> tuple[Table, list[Row]]:
    start = next((i for i, row in enumerate(rows) if is_image(row.cells[0])), None)
    if start is None or not any(all(row.cells[:15]) and len(row.cells) >= 15 for row in rows):
        raise DataError(
            f"{table.path} is no label table. It needs a header row with 'Image Index' and either "
            "'Finding Labels' or 0/1 columns; or rows of an image's name and 14 flags."
        )
    for line, cells in rows[start:]:
        if any(cells[15:]):
            raise DataError(f"{table.path}, line {line} has more than 14 flags. Add a header row.")
    return Table(table.path, ["Image Index", *FINDINGS], table.rows), rows[start:]


def _image_column(table: Table, rows: list[Row]) -> int:
    if not rows:
        raise DataError(f"{table.path} has a header but no rows.")
    named = table.find(*_IMAGE)
    return named if named is not None else [*map(is_image, rows[0].cells)].index(True)


def _patient(image: str, cell: str | None) -> str:
    if cell == "":
        raise ValueError("the patient id is empty")
    if cell is not None:
        return tables.identifier(cell).casefold()
    nih_name = re.fullmatch(r"(\d{8})_\d{3}(\.\w+)?", image.rpartition("/")[2])
    return tables.identifier(nih_name[1]) if nih_name else image


def _label_reader(
    table: Table, rows: list[Row], taken: set[int | None]
) -> tuple[tuple[str, ...], Callable[[list[str]], tuple[int, ...]]]:
    listed = table.find(*_FINDINGS)
    columns = _class_columns(table, rows, taken) if listed is None else {}
    if listed is None:
        return tuple(columns), lambda cells: tuple(_flag(cells[i], n) for n, i in columns.items())
    twice = {name: column for name in FINDINGS if (column := table.find(name)) is not None}

    def from_list(cells: list[str]) -> tuple[int, ...]:
        label = _findings(cells[listed])
        for name, column in twice.items():
            if _flag(cells[column], name) != label[FINDINGS.index(name)]:
                raise ValueError(f"the column {name} contradicts {cells[listed]!r}")
        return label

    return FINDINGS, from_list


def _class_columns(table: Table, rows: list[Row], taken: set[int | None]) -> dict[str, int]:
    columns, ignored = [], []
    for column, title in enumerate(table.header):
        if column in taken or _NO_CLASS.fullmatch(key(title)):
            continue
        # A column of labels with some bad cells is still one, and those cells are errors.
        cells = [row.cells[column] for row in rows if row.cells[column]]
        flags = sum(_as_flag(cell.lstrip("-")) is not None for cell in cells)
        if key(title) in _POSITION or (cells and 2 * flags >= len(cells)):
            table.find(title)  # refuses a repeated name
            columns.append(column)
        else:
            ignored.append(title)
    if not columns:
        raise DataError(
            f"{table.path} has neither 'Finding Labels' nor a column of 0 and 1. "
            f"Its columns are {', '.join(table.header)}."
        )
    if ignored:
        warn(f"These columns of {table.path} aren't 0/1, so no classes: {', '.join(ignored)}.")
    nih = {_POSITION[name]: i for i in columns if (name := key(table.header[i])) in _POSITION}
    usual = iter(sorted(nih))
    classes = {}
    for column in columns:
        if column in nih.values():
            position = next(usual)
            classes[FINDINGS[position]] = nih[position]
        elif not (nih and key(table.header[column]) == "nofinding"):
            classes[table.header[column]] = column
    return classes


@functools.lru_cache(64)
def _as_flag(cell: str) -> int | None:
    return (
        int(cell[0])
        if re.fullmatch(r"[01]([.,]0*)?([eE][-+]?0+)?", cell)
        else _WORDS.get(cell.casefold())
    )


def _flag(cell: str, name: str) -> int:
    flag = _as_flag(cell)
    if flag is None:
        raise ValueError(f"{name} is {repr(cell) if cell else 'empty'}, and must be 0 or 1")
    return flag


@functools.lru_cache(4096)
def _findings(cell: str) -> tuple[int, ...]:
    names = {key(name): name.strip() for name in re.split("[|,;]", cell) if name.strip()}
    if not names:
        raise ValueError("the findings are empty; write 'No Finding' if there are none")
    if "nofinding" in names and len(names) > 1:
        raise ValueError(f"{cell!r} has both 'No Finding' and a finding")
    for unknown in names.keys() - _POSITION.keys() - {"nofinding"}:
        raise ValueError(f"{names[unknown]!r} is not one of NIH's 14 findings")
    return tuple(int(name in names) for name in _POSITION)
