"""Blocks: the arrays that a source reads for several steps at once."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tfpipe.memory import recycled_empty

Arrays = dict[str, np.ndarray]
# For each field, an array with an entry for each row, or a `Ragged`. If the request is
# `unstacked`, it may also be a list.
Block = dict[str, Any]

Batch = dict[str, Any]  # one step's fields, as arrays or tensors


@dataclass(frozen=True)
class Ragged:
    """A field whose shape differs between steps: their arrays, flat and end to end."""

    values: np.ndarray
    shapes: np.ndarray  # of each step's array

    @classmethod
    def of(cls, steps: Sequence[np.ndarray]) -> "Ragged":
        shapes = np.array([step.shape for step in steps], np.int64)
        return cls(np.concatenate(steps, axis=None), shapes)


def as_ragged(field: np.ndarray | Ragged, sizes: np.ndarray) -> Ragged:
    """`sizes` are the steps' numbers of rows."""
    if isinstance(field, Ragged):
        return field
    shapes = np.empty((len(sizes), field.ndim), np.int64)
    shapes[:, 0] = sizes
    shapes[:, 1:] = field.shape[1:]
    return Ragged(field.ravel(), shapes)


def as_rows(field: np.ndarray | Ragged) -> np.ndarray:
    """A field as one array with an entry for each row. All its rows must have one shape."""
    if isinstance(field, Ragged):
        return field.values.reshape(field.shapes[:, 0].sum(), *field.shapes[0, 1:])
    return field


def each_row(field: np.ndarray | Ragged | list[Any], sizes: np.ndarray) -> Any:
    """A field as a sequence of its rows' values. `sizes` are the steps' numbers of rows."""
    if isinstance(field, Ragged):
        return [row for step in split_steps(field, sizes) for row in step]
    return field


def load(value: Any) -> Any:
    """One row's value: an array, also for a lazy picture, or else a single number or text."""
    if getattr(value, "shape", ()):
        return np.asarray(value[...])
    if isinstance(value, np.ndarray):
        return value[()]
    return value


def step_of_rows(sizes: np.ndarray) -> np.ndarray:
    """Each row's step, counted from the first of the steps that have those `sizes`."""
    return np.repeat(np.arange(len(sizes)), sizes)


def split_steps(field: np.ndarray | Ragged, sizes: np.ndarray) -> list[np.ndarray]:
    """Splits a field into one array for each step. `sizes` are the steps' numbers of rows."""
    if isinstance(field, Ragged):
        flat = split_steps(field.values, field.shapes.prod(axis=1))
        return list(map(np.ndarray.reshape, flat, field.shapes.tolist()))
    ends = np.cumsum(sizes).tolist()
    return [field[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def zeroed_outside(rows: np.ndarray, field: np.ndarray | Ragged) -> np.ndarray | Ragged:
    """A copy of the field, with zeros in each row whose bool is false."""
    if not isinstance(field, Ragged):
        values = field.copy()
        values[~rows] = 0
        return values
    row_sizes = np.repeat(field.shapes[:, 1:].prod(axis=1), field.shapes[:, 0])
    values = field.values.copy()
    values[np.repeat(~rows, row_sizes)] = 0
    return Ragged(values, field.shapes)


def each_step(block: Block, sizes: np.ndarray) -> Iterator[Arrays]:
    steps = zip(*(split_steps(field, sizes) for field in block.values()), strict=True)
    return (dict(zip(block, step, strict=True)) for step in steps)


class SharedBlock:
    """Arrays whose rows the sources of a join fill, each on its own threads.

    The arrays are allocated on first use, since a request may be taken long before it is read.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._lock = threading.Lock()
        self.arrays: Arrays = {}

    def array(self, name: str, shape: tuple[Any, ...], dtype: DTypeLike) -> np.ndarray:
        with self._lock:
            if name not in self.arrays:
                self.arrays[name] = recycled_empty((self.rows, *shape), dtype)
            return self.arrays[name]
