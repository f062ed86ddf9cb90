"""Images that are files of their own: in class folders, or named by a table."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from tfpipe import tables
from tfpipe.distributed.shared_work import once_for_all_ranks
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.images.catalogue import Catalogue, ImageStore, ReadBytes, StoredLabels, Texts, Wanted
from tfpipe.images.listing import is_image, listing_of
from tfpipe.imaging.file_names import matching_paths
from tfpipe.records.framing import MAX_RECORD_BYTES
from tfpipe.storage import PathLike, files, folders, handles, serialization
from tfpipe.storage.cache import Cache, Unwritable
from tfpipe.storage.identity import digest
from tfpipe.storage.read_concurrency import ReadTimings, noticed_wait, read_in_shares, shared_pool
from tfpipe.storage.split_names import SPLITS, splits_in
from tfpipe.tables import columns, frames

_PATH_TITLES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "image"),
    *("imagename", "imageid", "imageindex", "img", "name", "id"),
)
_LABEL_TITLES = ("label", "class", "classname", "classid", "category", "target", "labels")


class ImageFiles(ImageStore):
    """Each file is opened when it is read, so one that is repaired counts as the same example."""

    def __init__(self, root: str, paths: Texts) -> None:
        self.root = root
        self.paths = paths
        self.identity = paths.digest
        self.sources = [os.path.abspath(root)]
        self.timings = ReadTimings()

    def locate(self, number: int) -> str:
        return os.path.join(self.root, self.paths[number])

    def _path(self, number: int) -> str:
        return os.path.join(self.sources[0], self.paths[number])

    @contextmanager
    def open(self) -> Iterator[ReadBytes]:
        pool = shared_pool()

        def read(index: np.ndarray, epoch: int) -> list[bytes]:
            numbers = index.tolist()
            contents = [b""] * len(numbers)

            def read_some(first: int, stop: int) -> float:
                waits = []
                for row in range(first, stop):
                    began = time.perf_counter()
                    contents[row] = self._content(numbers[row])
                    waits.append((time.perf_counter() - began, len(contents[row])))
                return noticed_wait(waits)

            read_in_shares(read_some, len(numbers), self.timings, pool)
            self.timings.note_call(len(numbers), sum(map(len, contents)))
            return contents

        yield read

    def _content(self, number: int) -> bytes:
        path = self._path(number)
        with handles.as_data_errors(path):
            content = handles.read_small_file(path, MAX_RECORD_BYTES)
        if content is None:
            raise DataError(f"{path} is above the limit of {MAX_RECORD_BYTES:,} bytes. Remove it.")
        return content

    def versions(self, parts: Sequence[range]) -> list[str]:
        def version(part: range) -> str:
            paths = list(map(self._path, part))
            statuses = files.map_concurrently(folders.status, paths)
            return digest([paths, [status and folders.stamp_of(status) for status in statuses]])

        key = [self.identity, [len(part) for part in parts]]
        return once_for_all_ranks(
            "image-versions-v1", key, self.sources, lambda: list(map(version, parts))
        )


def in_class_folders(root: str, paths: Texts, inner: Sequence[str], wanted: Wanted) -> Catalogue:
    """`inner` are the folders that lie directly in `root`."""
    wanted.refuse("a folder of images", "image", "label", "root")
    store = ImageFiles(root, paths)
    found, codes = columns.factorize(
        path.partition("/")[0] if "/" in path else "" for path in paths.tolist()
    )
    if wanted.label is False or found == [""]:
        return Catalogue("a folder", store, paths, None)
    if "" in found:
        raise DataError(
            f"{store.locate(int((codes == found.index('')).argmax()))} lies beside the class "
            "folders, so it has no label. Move it, or pass label=False."
        )
    if not wanted.has_classes:
        _refuse_splits(root, found, paths)
    empty = sorted(set(inner) - set(found))
    if empty and not wanted.has_classes:
        raise DataError(
            f"{os.path.join(root, empty[0])} holds no image. If it is a class, list all of them in "
            "classes=. Otherwise, remove it."
        )
    classes = sorted(found)
    codes = np.array(list(map(classes.index, found)))[codes] if found != classes else codes
    return Catalogue(
        "class folders", store, paths, StoredLabels(classes, codes, True, store.locate)
    )


def _refuse_splits(root: str, names: list[str], paths: Texts) -> None:
    """Among other classes, a `train` or a `test tube` is one too, unless it holds folders."""
    suspects = list(filter(splits_in, names))
    if not suspects:
        return
    plain = [name for name in suspects if name.lower() in SPLITS]
    nested = {path.partition("/")[0] for path in paths.tolist() if path.count("/") > 1}
    if 2 * len(suspects) > len(names) or len(plain) > 1 or nested.intersection(suspects):
        example = next((name for name in suspects if "train" in name.lower()), suspects[0])
        raise UsageError(
            f"The folders in {root} seem to be splits, and no classes. Pass split={example!r}, or "
            "list the classes in classes=."
        )


def in_table(path: str, wanted: Wanted, cache_dir: PathLike | None) -> Catalogue:
    """Paths start at `wanted.root`, or else at the table's folder."""
    frame = frames.load(tables.read(path, lambda rows: _header(path, rows, wanted), spaces=True))
    frame = _rows_of_split(frame, wanted.split)
    if not len(frame):
        raise DataError(f"{path} lists no image.")
    paths = _path_column(frame, wanted.image)
    if paths.is_empty.any():
        raise DataError(f"{paths.place(int(paths.is_empty.argmax()))} names no image.")
    root = wanted.root or os.path.dirname(path) or "."
    names = [name.replace("\\", "/") for name in paths.parsed(str).tolist()]
    located = _located(names, paths, root, cache_dir)
    _check_distinct(located, paths)

    label = _label_column(frame, paths, wanted.label)
    labels = None
    if label is not None:
        labels = StoredLabels(*label.used(), False, label.place)
    others = [c for c in frame.columns if c not in (paths, label) and not c.is_untitled]

    def other_columns() -> dict[str, np.ndarray]:
        return columns.named((column.title, column.typed()) for column in others)

    store = ImageFiles(root, Texts.of(located))
    return Catalogue("a table", store, Texts.of(names), labels, columns=other_columns)


def _header(path: str, rows: list[tables.Row], wanted: Wanted) -> int | None:
    given = [title for title in (wanted.image, wanted.label) if isinstance(title, str)]
    known = {*map(tables.key, given), *_PATH_TITLES, *_LABEL_TITLES}
    widest = max(len(row.cells) for row in rows)
    first_image = next((n for n, row in enumerate(rows) if any(map(is_image, row.cells))), None)
    for place, row in enumerate(rows[:first_image]):
        if known & set(map(tables.key, row.cells)) and (len(row.cells) > 1 or widest == 1):
            return place
    if first_image is None:
        raise UsageError(f"{path} has no column such as `path`. Name the images' one with image=.")
    return first_image - 1 if first_image else None


def _rows_of_split(frame: frames.Frame, split: str | None) -> frames.Frame:
    column = frame.find("split", "subset", "set")
    if column is None:
        if split is not None:
            raise UsageError(
                f"split= needs a column `split`, and {frame.path} has {frame.titles()}."
            )
        return frame
    names = column.parsed(tables.comparable)
    present = sorted(set(names.tolist()))
    if split is None:
        if len(set(present) & set(SPLITS)) > 1:
            raise UsageError(
                f"{frame.path} has the splits {', '.join(present)}. Pass split=, or 'all'."
            )
    elif tables.comparable(split) in present:
        return frame.take(np.flatnonzero(names == tables.comparable(split)))
    elif split != "all":
        raise UsageError(f"{frame.path} has the splits {', '.join(present)}, and not {split!r}.")
    return frame


def _path_column(frame: frames.Frame, given: str | None) -> frames.Column:
    if given is not None:
        return frame.need(given, "image")
    with_suffixes = [column for column in frame.columns if is_image(column[0])]
    if len(with_suffixes) == 1:
        return with_suffixes[0]
    column = frame.find(*_PATH_TITLES)
    if column is None or (with_suffixes and column not in with_suffixes):
        raise UsageError(f"Name the images' column with image=. {frame.path} has {frame.titles()}.")
    return column


def _label_column(
    frame: frames.Frame, paths: frames.Column, given: str | bool | None
) -> frames.Column | None:
    if isinstance(given, str):
        return frame.need(given, "label")
    has_header = any(column.title for column in frame.columns)
    others = [c for c in frame.columns if c is not paths and not (has_header and c.is_untitled)]
    others = [column for column in others if column is not frame.find("split", "subset", "set")]
    if given is False or not others:
        return None
    column = frame.find(*_LABEL_TITLES) if has_header else None
    if column is None and (has_header or len(others) > 1):
        raise UsageError(
            f"Name the labels' column with label=, or pass label=False. {frame.path} has "
            f"{frame.titles() if has_header else 'no header'}."
        )
    return others[0] if column is None else column


def _located(
    names: list[str], column: frames.Column, root: str, cache_dir: PathLike | None
) -> list[str]:
    """Paths that don't lead to files as they are, such as ids, are looked for below `root`."""
    if _all_exist(names, root, cache_dir):
        return list(map(os.path.normpath, names))
    if not folders.is_folder(root):
        raise DataError(f"{root} is not a folder. Give root= the one that holds the images.")
    paths = listing_of(root, cache_dir).images.tolist()
    matches = matching_paths(names, paths, is_image)
    problems = []
    for row, places in enumerate(matches):
        if len(places) != 1:
            fault = (
                f"could be {' or '.join(paths[p] for p in places[:3])}" if places else "is missing"
            )
            problems.append(f"{column.place(row)}: {names[row]} {fault}")
    if problems:
        raise DataError(
            f"{len(problems):,} of the images can't be found in {root}. If they lie elsewhere, "
            f"pass root=.{indented_lines(problems, 5)}"
        )
    return [paths[place] for (place,) in matches]


def _all_exist(names: list[str], root: str, cache_dir: PathLike | None) -> bool:
    """One rank asks, and once it is so, no later start does."""

    def exists(name: str) -> bool:
        return folders.is_file(os.path.join(root, name))

    def ask() -> bool:
        return exists(names[0]) and all(files.map_concurrently(exists, names))

    key = [folders.real_path(root), Texts.of(names).digest]
    entry = Cache.at(cache_dir).entry("image-table-v1", key, [root])
    if entry.read(serialization.read_value) and exists(names[0]):
        return True
    if not once_for_all_ranks("image-table-check-v1", key, [root], ask):
        return False
    with suppress(Unwritable):
        entry.store(partial(serialization.write_value, True))
    return True


def _check_distinct(paths: list[str], column: frames.Column) -> None:
    if len(set(paths)) < len(paths):
        ((path, count),) = Counter(paths).most_common(1)
        raise DataError(
            f"{path} is listed {count} times, first in {column.place(paths.index(path))}. List "
            "each image once."
        )
