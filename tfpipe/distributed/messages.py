"""The values that ranks exchange, as bytes. Unlike pickle, decoding them runs no code."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tfpipe.errors import UsageError

C = TypeVar("C", bound=type)
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, dict)}
_sendable_classes: dict[str, type] = {}


def sendable(kind: C) -> C:
    """Lets ranks exchange a dataclass or named tuple. No other class is ever built."""
    _sendable_classes[kind.__name__] = kind
    return kind


def encode(value: object) -> bytes:
    blobs: list[Any] = []

    def as_json(value: Any) -> Any:
        """A single value is itself. Any other is a list of its kind and its parts."""
        if isinstance(value, np.ndarray) and value.dtype == object:
            return ["objects", value.shape, as_json(value.ravel().tolist())]
        if isinstance(value, np.ndarray | np.generic):
            blobs.append(value.tobytes())
            dtype = value.dtype.name if value.dtype.kind == "V" else value.dtype.str  # bfloat16
            return ["array" if isinstance(value, np.ndarray) else "number", dtype, value.shape]
        if value is None or isinstance(value, int | float | str):
            return value
        if value is ...:
            return ["..."]
        if isinstance(value, bytes):
            blobs.append(value)
            return ["bytes", len(value)]
        if isinstance(value, Path):
            return ["path", str(value)]
        if _sendable_classes.get(type(value).__name__) is type(value):
            parts = value if isinstance(value, tuple) else _field_values(value)
            return [type(value).__name__, *map(as_json, parts)]
        if isinstance(value, dict):
            return ["dict", *map(as_json, value.items())]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", *map(as_json, value)]
        raise UsageError(f"Ranks can't exchange {value!r:.100}. Use numbers, text or arrays.")

    text = json.dumps(as_json(value)).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *blobs])


def _field_values(value: Any) -> list[Any]:
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def decode(data: Any) -> Any:
    """`data` is any buffer. Bytes after the message are ignored."""
    rest = memoryview(data).cast("B")

    def take(count: int) -> memoryview:
        nonlocal rest
        taken = rest[:count]
        rest = rest[count:]
        return taken

    def restored(as_json: Any) -> Any:
        if not isinstance(as_json, list):
            return as_json
        kind, *parts = as_json
        if kind == "objects":
            return np.fromiter(restored(parts[1]), object).reshape(parts[0])
        if kind in ("array", "number"):
            dtype = np.dtype(parts[0])
            shape = parts[1]
            array = np.frombuffer(take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
            return array.copy() if kind == "array" else array[()]
        if kind == "...":
            return ...
        if kind == "bytes":
            return bytes(take(parts[0]))
        if kind == "path":
            return Path(parts[0])
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(restored, parts))
        return _sendable_classes[kind](*map(restored, parts))

    return restored(json.loads(bytes(take(int.from_bytes(take(8), "little")))))
