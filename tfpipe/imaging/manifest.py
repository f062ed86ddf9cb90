"""Which files belong to which patient: from a dict, a table, or a folder's layout."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfpipe import tables
from tfpipe.arguments import check_choice
from tfpipe.distributed.shared_work import once_for_all_ranks
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.imaging import layouts, nnunet_layout, scan_folders
from tfpipe.imaging.dataset_json import Description
from tfpipe.imaging.scan_folders import ManifestEntry, names_of
from tfpipe.storage import PathLike, folders
from tfpipe.storage.files import is_remote, path_as_text
from tfpipe.tables import Row, columns, key

PatientFiles = dict[str, tuple[Path, ...]]
PatientsSource = PathLike | Mapping[Any, Mapping[str, Any]]

_IDS = ("patient", "patient id", "id", "subject", "subject id", "case", "case id", "name")


class ManifestCell(NamedTuple):
    text: str
    column: Sequence[str]  # of the whole manifest, so that every fold numbers its classes alike


class PatientRecord(dict[str, tuple[Path, ...]]):
    """A patient's files. It carries the manifest's other facts through splits and filters.

    Attributes:
        person: Shared by the ids of one person, such as the sessions of a BIDS subject.
        disputed: The columns in which a patient that is listed twice has two values.
        dataset: What the patient's `dataset.json` says.
    """

    cells: Mapping[str, ManifestCell] = {}
    person: str | None = None
    disputed: frozenset[str] = frozenset()
    dataset: Description | None = None

    def copy(self) -> "PatientRecord":
        record = PatientRecord(self)
        vars(record).update(vars(self))
        return record


def read_patients(patients: PatientsSource, layout: str | None = None) -> dict[str, PatientFiles]:
    """Returns `{patient: {key: (path, ...)}}` for a dict, a manifest or a folder of patients.

    Relative paths in a manifest start from the manifest's folder. Each patient's dict also carries
    the manifest's other columns, and what a `dataset.json` says of the labels. So a builder still
    has them after you filter the patients.

    `layout` says what a folder is, where its names don't: "nnunet", "decathlon", "pairs", "brats",
    "bids", "cases" or "scans".

    It raises `DataError` if the folder fits no layout, or a patient is incomplete or is listed
    twice with different files.
    """
    return read_manifest(patients, layout)[0]


def read_manifest(
    patients: PatientsSource, layout: str | None = None
) -> tuple[dict[str, PatientFiles], dict[str, list[str]]]:
    """`read_patients`, and the other columns, with a cell for each patient."""
    check_choice("layout", layout, (None, *layouts.LAYOUTS))
    if layout and isinstance(patients, Mapping):
        raise UsageError("layout is for a folder, and the patients are a dict. Leave it out.")
    base = Path()
    origin = "The dict of patients"
    if isinstance(patients, Mapping):
        entries = [ManifestEntry(str(name), given) for name, given in patients.items()]
    elif not isinstance(patients, str | os.PathLike):
        raise UsageError(f"patients must be a dict or a path, not a {type(patients).__name__}.")
    else:
        path = Path(patients)
        origin = str(patients)
        start, listed = once_for_all_ranks(
            "patients-v1", [origin, layout], [path], lambda: _entries(path, layout)
        )
        base = Path(start)
        entries = [ManifestEntry(**entry) for entry in listed]

    for entry in entries:
        if not isinstance(entry.given, Mapping) or all(map(_is_number, entry.given.values())):
            raise UsageError(
                f"Patient {entry.name} needs a dict such as {{'image': path}}, not {entry.given!r}."
            )
    numeric = {k for entry in entries for k, value in entry.given.items() if _is_number(value)}
    records: dict[str, PatientRecord] = {}
    cells: dict[str, dict[str, str]] = {}
    first_spellings: dict[str, str] = {}
    problems = []
    for entry in entries:
        files, new_cells = _record(entry, base, numeric)
        name = first_spellings.setdefault(tables.identifier(entry.name), entry.name)
        if entry.name:
            records.setdefault(name, files)
        problem = _problem_with(entry.name, files, records.get(name), records)
        if problem:
            problems.append(entry.where + problem)
            continue
        earlier = cells.setdefault(name, new_cells)
        differing = {title for title, cell in new_cells.items() if cell != earlier.get(title)}
        records[name].disputed |= differing
    if problems:
        raise DataError(f"{origin} can't be used. Correct it.{indented_lines(problems)}")
    if not records:
        raise DataError(f"{origin} names no patient.")
    return dict(records), _columns(records, cells)


def _problem_with(
    name: str, files: PatientFiles, listed: PatientFiles | None, records: Mapping[str, PatientFiles]
) -> str | None:
    """`listed` are the files of the first entry with that id, and `records` those of all so far."""
    if not name:
        return "the patient's id is empty"
    if listed != files:
        return f"{name} is listed twice; give each scan an id of its own"
    first_name, first_files = next(iter(records.items()))
    lacking = [key for key in {**first_files, **files} if not files.get(key)]
    if lacking:
        return f"{name} has no {', '.join(lacking)}"
    if files.keys() != first_files.keys():
        return f"{name} has other keys than {first_name}"
    return None


@folders.listing_once()
def _entries(path: Path, layout: str | None) -> list[Any]:
    """As JSON values: the folder from which relative paths start, and the entries."""
    if folders.is_folder(path):
        entries = layouts.entries(path, layout)
        base = path if any(entry.dataset for entry in entries) else Path()
    else:
        is_json = path.suffix.lower() == ".json"
        if layout and not (is_json and layout in ("nnunet", "decathlon")):
            raise UsageError(f"layout is for a folder, and {path} is none. Leave it out.")
        base = path.parent
        entries = nnunet_layout.from_json(path) if is_json else _table(path)
    return json.loads(json.dumps([base, list(map(vars, entries))], default=os.fspath))


def description_of(patients: Mapping[str, PatientFiles]) -> Description:
    """What their `dataset.json` says. Of several data sets, only what holds for all is left."""
    found = [getattr(files, "dataset", None) or Description() for files in patients.values()]
    first = found[0]
    others = [description for description in found if description != first]
    if any(other.label_settings(True) != first.label_settings(True) for other in others):
        raise DataError(
            "The patients come from data sets that differ in their ignore label, their regions, or "
            "their labels for left and right. Give them one dataset.json."
        )
    if any(other.channels != first.channels for other in others):
        first = replace(first, channels=[])
    if any(other.labels != first.labels for other in others):
        first = replace(first, is_complete=False)
    return first


def all_paths(patients: Mapping[str, PatientFiles]) -> list[Path]:
    return [path for files in patients.values() for paths in files.values() for path in paths]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)


def _record(
    entry: ManifestEntry, base: Path, numeric: set[str]
) -> tuple[PatientRecord, dict[str, str]]:
    """An entry's files, with the cells that they already carry, and the entry's new cells."""
    if isinstance(entry.given, PatientRecord):
        record = entry.given.copy()
    else:
        record = PatientRecord()
    record.clear()
    record.person = entry.person or record.person
    if entry.dataset:
        record.dataset = Description(**entry.dataset)
    cells = dict(entry.cells)
    for name, value in entry.given.items():
        if _is_number(value):
            cells[name] = str(int(value) if isinstance(value, Integral | np.bool_) else value)
        elif value is None and name in numeric:
            cells[name] = ""
        else:
            record[name] = _paths(value, base)
    return record, cells


def _columns(
    records: dict[str, PatientRecord], new: dict[str, dict[str, str]]
) -> dict[str, list[str]]:
    """Adds the new cells to the records, and gives the columns of all their cells."""
    titles = dict.fromkeys(title for cells in new.values() for title in cells)
    whole = {title: tuple(cells.get(title, "") for cells in new.values()) for title in titles}
    for name, record in records.items():
        cells = {title: ManifestCell(text, whole[title]) for title, text in new[name].items()}
        record.cells = {**record.cells, **cells}
    titles = dict.fromkeys(title for record in records.values() for title in record.cells)
    return {
        title: [record.cells.get(title, ManifestCell("", ())).text for record in records.values()]
        for title in titles
    }


def _paths(value: Any, base: Path) -> tuple[Path, ...]:
    if isinstance(value, str | os.PathLike):
        values = [value]
    else:
        values = value or []
    return tuple(
        Path(path) if _is_url(path) else (base / Path(path).expanduser()).absolute()
        for path in values
        if str(path)
    )


def _is_url(path: PathLike) -> bool:
    """Whether it names a bucket, also after `Path` has dropped one of the URL's slashes."""
    return is_remote(path_as_text(Path(path)))


def _table(path: Path) -> list[ManifestEntry]:
    """An entry for each row, with its cells in the columns that hold neither ids nor paths."""

    def split(cell: str) -> list[str]:
        return [part.strip().replace("\\", "/") for part in cell.split("|")]

    def is_scan(cell: str) -> bool:
        name = split(cell)[0]
        return bool(name and (is_file(name) or is_folder(path.parent / name)))

    @functools.cache
    def is_folder(place: Path) -> bool:
        """Most cells are no paths, and a question about each would burden the storage."""
        if place.parent not in (place, path.parent) and not is_folder(place.parent):
            return False
        return "\0" not in str(place) and folders.is_folder(place)

    def is_file(name: str) -> bool:
        return bool(scan_folders.SUFFIX.search(name)) or _is_url(name)

    def holds_scans(cells: list[str]) -> bool:
        names = [split(cell)[0] for cell in cells if is_scan(cell)]
        if any(map(is_file, names)) or len(set(cells)) == len(cells):
            return bool(names)
        # Scans are often filed by class, and a class such as HGG then names a folder too.
        return not all(layouts.recognises(path.parent / name) for name in set(names))

    def header(rows: list[Row]) -> int:
        named = [i for i, row in enumerate(rows) if len(row.cells) > 1 and has_id(row)]
        data = next((i for i, row in enumerate(rows) if any(map(is_scan, row.cells))), 0)
        if named and (named[0] <= data or not data):
            return max(i for i in named if i <= max(data - 1, named[0]))
        if not data or len(rows[data - 1].cells) < len(rows[data].cells):
            raise DataError(f"{path} needs a header row, such as: patient,image,mask")
        return data - 1

    def has_id(row: Row) -> bool:
        return bool(set(map(key, _IDS)) & set(map(key, row.cells)))

    if os.access(path.parent, os.R_OK):
        folders.children(path.parent)
    table = tables.read(path, header)
    rows = list(table.rows)
    ids = table.find(*_IDS)
    scans = {}
    others = []
    for column, title in enumerate(table.header):
        if column == ids or not title:
            continue
        cells = [row.cells[column] for row in rows]
        if holds_scans(cells):
            scans[title.lower()] = table.find(title) or 0
        else:
            others.append(column)
    if not scans:
        raise DataError(
            f"No column of {path} holds the paths of scans. Check them, from {path.parent}. "
            "For a table of texts, give a tokenizer."
        )
    titles = columns.distinct(table.header[column].lower() for column in others)
    if ids is None:
        names = names_of([split(row.cells[next(iter(scans.values()))])[0] for row in rows])
    else:
        names = [row.cells[ids].strip() for row in rows]
    entries = []
    for name, (line, cells) in zip(names, rows, strict=True):
        files = {title: split(cells[column]) for title, column in scans.items()}
        other_cells = {title: cells[column] for title, column in zip(titles, others, strict=True)}
        entries.append(ManifestEntry(name, files, other_cells, where=f"line {line}: "))
    return entries
