"""Facts about examples that are known without reading them: an array for each name."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from tfpipe.console import warn
from tfpipe.tables.reading import key

_WHOLE = re.compile(r"[-+]?[0-9]+")
_PLAIN = re.compile(r"-?[0-9]{1,14}(?:\.[0-9]*)?")
_LETTER = re.compile("[a-dg-hj-mo-su-xz]")  # any but those in 1e5 and infinity
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_FIXED_WIDTH = 64  # longer texts are objects, since NumPy pads every string to the longest


class Columns(dict[str, np.ndarray]):
    """A dict that also finds a name in another case or spacing."""

    def __missing__(self, name: str) -> np.ndarray:
        alike = [own for own in self if key(own) == key(str(name))]
        if len(alike) != 1:
            raise KeyError(f"There is no column {name!r}. Columns: {', '.join(self) or 'none'}.")
        return self[alike[0]]


def distinct(names: Iterable[str]) -> list[str]:
    """The names, made unique: one that is taken gets a number, as in `length_1`."""
    found: dict[str, None] = {}
    for name in names:
        tries = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        found[next(free for free in tries if free not in found)] = None
    return list(found)


def named(columns: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    pairs = list(columns)
    return dict(zip(distinct(name for name, _ in pairs), (a for _, a in pairs), strict=True))


def from_texts(texts: Sequence[str]) -> np.ndarray:
    return np.array(texts, str if max(map(len, texts), default=0) <= _FIXED_WIDTH else object)


def from_cells(name: str, cells: Sequence[str]) -> np.ndarray:
    """int64 or float64 if all cells are numbers, with NaN for missing ones. Else text."""
    cells = [cell.strip() for cell in cells]
    if cells and all(map(_PLAIN.fullmatch, cells)):
        numbers = np.fromiter(map(float, cells), float)
        return numbers if "." in "".join(cells) else numbers.astype(np.int64)
    known = [cell for cell in dict.fromkeys(cells) if cell.casefold() not in _MISSING]
    points = commas = [float(c) if _PLAIN.fullmatch(c) else _number(c, ".", ",") for c in known]
    if None in points or any("," in cell for cell in known):
        commas = [_number(cell, ",", ".") for cell in known]
    values = commas if None in points else points
    if not known or any(len(cell) > 15 and _WHOLE.fullmatch(cell) for cell in known):
        return from_texts(cells)  # an id, whose last digits a float would lose
    if None in values:
        values = min(points, commas, key=lambda found: found.count(None))
        if 2 * values.count(None) < len(values):
            warn(f"The column {name!r} is text, since {known[values.index(None)]!r} is no number.")
        return from_texts(cells)
    if None not in commas and values is points and (unclear := [c for c in known if "," in c]):
        warn(
            f"The column {name!r} is text, since the comma in {unclear[0]!r} may mark decimals or "
            "thousands. Save the numbers with a decimal point, and without separators."
        )
        return from_texts(cells)
    value = dict(zip(known, values, strict=True))
    numbers = np.array([value.get(cell, np.nan) for cell in cells])
    whole = all(map(_WHOLE.fullmatch, known)) and not np.isnan(numbers).any()
    return numbers.astype(np.int64) if whole else numbers


def _number(cell: str, decimal: str, thousands: str) -> float | None:
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").casefold()
    if _LETTER.search(text):
        return None
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}([{thousands} '][0-9]{{3}})+"
    digits = rf"({whole})([{decimal}][0-9]*)?|[{decimal}][0-9]+"
    if not re.fullmatch(rf"[-+]?(({digits})(e[-+]?[0-9]+)?|inf|infinity)", text):
        return None
    return float(re.sub(f"[{thousands} ']", "", text).replace(decimal, "."))


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates columns. Numbers become text if another part has text."""
    if all(part.dtype.kind in "biuf" for part in parts):
        return np.concatenate(parts)
    return np.concatenate([p.astype(str) if p.dtype.kind in "biuf" else p for p in parts])
