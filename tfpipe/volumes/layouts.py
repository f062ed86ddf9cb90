"""The patients in a folder: nnU-Net, BIDS, BraTS, a folder for each case, or plain scans."""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfpipe import tables
from tfpipe.console import warn
from tfpipe.errors import DataError, import_extra, listing, reading
from tfpipe.imaging.values import looks_like_mask
from tfpipe.storage.cache import PathLike

SUFFIX = re.compile(
    r"\.((nii|hdr|img)(\.gz)?|mg[hz]|npy|nrrd|nhdr|mh[ad]|dcm|(ome\.)?(tiff?|zarr))/?$",
    re.IGNORECASE,
)
_TIFF = (".tif", ".tiff")
_STORE_FILES = ("zarr.json", ".zarray", ".zgroup", "info")
_CHANNEL = re.compile(r"(.+)_([0-9]{4})")
_MOST_CHANNELS = 16  # higher numbers at the end of a name count patients
# In the order of the Decathlon's brain tumours, by their names until 2021 and from 2023.
_BRATS = {"flair": "t2f", "t1": "t1n", "t1ce": "t1c", "t2": "t2w"}
_BRATS_FILE = re.compile(rf"(.+)[_-]({'|'.join([*_BRATS, *_BRATS.values()])}|seg)", re.IGNORECASE)
_BRATS_VISIT = re.compile(r"(BraTS-[A-Za-z]+-[0-9]{5})-[0-9]{3}")
_CONTRASTS = {*_BRATS, *_BRATS.values(), "t1w", "pd", "dwi", "adc", "ct", "pet"}
_MASK_WORDS = {"mask", "msk", "label", "seg", "segmentation", "gt", "truth", "gold"}
_PARTS = {"image", "images", "img", "train", "training", "val", "validation", "test", "testing"}
_REMEDY = "Give a manifest table instead."


@dataclass(frozen=True)
class Entry:
    """A patient as a manifest or a layout gives it.

    Attributes:
        given: A path, a list of paths or a number for each key.
        cells: The patient's cell in each other column.
        person: Shared by the entries of one person, where the layout says so.
        where: The place in a table, for messages.
    """

    name: str
    given: Any
    cells: Mapping[str, str] = field(default_factory=dict)
    person: str | None = None
    where: str = ""


def stem(path: PathLike) -> str:
    return SUFFIX.sub("", Path(path).name)


def recognises(folder: Path) -> bool:
    """Whether the folder holds patients, and not one volume or other data. It reads no voxels.

    `entries` may still raise `DataError`, if the patients are incomplete or ambiguous.
    """
    if not folder.is_dir():
        return False
    if (images := _images_folder(folder)) and _images(images):
        return True
    if _is_store(folder) or _dicom_in(folder) or any(folder.glob("*.tfrec*")):
        return False
    if _scan_files(folder):
        return True
    if _has_sections(folder):
        return False
    if _anatomies(folder) or _grades(folder):
        return True
    series = set()
    for inner in _subfolders(folder):
        if _scan_files(inner) or _is_store(inner):
            return True
        if dicom := _dicom_below(inner):
            series.add(_series(dicom))
        elif _has_sections(inner) or _volumes(inner):
            return True
        if len(series) > 1:
            return True
    return False


def entries(folder: Path) -> list[Entry]:
    """Raises `DataError` if the folder fits no layout, or several."""
    if images := _images_folder(folder):
        return _paired(images, folder / images.name.replace("images", "labels"))
    if not recognises(folder):
        raise DataError(
            f"{folder} holds no patients: it has no images/ or imagesTr/ folder, no scans and no "
            "folders of scans. If it is one scan, give {'P1': {'image': folder}}. "
            "Otherwise give a manifest table."
        )
    if anatomies := _anatomies(folder):
        return _bids(folder, anatomies)
    inner = {case: _volumes(case) for case in _subfolders(folder) if not _is_store(case)}
    if found := _brats(folder, inner):
        return found
    cases = [case for case, volumes in inner.items() if volumes]
    if not cases:
        return _plain(folder)
    if loose := _scan_files(folder):
        raise DataError(
            f"{folder} holds both scans, such as {loose[0].name}, and folders of scans, such as "
            f"{cases[0].name}, so it isn't clear which are the patients. {_REMEDY}"
        )
    return _cases(folder, inner)


def from_json(path: Path) -> list[Entry]:
    """The `dataset.json` of the Decathlon, or of nnU-Net in either version."""
    try:
        about = json.loads("".join(tables.lines(path)))
        if "channel_names" in about and "training" not in about:
            if not isinstance(about.get("dataset"), dict):
                return _paired(path.parent.absolute() / "imagesTr", path.parent / "labelsTr", path)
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


# What a folder holds


def _children(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(p for p in folder.glob("[!.]*") if p.name != "__MACOSX")


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _children(folder) if path.is_dir()]


def _scan_files(folder: Path, dicom: bool = False) -> list[Path]:
    """The files, and `.zarr` folders, that are each a whole scan."""
    found = [path for path in _children(folder) if SUFFIX.search(path.name)]
    tiffs = [path for path in found if path.suffix.lower() in _TIFF]
    parts = set(() if tiffs and _is_stack(tiffs[0]) else tiffs)
    parts |= {p.with_name(p.name.replace(".hdr", ".img")) for p in found if ".hdr" in p.name}
    return [p for p in found if p not in parts and (dicom or p.suffix.lower() != ".dcm")]


def _volumes(folder: Path) -> list[Path]:
    """The scan files, and the subfolders that are each a scan."""
    files = _scan_files(folder)
    return files + [p for p in _subfolders(folder) if p not in files and _is_volume(p)]


def _is_volume(folder: Path) -> bool:
    if _is_store(folder) or _dicom_in(folder):
        return True
    return not _scan_files(folder) and bool(_has_sections(folder) or _dicom_below(folder))


def _is_store(folder: Path) -> bool:
    return folder.suffix == ".zarr" or any((folder / name).is_file() for name in _STORE_FILES)


def _has_sections(folder: Path) -> bool:
    return sum(path.suffix.lower() in (".png", *_TIFF) for path in _children(folder)) > 1


def _is_stack(path: Path) -> bool:
    with reading(path), import_extra("tifffile", "chunks").TiffFile(path) as file:
        # ImageJ describes only the first page of a large stack.
        return len(file.pages) > 1 or (file.imagej_metadata or {}).get("images", 1) > 1


def _dicom_in(folder: Path) -> Path | None:
    files = [path for path in _children(folder) if path.name.upper() != "DICOMDIR"]
    for path in files:
        if path.suffix.lower() in (".dcm", ".ima") and path.is_file():
            return path
    unnamed = (path for path in files if not SUFFIX.search(path.name) and path.is_file())
    for path in itertools.islice(unnamed, 8):
        with reading(path), open(path, "rb") as file:
            if file.read(132)[128:] == b"DICM":
                return path
    return None


def _dicom_below(folder: Path, depth: int = 4) -> Path | None:
    if (found := _dicom_in(folder)) or not depth:
        return found
    inner = (p for p in _subfolders(folder) if not _is_store(p))
    return next(filter(None, (_dicom_below(p, depth - 1) for p in inner)), None)


def _series(path: Path) -> str:
    reader = import_extra("SimpleITK", "dicom").ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        return reader.GetMetaData("0020|000e").strip()
    except RuntimeError:  # reading the scan will name the damaged file
        return str(path)


def _words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower()) or [""]


def _names_a_mask(name: str) -> bool:
    return looks_like_mask(name) or not _MASK_WORDS.isdisjoint(_words(name))


def _by_name(named: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name, path in named:
        if found.setdefault(name, path) != path:
            raise DataError(f"{found[name]} and {path} both count as {name!r}. {_REMEDY}")
    return found


# The Decathlon and nnU-Net


def _images_folder(folder: Path) -> Path | None:
    return next((p for name in ("images", "imagesTr") if (p := folder / name).is_dir()), None)


def _images(folder: Path) -> list[Path]:
    return _scan_files(folder, dicom=True) or _volumes(folder)


def _paired(images: Path, labels: Path, described: Path | None = None) -> list[Entry]:
    """Scans of the same name in two folders. Images may end in a channel's number."""
    scans = _images(images)
    masks = {stem(path): path.absolute() for path in _images(labels)}
    scans += [p for p in _subfolders(images) if p.name in masks and p not in scans]
    names = list(map(stem, scans))
    count = _paired_channels(images, names, masks, described)
    if count:
        cases = _channels(images, scans, count, masks)
        if labels.is_dir():
            return [Entry(n, {"image": paths, "label": masks.get(n)}) for n, paths in cases.items()]
        return [Entry(name, {"image": paths}) for name, paths in cases.items()]

    def label(scan: Path) -> dict[str, Path]:
        same = (labels / scan.name).absolute()
        return {"label": same if same.exists() else masks.get(stem(scan), same)}

    return [Entry(stem(p), {"image": p, **(label(p) if labels.is_dir() else {})}) for p in scans]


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
        f"of one as nnU-Net names them. {_REMEDY}"
    )


def _numbered(names: Iterable[str]) -> dict[str, list[int]]:
    ends = defaultdict(list)
    for match in filter(None, map(_CHANNEL.fullmatch, names)):
        ends[match[1]].append(int(match[2]))
    return ends


def _declared(path: Path) -> int:
    """The number of channels that a `dataset.json` states, or 0."""
    if not path.is_file():
        return 0
    with reading(path):
        about = json.loads("".join(tables.lines(path)))
        return len(about.get("channel_names") or about.get("modality") or ())


def _channels(
    folder: Path, scans: Sequence[Path], count: int, labelled: Iterable[str] = ()
) -> dict[str, list[Path]]:
    files = _by_name((stem(path), path) for path in scans)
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
    if isinstance(image, str) and not (base / image).exists():
        ending = Path(image).name.removeprefix(name)

        def channel(number: int) -> Path:
            return (base / image).absolute().with_name(f"{name}_{number:04}{ending}")

        present = [n for n in range(count + 1) if channel(n).exists()]
        if present and present != list(range(count)):
            raise DataError(
                f"The dataset.json in {base} states {count} channels, but {name} has "
                f"{', '.join(channel(n).name for n in present)}. Correct the one or the other."
            )
        given["image"] = list(map(channel, present)) or image
    return Entry(name, given)


# Scans without labels


def _plain(folder: Path) -> list[Entry]:
    scans = _volumes(folder)
    names = list(map(stem, scans))
    if count := _plain_channels(folder.absolute(), names):
        return [Entry(n, {"image": paths}) for n, paths in _channels(folder, scans, count).items()]
    _check_patients(folder, names)
    return [Entry(name, {"image": path}) for name, path in zip(names, scans, strict=True)]


def _plain_channels(folder: Path, names: Sequence[str]) -> int:
    """A folder such as `imagesTs` is named as the training set beside it is."""
    if not (folder.name.startswith("images") and _numbered(names)):
        return _unlabelled_channels(folder, names, 0)
    training = folder.with_name("imagesTr")
    known = list(map(stem, _images(training)))
    masks = list(map(stem, _images(folder.with_name("labelsTr"))))
    if known and masks:
        return _paired_channels(training, known, masks)
    own = _images(folder.with_name(folder.name.replace("images", "labels")))
    return _paired_channels(folder, names, map(stem, own))


def _check_patients(folder: Path, names: Sequence[str]) -> None:
    """Raises `DataError` if these are kinds of scans or parts of a data set, and not patients."""
    masks = list(filter(_names_a_mask, names))
    suspects = [masks[0]] if 0 < len(masks) < len(names) else []
    suspects += [name for name in names if name.lower() in _PARTS and len(names) > 1]
    contrasts = defaultdict(list)
    for name in names:
        *case, last = _words(name)
        if last in _CONTRASTS:
            contrasts[tuple(case)].append(name)
    suspects += [alike[0] for alike in contrasts.values() if len(alike) > 1]
    if suspects:
        raise DataError(
            f"In {folder}, {suspects[0]} is named like a mask, a contrast or a part of the data, "
            "and would count as a patient. Give each patient a folder, use images/ and labels/, or "
            "give a manifest table."
        )


# A folder for each case


def _cases(folder: Path, inner: Mapping[Path, list[Path]]) -> list[Entry]:
    cases = {}
    for case in _subfolders(folder):
        volumes = inner.get(case, [])
        if _is_store(case) or _dicom_in(case) or (not volumes and _has_sections(case)):
            volumes = [case, *volumes]
        if volumes:
            cases[stem(case)] = _by_name((_key(stem(case), stem(p)), p) for p in volumes)
        else:
            warn(f"{case} holds no scan, and is left out.")
    _check_patients(folder, list(cases))
    keys = {key for files in cases.values() for key in files}
    alone = all(len(files) == 1 for files in cases.values())
    contrasts = _CONTRASTS & {key.lower() for key in keys}
    if alone and len(keys) > 1 and len(contrasts) < 2 and not any(map(_names_a_mask, keys)):
        cases = {name: {"image": next(iter(files.values()))} for name, files in cases.items()}
    return [Entry(name, files) for name, files in _common(folder, cases).items()]


def _key(case: str, name: str) -> str:
    """A file's name without its case's."""
    own = re.escape(case)
    return re.sub(rf"^{own}([-_. ]+|$)|[-_. ]+{own}$", "", name, flags=re.IGNORECASE) or "image"


def _common(folder: Path, cases: dict[str, dict[str, Path]]) -> dict[str, dict[str, Path | None]]:
    """Leaves out the images that most cases lack. Any other gap is None, and an error later."""
    counts = Counter(key for files in cases.values() for key in files)
    rare = [key for key, n in counts.items() if 2 * n < len(cases) and not _names_a_mask(key)]
    keys = [key for key in counts if key not in rare]
    if not keys or max(counts.values()) == 1 < len(cases):
        raise DataError(
            f"The folders in {folder} have no file names in common, so it isn't clear which scans "
            f"are of a kind. Name them alike, or give a manifest table.{listing(list(counts), 6)}"
        )
    if rare:
        warn(f"Most cases in {folder} lack these scans, which are left out:{listing(rare, 6)}")
    return {name: {key: files.get(key) for key in keys} for name, files in cases.items()}


def _grades(folder: Path) -> list[Path]:
    return [path for path in _subfolders(folder) if path.name in ("HGG", "LGG")]


def _brats(folder: Path, inner: Mapping[Path, list[Path]]) -> list[Entry]:
    """Empty unless a case has all four of BraTS's contrasts."""
    grades = _grades(folder)
    homes = {home: scans for home, scans in inner.items() if home not in grades}
    homes |= {home: _scan_files(home) for grade in grades for home in _subfolders(grade)}
    older = {new: old for old, new in _BRATS.items()}
    named, others = defaultdict(list), []
    for home, scans in {folder: _scan_files(folder), **homes}.items():
        matches = [(m, p) for p in scans if (m := _BRATS_FILE.fullmatch(stem(p)))]
        matches = [(m, p) for m, p in matches if home == folder or m[1] == home.name]
        for match, path in matches:
            named[match[1]].append((older.get(match[2].lower(), match[2].lower()), path))
        if home != folder and not matches:
            others.append(home)
    if not any(_BRATS.keys() <= dict(files).keys() for files in named.values()):
        if grades and not any(inner.values()):
            raise DataError(f"{grades[0]} holds no case with BraTS's four contrasts. {_REMEDY}")
        return []
    cases = {name: _by_name(files) for name, files in sorted(named.items())}
    problems = [f"{home.name} has no scans named after it" for home in others if homes[home]]
    problems += [
        f"{n} has no {c} ({_BRATS[c]})" for n in cases for c in _BRATS if c not in cases[n]
    ]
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
            {"image": [files[contrast] for contrast in _BRATS]}
            | ({"label": files.get("seg")} if labelled else {}),
            {"grade": above.name} if (above := files["t1"].parent.parent) in grades else {},
            visit[1] if (visit := _BRATS_VISIT.fullmatch(name)) else None,
        )
        for name, files in cases.items()
    ]


# BIDS


def _anatomies(folder: Path) -> list[Path]:
    return sorted([*folder.glob("sub-*/anat"), *folder.glob("sub-*/ses-*/anat")])


def _bids(folder: Path, anatomies: Sequence[Path]) -> list[Entry]:
    """A patient for each session. Keys are the files' names without subject and session."""

    def key(path: Path) -> str:
        return re.sub(r"(sub|ses)-[^_]+_", "", stem(path))

    def mask_key(path: Path) -> str | None:
        last = key(path).rpartition("_")[2]
        if last == "probseg" or not (_names_a_mask(last) or {"roi", "lesion"} & {*_words(last)}):
            return None
        return key(path) if looks_like_mask(key(path)) else f"{key(path)}_mask"

    derivatives = folder / "derivatives"
    pipelines = [derivatives, *(p for p in _subfolders(derivatives) if p.name[:4] != "sub-")]
    cases, kinds = {}, set()
    for anatomy in anatomies:
        place = anatomy.relative_to(folder)
        homes = [root / inner for root in pipelines for inner in (place, place.parent)]
        masks = [(k, p) for home in homes for p in _scan_files(home) if (k := mask_key(p))]
        kinds |= {kind for kind, _ in masks}
        scans = [(key(path), path) for path in _scan_files(anatomy)]
        cases["_".join(place.parent.parts)] = _by_name(scans + masks)
    if len(kinds) == 1:
        cases = {
            name: _by_name(("mask" if k in kinds else k, path) for k, path in files.items())
            for name, files in cases.items()
        }
    if derivatives.is_dir() and not kinds:
        warn(f"{derivatives} holds no mask for any sub-*/anat, so the patients have none.")
    subjects = {name: name.partition("_ses-")[0] for name in cases}
    for lacking in sorted({p.name for p in folder.glob("sub-*/")} - {*subjects.values()}):
        if (folder / lacking).is_dir():
            warn(f"{folder / lacking} has no anat folder, and is left out.")
    rows = _participants(folder / "participants.tsv")
    return [
        Entry(name, files, {"subject": person, **rows.get(person, {})}, person)
        for name, files in _common(folder, cases).items()
        for person in [subjects[name]]
    ]


def _participants(path: Path) -> dict[str, dict[str, str]]:
    if not path.is_file():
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
