"""Parses records in TensorFlow's graph, and traces a failure back to its record."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.core.blocks import Batch
from tfpipe.core.source import SEEDS, Source, check_reserved_names
from tfpipe.errors import DataError, marked_for_graph
from tfpipe.feed import maps
from tfpipe.feed.bridge import no_autograph
from tfpipe.feed.maps import as_fields, next_seeds
from tfpipe.records.features import RawFeature

_USE_SEED = "Let it take (record, seed)"


@dataclass(frozen=True, eq=False)
class GraphParser:
    parse: Any  # a feature spec or a function

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GraphParser):
            return False
        # Compare the specs' text, since `==` fails on features whose defaults are arrays.
        return self.parse is other.parse or (
            isinstance(self.parse, Mapping) and repr(self.parse) == repr(other.parse)
        )

    @property
    def seeded(self) -> bool:
        return takes_seed(self.parse)

    @property
    def per_record(self) -> bool:
        return callable(self.parse)

    def describe(self) -> object:
        if not isinstance(self.parse, Mapping):
            return "a function"
        return sorted(self.parse)

    def __call__(self, batches: tf.data.Dataset, source: Source) -> tf.data.Dataset:
        return _parse_batches(batches, self.parse, source.locate)


def takes_seed(parse: Any) -> bool:
    """Whether it is a function of `(record, seed)`."""
    if not callable(parse):
        return False
    signature = inspect.signature(parse)
    if list(signature.parameters)[1:2] == ["seed"]:
        return True
    try:
        signature.bind("record")
    except TypeError:
        return True
    return False


def parse_spec(records: tf.Tensor, spec: Mapping[str, Any]) -> Batch:
    """`tf.io.parse_example` on a batch, extended to `RawFeature`s."""
    raw = {name: feature for name, feature in spec.items() if isinstance(feature, RawFeature)}
    as_bytes = dict.fromkeys(raw, tf.io.FixedLenFeature((), tf.string))
    fields = tf.io.parse_example(records, {**spec, **as_bytes})
    for name, feature in raw.items():
        values = tf.io.decode_raw(fields.pop(name), tf.as_dtype(feature.dtype))
        fields[feature.field or name] = tf.reshape(values, [tf.shape(records)[0], *feature.shape])
    return fields


def _parse_batches(
    batches: tf.data.Dataset, parse: Any, locate: Callable[[int], str]
) -> tf.data.Dataset:
    """Replaces each batch's `record` by its parsed fields."""
    size = batches.element_spec["record"].shape[0]

    def parse_one(record: tf.Tensor, *seed: tf.Tensor) -> Batch:
        if isinstance(parse, Mapping):
            return parse_spec(record[None], parse)
        return as_fields(maps.trace_seeded(parse, (record, *seed), "`parse`", _USE_SEED))

    def attempt(records: tf.Tensor, *seeds: tf.Tensor) -> tf.data.Dataset:
        if isinstance(parse, Mapping):
            return tf.data.Dataset.from_tensors(records).map(
                no_autograph(lambda r: parse_spec(r, parse))
            )
        rows = tf.data.Dataset.from_tensor_slices((records, *seeds))
        rows = rows.map(no_autograph(parse_one), num_parallel_calls=size or 2)
        check_reserved_names(rows.element_spec, "the parse function")
        return rows.batch(size or tf.size(records, tf.int64), drop_remainder=True).take(1)

    def explain(index: np.ndarray, *columns: np.ndarray) -> None:
        rows = list(zip(*columns, strict=True))
        raise marked_for_graph(_culprit(parse_one, rows, [locate(i) for i in index]))

    def guarded(batch: Batch) -> tf.data.Dataset:
        # tf.data's try and except: a failed attempt yields nothing, so the second dataset runs.
        columns = [batch.pop("record")]
        if takes_seed(parse):
            columns.append(next_seeds(batch[SEEDS], -1))  # others than any random_map's
        parsed = attempt(*columns)

        def fail(_: tf.Tensor) -> Batch:
            raising = tf.numpy_function(explain, [batch["index"], *columns], [])
            with tf.control_dependencies([raising]):
                return tf.experimental.Optional.empty(parsed.element_spec).get_value()

        failure = tf.data.Dataset.range(1).map(no_autograph(fail))
        result = parsed.ignore_errors().concatenate(failure).take(1)
        return result.map(no_autograph(lambda fields: {**fields, **batch}))

    return batches.interleave(no_autograph(guarded), cycle_length=2, num_parallel_calls=2)


def _culprit(parse: Callable[..., Batch], rows: list[Any], names: list[str]) -> DataError:
    """Finds the bad record of a failed batch, by parsing each again eagerly."""
    first: Batch = {}
    for arguments, name in zip(rows, names, strict=True):
        try:
            fields = parse(*map(tf.constant, arguments))
        except Exception as error:
            reason = getattr(error, "message", str(error)).split("}} ")[-1].split(" [Op:")[0]
            return DataError(
                f"{name} can't be parsed: {reason[:300]!r}. Compare `parse` with the features "
                "that `tfpipe inspect` shows for this file."
            )
        shapes = tf.nest.map_structure(lambda value: tuple(np.shape(value)), fields)
        first = first or shapes
        if shapes != first:
            return DataError(
                f"{name} parses to shapes {shapes}, but {names[0]} to {first}. "
                "Resize or pad to one shape, in `parse` or with transform()."
            )
    return DataError(f"`parse` failed on the batch of {'; '.join(names)}, but not on a second try.")
