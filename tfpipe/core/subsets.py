"""Checks the arguments of `select` and `split`, and turns them into positions of examples."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from tfpipe.arguments import check_int, is_list
from tfpipe.console import warn
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.plan import splitting

_MOST_REPORTED = 1000  # classes; more values are measurements or ids


def checked_positions(which: Any, size: int) -> np.ndarray:
    """Distinct positions below `size`, from a mask or from numbers."""
    chosen = _numbers_or_mask("select", which)
    if chosen.dtype == bool:
        chosen = _masked(np.arange(size), chosen)
    if not len(chosen):
        raise UsageError("The selection is empty. Compare its condition with the `columns`.")
    _check_below("select", chosen, size)
    ordered = np.sort(chosen)
    duplicates = ordered[1:][ordered[1:] == ordered[:-1]]
    if duplicates.size:
        raise UsageError(
            f"select got the number {duplicates[0]} twice. For a mask of 0 and 1, pass bools. To "
            "repeat examples, use sample()."
        )
    return chosen.astype(np.int64)


def checked_indexes(
    method: str, which: Any, size: int, index: Callable[[], np.ndarray]
) -> np.ndarray:
    """Sorted and distinct indexes below `size`, from numbers or from a mask over `index()`."""
    chosen = _numbers_or_mask(method, [which] if isinstance(which, Integral) else which)
    if chosen.dtype == bool:
        chosen = _masked(index(), chosen)
    _check_below(method, chosen, size)
    return np.unique(chosen).astype(np.int64)


def _numbers_or_mask(method: str, which: Any) -> np.ndarray:
    if isinstance(which, set | frozenset):
        which = sorted(which)
    elif isinstance(which, Iterable) and not hasattr(which, "shape"):
        which = list(which)
    chosen = _array(method, which)
    if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "biu"):
        raise UsageError(
            f"{method} takes a list of whole numbers, or a bool for each example, not "
            f"{chosen.dtype} values of the shape {chosen.shape}."
        )
    return chosen


def _masked(numbers: np.ndarray, mask: np.ndarray) -> np.ndarray:
    if len(mask) != len(numbers):
        raise UsageError(f"The mask has {len(mask):,} values, for {len(numbers):,} examples.")
    return numbers[mask]


def _check_below(method: str, numbers: np.ndarray, size: int) -> None:
    outside = numbers[(numbers < 0) | (numbers >= size)]
    if outside.size:
        raise UsageError(f"{method} takes numbers from 0 to {size - 1}, not {outside[0]}.")


def checked_column(
    option: str, given: Any, size: int, columns: Callable[[], Mapping[str, np.ndarray]]
) -> np.ndarray | None:
    """The values for `by` or `stratify`, which are given as such, or as one or several names."""
    if given is None:
        return None
    names = [given] if isinstance(given, str) else given
    may_be_names = isinstance(names, list | tuple) and 0 < len(names) != size
    if isinstance(given, str) or (may_be_names and all(isinstance(name, str) for name in names)):
        try:
            named = [columns()[name] for name in names]
        except KeyError as error:
            raise UsageError(f"{option}: {error.args[0]}") from None
        if len(named) == 1:
            values = named[0]
        else:
            values = _side_by_side(option, named)
    else:
        values = _array(option, given)
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.shape[:1] != (size,) or values.ndim > (1 if option == "by" else 2):
        raise UsageError(
            f"{option} needs a value for each of {size:,} examples, not the shape {values.shape}."
        )
    if values.ndim == 2:
        try:
            if values.dtype.kind in "biuf":
                return values
            return values.astype(float)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{option} takes rows of 0/1 flags only ({error}).") from error
    if values.dtype == object:  # texts, or values that NumPy can't sort, such as None
        values = np.array(list(map(_as_text, values)), object)
    if option == "by" and values.dtype.kind in "fUSO":
        if values.dtype.kind == "f":
            empty = np.isnan(values)
        else:
            empty = values == values.dtype.type("")
        if empty.any():
            raise DataError(
                f"Example {empty.argmax()} has no value to split by, so its group is unknown. Fill "
                "it in, select the examples that have one, or split them singly with by=False."
            )
    return values


def _as_text(value: Any) -> str:
    """Empty for a missing value."""
    is_na = type(value).__name__ == "NAType"  # pandas's, which can't be compared
    if value is None or is_na or value != value or value == b"":
        return ""
    return str(value)


def _side_by_side(option: str, columns: list[np.ndarray]) -> np.ndarray:
    """Several columns as rows of flags. A column of classes gives a flag for each class."""
    if option == "by":
        raise UsageError("by takes one column. Join the values yourself, and pass the array.")

    def flags(values: np.ndarray) -> np.ndarray:
        if values.ndim == 2:
            return values > 0
        classes = splitting.classes_of(values)
        return classes[:, None] == np.arange(classes.max() + 1)

    return np.hstack([flags(splitting.squeeze_classes(values)) for values in columns])


def _array(option: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise UsageError(f"{option} takes one flat list or array ({error}).") from error


def assign_parts(
    size: int,
    folds: int | None,
    shares: Sequence[float] | None,
    seed: int,
    groups: np.ndarray | None,
    labels: np.ndarray | None,
) -> np.ndarray:
    """Each example's fold or share."""
    check_int("seed", seed, 0)
    if shares is None:
        if folds is None:
            folds = 5
        check_int("folds", folds, 2)
        return splitting.assign(size, [1] * min(folds, size + 1), seed, groups, labels)
    if folds is not None:
        raise UsageError("Give folds or shares, not both.")
    numbers = is_list(shares) and all(isinstance(s, Real) and s > 0 for s in shares)
    if not (numbers and len(shares) > 1 and math.isclose(sum(shares), 1, abs_tol=0.011)):
        raise UsageError(
            f"shares must be two or more numbers above 0 that add up to 1, not {shares!r}."
        )
    return splitting.assign(size, shares, seed, groups, labels)


def report_lacking_classes(
    part: np.ndarray, groups: np.ndarray | None, labels: np.ndarray | None
) -> None:
    """Warns of each class that a fold or share lacks, although enough groups have it."""
    if labels is None:
        return
    if groups is None:
        groups = np.arange(len(part))
    problems = []
    for name, has_class in _rare_classes(splitting.squeeze_classes(labels), part):
        lacking = splitting.parts_lacking(part, groups, has_class)
        if lacking.size:
            problems.append(f"{name} is missing from part {', '.join(map(str, lacking))}")
    if problems:
        warn(
            "Some folds or shares, counted from 0, lack a class. Try stratify=, another seed or "
            f"fewer parts.{indented_lines(problems, 5)}"
        )


def _rare_classes(labels: np.ndarray, part: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Classes that some part may lack: each one's name, and a bool for each example."""
    if labels.dtype.kind == "f" and (np.nan_to_num(labels) % 1).any():
        return  # measurements
    if labels.ndim == 2 and labels.dtype.kind in "biuf":
        yield from ((f"flag {number}", flags > 0) for number, flags in enumerate(labels.T))
    elif labels.ndim == 1:
        if labels.dtype == object:
            labels = labels.astype(str)
        distinct, number = np.unique(labels, return_inverse=True)
        if len(distinct) > _MOST_REPORTED:
            return
        present = np.zeros((len(distinct), part.max() + 1), bool)
        present[number, part] = True
        for rare in np.flatnonzero(~present.all(axis=1)):
            yield f"class {distinct[rare].item()!r}", number == rare
