"""Finds the file, or the row of a table, that an image's name refers to."""

import os
from collections import defaultdict
from collections.abc import Iterable

from tfpipe.errors import DataError
from tfpipe.imaging.file_names import matching_paths
from tfpipe.storage import PathLike, folders

_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".jp2", ".dcm", ".dicom")


def is_image(name: str) -> bool:
    return name.strip().lower().endswith(_SUFFIXES)


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def list_files(folder: PathLike) -> list[str]:
    """All files below `folder` that aren't hidden. Links to folders are followed, once each."""
    if not folders.is_folder(folder):
        raise DataError(f"{folder} is not a folder. Give the one that holds the images.")
    children = list(folders.files_below(folder))
    for child in children:
        if not is_image(child.name):  # it may be a folder; a missing image is reported when read
            child.check_not_broken()
    return [child.text for child in children]


def locate(names: Iterable[str], folder: PathLike) -> tuple[dict[str, str], list[str]]:
    """Each name's file below `folder`, and a message for each name that has none or many."""
    names = list(names)
    root = os.path.abspath(folder)
    files = list_files(root if folders.is_folder(root) else folder)
    claims = defaultdict(list)
    problems = []
    for name, places in zip(names, matching_paths(names, files, is_image), strict=True):
        if len(places) == 1:
            claims[files[places[0]]].append(name)
        elif places:
            problems.append(f"{name} could be {' or '.join(files[place] for place in places[:3])}")
        else:
            problems.append(f"{name} is missing")
    for path, claimants in claims.items():
        problems += [
            f"{name} and another name both lead to {path}" for name in claimants if claimants[1:]
        ]
    located = {claimants[0]: path for path, claimants in claims.items() if len(claimants) == 1}
    return located, problems
