"""NRRD, MHA and single DICOM files, decoded by SimpleITK.

ITK opens files itself, and takes a fault of the storage for damage, or for data. So it gets a
local copy, unless the file is uncompressed: a short read of those does fail.
"""

import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from tfpipe.errors import import_extra
from tfpipe.imaging.header import Header, four_axes
from tfpipe.imaging.volume import Fetch
from tfpipe.storage import handles
from tfpipe.storage.faults import StallWatch

T = TypeVar("T")
_NRRD = (".nrrd", ".nhdr")
_META = (".mha", ".mhd")
SUFFIXES = (*_NRRD, *_META, ".dcm")
_DETACHED = (".nhdr", ".mhd")

_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # ITK's and DICOM's axes are LPS
_IMAGE_TYPE = "0008|0008"


def file_header(path: Path) -> Header:
    info = read_info(path)
    parts = path, *data_files(path)
    return Header(path, shape_of(info), parts, partial(open_files, [path]), True, affine_of(info))


def read_info(path: Path) -> Any:
    """Raises `ValueError` for a file that isn't an image."""
    reader = import_extra("SimpleITK", "dicom").ImageFileReader()

    def read(name: str) -> None:
        reader.SetFileName(name)
        reader.ReadImageInformation()

    _through_itk(path, read, in_place=path.suffix.lower() in _NRRD + _META)
    if "MOSAIC" in tag_of(reader, _IMAGE_TYPE):
        raise ValueError("it is a Siemens mosaic; convert it with dcm2niix")
    return reader


def open_files(files: Sequence[Path]) -> Fetch:
    """The voxels of one file, or of a file for each slice."""
    parts = list(map(_voxels, files))
    if len(parts) == 1:
        voxels = parts[0]
    else:
        voxels = np.concatenate(parts, axis=1)
    return np.moveaxis(voxels, 0, 3).__getitem__


def _voxels(path: Path) -> np.ndarray:
    sitk = import_extra("SimpleITK", "dicom")
    fields = None
    if path.suffix.lower() in _NRRD + _META:
        fields = _fields(path)[0]

    def read(name: str) -> Any:
        if fields and _is_deflated(fields):
            _check_streams(Path(name))
        return sitk.ReadImage(name)

    image = _through_itk(path, read, in_place=bool(fields and not _is_deflated(fields)))
    voxels = sitk.GetArrayFromImage(image)
    components = image.GetNumberOfComponentsPerPixel()
    if components > 1:
        voxels = np.moveaxis(voxels, -1, 0)
    return voxels.reshape(shape_of(image, components)[::-1])


def _through_itk(path: Path, read: Callable[[str], T], in_place: bool) -> T:
    if in_place:
        with suppress(RuntimeError), StallWatch(path):
            return read(str(path))
    with handles.local_copy(path, *data_files(path)) as copy:
        try:
            return read(str(copy))
        except RuntimeError as error:
            raise ValueError(f"{path.name} is damaged, or holds no image") from error


def _fields(path: Path) -> tuple[dict[str, str], list[str], int]:
    """The header of NRRD or MHA: its fields, the names of a `LIST` of files, and its length."""
    is_nrrd = path.suffix.lower() in _NRRD
    fields: dict[str, str] = {}
    with handles.open_file(path, buffer=8192) as file:
        while "datafile" not in fields or (is_nrrd and not fields["datafile"].startswith("LIST")):
            line = file.readline(2**20).decode("latin-1")
            if not (line.strip() if is_nrrd else line):
                break
            name, _, value = line.partition(": " if is_nrrd else "=")
            fields[name.lower().replace(" ", "").removeprefix("element")] = value.strip()
        is_list = fields.get("datafile", "").startswith("LIST")
        if is_list:
            listed = file.read().decode("latin-1").splitlines()
        else:
            listed = []
        return fields, [name.strip() for name in listed if name.strip()], file.tell()


def data_files(path: Path) -> list[Path]:
    """The files in which a header of its own says that the voxels lie."""
    if path.suffix.lower() in _DETACHED:
        return _named_files(path, *_fields(path)[:2])
    return []


def _named_files(path: Path, fields: dict[str, str], listed: list[str]) -> list[Path]:
    named = fields.get("datafile", "LOCAL")
    if named.upper() == "LOCAL":
        return []
    numbered = re.fullmatch(r"(.*%\d*[di].*?) +(-?\d+) +(-?\d+) +(-?\d+)( +\d+)?", named)
    if numbered:
        first, last, step = map(int, numbered.group(2, 3, 4))
        listed = [numbered[1] % number for number in range(first, last + np.sign(step), step)]
    return [path.parent / name.encode("latin-1").decode() for name in listed or [named]]


def _is_deflated(fields: dict[str, str]) -> bool:
    compressed = fields.get("compresseddata", "").lower().startswith(("t", "1"))
    return compressed or fields.get("encoding", "").lower() in ("gz", "gzip")


def _check_streams(path: Path) -> None:
    """ITK ignores the checksum at the end of a zlib or gzip stream."""
    fields, listed, length = _fields(path)
    others = _named_files(path, fields, listed)
    for part in others or [path]:
        with handles.open_file(part) as file:
            file.seek(max(0, int(fields.get("headersize", 0))) or (0 if others else length))
            for _ in range(int(fields.get("lineskip", 0))):
                file.readline()
            check_deflate_stream(file, part.name)


def tag_of(info: Any, tag: str) -> str:
    if not info.HasMetaDataKey(tag):
        return ""
    return info.GetMetaData(tag).strip()


def shape_of(info: Any, components: int | None = None) -> tuple[int, ...]:
    *grid, channels = four_axes(info.GetSize())
    return (*grid, channels * (components or info.GetNumberOfComponents()))


def affine_of(info: Any) -> np.ndarray:
    count = info.GetDimension()
    axes = min(count, 3)
    affine = np.eye(4)
    steps = np.reshape(info.GetDirection(), (count, count)) * info.GetSpacing()
    affine[:axes, :axes] = steps[:axes, :axes]
    affine[:axes, 3] = info.GetOrigin()[:axes]
    return _TO_RAS @ affine


_PIECE = 2**20


def check_deflate_stream(file: IO[bytes], name: str) -> None:
    """Raises `ValueError` unless an intact stream begins at the file's position."""
    data = b""
    while True:
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either format
        while not inflater.eof:
            data = data or file.read(_PIECE)
            try:
                inflated = inflater.decompress(data, _PIECE)
            except zlib.error as error:
                raise ValueError(f"{name} is damaged ({error})") from error
            if not (data or inflated or inflater.eof):
                raise ValueError(f"{name} is truncated")
            data = inflater.unconsumed_tail
        data = inflater.unused_data + file.read(2)
        if not data.startswith(b"\x1f\x8b"):  # a further member of gzip
            return
