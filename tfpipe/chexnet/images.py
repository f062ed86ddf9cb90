"""Turns an X-ray's file into 256 grey levels."""

import io
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from tfpipe.arguments import check_int
from tfpipe.chexnet import dicom, grey_levels, image_names
from tfpipe.errors import DataError, StorageError, UsageError, import_extra
from tfpipe.imaging import itk
from tfpipe.imaging.dicom import PREAMBLE, check_siblings, has_preamble, is_dicom
from tfpipe.storage import PathLike, folders, handles
from tfpipe.storage.handles import FileChanged

# Data and runs record this number. Raise it when a rule for the pixels changes.
# 1: 16-bit values are divided by 257.
# 2: images of more than 8 bits are stretched to 0-255, and large JPEGs are decoded smaller.
PIXELS_VERSION = 2
MAX_SIZE = 4096
_SAMPLED_SIDE = 128
_LEAST_TINT = 0.04  # between a pixel's channels, of the brightest value. JPEG's noise is less.
_LEAST_COLOURED_SHARE = 0.03  # of the pixels
_BITS = 258  # a TIFF tag
_PHOTOMETRIC = 262  # a TIFF tag
_WHITE_IS_ZERO = 0  # one of its values
_COMPRESSION = 259
_DEFLATE = (8, 32946)
_STRIPS, _TILES = (273, 279), (324, 325)  # the tags of their offsets and lengths


def check_size(size: int) -> None:
    check_int("size", size)
    if size > MAX_SIZE:
        raise UsageError(f"size must be at most {MAX_SIZE}, not {size}.")


def list_images(folder: PathLike) -> list[Path]:
    """All images below `folder`, in name order. A DICOM file needs no suffix."""
    with folders.listing_once():
        paths = list(map(Path, image_names.list_files(folder)))
        unnamed = [path for path in paths if not image_names.is_image(path.name)]
        dicoms = list(filter(is_dicom, unnamed))
    check_siblings(dicoms, unnamed)
    return sorted([*dicoms, *(path for path in paths if image_names.is_image(path.name))])


def read_grey(path: PathLike, size: int, preparation: int = PIXELS_VERSION) -> np.ndarray:
    """`(size, size)` uint8, with bone bright. The aspect ratio is not kept."""
    try:
        with handles.open_file(path, 2**20) as file:
            if _is_dicom(path, file):
                picture = Image.fromarray(dicom.as_shown(file, size))
            else:
                picture = _decoded(file, size, preparation)
    except (UsageError, StorageError, FileChanged, MemoryError):
        raise
    except Exception as error:  # each decoder has its own types for a bad file
        known = not isinstance(error, Image.UnidentifiedImageError)
        if known:
            reason = " ".join(str(error).split())[:300]
        else:
            reason = "it is in no known image format"
        raise DataError(f"{path} is unreadable: {reason}") from error
    # Averaging blocks is faster, but stored data and runs have these pixels.
    return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC))


def is_in_colour(path: PathLike) -> bool:
    """Whether grey would lose more than coloured lettering. A damaged image isn't in colour."""
    try:
        with handles.open_file(path, 2**20) as file:
            colours = dicom.colours(file) if _is_dicom(path, file) else _colours(file)
    except (UsageError, StorageError, FileChanged, MemoryError):
        raise
    except Exception:  # `read_grey` gives the reason
        return False
    if colours is None:
        return False
    sample = colours[:: -(-len(colours) // _SAMPLED_SIDE), :: -(-colours.shape[1] // _SAMPLED_SIDE)]
    tinted = np.ptp(sample, axis=-1) > _LEAST_TINT * sample.max()
    return bool(tinted.mean() > _LEAST_COLOURED_SHARE)


def _colours(file: IO[bytes]) -> np.ndarray | None:
    image = Image.open(file)
    if Image.getmodebase(image.mode) == "L":
        return None
    image.draft("RGB", (_SAMPLED_SIDE, _SAMPLED_SIDE))
    return np.asarray(image.convert("RGB"))


def _is_dicom(path: PathLike, file: IO[bytes]) -> bool:
    start = file.read(PREAMBLE)
    file.seek(0)
    # Old files start with their first tag, which is of group 2 or 8.
    is_old = start[:2] in (b"\2\0", b"\10\0") and not str(path).lower().endswith((".png", ".jpg"))
    return has_preamble(start) or is_old


def _decoded(file: IO[bytes], size: int, preparation: int) -> Image.Image:
    image: Any = Image.open(file)
    if image.format == "PNG":  # decoding skips the pixels' checksums
        image.verify()
        image = Image.open(file)
    _check_one_frame(image)
    tags = dict(getattr(image, "tag_v2", {}))
    if tags.get(_COMPRESSION) in _DEFLATE:
        _check_strips(file, tags)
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
        return Image.fromarray(grey_levels.stretched(values, size) ^ np.uint8(255 * inverted))
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are neither 8-bit nor unsigned 16-bit; export it as such")
    return Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))


def _check_one_frame(image: Any) -> None:
    """A smaller second frame is a thumbnail, and a JPEG's is a camera's preview."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    size = image.size
    image.seek(1)
    if image.size == size:
        raise ValueError(f"it has {image.n_frames} frames, and an X-ray has one")
    image.seek(0)


def _check_strips(file: IO[bytes], tags: dict[int, Any]) -> None:
    """libtiff stops inflating once it has a strip's pixels, before their checksum."""
    for offsets, counts in (_STRIPS, _TILES):
        for offset, count in zip(tags.get(offsets, ()), tags.get(counts, ()), strict=True):
            file.seek(offset)
            itk.check_deflate_stream(io.BytesIO(file.read(count)), "a strip")


def _deep_colour(image: Any, file: IO[bytes]) -> Image.Image:
    """Decodes colour of more than 8 bits. Pillow would keep only each channel's high byte."""
    codecs = import_extra("imagecodecs", "dicom")
    file.seek(0)
    values = (codecs.png_decode if image.format == "PNG" else codecs.tiff_decode)(file.read())
    if values.shape[:2] != image.size[::-1]:  # a TIFF with a plane for each channel
        values = np.moveaxis(values, 0, -1)
    return Image.fromarray(grey_levels.brightness(values))
