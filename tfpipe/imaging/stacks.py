"""Stacks of 2D sections: the pages of a TIFF, or a folder of PNG or TIFF files."""

import functools
import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from tfpipe.errors import DataError, import_extra
from tfpipe.imaging.geometry import nanometres
from tfpipe.imaging.header import Header, check_held, check_type, four_axes, reversed_sides
from tfpipe.imaging.volume import UNKNOWN_SIZE, Fetch
from tfpipe.storage import folders, handles
from tfpipe.storage.ranges import ArrayInFile

TIFFS = (".tif", ".tiff")
SECTIONS = (".png", *TIFFS)
_PLANE_BYTES = 2**28  # of decoded sections that are kept for the next box


@contextmanager
def open_tiff(path: Path) -> Iterator[Any]:
    tifffile = import_extra("tifffile", "volumes")
    with handles.open_file(path, buffer=8192) as data, tifffile.TiffFile(data) as file:
        yield file


def _check_last_page(file: Any) -> None:
    """tifffile stops without an error where the chain of pages leads out of the file."""
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        raise ValueError(f"it is truncated or damaged after page {len(file.pages)}")


def tiff_header(path: Path) -> Header:
    with open_tiff(path) as file:
        _check_last_page(file)
        series = file.series[0]
        try:
            size = _voxel_size(file)
        except ValueError:  # the unit is free text, and need not be a length
            size = UNKNOWN_SIZE
        if set(series.axes) & set("CT") or len(series.axes.rstrip("S")) > 3:
            raise DataError(
                f"{path} has the axes {series.axes}. Save one channel and time point, with the "
                "axes ZYX."
            )
        stacked = series.axes[1:] in ("YX", "YXS")
        if len(file.series) == 1 and stacked and series.dataoffset is not None:
            check_type(series.dtype)
            shape = four_axes(series.shape)
            dtype = series.dtype.newbyteorder(file.byteorder)
            fetch = ArrayInFile.at(path, series.dataoffset, shape, dtype).__getitem__
            return Header(path, reversed_sides(shape), (path,), lambda: fetch, voxel_size=size)
        pages = _pages(path, file)
        if series.keyframe.axes == "SYX":  # how tifffile saves three or four sections by default
            return _planes(path, len(series.asarray()), lambda z: _page(path, 0)[z], [path], size)
    return _planes(path, len(pages), lambda z: _page(path, pages[z]), [path], size)


def _pages(path: Path, file: Any) -> list[int]:
    """The pages that are sections. Blocks that were appended one by one are several series."""
    blocks = [series for series in file.series if not series.keyframe.is_reduced]
    page = blocks[0].keyframe
    count = sum(math.prod(series.shape) // page.size for series in blocks)
    pages = [p.index for p in file.pages if not (hasattr(p, "is_reduced") and p.is_reduced)]
    alike = {(s.keyframe.shape, s.dtype) for s in blocks} == {(page.shape, page.dtype)}
    separate = len(blocks) > 1 and (file.is_ome or any(len(s.axes.rstrip("S")) > 3 for s in blocks))
    if not alike or separate or count != len(pages) or (page.axes == "SYX" and count > 1):
        shapes = ", ".join(f"{series.axes} {series.shape}" for series in blocks[:4])
        raise DataError(
            f"{path} holds {shapes} in {len(pages)} pages, which isn't plainly one stack. "
            "Save it as one, with a page for each section."
        )
    return pages


def _voxel_size(file: Any) -> tuple[float, ...]:
    """From OME's or ImageJ's metadata. A plain TIFF's resolution is for printing."""
    if file.is_ome:
        pixels: Any = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        if all(pixels.get(f"PhysicalSize{axis}") for axis in "ZYX"):
            return tuple(
                float(pixels.get(f"PhysicalSize{axis}"))
                * nanometres(pixels.get(f"PhysicalSize{axis}Unit", "um"))
                for axis in "ZYX"
            )
    about = file.imagej_metadata or {}
    if "unit" in about:
        x, y = file.pages.first.resolution
        sizes = zip(
            (about.get("spacing", 1), 1 / y, 1 / x), ("zunit", "yunit", "unit"), strict=True
        )
        return tuple(abs(n) * nanometres(about.get(key, about["unit"])) for n, key in sizes)
    return UNKNOWN_SIZE


def _page(path: Path, number: int | None) -> np.ndarray:
    with open_tiff(path) as file:
        if number is None and len(file.pages) > 1:
            raise DataError(f"{path} has several pages, but a section has one.")
        page = file.pages[number or 0]
        check_held(page.shape)
        planar = number is None and page.axes == "SYX"
        if planar:
            return np.moveaxis(page.asarray(), 0, 2)
        return page.asarray()


def sections_in(folder: Path) -> list[Path]:
    return [
        child.path for child in folders.children(folder) if child.name.lower().endswith(SECTIONS)
    ]


def folder_header(folder: Path, sections: list[Path]) -> Header:
    numbers = {path: [int(n) for n in re.findall(r"[0-9]+", path.stem)] for path in sections}
    sections = sorted(sections, key=lambda path: (numbers[path], path.name))
    if len({re.sub(r"[0-9]+", "", path.name) for path in sections}) > 1:
        raise DataError(f"The images in {folder} aren't named alike. Keep only the sections there.")
    if len(sections) > 1:
        steps = np.diff([numbers[path] for path in sections], axis=0)
        usual = steps[np.abs(steps).sum(axis=1).argmin()]
        is_odd = (steps != usual).any(axis=1) | ~steps.any(axis=1)
        if is_odd.any():
            before, after = sections[is_odd.argmax() :][:2]
            raise DataError(
                f"In {folder}, {after.name} follows {before.name}. A section is missing or "
                "doubled: supply it, or number them anew."
            )

    def plane(z: int) -> np.ndarray:
        if sections[z].suffix.lower() != ".png":
            return _page(sections[z], None)
        # Not `Image.open`, whose limit on pixels is below the size of many sections.
        data = handles.read_bytes(sections[z])
        PngImageFile(io.BytesIO(data)).verify()  # decoding skips the pixels' checksums
        with PngImageFile(io.BytesIO(data)) as image:
            check_held(image.size)
            return np.asarray(image)

    return _planes(folder, len(sections), plane, sections, UNKNOWN_SIZE)


def _planes(
    path: Path,
    depth: int,
    plane: Callable[[int], np.ndarray],
    parts: list[Path],
    voxel_size: tuple[float, ...],
) -> Header:
    first = np.atleast_3d(plane(0))
    shape = first.shape
    dtype = first.dtype
    room = max(1, _PLANE_BYTES // first.nbytes)
    check_type(dtype)

    def checked(z: int) -> np.ndarray:
        section = np.atleast_3d(plane(z))
        if (section.shape, section.dtype) != (shape, dtype):
            raise DataError(
                f"Section {z} of {path} is {section.dtype} {section.shape}, and the first "
                f"{dtype} {shape}. Make them alike."
            )
        return section

    def start() -> Fetch:
        kept = functools.lru_cache(room)(checked)
        return lambda box: np.stack([kept(z)[box[1:]].copy() for z in range(depth)[box[0]]])

    return Header(path, reversed_sides((depth, *shape)), tuple(parts), start, voxel_size=voxel_size)
