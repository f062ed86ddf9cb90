"""Learns a source's fields from its first item, and samples its values for the fingerprint."""

import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tfpipe.blocks import Block, as_rows
from tfpipe.errors import DataError, UsageError
from tfpipe.source import NESTING, Field, check_fields
from tfpipe.sources.batching import Batcher, Collate
from tfpipe.sources.items import Kind, pad
from tfpipe.storage import cache
from tfpipe.storage.retries import retrying
from tfpipe.world import World

Spec = Mapping[str, Any] | None  # of `Field`s or `tf.TensorSpec`s

_SAMPLED, _READINGS = 5, 3


def check_options(world: object, spec: object, collate: object) -> None:
    """Checks the arguments that `from_source` and `from_iterable` share."""
    if world and not isinstance(world, World):
        raise UsageError(f"world is a tfpipe.World(rank, size), not {world!r:.100}.")
    if spec is not None and not isinstance(spec, Mapping):
        raise UsageError(f"spec is a dict of a tfpipe.Field for some fields, not {spec!r:.100}.")
    if collate and not callable(collate):
        raise UsageError(f"collate is a function of a list of items, not {collate!r:.100}.")


def learn(item: Any, collate: Collate | None, spec: Spec) -> Batcher:
    """A `Batcher` for items like `item`. `spec` overrides the shapes and types that it shows."""
    batcher = Batcher(collate)
    batcher.learn(item)
    if not batcher.kinds:
        raise DataError(f"Item 0 holds no value: it is {item!r:.100}.")
    for name, given in (spec or {}).items():
        if type(given).__name__ == "TensorSpec" and given.shape.rank is not None:
            given = Field(given.shape, given.dtype.as_numpy_dtype)
        if name not in batcher.kinds or not isinstance(given, Field):
            raise UsageError(
                f"spec takes a tfpipe.Field or a tf.TensorSpec for any of {list(batcher.kinds)}."
            )
        if None in given.shape and not collate:
            raise UsageError(
                f"{name!r} has an axis of unknown size: add collate=tfpipe.sources.pad."
            )
        batcher.kinds[name] = Kind(given.shape, given.dtype, given=True)
    check_fields(batcher.kinds, "the source")
    if collate is pad or (isinstance(collate, functools.partial) and collate.func is pad):
        value = getattr(collate, "keywords", {}).get("value", 0)
        for name, kind in batcher.kinds.items():
            is_mask = name.endswith("_mask") and name[:-5] in batcher.kinds
            fill = b"" if kind.dtype == object else False if is_mask else value
            batcher.kinds[name] = replace(kind, fill=fill)
    return batcher


def identity(dataset: Any, fields: Mapping[str, Field]) -> list[object]:
    size = retrying("the source", lambda: len(dataset))
    return [size, type(dataset).__name__, {k: str(field) for k, field in fields.items()}]


def sample_title(name: str) -> str:
    return f"a sample of {name.replace(NESTING, '.')!r}"


def samples(read: Callable[[int], Block], size: int) -> dict[str, object]:
    """A digest of each field's values in a few examples.

    A field that changes from one reading to the next is left out: it is augmented by a generator
    that isn't seeded, and comparing it would make a valid resume fail.
    """
    numbers = np.unique(np.linspace(0, size - 1, _SAMPLED).astype(int)).tolist()
    stable: dict[str, object] = {}
    for reading in range(_READINGS):
        blocks = list(map(read, numbers))
        found = {
            name: cache.digest([summary(as_rows(b[name])) for b in blocks])[:8]
            for name in blocks[0]
        }
        stable = {k: v for k, v in found.items() if not reading or stable.get(k) == v}
        if not stable:
            break
    return {sample_title(name): value for name, value in stable.items()}


def summary(values: Any) -> object:
    """A checksum of `values`, or a rounded weighted sum if they are floats or many numbers.

    The sum is rounded because decoders and processors differ in the last digits.
    """
    array = np.asarray(values).ravel()
    if array.dtype.kind not in "biuf" or (array.dtype.kind != "f" and array.size < 256):
        return zlib.crc32(repr(array.tolist()).encode())
    with np.errstate(all="ignore"):
        return f"{np.abs(array, dtype=float) @ np.linspace(1, 2, array.size):.4g}"
