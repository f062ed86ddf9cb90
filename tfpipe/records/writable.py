"""Turns the first argument of `write_records` into examples that can be read by number."""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from tfpipe.console import progress
from tfpipe.errors import DataError, UsageError, check_not_a_path
from tfpipe.pipeline import Pipeline
from tfpipe.plan import FOREVER
from tfpipe.records import schema
from tfpipe.records.encoding import Encoded, encode
from tfpipe.records.features import Features
from tfpipe.world import World


@dataclass(frozen=True)
class Writable:
    """Examples that can be read by number.

    Attributes:
        in_memory: Whether reading is cheap, and safe on several threads.
        facts: JSON values that identify the contents, such as a pipeline's fingerprint.
    """

    count: int
    read: Callable[[Sequence[int]], Iterable[Encoded]]
    in_memory: bool
    facts: object = None


def of(examples: Any) -> Writable | Iterator[Encoded]:
    """The examples as a `Writable`, or as an iterator if they have no length."""
    check_not_a_path("write_records", examples)
    if isinstance(examples, Pipeline):
        return _of_pipeline(examples)
    if isinstance(examples, Mapping):
        return _of_columns(examples)
    if hasattr(examples, "iloc"):  # a DataFrame's [] takes a column
        return _of_columns({name: examples[name].to_numpy() for name in examples})
    if hasattr(examples, "__len__") and hasattr(examples, "__getitem__") and not _streams(examples):
        return _numbered(len(examples), examples.__getitem__, isinstance(examples, list | tuple))
    if isinstance(examples, Iterable):
        return (encode(item, f"Example {number}") for number, item in enumerate(examples))
    raise UsageError(
        "write_records takes a list, dataset or iterable of dicts, a dict of arrays or a "
        f"pipeline, not {examples!r:.100}."
    )


def _streams(examples: Any) -> bool:
    """PyTorch's and Hugging Face's streams have a `__getitem__` that gives no example."""
    return any(kind.__name__ == "IterableDataset" for kind in type(examples).__mro__)


def _numbered(count: int, item: Callable[[int], Any], in_memory: bool) -> Writable:
    return Writable(count, lambda some: (encode(item(n), f"Example {n}") for n in some), in_memory)


def _of_columns(columns: Mapping[str, Any]) -> Writable:
    lengths = {
        name: len(values) if hasattr(values, "__len__") and not isinstance(values, str) else None
        for name, values in columns.items()
    }
    counts = set(lengths.values())
    if len(counts) != 1 or (count := counts.pop()) is None:
        raise UsageError(f"A dict must hold arrays of one length, and their lengths are {lengths}.")
    # A Series would take a number as its label.
    columns = {name: getattr(values, "iloc", values) for name, values in columns.items()}
    in_memory = all(type(values) in (list, tuple, np.ndarray) for values in columns.values())
    return _numbered(count, lambda number: _row(columns, number), in_memory)


def _row(batch: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {k: _row(v, row) if isinstance(v, Mapping) else v[row] for k, v in batch.items()}


def _of_pipeline(data: Pipeline) -> Writable | Iterator[Encoded]:
    """Each example once, in the order of `data.index`, after the pipeline's maps."""
    if data.plan.slots:
        raise UsageError("A record holds one example. Build the pipeline without pack=.")
    data = replace(data, world=World(), targets=None, plan=data.plan.once())

    def rows(part: Pipeline) -> Iterator[tuple[int, Encoded]]:
        for batch in part.batches():
            numbers, valid = batch.pop("index").tolist(), batch.pop("valid")
            for name in data.source.added:
                del batch[name]
            for row in np.flatnonzero(valid).tolist():
                yield numbers[row], encode(_row(batch, row), f"Example {numbers[row]}")

    def read(places: Sequence[int]) -> Iterator[Encoded]:
        part = data.select(places)
        arriving, early = rows(part), {}  # a plan may read in another order, as by length
        for wanted in part.index.tolist():
            while wanted not in early:
                number, early[number] = next(arriving)
            yield early.pop(wanted)

    if data.plan.num_examples == FOREVER:
        return (example for _, example in rows(data))
    return Writable(data.plan.size, read, False, data.fingerprint)


def spooled(stream: Iterable[Encoded], file: IO[bytes]) -> Writable:
    """Keeps a stream in `file`, since it can't be divided among shards before its end is known."""
    ends = array("q", [0])
    features: Features = {}
    with progress("Reading", None, "examples") as advance:
        for number, example in enumerate(stream):
            features = schema.merged(features, example.features, f"Example {number}")
            ends.append(ends[-1] + file.write(example.record))
            advance(1)
    file.flush()

    def read(numbers: Sequence[int]) -> Iterator[Encoded]:
        for n in numbers:
            record = os.pread(file.fileno(), ends[n + 1] - ends[n], ends[n])
            if len(record) < ends[n + 1] - ends[n]:
                raise DataError(f"Example {n} can't be read back from the temporary file.")
            yield Encoded(record, features)

    return Writable(len(ends) - 1, read, True)
