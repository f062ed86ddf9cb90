"""Finds the examples that a parser or a map has failed on, in TensorFlow's graph."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.core.blocks import Arrays, Batch
from tfpipe.core.damage import Skip, SkipLog, Tally, donors
from tfpipe.core.source import Source
from tfpipe.errors import DataError, SystemFault, marked_for_graph, with_index
from tfpipe.feed import tf_private
from tfpipe.feed.bridge import no_autograph
from tfpipe.feed.datasets import without_autotuning

PLACE = "_place"  # each row's epoch and step, where damage is skipped

Attempt = Callable[[Batch], tf.data.Dataset]  # gives the one batch that the work makes of it
Spec = dict[str, tf.TensorSpec]

_ABOUT_DATA = (
    tf.errors.InvalidArgumentError,
    tf.errors.OutOfRangeError,
    tf.errors.DataLossError,
    tf.errors.UnknownError,  # most of Python's
)
_ABOUT_STORAGE = re.compile(r"\[Errno \d+\]|Input/output error|Stale file handle")
_AROUND_THE_REASON = re.compile(
    r"(?s).*Error in user-defined function passed to [^\n]*?iterator: \S+: "
    r"|\{\{function_node \S*\}\} |\s*\[\[.*|\s*\[Op:.*"
)


@dataclass(frozen=True)
class Skipping:
    """`spares` yields batches of one row, for a batch that has no good one."""

    log: SkipLog
    tally: Tally
    spares: Callable[[], Iterator[Arrays]]


@dataclass
class Guard:
    """Runs the work on each batch, and examines a batch that fails.

    Attributes:
        parse: The parser's part of the `whole` work, if there is one.
        parses_singly: Whether that stacks records which it has parsed one by one.
        skipping: None if damage is to be raised.
        knows_index: Whether the batches' `index` is the user's, and not that of a join's part.
    """

    source: Source
    spec: Spec
    parse: Attempt | None
    parses_singly: bool
    whole: Attempt
    skipping: Skipping | None
    knows_index: bool

    def apply(self, batches: tf.data.Dataset, threads: int | None) -> tf.data.Dataset:
        def guarded(batch: Batch) -> tf.data.Dataset:
            # tf.data's try and except: a failed attempt yields nothing, so the second one runs.
            first = self.whole(batch)
            failed = tf.data.Dataset.range(1)
            if self.skipping:
                second = failed.flat_map(no_autograph(lambda _: self.whole(self._mended(batch))))
            else:
                second = failed.map(no_autograph(lambda _: self._raising(batch, first)))
            return first.ignore_errors().concatenate(second).take(1)

        if threads is None:
            return batches.flat_map(no_autograph(guarded))
        return tf_private.interleave_just_ahead(batches, no_autograph(guarded), threads)

    def _mended(self, batch: Batch) -> Batch:
        def mend(*arrays: np.ndarray) -> list[np.ndarray]:
            try:
                mended = self._mend(dict(zip(self.spec, arrays, strict=True)))
            except DataError as error:
                raise marked_for_graph(error) from None
            return [mended[name] for name in self.spec]

        types = [spec.dtype for spec in self.spec.values()]
        tensors = tf.numpy_function(mend, [batch[name] for name in self.spec], types)
        pairs = zip(self.spec.items(), tensors, strict=True)
        return {name: tf.ensure_shape(tensor, spec.shape) for (name, spec), tensor in pairs}

    def _raising(self, batch: Batch, results: tf.data.Dataset) -> Any:
        """It has the type of the `results`, but never gets that far."""
        with tf.control_dependencies(list(self._mended(batch).values())):
            return tf.experimental.Optional.empty(results.element_spec).get_value()

    def _mend(self, batch: Arrays) -> Arrays:
        """The batch with filler for its damaged rows. Unless those are skipped, it raises."""
        is_bad = np.zeros(len(batch["index"]), bool)
        for row, error in self._failing_rows(batch):
            number = int(batch["index"][row])
            if not self.skipping:
                raise with_index(error, number) if self.knows_index else error
            is_bad[row] = True
            if batch["valid"][row]:
                self._note(batch, row, str(error))
        if not is_bad.any():
            raise self._about_the_batch(batch)
        if is_bad.all():
            mended = self._spare(len(is_bad))
        else:
            mended = _take(batch, donors(is_bad, np.array([len(is_bad)])))
        return mended | {"index": batch["index"], "valid": batch["valid"] & ~is_bad}

    def _note(self, batch: Arrays, row: int, problem: str) -> None:
        assert self.skipping
        epoch, step = batch[PLACE][row].tolist()
        self.skipping.tally.seen(len(batch["index"]) * (step + 1) // (epoch + 1))  # for a stream
        is_packed = self.source.padded and "slot_ids" in batch
        numbers = batch["slot_ids"][row] if is_packed else batch["index"][row : row + 1]
        for number in numbers[numbers >= 0].tolist():
            self.skipping.tally.count(epoch, number, problem)
            self.skipping.log.note(Skip(number, epoch, step, problem))

    def _spare(self, rows: int) -> Arrays:
        assert self.skipping
        for spare in self.skipping.spares():
            batch = _take(spare, np.zeros(rows, int))
            if self._failure(self._run_whole, batch, "A spare example") is None:
                return batch
        raise SystemFault("All examples fail, so none can fill a batch.")

    def _failing_rows(self, batch: Arrays) -> Iterator[tuple[int, DataError]]:
        parsed = []
        for row, number in enumerate(batch["index"].tolist()):
            place = self.source.locate(number)
            reason = self.parse and self._failure(self._run_parser, _take(batch, [row]), place)
            if reason:
                problem = (
                    f"{place} can't be parsed: {reason!r}. Compare `parse` with the features that "
                    "`tfpipe inspect` shows for this file."
                )
                yield row, DataError(problem)
            else:
                parsed.append(row)
        if parsed:
            yield from self._failing_in_maps(batch, parsed)

    def _failing_in_maps(self, batch: Arrays, rows: list[int]) -> Iterator[tuple[int, DataError]]:
        """Halves the rows. They are repeated to fill the batch, whose size a map may rely on."""
        place = self.source.locate(int(batch["index"][rows[0]]))
        filled = _take(batch, np.resize(rows, len(batch["index"])))
        reason = self._failure(self._run_whole, filled, f"The batch of {place}")
        if reason is None:
            return
        if len(rows) == 1:
            yield rows[0], DataError(f"{place} failed in a map: {reason}")
            return
        yield from self._failing_in_maps(batch, rows[: len(rows) // 2])
        yield from self._failing_in_maps(batch, rows[len(rows) // 2 :])

    def _about_the_batch(self, batch: Arrays) -> DataError:
        """No row fails by itself."""
        places = list(map(self.source.locate, batch["index"].tolist()))
        first = None
        for row, place in enumerate(places if self.parses_singly else ()):
            fields = self._run_parser(_take(batch, [row]))
            own = {name: fields[name] for name in fields if name not in self.spec}
            shapes = tf.nest.map_structure(lambda value: tuple(value.shape[1:]), own)
            first = first or shapes
            if shapes != first:
                return DataError(
                    f"{place} parses to shapes {shapes}, but {places[0]} to {first}. "
                    "Resize or pad to one shape, in `parse` or with transform()."
                )
        title = f"The batch of the indexes {batch['index'].tolist()}"
        reason = self._failure(self._run_whole, batch, title)
        if reason is None:
            return DataError(f"{title} failed in `parse` or a map, but not on a second try.")
        return DataError(f"{title} failed, but none of its examples alone: {reason}")

    def _failure(self, run: Callable[[Arrays], Any], batch: Arrays, place: str) -> str | None:
        try:
            run(batch)
        except tf.errors.OpError as error:
            reason = _AROUND_THE_REASON.sub("", error.message).strip()[:2000]
            if not isinstance(error, _ABOUT_DATA) or _ABOUT_STORAGE.search(reason):
                raise SystemFault(f"{place} failed in `parse` or a map: {reason}") from None
            return reason
        return None

    @cached_property
    def _run_parser(self) -> Callable[[Arrays], Any]:
        assert self.parse
        spec = {k: tf.TensorSpec([None, *s.shape[1:]], s.dtype) for k, s in self.spec.items()}
        return _runner(self.parse, spec)

    @cached_property
    def _run_whole(self) -> Callable[[Arrays], Any]:
        return _runner(self.whole, self.spec)


def _runner(attempt: Attempt, spec: Spec) -> Callable[[Arrays], Any]:
    def run(batch: Batch) -> Any:
        return attempt(batch).with_options(without_autotuning()).get_single_element()

    traced = tf.function(run, input_signature=[spec], autograph=False)

    def on_the_cpu(batch: Arrays) -> Any:
        with tf.device("/CPU:0"):
            return traced(batch)

    return on_the_cpu


def _take(batch: Arrays, rows: Sequence[int] | np.ndarray) -> Arrays:
    return {name: values[rows] for name, values in batch.items()}
