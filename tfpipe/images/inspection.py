"""`tfpipe inspect` for encoded images: it decodes every one."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tfpipe import tables
from tfpipe.console import progress, table
from tfpipe.distributed.world import World, own_cores
from tfpipe.errors import DataError, StorageError
from tfpipe.images import tars
from tfpipe.images.catalogue import Catalogue, ReadBytes, Wanted
from tfpipe.images.finding import find_images, is_shard, is_table
from tfpipe.images.listing import is_image
from tfpipe.images.shards import TFDS_FEATURES, in_records
from tfpipe.imaging.photos import SNIFFED, EncodedImage, starts_as_image
from tfpipe.parallel import threaded_map
from tfpipe.plan.randomness import permutation
from tfpipe.plots import Inspection
from tfpipe.records.image_feature import naming
from tfpipe.storage import files, folders
from tfpipe.storage.files import File
from tfpipe.storage.handles import read_bytes
from tfpipe.transforms.resampling import resized

_PHOTO = re.compile(r"\.(jpe?g|png|webp)\s*$", re.IGNORECASE)
_SCAN = re.compile(r"\.(nii|nii\.gz|hdr|mgz|mh[ad]|nrrd|dcm|tiff?)\s*$", re.IGNORECASE)
_ROWS_SEEN = 100
_SHOWN = 16
_SHOWN_SIDE = 256
_LISTED_CLASSES = 40


def recognises(path: str) -> bool:
    """Whether it holds images in some form other than plain TFRecords.

    Grey PNG or TIFF files aren't recognised, since those may be the slices of volumes.
    """
    if tars.has_suffix(path):
        return True
    if is_table(path):
        rows = itertools.islice(tables.rows(path, spaces=True), _ROWS_SEEN)
        cells = [cell for row in rows for cell in row.cells]
        return any(map(_PHOTO.search, cells)) and not any(map(_SCAN.search, cells))
    if not files.is_folder(path):
        return bool(_PHOTO.search(path)) and not path.lower().endswith(".png")
    names = files.names_in(path)
    shards = list(filter(is_shard, names))
    if TFDS_FEATURES in names or any(map(tars.has_suffix, shards)):
        return True
    if files.is_remote(path) or shards:
        return False
    seen = [child.text for child in itertools.islice(folders.files_below(path), _ROWS_SEEN)]
    if any(os.path.basename(name) == TFDS_FEATURES for name in seen):
        return True
    first = next(filter(is_image, seen), None)
    return first is not None and not any(map(_SCAN.search, seen)) and _is_photo(first)


def _is_photo(path: str) -> bool:
    if not _PHOTO.search(path):
        return False
    try:
        return not (path.lower().endswith(".png") and EncodedImage(read_bytes(path), 3).is_grey)
    except DataError:
        return False


def inspect(paths: Sequence[str], **options: str) -> Inspection:
    """`options` are those of `from_images`."""
    return _inspect(find_images(paths, Wanted(**options), World(), None))  # type: ignore[arg-type]


def inspect_shards(sound: Sequence[File], sample: Sequence[Mapping[str, Any]]) -> Inspection | None:
    """None unless the `sample` of records shows encoded images."""
    for name, (kind, values) in sample[0].items():
        if kind == "bytes" and len(values) == 1 and starts_as_image(values[0][:SNIFFED]):
            for label in (None, False):  # the labels of unknown records may be anything
                with suppress(DataError):
                    return _inspect(in_records(sound, Wanted(None, name, label), World(), None))
    return None


def _inspect(catalogue: Catalogue) -> Inspection:
    store = catalogue.store
    count = len(catalogue.names)
    labels, classes = catalogue.labels.encoded(None) if catalogue.labels else (None, None)
    shown = set(permutation(count, 0)[:_SHOWN].tolist())

    def label_of(number: int) -> str:
        if labels is None:
            return ""
        return f": {classes[labels[number]] if classes else labels[number]}"

    def examine(read: ReadBytes, number: int) -> Any:
        try:
            (data,) = read(np.array([number]), 0)
            with naming(store.locate, number):
                image = EncodedImage(data, 3)
                pixels = image[...]
        except StorageError:
            raise
        except DataError as error:
            return f"Index {number}: {error}"
        return image.format, image.shape[:2], _small(pixels) if number in shown else None

    problems = []
    formats: Counter[str] = Counter()
    sizes = np.zeros((count, 2), np.int32)
    pictures = {}
    with store.open() as read, progress("Decoding", count, "images") as advance:
        results = threaded_map(
            lambda number: examine(read, number),
            range(count),
            2 * own_cores(World()),
            name="decode",
        )
        for number, result in enumerate(results):
            advance(1)
            if isinstance(result, str):
                problems.append(result)
                continue
            kind, sizes[number], pixels = result
            formats[kind] += 1
            if pixels is not None:
                name = catalogue.names[number].rpartition("/")[2]
                pictures[f"{name}\nindex {number}{label_of(number)}"] = pixels

    kinds = ", ".join(f"{number:,} {kind}" for kind, number in formats.most_common())
    lines = [f"{count:,} images in {catalogue.kind}: {kinds or 'none can be decoded'}."]
    sizes = sizes[sizes.any(axis=1)]
    if len(sizes):
        spans = np.quantile(sizes, [0, 0.5, 1], axis=0, method="nearest").T.tolist()
        rows = [[side, *span] for side, span in zip(("height", "width"), spans, strict=True)]
        lines.append(table(["pixels", "least", "median", "most"], rows))
    lines.append(_about_labels(labels, classes))
    return Inspection("\n\n".join(lines), problems, pictures)


def _small(pixels: np.ndarray) -> np.ndarray:
    shrink = max(1, max(pixels.shape[:2]) / _SHOWN_SIDE)
    return resized(pixels, [max(1, round(side / shrink)) for side in pixels.shape[:2]])


def _about_labels(labels: np.ndarray | None, classes: tuple[Any, ...] | None) -> str:
    if labels is None:
        return "They have no labels."
    if classes is None:
        return f"The labels are numbers from {labels.min():g} to {labels.max():g}."
    counts = np.bincount(labels, minlength=len(classes))
    if len(classes) > _LISTED_CLASSES:
        return f"{len(classes):,} classes, with {counts.min():,} to {counts.max():,} images each."
    rows = [[number, name, f"{counts[number]:,}"] for number, name in enumerate(classes)]
    return table(["label", "class", "images"], rows)
