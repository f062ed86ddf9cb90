"""Conditions on a table's rows, such as `View=AP,PA` and `Age>=18`."""

import operator
import re

import numpy as np

from tfpipe.console import warn
from tfpipe.errors import UsageError
from tfpipe.tables import columns
from tfpipe.tables.frames import Column, Frame
from tfpipe.tables.reading import identifier, spelling

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def holds(frame: Frame, condition: str) -> np.ndarray:
    """For each row, whether it meets the condition."""
    parts = re.fullmatch(r"(.+?)(==?|!=|<=?|>=?)(.*)", condition, re.DOTALL)
    if not parts:
        raise UsageError(f"--where takes COLUMN=A,B, COLUMN!=A or COLUMN>=N, not {condition!r}.")
    column, sign, value = frame.need(parts[1].strip(), "--where"), parts[2], parts[3].strip()
    if sign not in _ORDERS:
        return _is_among(column, value) != (sign == "!=")
    numbers = column.typed()
    limit = columns.from_cells(condition, [value])
    if numbers.dtype.kind not in "if" or limit.dtype.kind not in "if":
        raise UsageError(f"--where {condition!r} needs a column of numbers, and a number.")
    return _ORDERS[sign](numbers, limit[0])


def _is_among(column: Column, listed: str) -> np.ndarray:
    forms = column.parsed(_form)
    there = set(forms.tolist())
    values = [listed] if _form(listed) in there else re.split("[,|]", listed)
    for value in values:
        if _form(value) not in there:
            some = ", ".join(map(repr, sorted(column.used()[0])[:10]))
            warn(f"No row has the {column.title} {value.strip()!r}. Its values include {some}.")
    return np.logical_or.reduce([forms == _form(value) for value in values])


def _form(cell: str) -> str:
    """The cell in one spelling, and with '-1.0' as '-1'."""
    text = spelling(cell).replace("\N{MINUS SIGN}", "-")
    return "-" * text.startswith("-") + identifier(text.removeprefix("-"))
