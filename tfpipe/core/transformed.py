"""A source whose examples go through the transform stage, on threads or in worker processes."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfpipe.core import workers
from tfpipe.core.blocks import Block, Ragged, each_row, load, split_steps
from tfpipe.core.reading import read_with_requests
from tfpipe.core.requests import Cut, Cutter, Rows
from tfpipe.core.source import NESTING, Field, Source, WrappedSource, all_sources, row_bytes
from tfpipe.core.stage import Chunk, Stage, build_stage, field_of, geometry_first
from tfpipe.core.steps import (
    SCANS,
    SPACING,
    Columns,
    Context,
    Example,
    ExampleError,
    NumberedStep,
    Step,
)
from tfpipe.distributed.world import current_world, own_cores
from tfpipe.errors import DataError, SystemFault, UsageError
from tfpipe.memory import recycled_empty
from tfpipe.parallel import thread_pool

_BLOCK_BYTES = 2**25  # steps that enlarge examples may make a block this large
_CHUNK_BYTES = 2**25  # of a chunk's examples, where they are largest between two steps
_CHUNK_ROWS = 256
_PICKLING_REMEDY = "Open files and connections inside them, or leave out workers."


@dataclass(frozen=True)
class Transform:
    """The arguments of `Pipeline.transform`."""

    steps: Sequence[Step]
    workers: int
    images: Sequence[str] | None
    masks: Sequence[str] | None

    def then(self, later: "Transform") -> "Transform":
        """Two calls are one, so that their steps fuse."""
        return Transform(
            [*self.steps, *later.steps],
            max(self.workers, later.workers),
            _united(self.images, later.images),
            _united(self.masks, later.masks),
        )

    def settings(self) -> list[object]:
        roles = {"images": self.images, "masks": self.masks}
        named = [{role: sorted(names)} for role, names in roles.items() if names is not None]
        return [*(step.settings() for step in self.steps), *named]


def _united(first: Sequence[str] | None, second: Sequence[str] | None) -> Sequence[str] | None:
    if first is None or second is None:
        return second if first is None else first
    return list(dict.fromkeys([*first, *second]))


class _Task(NamedTuple):
    """`outputs` has a place for each field's results: an array, or a list if shapes vary."""

    rows: slice
    chunk: Chunk
    outputs: Columns


class _StartedBlock(NamedTuple):
    rows: Rows
    untouched: Block
    outputs: Columns
    tasks: list[tuple[_Task, Future[Any]]]


class _TimedCutter:
    """Counts the resampling that a source does on its own threads as the transforms' time."""

    def __init__(self, cutter: Cutter, totals: Counter[str]) -> None:
        self.names = cutter.names
        self.size = cutter.size
        self._cutter = cutter
        self._totals = totals

    def draw(self, row_bits: np.ndarray, spacings: np.ndarray) -> list[Cut]:
        return [partial(self._timed, cut) for cut in self._cutter.draw(row_bits, spacings)]

    def _timed(self, cut: Cut, *arguments: Any) -> None:
        before = time.thread_time_ns()
        cut(*arguments)
        spent = time.thread_time_ns() - before
        self._totals["transform_cpu_ns"] += spent


class TransformedSource(WrappedSource):
    """Runs the steps on `inner`'s examples.

    Attributes:
        totals: Nanoseconds so far: of CPU in the steps, and of waiting for them and for `inner`.
        next_number: The number of a step that comes after these.
    """

    next_number: int

    def __init__(self, inner: Source, transform: Transform, first_row: Callable[[], Rows]) -> None:
        """`first_row` gives a request for one example, the same on every rank."""
        super().__init__(inner)
        self.transform = transform
        self.totals: Counter[str] = Counter()
        # Steps after a join must not draw like those of its parts.
        earlier = [s.next_number for s in all_sources(inner) if isinstance(s, TransformedSource)]
        first_number = max(earlier, default=0)
        self.next_number = first_number + len(transform.steps)
        steps = [NumberedStep(*pair) for pair in enumerate(transform.steps, first_number)]
        if inner.cuts_patches:
            steps = geometry_first(steps)
        self.with_scans = any(step.reads_scans for step in transform.steps)
        if self.with_scans:
            _check_scans(inner, transform)

        example, fields, varying = self._example(first_row)
        try:
            context = Context(inner, example, transform.images, transform.masks)
            self.stage, examples = build_stage(steps, context)
        except ExampleError as error:
            raise self._about(int(example["index"]), *error.args[1:]) from None
        examples = [{k: value for k, value in e.items() if k != SCANS} for e in examples]
        if self.stage.uses_spacing:
            inner.spacings(np.array([example["index"]]))  # to fail now
        if transform.workers:
            workers.pickled(self.stage, "The steps", _PICKLING_REMEDY)  # to fail now
        elif self.stage.seeds_generators:
            self.background = False  # the user's loop shares those generators

        widths_vary = any(map(self.stage.uses, varying))
        self.fields = _result_fields(fields, widths_vary, examples[0], examples[-1])
        largest = max(row_bytes({k: field_of(v) for k, v in e.items()}) for e in examples)
        self.chunk_rows = max(1, min(_CHUNK_BYTES // largest, _CHUNK_ROWS))
        block_bytes = max(inner.rows_per_read * row_bytes(inner.fields), _BLOCK_BYTES)
        self.rows_per_read = min(inner.rows_per_read, block_bytes // row_bytes(self.fields))
        if self.preparation:
            self.preparation = _with_preparing_steps(self.preparation, self.stage)

        self.cutter: Cutter | None = None
        self.own_stage = self.stage  # what is left after `inner`'s share
        first, *others = self.stage.operations
        shares = first.split_for_source() if inner.cuts_patches else None
        if shares:
            self.cutter, rest = shares
            self.own_stage = Stage([rest, *others])

    def _example(
        self, first_row: Callable[[], Rows]
    ) -> tuple[Example, Mapping[str, Field], list[str]]:
        """An example to try the steps on, its fields, and those whose size differs by the step."""
        fields = dict(self.inner.fields)
        is_fixed = all(None not in field.shape for field in fields.values())
        if is_fixed and not any(step.reads_values for step in self.transform.steps):
            shapes: dict[str, Any] = {name: field.shape for name, field in fields.items()}
            zeros = {name: np.zeros(shapes[name], fields[name].dtype) for name in fields}
            return zeros | {"index": np.int64(0)}, fields, []
        rows = replace(first_row(), unstacked=True, with_scans=self.with_scans)
        (block,) = self.inner.read(iter([rows]))
        example = {name: each_row(block[name], rows.sizes)[0] for name in fields}
        for name in fields:
            if isinstance(block[name], list):  # the steps must give it one size
                fields[name] = field_of(example[name])
        if self.with_scans:
            example[SCANS] = block[SCANS][0]
        varying = [name for name in fields if None in fields[name].shape and not rows.packs]
        return example | {"index": rows.index[0]}, fields, varying

    def transform_settings(self) -> list[object]:
        return [*self.inner.transform_settings(), *self.transform.settings()]

    def checked_among_ranks(self) -> dict[str, object]:
        return self.inner.checked_among_ranks()

    def ignored_labels(self) -> Mapping[str, tuple[int, Field]]:
        ignored = dict(self.inner.ignored_labels())
        for operation in self.stage.operations:
            copies = operation.copies.items()
            ignored |= {copy: ignored[mask] for copy, mask in copies if mask in ignored}
        return ignored

    def spacings(self, index: np.ndarray) -> np.ndarray | None:
        spacings = self.inner.spacings(index)
        if spacings is None:
            return None
        if any(op.stretches for op in self.stage.operations):
            raise UsageError(
                "A part's own steps stretch its slices, so later ones can't rotate them truly, or "
                "count in millimetres. Give those to each part, before they are joined."
            )
        return spacings * math.prod(op.pixel_growth for op in self.stage.operations)

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        def for_inner(rows: Rows) -> Rows:
            return replace(
                rows,
                shared=None,  # a join's batch is for the results
                unstacked=True,
                cutter=cutter,
                with_scans=self.with_scans,
            )

        cutter = self.cutter and _TimedCutter(self.cutter, self.totals)
        started: deque[_StartedBlock] = deque()
        most_ahead = 0  # the first block shouldn't wait for the second to be read
        reads = read_with_requests(self.inner, requests, for_inner)
        with closing(reads), self._runner() as (submit, count):
            while True:
                try:
                    with self._timing("read_wait_ns"):
                        rows, block = next(reads)
                except Exception as error:  # the blocks before a bad one are still good
                    while started:
                        yield self._finish(started.popleft())
                    if isinstance(error, StopIteration):
                        return
                    raise
                started.append(self._start(rows, block, submit, count))
                del block  # or it would be kept while the generator rests
                enough = math.ceil(2 * count / len(started[-1].tasks))
                while len(started) > most_ahead:
                    yield self._finish(started.popleft())
                # A stream's ranks talk to each other as they read, so all must read equally far.
                most_ahead = min(most_ahead + 1, enough if self.inner.background else 1, count)

    @contextmanager
    def _runner(self) -> Iterator[tuple[Callable[[_Task], Future[Any]], int]]:
        """Yields a function that starts a task, and how many run beside the caller's thread."""
        stage = self.own_stage
        count = self.transform.workers
        if count:
            work = workers.pickled(stage, "The steps", _PICKLING_REMEDY)
            with workers.worker_pool(count, work) as processes:
                yield partial(_submit_to, processes), count
        elif stage.seeds_generators:
            with stage.running():
                yield partial(_at_once, partial(_run_in_place, stage)), 0
        else:
            count = own_cores(current_world())
            with stage.running():
                threads = thread_pool(count, "transform")
                try:
                    yield (lambda task: threads.submit(_run_in_place, stage, task)), count
                finally:
                    threads.shutdown(cancel_futures=True)

    def _start(
        self, rows: Rows, block: Block, submit: Callable[[_Task], Future[Any]], count: int
    ) -> _StartedBlock:
        columns: Columns = {"index": rows.index}
        spacings = self.inner.spacings(rows.index) if self.stage.uses_spacing else None
        if spacings is not None:
            columns[SPACING] = spacings
        if self.with_scans:
            columns[SCANS] = block[SCANS]
        untouched = {}
        for name in self.inner.fields:
            if self.stage.uses(name) or isinstance(block[name], list):
                columns[name] = each_row(block[name], rows.sizes)
            else:
                untouched[name] = block[name]
        results = {name: field for name, field in self.fields.items() if name not in untouched}
        outputs = {name: _output(rows, results[name], block.get(name)) for name in results}
        bits = rows.transform_bits

        size = min(self.chunk_rows, math.ceil(len(bits) / max(count, 1)))
        tasks = []
        with self._timing("transform_wait_ns"):
            for first in range(0, len(bits), size):
                part = slice(first, first + size)
                chunk = Chunk(
                    {k: values[part] for k, values in columns.items()}, bits[part], results
                )
                future = submit(_Task(part, chunk, outputs))
                # Without the chunk, so that what was read is freed as soon as it is transformed.
                tasks.append((_Task(part, replace(chunk, columns={}), outputs), future))
        return _StartedBlock(rows, untouched, outputs, tasks)

    def _finish(self, started: _StartedBlock) -> Block:
        rows = started.rows
        for task, future in started.tasks:
            index = rows.index[task.rows]
            try:
                with self._timing("transform_wait_ns"):
                    columns, cpu_ns = future.result()
                _store(columns, task)
            except ExampleError as error:
                row, problem, kind = error.args
                raise self._about(int(index[row]), problem, kind) from None
            except BrokenExecutor as error:
                reason = " ".join(str(error).split())
                raise SystemFault(
                    f"A worker process died, at or soon after the examples {index.tolist()} "
                    f"({reason}). If memory ran out, use fewer workers. Without workers, a crash "
                    "shows its cause."
                ) from None
            self.totals["transform_cpu_ns"] += cpu_ns
        made = {name: self._joined(name, out, rows) for name, out in started.outputs.items()}
        block = started.untouched | made
        return {name: block[name] for name in self.fields}

    def _joined(self, name: str, values: Any, rows: Rows) -> np.ndarray | Ragged:
        if not isinstance(values, list):
            return values
        steps = []
        for places in split_steps(np.arange(len(values)), rows.sizes):
            shape = values[places[0]].shape
            for place in places:
                if values[place].shape != shape:
                    raise self._about(
                        int(rows.index[place]),
                        f"comes out with {name.replace(NESTING, '.')!r} of the shape "
                        f"{values[place].shape}, and another in its batch of {shape}.",
                    )
            steps.append(np.stack([values[place] for place in places]))
        return Ragged.of(steps)

    def _about(self, number: int, problem: str, kind: type[DataError] = DataError) -> DataError:
        place = self.locate(number)
        if place == f"Example {number}":
            return kind(f"{place} {problem}")
        return kind(f"Example {number} ({place}) {problem}")

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        before = time.perf_counter_ns()
        yield
        self.totals[name] += time.perf_counter_ns() - before


def _check_scans(inner: Source, transform: Transform) -> None:
    if not inner.has_scans:
        raise UsageError(
            "Only from_volumes has `scans` for a step. In a concat or mix, give it to each part."
        )
    if transform.workers:
        raise UsageError("A step's `scans` can't go to other processes. Leave out workers.")


def _result_fields(
    fields: Mapping[str, Field], widths_vary: bool, before: Example, after: Example
) -> dict[str, Field]:
    """Where some fields are padded for each step, any new shape may depend on theirs."""
    results = {}
    for name, value in after.items():
        found = field_of(value)
        if name in fields and found == field_of(before[name]):
            results[name] = fields[name]
        elif widths_vary:
            results[name] = Field((None,) * len(found.shape), found.dtype)
        else:
            results[name] = found
    del results["index"]
    if not results:
        raise UsageError("The steps leave no field.")
    return results


def _with_preparing_steps(preparation: dict[str, Any], stage: Stage) -> dict[str, Any]:
    """Counts the operations that `segment` would have to repeat, and adds what they tell it."""
    for operation in stage.operations:
        preparation = {**preparation, **operation.for_inference}
    images = {key for key, about in preparation["keys"].items() if about["kind"] == "image"}
    count = sum(not images.isdisjoint(operation.prepares) for operation in stage.operations)
    if not count:
        return preparation
    return preparation | {"maps": preparation.get("maps", 0) + count}


def _output(rows: Rows, field: Field, read: Any) -> Any:
    """If the array that was `read` can hold the results, they replace it, which spares memory."""
    shape: Any = field.shape
    if None in shape:
        return [None] * len(rows.index)
    fits = isinstance(read, np.ndarray) and (read.shape[1:], read.dtype) == (shape, field.dtype)
    if fits and read.flags.carray:
        return read
    return recycled_empty((len(rows.index), *shape), field.dtype)


def _run_in_place(stage: Stage, task: _Task) -> tuple[Columns, int]:
    """Writes the results into the batch, so none are left to return."""
    before = time.thread_time_ns()
    pictures = {name: out for name, out in task.outputs.items() if getattr(out, "ndim", 0) > 2}
    room = {name: out[task.rows] for name, out in pictures.items()}
    _store(stage.run(task.chunk, room), task)
    return {}, time.thread_time_ns() - before


def _submit_to(processes: Executor, task: _Task) -> Future[Any]:
    try:
        return processes.submit(_run_in_worker, _loaded(task.chunk))
    except BrokenExecutor as error:  # an earlier task's result will say where
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


def _run_in_worker(chunk: Chunk) -> tuple[Columns, int]:
    stage, _ = workers.own_work("a step")
    before = time.process_time_ns()
    columns = stage.run(chunk, {})
    return columns, time.process_time_ns() - before


def _loaded(chunk: Chunk) -> Chunk:
    """The chunk with arrays for those lazy pictures that may hold open files."""
    columns = dict(chunk.columns)
    for name, values in columns.items():
        if isinstance(values, list):
            columns[name] = [v if getattr(v, "is_portable", False) else load(v) for v in values]
    return replace(chunk, columns=columns)


def _store(columns: Columns, task: _Task) -> None:
    """NumPy skips the copy of a result that is already in its place."""
    for name, results in columns.items():
        output = task.outputs[name]
        if isinstance(results, list):
            for row, result in enumerate(results):
                try:
                    output[task.rows.start + row] = load(result)
                except DataError as error:
                    raise ExampleError(row, f"can't be read: {error}", type(error)) from None
        else:
            output[task.rows] = results


def _at_once(function: Callable[[_Task], Any], task: _Task) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(function(task))
    except ExampleError as error:
        future.set_exception(error)
    return future
