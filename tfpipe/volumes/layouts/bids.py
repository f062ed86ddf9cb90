"""BIDS: a patient for each session, with masks from the derivatives."""

import re
from collections.abc import Sequence
from pathlib import Path

from tfpipe import tables
from tfpipe.console import warn
from tfpipe.errors import DataError
from tfpipe.imaging.masks import is_mask_name
from tfpipe.storage import folders
from tfpipe.volumes.layouts.cases import common_keys
from tfpipe.volumes.layouts.contents import (
    Entry,
    by_name,
    scan_files,
    stem,
    subfolders,
)


def anatomy_folders(folder: Path) -> list[Path]:
    subjects = _starting("sub-", folder)
    homes = subjects + [session for subject in subjects for session in _starting("ses-", subject)]
    return sorted(path for home in homes for path in subfolders(home) if path.name == "anat")


def _starting(prefix: str, folder: Path) -> list[Path]:
    return [path for path in subfolders(folder) if path.name.startswith(prefix)]


def sessions(folder: Path, anatomies: Sequence[Path]) -> list[Entry]:
    """A patient for each session. Keys are the files' names without subject and session."""

    def key(path: Path) -> str:
        return re.sub(r"(sub|ses)-[^_]+_", "", stem(path))

    def mask_key(path: Path) -> str | None:
        last = key(path).rpartition("_")[2]
        return key(path) if last != "probseg" and is_mask_name(last) else None

    derivatives = folder / "derivatives"
    pipelines = [derivatives, *(p for p in subfolders(derivatives) if p.name[:4] != "sub-")]
    cases, kinds = {}, set()
    for anatomy in anatomies:
        place = anatomy.relative_to(folder)
        homes = [root / inner for root in pipelines for inner in (place, place.parent)]
        masks = [(k, p) for home in homes for p in scan_files(home) if (k := mask_key(p))]
        kinds |= {kind for kind, _ in masks}
        scans = [(key(path), path) for path in scan_files(anatomy)]
        cases["_".join(place.parent.parts)] = by_name(scans + masks)
    if len(kinds) == 1:
        cases = {
            name: by_name(("mask" if k in kinds else k, path) for k, path in files.items())
            for name, files in cases.items()
        }
    if folders.is_folder(derivatives) and not kinds:
        warn(f"{derivatives} holds no mask for any sub-*/anat, so the patients have none.")
    subjects = {name: name.partition("_ses-")[0] for name in cases}
    for lacking in sorted({p.name for p in _starting("sub-", folder)} - {*subjects.values()}):
        warn(f"{folder / lacking} has no anat folder, and is left out.")
    rows = _participants(folder / "participants.tsv")
    return [
        Entry(name, files, {"subject": person, **rows.get(person, {})}, person)
        for name, files in common_keys(folder, cases).items()
        for person in [subjects[name]]
    ]


def _participants(path: Path) -> dict[str, dict[str, str]]:
    if not folders.is_file(path):
        return {}
    table = tables.read(path, lambda rows: 0)
    ids = table.find("participant_id")
    if ids is None:
        raise DataError(f"{path} needs a column participant_id, with cells such as sub-01.")
    rows: dict[str, dict[str, str]] = {}
    for line, cells in table.rows:
        subject = "sub-" + cells[ids].strip().removeprefix("sub-")
        own = {
            title.lower(): cells[i] for i, title in enumerate(table.header) if i != ids and title
        }
        if rows.setdefault(subject, own) != own:
            raise DataError(f"{path}, line {line}: {subject} is listed twice. Keep one row.")
    return rows
