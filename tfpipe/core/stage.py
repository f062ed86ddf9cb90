"""The transform stage: all steps, run on a chunk of examples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.core.source import NESTING, Field, has_shape
from tfpipe.core.steps import Context, Example, ExampleError, NumberedStep, Operation, Room
from tfpipe.errors import StorageError, UsageError, current_error

Columns = dict[str, Sequence[Any]]  # for each field, a value for each example


@dataclass(frozen=True)
class Chunk:
    """Some rows of a block, which one thread or worker transforms.

    Attributes:
        columns: The fields that go through the steps, and `index`.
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

    @cached_property
    def _passes(self) -> list[list[Operation]]:
        """An example goes through a whole pass while it is in the processor's cache."""
        passes: list[list[Operation]] = []
        for operation in self.operations:
            if operation.draws_by_size or not passes:
                passes.append([])
            passes[-1].append(operation)
        return passes

    def uses(self, name: str) -> bool:
        return any(op.names is None or name in op.names for op in self.operations)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for operation in self.operations:
                stack.enter_context(operation.running())
            yield

    def run(self, chunk: Chunk, rooms: Sequence[Room]) -> Columns:
        """The transformed fields. A value may be the array in its example's room."""
        examples = as_examples(chunk.columns)
        for operations in self._passes:
            examples = _run_pass(operations, examples, chunk.bits, rooms)
        for row, example in enumerate(examples):
            del example["index"]
            _check_result(row, example, chunk.results, rooms[row])
        return {name: [example[name] for example in examples] for name in chunk.results}


def as_examples(columns: Columns) -> list[Example]:
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def build_stage(steps: Sequence[NumberedStep], context: Context) -> tuple[Stage, list[Example]]:
    """Also returns `context.example` as it is at first, and after each operation."""
    operations = []
    examples = [context.example]
    for group in _fused(steps):
        try:
            operation = group[0].step.operation(group, replace(context, example=examples[-1]))
        except (UsageError, StorageError):
            raise
        except Exception:
            raise _failure(0, str(group[0])) from None
        with operation.running():
            examples += _run_pass([operation], examples[-1:], np.zeros(1, np.uint64), [{}])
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


def _run_pass(
    operations: Sequence[Operation],
    examples: Sequence[Example],
    bits: np.ndarray,
    rooms: Sequence[Room],
) -> list[Example]:
    draws = [(operation, operation.draw(examples, bits)) for operation in operations]
    changed = []
    with ExitStack() as stack:
        for operation in operations:
            stack.enter_context(operation.chunk())
        for row, example in enumerate(examples):
            for operation, drawn in draws:
                try:
                    example = operation.apply(example, drawn[row], rooms[row])
                except StorageError:
                    raise
                except Exception:
                    raise _failure(row, str(operation)) from None
            changed.append(example)
    return changed


def _failure(row: int, title: str) -> ExampleError:
    return ExampleError(row, str(current_error(f"failed in {title}")))


def _check_result(row: int, example: Example, fields: Mapping[str, Field], room: Room) -> None:
    if example.keys() != fields.keys():
        raise ExampleError(row, f"comes out with the fields {list(example)}, not {list(fields)}.")
    for name, field in fields.items():
        value = example[name]
        if value is room.get(name):
            continue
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
