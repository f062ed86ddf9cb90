"""Turns an X-ray's file into 256 grey levels. DICOM is read as a viewer shows it."""

import io
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from tfpipe.arguments import check_int
from tfpipe.chexnet import image_names
from tfpipe.errors import DataError, StorageError, UsageError, import_extra
from tfpipe.imaging import itk
from tfpipe.imaging.dicom import check_siblings
from tfpipe.storage import PathLike, folders, handles
from tfpipe.storage.handles import FileChanged

# Data and runs record this number. Raise it with any change to the pixels that an image gives.
# 1: 16-bit values are divided by 257.
# 2: images of more than 8 bits are stretched to 0-255, and large JPEGs are decoded smaller.
PIXELS_VERSION = 2
MAX_SIZE = 4096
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

    def is_dicom(path: Path) -> bool:
        if path.name.upper() == "DICOMDIR" or not folders.is_file(path):
            return False
        return _starts_as_dicom(handles.read_bytes(path, _DICOM_PREAMBLE))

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
            start = file.read(_DICOM_PREAMBLE)
            file.seek(0)
            if _starts_as_dicom(start) or _lacks_preamble(path, start):
                picture = Image.fromarray(_read_dicom(file, size))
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
    return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC))


def _lacks_preamble(path: PathLike, start: bytes) -> bool:
    """Old DICOM files start with their first tag, which is of group 2 or 8."""
    return start[:2] in (b"\2\0", b"\10\0") and not str(path).lower().endswith((".png", ".jpg"))


def _decoded(file: IO[bytes], size: int, preparation: int) -> Image.Image:
    image: Any = Image.open(file)
    if image.format == "PNG":  # decoding skips the pixels' checksums
        image.verify()
        image = Image.open(file)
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
        return Image.fromarray(_stretched(values, size) ^ np.uint8(255 * inverted))
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are neither 8-bit nor unsigned 16-bit; export it as such")
    return Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))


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
    return Image.fromarray(_grey(values))


_LevelMap = Callable[[np.ndarray], np.ndarray]


def _grey(colour: np.ndarray) -> np.ndarray:
    """float32 brightness of `(height, width, channels)`, without the alpha channel."""
    if colour.shape[-1] < 3:
        return colour[..., 0].astype(np.float32)
    return colour[..., :3] @ np.array([0.299, 0.587, 0.114], np.float32)


def _stretched(values: np.ndarray, size: int) -> np.ndarray:
    """uint8, with the lowest value black and the highest white. A large image is `_shrunk`."""
    black = values.min()
    white = values.max()
    return _mapped(_shrunk(values, size), lambda part: _scaled(part, black, white))


def _shrunk(values: np.ndarray, size: int) -> np.ndarray:
    """Averages blocks of pixels, to save later work. Each side stays at least twice `size`.

    Less than one block is cut from the edges.
    """
    down, across = (max(side // (2 * size), 1) for side in values.shape)
    if down == across == 1:
        return values
    height, top = divmod(len(values), down)
    width, left = divmod(values.shape[1], across)
    inside = values[top // 2 :, left // 2 :][: height * down, : width * across]
    is_short = values.dtype.kind in "iu" and values.itemsize <= 2 and down * across < 2**15
    rows = inside.reshape(height, down, -1).sum(axis=1, dtype=np.int32 if is_short else float)
    means = np.divide(sum(rows[:, column::across] for column in range(across)), down * across)
    if values.dtype.kind == "f":
        return means
    return np.rint(means).astype(values.dtype)


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    if not np.isfinite([black, white]).all():
        raise ValueError("some of its pixels are not finite")
    share = (values - float(black)) / ((float(white) - float(black)) or 1)
    return np.rint(255 * np.clip(share, 0, 1)).astype(np.uint8)


def _mapped(values: np.ndarray, transform: _LevelMap) -> np.ndarray:
    """`transform(values)`, through a lookup table if they are integers of up to 16 bits."""
    if values.dtype.kind == "f" or values.itemsize > 2:
        return transform(values)
    whole = np.arange(int(values.min()), int(values.max()) + 1)
    table = np.zeros(2**16, np.uint8)
    table[whole] = transform(whole)  # negative numbers count from the end, here and below
    return table.take(values)


_DICOM_PREAMBLE = 132
_PLUGIN = "tfpipe"
_CODECS = {
    **dict.fromkeys(("51", "57", "70"), "jpeg8"),  # 12-bit and lossless JPEG
    **dict.fromkeys(("80", "81"), "jpegls"),
    **dict.fromkeys(("90", "91", "201", "202", "203"), "jpeg2k"),
}
_SYNTAXES = {f"1.2.840.10008.1.2.4.{number}": codec for number, codec in _CODECS.items()}
_BASELINE_JPEG = "1.2.840.10008.1.2.4.50"
_adding = threading.Lock()


def _starts_as_dicom(start: bytes) -> bool:
    """`start` is a file's first `_DICOM_PREAMBLE` bytes."""
    return start[128:] == b"DICM"


def _read_dicom(file: IO[bytes], size: int) -> np.ndarray:
    """uint8 pixels after the modality and VOI transforms, with bone bright.

    A large image is shrunk, but not below `size`.
    """
    header = import_extra("pydicom", "dicom").dcmread(file, force=True)
    values = _stored_values(header, size)
    kind = header.PhotometricInterpretation
    if not kind.startswith("MONOCHROME"):
        pixels = import_extra("pydicom.pixels", "dicom")
        if kind == "PALETTE COLOR":
            colour = pixels.apply_color_lut(values, header)
        else:
            colour = values
        brightness = _grey(colour)
        is_deep = colour.dtype != np.uint8
        if is_deep:
            return _stretched(brightness, size)
        return _scaled(brightness, 0, 255)
    # An image that has both tags is inverted only once.
    inverted = kind == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    if values.dtype == np.uint8 and not inverted and _is_shown_as_stored(header):
        return values
    used = _used_range(values, header.get("PixelPaddingValue"))

    def shown(stored: np.ndarray) -> np.ndarray:
        return _shown(stored, used, header) ^ np.uint8(255 * inverted)

    return _mapped(_shrunk(values, size), shown)


def _stored_values(header: Any, size: int) -> np.ndarray:
    if not any(name in header for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError("it is cut short, or holds no image")
    if int(header.get("NumberOfFrames") or 1) > 1:
        raise ValueError(f"it has {header.NumberOfFrames} frames, and an X-ray has one")
    if header.Rows * header.Columns > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
        raise ValueError(f"{header.Rows:,} × {header.Columns:,} pixels are too many")
    if "TransferSyntaxUID" not in header.file_meta:
        implicit, little = header.original_encoding
        uid = import_extra("pydicom.uid", "dicom")
        if little:
            explicit = uid.ExplicitVRLittleEndian
        else:
            explicit = uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    pixels = import_extra("pydicom.pixels", "dicom")
    syntax = header.file_meta.TransferSyntaxUID
    if syntax == _BASELINE_JPEG and header.PhotometricInterpretation.startswith("MONOCHROME"):
        frame = import_extra("pydicom.encaps", "dicom").get_frame(
            header.PixelData, 0, number_of_frames=1
        )
        with Image.open(io.BytesIO(frame), formats=["JPEG"]) as image:
            image.draft("L", (size, size))
            return np.asarray(image)
    if syntax not in _SYNTAXES:
        return pixels.pixel_array(header, index=0)
    import_extra("imagecodecs", "dicom")
    with _adding:
        decoder = pixels.get_decoder(syntax)
        if _PLUGIN not in decoder.available_plugins:
            decoder.add_plugin(_PLUGIN, (__name__, "decode_frame"))
    return pixels.pixel_array(header, index=0, decoding_plugin=_PLUGIN)


def is_available(syntax: str) -> bool:
    """This and `decode_frame` make the module a decoding plugin for pydicom.

    pydicom's own plugin for 12-bit JPEG needs a GPL library.
    """
    return syntax in _SYNTAXES


def decode_frame(data: bytes, runner: Any) -> bytes:
    codec = _SYNTAXES[runner.transfer_syntax]
    frame = getattr(import_extra("imagecodecs", "dicom"), f"{codec}_decode")(data)
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    if frame.ndim == 3:
        runner.set_option("planar_configuration", int(frame.shape[-1] != 3))
        if codec == "jpeg8" or runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    return frame.tobytes()


def _has_window(header: Any) -> bool:
    """Some devices write a width of 0 when there is no window."""
    width = header.get("WindowWidth")
    return None not in (width, header.get("WindowCenter")) and np.ravel(width)[0] > 0


def _is_shown_as_stored(header: Any) -> bool:
    rescaled = (header.get("RescaleSlope") or 1) < 0 or header.get("ModalityLUTSequence")
    has_voi = _has_window(header) or header.get("VOILUTSequence")
    return header.BitsStored == 8 and header.PixelRepresentation == 0 and not (rescaled or has_voi)


def _used_range(values: np.ndarray, padding: object) -> np.ndarray:
    """The lowest and the highest value, without the padding value."""
    ends = np.array([values.min(), values.max()])
    if isinstance(padding, int) and padding in ends and ends[0] < ends[1]:
        values = values[values != padding]
        return np.array([values.min(), values.max()])
    return ends


def _shown(stored: np.ndarray, used: np.ndarray, header: Any) -> np.ndarray:
    """The first VOI table or window decides what is black and white; else the `used` range."""
    pixels = import_extra("pydicom.pixels", "dicom")
    if _is_shown_as_stored(header):
        return stored.astype(np.uint8)
    for name in ("RescaleSlope", "RescaleIntercept"):
        if name in header and header.get(name) is None:  # an empty tag
            delattr(header, name)
    values = pixels.apply_modality_lut(stored, header)
    if header.get("VOILUTSequence"):
        # pydicom's own lookup overflows in a long table of 8-bit entries.
        first, table = _voi_table(header)
        places = np.clip(np.rint(values).astype(np.int64) - first, 0, len(table) - 1)
        return _scaled(table[places], table.min(), table.max())
    if _has_window(header):
        with np.errstate(over="ignore"):
            ends = pixels.apply_windowing(np.array([-np.inf, np.inf]), header)
            return _scaled(pixels.apply_windowing(values, header), *ends)
    inside = values[(stored >= used[0]) & (stored <= used[1])]
    inside = np.append(inside, pixels.apply_modality_lut(used, header))
    return _scaled(values, inside.min(), inside.max())


def _voi_table(header: Any) -> tuple[int, np.ndarray]:
    """The first input value of the VOI lookup table, and the table's entries."""
    item = header.VOILUTSequence[0]
    count, first, _ = item.LUTDescriptor
    data = item.LUTData
    if not isinstance(data, bytes):
        return first, np.ravel(data)
    words = "<u2" if header.original_encoding[1] else ">u2"
    count = count or 2**16
    return first, np.frombuffer(data, words if len(data) >= 2 * count else np.uint8, count)
