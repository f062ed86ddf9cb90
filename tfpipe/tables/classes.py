"""Whether a column of labels holds numbers or names. Where that would be a guess, it asks."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tfpipe.errors import DataError
from tfpipe.tables import cells
from tfpipe.tables.cells import AmbiguousError

Where = Callable[[int], str]  # says where label number n is, to start an error message


def values_of(labels: Sequence[str], counts: Sequence[int], where: Where) -> list[Any]:
    """The labels as whole numbers, as fractions, or as the names that they are.

    `counts` says how many rows have each label. Raises `DataError` if a label may be missing, or
    if two may be one class.
    """
    try:
        return _values(labels, counts)
    except AmbiguousError as error:
        raise DataError(
            f"{where(error.place)} is {labels[error.place]!r}, {error}. Correct it, or list all "
            "names in classes=."
        ) from None


def _values(labels: Sequence[str], counts: Sequence[int]) -> list[Any]:
    for place, label in enumerate(labels):
        if cells.is_missing(label):
            raise AmbiguousError(place, "which may mean no label")
    try:
        numbers = cells.numbers(labels)
        if None not in numbers:
            cells.check_not_codes(labels, numbers)
    except AmbiguousError as error:
        raise AmbiguousError(error.place, f"and {error}") from None
    if None not in numbers:
        return _as_numbers(labels, numbers)
    numeric = [count for count, value in zip(counts, numbers, strict=True) if value is not None]
    if 2 * len(numeric) >= len(labels) or 2 * sum(numeric) > sum(counts):
        raise AmbiguousError(numbers.index(None), "among numbers")
    _check_distinct(labels, list(map(cells.spelling, labels)))
    return list(labels)


def _as_numbers(labels: Sequence[str], numbers: Sequence[Any]) -> list[Any]:
    for place, value in enumerate(numbers):
        if not math.isfinite(value) or (cells.is_whole(labels[place]) and abs(value) > 2**53):
            raise AmbiguousError(place, "which is too large for a label")
    if any(value % 1 for value in numbers):
        return list(numbers)
    # As codes, 7 and 007 are two classes. 7 and 7.0 are one, as spreadsheets write them.
    digits = [label.lstrip("+") if cells.is_whole(label) else None for label in labels]
    _check_distinct(digits, numbers)
    return list(map(int, numbers))


def _check_distinct(labels: Sequence[str | None], forms: Sequence[object]) -> None:
    first: dict[object, str] = {}
    for place, (label, form) in enumerate(zip(labels, forms, strict=True)):
        if label is not None and first.setdefault(form, label) != label:
            raise AmbiguousError(place, f"and an earlier one {first[form]!r}")


def places_in(classes: Sequence[Any], labels: Sequence[str]) -> list[int | None]:
    """Each label's place among the user's `classes`, or None.

    A label that is no class exactly may be the only one that it is another spelling of.
    """
    exact = {str(name): place for place, name in enumerate(classes)}
    forms = Counter(map(_form, exact))
    loose = {_form(name): place for name, place in exact.items() if forms[_form(name)] == 1}
    # Among the names "1.1" and "1.2", the code 1.10 is a third. For the number 1.1, it is not.
    by_value = {name: place for place, name in enumerate(classes) if not isinstance(name, str)}

    def place_of(label: str) -> int | None:
        if label in exact:
            return exact[label]
        return loose.get(_form(label), by_value.get(cells.number(label)))

    return list(map(place_of, labels))


def _form(label: str) -> str:
    form = cells.comparable(label)
    return {"false": "0", "true": "1"}.get(form, form)
