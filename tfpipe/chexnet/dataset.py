"""Converted X-rays as a `Pipeline`: one folder, or several under one list of classes."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from tfpipe.arguments import as_list, check_choice
from tfpipe.chexnet import classes as class_names
from tfpipe.core.blocks import Block
from tfpipe.core.joins import concat
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field, ThreadedSource, WrappedSource
from tfpipe.errors import DataError, UsageError, some_names
from tfpipe.records.builder import RecordSource, from_records
from tfpipe.records.features import RawFeature, floats
from tfpipe.storage import PathLike, files, handles, identity, serialization
from tfpipe.tables import columns

VERSION = 2
MANIFEST = "manifest.json"
PIXELS = "image/encoded"
LABEL = "label"
NAME = "image/filename"
PATIENT = "patient"


def manifest(data: PathLike) -> dict[str, Any]:
    """Returns the manifest of a folder that `convert` wrote, as a dict.

    It has the `classes`, the images' `size` and `preparation`, and under `splits` each split's
    `count`, `patients`, `positives` and `shards`. Raises `DataError` if `data` has no manifest.
    """
    data = files.path_as_text(data)
    file = files.stat(os.path.join(data, MANIFEST))
    if not file:
        raise DataError(f"{data} has no {MANIFEST}. Run `tfpipe convert`, and let it finish.")
    about = serialization.parse_json(handles.contents(file), file.name, VERSION)
    about.setdefault("preparation", 1)
    return about


def load(
    data: PathLike,
    split: str = "train",
    *,
    global_batch_size: int,
    classes: Sequence[str] | None = None,
    match: class_names.ClassMatches = (),
    **options: Any,
) -> Pipeline:
    """Returns a `Pipeline` of one split of the X-rays that `convert` wrote.

    Batches have `image`, uint8 `(rows, size, size, 1)`, and `label`, float32 `(rows, classes)`. An
    ignored label is NaN, and needs `masked_loss`. The pipeline's `columns` are `patient`, `label`,
    `image/filename` and the label table's other columns.

    - `data`: the converted folder, or its URL in a bucket.
    - `split`: "train", "val", "test", or "all" for the three together.
    - `classes`: the labels to give, in order. They are found by name. One that `data` lacks is NaN.
    - `match`: pairs of names that mean one class, as in `["Opacity=Consolidation"]`.
    - `options`: passed to `from_records`, such as `seed` and `shuffle`.

    Raises `DataError` if a file is missing or changed, and `UsageError` if `data` lacks the split
    or all of `classes`.
    """
    stored = manifest(data)["classes"]
    wanted = stored if classes is None else as_list(classes)
    places = class_names.places(wanted, stored, class_names.pairs(match, [*wanted, *stored]))
    if max(places, default=-1) < 0:
        raise UsageError(f"{data} has none of the classes {wanted}. It has {some_names(stored)}.")
    return open_splits(
        data, [split], wanted, places, global_batch_size=global_batch_size, **options
    )


def split_names(data: PathLike, about: dict[str, Any], splits: Sequence[str]) -> list[str]:
    """Checks that the data has `splits`, and replaces "all" by the names of all its splits."""
    for split in splits:
        check_choice(f"The split of {data}", split, [*about["splits"], "all"])
    return list(about["splits"] if "all" in splits else splits)


def open_splits(
    data: PathLike,
    splits: Sequence[str],
    classes: Sequence[str],
    places: Sequence[int],
    **options: Any,
) -> Pipeline:
    """Like `load`. `places` has each class's index among the stored classes, or -1."""
    about = manifest(data)
    data = files.path_as_text(data)
    parts = {split: about["splits"][split] for split in split_names(data, about, splits)}
    names = [os.path.join(data, name) for part in parts.values() for name in part["shards"]]
    spec = {
        PIXELS: RawFeature((about["size"], about["size"], 1), field="image"),
        LABEL: floats(LABEL, len(about["classes"])),
    }
    use_columns_files = about["version"] > 1 and "columns" not in options
    options.setdefault("columns", (PATIENT, LABEL, NAME))
    try:
        pipeline = from_records(names, spec, **options)
    except DataError:
        for name, file in zip(names, files.stat_all(names), strict=True):
            if file is None:
                raise DataError(
                    f"{name} is missing. Copy it again, or run `tfpipe convert` again."
                ) from None
        raise
    records = cast(RecordSource, pipeline.source)
    _check_shards(data, parts, records)

    def read_columns() -> Mapping[str, np.ndarray]:
        if not use_columns_files:
            return records.columns
        of_splits = [_read_columns(data, split, part) for split, part in parts.items()]
        return {
            name: np.concatenate([of_split[name] for of_split in of_splits])
            for name in of_splits[0]
        }

    return replace(pipeline, source=_XRays(records, classes, places, read_columns))


def _check_shards(data: str, parts: dict[str, Any], records: RecordSource) -> None:
    shards = iter(records.store.shards)
    for split, part in parts.items():
        of_split = [next(shards) for _ in part["shards"]]
        if identity.digest([shard.index.digest for shard in of_split]) != part["digest"]:
            count = sum(map(len, of_split))
            raise DataError(
                f"The shards {os.path.join(data, split)}-* aren't those of {MANIFEST}: they hold "
                f"{count:,} records, and it lists {part['count']:,}"
                f"{' others' if count == part['count'] else ''}. "
                "Copy them again, or run `tfpipe convert --overwrite`."
            )


class _XRays(WrappedSource, ThreadedSource):
    """The records, with their labels in the order that was asked for."""

    inner: ThreadedSource

    def __init__(
        self,
        records: ThreadedSource,
        classes: Sequence[str],
        places: Sequence[int],
        read_columns: Callable[[], Mapping[str, np.ndarray]],
    ) -> None:
        super().__init__(records)
        self.workers = records.workers
        self.unit = "images"
        self.classes = tuple(classes)
        self.fields = {**records.fields, LABEL: Field((len(classes),), np.float32)}
        self._read_columns = read_columns
        self.places = None
        if list(places) != list(range(records.fields[LABEL].shape[0] or 0)):
            self.places = np.array(places)
            self.identity = identity.digest([records.identity, places])

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        return self._relabelled(dict(self._read_columns()))

    def groups(self) -> Mapping[str, np.ndarray]:
        if PATIENT in self.columns:
            return {PATIENT: self.columns[PATIENT]}
        return self.inner.groups()

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        with self.inner.open() as block:
            yield lambda rows: self._relabelled(block(rows))

    def _relabelled(self, arrays: dict[str, Any]) -> dict[str, Any]:
        if self.places is None or LABEL not in arrays:
            return arrays
        label = np.where(self.places < 0, np.float32("nan"), arrays[LABEL][:, self.places])
        return {**arrays, LABEL: label}


def as_stored(labels: Any) -> np.ndarray:
    """Labels as float32, with NaN for ignored ones, so that a loss which counts them is NaN."""
    values = np.array(labels, np.float32)
    values[values < 0] = np.nan
    return values


def columns_file(split: str) -> str:
    return f"columns-{split}.json"


def encode_columns(named: Sequence[tuple[str, np.ndarray]]) -> bytes:
    """The content of a columns file. JSON has no NaN, so a missing number is null."""
    listed = {
        name: {
            "type": "text" if values.dtype.kind in "OU" else str(values.dtype),
            "values": [None if value != value else value for value in values.tolist()],
        }
        for name, values in columns.named(named).items()
    }
    return json.dumps({"version": 1, "columns": listed}, separators=(",", ":")).encode()


def _read_columns(data: str, split: str, part: dict[str, Any]) -> dict[str, np.ndarray]:
    name = os.path.join(data, columns_file(split))
    file = files.stat(name)
    contents = handles.contents(file) if file else b""
    if hashlib.sha256(contents).hexdigest() != part["columns"]:
        raise DataError(
            f"{name} is missing or changed. Copy it again, or run `tfpipe convert --overwrite`."
        )
    arrays = {}
    for title, column in serialization.parse_json(contents, name, 1)["columns"].items():
        if column["type"] == "text":
            arrays[title] = columns.from_texts(column["values"])
        else:
            arrays[title] = np.array(column["values"], column["type"])
    return arrays | {LABEL: as_stored(arrays[LABEL])}


Folders = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class ConvertedSets:
    """Converted folders whose labels are mapped to one list of `classes`.

    `places` has, for each folder, each class's index among the folder's own classes, or -1. `same`
    has the pairs of names that the user matched.
    """

    folders: list[str]
    manifests: list[dict[str, Any]]
    classes: list[str]
    same: list[tuple[str, str]]
    places: list[list[int]]

    @property
    def size(self) -> int:
        return self.manifests[0]["size"]

    def digests(self) -> list[dict[str, str]]:
        """The digest of each folder's splits. They stay the same when a folder is moved."""
        return [{k: part["digest"] for k, part in m["splits"].items()} for m in self.manifests]

    def parts(
        self, split: str, fold: Sequence[int] | None = None, **options: Any
    ) -> list[Pipeline]:
        """A pipeline for each folder. Folds divide the training and validation patients anew."""
        pooled = fold and split in ("train", "val")
        splits = ["train", "val"] if pooled else [split]
        parts = [
            open_splits(folder, splits, self.classes, places, **options)
            for folder, places in zip(self.folders, self.places, strict=True)
        ]
        if not (fold and pooled):
            return parts
        folds = (part.split(fold[1], by=PATIENT, stratify=LABEL) for part in parts)
        return [of_part[fold[0] - 1][split == "val"] for of_part in folds]

    def matched(self) -> dict[str, list[str]]:
        """The folders' own names of each class that any of them has."""
        spellings: dict[str, dict[str, None]] = {name: {} for name in self.classes}
        for about, places in zip(self.manifests, self.places, strict=True):
            for name, place in zip(self.classes, places, strict=True):
                spellings[name] |= {about["classes"][place]: None} if place >= 0 else {}
        return {name: list(theirs) for name, theirs in spellings.items() if theirs}

    def unmatched(self) -> list[str]:
        """The folders' classes that are none of `classes`."""
        pairs = zip(self.manifests, self.places, strict=True)
        names = (
            n for m, places in pairs for place, n in enumerate(m["classes"]) if place not in places
        )
        return list(dict.fromkeys(names))


def gather_sets(
    data: Folders,
    match: class_names.ClassMatches = (),
    classes: Sequence[str] | None = None,
    known: Sequence[Sequence[str]] = (),
) -> ConvertedSets:
    """Reads the folders' manifests, and matches their classes.

    `classes` defaults to those of all the folders. `known` has the pairs matched in training.
    """
    folders = [files.absolute(folder) for folder in as_list(data)]
    if not folders or len(set(folders)) < len(folders):
        raise UsageError("--data takes one or more folders, each once.")
    manifests = list(map(manifest, folders))
    sizes = {about["size"] for about in manifests}
    if len(sizes) > 1:
        raise UsageError(f"The folders' images have the sizes {sorted(sizes)}. Convert them alike.")
    theirs = [about["classes"] for about in manifests]
    names = [*(classes or ()), *(name for of_folder in theirs for name in of_folder)]
    same = [*((a, b) for a, b in known), *class_names.pairs(match, names)]
    if classes is None:
        classes = class_names.union(theirs, same)
    else:
        classes = list(classes)
    return ConvertedSets(
        folders, manifests, classes, same, [class_names.places(classes, t, same) for t in theirs]
    )


def joined(parts: list[Pipeline]) -> Pipeline:
    return concat(parts) if len(parts) > 1 else parts[0]


def patient_numbers(images: Pipeline, folders: int) -> np.ndarray:
    """A number for each image's patient. Equal ids in two folders are two patients."""
    numbers = np.unique(images.columns[PATIENT], return_inverse=True)[1]
    if folders > 1:
        return numbers * folders + images.columns["source"]
    return numbers


def parse_fold(fold: str | Sequence[int] | None) -> list[int] | None:
    if fold is None:
        return None
    if isinstance(fold, list | tuple):
        text = "/".join(map(str, fold))
    else:
        text = str(fold)
    numbers = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", text)
    if not (numbers and 1 <= int(numbers[1]) <= int(numbers[2]) > 1):
        raise UsageError(f"--fold takes K/N, with K from 1 to N, as in 1/5; not {fold!r}.")
    return [int(numbers[1]), int(numbers[2])]
