"""What items' fields become in TensorFlow."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.feed import plain
from tfpipe.pipeline import Batch, check_fields
from tfpipe.sources.fetching import Batcher, Collate
from tfpipe.sources.items import NESTING, Kind

Spec = Mapping[str, tf.TensorSpec] | None


def learn(item: Any, collate: Collate | None, spec: Spec) -> Batcher:
    batcher = Batcher(collate)
    batcher.learn(item)
    for name, given in (spec or {}).items():
        if name not in batcher.kinds or not isinstance(given, tf.TensorSpec):
            raise UsageError(f"spec takes a tf.TensorSpec for any of {list(batcher.kinds)}.")
        if not (collate or given.shape.is_fully_defined()):
            raise UsageError(
                f"{name!r} has an axis of unknown size: add collate=tfpipe.sources.pad."
            )
        dtype = np.dtype(given.dtype.as_numpy_dtype)
        batcher.kinds[name] = Kind(tuple(given.shape), dtype, given=True)
    check_fields(batcher.kinds, "the source")
    return batcher


def tensor_specs(kinds: dict[str, Kind]) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec(kind.shape, tf.as_dtype(kind.dtype)) for name, kind in kinds.items()
    }


def steps_per_call(kinds: dict[str, Kind], rows: int, most_items: int) -> int:
    """Small batches cross from Python into the graph many at a time."""
    size = sum(math.prod(n or 256 for n in k.shape) * k.dtype.itemsize for k in kinds.values())
    return max(1, min(2**20 // max(size, 1), most_items) // rows)


def nested(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Gives nested fields their dicts back."""

    def nest(flat: Batch) -> Batch:
        batch: Batch = {}
        for name, value in flat.items():
            *parents, last = name.split(NESTING)
            place = batch
            for parent in parents:
                place = place.setdefault(parent, {})
            place[last] = value
        return batch

    return batches.map(plain(nest)) if any(NESTING in n for n in batches.element_spec) else batches
