"""A user's function as a step: `function(example, rng)` returns the changed example."""

import copy
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe import seeding
from tfpipe.core import items
from tfpipe.core.blocks import load
from tfpipe.core.source import SEEDS, nested
from tfpipe.core.steps import (
    SCANS,
    SPACING,
    Columns,
    Context,
    Draws,
    Example,
    ExampleError,
    NumberedStep,
    Operation,
    Room,
    Step,
    as_examples,
)
from tfpipe.errors import DataError, UsageError
from tfpipe.storage.faults import retrying

Function = Callable[..., Mapping[str, Any]]

LIBRARIES = ("albumentations", "monai", "torchio", "torchvision")
_TRIALS = 16
_TRIAL_SECONDS = 0.5


def as_step(given: Any) -> Step:
    if isinstance(given, Step):
        return given
    if isinstance(given, list | tuple):
        raise UsageError("transform takes each step as an argument, as in transform(*steps).")
    if isinstance(given, type):
        raise UsageError(f"Pass an instance, as in {given.__name__}(...), and not the class.")
    if library_of(given):
        raise UsageError(
            f"A transform of {library_of(given)} needs a wrapper: pass "
            f"tfpipe.transforms.External({type(given).__name__}(...))."
        )
    try:
        signature = inspect.signature(given)
        scans = {"scans": None} if "scans" in signature.parameters else {}
        signature.bind("example", "rng", **scans)
    except (TypeError, ValueError):
        raise UsageError(
            "A step is one of tfpipe.transforms, or a function of (example, rng); not "
            f"{given!r:.100}."
        ) from None
    return FunctionStep(given, reads_scans=bool(scans))


def library_of(transform: object) -> str | None:
    """The library whose class the transform is, or inherits from."""
    packages = (kind.__module__.partition(".")[0] for kind in type(transform).__mro__)
    return next((package for package in packages if package in LIBRARIES), None)


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__name__", type(function).__name__)


class FunctionStep(Step):
    reads_values = True

    def __init__(self, function: Function, reads_scans: bool) -> None:
        self.function = function
        self.reads_scans = reads_scans

    def settings(self) -> dict[str, Any]:
        return {"step": name_of(self.function)}

    def operation(self, steps: Sequence[NumberedStep], context: Context) -> Operation:
        return FunctionOperation(steps, context, self.function)


class FunctionOperation(Operation):
    """Calls the function with copies, so that it may change them in place."""

    def __init__(
        self,
        steps: Sequence[NumberedStep],
        context: Context,
        function: Function,
        seeds_generators: bool = False,
    ) -> None:
        super().__init__(steps)
        self.function = function
        self.reads_scans = steps[0].step.reads_scans
        self.kept = ("index", *context.source.added)
        self.seeds_generators = seeds_generators or bool(self.held.generators)
        self._try_out(context.example)

    @cached_property
    def held(self) -> seeding.HeldGenerators:
        return seeding.generators_of(self.function)

    def __getstate__(self) -> dict[str, Any]:
        """A worker finds the generators of its own copy."""
        return {name: value for name, value in vars(self).items() if name != "held"}

    def _try_out(self, example: Example) -> None:
        """Learns where the function's random numbers come from."""
        deadline = time.perf_counter() + _TRIAL_SECONDS
        drew_from_rng = False
        with self.held.temporary_seed(0):
            have_drawn = self.held.watch()
            for seed in range(_TRIALS):
                rng = np.random.default_rng(seed)
                rng_state = rng.bit_generator.state
                self._call(example, rng)
                drew_from_rng |= rng.bit_generator.state != rng_state
                if time.perf_counter() > deadline:
                    break
            drew_elsewhere = have_drawn()
        self.seeds_generators |= drew_elsewhere

        with self._seeding():
            first, second = (_checksums(self._seeded_call(example, 0)) for _ in range(2))
        self.results = list(first)
        if first != second:
            raise UsageError(
                f"With the same example and seed, {self} gave two results, so no run could be "
                "repeated. Let it take its random numbers from `rng`, and keep no state."
            )
        if not (drew_from_rng or drew_elsewhere):
            before = _checksums(example)
            self.prepares = [name for name in first if first[name] != before.get(name)]

    def _seeding(self) -> AbstractContextManager[None]:
        if self.seeds_generators:
            return self.held.temporary_seed(0)
        return nullcontext()

    def run(self, columns: Columns, row_bits: np.ndarray, room: Room) -> Columns:
        examples = as_examples({name: columns[name] for name in columns if name != SPACING})
        seeds = Draws(row_bits, self.steps[0].number).seeds.tolist()
        with self._seeding():
            changed = self.for_each(
                range(len(seeds)), lambda row: self._seeded_call(examples[row], seeds[row])
            )
        wanted = set(self.results)
        for row, example in enumerate(changed):
            if example.keys() != wanted:
                found, usual = ([n for n in k if n != "index"] for k in (example, self.results))
                raise ExampleError(
                    row, f"comes out of {self} with the fields {found}, not {usual}."
                )
        results = {name: [example[name] for example in changed] for name in self.results}
        return results | {name: columns[name] for name in (SPACING, SCANS) if name in columns}

    def _seeded_call(self, example: Example, seed: int) -> Example:
        def attempt() -> Example:
            if self.seeds_generators:
                seeding.seed_globals(seed)
                self.held.seed(seed)
            return self._call(example, np.random.Generator(np.random.PCG64(seed)))

        return retrying("a transform", attempt)

    def _call(self, example: Example, rng: np.random.Generator) -> Example:
        copies = {name: copy.copy(load(example[name])) for name in example if name != SCANS}
        scans = {"scans": example[SCANS]} if self.reads_scans else {}
        result = self.function(nested(copies), rng, **scans)
        if not isinstance(result, Mapping):
            raise DataError(f"it must return a dict of fields, not {result!r:.60}.")
        changed = {}
        for name, value in items.leaves(result):
            if name in ("valid", SEEDS, SPACING, SCANS, *self.kept):
                continue
            array = items.checked_array(value, name, "What it returned")
            # It may fill an array of its own again for the next example.
            changed[name] = array if value is copies.get(name) else array.copy()
        return changed | {name: example[name] for name in self.kept}


def _checksums(example: Example) -> dict[str, object]:
    fields = {name: load(value) for name, value in example.items() if name != SCANS}
    return {name: items.crc(items.as_array(value)) for name, value in fields.items()}
