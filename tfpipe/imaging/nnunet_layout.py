"""The layouts of nnU-Net and the Decathlon: paired folders, numbered channels, listed cases."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfpipe.arguments import as_list
from tfpipe.errors import DataError, indented_lines, is_damage
from tfpipe.imaging import dataset_json
from tfpipe.imaging.scan_folders import (
    REMEDY,
    ManifestEntry,
    by_name,
    check_patients,
    names_of,
    scan_files,
    stem,
    subfolders,
    volumes_in,
)
from tfpipe.imaging.stacks import TIFFS
from tfpipe.storage import folders

_CHANNEL = re.compile(r"(.+)_([0-9]{4})")
_MOST_CHANNELS = 16  # a higher number at the end of a name is a patient's, not a channel's


def is_described(folder: Path, images: Path | None) -> bool:
    """Other programs also call a file dataset.json."""
    path = folder / dataset_json.NAME
    if not _is_there(path):
        return False
    if not images:
        try:
            return _lists_cases(dataset_json.read(path))
        except DataError as error:
            if not is_damage(error):
                raise
            return False
    about = dataset_json.read(path)
    return _lists_cases(about) or bool(dataset_json.channel_names(about))


def check_all_listed(folder: Path, images: Path | None, cases: Sequence[ManifestEntry]) -> None:
    """A list may be one split of the folder, and then it isn't clear which of the two is meant."""
    if not images or "training" not in dataset_json.read(folder / dataset_json.NAME):
        return
    paths = (path for case in cases for path in as_list(case.given["image"]))
    listed = {os.path.abspath(folder / path) for path in paths}
    for scan in images_in(images):
        if os.path.abspath(scan) not in listed:
            raise DataError(
                f"{scan} is not in the 'training' of {folder / dataset_json.NAME}. Give that file "
                "for the cases that it lists, or layout='pairs' (--layout pairs) for all."
            )


def _lists_cases(about: Mapping[str, Any]) -> bool:
    in_nnunets_way = isinstance(about.get("dataset"), dict) and "channel_names" in about
    return isinstance(about.get("training"), list) or in_nnunets_way


def described_folder(folder: Path, images: Path | None) -> list[ManifestEntry]:
    """In the order of the files' names, as in any folder."""

    def place(entry: ManifestEntry) -> str:
        image = entry.given["image"]
        return entry.name if isinstance(image, list) else Path(image).name

    return sorted(from_json(folder / dataset_json.NAME, images), key=place)


@folders.listing_once()
def from_json(path: Path, images: Path | None = None) -> list[ManifestEntry]:
    """The patients in the `dataset.json` of the Decathlon, or of nnU-Net 1 or 2."""
    about = dataset_json.read(path)
    description = dataset_json.describe(path, about)
    base = path.parent.absolute()
    try:
        if "training" in about:
            cases = _listed_cases(base, about["training"], len(description.channels) or 1)
        elif _lists_cases(about):
            cases = [_named_case(base, *case) for case in about["dataset"].items()]
        elif description.channels:
            images = (images or base / "imagesTr").absolute()
            ending = str(about.get("file_ending", ""))
            cases = paired_folders(images, labels_folder(images), None, path, ending)
        else:
            raise LookupError("training")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"{path} is no Decathlon dataset.json ({error!r}). It needs a list 'training' of "
            "objects with 'image', or nnU-Net's 'channel_names'."
        ) from error
    # Where a list names the cases, a missing one shows by itself.
    if not _lists_cases(about) and str(about.get("numTraining", len(cases))) != str(len(cases)):
        raise DataError(
            f"{path} has numTraining {about['numTraining']!r:.20}, but there are {len(cases):,} "
            "cases. Restore the missing ones, or correct that number."
        )
    for case in cases:
        _check_no_spacing_file(case)
    return [replace(case, dataset=vars(description)) for case in cases]


def _check_no_spacing_file(case: ManifestEntry) -> None:
    first = Path(as_list(case.given["image"])[0])
    beside = first.with_name(f"{case.name}.json")
    if first.suffix.lower() in TIFFS and _is_there(beside):
        raise DataError(
            f"tfpipe doesn't read a TIFF's spacing from {beside}. Convert the scans to NIfTI, or "
            "store the spacing in the TIFFs as ImageJ does and remove those files."
        )


def _named_case(base: Path, name: str, case: Mapping[str, Any]) -> ManifestEntry:
    """An item of nnU-Net's 'dataset', whose paths may hold environment variables."""

    def located(path: str) -> Path:
        return base / os.path.expandvars(path)

    images = list(map(located, as_list(case["images"])))
    return ManifestEntry(name, {"image": images, "label": located(case["label"])})


def labels_folder(images: Path) -> Path:
    return images.with_name(images.name.replace("images", "labels"))


def images_folder(folder: Path) -> Path | None:
    return next(filter(folders.is_folder, (folder / "images", folder / "imagesTr")), None)


def images_in(folder: Path) -> list[Path]:
    return scan_files(folder, dicom=True) or volumes_in(folder)


def paired_folders(
    images: Path,
    labels: Path | None,
    count: int | None = None,
    described: Path | None = None,
    ending: str = "",
) -> list[ManifestEntry]:
    """Scans of the same name in two folders. Images may end in a channel's number.

    Args:
        count: The number of channels, 0 if the names are the patients' ids, or None to find out.
        ending: That of the files which count.
    """

    def scans_in(folder: Path) -> list[Path]:
        return [path for path in images_in(folder) if path.name.lower().endswith(ending.lower())]

    scans = scans_in(images)
    if ending and not scans:
        raise DataError(f"{images} holds no 3D scan with the file_ending {ending!r}.")
    if labels and not folders.is_folder(labels):
        labels = None
    masks = {stem(path): path.absolute() for path in (scans_in(labels) if labels else [])}
    scans += [p for p in subfolders(images) if p.name in masks and p not in scans]
    names = list(map(stem, scans))
    if count is None:
        count = _paired_channels(images, names, masks, described)
    if count:
        cases = _channels(images, scans, count, masks)
        if labels:
            return [
                ManifestEntry(n, {"image": paths, "label": masks.get(n)})
                for n, paths in cases.items()
            ]
        return [ManifestEntry(name, {"image": paths}) for name, paths in cases.items()]

    def label(scan: Path) -> dict[str, Path]:
        if not labels:
            return {}
        same = labels / scan.name
        return {"label": same.absolute() if _is_there(same) else masks.get(stem(scan), same)}

    return [ManifestEntry(stem(p), {"image": p, **label(p)}) for p in scans]


def _paired_channels(
    images: Path, names: Sequence[str], masks: Iterable[str], described: Path | None = None
) -> int:
    """The number of channels, or 0 if the names are the patients' ids."""
    labelled = set(masks)
    ends = _numbered(names)
    if set(names) <= labelled or not ends:
        return 0
    declared = _declared(described or images.parent / dataset_json.NAME)
    if labelled & ends.keys():
        return declared or 1 + max(max(ends[case]) for case in labelled & ends.keys())
    if labelled & set(names):
        return 0
    return _unlabelled_channels(images, names, declared)


def _unlabelled_channels(folder: Path, names: Sequence[str], declared: int) -> int:
    """As `_paired_channels`, where no label's name shows what an id is."""
    ends = _numbered(names)
    numbers = {number for of_case in ends.values() for number in of_case}
    if not numbers or max(numbers) >= max(_MOST_CHANNELS, declared):
        return 0
    if declared or 0 not in numbers:
        return declared
    case = next(iter(ends))
    if len(ends) > 1 or case[-1].isdigit():
        return 1 + max(numbers)
    if folder.name == "images" or len(numbers) == 1:
        return 0
    raise DataError(
        f"In {folder}, {case}_0000 and {case}_{max(numbers):04} may be two patients, or channels "
        f"of one as nnU-Net names them. {REMEDY}"
    )


def _numbered(names: Iterable[str]) -> dict[str, list[int]]:
    ends = defaultdict(list)
    for match in filter(None, map(_CHANNEL.fullmatch, names)):
        ends[match[1]].append(int(match[2]))
    return ends


def _declared(path: Path) -> int:
    """The number of channels that a `dataset.json` states, or 0."""
    if not folders.is_file(path):
        return 0
    return len(dataset_json.channel_names(dataset_json.read(path)))


def _channels(
    folder: Path, scans: Sequence[Path], count: int, labelled: Iterable[str] = ()
) -> dict[str, list[Path]]:
    files = by_name((stem(path), path) for path in scans)
    cases = sorted({*_numbered(files), *labelled})
    wanted = {case: [f"{case}_{number:04}" for number in range(count)] for case in cases}
    expected = {name for names in wanted.values() for name in names}
    problems = [f"{name} is missing" for name in sorted(expected - files.keys())]
    problems += [f"{name} is not one of those channels" for name in files if name not in expected]
    if problems:
        raise DataError(
            f"{folder} is laid out as for nnU-Net, so each case needs every channel from _0000 to "
            f"_{count - 1:04}. Correct it, or give a manifest table.{indented_lines(problems)}"
        )
    return {case: [files[name] for name in names] for case, names in wanted.items()}


def _listed_cases(
    base: Path, cases: Sequence[Mapping[str, Any]], count: int
) -> list[ManifestEntry]:
    names = names_of([as_list(case["image"])[0] for case in cases])
    pairs = zip(names, cases, strict=True)
    return [ManifestEntry(name, _listed(base, case, count)) for name, case in pairs]


def _listed(base: Path, case: Mapping[str, Any], count: int) -> dict[str, Any]:
    """An item of 'training'. nnU-Net 1 lists the image without its channels' numbers."""
    given: dict[str, Any] = {
        k: v for k, v in case.items() if isinstance(v, str | list | int | float)
    }
    image = given["image"]
    if isinstance(image, str) and not _is_there(base / image):
        name = stem(image)
        ending = Path(image).name.removeprefix(name)

        def channel(number: int) -> Path:
            return (base / image).absolute().with_name(f"{name}_{number:04}{ending}")

        present = [n for n in range(count + 1) if _is_there(channel(n))]
        if present and present != list(range(count)):
            raise DataError(
                f"The dataset.json in {base} states {count} channels, but {name} has "
                f"{', '.join(channel(n).name for n in present)}. Correct the one or the other."
            )
        given["image"] = list(map(channel, present)) or image
    return given


def _is_there(path: Path) -> bool:
    folders.children(path.parent)  # one listing answers for all of a folder's scans
    return folders.is_file(path) or folders.is_folder(path)


def plain_scans(folder: Path) -> list[ManifestEntry]:
    """A patient for each scan in the folder, or for each set of nnU-Net's channels."""
    scans = volumes_in(folder)
    names = list(map(stem, scans))
    count = _plain_channels(folder.absolute(), names)
    if count:
        return [
            ManifestEntry(n, {"image": paths})
            for n, paths in _channels(folder, scans, count).items()
        ]
    check_patients(folder, names)
    return [ManifestEntry(name, {"image": path}) for name, path in zip(names, scans, strict=True)]


def _plain_channels(folder: Path, names: Sequence[str]) -> int:
    """The number of channels, or 0. A folder such as `imagesTs` follows `imagesTr` beside it."""
    if not (folder.name.startswith("images") and _numbered(names)):
        return _unlabelled_channels(folder, names, 0)
    training = folder.with_name("imagesTr")
    known = list(map(stem, images_in(training)))
    masks = list(map(stem, images_in(folder.with_name("labelsTr"))))
    if known and masks:
        return _paired_channels(training, known, masks)
    own_labels = images_in(folder.with_name(folder.name.replace("images", "labels")))
    return _paired_channels(folder, names, map(stem, own_labels))


def numbered_channels(folder: Path, images: Path | None) -> list[ManifestEntry]:
    """For a folder whose names are known to end in a channel's number. Empty if none does."""
    ends = _numbered(map(stem, images_in(images or folder)))
    if not ends:
        return []
    labels = labels_folder(images) if images else None
    return paired_folders(images or folder, labels, 1 + max(map(max, ends.values())))
