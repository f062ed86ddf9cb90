"""The images below a folder. They are listed once, and again only when a folder has changed."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tfpipe.console import progress
from tfpipe.distributed.shared_work import once_for_all_ranks
from tfpipe.images.catalogue import Texts
from tfpipe.imaging import photos
from tfpipe.storage import PathLike, files, folders, handles, serialization
from tfpipe.storage.cache import Cache, Entry, Unwritable
from tfpipe.storage.identity import digest

# With formats that can't be decoded, since leaving those out would be silent.
_IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".dcm"),
)
_NO_IMAGES = (".txt", ".json", ".xml", ".csv", ".tsv", ".md", ".db", ".ini", ".npy", ".cls", ".xmp")
_LITTER = ("__MACOSX", "@eaDir", "__pycache__")  # folders that other programs leave
_SETTLING_NS = 2 * 10**9  # a folder's date may not change again within this time


def is_image(name: str) -> bool:
    return name.strip().lower().endswith(_IMAGES)


@dataclass(frozen=True)
class Listing:
    """Paths are relative to the listed folder, and sorted by their parts.

    Attributes:
        others: The files that are neither images nor hidden.
        folders: All that were listed. The first is "".
        dates: When each of those was last changed, or -1 if that was a moment before.
    """

    images: Texts
    others: Texts
    folders: Texts
    dates: np.ndarray

    @property
    def digest(self) -> str:
        return digest([self.images.digest, self.others.digest, self.folders.digest])


def listing_of(folder: str, cache_dir: PathLike | None) -> Listing:
    root = folders.real_path(folder)
    entry = Cache.at(cache_dir).entry("image-listing-v1", root, [root])
    made: list[Listing] = []

    def refresh() -> str:
        made.append(_current(root, entry))
        return made[0].digest

    wanted = once_for_all_ranks("image-listing-check-v1", str(entry.path), [root], refresh)
    listing = made[0] if made else entry.read(_read)
    if listing is None or listing.digest != wanted:  # another host's cache has it
        return _current(root, entry)
    return listing


def _current(root: str, entry: Entry) -> Listing:
    stored = entry.read(_read)
    if stored is not None:
        paths = [os.path.join(root, name) for name in stored.folders.tolist()]
        if files.map_concurrently(_date, paths) == stored.dates.tolist():
            return stored
    listing = _listed(root)
    with suppress(Unwritable):
        entry.store(partial(_write, listing))
    return listing


def _date(folder: str) -> int:
    """Unlike the time of modification, this can't be set back, as `rsync` and `tar` do."""
    status = folders.status(folder)
    return status.st_ctime_ns if status else 0


def _write(listing: Listing, path: Path) -> None:
    arrays = {
        "images": listing.images.packed,
        "others": listing.others.packed,
        "folders": listing.folders.packed,
        "dates": listing.dates,
    }
    serialization.write_arrays(arrays, path)


def _read(path: Path) -> Listing:
    images, others, names, dates = serialization.read_arrays(path).values()
    return Listing(Texts(images), Texts(others), Texts(names), dates)


@dataclass(frozen=True)
class _Folder:
    """`above` holds the device and inode of this folder and its parents, so that a loop ends."""

    name: str
    date: int
    files: list[str]
    inner: list[str]
    above: frozenset[tuple[int, int]]


def _listed(root: str) -> Listing:
    with progress("Listing", None, "files") as advance:
        found = sorted(_walk(root), key=lambda folder: folder.name.split("/"))
        names = [os.path.join(folder.name, name) for folder in found for name in folder.files]
        advance(len(names))
    unknown = [name for name in names if not (is_image(name) or name.lower().endswith(_NO_IMAGES))]
    starts = files.map_concurrently(partial(_start, root), unknown)
    unnamed = {
        name for name, start in zip(unknown, starts, strict=True) if photos.starts_as_image(start)
    }
    return Listing(
        Texts.of(name for name in names if is_image(name) or name in unnamed),
        Texts.of(name for name in names if not (is_image(name) or name in unnamed)),
        Texts.of(folder.name for folder in found),
        np.array([folder.date for folder in found], np.int64),
    )


def _start(root: str, name: str) -> bytes:
    path = os.path.join(root, name)
    if not folders.is_file(path):  # reading a pipe would wait for ever
        return b""
    with handles.as_data_errors(path):
        return handles.read_bytes(path, photos.SNIFFED)


def _walk(root: str) -> Iterator[_Folder]:
    """Each level's folders are listed at once, since each call may wait for a server."""
    level: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    while level:
        listed = list(filter(None, files.map_concurrently(lambda job: _one(root, *job), level)))
        yield from listed
        level = [(os.path.join(f.name, name), f.above) for f in listed for name in f.inner]


def _one(root: str, name: str, above: frozenset[tuple[int, int]]) -> _Folder | None:
    path = os.path.join(root, name)
    status = folders.status(path)
    if status is None or (status.st_ino and (status.st_dev, status.st_ino) in above):
        return None
    date = status.st_ctime_ns if time.time_ns() - status.st_ctime_ns > _SETTLING_NS else -1
    children = folders.children(path)
    for child in children:
        if not is_image(child.name):  # it may be a folder; a missing image is reported when read
            child.check_not_broken()
    inner = [child.name for child in children if child.is_folder and child.name not in _LITTER]
    inside = [child.name for child in children if not child.is_folder]
    return _Folder(name, date, inside, inner, above | {(status.st_dev, status.st_ino)})
