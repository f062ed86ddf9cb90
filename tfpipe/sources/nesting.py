"""Flattens a nested item into named values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfpipe.errors import DataError
from tfpipe.source import NESTING

Path = tuple[str, ...]
Form = tuple[tuple[int, ...], bool]  # an array's shape, and whether it holds text
NUMBERS = (int, float, np.number, np.bool_)


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def is_samples(item: Any) -> bool:
    """Whether it is a list of dicts, as MONAI's transforms give for several crops of one scan."""
    return isinstance(item, list) and bool(item) and all(isinstance(s, Mapping) for s in item)


def _form(value: Any) -> Form | None:
    """The form of the array that would hold `value`.

    None if no single array can: its parts differ in shape, or mix text and numbers.
    """
    if isinstance(value, Mapping):
        return None
    if not is_sequence(value):
        if not hasattr(value, "shape"):
            value = np.asarray(value)
        kind = getattr(getattr(value, "dtype", None), "kind", "")
        return tuple(value.shape), kind in ("S", "U", "O")
    if all(issubclass(kind, NUMBERS) for kind in set(map(type, value))):
        return (len(value),), False
    first, *others = set(map(_form, value))
    return None if others or first is None else ((len(value), *first[0]), first[1])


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
