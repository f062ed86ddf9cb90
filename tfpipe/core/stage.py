"""The transform stage: all steps, run on a chunk of examples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from tfpipe.core.source import NESTING, Field, has_shape
from tfpipe.core.steps import (
    Columns,
    Context,
    Example,
    ExampleError,
    NumberedStep,
    Operation,
    Room,
    failure,
)
from tfpipe.errors import StorageError, UsageError


@dataclass(frozen=True)
class Chunk:
    """Some rows of a block, which one thread or worker transforms.

    Attributes:
        columns: The fields that go through the steps, `index`, and perhaps `SPACING`.
        results: The fields that must come out.
    """

    columns: Columns
    bits: np.ndarray
    results: Mapping[str, Field]


@dataclass(frozen=True)
class Stage:
    operations: Sequence[Operation]

    @property
    def seeds_generators(self) -> bool:
        return any(operation.seeds_generators for operation in self.operations)

    @property
    def uses_spacing(self) -> bool:
        return any(operation.uses_spacing for operation in self.operations)

    def uses(self, name: str) -> bool:
        return any(op.names is None or name in op.names for op in self.operations)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for operation in self.operations:
                stack.enter_context(operation.running())
            yield

    def run(self, chunk: Chunk, room: Room) -> Columns:
        """The transformed fields. A column may be the array in `room`."""
        columns = chunk.columns
        for operation in self.operations:
            columns = operation.run(columns, chunk.bits, room)
        for name, field in chunk.results.items():
            _check_result(name, columns[name], field)
        return {name: columns[name] for name in chunk.results}


def geometry_first(steps: Sequence[NumberedStep]) -> list[NumberedStep]:
    """Puts geometry before the intensity steps among them, so that all of it can read the scan."""
    leading = list(takewhile(lambda n: n.step.is_geometry or n.step.is_intensity, steps))
    return [*sorted(leading, key=lambda n: n.step.is_intensity), *steps[len(leading) :]]


def build_stage(steps: Sequence[NumberedStep], context: Context) -> tuple[Stage, list[Example]]:
    """Also returns `context.example` as it is at first, and after each operation."""
    operations: list[Operation] = []
    examples = [context.example]
    for group in _fused(steps):
        moving = [operation for operation in operations if operation.moves]
        if group[0].step.reads_scans and moving:
            raise UsageError(
                f"{group[0]} reads the scans, which {moving[0]} doesn't move. Put it before that."
            )
        try:
            operation = group[0].step.operation(group, replace(context, example=examples[-1]))
        except (UsageError, StorageError):
            raise
        except Exception:
            raise failure(0, str(group[0])) from None
        columns = {name: [value] for name, value in examples[-1].items()}
        with operation.running():
            columns = operation.run(columns, np.zeros(1, np.uint64), {})
        examples.append({name: values[0] for name, values in columns.items()})
        operations.append(operation)
    return Stage(operations), examples


def _fused(steps: Sequence[NumberedStep]) -> list[list[NumberedStep]]:
    groups: list[list[NumberedStep]] = []
    for numbered in steps:
        if groups and groups[-1][0].step.fuses_with(numbered.step):
            groups[-1].append(numbered)
        else:
            groups.append([numbered])
    return groups


def _check_result(name: str, values: Any, field: Field) -> None:
    for row, value in enumerate(values if isinstance(values, list) else values[:1]):
        found = field_of(value)
        if not has_shape(field, found.shape) or found.dtype != field.dtype:
            raise ExampleError(
                row,
                f"comes out with {name.replace(NESTING, '.')!r} as {found}, and others as {field}. "
                "After the steps, all examples must agree: add one such as CenterCrop.",
            )


def field_of(value: Any) -> Field:
    if isinstance(value, bytes):
        return Field((), object)
    return Field(value.shape, value.dtype)
