"""Which files belong to which patient: from a dict, a table, or the Decathlon's layout."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tfpipe import tables
from tfpipe.errors import DataError, UsageError, listing
from tfpipe.storage.cache import PathLike
from tfpipe.tables import Row, columns, key

Files = dict[str, tuple[Path, ...]]
Patients = PathLike | Mapping[Any, Mapping[str, Any]]

_SUFFIX = re.compile(r"\.((nii|hdr|img)(\.gz)?|mg[hz]|npy|nrrd|nhdr|mh[ad]|dcm)$", re.IGNORECASE)
_IDS = ("patient", "patient id", "id", "subject", "subject id", "case", "case id", "name")


def read_patients(patients: Patients) -> dict[str, Files]:
    """`{patient: {key: (path, ...)}}`. A file's relative paths start from its own folder."""
    return read_manifest(patients)[0]


def read_manifest(patients: Patients) -> tuple[dict[str, Files], dict[str, list[str]]]:
    """`read_patients`, and a table's other columns, with a cell for each patient."""
    others: list[tuple[str, list[str]]] = []
    if isinstance(patients, Mapping):
        entries: Iterable[tuple[str, Any, str]] = [(str(k), v, "") for k, v in patients.items()]
        base, origin = Path(), "The dict of patients"
    elif not isinstance(patients, str | os.PathLike):
        raise UsageError(f"patients must be a dict or a path, not a {type(patients).__name__}.")
    elif os.path.isdir(patients):
        entries, base, origin = _folder(Path(patients)), Path(), str(patients)
    else:
        path, base, origin = Path(patients), Path(patients).parent, str(patients)
        entries, others = (
            (_decathlon(path), []) if origin.lower().endswith(".json") else _table(path)
        )

    found: dict[str, Files] = {}
    spelled: dict[str, str] = {}
    rows: dict[str, int] = {}
    problems = []
    for row, (name, given, where) in enumerate(entries):
        if not isinstance(given, Mapping) or not given:
            raise UsageError(
                f"Patient {name} needs a dict such as {{'image': path}}, not {given!r}."
            )
        files = {field: _paths(value, base) for field, value in given.items()}
        first = spelled.setdefault(tables.identifier(name), name)
        rows.setdefault(first, row)
        if not name:
            problems.append(f"{where}the patient's id is empty")
        elif found.setdefault(first, files) != files:
            problems.append(f"{where}{name} is listed twice; give each scan an id of its own")
        elif lacking := [f for f in {**next(iter(found.values())), **files} if not files.get(f)]:
            problems.append(f"{where}{name} has no {', '.join(lacking)}")
        elif files.keys() != next(iter(found.values())).keys():
            problems.append(f"{where}{name} has other keys than {next(iter(found))}")
    if problems:
        raise DataError(f"{origin} can't be used. Correct it.{listing(problems)}")
    if not found:
        raise DataError(f"{origin} names no patient.")
    kept = ([cells[rows[name]] for name in found] for _, cells in others)
    return found, dict(zip(columns.distinct(title for title, _ in others), kept, strict=True))


def _paths(value: Any, base: Path) -> tuple[Path, ...]:
    values = [value] if isinstance(value, str | os.PathLike) else value or []
    return tuple((base / Path(path).expanduser()).absolute() for path in values if str(path))


def stem(path: PathLike) -> str:
    return _SUFFIX.sub("", Path(path).name)


def _folder(folder: Path) -> list[tuple[str, Any, str]]:
    """Files of the same name in `images/` and `labels/`, or in `imagesTr/` and `labelsTr/`."""
    for ending in ("", "Tr"):
        images, labels = folder / f"images{ending}", folder / f"labels{ending}"
        if images.is_dir():
            scans = sorted(p for p in images.glob("[!.]*") if _SUFFIX.search(p.name))
            keys = {"image": images, **({"label": labels} if labels.is_dir() else {})}
            return [(stem(p), {k: at / p.name for k, at in keys.items()}, "") for p in scans]
    raise DataError(f"{folder} has no images/ or imagesTr/ folder. Give a manifest file instead.")


def _decathlon(path: Path) -> list[tuple[str, Any, str]]:
    try:
        cases = json.loads("".join(tables.lines(path)))["training"]
        files = [{k: v for k, v in case.items() if isinstance(v, str | list)} for case in cases]
        return [(stem(_paths(case["image"], Path())[0]), case, "") for case in files]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"{path} is no Decathlon dataset.json ({error!r}). It needs a list 'training' of "
            "objects with 'image'."
        ) from error


def _table(path: Path) -> tuple[list[tuple[str, Any, str]], list[tuple[str, list[str]]]]:
    """An entry for each row, and the cells of each column that holds neither ids nor paths."""

    def split(cell: str) -> list[str]:
        return [part.strip().replace("\\", "/") for part in cell.split("|")]

    def is_scan(cell: str) -> bool:
        name = split(cell)[0]
        return bool(name and (_SUFFIX.search(name) or os.path.isdir(path.parent / name)))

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

    table = tables.read(path, header)
    rows, ids = list(table.rows), table.find(*_IDS)
    scans, others = {}, []
    for column, title in enumerate(table.header):
        if column == ids or not title:
            continue
        cells = [row.cells[column] for row in rows]
        if any(map(is_scan, cells)):
            scans[title.lower()] = table.find(title) or 0
        else:
            others.append((title.lower(), cells))
    if not scans:
        raise DataError(
            f"No column of {path} holds the paths of scans. Check them, from {path.parent}. "
            "For a table of texts, give a tokenizer."
        )
    entries = []
    for line, cells in rows:
        files = {name: split(cells[column]) for name, column in scans.items()}
        name = stem(next(iter(files.values()))[0]) if ids is None else cells[ids].strip()
        entries.append((name, files, f"line {line}: "))
    return entries, others
