"""Finds each row's patient id, and the columns that identify a person."""

import re

import numpy as np

from tfpipe import tables
from tfpipe.chexnet.presets import PATIENT_TITLES, Layout
from tfpipe.errors import UsageError
from tfpipe.storage import identity
from tfpipe.tables.cells import is_missing
from tfpipe.tables.columns import names_a_person
from tfpipe.tables.frames import Column, Frame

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


def column(frame: Frame, layout: Layout) -> Column | None:
    if layout.patient_column:
        return frame.need(layout.patient_column, "--patient-column")
    if layout.patient_pattern:
        return None
    others = filter(names_a_person, (column.title for column in frame.columns))
    return frame.find(*PATIENT_TITLES, *others)


def from_column(ids: Column) -> np.ndarray:
    """Each row's patient id. It is empty if that is missing, or a spreadsheet has rounded it."""
    private = is_private(ids.title)

    def patient(cell: str) -> str:
        own = tables.identifier(cell).casefold()
        if is_missing(own) or _ROUNDED.fullmatch(own):
            return ""
        return identity.digest(own)[:16] if private else own

    return ids.parsed(patient)


def from_paths(images: np.ndarray, pattern: str | None) -> np.ndarray:
    """Each image's patient id: the pattern's groups, else its whole match, else empty."""
    try:
        search = (re.compile(pattern) if pattern else _IN_PATHS).search
    except re.error as error:
        raise UsageError(f"--patient-pattern is no regular expression: {error}.") from error

    def patient(image: str) -> str:
        found = search(image)
        own = "/".join(filter(None, found.groups() or [found[0]])) if found else ""
        return tables.identifier(own).casefold()

    return np.fromiter(map(patient, images), object, len(images))
