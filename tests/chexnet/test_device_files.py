"""DICOM files that bend the standard as devices do. Each must give the clean file's picture."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import encapsulate
from pydicom.tag import Tag

from tests.chexnet.drawn import write_dicom
from tests.chexnet.test_images import DEEP, GREY, SQUARES, distance, lookup, ramp, window
from tfpipe import DataError

pytestmark = pytest.mark.filterwarnings("ignore")

WINDOW = {"WindowCenter": b"1000", "WindowWidth": b"800 "}
WINDOWED = window(DEEP, 1000, 800)


def with_bytes(path, **tags):
    """Sets the tags' bytes, past pydicom's checks. None deletes a tag."""
    header = pydicom.dcmread(path)
    for name, value in tags.items():
        tag = Tag(name)
        if value is None:
            del header[tag]
        else:
            kind = pydicom.datadict.dictionary_VR(tag)[:2]
            header[tag] = RawDataElement(tag, kind, len(value), value, 0, False, True)
    header.save_as(path)
    return path


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"WindowCenter": b"1000,0", "WindowWidth": b"800,0 "}, WINDOWED),
        ({"WindowCenter": b"1000\\ ", "WindowWidth": b"800\\"}, WINDOWED),
        ({"WindowCenter": b"\\1000 ", "WindowWidth": b"\\800"}, WINDOWED),
        ({"WindowCenter": b"0\\1000", "WindowWidth": b"0\\800 "}, WINDOWED),
        ({"WindowCenter": b"1000\0\0", "WindowWidth": b"800\0"}, WINDOWED),
        ({"WindowCenter": b"1000.000000000000000", "WindowWidth": b"8.0E+002"}, WINDOWED),
        ({"WindowCenter": b"NaN ", "WindowWidth": b"NaN "}, GREY),
        ({"WindowCenter": b"n/a ", "WindowWidth": b"  "}, GREY),
        ({"WindowCenter": b"\\ ", "WindowWidth": b"\\ "}, GREY),
        ({"WindowCenter": b"1000", "WindowWidth": b"-1"}, GREY),
        ({"WindowCenter": b"0.5 ", "WindowWidth": b"0.5 "}, GREY),
        ({"WindowCenter": b"0 ", "WindowWidth": b"1 "}, GREY),
        ({"WindowCenter": b"30000 ", "WindowWidth": b"9000"}, GREY),
        (WINDOW | {"VOILUTFunction": b""}, WINDOWED),
        (WINDOW | {"VOILUTFunction": b"linear"}, WINDOWED),
        (WINDOW | {"VOILUTFunction": b"NORMAL"}, WINDOWED),
        (WINDOW | {"RescaleSlope": b"0 ", "RescaleIntercept": b"0 "}, WINDOWED),
        (WINDOW | {"RescaleSlope": b"1,0 ", "RescaleIntercept": b"0,0 "}, WINDOWED),
        (WINDOW | {"RescaleSlope": b"1\\1 ", "RescaleIntercept": b"0\\0 "}, WINDOWED),
        (WINDOW | {"RescaleSlope": b"2 "}, window(2 * DEEP, 1000, 800)),
        (WINDOW | {"RescaleIntercept": b"-500"}, window(DEEP - 500, 1000, 800)),
        ({"RescaleSlope": b"0 ", "RescaleIntercept": b"0 "}, GREY),
        ({"NumberOfFrames": b""}, GREY),
        ({"NumberOfFrames": b"0 "}, GREY),
        ({"NumberOfFrames": b"1A"}, GREY),
        ({"PhotometricInterpretation": b"Monochrome1 "}, 255 - GREY),
        ({"PhotometricInterpretation": b"MONOCHROME 2"}, GREY),
        ({"PhotometricInterpretation": b"MONOCHROME2\0"}, GREY),
        ({"PresentationLUTShape": b"inverse "}, 255 - GREY),
        ({"SamplesPerPixel": None}, GREY),
        ({"PixelRepresentation": None}, GREY),
        ({"BitsStored": None, "HighBit": None}, GREY),
        ({"BitsStored": b"", "HighBit": b""}, GREY),
        ({"PlanarConfiguration": b""}, GREY),
        ({"PixelPaddingValue": b""}, GREY),
        ({"SpecificCharacterSet": b"ISO IR 100", "PatientName": b"M\xfcller"}, GREY),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_tags(tmp_path, tags, expected):
    assert distance(with_bytes(write_dicom(tmp_path / "a", ramp(12)), **tags), expected) <= 1


def without_data(items):
    del items[0].LUTData
    return items


def miscounted(items):
    items[0].LUTDescriptor = [0, 0, 16]
    return items


@pytest.mark.parametrize("name", ["VOILUTSequence", "ModalityLUTSequence"])
@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (list, GREY),
        (lambda: [pydicom.Dataset()], GREY),
        (lambda: without_data(lookup(SQUARES, 0, 16)), GREY),
        (lambda: lookup(SQUARES, 0, 12, "<u2"), 255 * (DEEP / 4095) ** 2),
        (lambda: lookup(np.arange(4096) // 16, 0, 8), GREY),
        (lambda: miscounted(lookup(SQUARES, 0, 16, "<u2")), 255 * (DEEP / 4095) ** 2),
    ],
)
def test_lookup_tables(tmp_path, name, items, expected):
    assert distance(write_dicom(tmp_path / "a", ramp(12), **{name: items()}), expected) <= 1


def test_a_window_after_a_modality_table(tmp_path):
    tags = {"ModalityLUTSequence": lookup(SQUARES, 0, 12, "<u2")}
    path = with_bytes(write_dicom(tmp_path / "a", ramp(12), **tags), **WINDOW)
    assert distance(path, window(SQUARES[ramp(12)], 1000, 800)) <= 1


def with_pixels(path, data, syntax=None):
    header = pydicom.dcmread(path)
    header.PixelData = data
    if syntax:
        header.file_meta.TransferSyntaxUID = syntax
        header["PixelData"].VR = "OB"
    header.save_as(path)
    return path


def test_unused_bits_and_bytes(tmp_path):
    path = write_dicom(tmp_path / "a", ramp(12))
    overlay = np.where(GREY % 7 == 0, 0x8000, 0).astype(np.uint16)
    assert distance(with_pixels(path, (ramp(12) | overlay).tobytes())) <= 1
    for padding in (2, 100, 512):
        assert distance(with_pixels(path, ramp(12).tobytes() + bytes(padding))) <= 1
    clean = path.read_bytes()
    for tail in (bytes(3), bytes(200), b"\xff" * 64, b"written by the archive\r\n"):
        path.write_bytes(clean + tail)
        assert distance(path) <= 1
    path.write_bytes(clean[132:])  # without the preamble, but with the file's own tags
    assert distance(path) <= 1


def test_bits_at_the_top_of_the_word(tmp_path):
    path = with_pixels(write_dicom(tmp_path / "a", ramp(12)), (ramp(12) << 4).tobytes())
    assert distance(with_bytes(path, HighBit=b"\x0f\0", **WINDOW), WINDOWED) <= 1
    # Other devices write that HighBit, and store the bits as usual.
    assert distance(with_pixels(path, ramp(12).tobytes()), WINDOWED) <= 1


ENCODED = {
    "12 bits as baseline": (
        uid.JPEGBaseline8Bit,
        12,
        imagecodecs.jpeg8_encode(ramp(12), 100, bitspersample=12),
    ),
    "8 bits as extended": (uid.JPEGExtended12Bit, 8, imagecodecs.jpeg8_encode(GREY, 100)),
    "8 bits in words": (uid.JPEGLosslessSV1, 12, imagecodecs.ljpeg_encode(GREY)),
    "baseline in words": (uid.JPEGBaseline8Bit, 12, imagecodecs.jpeg8_encode(GREY, 100)),
    "grey as colour": (
        uid.JPEGBaseline8Bit,
        8,
        imagecodecs.jpeg8_encode(np.dstack([GREY] * 3), 100),
    ),
    "16 bits for 12": (uid.JPEGLossless, 12, imagecodecs.ljpeg_encode(ramp(12), bitspersample=16)),
    "with a JP2 box": (
        uid.JPEG2000Lossless,
        12,
        imagecodecs.jpeg2k_encode(ramp(12), codecformat="jp2", reversible=True),
    ),
    "JPEG 2000 of 16 bits": (
        uid.JPEG2000,
        12,
        imagecodecs.jpeg2k_encode(ramp(12), codecformat="j2k", reversible=True),
    ),
    "JPEG-LS of 16 bits": (uid.JPEGLSLossless, 12, imagecodecs.jpegls_encode(ramp(12))),
}


@pytest.mark.parametrize("name", ENCODED)
@pytest.mark.parametrize("fragments", [1, 3])
def test_compressed_pixels(tmp_path, name, fragments):
    syntax, bits, data = ENCODED[name]
    path = write_dicom(tmp_path / "a", ramp(bits), bits)
    frame = encapsulate([bytes(data)], fragments, has_bot=fragments == 1)
    assert distance(with_pixels(path, frame, syntax)) <= 1


def test_a_deflated_file(tmp_path):
    header = pydicom.dcmread(write_dicom(tmp_path / "a", ramp(12)))
    header.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    header.save_as(tmp_path / "a")
    assert distance(tmp_path / "a") <= 1


@pytest.mark.parametrize("name", ["PhotometricInterpretation", "Rows"])
def test_a_tag_that_cannot_be_guessed_is_named(tmp_path, name):
    with pytest.raises(DataError, match=f"lacks the tag {name}"):
        distance(with_bytes(write_dicom(tmp_path / "a", ramp(12)), **{name: None}))
