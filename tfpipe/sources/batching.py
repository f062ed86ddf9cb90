"""Learns a source's fields from its first item, and turns items into blocks of batches."""

import functools
import itertools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfpipe.core import items
from tfpipe.core.blocks import Arrays, Block, Ragged, as_rows
from tfpipe.core.items import ItemField, leaves, pad
from tfpipe.core.source import NESTING, Field, check_reserved_names
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError, current_error, is_damage
from tfpipe.storage.faults import retrying
from tfpipe.storage.identity import digest, stable_name

Collate = Callable[[list[Any]], Any]

Spec = Mapping[str, Any] | None  # of `Field`s or `tf.TensorSpec`s

_SAMPLED = 5
_READINGS = 3


def step_slices(sizes: list[int]) -> list[slice]:
    ends = list(itertools.accumulate(sizes))
    return list(map(slice, [0, *ends], ends))


@dataclass
class Batcher:
    """Turns items into a block. With `collate`, each step may have shapes of its own."""

    collate: Collate | None
    fields: dict[str, ItemField] = field(default_factory=dict)

    def learn(self, item: Any) -> None:
        """Takes the fields' shapes and types from the first item."""
        if self.collate:
            batch = self._collated([item], [0])
            of_batch = items.fields_of(batch, "What `collate` returned")
            for name, value in leaves(batch):
                # If the batch size equalled the list's length, swapped axes would go unnoticed.
                if isinstance(value, list) and len(value) > 1 and of_batch[name].shape[1:2] == (1,):
                    raise DataError(
                        f"What `collate` returned, field {name!r}: the rows must be the first "
                        "axis, but it is a list of batches, as PyTorch's default makes of a list. "
                        "Leave collate out, or make that list an array in the item."
                    )
            # One batch can't tell which sizes are fixed.
            self.fields = {
                k: ItemField((None,) * (len(v.shape) - 1), v.dtype) for k, v in of_batch.items()
            }
        else:
            self.fields = items.fields_of(item, "Item 0")

    def __call__(
        self, examples: list[Any], index: list[int], sizes: list[int], unstacked: bool = False
    ) -> Block:
        if not self.collate:
            return items.stack(examples, self.fields, index, unstacked)
        return self.block([self.step(examples[part], index[part]) for part in step_slices(sizes)])

    def block(self, steps: list[Arrays]) -> Block:
        return {name: Ragged.of([step[name] for step in steps]) for name in self.fields}

    def step(self, examples: list[Any], index: list[int]) -> Arrays:
        """One step's batch, made by `collate` and checked."""
        batch = self._collated(examples, index)
        return items.checked_batch(batch, self.fields, len(examples), f"The batch of items {index}")

    def _collated(self, examples: list[Any], index: list[int]) -> Any:
        assert self.collate
        try:
            result = self.collate(examples)
        except Exception:
            raise current_error(f"`collate` failed on the items {index}") from None
        return tuple(result) if isinstance(result, list) else result  # PyTorch's gives a list


def check_options(world: object, spec: object, collate: object) -> None:
    """Checks the arguments that `from_source` and `from_iterable` share."""
    if world and not isinstance(world, World):
        raise UsageError(f"world is a tfpipe.World(rank, size), not {world!r:.100}.")
    if spec is not None and not isinstance(spec, Mapping):
        raise UsageError(f"spec is a dict of a tfpipe.Field for some fields, not {spec!r:.100}.")
    if collate and not callable(collate):
        raise UsageError(f"collate is a function of a list of items, not {collate!r:.100}.")


def batcher_for(item: Any, collate: Collate | None, spec: Spec) -> Batcher:
    """A `Batcher` for items like `item`. `spec` overrides the shapes and types that it shows."""
    batcher = Batcher(collate)
    batcher.learn(item)
    if not batcher.fields:
        raise DataError(f"Item 0 holds no value: it is {item!r:.100}.")
    for name, given in (spec or {}).items():
        if type(given).__name__ == "TensorSpec" and given.shape.rank is not None:
            given = Field(given.shape, given.dtype.as_numpy_dtype)
        if name not in batcher.fields or not isinstance(given, Field):
            raise UsageError(
                f"spec takes a tfpipe.Field or a tf.TensorSpec for any of {list(batcher.fields)}."
            )
        if None in given.shape and not collate:
            raise UsageError(
                f"{name!r} has an axis of unknown size: add collate=tfpipe.sources.pad."
            )
        batcher.fields[name] = ItemField(given.shape, given.dtype, given=True)
    check_reserved_names(batcher.fields, "the source")
    if collate is pad or (isinstance(collate, functools.partial) and collate.func is pad):
        value = getattr(collate, "keywords", {}).get("value", 0)
        for name, item_field in batcher.fields.items():
            is_mask = name.endswith("_mask") and name[:-5] in batcher.fields
            fill = value
            if item_field.dtype == object:
                fill = b""
            elif is_mask:
                fill = False
            batcher.fields[name] = replace(item_field, fill=fill)
    return batcher


def dataset_identity(dataset: Any, fields: Mapping[str, Field]) -> list[object]:
    size = retrying("the source", lambda: len(dataset))
    return [size, stable_name(dataset), {k: str(field) for k, field in fields.items()}]


def sample_title(name: str) -> str:
    return f"a sample of {name.replace(NESTING, '.')!r}"


def sample_digests(read: Callable[[int], Block], size: int) -> dict[str, object]:
    """A digest of each field's values in a few examples.

    A field that changes from one reading to the next is left out: it is augmented by a generator
    that isn't seeded, and comparing it would make a valid resume fail.
    """
    numbers = np.unique(np.linspace(0, size - 1, _SAMPLED).astype(int)).tolist()
    stable: dict[str, object] = {}
    for reading in range(_READINGS):
        try:
            blocks = list(map(read, numbers))
        except DataError as error:
            if not is_damage(error):
                raise
            return {}  # it is reported when its turn comes, and must not stop a resume
        digests = {name: digest([_first_digest(b[name]) for b in blocks])[:8] for name in blocks[0]}
        stable = {k: v for k, v in digests.items() if not reading or stable.get(k) == v}
        if not stable:
            break
    return {sample_title(name): value for name, value in stable.items()}


def _first_digest(field: Any) -> object:
    """Of a block with one row."""
    if isinstance(field, list):
        return value_digest(field[0][...])
    return value_digest(as_rows(field))


def value_digest(values: Any) -> object:
    """A checksum of `values`, or a rounded weighted sum if they are floats or many numbers.

    The sum is rounded because decoders and processors differ in the last digits.
    """
    array = np.asarray(values).ravel()
    if array.dtype.kind not in "biuf" or (array.dtype.kind != "f" and array.size < 256):
        return zlib.crc32(repr(array.tolist()).encode())
    with np.errstate(all="ignore"):
        return f"{np.abs(array, dtype=float) @ np.linspace(1, 2, array.size):.4g}"
