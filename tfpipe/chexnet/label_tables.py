"""A label table and those joined to it, as one frame: its layout, images and patients."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tfpipe import tables
from tfpipe.chexnet.image_names import is_image, without_suffix
from tfpipe.errors import DataError, UsageError
from tfpipe.storage import PathLike, identity
from tfpipe.tables import Row, Table, frames, key
from tfpipe.tables.cells import is_missing
from tfpipe.tables.columns import names_a_person
from tfpipe.tables.frames import Column, Frame

FINDINGS = (
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia"),
    *("Pneumothorax", "Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural_Thickening"),
    "Hernia",
)
"""The 14 findings of NIH's ChestX-ray14, in the order of its converted labels."""

CHEXPERT = (
    *("Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Airspace Opacity", "Edema"),
    *("Lung Lesion", "Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Fracture"),
    *("Pleural Effusion", "Pleural Other", "Support Devices"),
)
IMAGE_TITLES = (
    *("Image Index", "image", "image name", "file name", "file", "path", "image path"),
    *("image id", "dicom id"),
)
PATIENT_TITLES = ("Patient ID", "patient", "subject id", "subject")
NIH = "NIH"


@dataclass(frozen=True)
class TableLayout:
    """The fields are `read_labels`'s options. `classes` gives each class's column or finding."""

    name: str = ""
    image_column: str | None = None
    patient_column: str | None = None
    patient_pattern: str | None = None
    split_column: str | None = None
    findings_column: str | None = None
    reader_column: str | None = None
    classes: Mapping[str, str] = field(default_factory=dict)
    merge_rows: bool = False
    blank: str | None = None
    no_patients: bool = False
    prefers_columns: bool = False  # for a class that is both a column and a finding


def is_id(title: str) -> bool:
    """Whether a title names an id: `study_id`, `StudyID` and `id` do, but `fluid` doesn't."""
    words = title.casefold().replace("_", " ").replace("-", " ").split()
    return words[-1:] in (["id"], ["uid"]) or (title.endswith(("ID", "Id")) and not title.isupper())


def completed_layout(given: TableLayout, frame: Frame) -> TableLayout:
    """The layout of the public set that `frame` is from, with the user's options applied."""
    preset = _preset(frame)
    if given.findings_column:
        preset = replace(preset, name="" if preset.name == NIH else preset.name, classes={})
    known = {name.casefold(): source for name, source in preset.classes.items()}
    classes = {name: known.get(column.casefold(), column) for name, column in given.classes.items()}
    given = replace(given, classes=classes)
    return replace(preset, **{option: value for option, value in vars(given).items() if value})


def _preset(frame: Frame) -> TableLayout:
    def title(*names: str) -> str | None:
        column = frame.find(*names)
        return column.title if column else None

    def has(*names: str) -> bool:
        return all(map(title, names))

    findings = title("Finding Labels", "finding label", "findings")
    if findings:
        return TableLayout(NIH, findings_column=findings, classes={name: name for name in FINDINGS})
    if has("dicom_id", "subject_id", "study_id"):
        classes = _chexpert_classes(frame)
        return TableLayout("MIMIC-CXR", split_column=title("split"), classes=classes, blank="zeros")
    if has("Path", "Enlarged Cardiomediastinum") or has("Path", "Frontal/Lateral", "AP/PA"):
        return TableLayout("CheXpert", classes=_chexpert_classes(frame), blank="zeros")
    if has("patientId", "Target") and not title(*IMAGE_TITLES):
        return TableLayout("RSNA", image_column="patientId", classes={"Pneumonia": "Target"})
    if has("image_id", "rad_id") or has("image_id", "class_name", "x_min"):
        findings = title("class_name")
        readers = title("rad_id")
        return TableLayout(
            "VinDr-CXR",
            findings_column=findings,
            reader_column=readers,
            merge_rows=True,
            no_patients=True,
        )
    if has("ImageID", "Projection", "Labels"):
        return TableLayout("PadChest", findings_column="Labels")
    return TableLayout()


def _chexpert_classes(frame: Frame) -> dict[str, str]:
    """The CheXpert classes that the table has, in its order."""
    names = {frame.find(name): name for name in CHEXPERT}
    return {names[column]: names[column] for column in frame.columns if column in names}


_IDS = {key(title) for title in (*IMAGE_TITLES, *PATIENT_TITLES, "study id")}


def read_joined(
    paths: Sequence[PathLike], given: TableLayout, on: Sequence[str]
) -> tuple[Frame, dict[str, int]]:
    """The joined frame, and how many rows of each joined table belong to no image."""
    named = [given.image_column, given.patient_column, given.findings_column]
    known = _IDS | {key(title) for title in [*named, *"=".join(on).split("=")] if title}
    rest = [_read_one(path, known) for path in paths]
    frame = next((f for f in rest if find_image_column(f, given)), rest[0])
    rest = [other for other in rest if other is not frame]
    unused = {}
    while rest:
        keyed = ((place, _join_keys(frame, other, given, on)) for place, other in enumerate(rest))
        place, keys = next(((place, keys) for place, keys in keyed if keys), (0, []))
        other = rest.pop(place)
        if not keys:
            raise UsageError(
                f"{other.path} has no key in common with {frame.path}. Name it with --join-on "
                f"COLUMN, or COLUMN=THEIRS. Their columns: {other.titles()}; {frame.titles()}."
            )
        frame, unused[other.path] = frames.join(frame, other, keys, _key_form)
    return frame, unused


def find_image_column(frame: Frame, given: TableLayout) -> Column | None:
    """The column of image names, found by its title, or else by its first cell's suffix."""
    title = completed_layout(given, frame).image_column
    if title:
        return frame.find(title)
    by_suffix = (column for column in frame.columns if is_image(column[0]))
    titled = frame.find(*IMAGE_TITLES[:-1])
    listed = next(by_suffix, None)
    return titled or listed or frame.find(IMAGE_TITLES[-1])


def _read_one(path: PathLike, known: set[str]) -> Frame:
    table = tables.read(path, partial(_find_header, known), spaces=True)
    frame = frames.load(table if any(table.header) else _name_and_flags(table))
    if not len(frame):
        raise DataError(f"{path} has a header but no rows.")
    return frame


def _find_header(known: set[str], rows: list[Row]) -> int | None:
    """The index of the header among the first rows, or None. `known` has the usual titles."""
    data = next((i for i, row in enumerate(rows) if any(map(is_image, row.cells))), None)
    keys = [list(map(key, row.cells)) for row in rows[:data]]
    titled = [of_row for of_row in keys if len(of_row) > 1 and known.intersection(of_row)]
    if data is None:  # the names have no suffix, and a title above the header has fewer cells
        widest = max(titled or keys, key=len)
        is_data = not titled and (len(widest) < 2 or any(cell.isdigit() for cell in widest))
        return None if is_data else keys.index(widest)
    if titled:
        return keys.index(titled[-1])
    if data and len(rows[data - 1].cells) >= len(rows[data].cells):
        return data - 1
    return None


def _name_and_flags(table: Table) -> Table:
    """Gives a header to a table whose rows are an image's name and NIH's 14 flags."""
    rows = list(itertools.dropwhile(lambda row: not is_image(row.cells[0]), table.rows))
    if not any(len(row.cells) >= 15 and all(row.cells[:15]) for row in rows):
        raise DataError(
            f"{table.path} is no label table. It needs a header row, with a column of image names "
            "and either findings or 0/1 columns; or rows of an image's name and 14 flags."
        )
    for line, cells in rows:
        if any(cells[15:]):
            raise DataError(f"{table.path}, line {line} has more than 14 flags. Add a header row.")
    cut = (Row(line, cells[:15]) for line, cells in rows)
    return Table(table.path, ["Image Index", *FINDINGS], cut)


def _join_keys(
    ours: Frame, theirs: Frame, given: TableLayout, on: Sequence[str]
) -> list[tuple[Column, Column]]:
    """The pairs of columns to join on: the user's, or else the images and ids in common."""

    def pairs(titles: Iterable[Sequence[str]]) -> list[tuple[Column, Column]]:
        candidates = ((ours.find(*both), theirs.find(*both[::-1])) for both in titles)
        return [(a, b) for a, b in candidates if a and b]

    if on:
        return pairs(title.split("=", 1) for title in on)
    ids = (c.title for c in theirs.columns if key(c.title) in _IDS or is_id(c.title))
    keys = pairs([title] for title in ids)
    a = find_image_column(ours, given)
    b = find_image_column(theirs, given)
    if a and b and (a, b) not in keys:
        return [*keys, (a, b)]
    return keys


def _key_form(cell: str) -> str:
    return tables.identifier(without_suffix(cell.casefold()).replace("\\", "/"))


_IN_PATHS = re.compile(
    r"(?:^|/)(\d{8})_\d{3}(?:\.\w+)?$"  # NIH
    r"|(?:^|[/_])(?:patient|subject|sub)[-_ ]?([a-z]*\d+)"  # CheXpert, BIDS
    r"|(?:^|/)p(\d{8})/",  # MIMIC-CXR
    re.IGNORECASE,
)
_ROUNDED = re.compile(r"\d([.,]\d+)?e\+\d+")
_PRIVATE = re.compile(
    r".*(birth|naissance|nacimiento|geburt|surname).*|(patient|pt|subject)?s?(dob|born)"
    r"|(other)?(patient|pt|subject)?s?(first|last|given|family|full|middle|maiden|fore)?names?\d*"
)


def is_private(title: str) -> bool:
    """Whether a column holds patients' names or birth dates."""
    return bool(_PRIVATE.fullmatch(tables.key(title)))


def find_patient_column(frame: Frame, layout: TableLayout) -> Column | None:
    if layout.patient_column:
        return frame.need(layout.patient_column, "--patient-column")
    if layout.patient_pattern:
        return None
    others = filter(names_a_person, (column.title for column in frame.columns))
    return frame.find(*PATIENT_TITLES, *others)


def patients_from_column(ids: Column) -> np.ndarray:
    """Each row's patient id. It is empty if that is missing, or a spreadsheet has rounded it."""
    private = is_private(ids.title)

    def patient(cell: str) -> str:
        text = tables.identifier(cell).casefold()
        if is_missing(text) or _ROUNDED.fullmatch(text):
            return ""
        return identity.digest(text)[:16] if private else text

    return ids.parsed(patient)


def patients_from_paths(images: np.ndarray, pattern: str | None) -> np.ndarray:
    """Each image's patient id: the pattern's groups, else its whole match, else empty."""
    try:
        search = (re.compile(pattern) if pattern else _IN_PATHS).search
    except re.error as error:
        raise UsageError(f"--patient-pattern is no regular expression: {error}.") from error

    def patient(image: str) -> str:
        match = search(image)
        if match:
            text = "/".join(filter(None, match.groups() or [match[0]]))
        else:
            text = ""
        return tables.identifier(text).casefold()

    return np.fromiter(map(patient, images), object, len(images))
