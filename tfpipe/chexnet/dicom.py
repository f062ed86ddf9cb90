"""Reads a DICOM radiograph as a viewer shows it. Only pixels are returned, and no tags."""

import io
import threading
from typing import IO, Any

import numpy as np
from PIL import Image

from tfpipe.chexnet import levels
from tfpipe.errors import import_extra

PREAMBLE = 132
_PLUGIN = "tfpipe"
_CODECS = {
    **dict.fromkeys(("51", "57", "70"), "jpeg8"),  # 12-bit and lossless JPEG
    **dict.fromkeys(("80", "81"), "jpegls"),
    **dict.fromkeys(("90", "91", "201", "202", "203"), "jpeg2k"),
}
_SYNTAXES = {f"1.2.840.10008.1.2.4.{number}": codec for number, codec in _CODECS.items()}
_BASELINE_JPEG = "1.2.840.10008.1.2.4.50"
_adding = threading.Lock()


def is_dicom(start: bytes) -> bool:
    """`start` is a file's first `PREAMBLE` bytes."""
    return start[128:] == b"DICM"


def read(file: IO[bytes], size: int) -> np.ndarray:
    """uint8 pixels after the modality and VOI transforms, with bone bright.

    A large image is shrunk, but not below `size`.
    """
    header = import_extra("pydicom", "dicom").dcmread(file, force=True)
    values = _stored_values(header, size)
    kind = header.PhotometricInterpretation
    if not kind.startswith("MONOCHROME"):
        pixels = import_extra("pydicom.pixels", "dicom")
        colour = pixels.apply_color_lut(values, header) if kind == "PALETTE COLOR" else values
        brightness = levels.grey(colour)
        is_deep = colour.dtype != np.uint8
        return levels.stretched(brightness, size) if is_deep else levels.scaled(brightness, 0, 255)
    # An image that has both tags is inverted only once.
    inverted = kind == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    if values.dtype == np.uint8 and not inverted and _is_shown_as_stored(header):
        return values
    used = _used_range(values, header.get("PixelPaddingValue"))

    def shown(stored: np.ndarray) -> np.ndarray:
        return _shown(stored, used, header) ^ np.uint8(255 * inverted)

    return levels.mapped(levels.shrunk(values, size), shown)


def _stored_values(header: Any, size: int) -> np.ndarray:
    if not any(name in header for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError("it is cut short, or holds no image")
    if int(header.get("NumberOfFrames") or 1) > 1:
        raise ValueError(f"it has {header.NumberOfFrames} frames, and an X-ray has one")
    if header.Rows * header.Columns > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
        raise ValueError(f"{header.Rows:,} × {header.Columns:,} pixels are too many")
    if "TransferSyntaxUID" not in header.file_meta:
        implicit, little = header.original_encoding
        ending = "" if implicit else ".1" if little else ".2"
        header.file_meta.TransferSyntaxUID = f"1.2.840.10008.1.2{ending}"
    pixels, syntax = import_extra("pydicom.pixels", "dicom"), header.file_meta.TransferSyntaxUID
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
        if _PLUGIN not in (decoder := pixels.get_decoder(syntax)).available_plugins:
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
        return levels.scaled(table[places], table.min(), table.max())
    if _has_window(header):
        with np.errstate(over="ignore"):
            ends = pixels.apply_windowing(np.array([-np.inf, np.inf]), header)
            return levels.scaled(pixels.apply_windowing(values, header), *ends)
    inside = values[(stored >= used[0]) & (stored <= used[1])]
    inside = np.append(inside, pixels.apply_modality_lut(used, header))
    return levels.scaled(values, inside.min(), inside.max())


def _voi_table(header: Any) -> tuple[int, np.ndarray]:
    """The first input value of the VOI lookup table, and the table's entries."""
    item = header.VOILUTSequence[0]
    (count, first, _), data = item.LUTDescriptor, item.LUTData
    if not isinstance(data, bytes):
        return first, np.ravel(data)
    words = "<u2" if header.original_encoding[1] else ">u2"
    count = count or 2**16
    return first, np.frombuffer(data, words if len(data) >= 2 * count else np.uint8, count)
