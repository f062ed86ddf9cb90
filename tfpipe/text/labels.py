"""Labels as arrays: a class or number for each example, a vector, or one for each token."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.errors import DataError, UsageError

IGNORED = -100  # Hugging Face's mark for a token that has no label
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Labels:
    values: np.ndarray
    classes: tuple[Any, ...] | None
    per_token: bool = False


def from_values(labels: Any, lengths: np.ndarray, classes: Sequence[Any] | None) -> Labels:
    if len(labels) != len(lengths):
        raise DataError(f"There are {len(lengths):,} sequences but {len(labels):,} labels.")
    if np.ndim(next(iter(labels))) == 0:
        return _encode(labels, classes, lambda row: f"Label {row}")
    sizes = np.array([np.size(label) for label in labels])
    if (sizes != lengths).any():
        if (sizes == sizes[0]).all() and classes is None:
            return Labels(np.array(labels, np.float32), None)
        row = int((sizes != lengths).argmax())
        raise DataError(
            f"Sequence {row} has {lengths[row]} tokens but {sizes[row]} labels. "
            f"Give each token one, and {IGNORED} where there is none."
        )
    flat = np.array([value for label in labels for value in label], object)
    rows = np.repeat(np.arange(len(sizes)), sizes)[flat != IGNORED]
    known = _encode(
        flat[flat != IGNORED].tolist(), classes, lambda at: f"A label of row {rows[at]}"
    )
    values = np.full(len(flat) + 1, IGNORED, known.values.dtype)
    values[:-1][flat != IGNORED] = known.values
    return Labels(values, known.classes, per_token=True)


def from_names(
    names: Sequence[str],
    codes: np.ndarray,
    classes: Sequence[Any] | None,
    where: Callable[[int], str],
) -> Labels:
    """For a file, in which all labels are text. `codes` are positions in `names`."""
    numbers = [bool(_NUMBER.fullmatch(name)) for name in names]
    values: Sequence[Any] = names
    if all(numbers) and not any(isinstance(name, str) for name in classes or ()):
        values = list(map(float, names))
        values = list(map(int, values)) if all(v.is_integer() for v in values) else values
    elif classes is None:
        commas = [bool(_NUMBER.fullmatch(name.replace(",", "."))) for name in names]
        if all(commas) or 2 * np.bincount(codes)[numbers].sum() > len(codes):
            odd = numbers.index(False)
            raise DataError(
                f"{where(odd)} is {names[odd]!r}, among numbers. Correct it (decimals take a "
                "point), or list all names in classes=."
            )
        spellings: dict[str, str] = {}
        for at, name in enumerate(names):
            plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            if (first := spellings.setdefault(plain, name)) != name:
                raise DataError(
                    f"{where(at)} is {name!r}, and an earlier one {first!r}. Spell them alike, "
                    "or list both in classes=."
                )
    distinct = _encode(values, classes, where)
    return Labels(distinct.values[codes], distinct.classes)


def _encode(labels: Any, classes: Sequence[Any] | None, where: Callable[[int], str]) -> Labels:
    if classes is None:
        try:
            values = np.asarray(labels)
        except ValueError:
            raise DataError("Some labels are single values, and some are lists.") from None
        if values.dtype.kind == "f":
            for row in np.flatnonzero(~np.isfinite(values))[:1]:
                raise DataError(f"{where(row)} is {values[row]}. Correct it, or leave it out.")
            return Labels(values.astype(np.float32), None)
        if values.dtype.kind in "biu":
            numbered = len(values) and 0 <= values.min() <= values.max() < 2**20
            named = tuple(range(int(values.max()) + 1)) if numbered else None
            return Labels(values.astype(np.int64), named)
        for row, label in enumerate(labels):
            if not isinstance(label, str):
                raise DataError(f"{where(row)} is {label!r}, among names. Correct it.")
        classes = sorted(set(map(str, labels)))
    position = {name: number for number, name in enumerate(classes)}
    if len(position) != len(classes):
        raise UsageError("classes names a class twice.")
    for row, label in enumerate(labels):
        if label not in position:
            raise DataError(f"{where(row)} is {label!r}, which is not in `classes`. Add it there.")
    return Labels(np.array([position[label] for label in labels], np.int64), tuple(classes))
