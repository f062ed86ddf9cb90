import json
import shutil
from pathlib import Path

import imagecodecs
import keras
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from PIL import Image
from pydicom import uid

from tests.chexnet.drawn import write_dicom
from tests.support import ROOT, shared
from tfpipe import DataError, chexnet
from tfpipe.chexnet.images import list_images, read_grey

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def ramp(bits):
    return np.rint(GREY / 255 * (2**bits - 1)).astype(np.uint16 if bits > 8 else np.uint8)


def distance(path, expected=GREY):
    return np.abs(read_grey(path, len(expected)) - np.asarray(expected, float)).max()


@pytest.mark.parametrize("bits", [9, 10, 12, 14, 16])
def test_deep_images_keep_their_contrast(tmp_path, bits):
    deep = ramp(bits)
    Image.fromarray(deep).save(tmp_path / "grey.png")
    Image.fromarray(deep).save(tmp_path / "grey.jp2")
    for name, channels in (("rgb", 3), ("alpha", 2)):
        (tmp_path / f"{name}.png").write_bytes(imagecodecs.png_encode(np.dstack([deep] * channels)))
    tifffile.imwrite(tmp_path / "rgb.tif", np.dstack([deep] * 3), photometric="rgb")
    tifffile.imwrite(
        tmp_path / "planes.tif", np.stack([deep] * 3), photometric="rgb", planarconfig="separate"
    )
    tifffile.imwrite(tmp_path / "white.tif", deep.max() - deep, photometric="miniswhite")
    tifffile.imwrite(tmp_path / "big-endian.tif", deep, byteorder=">")
    tifffile.imwrite(tmp_path / "signed.tif", (deep // 2 - 1000.0).astype(np.int16))
    tifffile.imwrite(tmp_path / "float.tif", deep / np.float32(2**bits))
    write_dicom(tmp_path / "wide.dcm", deep, 16)
    assert {p.name: distance(p) for p in tmp_path.iterdir() if distance(p) > 1} == {}


@pytest.mark.parametrize(
    ("syntax", "bits"),
    [
        *((None, bits) for bits in (8, 12, 16)),
        (uid.JPEGBaseline8Bit, 8),
        (uid.JPEGExtended12Bit, 12),
        *((s, b) for s in (uid.JPEGLosslessSV1, uid.JPEGLSLossless) for b in (8, 12)),
        *((uid.JPEG2000Lossless, bits) for bits in (8, 12, 16)),
    ],
)
def test_bone_is_bright_in_every_encoding(tmp_path, syntax, bits):
    inverted = 2**bits - 1 - ramp(bits)
    assert distance(write_dicom(tmp_path / "2", ramp(bits), bits, syntax=syntax)) <= 1
    assert distance(write_dicom(tmp_path / "1", inverted, bits, "MONOCHROME1", syntax)) <= 1
    both = write_dicom(
        tmp_path / "3", inverted, bits, "MONOCHROME1", PresentationLUTShape="INVERSE"
    )
    assert distance(both) <= 1


def lookup(values, first, bits, packed=None):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [len(values), first, bits])
    if packed:
        item.add_new("LUTData", "OW", values.astype(packed).tobytes())
    else:
        item.add_new("LUTData", "US", [int(value) for value in values])
    return [item]


def window(values, centre, width):
    """DICOM PS3.3, C.11.2.1.2."""
    return 255 * np.clip((values - (centre - 0.5)) / (width - 1) + 0.5, 0, 1)


DEEP, SQUARES = ramp(12).astype(float), np.rint(np.linspace(0, 1, 4096) ** 2 * 4095)
RESCALED = {"RescaleSlope": 2, "RescaleIntercept": -1000}


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"WindowCenter": [1000, 5], "WindowWidth": [800, 9]}, window(DEEP, 1000, 800)),
        ({"WindowCenter": 2048, "WindowWidth": 20000}, window(DEEP, 2048, 20000)),
        ({"WindowCenter": 0, "WindowWidth": 0}, GREY),
        ({"WindowCenter": None, "WindowWidth": None, "RescaleSlope": None}, GREY),
        ({**RESCALED, "WindowCenter": 900, "WindowWidth": 999}, window(2 * DEEP - 1000, 900, 999)),
        ({**RESCALED, "RescaleSlope": -1}, 255 - GREY),
        (
            {**RESCALED, "RescaleSlope": -1, "WindowCenter": -3000, "WindowWidth": 999},
            window(-DEEP - 1000, -3000, 999),
        ),
        (
            {"WindowCenter": 2000, "WindowWidth": 1500, "VOILUTFunction": "SIGMOID"},
            255 / (1 + np.exp(-4 * (DEEP - 2000) / 1500)),
        ),
        ({"VOILUTSequence": lookup(SQUARES, 0, 16)}, 255 * (DEEP / 4095) ** 2),
        ({"VOILUTSequence": lookup(np.arange(1024) // 4, 500, 8)}, window(DEEP, 1012, 1024)),
        ({"VOILUTSequence": lookup(SQUARES, 0, 12, "<u2")}, 255 * (DEEP / 4095) ** 2),
        ({"VOILUTSequence": lookup(np.arange(512) // 2, 0, 8, "u1")}, window(DEEP, 256, 512)),
        ({"ModalityLUTSequence": lookup(SQUARES, 0, 16)}, 255 * (DEEP / 4095) ** 2),
    ],
)
def test_the_modality_and_voi_transforms(tmp_path, tags, expected):
    assert distance(write_dicom(tmp_path / "a", ramp(12), **tags), expected) <= 1
    assert (
        distance(write_dicom(tmp_path / "b", ramp(12), 12, "MONOCHROME1", **tags), 255 - expected)
        <= 1
    )


def test_padding_takes_no_contrast(tmp_path):
    pixels = ramp(10).astype(np.int16)
    pixels[3, 3], expected = -30000, np.where(GREY[3, 3] == GREY, 0, GREY)
    header = pydicom.dcmread(write_dicom(tmp_path / "a", pixels, 16))
    header.add_new("PixelPaddingValue", "SS", -30000)
    header.save_as(tmp_path / "a")
    assert distance(tmp_path / "a", expected) <= 1


@pytest.mark.parametrize("name", ["RG3_J2KI", "RG3_J2KR"])
def test_a_real_radiograph_against_gdcm(name):
    path = shared(f"cxr/dicom/{name}.dcm")
    stored = 1023 - SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))[0].astype(float)
    assert distance(path, 255 - window(stored, 550, 1024)) <= 1  # ITK has inverted it


def test_other_writers_files():
    for name in ("RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"):
        plain = read_grey(SAMPLES / "MR_small.dcm", 64)
        assert distance(SAMPLES / f"MR_small_{name}.dcm", plain) == 0 and plain.std() > 30
    for name in ("jpeg_gdcm", "jls_lossy_line", "jls_lossy_sample", "rle_16bit", "jpeg_dcmtk"):
        plain, ours = (read_grey(SAMPLES / f"SC_rgb_{n}.dcm", 100) for n in ("rle", name))
        assert np.abs(plain - ours.astype(int)).mean() < 2, name
    theirs = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(SAMPLES / "JPGExtended.dcm"))[0]
    expected = Image.fromarray(np.rint(255 * (theirs / theirs.max())).astype(np.uint8))
    assert distance(SAMPLES / "JPGExtended.dcm", np.asarray(expected.resize((512, 512)))) <= 2


def test_a_file_without_a_preamble(tmp_path):
    header = pydicom.dcmread(write_dicom(tmp_path / "a", ramp(12)))
    header.preamble, header.file_meta = None, pydicom.dataset.FileMetaDataset()
    header.save_as(tmp_path / "old")
    assert distance(tmp_path / "old") <= 1


@pytest.mark.filterwarnings("ignore")
def test_what_is_no_x_ray_is_refused(tmp_path):
    for syntax in (None, uid.JPEGBaseline8Bit, uid.JPEGLosslessSV1, uid.JPEG2000Lossless):
        path = write_dicom(tmp_path / f"cut-{syntax}", GREY, 8, syntax=syntax)
        path.write_bytes(path.read_bytes()[:-30])
    write_dicom(tmp_path / "frames", np.stack([GREY, GREY]), 8)
    tifffile.imwrite(tmp_path / "nan.tif", np.float32([[0, np.nan]]))
    for name in ("pages.tif", "animated.png"):
        Image.fromarray(GREY).save(
            tmp_path / name, save_all=True, append_images=[Image.fromarray(~GREY)]
        )
    shutil.copy(SAMPLES / "rtplan.dcm", tmp_path)
    for path in tmp_path.iterdir():
        with pytest.raises(DataError, match=f"{path.name} is unreadable"):
            read_grey(path, 8)


def test_a_thumbnail_is_no_second_frame(tmp_path):
    small = Image.fromarray(GREY[:4, :4])
    Image.fromarray(GREY).save(tmp_path / "a.tif", save_all=True, append_images=[small])
    assert distance(tmp_path / "a.tif") == 0


def test_a_large_jpeg_is_decoded_smaller(tmp_path):
    large = Image.open(sorted(shared("cxr/images").iterdir())[0]).resize((2544, 3056))
    large.save(tmp_path / "a.jpg", quality=95)
    whole = np.asarray(Image.open(tmp_path / "a.jpg").resize((256, 256)))
    assert (read_grey(tmp_path / "a.jpg", 256, preparation=1) == whole).all()
    assert 0 < np.abs(read_grey(tmp_path / "a.jpg", 256) - whole.astype(int)).mean() < 1


@pytest.mark.parametrize("name", ["deep.png", "deep.dcm", "windowed.dcm", "jpeg.dcm"])
def test_a_large_image_is_shrunk_to_the_same_picture(tmp_path, name):
    large = Image.open(sorted(shared("cxr/images").iterdir())[0]).resize((1301, 1603))
    grey, path = np.array(large), tmp_path / name
    grey[0, :2] = 0, 255
    deep = np.rint(grey / 255 * 4095).astype(np.uint16)
    if name == "deep.png":
        Image.fromarray(deep).save(path)
    elif name == "jpeg.dcm":
        write_dicom(path, ~grey, 8, "MONOCHROME1", uid.JPEGBaseline8Bit)
    else:
        write_dicom(
            path, deep, **{"WindowCenter": 2048, "WindowWidth": 4096} if "w" in name else {}
        )
    assert np.abs(read_grey(path, 128) - np.asarray(large.resize((128, 128)), int)).mean() < 2


def test_predict_prepares_images_as_the_run_was_trained(trained, tmp_path):
    (folder := tmp_path / "new").mkdir()
    Image.fromarray(ramp(12)).save(folder / "a.png")
    write_dicom(folder / "b", 4095 - ramp(12), 12, "MONOCHROME1")
    (folder / "notes.txt").write_text("not an image")
    shutil.copy(SAMPLES / "dicomdirtests/DICOMDIR", folder)
    assert [path.name for path in list_images(folder)] == ["a.png", "b"]
    dim = np.rint(ramp(12) / 257).astype(np.uint8)
    for run, expected in ((trained, [GREY, GREY]), (ROOT / "tests/stored/v1/run", [dim, GREY])):
        size = json.loads((run / "run.json").read_text())["size"]
        pixels = np.stack([Image.fromarray(one).resize((size, size)) for one in expected])
        scores = keras.saving.load_model(run / "model.keras")(pixels[..., None])
        np.testing.assert_allclose(chexnet.predict(run, folder), scores, atol=1e-6)
