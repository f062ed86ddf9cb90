"""Encodes the examples that `write_records` is given, each as a `tf.train.Example`."""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import numpy as np

from tfpipe.arguments import check_not_a_path
from tfpipe.console import progress
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import UnsizedPlan
from tfpipe.core.source import NESTING, check_reserved_names
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError
from tfpipe.plan.packing import slots_of
from tfpipe.records import examples, framing, schema
from tfpipe.records.features import Feature, Features, largest


class EncodedExample(NamedTuple):
    record: bytes
    features: Features


def encode(example: Any, where: str, last: str | None = None) -> EncodedExample:
    """The record of `example`, and how its features are stored. `where` names it in errors.

    `last` is the feature that ends the record, and so can be read without a copy. By default it is
    the largest array.
    """
    if not isinstance(example, Mapping) or not example:
        raise DataError(f"{where} must be a dict of numbers, text and arrays: {example!r:.100}")
    check_reserved_names(example, where.lower())
    features = {}
    arrays = {}
    for path, value in _leaves(example, (), where):
        name = "/".join(path)
        if name in features:
            raise DataError(f"{where} has two fields that are both stored as {name!r}. Rename one.")
        try:
            array = _array(value)
        except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            raise DataError(f"{where}, field {name!r}, can't be stored: {error}.") from error
        arrays[name] = array
        untyped = isinstance(value, list | tuple) and not value
        encoding = schema.UNKNOWN if untyped else _encoding(array)
        features[name] = Feature(NESTING.join(path), encoding, array.shape, array.dtype)

    last = last or largest(features)
    others = {
        n: examples.FeatureMessage(**_feature(features[n], a))
        for n, a in arrays.items()
        if n != last
    }
    if last is None:
        message = examples.Example(features={"feature": others})
        record = message.SerializeToString(deterministic=True)
    elif features[last].nbytes <= framing.MAX_RECORD_BYTES:
        data = arrays[last].astype(features[last].stored_dtype, copy=False).tobytes()
        record = examples.serialize_with_last(
            others, last, data, floats=features[last].encoding == "float"
        )
    else:
        raise _too_large(where)
    if len(record) > framing.MAX_RECORD_BYTES:
        raise _too_large(where)
    return EncodedExample(record, features)


def _too_large(where: str) -> DataError:
    return DataError(f"{where} is above the limit of {framing.MAX_RECORD_BYTES:,} bytes. Split it.")


def _leaves(value: Any, path: tuple[str, ...], where: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(value, Mapping):
        yield path, value
        return
    for name, inner in value.items():
        if not isinstance(name, str):
            raise DataError(f"{where} has a field whose name, {name!r}, is not text.")
        yield from _leaves(inner, (*path, name), where)


def _array(value: Any) -> np.ndarray:
    """`value` as an array. Text becomes bytes, and Python's floats float32, as in TensorFlow."""
    if isinstance(value, str | bytes | bytearray | os.PathLike):
        return np.array(_text(value), object)
    array = np.asarray(value)
    if array.dtype.kind in "SUO":  # from `value` again, since NumPy's strings drop trailing zeros
        cells = np.array(value if isinstance(value, list | tuple) else array, object)
        return np.array(list(map(_text, cells.ravel())), object).reshape(cells.shape)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"its type is {array.dtype}")
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if array.dtype == np.float64 and not hasattr(first, "dtype"):
        with np.errstate(over="raise", under="ignore"):
            narrow = array.astype(np.float32)
        if ((np.abs(array) > 2**24) & (narrow != array)).any():
            raise ValueError("float32 would round away whole numbers. Pass it as np.float64")
        return narrow
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def _text(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        if isinstance(value, os.PathLike):
            return os.fsencode(value)
        return value.encode()
    raise TypeError(f"{value!r:.60} is not text, nor a number among numbers")


def _encoding(array: np.ndarray) -> str:
    """A protobuf list if that is exact and not much larger or slower. Otherwise "raw" bytes."""
    dtype = array.dtype
    if dtype.kind == "O":
        return "bytes"
    if dtype == np.float32 or (dtype == np.float16 and not array.ndim):
        return "float"
    if dtype.kind in "biu" and dtype != np.uint64:
        is_list = array.ndim == 1 and (dtype.kind == "b" or dtype.itemsize >= 4)
        return "int64" if is_list or not array.ndim else "raw"
    return "raw"


def _feature(feature: Feature, array: np.ndarray) -> dict[str, Any]:
    if feature.encoding == schema.UNKNOWN:
        return {}
    if feature.encoding == "raw":
        return {"bytes_list": {"value": [array.tobytes()]}}
    values = array.astype(feature.stored_dtype, copy=False).ravel().tolist()
    return {f"{feature.encoding}_list": {"value": values}}


@dataclass(frozen=True)
class Writable:
    """Examples that can be read by number.

    Attributes:
        in_memory: Whether reading is cheap, and safe on several threads.
        facts: JSON values that identify the contents, such as a pipeline's fingerprint.
    """

    count: int
    read: Callable[[Sequence[int]], Iterable[EncodedExample]]
    in_memory: bool
    facts: object = None


def as_writable(examples: Any) -> Writable | Iterator[EncodedExample]:
    """The examples as a `Writable`, or as an iterator if they have no length."""
    check_not_a_path("write_records", examples)
    if isinstance(examples, Pipeline):
        return _of_pipeline(examples)
    if isinstance(examples, Mapping):
        return _of_columns(examples)
    if hasattr(examples, "iloc"):  # a DataFrame's [] takes a column
        return _of_columns({name: examples[name].to_numpy() for name in examples})
    if (
        hasattr(examples, "__len__")
        and hasattr(examples, "__getitem__")
        and not _is_stream(examples)
    ):
        return _numbered(len(examples), examples.__getitem__, isinstance(examples, list | tuple))
    if isinstance(examples, Iterable):
        return (encode(item, f"Example {number}") for number, item in enumerate(examples))
    raise UsageError(
        "write_records takes a list, dataset or iterable of dicts, a dict of arrays or a "
        f"pipeline, not {examples!r:.100}."
    )


def _is_stream(examples: Any) -> bool:
    """PyTorch's and Hugging Face's streams have a `__getitem__` that gives no example."""
    return any(kind.__name__ == "IterableDataset" for kind in type(examples).__mro__)


def _numbered(count: int, item: Callable[[int], Any], in_memory: bool) -> Writable:
    return Writable(
        count, lambda numbers: (encode(item(n), f"Example {n}") for n in numbers), in_memory
    )


def _of_columns(columns: Mapping[str, Any]) -> Writable:
    lengths = {
        name: len(values) if hasattr(values, "__len__") and not isinstance(values, str) else None
        for name, values in columns.items()
    }
    count = next(iter(lengths.values()), None)
    if count is None or len(set(lengths.values())) > 1:
        raise UsageError(f"A dict must hold arrays of one length, and their lengths are {lengths}.")
    # A Series would take a number as its label.
    columns = {name: getattr(values, "iloc", values) for name, values in columns.items()}
    in_memory = all(type(values) in (list, tuple, np.ndarray) for values in columns.values())
    return _numbered(count, lambda number: _row(columns, number), in_memory)


def _row(batch: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {k: _row(v, row) if isinstance(v, Mapping) else v[row] for k, v in batch.items()}


def _of_pipeline(data: Pipeline) -> Writable | Iterator[EncodedExample]:
    """Each example once, in the order of `data.index`, after the pipeline's maps."""
    if slots_of(data.plan):
        raise UsageError("A record holds one example. Build the pipeline without pack=.")
    data = replace(data, world=World(), targets=None, plan=data.plan.once())

    def rows(part: Pipeline) -> Iterator[tuple[int, EncodedExample]]:
        for batch in part.batches():
            numbers = batch.pop("index").tolist()
            valid = batch.pop("valid")
            for name in data.source.added:
                del batch[name]
            for row in np.flatnonzero(valid).tolist():
                yield numbers[row], encode(_row(batch, row), f"Example {numbers[row]}")

    def read(places: Sequence[int]) -> Iterator[EncodedExample]:
        part = data.select(places)
        arriving = rows(part)
        early = {}  # a plan may read in another order, as by length
        for wanted in part.index.tolist():
            while wanted not in early:
                number, early[number] = next(arriving)
            yield early.pop(wanted)

    if isinstance(data.plan, UnsizedPlan):
        return (example for _, example in rows(data))
    if data.left_out is not None:
        data = data.select(~np.isin(data.index, data.left_out))
    if data.skip_log:  # how many are sound is known only at the end
        return (example for _, example in rows(data))
    return Writable(data.plan.size, read, False, data.fingerprint)


def spool_stream(stream: Iterable[EncodedExample], file: IO[bytes]) -> Writable:
    """Keeps a stream in `file`, since it can't be divided among shards before its end is known."""
    ends = array("q", [0])
    features: Features = {}
    with progress("Reading", None, "examples") as advance:
        for number, example in enumerate(stream):
            features = schema.merged(features, example.features, f"Example {number}")
            ends.append(ends[-1] + file.write(example.record))
            advance(1)
    file.flush()

    def read(numbers: Sequence[int]) -> Iterator[EncodedExample]:
        for n in numbers:
            record = os.pread(file.fileno(), ends[n + 1] - ends[n], ends[n])
            if len(record) < ends[n + 1] - ends[n]:
                raise DataError(f"Example {n} can't be read back from the temporary file.")
            yield EncodedExample(record, features)

    return Writable(len(ends) - 1, read, True)
