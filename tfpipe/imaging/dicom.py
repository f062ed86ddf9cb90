"""A folder of DICOM files as one volume."""

import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.errors import DataError, import_extra
from tfpipe.imaging.header import Header
from tfpipe.imaging.itk import affine_of, open_files, read_info, shape_of, tag_of
from tfpipe.imaging.stacks import SECTIONS
from tfpipe.storage import cache, folders, handles, identity

PREAMBLE = 132  # bytes, with the word DICM
_SERIES = "0020|000e"
_POSITION = "0020|0032"
_MODALITY = "0008|0060"
_OVERLAYS = ("RTDOSE", "SEG")  # modalities that have pixels, and lie beside their scan's files


def has_preamble(start: bytes) -> bool:
    """`start` is a file's first `PREAMBLE` bytes."""
    return start[128:] == b"DICM"


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() in SECTIONS or path.name.upper() == "DICOMDIR":
        return False
    if not folders.is_file(path):
        return False
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    return has_preamble(handles.read_bytes(path, PREAMBLE))


def series_files(folder: Path) -> list[Path]:
    """The DICOM files in and below the folder."""
    with folders.listing_once():
        children = list(folders.files_below(folder))
        dicoms = sorted(child.path for child in children if is_dicom(child.path))
    if dicoms:
        for child in children:
            child.check_not_broken()
    check_siblings(dicoms, [child.path for child in children])
    return dicoms


def check_siblings(dicoms: list[Path], files: list[Path]) -> None:
    """Raises `DataError` for one of `files` that is named like the DICOM files, and isn't one.

    Without a suffix, only its name shows that an empty or cut file was a slice.
    """
    kinds = set(map(_kind_of_name, dicoms))
    for path in sorted(set(files) - set(dicoms)):
        if _kind_of_name(path) in kinds:
            raise DataError(
                f"{path} is named like the DICOM files beside it, but is empty or isn't DICOM. "
                "Copy it again, or remove it."
            )


def _kind_of_name(path: Path) -> str:
    """The name with a mark for each number, UID or hash."""
    return re.sub(r"(?i)(?=[a-f]*[0-9])[0-9a-f]{8,}|[0-9]+(\.[0-9]+)*", "#", path.name)


def series_header(folder: Path, files: list[Path]) -> Header:
    # Cached, since reading hundreds of headers for each scan would slow every start.
    entry = cache.Cache.at().entry(
        "dicom-series-v2", list(map(identity.file_identity, files)), [folder]
    )
    order, shape, affine = entry.value(lambda: _series(files))
    parts = tuple(files[number] for number in order)
    return Header(folder, tuple(shape), parts, partial(open_files, parts), True, np.array(affine))


def series_of(path: Path) -> str:
    """The id of a DICOM file's series. A file without a readable one counts as its own series."""
    try:
        return tag_of(read_info(path), _SERIES) or str(path)
    except ValueError:  # reading the scan will name the damaged file
        return str(path)


def _slices(files: list[Path]) -> dict[int, Any]:
    """The images among `files`, by number. Exports also hold contours, plans, doses and reports."""
    images = {}
    for number, path in enumerate(files):
        try:
            images[number] = read_info(path)
        except ValueError:
            if _is_meant_as_image(path):
                raise
    if not images:
        raise ValueError("none of its DICOM files is an image")
    scan = {n: info for n, info in images.items() if tag_of(info, _MODALITY) not in _OVERLAYS}
    return scan or images


def _is_meant_as_image(path: Path) -> bool:
    """Decides by the file's SOP class, since a truncated slice has no pixels either."""
    pydicom = import_extra("pydicom", "dicom")
    with handles.open_file(path) as file:
        try:
            kind = pydicom.dcmread(file, stop_before_pixels=True, force=True).SOPClassUID
        except Exception:  # pydicom has many types for a damaged file
            return True
    return "Storage" not in kind.name or "Image" in kind.name or kind.name.startswith("Enhanced US")


def _series(files: list[Path]) -> tuple[list[int], tuple[int, ...], list[list[float]]]:
    """The files' order by position, the shape and the affine."""
    images = _slices(files)
    numbers = np.array(list(images))
    slices = list(images.values())
    series = Counter(tag_of(info, _SERIES) for info in slices)
    if len(series) > 1:
        listed = ", ".join(f"{uid} ({count} files)" for uid, count in list(series.items())[:3])
        raise ValueError(f"it mixes {len(series)} series: {listed}; give each a folder of its own")
    affines = np.array(list(map(affine_of, slices)))
    shape = shape_of(slices[0])
    if len(slices) == 1:
        return numbers.tolist(), shape, affines[0].tolist()
    if shape[2] > 1 or not all(tag_of(info, _POSITION) for info in slices):
        raise ValueError("its files aren't single slices with positions; convert them to NIfTI")
    alike = np.allclose(affines[:, :3, :2], affines[0, :3, :2], atol=1e-3)
    if not alike or any(shape_of(info) != shape for info in slices):
        raise ValueError("its slices differ in size or orientation; remove any localizer")

    affine = affines[0].copy()
    origins = affines[:, :3, 3]
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    heights = origins @ normal / np.linalg.norm(normal)
    order = np.argsort(heights)
    gaps = np.diff(heights[order])
    if gaps.min() < 1e-3:
        raise ValueError("several slices lie at one position; separate the echoes or time points")
    # The step needn't follow the normal: a tilted gantry shears the grid.
    affine[:3, 2] = (origins[order[-1]] - origins[order[0]]) / len(gaps)
    affine[:3, 3] = origins[order[0]]
    even = affine[:3, 3] + np.arange(len(slices))[:, None] * affine[:3, 2]
    if np.linalg.norm(origins[order] - even, axis=1).max() > 0.1 * np.median(gaps):
        raise ValueError(
            f"its gaps between slices are uneven, from {gaps.min():.2f} to {gaps.max():.2f} mm; "
            "supply any missing slice, or resample the series"
        )
    return numbers[order].tolist(), (*shape[:2], len(slices), shape[3]), affine.tolist()
