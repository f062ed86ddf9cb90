"""The `(x, y, weight)` tuples of `supervised`, from NumPy arrays or in TensorFlow's graph."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfpipe.arguments import FieldNames, as_list, pick_fields
from tfpipe.core.blocks import Batch
from tfpipe.core.reading import BlockReader
from tfpipe.core.requests import UnsizedPlan
from tfpipe.core.source import Field, Source, nested
from tfpipe.errors import UsageError
from tfpipe.feed.origin import Origin
from tfpipe.plan.order import Plan
from tfpipe.plan.packing import slots_of


class ArrayOps(NamedTuple):
    """The few functions in which NumPy and TensorFlow differ here."""

    cast: Callable[[Any, Any], Any]
    where: Callable[[Any, Any, Any], Any]
    is_floating: Callable[[Any], bool]


NUMPY = ArrayOps(np.asarray, np.where, lambda dtype: dtype.kind in "fV")  # V is bfloat16


class IgnoredLabel(NamedTuple):
    label: int
    rank: int  # of a batch of its masks, with channels


class Supervision:
    """Turns batches of that `spec` into tuples. Filler weighs -0.0, and a real row never does.

    `spec` has the shape and type of each field of a batch.
    """

    def __init__(self, source: Source, spec: Batch, x: FieldNames, y: FieldNames) -> None:
        pick_fields(spec, x)  # raises for an unknown name
        pick_fields(spec, y)
        self.x = x
        self.y = y
        self.ignored = _ignored_labels(source, spec, y)
        weight = spec.get("sample_weight")
        self.unit_weights = weight is None and not self.ignored
        self.padded_labels = bool(self.ignored) or (source.padded and _rank(weight) > 1)

    def as_tuple(self, batch: Batch, ops: ArrayOps) -> tuple[Any, Any, Any]:
        """Where a target has its ignored label, that weighs 0 and becomes 0, as any loss takes."""
        targets = {name: pick_fields(batch, name) for name in as_list(self.y)}
        weight = ops.cast(batch.get("sample_weight", batch["valid"]), np.float32)
        without_minus_zero = ops.where(weight == 0, np.float32(0), weight)
        valid = _with_rank(batch["valid"], _rank(weight))
        weight = ops.where(valid, without_minus_zero, np.float32(-0.0))
        weights = _weights_for(targets, weight, ops)
        for name, (label, rank) in self.ignored.items():
            mask = targets[name]
            counts = mask != ops.cast(label, mask.dtype)
            targets[name] = ops.where(counts, mask, ops.cast(0, mask.dtype))
            per_voxel = counts[..., :1] if _rank(counts) == rank else counts
            weights[name] = weights[name] * ops.cast(per_voxel, np.float32)
        inputs = pick_fields(batch, self.x)
        return inputs, pick_fields(targets, self.y), pick_fields(weights, self.y)


def spec_of(source: Source) -> Batch:
    """The spec of the batches, where the graph has no work on them."""
    fields = {"index": Field((), np.int64), "valid": Field((), bool), **source.fields}
    return nested({name: Field((None, *f.shape), f.dtype) for name, f in fields.items()})


def origin_for(
    reader: BlockReader, supervision: Supervision | None, facts: dict[str, Any], is_mapped: bool
) -> Origin:
    """What Keras must know of the reader's batches."""
    has_gaps = reader.skip_log is not None or reader.left_out is not None
    return Origin(
        reader.world.rank,
        reader.world.size,
        facts,
        supervised=bool(supervision),
        unit_weights=bool(supervision and supervision.unit_weights),
        padded_labels=bool(supervision and supervision.padded_labels),
        packed=bool(slots_of(reader.plan)),
        background=reader.background,
        has_filler=has_gaps or _may_have_filler(reader.plan),
        has_gaps=has_gaps,
        classes=None if is_mapped else reader.source.classes,  # a map may number them anew
    )


def _may_have_filler(plan: Plan) -> bool:
    if plan.remainder == "drop":
        return False
    if isinstance(plan, UnsizedPlan) or slots_of(plan) or plan.rows_vary:
        return True
    return plan.num_examples % plan.global_batch_size != 0


def _ignored_labels(source: Source, spec: Batch, targets: FieldNames) -> dict[str, IgnoredLabel]:
    """The targets that have a label to ignore. Raises `UsageError` if a map may have lost it."""
    known = source.ignored_labels()
    ignored = {}
    for name in as_list(targets) if known else ():
        target = pick_fields(spec, name)
        if name in known:
            label, field = known[name]
            own = field.shape
            keeps_channels = _rank(target) <= len(own) or target.shape[-1] == own[-1]
            if keeps_channels and target.dtype != np.bool_:
                ignored[name] = IgnoredLabel(label, 1 + len(own))
                continue
        elif name in source.masks() or _rank(target) < 3:
            continue
        if "sample_weight" not in spec:
            raise UsageError(
                f"The masks have a label to ignore, and the target {name!r} is made from them in a "
                "way that tfpipe can't follow. Add a `sample_weight` field that is 0 at that "
                "label, or give the builder ignore_label=False."
            )
    return ignored


def _weights_for(target: Any, weight: Any, ops: ArrayOps) -> Any:
    """Adds axes to a weight per row. Keras would broadcast it along a loss's last axis."""
    if isinstance(target, Mapping):
        return {name: _weights_for(inner, weight, ops) for name, inner in target.items()}
    if isinstance(target, tuple | list):
        return tuple(_weights_for(inner, weight, ops) for inner in target)
    rank = _rank(target)
    has_one_loss_per_row = rank == 2 and (ops.is_floating(target.dtype) or target.shape[1] == 1)
    if has_one_loss_per_row:
        return weight
    return _with_rank(weight, rank)


def _rank(value: Any) -> int:
    """Of an array, a tensor or a spec. It is 0 if that is unknown."""
    shape = getattr(value, "shape", ())
    return len(shape) if isinstance(shape, tuple) else shape.rank or 0


def _with_rank(array: Any, rank: int) -> Any:
    """Appends axes of size 1."""
    new_axes = [None] * (rank - _rank(array))
    return array[(..., *new_axes)]
