"""`predict`: a model's outputs in the source's order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.arguments import FieldNames, pick_fields
from tfpipe.console import progress
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import planned_requests
from tfpipe.distributed import job
from tfpipe.errors import UsageError, data_errors
from tfpipe.plan.order import Packs
from tfpipe.plan.packing import slots_of
from tfpipe.training import keras_fit

# Some examples' numbers, their offset in tokens if they are pieces of texts, and their outputs.
_Outputs = tuple[np.ndarray, int, list[np.ndarray]]


def predict(model: Callable[..., Any], data: Pipeline, *, x: FieldNames | None = None) -> Any:
    """Returns the model's outputs as NumPy arrays, with a row for each example and no filler.

    Call it on every rank: the ranks divide the work, and each gets the whole result. The rows are
    in the source's order, or for a selection in the order of its `index` and `columns`. Packed rows
    are taken apart into their texts. Outputs whose width differs between batches are padded with
    zeros. A model with several outputs gives the same structure of arrays. The row of an example
    that is skipped or left out is NaN, for which whole numbers become floats.

    - `model`: a Keras model, or any function of a batch's inputs.
    - `x`: the model's input field, or a list of fields. The default is that of `supervised`, else
      the model's named inputs, else the builder's main field.

    Raises `UsageError` if the input field is ambiguous or the ranks' data differs, and `DataError`
    for bad data.
    """
    world = job.init()
    if data.world.size > 1 and (data.world.rank, data.world.size) != (world.rank, world.size):
        raise UsageError(f"The pipeline was built for {data.world}, but this is {world}.")
    x = x or (data.targets[0] if data.targets else None)
    data = replace(data, targets=None, plan=data.plan.once())
    batches = data.epoch(0)
    if data.world.size > 1:
        job.check_same(keras_fit.about_data(batches))
    fields = x or _inputs(model, batches.element_spec, data.source.added)
    # Without it, Keras's random augmentation layers are on.
    if isinstance(model, keras.Layer):
        options = {"training": False}
    else:
        options = {}
    call = tf.function(lambda inputs: model(inputs, **options), reduce_retracing=True)

    parts: list[_Outputs] = []
    seen = []  # the examples of all rows, also those without an output
    requests = planned_requests(data.plan, data.world, range(1), 0, 1, data.selection)
    with (
        data_errors(),
        closing(requests),
        progress("Predicting", max(int(batches.cardinality()), 0), "steps") as advance,
    ):
        for batch in batches:
            valid = batch["valid"].numpy()
            outputs = call(pick_fields(batch, fields))
            arrays = list(map(np.asarray, tf.nest.flatten(outputs)))
            packs = None
            if slots_of(data.plan):
                rows = next(requests)
                packs = (rows if data.left_out is None else rows.without(data.left_out)).packs
            if packs:
                seen.append(packs.texts)
                parts += _unpacked(arrays, packs, valid)
            else:
                seen.append(batch["index"].numpy())
                parts.append((batch["index"].numpy()[valid], 0, [a[valid] for a in arrays]))
            advance(1)
    numbers = np.unique(np.concatenate(seen))
    if data.world.size > 1:
        of_ranks = job.group().gather((parts, numbers), "predictions")
        parts = [part for theirs, _ in of_ranks for part in theirs]
        numbers = np.unique(np.concatenate([theirs for _, theirs in of_ranks]))
    index, offsets, blocks = zip(*parts, strict=True)
    places = _places(numbers, index, data.selection)
    columns = (_in_order(len(numbers), places, offsets, c) for c in zip(*blocks, strict=True))
    return tf.nest.pack_sequence_as(outputs, list(columns))


def _unpacked(outputs: list[np.ndarray], packs: Packs, valid: np.ndarray) -> Iterator[_Outputs]:
    """Packed rows' outputs, with a row for each text."""
    row, slot, start = packs.places()
    is_real = packs.is_real(valid)
    for offset in np.unique(packs.offsets[is_real]).tolist():
        texts = is_real & (packs.offsets == offset)
        column = np.arange(packs.lengths[texts].max())
        real = column < packs.lengths[texts, None]
        unpacked = []
        for output in outputs:
            if output.shape[1:2] == (packs.width,):
                unpacked.append(output[row[texts, None], (start[texts, None] + column) * real])
                unpacked[-1][~real] = np.zeros((), output.dtype)
            elif output.shape[1:2] == (packs.slots,) and not offset:
                unpacked.append(output[row[texts], slot[texts]])
            else:
                raise UsageError(
                    f"On packed rows, a model gives an output for each of {packs.width} tokens, "
                    f"or, where no text is split, for each of {packs.slots} slots. This one has "
                    f"the shape {output.shape}."
                )
        yield packs.texts[texts], offset, unpacked


def _inputs(model: object, spec: dict[str, Any], added: tuple[str, ...]) -> FieldNames:
    named = getattr(model, "input", None)
    if isinstance(named, dict):
        return list(named)
    others = [name for name in spec if name not in ("index", "valid", *added)]
    usual = [name for name in ("image", "token_ids", "x") if name in others]
    if len(usual or others) == 1:
        return (usual or others)[0]
    raise UsageError(f"Say which field the model takes, with x=. Batches have {', '.join(others)}.")


def _places(
    numbers: np.ndarray, index: Sequence[np.ndarray], selection: np.ndarray | None
) -> list[np.ndarray]:
    """Each row's place in the result. The `numbers` of a selection or a stream have gaps."""
    if selection is None:
        place = np.arange(len(numbers))
    else:
        place = np.argsort(selection)
    return [place[numbers.searchsorted(of_batch)] for of_batch in index]


def _in_order(
    count: int, places: list[np.ndarray], offsets: Sequence[int], blocks: Sequence[np.ndarray]
) -> np.ndarray:
    """Outputs whose width differs between batches are padded with zeros to the widest."""
    starts = np.zeros((len(blocks), blocks[0].ndim), np.int64)
    starts[:, 1:2] = np.array(offsets)[:, None]
    ends = starts + [block.shape for block in blocks]
    result = np.zeros((count, *ends.max(axis=0)[1:]), blocks[0].dtype)
    for rows, block, start, end in zip(places, blocks, starts, ends, strict=True):
        result[(slice(None), *map(slice, start[1:], end[1:]))][rows] = block
    missing = np.setdiff1d(np.arange(count), np.concatenate(places))
    if missing.size:
        if result.dtype.kind in "biu":
            result = result.astype(np.float64)
        result[missing] = np.nan
    return result
