"""Conditions on a table's rows, such as `View=AP,PA` and `Age>=18`."""

import operator
import re

import numpy as np

from tfpipe.console import warn
from tfpipe.errors import UsageError
from tfpipe.tables import columns
from tfpipe.tables.cells import comparable
from tfpipe.tables.frames import Column, Frame

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def holds(frame: Frame, condition: str) -> np.ndarray:
    """For each row, whether it meets the condition."""
    parts = re.fullmatch(r"(.+?)(==?|!=|<=?|>=?)(.*)", condition, re.DOTALL)
    if not parts:
        raise UsageError(f"--where takes COLUMN=A,B, COLUMN!=A or COLUMN>=N, not {condition!r}.")
    column, sign, value = frame.need(parts[1].strip(), "--where"), parts[2], parts[3].strip()
    if sign not in _ORDERS:
        return _is_among(column, value) != (sign == "!=")
    numbers = column.typed(measured=True)
    limit = columns.from_cells(condition, [value])
    if numbers.dtype.kind not in "if" or limit.dtype.kind not in "if":
        raise UsageError(f"--where {condition!r} needs a column of numbers, and a number.")
    return _ORDERS[sign](numbers, limit[0])


def _is_among(column: Column, listed: str) -> np.ndarray:
    forms = column.parsed(comparable)
    there = set(forms.tolist())
    values = [listed] if comparable(listed) in there else re.split("[,|]", listed)
    for value in values:
        if comparable(value) not in there:
            some = ", ".join(map(repr, sorted(column.used()[0])[:10]))
            warn(f"No row has the {column.title} {value.strip()!r}. Its values include {some}.")
    return np.logical_or.reduce([forms == comparable(value) for value in values])
