"""Features of a known type and shape, read without TensorFlow and a block of records at a time."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tfpipe.core.blocks import Block, Ragged
from tfpipe.core.requests import Rows
from tfpipe.core.source import Field
from tfpipe.errors import DataError
from tfpipe.records import examples
from tfpipe.records.framing import OVERHEAD
from tfpipe.records.store import OpenRecords
from tfpipe.storage.ranges import Destination

ParseOption = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None


@dataclass(frozen=True)
class RawFeature:
    """Describes, in a feature spec, a bytes feature that holds a little-endian array.

    `shape` is one example's shape, and `dtype` is a NumPy or TensorFlow type, or its name. `field`
    gives the array another name in the batch. A record whose feature has another size raises
    `DataError` when it is read.

    If it is the record's last feature, as the largest array is in the files that tfpipe writes, it
    goes from the file into the batch without a copy.
    """

    shape: tuple[int, ...]
    dtype: Any = "uint8"  # NumPy's or TensorFlow's
    field: str | None = None

    @property
    def numpy_dtype(self) -> np.dtype:
        """`dtype` as a NumPy type."""
        name = getattr(self.dtype, "__name__", str(self.dtype))
        if re.fullmatch(r"(u?int|float)[0-9]+", name):
            return np.dtype(name)
        import tensorflow as tf  # its names differ from NumPy's: "float" is float32

        return np.dtype(tf.as_dtype(self.dtype).as_numpy_dtype)

    @property
    def nbytes(self) -> int:
        """The size of one example's array, in bytes."""
        return math.prod(self.shape) * self.numpy_dtype.itemsize


_SMALL_RECORD = 2**14  # bytes
_ADVICE = "Compare the spec with the features that `tfpipe inspect` shows for this file."


@dataclass(frozen=True)
class Feature:
    """How one of the batch's fields is stored.

    Attributes:
        encoding: The list that holds the values: "int64", "float" or "bytes". Or "raw", for one
            bytes value that holds them all, little-endian.
        dtype: In the batch; `object` for text.
        varies: Whether the first axis may be shorter than `shape` says. Batches are padded with
            zeros, and get the lengths as `FIELD_length`. If `shape` starts with None, each step is
            padded to its longest.
        default: The value of a record that lacks it, if that is allowed.
    """

    field: str
    encoding: str
    shape: tuple[Any, ...]
    dtype: np.dtype
    varies: bool = False
    default: Any = dataclasses.field(default=None, compare=False)

    @cached_property
    def stored_dtype(self) -> np.dtype:
        return np.dtype({"int64": "<i8", "float": "<f4"}.get(self.encoding, self.dtype))

    @cached_property
    def nbytes(self) -> int:
        """Of the values, if they are stored as an array's bytes; else 0."""
        if None in self.shape or self.encoding not in ("raw", "float"):
            return 0
        return math.prod(self.shape) * self.stored_dtype.itemsize

    def __str__(self) -> str:
        shape = f"shape {'up to ' * self.varies}{self.shape}"
        if self.encoding == "raw":
            return f"{self.nbytes:,} bytes ({self.dtype}, {shape})"
        kind = {"int64": "integers", "float": "floats", "bytes": "texts"}[self.encoding]
        if None in self.shape:
            return f"{kind} of the shape {self.shape}"
        return f"{math.prod(self.shape):,} {kind} ({shape})"


Features = Mapping[str, Feature]  # by their names in the record


def floats(name: str, count: int) -> Feature:
    """A feature of `count` float32 values."""
    return Feature(name, "float", (count,), np.dtype(np.float32))


def fields_of(features: Features) -> dict[str, Field]:
    fields = {f.field: Field(f.shape, f.dtype, fill=_padding(f)) for f in features.values()}
    lengths = {f"{f.field}_length": Field((), np.int64) for f in features.values() if f.varies}
    return lengths | fields


def _padding(feature: Feature) -> object:
    if None not in feature.shape:
        return None
    return b"" if feature.dtype == object else 0


def largest(features: Features) -> str | None:
    """The feature that is written last, so that it can be read straight into the batch."""
    name = max(sorted(features), key=lambda name: features[name].nbytes, default=None)
    if name is not None and features[name].nbytes:
        return name
    return None


def read_last(
    opened: OpenRecords, rows: Rows, name: str, feature: Feature
) -> tuple[list[bytes], np.ndarray]:
    """Reads records whose last feature, `name`, goes straight from the file into an array.

    It returns the records without that feature, and the array. A record in which the feature isn't
    last is parsed the slow way.
    """
    index = rows.index
    size = feature.nbytes
    locate = opened.store.locate
    too_short = index[opened.store.sizes[index] < size + OVERHEAD]
    if too_short.size:
        raise _fault(locate(too_short[0]), name, feature)
    array, places = rows.room(feature.field, feature.shape, feature.dtype)
    flat = array.reshape(-1).view(np.uint8)
    starts = np.multiply(places, size)
    heads = opened.read(index, rows.epoch, Destination(flat, starts, size))
    mark = examples.entry_opening(name, size, floats=feature.encoding == "float")
    rest = [_without(head, mark, size) for head in heads]
    try:  # it fails if `mark` stood inside another feature's value
        examples.Entries.FromString(b"".join(filter(None, rest)))
    except DecodeError:
        rest = [b""] * len(rest)
    for row in [row for row, record_rest in enumerate(rest) if not record_rest]:
        try:  # another writer's order of features
            record = heads[row] + flat[starts[row] :][:size].tobytes()
            example = examples.Example.FromString(record)
            array[places[row]] = _values(example.features.feature[name], feature)
        except (DecodeError, ValueError):
            raise _fault(locate(index[row]), name, feature) from None
        del example.features.feature[name]
        rest[row] = example.SerializeToString()
    return rest, array


def _without(head: bytes, mark: bytes, size: int) -> bytes:
    """The example without its last feature, or b"" if it doesn't end with that feature.

    `head` is the record without its last `size` bytes, and `mark` is what must precede those.
    """
    whole, smaller = examples.example_openings(len(head) + size, len(mark) + size)
    fits = head.endswith(mark) and head.startswith(whole) and len(head) >= len(whole) + len(mark)
    if not fits:
        return b""
    return smaller + head[len(whole) : -len(mark)]


def parse(
    records: Sequence[bytes],
    features: Features,
    locate: Callable[[int], str],
    sizes: np.ndarray,
    forbid_others: bool,
) -> Block:
    """Parses `features` from each record.

    Args:
        locate: Names a record by its position in `records`.
        sizes: The steps' numbers of rows.
        forbid_others: Whether any other feature in a record is an error.
    """
    block: Block = {}
    # Joining large records would copy more than it saves.
    serialized = None
    if sum(map(len, records)) < _SMALL_RECORD * len(records):
        serialized = _columns(records, features, forbid_others)
    if serialized is not None:
        for name, feature in features.items():
            array = None if feature.varies else _together(serialized[name], feature)
            if array is not None:
                block[feature.field] = array
    left = {name: feature for name, feature in features.items() if feature.field not in block}
    if serialized is not None and not left:
        return block

    parsed = list(map(examples.feature_messages, records))
    for row, stored in enumerate(parsed if forbid_others else ()):
        others = stored.keys() - features.keys()
        if others:
            raise DataError(
                f"{locate(row)} has the feature {min(others)!r}, which the records that 'auto' "
                "sampled lack. Pass a feature spec, or pick features with fields=."
            )
    for name, feature in left.items():
        rows = [
            _row(stored, name, feature, partial(locate, row)) for row, stored in enumerate(parsed)
        ]
        if feature.varies:
            block.setdefault(f"{feature.field}_length", np.array(list(map(len, rows)), np.int64))
        block[feature.field] = _stacked(rows, feature, sizes)
    return block


def _row(stored: Any, name: str, feature: Feature, where: Callable[[], str]) -> np.ndarray:
    if name not in stored:
        if feature.default is None or not stored:
            raise _fault(where(), name, feature)
        return feature.default
    try:
        values = _values(stored[name], feature)
    except ValueError:
        raise _fault(where(), name, feature) from None
    if feature.varies and len(values) > (feature.shape[0] or len(values)):
        raise _fault(where(), name, feature)
    return values


def _stacked(rows: list[np.ndarray], feature: Feature, sizes: np.ndarray) -> np.ndarray | Ragged:
    if not feature.varies:
        return np.stack(rows)

    def padded(some: list[np.ndarray], length: int) -> np.ndarray:
        shape = len(some), length, *feature.shape[1:]
        array = np.full(shape, b"" if feature.dtype == object else 0, feature.dtype)
        for out, values in zip(array, some, strict=True):
            out[: len(values)] = values
        return array

    if feature.shape[0] is not None:
        return padded(rows, feature.shape[0])
    steps = (rows[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(sizes)]))
    return Ragged.of([padded(step, max(map(len, step))) for step in steps])


def _columns(
    records: Sequence[bytes], features: Features, forbid_others: bool
) -> dict[str, list[bytes]] | None:
    """Each feature's serialized values, from one parse. None if the records' features differ."""
    try:
        entries = examples.Entries.FromString(b"".join(records)).features.entries
    except DecodeError:
        return None
    keys = entries.keys[:]
    values = entries.values
    count = len(records)
    first = keys[: len(keys) // count]
    same = keys == first * count and len(keys) == len(values) and len(set(first)) == len(first)
    names = [name.encode() for name in features]
    if not same or not set(names) <= set(first) or (forbid_others and len(first) > len(names)):
        return None
    if keys and min(map(len, records)) <= 2:  # an empty record, hidden by one with repeats
        return None
    return {name.decode(): values[first.index(name) :: len(first)] for name in names}


def _together(values: Sequence[bytes], feature: Feature) -> np.ndarray | None:
    """A fast path that decodes all rows at once. None if it can't prove that each row fits."""
    count = len(values)
    joined = b"".join(values)
    if feature.nbytes:
        opening = examples.value_opening(feature.nbytes, floats=feature.encoding == "float")
        if set(map(len, values)) == {len(opening) + feature.nbytes}:
            rows = np.frombuffer(joined, np.uint8).reshape(count, -1)
            if rows[:, : len(opening)].tobytes() == opening * count:
                array = rows[:, len(opening) :].copy().view(feature.stored_dtype)
                return array.reshape(count, *feature.shape).astype(feature.dtype, copy=False)
    elif not feature.shape and len({value[0] if len(value) > 2 else None for value in values}) == 1:
        # All have one type, and none is empty, so the total shows whether any has two values.
        try:  # parsing messages end to end joins their lists
            merged = getattr(
                examples.FeatureMessage.FromString(joined), f"{feature.encoding}_list"
            ).value
        except DecodeError:
            return None
        if len(merged) == count:
            with suppress(ValueError):
                return _in_own_type(np.array(merged[:], feature.stored_dtype), feature)
    return None


def _values(stored: Any, feature: Feature) -> np.ndarray:
    """One record's array. Another type or size raises ValueError."""
    if feature.encoding == "raw":
        kind = "bytes_list"
    else:
        kind = f"{feature.encoding}_list"
    if stored.WhichOneof("kind") not in (kind, None):
        raise ValueError("another type")
    values = getattr(stored, kind).value[:]
    if feature.encoding == "raw":
        (data,) = values or [b""]
        array = np.frombuffer(data, feature.dtype)
    else:
        array = _in_own_type(np.array(values, feature.stored_dtype), feature)
    if not feature.varies:
        return array.reshape(feature.shape)
    rest = feature.shape[1:]
    return array.reshape(array.size // max(math.prod(rest), 1), *rest)


def _in_own_type(stored: np.ndarray, feature: Feature) -> np.ndarray:
    array = stored.astype(feature.dtype, copy=False)
    if array is not stored and feature.encoding == "int64" and (array != stored).any():
        raise ValueError("a value doesn't fit the type")
    return array


def _fault(where: str, name: str, feature: Feature) -> DataError:
    return DataError(f"{where} has no feature {name!r} of {feature}. {_ADVICE}")
