"""`predict`: a model's outputs in the source's order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.console import progress
from tfpipe.errors import UsageError, data_errors
from tfpipe.pipeline import Fields, Pipeline, pick
from tfpipe.training import agreement, job


def predict(model: Callable[..., Any], data: Pipeline, *, x: Fields | None = None) -> Any:
    """One row for each example, in source order, without filler. Every rank gets all of it.

    A selection's rows are in the order of its `index` and `columns`.

    Args:
        model: A Keras model, or any function of a batch's inputs.
        x: The model's input field, or a list of them. The default is that of `supervised`, else
            the model's named inputs, else the builder's main field.
    """
    world = job.init()
    if data.world.size > 1 and (data.world.rank, data.world.size) != (world.rank, world.size):
        raise UsageError(f"The pipeline was built for {data.world}, but this is {world}.")
    x = x or (data.targets[0] if data.targets else None)
    data = replace(data, targets=None, plan=data.plan.once())
    batches = data.epoch(0)
    if data.world.size > 1:
        job.check_same(agreement.about_data(batches))
    fields = x or _inputs(model, batches.element_spec, data.source.added)
    call = tf.function(lambda inputs: model(inputs), reduce_retracing=True)

    parts = []
    with (
        data_errors(),
        progress("Predicting", max(int(batches.cardinality()), 0), "steps") as advance,
    ):
        for batch in batches:
            valid = batch["valid"].numpy()
            outputs = call(pick(batch, fields))
            rows = [np.asarray(output)[valid] for output in tf.nest.flatten(outputs)]
            parts.append((batch["index"].numpy()[valid], rows))
            advance(1)
    if data.world.size > 1:
        parts = [part for theirs in job.gather(parts, "predictions") for part in theirs]
    columns = zip(*(rows for _, rows in parts), strict=True)
    places = _places([index for index, _ in parts], data.selection)
    return tf.nest.pack_sequence_as(outputs, [_in_order(places, column) for column in columns])


def _inputs(model: object, spec: dict[str, Any], added: tuple[str, ...]) -> Fields:
    named = getattr(model, "input", None)
    if isinstance(named, dict):
        return list(named)
    others = [name for name in spec if name not in ("index", "valid", *added)]
    usual = [name for name in ("image", "token_ids", "x") if name in others]
    if len(usual or others) == 1:
        return (usual or others)[0]
    raise UsageError(f"Say which field the model takes, with x=. Batches have {', '.join(others)}.")


def _places(index: list[np.ndarray], selection: np.ndarray | None) -> list[np.ndarray]:
    """Each row's place in the result. The numbers of a selection or a stream have gaps."""
    numbers = np.sort(np.concatenate(index))
    place = np.arange(len(numbers)) if selection is None else np.argsort(selection)
    return [place[numbers.searchsorted(some)] for some in index]


def _in_order(places: list[np.ndarray], blocks: tuple[np.ndarray, ...]) -> np.ndarray:
    """Outputs whose width differs between batches are padded with zeros to the widest."""
    shape = np.max([block.shape for block in blocks], axis=0)[1:]
    result = np.zeros((sum(map(len, places)), *shape), blocks[0].dtype)
    for rows, block in zip(places, blocks, strict=True):
        result[tuple(map(slice, (None, *block.shape[1:])))][rows] = block
    return result
