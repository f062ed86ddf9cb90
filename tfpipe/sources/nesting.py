"""Nested items: their named values, and copies of them."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from tfpipe.errors import DataError
from tfpipe.source import NESTING

Path = tuple[str, ...]
Form = tuple[tuple[int, ...], str]  # an array's shape, and its type: "" for plain numbers
NUMBERS = (int, float, np.number, np.bool_)
_UNCHANGING = {int, float, bool, str, bytes, *np.sctypeDict.values()} - {np.void}


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def is_samples(item: Any) -> bool:
    """Whether it is a list of dicts, as MONAI's transforms give for several crops of one scan."""
    return isinstance(item, list) and bool(item) and all(isinstance(s, Mapping) for s in item)


def _form(value: Any) -> Form | None:
    """The form of the array that would hold `value`.

    None if no single array can: its parts differ in shape or type, or mix text and numbers.
    """
    if isinstance(value, Mapping):
        return None
    if not is_sequence(value):
        if not hasattr(value, "shape"):
            value = np.asarray(value)
        dtype = getattr(value, "dtype", None)
        if getattr(dtype, "kind", "") in ("S", "U", "O"):
            return tuple(value.shape), "text"
        return tuple(value.shape), str(dtype).removeprefix("torch.") if len(value.shape) else ""
    if all(issubclass(kind, NUMBERS) for kind in set(map(type, value))):
        return (len(value),), ""
    first, *others = set(map(_form, value))
    return None if others or first is None else ((len(value), *first[0]), first[1])


def _is_array(value: Any) -> bool:
    """Whether it is an array or a tensor with an axis, or a picture."""
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return hasattr(value, "__array_interface__")


def _children(value: Any, top: bool, lists: bool) -> Mapping[str, Any] | None:
    """The named parts of a dict, a tuple or a list that is no array; None for a single value."""
    if isinstance(value, Mapping):
        named = {str(name): part for name, part in value.items()}
        if len(named) < len(value.keys()):
            raise DataError(f"The keys {list(value)} must differ as text too. Rename one.")
        return named
    if hasattr(value, "_asdict"):
        return value._asdict()
    is_record = isinstance(value, tuple) and (top or not all(map(np.isscalar, value)))
    if top and lists and isinstance(value, list):
        is_record = any(map(_is_array, value))  # as in [image, mask]
    if is_record or (lists and is_sequence(value) and _form(value) is None):
        first = ("x", "y") if top else ("0", "1")
        return dict(zip((*first, *map(str, range(2, len(value)))), value, strict=False))
    return {"x": value} if top else None


def leaves(item: Any, path: Path = (), lists: bool = True) -> Iterator[tuple[str, Any]]:
    """Yields the field name and the value of each leaf in `item`.

    Args:
        lists: False if a list is always one value, as a table's column is.
    """
    parts = None if path and type(item) is np.ndarray else _children(item, not path, lists)
    if parts is None:
        yield NESTING.join(path), item
    for name, part in (parts or {}).items():
        yield from leaves(part, (*path, name), lists)


def copied(value: Any) -> Any:
    """The item as it is now. A dataset may fill the same arrays or dict again for the next one."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind is tuple or kind is list:
        return kind([part if type(part) in _UNCHANGING else copied(part) for part in value])
    if kind is dict:
        return {k: part if type(part) in _UNCHANGING else copied(part) for k, part in value.items()}
    if hasattr(value, "detach"):  # a PyTorch tensor
        return value.clone()
    if hasattr(value, "_make"):
        return value._make(map(copied, value))
    if isinstance(value, np.ndarray | np.void | bytearray) or hasattr(value, "getpixel"):
        return value.copy()
    if isinstance(value, MutableMapping):
        own = copy.copy(value)
        for name, part in value.items():
            own[name] = copied(part)
        return own
    return value
