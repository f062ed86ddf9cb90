"""The patients in a folder: nnU-Net, BIDS, BraTS, a folder for each case, or plain scans."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfpipe import tables
from tfpipe.arguments import as_list
from tfpipe.console import warn
from tfpipe.errors import DataError, indented_lines, is_damage
from tfpipe.imaging import dataset_json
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
    names_of,
    scan_files,
    stem,
    subfolders,
    volumes_in,
)
from tfpipe.imaging.stacks import TIFFS
from tfpipe.imaging.values import CONTRASTS, is_mask_name, mentions_mask
from tfpipe.storage import folders

LAYOUTS = ("nnunet", "decathlon", "pairs", "brats", "bids", "cases", "scans")

_CHANNEL = re.compile(r"(.+)_([0-9]{4})")
_MOST_CHANNELS = 16  # a higher number at the end of a name is a patient's, not a channel's

_BRATS_FILE = re.compile(rf"(.+)[_-]({'|'.join([*BRATS, *BRATS.values()])}|seg)", re.IGNORECASE)
_BRATS_VISIT = re.compile(r"(BraTS-[A-Za-z]+-[0-9]{5})-[0-9]{3}")


@folders.listing_once()
def recognises(folder: Path) -> bool:
    """Whether the folder holds patients, and not one volume or other data. It reads no voxels.

    `entries` may still raise `DataError`, if the patients are incomplete or ambiguous.
    """
    if not folders.is_folder(folder):
        return False
    images = _images_folder(folder)
    if (images and _images_in(images)) or _is_described(folder, images):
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
    images = _images_folder(folder)
    if _is_described(folder, images):
        described = _described_folder(folder, images)
        _check_all_listed(folder, images, described)
        return described
    if images:
        return _paired_folders(images, _labels_folder(images))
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
        return _plain_scans(folder)
    loose = scan_files(folder)
    if loose:
        raise DataError(
            f"{folder} holds both scans, such as {loose[0].name}, and folders of scans, such as "
            f"{cases[0].name}, so it isn't clear which are the patients. {REMEDY}"
        )
    return _case_folders(folder, inner)


def _in_layout(folder: Path, layout: str) -> list[ManifestEntry]:
    """The user has said what the folder is, so nothing is guessed."""
    images = _images_folder(folder)
    inner = {case: volumes_in(case) for case in subfolders(folder) if not is_store(case)}
    found: list[ManifestEntry] = []
    if layout in ("nnunet", "decathlon") and folders.is_file(folder / dataset_json.NAME):
        found = _described_folder(folder, images)
    elif layout == "nnunet":
        ends = _numbered(map(stem, _images_in(images or folder)))
        count = 1 + max(map(max, ends.values()), default=-1)
        labels = _labels_folder(images) if images else None
        found = _paired_folders(images or folder, labels, count) if count else []
    elif layout in ("decathlon", "pairs") and images:
        found = _paired_folders(images, _labels_folder(images), 0)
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


def _is_described(folder: Path, images: Path | None) -> bool:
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


def _check_all_listed(folder: Path, images: Path | None, cases: Sequence[ManifestEntry]) -> None:
    """A list may be one split of the folder, and then it isn't clear which of the two is meant."""
    if not images or "training" not in dataset_json.read(folder / dataset_json.NAME):
        return
    paths = (path for case in cases for path in as_list(case.given["image"]))
    listed = {os.path.abspath(folder / path) for path in paths}
    for scan in _images_in(images):
        if os.path.abspath(scan) not in listed:
            raise DataError(
                f"{scan} is not in the 'training' of {folder / dataset_json.NAME}. Give that file "
                "for the cases that it lists, or layout='pairs' for all."
            )


def _lists_cases(about: Mapping[str, Any]) -> bool:
    in_nnunets_way = isinstance(about.get("dataset"), dict) and "channel_names" in about
    return isinstance(about.get("training"), list) or in_nnunets_way


def _described_folder(folder: Path, images: Path | None) -> list[ManifestEntry]:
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
            cases = _paired_folders(images, _labels_folder(images), None, path, ending)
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


def _labels_folder(images: Path) -> Path:
    return images.with_name(images.name.replace("images", "labels"))


def _images_folder(folder: Path) -> Path | None:
    return next(filter(folders.is_folder, (folder / "images", folder / "imagesTr")), None)


def _images_in(folder: Path) -> list[Path]:
    return scan_files(folder, dicom=True) or volumes_in(folder)


def _paired_folders(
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
        return [path for path in _images_in(folder) if path.name.lower().endswith(ending.lower())]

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


def _plain_scans(folder: Path) -> list[ManifestEntry]:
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
    known = list(map(stem, _images_in(training)))
    masks = list(map(stem, _images_in(folder.with_name("labelsTr"))))
    if known and masks:
        return _paired_channels(training, known, masks)
    own_labels = _images_in(folder.with_name(folder.name.replace("images", "labels")))
    return _paired_channels(folder, names, map(stem, own_labels))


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
