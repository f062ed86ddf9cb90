"""The Decathlon's and nnU-Net's folders, and plain scans, whose names may end in a channel."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfpipe import tables
from tfpipe.errors import DataError, listing, reading
from tfpipe.storage import folders
from tfpipe.volumes.layouts.contents import (
    REMEDY,
    Entry,
    by_name,
    check_patients,
    scan_files,
    stem,
    subfolders,
    volumes_in,
)

_CHANNEL = re.compile(r"(.+)_([0-9]{4})")
_MOST_CHANNELS = 16  # a higher number at the end of a name is a patient's, not a channel's


@folders.listing_once()
def from_json(path: Path) -> list[Entry]:
    """The patients in the `dataset.json` of the Decathlon, or of nnU-Net 1 or 2."""
    try:
        about = json.loads("".join(tables.lines(path)))
        if "channel_names" in about and "training" not in about:
            if not isinstance(about.get("dataset"), dict):
                return paired(path.parent.absolute() / "imagesTr", path.parent / "labelsTr", path)
            return [
                Entry(name, {"image": case["images"], "label": case["label"]})
                for name, case in about["dataset"].items()
            ]
        count = len(about.get("channel_names") or about.get("modality") or [0])
        return [_listed(path.parent, case, count) for case in about["training"]]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"{path} is no Decathlon dataset.json ({error!r}). It needs a list 'training' of "
            "objects with 'image', or nnU-Net's 'channel_names'."
        ) from error


def images_folder(folder: Path) -> Path | None:
    return next(filter(folders.is_folder, (folder / "images", folder / "imagesTr")), None)


def images_in(folder: Path) -> list[Path]:
    return scan_files(folder, dicom=True) or volumes_in(folder)


def paired(images: Path, labels: Path, described: Path | None = None) -> list[Entry]:
    """Scans of the same name in two folders. Images may end in a channel's number."""
    scans, labelled = images_in(images), folders.is_folder(labels)
    masks = {stem(path): path.absolute() for path in images_in(labels)}
    scans += [p for p in subfolders(images) if p.name in masks and p not in scans]
    names = list(map(stem, scans))
    count = _paired_channels(images, names, masks, described)
    if count:
        cases = _channels(images, scans, count, masks)
        if labelled:
            return [Entry(n, {"image": paths, "label": masks.get(n)}) for n, paths in cases.items()]
        return [Entry(name, {"image": paths}) for name, paths in cases.items()]

    def label(scan: Path) -> dict[str, Path]:
        same = labels / scan.name
        return {"label": same.absolute() if _is_there(same) else masks.get(stem(scan), same)}

    return [Entry(stem(p), {"image": p, **(label(p) if labelled else {})}) for p in scans]


def _paired_channels(
    images: Path, names: Sequence[str], masks: Iterable[str], described: Path | None = None
) -> int:
    """The number of channels, or 0 if the names are the patients' ids."""
    labelled, ends = set(masks), _numbered(names)
    if set(names) <= labelled or not ends:
        return 0
    declared = _declared(described or images.parent / "dataset.json")
    if labelled & ends.keys():
        return declared or 1 + max(max(ends[case]) for case in labelled & ends.keys())
    return 0 if labelled & set(names) else _unlabelled_channels(images, names, declared)


def _unlabelled_channels(folder: Path, names: Sequence[str], declared: int) -> int:
    """As `_paired_channels`, where no label's name shows what an id is."""
    ends = _numbered(names)
    numbers = {number for own in ends.values() for number in own}
    if not numbers or max(numbers) >= max(_MOST_CHANNELS, declared):
        return 0
    if declared or 0 not in numbers:
        return declared
    if len(ends) > 1 or (case := next(iter(ends)))[-1].isdigit():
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
    with reading(path):
        about = json.loads("".join(tables.lines(path)))
        return len(about.get("channel_names") or about.get("modality") or ())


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
            f"_{count - 1:04}. Correct it, or give a manifest table.{listing(problems)}"
        )
    return {case: [files[name] for name in names] for case, names in wanted.items()}


def _listed(base: Path, case: Mapping[str, Any], count: int) -> Entry:
    """An item of 'training'. nnU-Net 1 lists the image without its channels' numbers."""
    given: dict[str, Any] = {
        k: v for k, v in case.items() if isinstance(v, str | list | int | float)
    }
    image = given["image"]
    name = stem(image if isinstance(image, str) else image[0])
    if isinstance(image, str) and not _is_there(base / image):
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
    return Entry(name, given)


def _is_there(path: Path) -> bool:
    folders.children(path.parent)  # one listing answers for all of a folder's scans
    return folders.is_file(path) or folders.is_folder(path)


def plain(folder: Path) -> list[Entry]:
    """A patient for each scan in the folder, or for each set of nnU-Net's channels."""
    scans = volumes_in(folder)
    names = list(map(stem, scans))
    if count := _plain_channels(folder.absolute(), names):
        return [Entry(n, {"image": paths}) for n, paths in _channels(folder, scans, count).items()]
    check_patients(folder, names)
    return [Entry(name, {"image": path}) for name, path in zip(names, scans, strict=True)]


def _plain_channels(folder: Path, names: Sequence[str]) -> int:
    """The number of channels, or 0. A folder such as `imagesTs` follows `imagesTr` beside it."""
    if not (folder.name.startswith("images") and _numbered(names)):
        return _unlabelled_channels(folder, names, 0)
    training = folder.with_name("imagesTr")
    known = list(map(stem, images_in(training)))
    masks = list(map(stem, images_in(folder.with_name("labelsTr"))))
    if known and masks:
        return _paired_channels(training, known, masks)
    own = images_in(folder.with_name(folder.name.replace("images", "labels")))
    return _paired_channels(folder, names, map(stem, own))
