"""Converting X-rays of each format, beside decoding and resizing alone."""

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tfpipe import chexnet, tables, timing
from tfpipe.bench import measure
from tfpipe.bench.report import Report
from tfpipe.chexnet import phantoms
from tfpipe.chexnet.images import list_images, read_grey
from tfpipe.distributed.world import allowed_cores
from tfpipe.errors import import_extra
from tfpipe.parallel import threaded_map

SIZE = 256
_LARGE = (2544, 3056)
_ORIGINALS = 8


def run(work: Path, data: Path | None, quick: bool) -> Report:
    originals = list_images(data or phantoms.draw(work / "drawn", _ORIGINALS, 1024)[0])
    greys = [read_grey(path, 1024) for path in originals[: 1 if quick else _ORIGINALS]]
    rounds = 1 if quick else 3
    report = Report(
        "chexnet",
        f"{'real' if data else 'synthetic'} X-rays, saved in each format and converted to "
        f"{SIZE}² on {len(allowed_cores())} threads, {rounds} rounds",
    )
    for name, (count, write, decode) in _formats((320, 384) if quick else _LARGE).items():
        files = _files(work / "images", greys, write, 4 if quick else count)
        ways = {
            "`convert`": partial(_convert, work, files),
            "Decoding and resizing alone": partial(_decode, partial(_resized, decode), files),
        }
        rates = measure.medians(ways, rounds)
        for way, rate in rates.items():
            report.add("Images/s", way, {name: rate})
        converted, decoded = rates.values()
        report.add("Images/s", "The first ÷ the second", {name: converted / decoded})
        report.at_least(0.8, f"{name}: `convert` ÷ decoding and resizing", converted / decoded)
    return report


def _formats(
    large: tuple[int, int],
) -> dict[str, tuple[int, Callable[..., Any], Callable[[Path], Any]]]:
    """For each: enough files for a few seconds, their writer, and our decoder alone."""
    decode = import_extra("imagecodecs", "dicom").jpeg8_decode

    def png(path: Path, pixels: np.ndarray) -> None:
        Image.fromarray(pixels).save(path, "PNG")

    def jpeg(path: Path, grey: np.ndarray) -> None:
        Image.fromarray(_enlarged(grey, large, 8)).save(path, "JPEG", quality=95)

    def dicom(path: Path, grey: np.ndarray) -> None:
        _write_dicom(path, _enlarged(grey, large, 12))

    return {
        "PNG, 1024²": (300, png, _pillow),
        "JPEG, large": (200, jpeg, _pillow),
        "DICOM with lossless JPEG, large": (48, dicom, lambda path: decode(_frame(path))),
    }


def _enlarged(grey: np.ndarray, size: tuple[int, int], bits: int) -> np.ndarray:
    """At a detector's size, and with its noise, which decides how long decoding takes."""
    smooth = np.asarray(Image.fromarray(grey.astype(np.float32)).resize(size)) / 255
    noisy = np.clip(smooth + np.random.default_rng(0).normal(0, 0.004, smooth.shape), 0, 1)
    return np.rint(noisy * (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)


def _write_dicom(path: Path, pixels: np.ndarray) -> None:
    pydicom = import_extra("pydicom", "dicom")
    frame = import_extra("imagecodecs", "dicom").ljpeg_encode(pixels, bitspersample=12)
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    header.set_pixel_data(pixels, "MONOCHROME2", 12)
    header.WindowCenter = 2000
    header.WindowWidth = 3800
    header.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    header.PixelData = pydicom.encaps.encapsulate([bytes(frame)])
    header["PixelData"].VR = "OB"
    header.save_as(path, enforce_file_format=True)


def _frame(path: Path) -> bytes:
    pydicom = import_extra("pydicom", "dicom")
    return pydicom.encaps.get_frame(pydicom.dcmread(path).PixelData, 0, number_of_frames=1)


def _pillow(file: Any) -> Image.Image:
    with Image.open(file) as image:
        image.draft("L", (SIZE, SIZE))  # a JPEG is decoded at reduced scale
        image.load()
        return image


def _resized(decode: Callable[[Path], Any], path: Path) -> Image.Image:
    image = decode(path)
    return (Image.fromarray(image) if isinstance(image, np.ndarray) else image).resize((SIZE, SIZE))


def _files(
    folder: Path, greys: list[np.ndarray], write: Callable[..., Any], count: int
) -> list[Path]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    files = [folder / f"{number}" for number in range(count)]
    for path, grey in zip(files, greys, strict=False):
        write(path, grey)
    for path, original in zip(files[len(greys) :], itertools.cycle(files[: len(greys)])):
        path.hardlink_to(original)
    rows = ([path.name, path.name, 0] for path in files)
    tables.write(folder.parent / "labels.csv", [["image", "patient", "Mass"], *rows])
    return files


def _convert(work: Path, files: list[Path]) -> float:
    shutil.rmtree(work / "data", ignore_errors=True)
    given = work / "images", work / "labels.csv", work / "data"
    return len(files) / timing.timed(lambda: chexnet.convert(*given, size=SIZE))


def _decode(decode: Callable[[Path], Any], files: list[Path]) -> float:
    images = threaded_map(decode, files, len(allowed_cores()), name="decode")
    return len(files) / timing.timed(lambda: measure.drain(images))
