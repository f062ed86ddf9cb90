"""Encoded photographs: their headers are read at once, and their pixels only when needed."""

import io
import math
import re
import struct
from functools import cached_property
from typing import Any

import numpy as np
import simplejpeg
from fastcrc import crc32
from PIL import Image

from tfpipe.errors import Undecodable, is_damage

MOST_PIXELS = 178_956_970  # Pillow's own limit
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
SNIFFED = 12  # bytes

_START = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8[79]a|II\*\0|MM\0\*", re.DOTALL)
_ORIENTATION = 274  # an EXIF tag
# For each of its values: whether the stored pixels are transposed, and then mirrored on each axis.
_TURNS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_UPRIGHT = (False, False, False)
_BARE_JPEG = re.compile(rb"\xff\xd8\xff\xe0\0\x10JFIF\0.{9}\xff\xdb", re.DOTALL)
_START_OF_SCAN = b"\xff\xda"
_END_OF_JPEG = b"\xff\xd9"
_SPARE_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_MOST_STRAY_BYTES = 3
_FACTORS = (8, 4, 2)  # libjpeg's quick scales
_LEAST_REDUCED_SIDE = 16
_FRAME = struct.Struct(">BHH")  # the bits, height and width in a JPEG's header
_FRAME_MARKERS = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")  # two bytes of length lie between
_ROWS_BLENDED = 4  # a row's colours take in those of the next ones

# The lengths and checksums of JPEGs that have decoded without a fault. A newer one may replace one.
sound_jpegs = np.zeros(2**22, np.uint64)


def starts_as_image(start: bytes) -> bool:
    """`start` is a file's first `SNIFFED` bytes."""
    return bool(_START.match(start))


class SoundImage(bytes):
    """An encoded image that has been decoded whole, and kept under a checksum since."""


class EncodedImage:
    """A lazy picture of uint8, upright as its EXIF says. Its errors don't say which image it is."""

    dtype = np.dtype(np.uint8)
    is_portable = True  # a worker process can decode it

    def __init__(self, data: bytes, channels: int) -> None:
        self.data = data
        self.channels = channels
        try:
            if not self._read_bare_header():
                self._read_header()
            if math.prod(self._stored_size) > MOST_PIXELS:
                raise Image.DecompressionBombError
        except Exception as error:  # each of Pillow's plugins has its own types
            raise _undecodable(error) from None
        height, width = self._stored_size[:: -1 if self._turn[0] else 1]
        self.shape = height, width, channels

    def _read_bare_header(self) -> bool:
        """Of a whole JPEG without EXIF. Pillow would add a tenth to the time of a small one."""
        if not (_BARE_JPEG.match(self.data) and self.data.endswith(_END_OF_JPEG)):
            return False
        if self._turbo_header is None:
            return False
        height, width, colours, _ = self._turbo_header
        self.format = "JPEG"
        self.is_grey = colours == "Gray"
        self._stored_size: tuple[int, int] = height, width
        self._pixels_start = self.data.find(_START_OF_SCAN)
        self._turn = _UPRIGHT
        return True

    def _read_header(self) -> None:
        if not self.data:
            raise ValueError("it is empty")
        file = io.BytesIO(self.data)
        image: Any = Image.open(file, formats=FORMATS)
        self.format = "JPEG" if image.format == "MPO" else image.format
        self.is_grey = image.mode in ("1", "L", "LA") or image.mode[0] == "I"
        self._stored_size = image.size[::-1]
        self._pixels_start = file.tell()
        if self.format == "JPEG" and self._end() < 0:
            raise ValueError("it is cut off")
        if image.mode == "F" or (
            self.format == "TIFF" and (image.n_frames > 1 or image.mode == "I")
        ):
            raise ValueError("it holds several pages, or neither 8 nor 16 bits")
        # Pillow turns a TIFF itself, and would decode a PNG in search of its EXIF.
        has_exif = self.format != "TIFF" and "exif" in image.info
        self._turn = _TURNS.get(_orientation(image), _UPRIGHT) if has_exif else _UPRIGHT

    def _end(self) -> int:
        """Where a JPEG's pixels end, or -1."""
        if self.data.endswith(_END_OF_JPEG):
            return len(self.data) - len(_END_OF_JPEG)
        return self.data.find(_END_OF_JPEG, self._pixels_start)

    def __getitem__(self, box: Any) -> np.ndarray:
        rows = box[0] if isinstance(box, tuple) else box
        is_needed_whole = not isinstance(rows, slice) or rows.stop is None or any(self._turn[:2])
        return self._decoded(1, None if is_needed_whole else rows.indices(self.shape[0])[1])[box]

    def reduced(self, most: float) -> tuple[np.ndarray, int, list[int]] | None:
        """The image, smaller by a factor of up to `most`, if that is quicker to decode.

        Its position `p` is `(p + offset) / factor` there. The factor and the offsets come too.
        """
        most = min(most, min(self._stored_size) / _LEAST_REDUCED_SIDE)
        factor = next((factor for factor in _FACTORS if factor <= most), None)
        if factor is None or not self._is_plain_jpeg:
            return None
        # The last stored pixel may stand for fewer than the others. Mirrored, it comes first.
        sides = zip(self.shape[:2], self._turn[1:], strict=True)
        offsets = [-side % factor if is_mirrored else 0 for side, is_mirrored in sides]
        return self._decoded(factor), factor, offsets

    @property
    def _is_plain_jpeg(self) -> bool:
        return self.format == "JPEG" and self._turbo_header is not None

    @cached_property
    def _turbo_header(self) -> Any:
        """None for an odd header, or a rare way to subsample colours. Pillow decodes those."""
        try:
            return simplejpeg.decode_jpeg_header(self.data, strict=True)
        except (ValueError, KeyError):
            return None

    def _decoded(self, factor: int, stop: int | None = None) -> np.ndarray:
        """The rows from `stop` on may be left out."""
        try:
            pixels = self._from_jpeg(factor, stop) if self._is_plain_jpeg else self._from_pillow()
        except Exception as error:
            raise _undecodable(error) from None
        is_transposed, down, across = self._turn
        if is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if down else 1, :: -1 if across else 1]

    def _from_jpeg(self, factor: int, stop: int | None) -> np.ndarray:
        """Damage shows only at the end, so a JPEG is decoded whole until it is known as sound."""
        height, width = (math.ceil(side / factor) for side in self._stored_size)
        options: dict[str, Any] = {"colorspace": "RGB" if self.channels == 3 else "GRAY"}
        if factor > 1:
            options |= {"min_height": height, "min_width": width}
        mark = len(self.data) << 32 | crc32.iscsi(self.data)
        is_sound = isinstance(self.data, SoundImage) or sound_jpegs[mark % len(sound_jpegs)] == mark
        if stop is not None and is_sound:
            return simplejpeg.decode_jpeg(self._ending_at(stop), strict=False, **options)
        try:
            pixels = simplejpeg.decode_jpeg(self.data, strict=True, **options)
        except ValueError as error:
            if not self._is_harmless(str(error)):
                raise
            return simplejpeg.decode_jpeg(self.data, strict=False, **options)
        sound_jpegs[mark % len(sound_jpegs)] = mark
        return pixels

    def _ending_at(self, stop: int) -> Any:
        """The JPEG with a lower height in its header. The decoder then skips the rows below."""
        height, width = self._stored_size
        place = self.data.rfind(_FRAME.pack(8, height, width), 0, self._pixels_start)
        if place < 4 or self.data[place - 4 : place - 2] not in _FRAME_MARKERS:
            return self.data
        shorter = bytearray(self.data)
        _FRAME.pack_into(shorter, place, 8, min(stop + _ROWS_BLENDED, height), width)
        return shorter

    def _is_harmless(self, warning: str) -> bool:
        """Most damage shows only as bytes that are left over, so those must be mere padding."""
        spare = _SPARE_BYTES.search(warning)
        if not spare:
            return "Invalid SOS parameters" in warning  # which some phones write
        count = int(spare[1])
        end = self.data.find(_END_OF_JPEG, self._pixels_start)
        return count <= _MOST_STRAY_BYTES or not any(self.data[end - count : end])

    def _from_pillow(self) -> np.ndarray:
        if self.format == "PNG":  # decoding skips the checksums
            Image.open(io.BytesIO(self.data), formats=["PNG"]).verify()
        image: Any = Image.open(io.BytesIO(self.data), formats=FORMATS)
        if image.mode[0] == "I":  # Pillow would clip 16 bits. Of colours, it keeps the high byte.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode == "P":
            image = image.convert("RGBA")  # or a transparent colour would cause a warning
        pixels = np.array(image.convert("RGB" if self.channels == 3 else "L"))
        return pixels.reshape(*pixels.shape[:2], self.channels)


def _orientation(image: Any) -> Any:
    try:
        return image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, OSError):  # viewers show such an image as it is stored
        return None


def _undecodable(error: Exception) -> Exception:
    if not is_damage(error):
        return error
    if isinstance(error, Image.UnidentifiedImageError):
        reason = "it is no JPEG, PNG, WebP, BMP, GIF, TIFF or PPM, or its header is damaged"
    elif isinstance(error, Image.DecompressionBombError):
        reason = f"it has more pixels than the limit of {MOST_PIXELS:,}"
    else:
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    return Undecodable(f"can't be decoded: {reason}. Replace it, or skip such with on_error.")


def as_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    """`pixels` have one channel or three."""
    if pixels.shape[2] == 1:
        return simplejpeg.encode_jpeg(pixels, quality, "GRAY", "Gray")
    return simplejpeg.encode_jpeg(pixels, quality, "RGB", "420")
