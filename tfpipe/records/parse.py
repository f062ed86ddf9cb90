"""Parses records in TensorFlow's graph."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfpipe.core.blocks import Batch
from tfpipe.core.source import SEEDS, check_reserved_names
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

    def __call__(self, batch: Batch) -> tf.data.Dataset:
        """Replaces the batch's `record` by its parsed fields."""
        others = dict(batch)
        records = others.pop("record")
        if isinstance(self.parse, Mapping):
            whole = tf.data.Dataset.from_tensors(records)
            parsed = whole.map(no_autograph(lambda records: parse_spec(records, self.parse)))
        else:
            parsed = self._each_record(records, others.get(SEEDS))
        return parsed.map(no_autograph(lambda fields: {**fields, **others}))

    def _each_record(self, records: tf.Tensor, seeds: tf.Tensor | None) -> tf.data.Dataset:
        def parse_one(*arguments: tf.Tensor) -> Batch:
            return as_fields(maps.trace_seeded(self.parse, arguments, "`parse`", _USE_SEED))

        size = records.shape[0]
        columns = [records]
        if self.seeded:
            columns.append(next_seeds(seeds, -1))  # others than any random_map's
        rows = tf.data.Dataset.from_tensor_slices(tuple(columns))
        rows = rows.map(no_autograph(parse_one), num_parallel_calls=size or 2)
        check_reserved_names(rows.element_spec, "the parse function")
        return rows.batch(size or tf.size(records, tf.int64), drop_remainder=True).take(1)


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
