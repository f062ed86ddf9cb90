"""A DICOM X-ray as a viewer shows it, also where its device has bent the standard."""

import io
import math
import threading
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import Image

from tfpipe.chexnet import grey_levels
from tfpipe.errors import import_extra

_PLUGIN = "tfpipe"
_CODECS = {
    **dict.fromkeys(("50", "51", "57", "70"), "jpeg8"),  # also 12-bit and lossless JPEG
    **dict.fromkeys(("80", "81"), "jpegls"),
    **dict.fromkeys(("90", "91", "201", "202", "203"), "jpeg2k"),
}
_SYNTAXES = {f"1.2.840.10008.1.2.4.{number}": codec for number, codec in _CODECS.items()}
_BASELINE_JPEG = "1.2.840.10008.1.2.4.50"
_PIXEL_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)  # of floats, doubles and whole numbers
_VOI_TAGS = ("WindowCenter", "WindowWidth", "VOILUTSequence")
_adding = threading.Lock()


def as_shown(file: IO[bytes], size: int) -> np.ndarray:
    """uint8 pixels after the modality and VOI transforms, with bone bright.

    A large image is shrunk, but not below `size`.
    """
    header = _read(file)
    if not _is_monochrome(header):
        colour = _colour_values(header)
        brightness = grey_levels.brightness(colour)
        if colour.dtype != np.uint8:
            return grey_levels.stretched(brightness, size)
        return grey_levels.scaled(brightness, 0, 255)

    values = _grey_values(header, size)
    # An image that has both tags is inverted only once.
    is_inverse = _word(header, "PresentationLUTShape") == "INVERSE"
    inverted = header.PhotometricInterpretation == "MONOCHROME1" or is_inverse
    if values.dtype == np.uint8 and not inverted and _is_shown_as_stored(header):
        return values
    used = _used_range(values, header.get("PixelPaddingValue"))
    values = grey_levels.shrunk(values, size)

    def shown(stored: np.ndarray) -> np.ndarray:
        return _shown(stored, used, header) ^ np.uint8(255 * inverted)

    picture = grey_levels.mapped(values, shown)
    if picture.min() == picture.max() and used[0] < used[1]:  # the window misses the image
        _delete(header, *_VOI_TAGS)
        return grey_levels.mapped(values, shown)
    return picture


def colours(file: IO[bytes]) -> np.ndarray | None:
    """`(height, width, 3)` red, green and blue, or None for a monochrome image."""
    header = _read(file)
    if _is_monochrome(header):
        return None
    return _colour_values(header)[..., :3]


def _read(file: IO[bytes]) -> Any:
    """The file's tags, each in the form that the standard asks for, or else absent."""
    tags_read = [0]

    def is_past_the_pixels(tag: int, *_: object) -> bool:
        """Archives leave any bytes there."""
        tags_read.append(tag)
        return tags_read[-2] in _PIXEL_TAGS and tag != tags_read[-2]

    reader = import_extra("pydicom.filereader", "dicom")
    header = reader.read_partial(file, is_past_the_pixels, force=True)
    if not any(tag in header for tag in _PIXEL_TAGS):
        raise ValueError("it is cut short, or holds no image")
    _tidy_pixel_format(header)
    _tidy_transforms(header)
    return header


def _tidy_pixel_format(header: Any) -> None:
    for name in ("Rows", "Columns", "BitsAllocated", "PhotometricInterpretation"):
        if not header.get(name):
            raise ValueError(f"it lacks the tag {name}")
    frames = _first_number(header, "NumberOfFrames", 1)
    if frames > 1:
        raise ValueError(f"it has {frames:g} frames, and an X-ray has one")
    _delete(header, "NumberOfFrames")
    if header.Rows * header.Columns > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
        raise ValueError(f"{header.Rows:,} × {header.Columns:,} pixels are too many")

    kind = _word(header, "PhotometricInterpretation")
    if kind.startswith("MONOCHROME"):
        header.PhotometricInterpretation = kind
        header.SamplesPerPixel = header.get("SamplesPerPixel") or 1
    header.BitsStored = header.get("BitsStored") or header.BitsAllocated
    header.PixelRepresentation = header.get("PixelRepresentation") or 0
    if "TransferSyntaxUID" not in header.file_meta:
        implicit, little = header.original_encoding
        uid = import_extra("pydicom.uid", "dicom")
        if little:
            explicit = uid.ExplicitVRLittleEndian
        else:
            explicit = uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit


def _tidy_transforms(header: Any) -> None:
    for name in ("ModalityLUTSequence", "VOILUTSequence"):
        items = header.get(name)
        if not (items and items[0].get("LUTDescriptor") and items[0].get("LUTData")):
            _delete(header, name)

    slope = _first_number(header, "RescaleSlope", 1) or 1  # 0 stands for none
    intercept = _first_number(header, "RescaleIntercept", 0)
    _delete(header, "RescaleSlope", "RescaleIntercept")
    header.RescaleSlope = slope
    header.RescaleIntercept = intercept

    function = _word(header, "VOILUTFunction")
    if function not in ("LINEAR_EXACT", "SIGMOID"):
        function = "LINEAR"
    narrowest = 1 if function == "LINEAR" else 0  # which devices write when there is no window
    pairs = zip(_numbers(header, "WindowCenter"), _numbers(header, "WindowWidth"), strict=False)
    windows = [pair for pair in pairs if math.isfinite(sum(pair)) and pair[1] > narrowest]
    _delete(header, "WindowCenter", "WindowWidth", "VOILUTFunction")
    if windows:
        header.WindowCenter, header.WindowWidth = windows[0]
        header.VOILUTFunction = function


def _numbers(header: Any, name: str) -> list[float]:
    """A tag's values, with NaN for any that is no number. Some have a decimal comma."""
    if name not in header:
        return []
    text = header.get_item(name).value or b""
    if isinstance(text, bytes):
        cells = text.decode("latin-1").split("\\")
    else:  # pydicom has parsed it already
        cells = list(map(str, np.ravel(text)))
    numbers = [math.nan] * len(cells)
    for place, cell in enumerate(cells):
        with suppress(ValueError):
            numbers[place] = float(cell.strip("\0 ").replace(",", "."))
    return numbers


def _first_number(header: Any, name: str, default: float) -> float:
    return next(filter(math.isfinite, _numbers(header, name)), default)


def _word(header: Any, name: str) -> str:
    return str(header.get(name) or "").upper().replace(" ", "")


def _delete(header: Any, *names: str) -> None:
    for name in names:
        if name in header:
            delattr(header, name)


def _is_monochrome(header: Any) -> bool:
    return header.PhotometricInterpretation.startswith("MONOCHROME")


def _colour_values(header: Any) -> np.ndarray:
    values = _decoded(header)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return import_extra("pydicom.pixels", "dicom").apply_color_lut(values, header)
    return values


def _grey_values(header: Any, size: int) -> np.ndarray:
    syntax = header.file_meta.TransferSyntaxUID
    if syntax == _BASELINE_JPEG:
        encapsulation = import_extra("pydicom.encaps", "dicom")
        frame = encapsulation.get_frame(header.PixelData, 0, number_of_frames=1)
        # Pillow can decode it at a smaller scale, unless it has 12 bits after all.
        with suppress(Image.UnidentifiedImageError):
            image = Image.open(io.BytesIO(frame), formats=["JPEG"])
            image.draft("L", (size, size))
            return np.asarray(image.convert("L"))

    bits = header.BitsStored
    spare_bits = (header.get("HighBit") or 0) + 1 - bits
    if spare_bits > 0 and syntax not in _SYNTAXES:  # pydicom always takes the lowest bits
        header.BitsStored = header.BitsAllocated
        words = _decoded(header)
        header.BitsStored = bits
        if int(words.max()) - int(words.min()) >= 2**bits:
            return words >> spare_bits
    return _decoded(header)


def _decoded(header: Any) -> np.ndarray:
    pixels = import_extra("pydicom.pixels", "dicom")
    syntax = header.file_meta.TransferSyntaxUID
    is_plain_jpeg = syntax == _BASELINE_JPEG and not _is_monochrome(header)
    if syntax not in _SYNTAXES or is_plain_jpeg:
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


def _is_shown_as_stored(header: Any) -> bool:
    rescaled = header.RescaleSlope < 0 or "ModalityLUTSequence" in header
    has_voi = any(name in header for name in _VOI_TAGS)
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
    if _is_shown_as_stored(header):
        return stored.astype(np.uint8)
    values = _after_modality(stored, header)
    if "VOILUTSequence" in header:
        entries, table = _looked_up(values, header, "VOILUTSequence")
        return grey_levels.scaled(entries, table.min(), table.max())
    if "WindowWidth" in header:
        apply_window = import_extra("pydicom.pixels", "dicom").apply_windowing
        with np.errstate(over="ignore"):
            ends = apply_window(np.array([-np.inf, np.inf]), header)
            return grey_levels.scaled(apply_window(values, header), *ends)
    inside = values[(stored >= used[0]) & (stored <= used[1])]
    inside = np.append(inside, _after_modality(used, header))
    return grey_levels.scaled(values, inside.min(), inside.max())


def _after_modality(stored: np.ndarray, header: Any) -> np.ndarray:
    if "ModalityLUTSequence" in header:
        return _looked_up(stored, header, "ModalityLUTSequence")[0]
    return stored.astype(np.float64) * header.RescaleSlope + header.RescaleIntercept


def _looked_up(values: np.ndarray, header: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The values' entries in a lookup table, and the whole table.

    pydicom's own lookups overflow in a long table of 8-bit entries, and refuse 12-bit ones.
    """
    item = header[name][0]
    count, first, _ = item.LUTDescriptor
    count = count or 2**16
    table = item.LUTData
    if isinstance(table, bytes):
        words = "<u2" if header.original_encoding[1] else ">u2"
        has_bytes = count <= len(table) < 2 * count
        table = np.frombuffer(table, np.uint8 if has_bytes else words)[:count]
    table = np.ravel(table)
    places = np.clip(np.rint(values).astype(np.int64) - first, 0, len(table) - 1)
    return table[places], table
