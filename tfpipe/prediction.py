"""`predict`: a model's outputs in the source's order."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tfpipe.arguments import FieldNames, loaded_classes, pick_fields
from tfpipe.console import progress
from tfpipe.core.blocks import Batch
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import UnsizedPlan, planned_requests
from tfpipe.distributed import group
from tfpipe.distributed.world import World, current_world, torch_distributed
from tfpipe.errors import UsageError, data_errors
from tfpipe.feed import gpus
from tfpipe.plan.order import Packs
from tfpipe.plan.packing import slots_of
from tfpipe.tables.classes import trained_on

# Some examples' numbers, their offset in tokens if they are pieces of texts, and their outputs.
_Outputs = tuple[np.ndarray, int, list[np.ndarray]]


def predict(model: Callable[..., Any], data: Pipeline, *, x: FieldNames | None = None) -> Any:
    """Returns the model's outputs as NumPy arrays, with a row for each example and no filler.

    Call it on every rank: the ranks divide the work, and each gets the whole result. The rows are
    in the source's order, or for a selection in the order of its `index` and `columns`. Packed rows
    are taken apart into their texts. Outputs whose width differs between batches are padded with
    zeros. A model with several outputs gives the same structure of arrays. The row of an example
    that is skipped or left out is NaN, for which whole numbers become floats.

    - `model`: a Keras model, a PyTorch module, or any function of a batch's inputs. A module gets
      tensors on its own device, and needs no TensorFlow. A Hugging Face model gets what
      `text.for_transformers` gives, and its logits are returned. A function gets TensorFlow's
      tensors, or PyTorch's in a program that has imported only that.
    - `x`: the model's input field, or a list of fields. The default is that of `supervised`, else
      the model's named inputs, else the builder's main field.

    Raises `UsageError` if the input field is ambiguous, if the ranks' data differs, or if the data
    numbers its classes otherwise than the model is known to. Raises `DataError` for bad data.
    """
    x = x or (data.targets[0] if data.targets else None)
    data = replace(data, targets=None, plan=data.plan.once())
    runner = _runner_for(model, data, x)
    with runner.ranks as ranks:
        if ranks.world.size > 1:
            ranks.check_same(data._shared_facts(), group.RANKS_DIFFER)
        outputs, parts, numbers = _own_share(runner, data)
        of_ranks = ranks.gather((parts, numbers), "predictions")
    numbers = np.unique(np.concatenate([theirs for _, theirs in of_ranks]))
    index, offsets, blocks = zip(*(part for theirs, _ in of_ranks for part in theirs), strict=True)
    places = _places(numbers, index, data.selection)
    columns = (_in_order(len(numbers), places, offsets, c) for c in zip(*blocks, strict=True))
    return runner.packed_as(outputs, list(columns))


class _Runner(NamedTuple):
    """A model in its framework.

    Attributes:
        flattened, packed_as: Turn the model's outputs into a list of arrays, and back.
    """

    batches: Any
    call: Callable[[Batch], Any]
    flattened: Callable[[Any], list[np.ndarray]]
    packed_as: Callable[[Any, list[np.ndarray]], Any]
    ranks: AbstractContextManager[group.Group]


def _runner_for(model: Any, data: Pipeline, x: FieldNames | None) -> _Runner:
    is_keras = isinstance(model, loaded_classes("keras", "Layer"))
    is_module = isinstance(model, loaded_classes("torch.nn", "Module")) and not is_keras
    only_pytorch = sys.modules.get("torch") and not sys.modules.get("tensorflow")
    if is_module or only_pytorch:
        return _in_pytorch(model, data, x)
    return _in_tensorflow(model, data, x)


def _in_tensorflow(model: Any, data: Pipeline, x: FieldNames | None) -> _Runner:
    import keras
    import tensorflow as tf

    from tfpipe.distributed import job

    _check_world(data, job.init())
    options = {}
    if isinstance(model, keras.Layer):
        options["training"] = False  # or Keras's random augmentation layers are on
        data.check_classes(None if data.maps else trained_on.get(model))
    batches = data.epoch(0)
    fields = x or _inputs(model, batches.element_spec, data.source.added)
    traced = tf.function(lambda inputs: model(inputs, **options), reduce_retracing=True)
    return _Runner(
        batches,
        lambda batch: traced(pick_fields(batch, fields)),
        lambda outputs: list(map(np.asarray, tf.nest.flatten(outputs))),
        tf.nest.pack_sequence_as,
        nullcontext(job.group() if data.world.size > 1 else group.SocketGroup()),
    )


def _in_pytorch(model: Any, data: Pipeline, x: FieldNames | None) -> _Runner:
    import torch

    from tfpipe.chunks import models, runtimes
    from tfpipe.feed.tensors import as_tensor, evaluating, map_fields
    from tfpipe.text import transformers_batches, transformers_models

    _check_world(data, current_world())
    if data.parser or data.maps:
        gpus.hide_from_tensorflow()
    model = transformers_models.unwrapped(model)  # a wrapper would wait for the other ranks
    is_transformers_model = transformers_models.is_transformers_model(model)
    if is_transformers_model and not data.maps:
        data.check_classes(transformers_models.named_classes(model, data.classes))

    @torch.no_grad()
    def call(batch: Batch) -> Any:
        if is_transformers_model and "token_ids" in batch:
            with evaluating(model):
                return transformers_batches.outputs_for(batch, model)
        inputs = pick_fields(batch, x or _inputs(model, batch, data.source.added))
        if isinstance(model, torch.nn.Module):
            return runtimes.from_module(model)(inputs)
        return model(map_fields(as_tensor, inputs))

    def flattened(outputs: Any) -> list[np.ndarray]:
        arrays: list[np.ndarray] = []
        map_fields(lambda output: arrays.append(models.as_array(output)), outputs)
        return arrays

    def packed_as(outputs: Any, arrays: list[np.ndarray]) -> Any:
        remaining = iter(arrays)
        return map_fields(lambda _: next(remaining), outputs)

    return _Runner(data.batches(), call, flattened, packed_as, _pytorch_ranks(data.world))


def _pytorch_ranks(world: World) -> AbstractContextManager[group.Group]:
    if world.size > 1 and torch_distributed():
        return nullcontext(group.TorchGroup())
    return group.connect(current_world() if world.size > 1 else World(), "predict")


def _check_world(data: Pipeline, world: World) -> None:
    if data.world.size > 1 and (data.world.rank, data.world.size) != (world.rank, world.size):
        raise UsageError(f"The pipeline was built for {data.world}, but this is {world}.")


def _own_share(runner: _Runner, data: Pipeline) -> tuple[Any, list[_Outputs], np.ndarray]:
    """The last outputs, all of them in parts, and the examples of all rows, also without one."""
    parts: list[_Outputs] = []
    seen = []
    steps = 0 if isinstance(data.plan, UnsizedPlan) else data.steps_per_epoch
    requests = planned_requests(data.plan, data.world, range(1), 0, 1, data.selection)
    with data_errors(), closing(requests), progress("Predicting", steps, "steps") as advance:
        for batch in runner.batches:
            valid = np.asarray(batch["valid"])
            index = np.asarray(batch["index"])
            outputs = runner.call(batch)
            arrays = runner.flattened(outputs)
            packs = None
            if slots_of(data.plan):
                rows = next(requests)
                packs = (rows if data.left_out is None else rows.without(data.left_out)).packs
            if packs:
                seen.append(packs.texts)
                parts += _unpacked(arrays, packs, valid)
            else:
                seen.append(index)
                parts.append((index[valid], 0, [array[valid] for array in arrays]))
            advance(1)
    return outputs, parts, np.unique(np.concatenate(seen))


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


def _inputs(model: object, spec: Mapping[str, Any], added: tuple[str, ...]) -> FieldNames:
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
