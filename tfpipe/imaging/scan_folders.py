"""What a folder holds: scans, DICOM series, stores and sections."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfpipe.errors import DataError, as_data_error
from tfpipe.imaging import stores
from tfpipe.imaging.dicom import is_dicom
from tfpipe.imaging.stacks import SECTIONS, TIFFS, open_tiff
from tfpipe.imaging.values import CONTRASTS, mentions_mask
from tfpipe.storage import PathLike, folders

SUFFIX = re.compile(
    r"\.((nii|hdr|img)(\.gz)?|mg[hz]|npy|nrrd|nhdr|mh[ad]|dcm|(ome\.)?(tiff?|zarr))/?$",
    re.IGNORECASE,
)
# BraTS's contrasts in the Decathlon's order: the name until 2021, and the name from 2023.
BRATS = {"flair": "t2f", "t1": "t1n", "t1ce": "t1c", "t2": "t2w"}
REMEDY = "Say what the folder is with layout= (--layout), or give a manifest table."
_PARTS = {"image", "images", "img", "train", "training", "val", "validation", "test", "testing"}


@dataclass(frozen=True)
class ManifestEntry:
    """A patient as a manifest or a layout gives it.

    Attributes:
        given: A path, a list of paths or a number for each key.
        cells: The patient's cell in each other column.
        person: Shared by the entries of one person, where the layout says so.
        where: The place in a table, for messages.
        dataset: The attributes of its `dataset_json.Description`.
    """

    name: str
    given: Any
    cells: Mapping[str, str] = field(default_factory=dict)
    person: str | None = None
    where: str = ""
    dataset: Mapping[str, Any] | None = None


def stem(path: PathLike) -> str:
    """A file's name without its scan format's suffix."""
    return SUFFIX.sub("", Path(path).name)


def names_of(paths: Sequence[str]) -> list[str]:
    """An id for each first scan: its file's name, or else the first folder that tells all apart."""
    names = list(map(stem, paths))
    count = len(set(paths))
    if len(set(names)) < count:
        for level in zip(*(Path(path).parent.parts for path in paths), strict=False):
            if len(set(level)) == count:
                return list(level)
    return names


def _children(folder: Path) -> list[Path]:
    return [child.path for child in folders.children(folder) if child.name != "__MACOSX"]


def subfolders(folder: Path) -> list[Path]:
    children = [child for child in folders.children(folder) if child.name != "__MACOSX"]
    for child in children:
        child.check_not_broken()  # it may be a patient
    return [child.path for child in children if child.is_folder]


def scan_files(folder: Path, dicom: bool = False) -> list[Path]:
    """The files, and `.zarr` folders, that are each a whole scan."""
    scans = [path for path in _children(folder) if SUFFIX.search(path.name)]
    tiffs = [path for path in scans if path.suffix.lower() in TIFFS]
    parts = set(() if tiffs and _is_stack(tiffs[0]) else tiffs)
    parts |= {p.with_name(p.name.replace(".hdr", ".img")) for p in scans if ".hdr" in p.name}
    return [p for p in scans if p not in parts and (dicom or p.suffix.lower() != ".dcm")]


def volumes_in(folder: Path) -> list[Path]:
    """The scan files, and the subfolders that are each a scan."""
    files = scan_files(folder)
    others = sorted(set(subfolders(folder)) - set(files))
    return files + list(filter(_is_volume, others))


def _is_volume(folder: Path) -> bool:
    if is_store(folder) or dicom_in(folder):
        return True
    return not scan_files(folder) and bool(has_sections(folder) or dicom_below(folder))


def is_store(folder: Path) -> bool:
    if folder.suffix == ".zarr":
        return True
    folders.children(folder)  # this answers the questions below, and those that follow them
    return stores.is_store(folder)


def has_sections(folder: Path) -> bool:
    return sum(path.suffix.lower() in SECTIONS for path in _children(folder)) > 1


def _is_stack(path: Path) -> bool:
    with as_data_error(path), open_tiff(path) as file:
        # ImageJ describes only the first page of a large stack.
        return len(file.pages) > 1 or (file.imagej_metadata or {}).get("images", 1) > 1


def dicom_in(folder: Path) -> Path | None:
    """One DICOM file that lies directly in the folder, if there is any."""
    files = [path for path in _children(folder) if path.name.upper() != "DICOMDIR"]
    for path in files:
        if path.suffix.lower() in (".dcm", ".ima") and folders.is_file(path):
            return path
    unnamed = (path for path in files if not SUFFIX.search(path.name) and folders.is_file(path))
    for path in itertools.islice(unnamed, 8):
        with as_data_error(path):
            if is_dicom(path):
                return path
    return None


def dicom_below(folder: Path, depth: int = 4) -> Path | None:
    """One DICOM file in the folder or up to `depth` folders below it, if there is any."""
    dicom = dicom_in(folder)
    if dicom or not depth:
        return dicom
    inner = (p for p in subfolders(folder) if not is_store(p))
    return next(filter(None, (dicom_below(p, depth - 1) for p in inner)), None)


def words_of(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower()) or [""]


def by_name(named: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """The pairs as a dict. Two files with one name raise `DataError`."""
    paths: dict[str, Path] = {}
    for name, path in named:
        if paths.setdefault(name, path) != path:
            raise DataError(f"{paths[name]} and {path} both count as {name!r}. {REMEDY}")
    return paths


def check_patients(folder: Path, names: Sequence[str]) -> None:
    """Raises `DataError` if these are kinds of scans or parts of a data set, and not patients."""
    masks = list(filter(mentions_mask, names))
    suspects = [masks[0]] if 0 < len(masks) < len(names) else []
    suspects += [name for name in names if name.lower() in _PARTS and len(names) > 1]
    contrasts = defaultdict(list)
    for name in names:
        *case, last = words_of(name)
        if last in CONTRASTS:
            contrasts[tuple(case)].append(name)
    suspects += [alike[0] for alike in contrasts.values() if len(alike) > 1]
    if suspects:
        raise DataError(
            f"In {folder}, {suspects[0]} is named like a mask, a contrast or a part of the data, "
            "and would count as a patient. Give each patient a folder, use images/ and labels/, "
            "say what the folder is with layout= (--layout), or give a manifest table."
        )
