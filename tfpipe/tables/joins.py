"""Adds another table's columns to a table's rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tfpipe.errors import DataError
from tfpipe.plan import spans
from tfpipe.tables.cells import comparable, key
from tfpipe.tables.frames import Column, Frame, coded

MOST_ROWS = 20_000_000


def join(
    left: Frame, right: Frame, on: Sequence[tuple[Column, Column]], form: Callable[[str], str]
) -> tuple[Frame, int]:
    """A left join, and the number of `right`'s rows that it didn't use.

    Args:
        on: Pairs of key columns. An empty key matches nothing.
        form: Normalises a key's cell before it is compared.
    """
    ours, theirs = _keys(on, form)
    order = np.argsort(theirs, kind="stable")
    first, last = (theirs[order].searchsorted(ours, side) for side in ("left", "right"))
    counts = np.maximum(last - first, 1)
    if counts.sum() > MOST_ROWS:
        raise DataError(
            f"Joining {right.path} on {', '.join(a.title for a, _ in on)} gives {counts.sum():,} "
            f"rows, above the limit of {MOST_ROWS:,}. Name a better key with --join-on."
        )
    rows = np.repeat(np.arange(len(left)), counts)
    found = np.append(order, -1)[spans(np.where(last > first, first, len(order)), counts)]
    joined, keys = left.take(rows), [column for _, column in on]

    added = []
    for column in right.columns:
        if column in keys or not key(column.title) or key(column.title).startswith("unnamed"):
            continue
        with_empty = replace(
            column, codes=np.append(column.codes, 0), lines=np.append(column.lines, 0)
        )
        if (own := joined.find(column.title)) is None:
            added.append(with_empty.take(found))
        else:
            _check_equal(own, with_empty.take(found))
    unused = int(np.count_nonzero(~np.isin(theirs, ours)))
    return Frame(f"{left.path} with {right.path}", joined.columns + added), unused


def _keys(
    on: Sequence[tuple[Column, Column]], form: Callable[[str], str]
) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row of both sides. Equal keys have equal numbers."""
    count = len(on[0][0].codes)
    numbers = np.zeros(count + len(on[0][1].codes), np.int64)
    empty = np.zeros(len(numbers), bool)
    for ours, theirs in on:
        forms, places = coded(ours.texts + theirs.texts)
        if len(forms) > min(len(ours.texts), len(theirs.texts)):  # some have no exact match
            forms, of_text = coded(map(form, forms))
            places = of_text[places]
        own = places[np.concatenate([ours.codes, theirs.codes + len(ours.texts)])]
        numbers = np.unique(numbers * len(forms) + own, return_inverse=True)[1]
        empty |= own == 0
    return np.where(empty, -1, numbers)[:count], np.where(empty, -2, numbers)[count:]


def _check_equal(ours: Column, theirs: Column) -> None:
    differs = (ours.parsed(comparable) != theirs.parsed(comparable)) & (theirs.lines > 0)
    for row in np.flatnonzero(differs)[:1].tolist():
        raise DataError(
            f"{ours.title} is {ours[row]!r} in {ours.place(row)}, but {theirs[row]!r} in "
            f"{theirs.place(row)}. Remove or rename that column in one of the tables."
        )
