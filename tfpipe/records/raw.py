"""Features that hold an array's bytes, and the protobuf framing to read them without a copy.

An "opening" is the tags and lengths that precede a value on the wire.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.records.examples import Example

Parse = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None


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


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def opening(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a message's field `number`."""
    return bytes([number << 3 | 2]) + varint(size)


@functools.lru_cache(256)
def value_opening(size: int, floats: bool = False) -> bytes:
    """What precedes the value in a `Feature` of one bytes value, or of packed floats."""
    value = opening(1, size)  # BytesList.value, or FloatList.value
    return opening(2 if floats else 1, len(value) + size) + value


@functools.lru_cache(256)
def entry_opening(name: str, size: int, floats: bool = False) -> bytes:
    """What precedes such a value in the entry `name` of a `Features` message."""
    key, value = name.encode(), value_opening(size, floats)
    value = opening(1, len(key)) + key + opening(2, len(value) + size) + value
    return opening(1, len(value) + size) + value


def serialize(features: Mapping[str, Any], name: str, value: bytes, floats: bool = False) -> bytes:
    """An ordinary `tf.train.Example` whose last feature is `value`.

    Args:
        features: The other features, each an `examples.Feature`.
    """
    others = Example(features={"feature": features}).features.SerializeToString(deterministic=True)
    others += entry_opening(name, len(value), floats)
    return b"".join([opening(1, len(others) + len(value)), others, value])


@functools.lru_cache(4096)
def example_openings(size: int, removed: int) -> tuple[bytes, bytes]:
    """How an example of `size` bytes begins, and how it would without its last `removed` bytes."""
    body = next(size - n for n in range(2, 12) if len(opening(1, max(size - n, 0))) <= n)
    return opening(1, max(body, 0)), opening(1, max(body - removed, 0))
