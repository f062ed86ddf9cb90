"""Divides images into subgroups by a column's values, for `evaluate --by`."""

import itertools
from collections.abc import Mapping

import numpy as np

from tfpipe.errors import UsageError
from tfpipe.tables import spelling

_MOST = 50
_MOST_NUMBERS = 10  # a column with more distinct numbers is cut at its quartiles
_EMPTY = "(empty)"


def of_column(columns: Mapping[str, np.ndarray], by: str) -> dict[str, np.ndarray]:
    """A mask for each subgroup. `by` is a column's name; `Age:40,60` also says where to cut it."""
    name, _, listed = by.partition(":") if by.lower() not in columns else (by, "", "")
    try:
        values = columns[name]
    except KeyError as error:
        raise UsageError(f"--by: {error.args[0]}") from None
    if values.ndim > 1:
        raise UsageError(f"--by needs a column with one value for each image, and {name} has more.")
    if values.dtype.kind in "if":
        groups = _of_numbers(values, by, listed) | {_EMPTY: np.isnan(values)}
    elif listed:
        raise UsageError(f"--by {by} can't cut {name}, which is text.")
    else:
        groups = _of_texts(values, name)
    return {title: mask for title, mask in groups.items() if mask.any()}


def _of_texts(values: np.ndarray, name: str) -> dict[str, np.ndarray]:
    forms = {text: spelling(text) for text in sorted(set(values.tolist()), reverse=True)}
    folded = np.array([forms[value] for value in values.tolist()], object)
    titles = {form: text for text, form in forms.items()}
    if len(titles) > _MOST:
        raise UsageError(
            f"--by {name} gives {len(titles):,} subgroups, above the limit of {_MOST}."
        )
    return {titles[own] or _EMPTY: folded == own for own in sorted(titles)}


def _of_numbers(values: np.ndarray, by: str, listed: str) -> dict[str, np.ndarray]:
    distinct = np.unique(values[~np.isnan(values)])
    if not listed and len(distinct) <= _MOST_NUMBERS:
        return {f"{value:.15g}": values == value for value in distinct}
    try:
        quartiles = np.nanquantile(values, [0.25, 0.5, 0.75], method="higher") if not listed else ()
        cuts = sorted({*map(float, listed.split(",") if listed else quartiles)})
    except ValueError:
        raise UsageError(f"--by takes numbers to cut at, as in Age:40,60; not {by!r}.") from None
    groups = {f"< {cuts[0]:.15g}": values < cuts[0]}
    for low, high in itertools.pairwise(cuts):
        groups[f"{low:.15g} to < {high:.15g}"] = (values >= low) & (values < high)
    return groups | {f">= {cuts[-1]:.15g}": values >= cuts[-1]}
