"""What the transform stage needs of a step. The steps themselves are in `tfpipe.transforms`.

Neighbouring steps may fuse into one operation, which draws for many examples at once and changes
their columns.
"""

import abc
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfpipe.core.requests import Cutter
from tfpipe.core.source import Source
from tfpipe.errors import DataError, StorageError, current_error
from tfpipe.plan import randomness

Example = dict[str, Any]  # one example's fields, under their flat names
Columns = dict[str, Any]  # for each field, an array or a list with an entry for each example
Room = Mapping[str, np.ndarray]  # the examples' own rows of the batch, for each field that has them
T = TypeVar("T")

# Columns beside the fields.
SPACING = "_spacing"  # the sides of each example's pixels
SCANS = "_scans"  # the scans of each example's patient, by key


@dataclass(frozen=True)
class Draws:
    """One step's random numbers for some examples. `row_bits` are the plan's."""

    row_bits: np.ndarray
    step_number: int

    @property
    def seeds(self) -> np.ndarray:
        """A uint64 for each example, which no other step has."""
        return randomness.random_bits(self.row_bits, randomness.STEPS, self.step_number)

    def uniform(self, count: int) -> np.ndarray:
        """`(count, examples)` numbers from 0 up to 1. Every call starts with the same ones."""
        offsets = np.arange(count, dtype=np.uint64)[:, None]
        return randomness.uniform(self.seeds + offsets, randomness.STEPS)


@dataclass(frozen=True)
class Context:
    """What is known when an operation is built.

    Attributes:
        example: An example as the earlier steps leave it. Its values may be made up.
        images, masks: The fields that the user has named so, or None.
    """

    source: Source
    example: Example
    images: Sequence[str] | None
    masks: Sequence[str] | None


class Step(abc.ABC):
    """One argument of `Pipeline.transform`."""

    reads_values = False  # whether only a real example shows the shapes of its results
    reads_scans = False  # whether it needs the column `SCANS`
    is_geometry = False  # whether it only moves pixels
    is_intensity = False  # whether it only changes the values of images

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """JSON values for the fingerprint, with its name as "step". Users store these."""

    @abc.abstractmethod
    def operation(self, steps: Sequence["NumberedStep"], context: Context) -> "Operation":
        """The operation for `steps`: this one, and those that fuse with it."""

    def fuses_with(self, later: "Step") -> bool:
        return False


class Preset(abc.ABC):
    """A function for `random_map` that stands for some steps."""

    @abc.abstractmethod
    def steps_for(self, source: Source) -> Sequence[Step] | None:
        """The steps for that source's examples, or None if it must be called on the batches."""


class NumberedStep(NamedTuple):
    number: int  # its draws depend on it
    step: Any

    def __str__(self) -> str:
        return f"step {self.number} ({self.step.settings()['step']})"


class Operation(abc.ABC):
    """The work of one or more neighbouring steps. It must pickle, so it keeps no source.

    Attributes:
        names: The fields that it uses, or None for all.
        prepares: The fields that it changes other than as an augmentation.
        uses_spacing: It needs the column `SPACING`, if the source knows one.
        stretches: It may change the proportions of pixels.
        pixel_growth: The factor by which it enlarges every example's pixels.
        seeds_generators: It seeds generators that other code shares, so it must run alone.
        moves: It may move pixels.
        copies: For each field that it adds, the mask whose labels that holds.
        for_inference: Entries that it adds to the source's `preparation`.
    """

    names: Collection[str] | None = None
    prepares: Collection[str] = ()
    uses_spacing = False
    stretches = False
    pixel_growth = 1.0
    seeds_generators = False
    moves = False
    copies: Mapping[str, str] = {}
    for_inference: Mapping[str, Any] = {}

    def __init__(self, steps: Sequence[NumberedStep]) -> None:
        self.steps = steps

    def __str__(self) -> str:
        return " and ".join(map(str, self.steps))

    def running(self) -> AbstractContextManager[None]:
        """A context that is open while an iterator uses the operation."""
        return nullcontext()

    def split_for_source(self) -> "tuple[Cutter, Operation] | None":
        """What a source of patches can do of this work as it reads, and what is then left."""
        return None

    @abc.abstractmethod
    def run(self, columns: Columns, row_bits: np.ndarray, room: Room) -> Columns:
        """The changed columns. It may write to `room`, but not to any other array that it gets."""

    def for_each(self, rows: Iterable[int], work: Callable[[int], T]) -> list[T]:
        """`work(row)` for each of `rows`. A failure is blamed on that example."""
        results = []
        for row in rows:
            try:
                results.append(work(row))
            except StorageError:
                raise
            except Exception:
                raise failure(row, str(self)) from None
        return results


class ExampleError(Exception):
    """It has an example's row, the rest of a sentence about it, and the type to raise."""

    def __init__(self, row: int, problem: str, kind: type[DataError] = DataError) -> None:
        super().__init__(row, problem, kind)


def failure(row: int, title: str) -> ExampleError:
    """For the exception that is being handled."""
    error = current_error(f"failed in {title}")
    return ExampleError(row, str(error), type(error))


def as_examples(columns: Columns) -> list[Example]:
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
