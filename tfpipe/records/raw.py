"""Features that hold an array's bytes, and the protobuf framing that lets us skip copying them."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tfpipe.errors import DataError
from tfpipe.plan import Rows
from tfpipe.records.examples import Example
from tfpipe.records.examples import features as features_of
from tfpipe.records.framing import OVERHEAD
from tfpipe.records.store import OpenStore

Parse = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None


@dataclass(frozen=True)
class FloatFeature:
    """In a feature spec: a few floats, which are parsed without TensorFlow."""

    count: int


@dataclass(frozen=True)
class RawFeature:
    """In a feature spec: a bytes feature that holds a little-endian array of a fixed shape.

    Where it is the record's last feature, as in the files that tfpipe writes, it goes from the
    file into the batch with no copy in between. `field` gives it another name in the batch.
    """

    shape: tuple[int, ...]
    dtype: Any = "uint8"  # NumPy's or TensorFlow's
    field: str | None = None

    @property
    def numpy_dtype(self) -> np.dtype:
        name = getattr(self.dtype, "__name__", str(self.dtype))
        if re.fullmatch(r"(u?int|float)[0-9]+", name):
            return np.dtype(name)
        import tensorflow as tf  # to which "float", for one, means float32

        return np.dtype(tf.as_dtype(self.dtype).as_numpy_dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def opening(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a message's field `number`."""
    return bytes([number << 3 | 2]) + varint(size)


def entry_opening(name: str, size: int, floats: bool = False) -> bytes:
    """What precedes the value in a `Features` entry of one bytes value, or of packed floats."""
    key = name.encode()
    value = opening(1, size)  # BytesList.value, or FloatList.value
    value = opening(2 if floats else 1, len(value) + size) + value  # in a Feature
    value = opening(1, len(key)) + key + opening(2, len(value) + size) + value
    return opening(1, len(value) + size) + value


def serialize(features: Mapping[str, Any], name: str, value: bytes) -> bytes:
    """An ordinary `tf.train.Example` whose last feature is `value`.

    Args:
        features: The others, each as in `{"float_list": {"value": [0.5]}}`.
    """
    others = Example(features={"feature": features}).features.SerializeToString(deterministic=True)
    body = others + entry_opening(name, len(value)) + value
    return opening(1, len(body)) + body


def largest_raw(spec: Mapping[str, object]) -> tuple[str, RawFeature] | None:
    raw = [(name, feature) for name, feature in spec.items() if isinstance(feature, RawFeature)]
    return max(raw, key=lambda item: item[1].nbytes, default=None)


def read_raw(
    opened: OpenStore, rows: Rows, name: str, feature: RawFeature
) -> tuple[list[bytes], np.ndarray]:
    """The records without the feature `name`, and the array that it was read into."""
    index, size = rows.index, feature.nbytes

    def fault(number: int) -> DataError:
        return DataError(
            f"{opened.store.locate(number)} has no feature {name!r} of {size:,} bytes "
            f"({feature.numpy_dtype}, shape {feature.shape}). Compare the spec with the features "
            "that `tfpipe inspect` shows for this file."
        )

    too_short = index[opened.store.sizes[index] < size + OVERHEAD]
    if len(too_short):
        raise fault(too_short[0])
    array, places = rows.room(feature.field or name, feature.shape, feature.numpy_dtype)
    flat = array.reshape(-1).view(np.uint8).data
    values = [flat[place * size : (place + 1) * size] for place in places]
    heads = opened.read(index, values)
    mark = entry_opening(name, size)
    for row, head in enumerate(heads):
        whole, smaller = _example_openings(len(head) + size, len(mark) + size)
        if head.endswith(mark) and head.startswith(whole):
            heads[row] = smaller + head[len(whole) : -len(mark)]
            continue
        try:  # another writer's order of features
            example = Example.FromString(head + values[row].tobytes())
            (value,) = example.features.feature[name].bytes_list.value
            values[row][:] = value
        except (DecodeError, ValueError):
            raise fault(index[row]) from None
        del example.features.feature[name]
        heads[row] = example.SerializeToString()
    return heads, array


def read_floats(record: bytes, name: str, mark: bytes, size: int) -> bytes:
    """The `size` bytes of a feature whose `entry_opening` is `mark`; else another number of bytes.

    Searching for the mark is much faster than parsing the record.
    """
    _, found, rest = record.partition(mark)
    if found and mark not in rest:
        return rest[:size]
    kind, values = features_of(record).get(name, ("", ()))
    return np.array(values if kind == "float" else (), "<f4").tobytes()


@functools.lru_cache(4096)
def _example_openings(size: int, removed: int) -> tuple[bytes, bytes]:
    """How an example of `size` bytes begins, and how it would without its last `removed` bytes."""
    body = next(size - n for n in range(2, 12) if len(opening(1, max(size - n, 0))) <= n)
    return opening(1, max(body, 0)), opening(1, max(body - removed, 0))
