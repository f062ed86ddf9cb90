"""Converting X-rays of each format, reading label tables, and the bootstrap."""

import io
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
from tfpipe.chexnet import metrics, phantoms
from tfpipe.chexnet.images import list_images, read_grey
from tfpipe.chexnet.label_tables import CHEXPERT
from tfpipe.distributed.world import allowed_cores
from tfpipe.errors import import_extra
from tfpipe.parallel import threaded_map

SIZE = 256
_LARGE = (2544, 3056)
_ORIGINALS = 8
_SYNTAX = "1.2.840.10008.1.2.4."
_JPEG, _LOSSLESS, _JPEG_LS, _JPEG_2000 = (_SYNTAX + number for number in ("50", "70", "80", "90"))


def run(work: Path, data: Path | None, quick: bool) -> Report:
    originals = list_images(data or phantoms.draw(work / "drawn", _ORIGINALS, 1024)[0])
    greys = [read_grey(path, 1024) for path in originals[: 1 if quick else _ORIGINALS]]
    rounds = 1 if quick else 3
    report = Report(
        "chexnet",
        f"{'real' if data else 'synthetic'} X-rays, saved in each format and converted to "
        f"{SIZE}² on {len(allowed_cores())} threads; synthetic tables and scores; "
        f"{rounds} rounds",
    )
    for name, (count, write, decode) in _formats((320, 384) if quick else _LARGE).items():
        files = _files(work / "images", greys, write, 4 if quick else count)
        ways = {
            "`convert`": partial(_convert, work, files),
            "The decoder": partial(_decode, decode, files),
            "The decoder and a resize": partial(_decode, partial(_resized, decode), files),
        }
        rates = measure.medians(ways, rounds)
        for way, rate in rates.items():
            report.add("Images/s", way, {name: rate})
        converted, decoded, _ = rates.values()
        report.at_least(0.9, f"{name}: `convert` ÷ the decoder", converted / decoded)

    rows, images, draws = (2_000, 500, 20) if quick else (380_000, 25_000, 1_000)
    timings = {"tables": _tables(work, rows), "bootstrap": _bootstrap(images, draws)}
    joining, drawing = measure.medians(timings, rounds).values()
    report.at_most(5, f"Seconds to read and join three tables of {rows:,} images", joining)
    report.at_most(30, f"Seconds for {draws:,} bootstrap draws of {images:,} images", drawing)
    return report


def _formats(
    large: tuple[int, int],
) -> dict[str, tuple[int, Callable[..., Any], Callable[[Path], Any]]]:
    """For each: enough files for a few seconds, their writer, and our decoder alone."""
    codecs = import_extra("imagecodecs", "dicom")

    def png(path: Path, pixels: np.ndarray) -> None:
        Image.fromarray(pixels).save(path, "PNG")

    def jpeg(path: Path, grey: np.ndarray) -> None:
        Image.fromarray(_enlarged(grey, large, 8)).save(path, "JPEG", quality=95)

    def deep_dicom(syntax: str, encode: Callable[..., Any], decode: Callable[..., Any]) -> Any:
        def write(path: Path, grey: np.ndarray) -> None:
            _write_dicom(path, _enlarged(grey, large, 12), syntax, encode)

        return write, lambda path: decode(_frame(path))

    lossless = partial(codecs.ljpeg_encode, bitspersample=12)
    jpeg_2000 = partial(codecs.jpeg2k_encode, codecformat="j2k", bitspersample=12, reversible=True)
    return {
        "PNG, 1024²": (600, png, _pillow),
        "PNG, large, 12 bits": (
            48,
            lambda path, grey: png(path, _enlarged(grey, large, 12)),
            _pillow,
        ),
        "JPEG, large": (300, jpeg, _pillow),
        "DICOM, JPEG, 1024²": (
            1200,
            partial(_write_dicom, syntax=_JPEG, encode=partial(codecs.jpeg8_encode, level=75)),
            lambda path: _pillow(io.BytesIO(_frame(path))),
        ),
        "DICOM, lossless JPEG, large": (64, *deep_dicom(_LOSSLESS, lossless, codecs.jpeg8_decode)),
        "DICOM, JPEG-LS, large": (
            32,
            *deep_dicom(_JPEG_LS, codecs.jpegls_encode, codecs.jpegls_decode),
        ),
        "DICOM, JPEG 2000, large": (12, *deep_dicom(_JPEG_2000, jpeg_2000, codecs.jpeg2k_decode)),
    }


def _enlarged(grey: np.ndarray, size: tuple[int, int], bits: int) -> np.ndarray:
    """At a detector's size, and with its noise, which decides how long decoding takes."""
    smooth = np.asarray(Image.fromarray(grey.astype(np.float32)).resize(size)) / 255
    noisy = np.clip(smooth + np.random.default_rng(0).normal(0, 0.004, smooth.shape), 0, 1)
    return np.rint(noisy * (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)


def _write_dicom(path: Path, pixels: np.ndarray, syntax: str, encode: Callable[..., Any]) -> None:
    pydicom = import_extra("pydicom", "dicom")
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    header.set_pixel_data(pixels, "MONOCHROME2", 8 if pixels.itemsize == 1 else 12)
    if pixels.itemsize > 1:
        header.WindowCenter = 2000
        header.WindowWidth = 3800
    header.file_meta.TransferSyntaxUID = syntax
    header.PixelData = pydicom.encaps.encapsulate([bytes(encode(pixels))])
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


def _tables(work: Path, count: int) -> Callable[[], float]:
    """MIMIC-CXR-JPG's three, with all their columns, and as many studies for each image."""
    random = np.random.default_rng(0)
    study = 50_000_000 + random.permutation(count)[np.arange(count) * 3 // 5]
    subject = 10_000_000 + np.arange(count) * 3 // 5 // 4
    ids = {
        "dicom_id": [random.bytes(20).hex("-", 4) for _ in range(count)],
        "subject_id": subject,
        "study_id": study,
    }

    def some(*values: object) -> np.ndarray:
        return random.choice(np.array(values, object), count)

    metadata = {
        "PerformedProcedureStepDescription": some("CHEST (PORTABLE AP)", "CHEST (PA AND LAT)"),
        "ViewPosition": some("AP", "PA", "LATERAL", ""),
        "Rows": random.integers(2000, 3100, count),
        "Columns": random.integers(2000, 3100, count),
        "StudyDate": 21_100_000 + study % 33_000,
        "StudyTime": (study % 240_000 + study % 997 / 1000).round(3),
        "ProcedureCodeSequence_CodeMeaning": some("CHEST (PORTABLE AP)", "CHEST (PA AND LAT)"),
        "ViewCodeSequence_CodeMeaning": some("antero-posterior", "postero-anterior", "lateral"),
        "PatientOrientationCodeSequence_CodeMeaning": some("Erect", "Recumbent", ""),
    }
    flags = {name: some("", "", "", "1.0", "0.0", "-1.0") for name in (*CHEXPERT, "No Finding")}
    first = np.unique(study, return_index=True)[1]
    contents: dict[str, dict[str, Any]] = {
        "labels": {
            k: v[first] for k, v in {"subject_id": subject, "study_id": study, **flags}.items()
        },
        "metadata": ids | metadata,
        "split": ids | {"split": np.array(["train"] * 8 + ["validate", "test"])[subject % 10]},
    }
    paths = [work / f"{name}.csv" for name in contents]
    for path, columns in zip(paths, contents.values(), strict=True):
        cells = (np.asarray(values).tolist() for values in columns.values())
        rows = (",".join(map(str, row)) for row in [columns, *zip(*cells, strict=True)])
        path.write_text("\n".join(rows))
    read = partial(chexnet.read_labels, paths[0], join=paths[1:], uncertain="ignore")
    return lambda: timing.timed(read)


def _bootstrap(count: int, draws: int) -> Callable[[], float]:
    random = np.random.default_rng(0)
    labels = (random.random((count, 14)) < np.linspace(0.005, 0.3, 14)).astype(np.float32)
    scores = random.random(labels.shape) + labels / 3
    patients = random.integers(count // 3, size=count)

    def figures() -> None:
        drawn = metrics.bootstrap(labels, scores, patients, draws, 0)
        metrics.summary(chexnet.FINDINGS, labels, scores, [0.5] * 14, drawn)

    return lambda: timing.timed(figures)
