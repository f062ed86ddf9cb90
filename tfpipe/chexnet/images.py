"""Turns an X-ray's file into grey pixels."""

import os
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from tfpipe.chexnet import dicom, names
from tfpipe.chexnet.levels import grey, stretched
from tfpipe.errors import DataError, UsageError, check_int, import_extra
from tfpipe.storage.cache import PathLike

# Data and runs record this number. Raise it with any change to the pixels that an image gives.
# 1: 16-bit values are divided by 257.
# 2: images of more than 8 bits are stretched to 0-255, and large JPEGs are decoded smaller.
PREPARATION = 2
MAX_SIZE = 4096
_BITS, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # two tags of TIFF, and a value


def check_size(size: int) -> None:
    check_int("size", size)
    if size > MAX_SIZE:
        raise UsageError(f"size must be at most {MAX_SIZE}, not {size}.")


def list_images(folder: PathLike) -> list[Path]:
    """All images below `folder`, in name order. A DICOM file needs no suffix."""

    def is_dicom(path: str) -> bool:
        if os.path.basename(path).upper() == "DICOMDIR" or not os.path.isfile(path):
            return False
        with open(path, "rb", buffering=0) as file:
            return dicom.is_dicom(file)

    return sorted(Path(p) for p in names.list_files(folder) if names.is_image(p) or is_dicom(p))


def read_grey(path: PathLike, size: int, preparation: int = PREPARATION) -> np.ndarray:
    """`(size, size)` uint8, with bone bright. The aspect ratio is not kept."""
    try:
        with open(path, "rb") as file:
            if dicom.is_dicom(file) or _lacks_preamble(path, file):
                picture = Image.fromarray(dicom.read(file, size))
            else:
                picture = _decoded(file, size, preparation)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # each decoder has its own types for a bad file
        known = not isinstance(error, Image.UnidentifiedImageError)
        reason = " ".join(str(error).split())[:300] if known else "it is in no known image format"
        raise DataError(f"{path} is unreadable: {reason}") from error
    return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC))


def _lacks_preamble(path: PathLike, file: IO[bytes]) -> bool:
    """Old DICOM files start with their first tag, which is of group 2 or 8."""
    start = os.pread(file.fileno(), 2, 0)
    return start in (b"\2\0", b"\10\0") and not str(path).lower().endswith((".png", ".jpg"))


def _decoded(file: IO[bytes], size: int, preparation: int) -> Image.Image:
    image: Any = Image.open(file)
    tags = dict(getattr(image, "tag_v2", {}))
    if preparation > 1:
        image.draft("L", (size, size))
        is_deep_png = image.format == "PNG" and ";16" in str(image.tile[0][3])
        if image.mode[0] not in "IF" and (is_deep_png or np.max(tags.get(_BITS, 8)) > 8):
            image = _deep_colour(image, file)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] not in "IF":
        return image if image.mode == "L" else image.convert("L")
    values = np.asarray(image)
    if preparation > 1:
        inverted = tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO
        return Image.fromarray(stretched(values, size) ^ np.uint8(255 * inverted))
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are neither 8-bit nor unsigned 16-bit; export it as such")
    return Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))


def _deep_colour(image: Any, file: IO[bytes]) -> Image.Image:
    """Decodes colour of more than 8 bits. Pillow would keep only each channel's high byte."""
    codecs = import_extra("imagecodecs", "dicom")
    file.seek(0)
    values = (codecs.png_decode if image.format == "PNG" else codecs.tiff_decode)(file.read())
    if values.shape[:2] != image.size[::-1]:  # a TIFF with a plane for each channel
        values = np.moveaxis(values, 0, -1)
    return Image.fromarray(grey(values))
