"""Converted X-rays as a `Pipeline`."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from tfpipe.arguments import as_list, check_choice
from tfpipe.chexnet import classes as class_names
from tfpipe.core.blocks import Block
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field, ThreadedSource
from tfpipe.errors import DataError, UsageError
from tfpipe.records.builder import RecordSource, from_records
from tfpipe.records.features import RawFeature, floats
from tfpipe.storage import PathLike, files, handles, identity, serialization
from tfpipe.tables import columns

VERSION = 2
MANIFEST = "manifest.json"
PIXELS, LABEL, NAME, PATIENT = "image/encoded", "label", "image/filename", "patient"


def manifest(data: PathLike) -> dict[str, Any]:
    """Returns the manifest of a folder that `convert` wrote, as a dict.

    It has the `classes`, the images' `size` and `preparation`, and under `splits` each split's
    `count`, `patients`, `positives` and `shards`. Raises `DataError` if `data` has no manifest.
    """
    if not (file := files.stat(os.path.join(data := files.path_as_text(data), MANIFEST))):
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
    match: class_names.Match = (),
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
    own = manifest(data)["classes"]
    wanted = own if classes is None else as_list(classes)
    places = class_names.places(wanted, own, class_names.pairs(match, [*wanted, *own]))
    if max(places, default=-1) < 0:
        raise UsageError(f"{data} has none of the classes {wanted}. It has {', '.join(own)}.")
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
    about, data = manifest(data), files.path_as_text(data)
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
        each = [_read_columns(data, split, part) for split, part in parts.items()]
        return {name: np.concatenate([own[name] for own in each]) for name in each[0]}

    return replace(pipeline, source=_XRays(records, classes, places, read_columns))


def _check_shards(data: str, parts: dict[str, Any], records: RecordSource) -> None:
    shards = iter(records.store.shards)
    for split, part in parts.items():
        own = [next(shards) for _ in part["shards"]]
        if identity.digest([shard.index.digest for shard in own]) != part["digest"]:
            count = sum(map(len, own))
            raise DataError(
                f"The shards {os.path.join(data, split)}-* aren't those of {MANIFEST}: they hold "
                f"{count:,} records, and it lists {part['count']:,}"
                f"{' others' if count == part['count'] else ''}. "
                "Copy them again, or run `tfpipe convert --overwrite`."
            )


class _XRays(ThreadedSource):
    """The records, with their labels in the order that was asked for."""

    unit = "images"

    def __init__(
        self,
        records: ThreadedSource,
        classes: Sequence[str],
        places: Sequence[int],
        read_columns: Callable[[], Mapping[str, np.ndarray]],
    ) -> None:
        self.records, self.classes, self._read_columns = records, tuple(classes), read_columns
        unchanged = list(places) == list(range(records.fields[LABEL].shape[0] or 0))
        self.places = None if unchanged else np.array(places)
        self.fields = {**records.fields, LABEL: Field((len(classes),), np.float32)}
        self.identity = (
            records.identity if unchanged else identity.digest([records.identity, places])
        )
        self.sources = [records]
        self.read_timings, self.workers = records.read_timings, records.workers
        self.rows_per_read = records.rows_per_read

    def __len__(self) -> int:
        return len(self.records)

    def locate(self, number: int) -> str:
        return self.records.locate(number)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        return self._relabelled(dict(self._read_columns()))

    def groups(self) -> Mapping[str, np.ndarray]:
        if PATIENT in self.columns:
            return {PATIENT: self.columns[PATIENT]}
        return self.records.groups()

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        with self.records.open() as block:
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
    file = files.stat(name := os.path.join(data, columns_file(split)))
    contents = handles.contents(file) if file else b""
    if hashlib.sha256(contents).hexdigest() != part["columns"]:
        raise DataError(
            f"{name} is missing or changed. Copy it again, or run `tfpipe convert --overwrite`."
        )
    found = {
        title: columns.from_texts(own["values"])
        if own["type"] == "text"
        else np.array(own["values"], own["type"])
        for title, own in serialization.parse_json(contents, name, 1)["columns"].items()
    }
    return found | {LABEL: as_stored(found[LABEL])}
