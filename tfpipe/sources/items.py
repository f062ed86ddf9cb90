"""From items of any usual kind to the arrays of a batch, with no silent cast."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.errors import DataError
from tfpipe.source import NESTING, Field

Path = tuple[str, ...]
_SCALARS = (int, float, bool)


@dataclass(frozen=True)
class Kind(Field):
    given: bool = False  # by the user, who thereby allows casts that lose nothing


def children(value: Any, top: bool) -> Mapping[str, Any] | None:
    """The named parts of a dict or a tuple; None for a single value."""
    if isinstance(value, Mapping):
        return {str(name): part for name, part in value.items()}
    if hasattr(value, "_asdict"):
        return value._asdict()
    is_record = (
        isinstance(value, list) and any(np.ndim(part) for part in value[:1]) and len(value) < 4
    )
    if top and (isinstance(value, tuple) or (is_record and len({np.shape(p) for p in value}) > 1)):
        return dict(zip(("x", "y", *map(str, range(2, len(value)))), value, strict=False))
    if isinstance(value, tuple) and not all(map(np.isscalar, value)):
        return dict(zip(map(str, range(len(value))), value, strict=True))
    return {"x": value} if top else None


def leaves(item: Any, path: Path = ()) -> Iterator[tuple[str, Any]]:
    """Each single value, under its name."""
    parts = children(item, not path)
    if parts is None:
        yield NESTING.join(path), item
    for name, part in (parts or {}).items():
        yield from leaves(part, (*path, name))


def as_array(value: Any) -> np.ndarray:
    """Raises TypeError or ValueError for what no tensor can hold."""
    if type(value) is not np.ndarray:
        if hasattr(value, "detach"):  # a PyTorch tensor
            value = value.numpy(force=True)
        elif isinstance(value, str | bytes):
            return np.array(value.encode() if isinstance(value, str) else value, object)
        value = np.asarray(value)
    if value.dtype.kind in "biufc":
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    texts = value.ravel().tolist()
    for text in texts:
        if not isinstance(text, str | bytes):
            raise TypeError(f"a {type(text).__name__} is no number, text or array")
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    return np.array(encoded, object).reshape(value.shape)


def kinds_of(item: Any, title: str) -> dict[str, Kind]:
    arrays = {name: _converted(value, name, title) for name, value in leaves(item)}
    return {name: Kind(array.shape, array.dtype) for name, array in arrays.items()}


def _converted(value: Any, name: str, title: str) -> np.ndarray:
    try:
        return as_array(value)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{title}, field {name!r}: {error}. Convert it, or use collate=."
        ) from error


def fitted(value: Any, kind: Kind, name: str, title: str) -> np.ndarray:
    array = _converted(value, name, title)
    sizes = zip(kind.shape, array.shape, strict=False)
    if array.ndim == len(kind.shape) and all(want in (None, have) for want, have in sizes):
        if array.dtype == kind.dtype or not array.size:
            return array.astype(kind.dtype, copy=False)
        if kind.given and object not in (array.dtype, kind.dtype):
            with np.errstate(all="ignore"):
                cast = array.astype(kind.dtype)
            rounded = array.dtype.kind == cast.dtype.kind == "f"
            if (np.isinf(cast) == np.isinf(array) if rounded else cast == array).all():
                return cast
    raise DataError(
        f"{title}, field {name!r} is {Kind(array.shape, array.dtype)}, but {kind} is expected. "
        "Make the items alike, or give spec= or collate=."
    )


def columns(
    items: Sequence[Any], names: Sequence[str], index: Sequence[int]
) -> list[Sequence[Any]]:
    """The items' values, a field at a time."""
    if (
        set(map(type, items)) == {tuple}
        and list(names) == ["x", "y"]
        and set(map(len, items)) == {2}
    ):
        return list(zip(*items, strict=True))  # the usual case, without a call for each item
    rows = []
    for number, item in zip(index, items, strict=True):
        fields = item if type(item) is dict and list(item) == names else dict(leaves(item))
        if fields.keys() != set(names):
            raise DataError(f"Item {number} has the fields {list(fields)}, not {list(names)}.")
        rows.append([fields[name] for name in names])
    return list(zip(*rows, strict=True))


def stack(
    items: Sequence[Any], kinds: dict[str, Kind], index: Sequence[int]
) -> dict[str, np.ndarray]:
    arrays = {}
    for (name, kind), values in zip(kinds.items(), columns(items, list(kinds), index), strict=True):
        if (array := _stacked_if_alike(values, kind)) is None:
            pairs = zip(values, index, strict=True)
            array = np.stack([fitted(value, kind, name, f"Item {n}") for value, n in pairs])
        arrays[name] = array
    return arrays


def _stacked_if_alike(values: Sequence[Any], kind: Kind) -> np.ndarray | None:
    (first, *others) = set(map(type, values))
    if others or kind.dtype == object:
        return None
    if hasattr(first, "detach"):
        values = [value.numpy(force=True) for value in values]
    elif first is not np.ndarray and first not in _SCALARS and not issubclass(first, np.number):
        return None
    if first not in _SCALARS and {(v.shape, v.dtype) for v in values} != {(kind.shape, kind.dtype)}:
        return None
    array = np.array(values)
    return array if (array.shape[1:], array.dtype) == (kind.shape, kind.dtype) else None


def pad(items: Sequence[Any], value: float = 0) -> dict[str, np.ndarray]:
    """A `collate` that pads every axis to the batch's longest.

    Each field that has an axis gains `NAME_mask`, which is true along its first axis where there
    is data. For another value, use `functools.partial(pad, value=-1)`.
    """
    names, batch = [name for name, _ in leaves(items[0])], {}
    for name, values in zip(names, columns(items, names, range(len(items))), strict=True):
        like = as_array(max(values, key=np.size))  # an empty list has no type of its own
        kind = Kind((None,) * like.ndim, like.dtype)
        arrays = [fitted(v, kind, name, f"Row {row}") for row, v in enumerate(values)]
        if not like.ndim:
            batch[name] = np.stack(arrays)
            continue
        shapes = np.array([array.shape for array in arrays])
        fill = b"" if like.dtype == object else value
        batch[name] = np.full((len(arrays), *np.maximum(shapes.max(axis=0), 1)), fill, like.dtype)
        for row, array in zip(batch[name], arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
        batch[f"{name}_mask"] = np.arange(batch[name].shape[1]) < shapes[:, :1]
    return batch
