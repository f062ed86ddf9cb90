"""The patients in a folder: nnU-Net, BIDS, BraTS, a folder for each case, or plain scans."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfpipe import tables
from tfpipe.console import warn
from tfpipe.errors import DataError, indented_lines
from tfpipe.imaging import dataset_json, nnunet_layout
from tfpipe.imaging.dicom import series_of
from tfpipe.imaging.scan_folders import (
    BRATS,
    REMEDY,
    ManifestEntry,
    by_name,
    check_patients,
    dicom_below,
    dicom_in,
    has_sections,
    is_store,
    scan_files,
    stem,
    subfolders,
    volumes_in,
)
from tfpipe.imaging.values import CONTRASTS, is_mask_name, mentions_mask
from tfpipe.storage import folders

LAYOUTS = ("nnunet", "decathlon", "pairs", "brats", "bids", "cases", "scans")

_BRATS_FILE = re.compile(rf"(.+)[_-]({'|'.join([*BRATS, *BRATS.values()])}|seg)", re.IGNORECASE)
_BRATS_VISIT = re.compile(r"(BraTS-[A-Za-z]+-[0-9]{5})-[0-9]{3}")


@folders.listing_once()
def recognises(folder: Path) -> bool:
    """Whether the folder holds patients, and not one volume or other data. It reads no voxels.

    `entries` may still raise `DataError`, if the patients are incomplete or ambiguous.
    """
    if not folders.is_folder(folder):
        return False
    images = nnunet_layout.images_folder(folder)
    if (images and nnunet_layout.images_in(images)) or nnunet_layout.is_described(folder, images):
        return True
    if is_store(folder) or dicom_in(folder) or folders.named_like(folder, "*.tfrec*"):
        return False
    if scan_files(folder):
        return True
    if has_sections(folder):
        return False
    if _anatomy_folders(folder) or _grade_folders(folder):
        return True
    series = set()
    for inner in subfolders(folder):
        if scan_files(inner) or is_store(inner):
            return True
        dicom = dicom_below(inner)
        if dicom:
            series.add(series_of(dicom))
        elif has_sections(inner) or volumes_in(inner):
            return True
        if len(series) > 1:
            return True
    return False


@folders.listing_once()
def entries(folder: Path, layout: str | None = None) -> list[ManifestEntry]:
    """The folder's patients. Raises `DataError` if it fits no layout, or several."""
    if layout:
        return _in_layout(folder, layout)
    images = nnunet_layout.images_folder(folder)
    if nnunet_layout.is_described(folder, images):
        described = nnunet_layout.described_folder(folder, images)
        nnunet_layout.check_all_listed(folder, images, described)
        return described
    if images:
        return nnunet_layout.paired_folders(images, nnunet_layout.labels_folder(images))
    if not recognises(folder):
        raise DataError(
            f"{folder} holds no patients: it has no images/ or imagesTr/ folder, no scans and no "
            "folders of scans. If it is one scan, give {'P1': {'image': folder}}. "
            "Otherwise give a manifest table."
        )
    anatomies = _anatomy_folders(folder)
    if anatomies:
        return _bids_sessions(folder, anatomies)
    inner = {case: volumes_in(case) for case in subfolders(folder) if not is_store(case)}
    brats = _brats_cases(folder, inner)
    if brats:
        return brats
    cases = [case for case, volumes in inner.items() if volumes]
    if not cases:
        return nnunet_layout.plain_scans(folder)
    loose = scan_files(folder)
    if loose:
        raise DataError(
            f"{folder} holds both scans, such as {loose[0].name}, and folders of scans, such as "
            f"{cases[0].name}, so it isn't clear which are the patients. {REMEDY}"
        )
    return _case_folders(folder, inner)


def _in_layout(folder: Path, layout: str) -> list[ManifestEntry]:
    """The user has said what the folder is, so nothing is guessed."""
    images = nnunet_layout.images_folder(folder)
    inner = {case: volumes_in(case) for case in subfolders(folder) if not is_store(case)}
    found: list[ManifestEntry] = []
    if layout in ("nnunet", "decathlon") and folders.is_file(folder / dataset_json.NAME):
        found = nnunet_layout.described_folder(folder, images)
    elif layout == "nnunet":
        found = nnunet_layout.numbered_channels(folder, images)
    elif layout in ("decathlon", "pairs") and images:
        found = nnunet_layout.paired_folders(images, nnunet_layout.labels_folder(images), 0)
    elif layout == "brats":
        found = _brats_cases(folder, inner)
    elif layout == "bids" and _anatomy_folders(folder):
        found = _bids_sessions(folder, _anatomy_folders(folder))
    elif layout == "cases" and any(inner.values()):
        found = _case_folders(folder, inner, is_certain=True)
    elif layout == "scans":
        found = [ManifestEntry(stem(path), {"image": path}) for path in volumes_in(folder)]
    if not found:
        raise DataError(f"{folder} holds no patients in the layout {layout!r}.")
    return found


def _case_folders(
    folder: Path, inner: Mapping[Path, list[Path]], is_certain: bool = False
) -> list[ManifestEntry]:
    """A patient for each subfolder. `inner` has each subfolder's scans."""
    cases = {}
    for case in subfolders(folder):
        volumes = inner.get(case, [])
        if is_store(case) or dicom_in(case) or (not volumes and has_sections(case)):
            volumes = [case, *volumes]
        if volumes:
            cases[stem(case)] = by_name((_key(stem(case), stem(p)), p) for p in volumes)
        else:
            warn(f"{case} holds no scan, and is left out.")
    if not is_certain:
        check_patients(folder, list(cases))
    keys = {key for files in cases.values() for key in files}
    alone = all(len(files) == 1 for files in cases.values())
    contrasts = CONTRASTS & {key.lower() for key in keys}
    if alone and len(keys) > 1 and len(contrasts) < 2 and not any(map(mentions_mask, keys)):
        cases = {name: {"image": next(iter(files.values()))} for name, files in cases.items()}
    return [ManifestEntry(name, files) for name, files in _common_keys(folder, cases).items()]


def _key(case: str, name: str) -> str:
    """A file's name without its case's."""
    pattern = re.escape(case)
    return (
        re.sub(rf"^{pattern}([-_. ]+|$)|[-_. ]+{pattern}$", "", name, flags=re.IGNORECASE)
        or "image"
    )


def _common_keys(
    folder: Path, cases: dict[str, dict[str, Path]]
) -> dict[str, dict[str, Path | None]]:
    """Leaves out the images that most cases lack. Any other gap is None, and an error later."""
    counts = Counter(key for files in cases.values() for key in files)
    rare = [key for key, n in counts.items() if 2 * n < len(cases) and not mentions_mask(key)]
    keys = [key for key in counts if key not in rare]
    if not keys or max(counts.values()) == 1 < len(cases):
        raise DataError(
            f"The folders in {folder} have no file names in common, so it isn't clear which scans "
            "are of a kind. Name them alike, or give a manifest table."
            + indented_lines(list(counts), 6)
        )
    if rare:
        warn(
            f"Most cases in {folder} lack these scans, which are left out:{indented_lines(rare, 6)}"
        )
    return {name: {key: files.get(key) for key in keys} for name, files in cases.items()}


def _grade_folders(folder: Path) -> list[Path]:
    return [path for path in subfolders(folder) if path.name in ("HGG", "LGG")]


def _brats_cases(folder: Path, inner: Mapping[Path, list[Path]]) -> list[ManifestEntry]:
    """The patients of a BraTS folder. Empty unless a case has all four of BraTS's contrasts."""
    grades = _grade_folders(folder)
    homes = {home: scans for home, scans in inner.items() if home not in grades}
    homes |= {home: scan_files(home) for grade in grades for home in subfolders(grade)}
    older = {new: old for old, new in BRATS.items()}
    named = defaultdict(list)
    others = []
    for home, scans in {folder: scan_files(folder), **homes}.items():
        has_case = False
        for path in scans:
            match = _BRATS_FILE.fullmatch(stem(path))
            if match and (home == folder or match[1] == home.name):
                contrast = match[2].lower()
                named[match[1]].append((older.get(contrast, contrast), path))
                has_case = True
        if home != folder and not has_case:
            others.append(home)
    if not any(BRATS.keys() <= dict(files).keys() for files in named.values()):
        if grades and not any(inner.values()):
            raise DataError(f"{grades[0]} holds no case with BraTS's four contrasts. {REMEDY}")
        return []
    cases = {name: by_name(files) for name, files in sorted(named.items())}
    problems = [f"{home.name} has no scans named after it" for home in others if homes[home]]
    problems += [f"{n} has no {c} ({BRATS[c]})" for n in cases for c in BRATS if c not in cases[n]]
    if problems:
        raise DataError(
            f"{folder} is laid out as BraTS is, with gaps. Fill them.{indented_lines(problems)}"
        )
    for home in others:
        warn(f"{home} holds no scan, and is left out.")
    labelled = any("seg" in files for files in cases.values())
    entries = []
    for name, files in cases.items():
        given: dict[str, Any] = {"image": [files[contrast] for contrast in BRATS]}
        if labelled:
            given["label"] = files.get("seg")
        above = files["t1"].parent.parent
        cells = {"grade": above.name} if above in grades else {}
        visit = _BRATS_VISIT.fullmatch(name)
        entries.append(ManifestEntry(name, given, cells, person=visit[1] if visit else None))
    return entries


def _anatomy_folders(folder: Path) -> list[Path]:
    subjects = _starting("sub-", folder)
    homes = subjects + [session for subject in subjects for session in _starting("ses-", subject)]
    return sorted(path for home in homes for path in subfolders(home) if path.name == "anat")


def _starting(prefix: str, folder: Path) -> list[Path]:
    return [path for path in subfolders(folder) if path.name.startswith(prefix)]


def _bids_sessions(folder: Path, anatomies: Sequence[Path]) -> list[ManifestEntry]:
    """A patient for each session. Keys are the files' names without subject and session."""

    def key(path: Path) -> str:
        return re.sub(r"(sub|ses)-[^_]+_", "", stem(path))

    def is_mask(path: Path) -> bool:
        last = key(path).rpartition("_")[2]
        return last != "probseg" and is_mask_name(last)

    derivatives = folder / "derivatives"
    pipelines = [derivatives, *(p for p in subfolders(derivatives) if p.name[:4] != "sub-")]
    cases = {}
    kinds = set()
    for anatomy in anatomies:
        place = anatomy.relative_to(folder)
        homes = [root / inner for root in pipelines for inner in (place, place.parent)]
        derived = [path for home in homes for path in scan_files(home)]
        masks = [(key(path), path) for path in derived if is_mask(path)]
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
    entries = []
    for name, files in _common_keys(folder, cases).items():
        person = subjects[name]
        cells = {"subject": person, **rows.get(person, {})}
        entries.append(ManifestEntry(name, files, cells, person))
    return entries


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
        row = {
            title.lower(): cells[i] for i, title in enumerate(table.header) if i != ids and title
        }
        if rows.setdefault(subject, row) != row:
            raise DataError(f"{path}, line {line}: {subject} is listed twice. Keep one row.")
    return rows
