"""Facts about examples that are known without reading them: an array for each name."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfpipe.console import warn
from tfpipe.errors import some_names
from tfpipe.tables import cells
from tfpipe.tables.cells import key

_FIXED_WIDTH = 64  # longer texts are objects, since NumPy pads every string to the longest
_PERSON = re.compile(r"(patient|person)(id)?|(subject|participant)id|mrn")


class Columns(dict[str, np.ndarray]):
    """A dict that also finds a name in another case or spacing."""

    def __missing__(self, name: str) -> np.ndarray:
        alike = [title for title in self if key(title) == key(str(name))]
        if len(alike) != 1:
            raise KeyError(f"There is no column {name!r}. Columns: {some_names(self) or 'none'}.")
        return self[alike[0]]


def names_a_person(title: str) -> bool:
    """Whether such a column says whose row it is, as `Patient ID` and `image/patient` do."""
    return bool(_PERSON.fullmatch(key(re.split("[/.]", title)[-1])))


def person_columns(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {title: values for title, values in columns.items() if names_a_person(title)}


def distinct(names: Iterable[str]) -> list[str]:
    """The names, made unique: one that is taken gets a number, as in `length_1`."""
    taken: dict[str, None] = {}
    for name in names:
        tries = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        taken[next(free for free in tries if free not in taken)] = None
    return list(taken)


def named(columns: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    pairs = list(columns)
    names = distinct(name for name, _ in pairs)
    return {name: values for name, (_, values) in zip(names, pairs, strict=True)}


def from_texts(texts: Sequence[str]) -> np.ndarray:
    return np.array(texts, str if max(map(len, texts), default=0) <= _FIXED_WIDTH else object)


def from_cells(name: str, texts: Sequence[str], measured: bool = False) -> np.ndarray:
    """int64 or float64 if all cells are numbers, with NaN for missing ones. Else text.

    Args:
        measured: The cells are known to be measurements, so `1.1` and `1.10` are no two codes.
    """
    texts = [text.strip() for text in texts]
    known = [text for text in dict.fromkeys(texts) if not cells.is_missing(text)]
    if not known or any(len(text) > 15 and cells.is_whole(text) for text in known):
        return from_texts(texts)  # an id, whose last digits a float would lose
    try:
        values = cells.numbers(known)
        if None not in values and not measured:
            cells.check_not_codes(known, values)
    except cells.AmbiguousError as error:
        warn(
            f"The column {name!r} is text because of {known[error.place]!r}: {error}. Save numbers "
            "with a decimal point, without separators, and each in one way."
        )
        return from_texts(texts)
    if None in values:
        if 2 * values.count(None) < len(values):
            warn(f"The column {name!r} is text, since {known[values.index(None)]!r} is no number.")
        return from_texts(texts)
    value = dict(zip(known, values, strict=True))
    numbers = np.array([value.get(text, np.nan) for text in texts])
    whole = all(map(cells.is_whole, known)) and not np.isnan(numbers).any()
    return numbers.astype(np.int64) if whole else numbers


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates columns. Numbers become text if another part has text."""
    if all(part.dtype.kind in "biuf" for part in parts):
        return np.concatenate(parts)
    return np.concatenate([p.astype(str) if p.dtype.kind in "biuf" else p for p in parts])


def factorize(values: Iterable[Hashable]) -> tuple[list[Any], np.ndarray]:
    """The distinct values in order of appearance, and each value's place among them."""
    numbers: dict[Any, int] = defaultdict(itertools.count().__next__)
    places = np.fromiter(map(numbers.__getitem__, values), np.int64)
    return list(numbers), places
