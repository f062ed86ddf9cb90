"""Encoded images, against Pillow."""

import io
import pickle
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from tests.images.common import by_pillow, encoded
from tests.support import shared
from tests.transforms.common import changed, distance, scene
from tfpipe import DataError
from tfpipe import transforms as T
from tfpipe.imaging import photos
from tfpipe.imaging.photos import EncodedImage
from tfpipe.transforms.resampling import resized

PIXELS = scene((37, 53, 3))
IMAGE = Image.fromarray(PIXELS)
FILES = {
    "jpeg": encoded(IMAGE),
    "4:4:4": encoded(IMAGE, subsampling=0),
    "progressive": encoded(IMAGE, progressive=True),
    "restarts": encoded(IMAGE, restart_marker_rows=1),
    "grey jpeg": encoded(IMAGE.convert("L")),
    "cmyk": encoded(IMAGE.convert("CMYK")),
    "mpo": encoded(IMAGE, "mpo", save_all=True, append_images=[IMAGE.rotate(90)]),
    "png": encoded(IMAGE, "png"),
    "grey png": encoded(IMAGE.convert("L"), "png"),
    "bits": encoded(IMAGE.convert("1"), "png"),
    "palette": encoded(IMAGE.quantize(32), "png", transparency=bytes(range(32))),
    "alpha": encoded(np.dstack([PIXELS, PIXELS[..., :1]]), "png"),
    "grey and alpha": encoded(IMAGE.convert("LA"), "png"),
    "webp": encoded(IMAGE, "webp"),
    "lossless webp": encoded(IMAGE, "webp", lossless=True),
    **{name: encoded(IMAGE, name) for name in ("bmp", "gif", "tiff", "ppm")},
}


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("kind", FILES)
def test_every_kind(kind):
    for channels, mode in ((3, "RGB"), (1, "L")):
        image = pickle.loads(pickle.dumps(EncodedImage(FILES[kind], channels)))
        wanted = by_pillow(FILES[kind], mode).reshape(37, 53, channels)
        assert image.shape == wanted.shape and image[...].dtype == np.uint8
        # A JPEG's own grey was never clipped to RGB.
        assert distance(image[...], wanted) <= (1 if channels == 3 else 6)


@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits(channels):
    deep = PIXELS[..., :channels].astype(np.uint16) * 257
    data = cv2.imencode(".png", deep[..., ::-1])[1].tobytes()
    np.testing.assert_array_equal(EncodedImage(data, channels)[...], PIXELS[..., :channels])


def turned(pixels, orientation, format="jpeg"):
    exif = Image.Exif()
    exif[274] = orientation
    return encoded(pixels, format, exif=exif)


@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation(format, orientation):
    data = turned(PIXELS, orientation, format)
    wanted = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    image = EncodedImage(data, 3)
    assert image.shape == wanted.shape
    np.testing.assert_array_equal(image[...], wanted)
    np.testing.assert_array_equal(image[3:11, 2:9], wanted[3:11, 2:9])


@pytest.mark.parametrize("kind", sorted(FILES.keys() - {"mpo"}))
def test_a_file_that_is_cut_off_is_an_error(kind):
    for share in (0, 0.02, 0.3, 0.7, 0.95):
        with pytest.raises(DataError):
            EncodedImage(FILES[kind][: int(share * len(FILES[kind]))], 3)[:5, :5]


@pytest.mark.parametrize("kind", ["jpeg", "progressive", "cmyk", "png", "webp"])
def test_also_where_pillow_is_told_to_load_such(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(DataError):
        EncodedImage(FILES[kind][:-60], 3)[...]


def test_damage_inside_is_noticed_whatever_the_crop():
    random = np.random.default_rng(0)
    noticed = []
    for path in sorted(shared("photos").glob("*/*"))[::5]:
        data = bytearray(path.read_bytes())
        data[len(data) // 2 : len(data) // 2 + 200] = random.bytes(200)
        outcomes = set()
        for box in (np.s_[:8, :8], np.s_[...], np.s_[:8, :8]):
            try:
                EncodedImage(bytes(data), 3)[box]
                outcomes.add(False)
            except DataError:
                outcomes.add(True)
        (outcome,) = outcomes
        noticed.append(outcome)
    assert np.mean(noticed) > 0.8  # a JPEG has no checksum
    png = bytearray(FILES["png"])
    png[-30] ^= 1
    with pytest.raises(DataError):
        EncodedImage(bytes(png), 3)[...]


def test_what_cameras_add_is_no_damage():
    jpeg = FILES["jpeg"]
    padded = jpeg[:-2] + bytes(40) + jpeg[-2:]
    between = jpeg.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    for data in (padded, between, jpeg + b"a video \xff\xda"):
        np.testing.assert_array_equal(EncodedImage(data, 3)[...], by_pillow(jpeg))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("limit", [Image.MAX_IMAGE_PIXELS, None])
def test_the_header_shows_too_many_pixels(limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    for jpeg in (FILES["jpeg"], turned(PIXELS, 1)):
        huge = jpeg.replace(struct.pack(">BHH", 8, 37, 53), struct.pack(">BHH", 8, 20000, 20000))
        with pytest.raises(DataError, match="more pixels than the limit"):
            EncodedImage(huge, 3)


def test_what_is_no_single_photograph():
    pages = encoded(IMAGE, "tiff", save_all=True, append_images=[IMAGE])
    for data in (pages, encoded(np.float32(PIXELS[..., 0]), "tiff"), b"<html>Not found</html>"):
        with pytest.raises(DataError, match=r"several pages|is no JPEG"):
            EncodedImage(data, 3)


def test_skipping_the_rows_below_a_crop_changes_no_pixel(monkeypatch):
    heights = []
    decode = photos.simplejpeg.decode_jpeg

    def watched(*arguments, **options):
        pixels = decode(*arguments, **options)
        heights.append(len(pixels))
        return pixels

    monkeypatch.setattr(photos.simplejpeg, "decode_jpeg", watched)
    random = np.random.default_rng(0)
    real = [path.read_bytes() for path in sorted(shared("photos").glob("*/*"))]
    for data in [*real, *(FILES[kind] for kind in list(FILES)[:6])]:
        image = EncodedImage(data, 3)
        whole = image[...]
        for stop in (16, *random.integers(1, len(whole), 2)):
            np.testing.assert_array_equal(image[:stop, :], whole[:stop])
            assert heights[-1] <= stop + 4


@pytest.mark.parametrize("orientation", [1, 2, 3, 6, 7])
@pytest.mark.parametrize("side", [20, 45, 90])
def test_a_large_photograph_is_decoded_smaller_and_stays_in_place(orientation, side):
    large = cv2.resize(scene((24, 30, 3)), (505, 403), interpolation=cv2.INTER_CUBIC)
    image = EncodedImage(turned(large, orientation), 3)
    assert image.reduced(403 / side / 2)[1] == {20: 8, 45: 4, 90: 2}[side]
    size = side, side + 7
    wanted = changed(image[...], T.Resize(size))
    difference = np.abs(resized(image, size).astype(int) - wanted)
    assert difference.mean() < 1.2 and difference[1:-1, 1:-1].max() <= 9
