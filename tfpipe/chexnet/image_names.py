"""Finds the file, or the row of a table, that an image's name refers to."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tfpipe.errors import DataError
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
    for name, places in zip(names, matching_paths(names, files), strict=True):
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


def matching_paths(names: Sequence[str], paths: Sequence[str]) -> list[list[int]]:
    """For each name, the indices of the paths that end in it. Case and suffix don't matter.

    Names may start with folders that the paths lack. The same number of folders is then removed
    from all names, so that a missing `patient5/view1.jpg` is never taken for another patient's.
    """

    @functools.cache
    def by_ending(depth: int) -> dict[str, list[int]]:
        index = defaultdict(list)
        for place, path in enumerate(paths):
            ending = "/".join(path.casefold().rsplit("/", depth)[-depth:])
            index[ending].append(place)
            if is_image(ending):
                index[without_suffix(ending)].append(place)
        return index

    def ending_in(name: str) -> list[int]:
        candidates = by_ending(name.count("/") + 1).get(name.casefold(), [])
        # Prefer a match in the same case. Skip that for many matches, where it would be quadratic.
        if 1 < len(candidates) < 9:
            exact = [place for place in candidates if name in paths[place]]
        else:
            exact = candidates
        return exact or candidates

    endings = ["/".join(part for part in name.split("/") if part.strip(".")) for name in names]
    count = len(set(endings))
    while not any(matches := list(map(ending_in, endings))):
        shorter = [ending.partition("/")[2] or ending for ending in endings]
        if shorter == endings or len(set(shorter)) < count:
            return matches
        endings = shorter
    if not all(matches):  # where no file name occurs twice, the folders don't matter
        bases = [ending.rpartition("/")[2] for ending in endings]
        if len(set(bases)) == count and len({p.rpartition("/")[2] for p in paths}) == len(paths):
            return [places or ending_in(base) for places, base in zip(matches, bases, strict=True)]
    return matches
