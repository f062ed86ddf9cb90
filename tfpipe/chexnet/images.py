"""Finding X-rays in a folder, and turning one into grey pixels."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tfpipe.errors import DataError
from tfpipe.storage.cache import PathLike

_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")


def is_image(name: str) -> bool:
    return name.strip().lower().endswith(_SUFFIXES)


def list_images(folder: PathLike) -> list[Path]:
    """All below `folder`, in name order. Links to folders are followed, once each."""
    if not os.path.isdir(folder):
        raise DataError(f"{folder} is not a folder. Give the one that holds the images.")
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(f for f in folders if not f.startswith("."))
        if real not in seen:
            found += [Path(parent, n) for n in names if is_image(n) and not n.startswith(".")]
        seen.add(real)
    return sorted(found)


def locate(names: Iterable[str], folder: PathLike) -> tuple[dict[str, Path], list[str]]:
    """Each name's file anywhere below `folder`, and a line for each name that has none or many."""
    by_name = defaultdict(list)
    for path in list_images(folder):
        by_name[path.name.casefold()].append(path)
        by_name[path.stem.casefold()].append(path)
    paths: dict[str, Path] = {}
    owners: dict[Path, str] = {}
    problems = []
    for name in names:
        matches = by_name.get(name.rpartition("/")[2].casefold(), [])
        if len(matches) > 1 or ("/" in name and matches):
            tail = "/" + name.removeprefix("./").lstrip("/")
            matches = [p for p in matches if f"/{p.absolute()}".endswith(tail)] or matches
        if not matches:
            problems.append(f"{name} is missing")
        elif len(matches) > 1:
            problems.append(f"{name} could be {' or '.join(map(str, matches[:3]))}")
        elif owners.setdefault(matches[0], name) != name:
            problems.append(f"{name} and {owners[matches[0]]} both lead to {matches[0]}")
        else:
            paths[name] = matches[0]
    return paths, problems


def read_grey(path: PathLike, size: int) -> np.ndarray:
    """`(size, size)` uint8. The image is stretched if it isn't square."""
    try:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            grey = _from_16_bits(image) if image.mode[0] in "IF" else image.convert("L")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} is unreadable: {error}") from error
    return np.asarray(grey.resize((size, size), Image.Resampling.BICUBIC))


def _from_16_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are neither 8-bit nor unsigned 16-bit; export it as such")
    return Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))
