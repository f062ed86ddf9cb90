"""DICOM series, NRRD and MHA, decoded by SimpleITK."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.errors import import_extra
from tfpipe.imaging.header import Header, four_axes
from tfpipe.imaging.stacks import SECTIONS
from tfpipe.imaging.volume import Fetch
from tfpipe.storage import cache

_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # ITK's and DICOM's axes are LPS
_SERIES, _IMAGE_TYPE, _POSITION, _MODALITY = "0020|000e", "0008|0008", "0020|0032", "0008|0060"

SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd", ".dcm")
_OVERLAYS = ("RTDOSE", "SEG")  # modalities that have pixels, and lie beside their scan's files


def file_header(path: Path) -> Header:
    info = _read_info(path)
    parts = path, *_data_files(path)
    return Header(path, _shape(info), parts, partial(_open, [path]), True, _affine(info))


def series_header(folder: Path, files: list[Path]) -> Header:
    # Cached, since reading hundreds of headers for each scan would slow every start.
    key = [cache.source_key(file) for file in files]
    order, shape, affine = cache.opened(
        "dicom-series-v1",
        key,
        lambda to: to.write_text(json.dumps(_series(files))),
        lambda stored: json.loads(stored.read_bytes()),
    )
    parts = tuple(files[number] for number in order)
    return Header(folder, tuple(shape), parts, partial(_open, parts), True, np.array(affine))


def _open(files: Sequence[Path]) -> Fetch:
    sitk = import_extra("SimpleITK", "dicom")

    def read(path: Path) -> np.ndarray:
        image = sitk.ReadImage(str(path))
        voxels = sitk.GetArrayFromImage(image)
        if image.GetNumberOfComponentsPerPixel() > 1:
            voxels = np.moveaxis(voxels, -1, 0)
        return voxels.reshape(_shape(image, image.GetNumberOfComponentsPerPixel())[::-1])

    voxels = read(files[0]) if len(files) == 1 else np.concatenate(list(map(read, files)), axis=1)
    return np.moveaxis(voxels, 0, 3).__getitem__


def _data_files(path: Path) -> list[Path]:
    if path.suffix.lower() not in (".nhdr", ".mhd"):
        return []
    named = re.search(r"(?:ElementDataFile *=|data ?file:) *(.+)", path.read_text("latin-1"))
    return [
        file
        for name in (named.groups() if named else ())
        if (file := path.parent / name.strip()).exists()
    ]


def dicom_files(folder: Path) -> Iterator[Path]:
    return filter(is_dicom, folder.rglob("[!.]*"))


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() in SECTIONS or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(132)[128:] == b"DICM" or path.suffix.lower() in (".dcm", ".ima")


def series_of(path: Path) -> str:
    """The id of a DICOM file's series. A file without a readable one counts as its own series."""
    try:
        return _tag(_read_info(path), _SERIES) or str(path)
    except ValueError:  # reading the scan will name the damaged file
        return str(path)


def _read_info(path: Path) -> Any:
    reader = import_extra("SimpleITK", "dicom").ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise ValueError(f"{path.name} is damaged, or holds no image") from error
    if "MOSAIC" in _tag(reader, _IMAGE_TYPE):
        raise ValueError("it is a Siemens mosaic; convert it with dcm2niix")
    return reader


def _tag(info: Any, tag: str) -> str:
    return info.GetMetaData(tag).strip() if info.HasMetaDataKey(tag) else ""


def _shape(info: Any, components: int | None = None) -> tuple[int, ...]:
    *grid, channels = four_axes(info.GetSize())
    return (*grid, channels * (components or info.GetNumberOfComponents()))


def _affine(info: Any) -> np.ndarray:
    count = info.GetDimension()
    axes, affine = min(count, 3), np.eye(4)
    steps = np.reshape(info.GetDirection(), (count, count)) * info.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = steps[:axes, :axes], info.GetOrigin()[:axes]
    return _TO_RAS @ affine


def _slices(files: list[Path]) -> dict[int, Any]:
    """The images among `files`, by number. Exports also hold contours, plans, doses and reports."""
    found = {}
    for number, path in enumerate(files):
        try:
            found[number] = _read_info(path)
        except ValueError:
            if _is_meant_as_image(path):
                raise
    if not found:
        raise ValueError("none of its DICOM files is an image")
    return {n: a for n, a in found.items() if _tag(a, _MODALITY) not in _OVERLAYS} or found


def _is_meant_as_image(path: Path) -> bool:
    """Decides by the file's SOP class, since a truncated slice has no pixels either."""
    pydicom = import_extra("pydicom", "dicom")
    try:
        kind = pydicom.dcmread(path, stop_before_pixels=True, force=True).SOPClassUID
    except Exception:  # pydicom has many types for a damaged file
        return True
    return "Storage" not in kind.name or "Image" in kind.name or kind.name.startswith("Enhanced US")


def _series(files: list[Path]) -> tuple[list[int], tuple[int, ...], list[list[float]]]:
    """The files' order by position, the shape and the affine."""
    images = _slices(files)
    numbers, slices = np.array(list(images)), list(images.values())
    series = Counter(_tag(info, _SERIES) for info in slices)
    if len(series) > 1:
        listed = ", ".join(f"{uid} ({count} files)" for uid, count in list(series.items())[:3])
        raise ValueError(f"it mixes {len(series)} series: {listed}; give each a folder of its own")
    affines, shape = np.array(list(map(_affine, slices))), _shape(slices[0])
    if len(slices) == 1:
        return numbers.tolist(), shape, affines[0].tolist()
    if shape[2] > 1 or not all(_tag(info, _POSITION) for info in slices):
        raise ValueError("its files aren't single slices with positions; convert them to NIfTI")
    alike = np.allclose(affines[:, :3, :2], affines[0, :3, :2], atol=1e-3)
    if not alike or any(_shape(info) != shape for info in slices):
        raise ValueError("its slices differ in size or orientation; remove any localizer")

    affine, origins = affines[0].copy(), affines[:, :3, 3]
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
