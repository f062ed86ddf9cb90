"""Converts the values in items to the arrays of a batch, without any silent cast."""

import operator
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.errors import DataError
from tfpipe.source import Field
from tfpipe.sources.nesting import NUMBERS, is_sequence, leaves

_SCALARS = (int, float, bool)
_DTYPE = operator.attrgetter("dtype")


@dataclass(frozen=True)
class Kind(Field):
    """A field's shape and type, and whether the user chose them."""

    given: bool = False  # in `spec`, which allows casts that lose nothing


def as_array(value: Any) -> np.ndarray:
    """`value` as an array. It raises TypeError or ValueError if no tensor can hold it."""
    if type(value) is not np.ndarray:
        if hasattr(value, "detach"):  # a PyTorch tensor
            return _of_tensor(value)
        elif isinstance(value, str | bytes):
            return np.array(value.encode() if isinstance(value, str) else value, object)
        value = _of_list(value) if is_sequence(value) else np.asarray(value)
    if value.dtype.kind in "biufc" or value.dtype.name == "bfloat16":
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    texts = value.ravel().tolist()
    for text in texts:
        if not isinstance(text, str | bytes):
            raise TypeError(f"a {type(text).__name__} is no number, text or array")
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    return np.array(encoded, object).reshape(value.shape)


def _of_tensor(tensor: Any) -> np.ndarray:
    try:
        if str(tensor.dtype) != "torch.bfloat16":
            return tensor.numpy(force=True)
        import ml_dtypes  # which TensorFlow needs too

        return tensor.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    except RuntimeError as error:
        raise TypeError(str(error).rstrip(".")) from error


def _of_list(values: Sequence[Any]) -> np.ndarray:
    kinds = set(map(type, values))
    if not all(issubclass(kind, NUMBERS) for kind in kinds):
        # NumPy would cut off a text's last zero bytes, and can't take every tensor.
        return np.stack([as_array(value) for value in values])
    array = np.asarray(values)
    if int in kinds and array.dtype.kind == "f":
        for given, held in zip(values, array.tolist(), strict=True):
            if type(given) is int and given != held:
                raise ValueError(f"{given} would be rounded in one array with the others")
    return array


def kinds_of(item: Any, title: str) -> dict[str, Kind]:
    arrays = {name: converted(value, name, title) for name, value in leaves(item)}
    return {name: Kind(array.shape, array.dtype) for name, array in arrays.items()}


def converted(value: Any, name: str, title: str) -> np.ndarray:
    """Like `as_array`, but it raises a `DataError` that names the item (`title`) and the field."""
    try:
        return as_array(value)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{title}, field {name!r}: {error}. Convert it, or use collate=."
        ) from error


def contents(item: Any) -> list[object]:
    """A checksum of each of an item's values, to tell whether two items are equal."""

    def checksum(name: str, value: Any) -> int:
        try:
            array = converted(value, name, "Item 0")
        except DataError:  # no array can hold it, but `collate` may handle it
            array = np.array([str(value)], object)
        return crc(array)

    return [checksum(*leaf) for leaf in leaves(item)]


def crc(array: np.ndarray) -> int:
    return zlib.crc32(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())


def fitted(value: Any, kind: Kind, name: str, title: str) -> np.ndarray:
    """`value` as an array of `kind`. It raises `DataError` if the shape or type doesn't fit."""
    array = converted(value, name, title)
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
    """For each of `names`, the items' values of that field. `index` numbers the items in errors."""
    if (
        set(map(type, items)) == {tuple}
        and list(names) == ["x", "y"]
        and set(map(len, items)) == {2}
    ):
        return list(zip(*items, strict=True))  # the usual cases, without a call for each item
    if set(map(type, items)) == {dict} and set(map(len, items)) == {len(names)}:
        with suppress(KeyError):
            return [list(map(operator.itemgetter(name), items)) for name in names]
    rows = []
    for number, item in zip(index, items, strict=True):
        fields = dict(leaves(item))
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
    """A fast path for values that already have the right shape and type. Otherwise None."""
    (first, *others) = set(map(type, values))
    if others or kind.dtype == object:
        return None
    if hasattr(first, "detach"):
        try:
            values = list(map(_of_tensor, values))
        except TypeError:
            return None
    elif first is not np.ndarray and first not in _SCALARS and not issubclass(first, np.number):
        return None
    if first not in _SCALARS and set(map(_DTYPE, values)) != {kind.dtype}:
        return None
    try:
        array = np.array(values)
    except ValueError:  # the shapes differ
        return None
    return array if (array.shape[1:], array.dtype) == (kind.shape, kind.dtype) else None


def pad(items: Sequence[Any], value: float = 0) -> dict[str, np.ndarray]:
    """Makes a batch of items whose shapes differ. Pass it as `collate`.

    Every axis of each field is padded with `value` to the largest size in the batch. Text is padded
    with empty strings. For another value than 0, pass `functools.partial(pad, value=-1)`.

    It returns a dict of arrays. Each field `NAME` that has an axis gains the field `NAME_mask`,
    which is true along that first axis where there is data. If the items have a field of that name
    themselves, theirs is kept instead. It raises `DataError` if the items differ in their fields,
    types or numbers of axes.
    """
    names, batch = [name for name, _ in leaves(items[0])], {}
    for name, values in zip(names, columns(items, names, range(len(items))), strict=True):
        like = max(map(as_array, values), key=np.size)  # an empty list has no type of its own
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
        if f"{name}_mask" not in names:  # the items' own field may be a segmentation mask
            batch[f"{name}_mask"] = np.arange(batch[name].shape[1]) < shapes[:, :1]
    return batch
