"""A folder for each case, BraTS's among them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from tfpipe.console import warn
from tfpipe.errors import DataError, listing
from tfpipe.imaging.masks import CONTRASTS, mentions_mask
from tfpipe.volumes.layouts.contents import (
    BRATS,
    REMEDY,
    Entry,
    by_name,
    check_patients,
    dicom_in,
    has_sections,
    is_store,
    scan_files,
    stem,
    subfolders,
)

_BRATS_FILE = re.compile(rf"(.+)[_-]({'|'.join([*BRATS, *BRATS.values()])}|seg)", re.IGNORECASE)
_BRATS_VISIT = re.compile(r"(BraTS-[A-Za-z]+-[0-9]{5})-[0-9]{3}")


def by_case(folder: Path, inner: Mapping[Path, list[Path]]) -> list[Entry]:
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
    check_patients(folder, list(cases))
    keys = {key for files in cases.values() for key in files}
    alone = all(len(files) == 1 for files in cases.values())
    contrasts = CONTRASTS & {key.lower() for key in keys}
    if alone and len(keys) > 1 and len(contrasts) < 2 and not any(map(mentions_mask, keys)):
        cases = {name: {"image": next(iter(files.values()))} for name, files in cases.items()}
    return [Entry(name, files) for name, files in common_keys(folder, cases).items()]


def _key(case: str, name: str) -> str:
    """A file's name without its case's."""
    own = re.escape(case)
    return re.sub(rf"^{own}([-_. ]+|$)|[-_. ]+{own}$", "", name, flags=re.IGNORECASE) or "image"


def common_keys(
    folder: Path, cases: dict[str, dict[str, Path]]
) -> dict[str, dict[str, Path | None]]:
    """Leaves out the images that most cases lack. Any other gap is None, and an error later."""
    counts = Counter(key for files in cases.values() for key in files)
    rare = [key for key, n in counts.items() if 2 * n < len(cases) and not mentions_mask(key)]
    keys = [key for key in counts if key not in rare]
    if not keys or max(counts.values()) == 1 < len(cases):
        raise DataError(
            f"The folders in {folder} have no file names in common, so it isn't clear which scans "
            f"are of a kind. Name them alike, or give a manifest table.{listing(list(counts), 6)}"
        )
    if rare:
        warn(f"Most cases in {folder} lack these scans, which are left out:{listing(rare, 6)}")
    return {name: {key: files.get(key) for key in keys} for name, files in cases.items()}


def grade_folders(folder: Path) -> list[Path]:
    return [path for path in subfolders(folder) if path.name in ("HGG", "LGG")]


def brats(folder: Path, inner: Mapping[Path, list[Path]]) -> list[Entry]:
    """The patients of a BraTS folder. Empty unless a case has all four of BraTS's contrasts."""
    grades = grade_folders(folder)
    homes = {home: scans for home, scans in inner.items() if home not in grades}
    homes |= {home: scan_files(home) for grade in grades for home in subfolders(grade)}
    older = {new: old for old, new in BRATS.items()}
    named, others = defaultdict(list), []
    for home, scans in {folder: scan_files(folder), **homes}.items():
        matches = [(m, p) for p in scans if (m := _BRATS_FILE.fullmatch(stem(p)))]
        matches = [(m, p) for m, p in matches if home == folder or m[1] == home.name]
        for match, path in matches:
            named[match[1]].append((older.get(match[2].lower(), match[2].lower()), path))
        if home != folder and not matches:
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
            f"{folder} is laid out as BraTS is, with gaps. Fill them.{listing(problems)}"
        )
    for home in others:
        warn(f"{home} holds no scan, and is left out.")
    labelled = any("seg" in files for files in cases.values())
    return [
        Entry(
            name,
            {"image": [files[contrast] for contrast in BRATS]}
            | ({"label": files.get("seg")} if labelled else {}),
            {"grade": above.name} if (above := files["t1"].parent.parent) in grades else {},
            visit[1] if (visit := _BRATS_VISIT.fullmatch(name)) else None,
        )
        for name, files in cases.items()
    ]
