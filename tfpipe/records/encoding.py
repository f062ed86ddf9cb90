"""Encodes a dict of numbers, text and arrays as a `tf.train.Example`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfpipe.errors import DataError
from tfpipe.records import examples, framing, raw, schema
from tfpipe.records.features import Feature, Features, largest
from tfpipe.source import NESTING, check_fields


class Encoded(NamedTuple):
    record: bytes
    features: Features


def encode(example: Any, where: str, last: str | None = None) -> Encoded:
    """The record of `example`, and how its features are stored. `where` names it in errors.

    `last` is the feature that ends the record, and so can be read without a copy. By default it is
    the largest array.
    """
    if not isinstance(example, Mapping) or not example:
        raise DataError(f"{where} must be a dict of numbers, text and arrays: {example!r:.100}")
    check_fields(example, where.lower())
    features, arrays = {}, {}
    for path, value in _leaves(example, (), where):
        name = "/".join(path)
        if name in features:
            raise DataError(f"{where} has two fields that are both stored as {name!r}. Rename one.")
        try:
            arrays[name] = array = _array(value)
        except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            raise DataError(f"{where}, field {name!r}, can't be stored: {error}.") from error
        untyped = isinstance(value, list | tuple) and not value
        encoding = schema.UNKNOWN if untyped else _encoding(array)
        features[name] = Feature(NESTING.join(path), encoding, array.shape, array.dtype)

    last = last or largest(features)
    # protobuf before 6.30 takes no dict as a map's value.
    others = {
        n: examples.Feature(**_feature(features[n], a)) for n, a in arrays.items() if n != last
    }
    if last is None:
        record = examples.Example(features={"feature": others}).SerializeToString(
            deterministic=True
        )
    elif features[last].nbytes <= framing.MAX_RECORD_BYTES:
        data = arrays[last].astype(features[last].stored_dtype, copy=False).tobytes()
        record = raw.serialize(others, last, data, floats=features[last].encoding == "float")
    else:
        raise _too_large(where)
    if len(record) > framing.MAX_RECORD_BYTES:
        raise _too_large(where)
    return Encoded(record, features)


def _too_large(where: str) -> DataError:
    return DataError(f"{where} is above the limit of {framing.MAX_RECORD_BYTES:,} bytes. Split it.")


def _leaves(value: Any, path: tuple[str, ...], where: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(value, Mapping):
        yield path, value
        return
    for name, inner in value.items():
        if not isinstance(name, str):
            raise DataError(f"{where} has a field whose name, {name!r}, is not text.")
        yield from _leaves(inner, (*path, name), where)


def _array(value: Any) -> np.ndarray:
    """`value` as an array. Text becomes bytes, and Python's floats float32, as in TensorFlow."""
    if isinstance(value, str | bytes | bytearray | os.PathLike):
        return np.array(_text(value), object)
    array = np.asarray(value)
    if array.dtype.kind in "SUO":  # from `value` again, since NumPy's strings drop trailing zeros
        cells = np.array(value if isinstance(value, list | tuple) else array, object)
        return np.array(list(map(_text, cells.ravel())), object).reshape(cells.shape)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"its type is {array.dtype}")
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if array.dtype == np.float64 and not hasattr(first, "dtype"):
        with np.errstate(over="raise", under="ignore"):
            narrow = array.astype(np.float32)
        if ((np.abs(array) > 2**24) & (narrow != array)).any():
            raise ValueError("float32 would round away whole numbers. Pass it as np.float64")
        return narrow
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def _text(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        return os.fsencode(value) if isinstance(value, os.PathLike) else value.encode()
    raise TypeError(f"{value!r:.60} is not text, nor a number among numbers")


def _encoding(array: np.ndarray) -> str:
    """A protobuf list if that is exact and not much larger or slower. Otherwise "raw" bytes."""
    dtype = array.dtype
    if dtype.kind == "O":
        return "bytes"
    if dtype == np.float32 or (dtype == np.float16 and not array.ndim):
        return "float"
    if dtype.kind in "biu" and dtype != np.uint64:
        is_list = array.ndim == 1 and (dtype.kind == "b" or dtype.itemsize >= 4)
        return "int64" if is_list or not array.ndim else "raw"
    return "raw"


def _feature(feature: Feature, array: np.ndarray) -> dict[str, Any]:
    if feature.encoding == schema.UNKNOWN:
        return {}
    if feature.encoding == "raw":
        return {"bytes_list": {"value": [array.tobytes()]}}
    values = array.astype(feature.stored_dtype, copy=False).ravel().tolist()
    return {f"{feature.encoding}_list": {"value": values}}
