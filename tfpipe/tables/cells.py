"""What a cell means, in every table: a missing value, a number, a flag, a name or an id."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tfpipe.errors import DataError

PLAIN_NUMBER = re.compile(r"-?[0-9]{1,14}(?:\.[0-9]*)?")  # the usual case, which `float` reads

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}  # not "none", which is a common grade
_FLAG_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_WHOLE = re.compile(r"[-+]?[0-9]+")
_WHOLE_ID = re.compile(r"(-?)0*([0-9]+)(?:[.,](?!000$)0*)?")  # 1,000 may be a thousand
_LETTER = re.compile("[a-dg-hj-mo-su-xz]")  # any but those in 1e5 and infinity

Where = Callable[[int], str]  # says where label number n is, to start an error message


class AmbiguousError(ValueError):
    """Cells that can be read in two ways. `place` is the position of the one that shows it."""

    def __init__(self, place: int, reason: str) -> None:
        super().__init__(reason)
        self.place = place


def key(name: str) -> str:
    """What is left of a column's title without its case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def spelling(cell: str) -> str:
    """One form for a word's usual spellings: its case, spacing, Unicode form and a final period."""
    return " ".join(_normal(cell).split()).removesuffix(".")


def identifier(cell: str) -> str:
    """Normalises an id that a spreadsheet may have changed: '0013' and '13.0' become '13'."""
    whole = _WHOLE_ID.fullmatch(cell.strip())
    return whole[1] + whole[2] if whole else cell.strip()


def comparable(cell: str) -> str:
    """One form for all the ways to write a value: `AP` and `ap`, or `-1` and `-1.0`."""
    return identifier(spelling(cell))


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in _MISSING


def is_whole(cell: str) -> bool:
    """Whether it is written as a whole number, with digits alone."""
    return bool(_WHOLE.fullmatch(cell))


def is_number(cell: str) -> bool:
    """Whether it is a number, with either a decimal point or a decimal comma."""
    return number(cell) is not None or number(cell, ",") is not None


def flag(cell: str) -> int | None:
    """1 or 0 for a yes or a no, -1 for that number, and None for anything else."""
    word = _FLAG_WORDS.get(spelling(cell))
    if word is not None:
        return word
    value = number(cell.replace(",", "."))
    if value is not None and value in (-1, 0, 1):
        return int(value)
    return None


def number(cell: str, decimal: str = ".") -> float | None:
    """The cell's value with that decimal mark, or None. The other mark may group thousands."""
    if decimal == "." and PLAIN_NUMBER.fullmatch(cell):
        return float(cell)
    text = _normal(cell).strip()
    if _LETTER.search(text):
        return None
    grouping = "[, ']" if decimal == "." else "[. ']"
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}({grouping}[0-9]{{3}})+"
    digits = rf"({whole})([{decimal}][0-9]*)?|[{decimal}][0-9]+"
    if not re.fullmatch(rf"[-+]?(({digits})(e[-+]?[0-9]+)?|inf|infinity)", text):
        return None
    return float(re.sub(grouping, "", text).replace(decimal, "."))


def numbers(cells: Sequence[str]) -> list[float | None]:
    """A column's cells as numbers, with one decimal mark for all. A cell that is none gives None.

    Raises `AmbiguousError` if either mark fits them all, and gives other values.
    """
    points = [number(cell) for cell in cells]
    with_comma = next((place for place, cell in enumerate(cells) if "," in cell), None)
    if with_comma is None:
        return points
    commas = [number(cell, ",") for cell in cells]
    if None not in points and None not in commas:
        raise AmbiguousError(with_comma, "its comma may mark decimals or thousands")
    return min(points, commas, key=lambda values: values.count(None))


def check_not_codes(cells: Sequence[str], values: Sequence[float | None]) -> None:
    """Raises `AmbiguousError` for distinct `cells` with one fractional value, as 1.1 and 1.10 are.

    As codes they are two classes, which reading them as numbers would merge.
    """
    first: dict[float, str] = {}
    for place, (cell, value) in enumerate(zip(cells, values, strict=True)):
        if value is not None and value % 1 and first.setdefault(value, cell) != cell:
            raise AmbiguousError(place, f"as a number it equals {first[value]!r}")


def _normal(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").casefold()


def label_values(labels: Sequence[str], counts: Sequence[int], where: Where) -> list[Any]:
    """The labels as whole numbers, as fractions, or as the names that they are.

    `counts` says how many rows have each label. Raises `DataError` if a label may be missing, or
    if two may be one class.
    """
    try:
        return _label_values(labels, counts)
    except AmbiguousError as error:
        raise DataError(
            f"{where(error.place)} is {labels[error.place]!r}, {error}. Correct it, or list all "
            "names in classes=."
        ) from None


def _label_values(labels: Sequence[str], counts: Sequence[int]) -> list[Any]:
    for place, label in enumerate(labels):
        if is_missing(label):
            raise AmbiguousError(place, "which may mean no label")
    try:
        values = numbers(labels)
        if None not in values:
            check_not_codes(labels, values)
    except AmbiguousError as error:
        raise AmbiguousError(error.place, f"and {error}") from None
    if None not in values:
        return _as_numbers(labels, values)
    numeric = [count for count, value in zip(counts, values, strict=True) if value is not None]
    if 2 * len(numeric) >= len(labels) or 2 * sum(numeric) > sum(counts):
        raise AmbiguousError(values.index(None), "among numbers")
    _check_distinct(labels, list(map(spelling, labels)))
    return list(labels)


def _as_numbers(labels: Sequence[str], numbers: Sequence[Any]) -> list[Any]:
    for place, value in enumerate(numbers):
        if not math.isfinite(value) or (is_whole(labels[place]) and abs(value) > 2**53):
            raise AmbiguousError(place, "which is too large for a label")
    if any(value % 1 for value in numbers):
        return list(numbers)
    # As codes, 7 and 007 are two classes. 7 and 7.0 are one, as spreadsheets write them.
    digits = [label.lstrip("+") if is_whole(label) else None for label in labels]
    _check_distinct(digits, numbers)
    return list(map(int, numbers))


def _check_distinct(labels: Sequence[str | None], forms: Sequence[object]) -> None:
    first: dict[object, str] = {}
    for place, (label, form) in enumerate(zip(labels, forms, strict=True)):
        if label is not None and first.setdefault(form, label) != label:
            raise AmbiguousError(place, f"and an earlier one {first[form]!r}")


def class_numbers(classes: Sequence[Any], labels: Sequence[str]) -> list[int | None]:
    """Each label's place among the user's `classes`, or None.

    A label that is no class exactly may be the only one that it is another spelling of.
    """
    exact = {str(name): place for place, name in enumerate(classes)}
    forms = Counter(map(_class_form, exact))
    loose = {
        _class_form(name): place for name, place in exact.items() if forms[_class_form(name)] == 1
    }
    # Among the names "1.1" and "1.2", the code 1.10 is a third. For the number 1.1, it is not.
    by_value = {name: place for place, name in enumerate(classes) if not isinstance(name, str)}

    def place_of(label: str) -> int | None:
        if label in exact:
            return exact[label]
        return loose.get(_class_form(label), by_value.get(number(label)))

    return list(map(place_of, labels))


def _class_form(label: str) -> str:
    form = comparable(label)
    return {"false": "0", "true": "1"}.get(form, form)
