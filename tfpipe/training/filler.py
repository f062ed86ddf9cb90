"""Cuts the filler rows out of `(x, y, weight)` batches, before Keras sees them.

A weight of 0 is not enough: Keras would still count the row in the loss's denominator, in
BatchNorm and in unweighted metrics. Real rows may weigh 0 too, and those must count. So filler
weighs -0.0, which is 0 to any other reader.
"""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.feed import datasets, tf_private
from tfpipe.feed.bridge import no_autograph
from tfpipe.feed.origin import Origin, origin_of
from tfpipe.training import keras_private

_MINUS_ZERO = np.float32(-0.0).view(np.int32)
_GIVEN_WEIGHTS = ("train_step", "test_step", "compute_loss", "compute_metrics")
_KEEPING_SIGN = ("Identity", "Cast", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "RealDiv")


def _weights(batch: Any) -> list[Any]:
    weights = None
    if isinstance(batch, tuple | list) and len(batch) == 3:
        weights = batch[2]
    if isinstance(weights, tf.Tensor):
        return [weights]
    return [w for w in tf.nest.flatten(weights) if w is not None]


def _real_rows(batch: Any, marked: bool) -> tf.Tensor:
    """A bool for each row. Unless `marked`, any row of weight 0 counts as filler."""
    columns = []
    for weight in _weights(batch):
        weight = tf.reshape(tf.cast(weight, tf.float32), [tf.shape(weight)[0], -1])
        bits = tf.bitcast(weight, tf.int32)
        columns.append(tf.not_equal(bits, _MINUS_ZERO) if marked else tf.not_equal(weight, 0))
    return tf.reduce_any(tf.concat(columns, 1), 1)


def _take_rows(batch: Any, keep: tf.Tensor) -> Any:
    rows = tf.where(keep)[:, 0]

    def take(field: Any) -> Any:
        if isinstance(field, tf.SparseTensor):
            return tf.sparse.from_dense(tf.gather(tf.sparse.to_dense(field), rows))
        return None if field is None else tf.gather(field, rows)

    return tf.nest.map_structure(take, batch)


def has_fixed_batch(model: keras.Model) -> bool:
    """A stateful RNN keeps a state for each row, so it can't take a shorter batch."""
    return any(getattr(layer, "stateful", False) for layer in keras_private.all_layers(model))


def must_keep_filler_rows(model: keras.Model, origin: Origin | None) -> bool:
    """Whether filler rows must stay in the batches.

    Among packed rows, filler is only more padding, and removing it would add a shape to trace.
    """
    return bool(origin and origin.packed and origin.padded_labels) or has_fixed_batch(model)


def can_drop_weights(model: keras.Model, data: object) -> bool:
    """Whether the weights only mark filler, and no method of the user's own expects them.

    To Keras, weights of 1 differ from none under some reductions.
    """
    origin = origin_of(data)
    if not (origin and origin.unit_weights) or has_fixed_batch(model):
        return False
    methods = [getattr(type(model), name) for name in _GIVEN_WEIGHTS]
    return all(method.__module__.split(".")[0] == "keras" for method in methods)


def check_still_marked(data: Any) -> None:
    """Raises `UsageError` if `data` comes from `supervised`, but no longer shows its filler."""
    origin = origin_of(data)
    if not (origin and origin.supervised and origin.has_filler):
        return
    places = _numbered_structure(data)
    if isinstance(places, tuple):
        is_marked = bool(_weights(places)) and _marked_places(data).issuperset(_weights(places))
    else:  # for a `train_step` of the user's own
        is_marked = bool(_marked_places(data))
    if not is_marked:
        raise UsageError(
            "A map after supervised() drops or rebuilds the weights, so filler rows would count as "
            "examples. Pass the weights on, and set a `sample_weight` field with the pipeline's "
            "own map(), before supervised(). Or use remainder='drop', which has no filler."
        )


def _numbered_structure(data: tf.data.Dataset) -> Any:
    """An element's structure, with each tensor's place among all of them."""
    count = len(tf.nest.flatten(data.element_spec))
    return tf.nest.pack_sequence_as(data.element_spec, list(range(count)))


def _marked_places(data: tf.data.Dataset) -> set[int]:
    """The places of an element's tensors that are still -0.0 on filler rows."""
    origin = getattr(data, "tfpipe_origin", None)
    if origin:
        if origin.supervised:
            return set(_weights(_numbered_structure(data)))
        return set()
    inputs = tf_private.inputs_of(data)
    function = tf_private.map_function(data)
    if function:
        marked = {function.inputs[place].name for place in _marked_places(inputs[0])}
        return {
            index for index, tensor in enumerate(function.outputs) if _keeps_sign(tensor, marked)
        }
    counts = [len(tf.nest.flatten(dataset.element_spec)) for dataset in (data, *inputs)]
    if len(inputs) > 1 and sum(counts[1:]) == counts[0]:  # zip, or enumerate
        starts = np.cumsum([0, *counts[1:]]).tolist()
        return {
            start + index
            for dataset, start in zip(inputs, starts, strict=False)
            for index in _marked_places(dataset)
        }
    if tf_private.has_function(data):
        return set()
    ours = [_marked_places(dataset) for dataset in inputs if origin_of(dataset)]
    return set.intersection(*ours) if ours else set()


def _keeps_sign(tensor: tf.Tensor, marked: set[str]) -> bool:
    if tensor.name in marked:
        return True
    operands = {"Mul": 2, **dict.fromkeys(_KEEPING_SIGN, 1)}.get(tensor.op.type, 0)
    return any(_keeps_sign(operand, marked) for operand in list(tensor.op.inputs)[:operands])


def remove_filler(batch: Any, origin: Origin | None) -> tuple[Any, int]:
    """The real rows, and their number. A batch of filler alone is returned whole.

    Without weights or a pipeline there is no filler, and the number is given as 1.
    """
    if origin is None:
        return batch, 1
    arrays = [w.numpy() if isinstance(w, tf.Tensor) else np.asarray(w) for w in _weights(batch)]
    if all(array.all() for array in arrays):
        return batch, len(arrays[0]) if arrays and arrays[0].ndim else 1
    keep = _real_rows(batch, origin.supervised)
    count = int(np.count_nonzero(keep))
    return (_take_rows(batch, keep) if 0 < count < len(keep) else batch), count


def remove_filler_in_graph(data: Any, model: keras.Model, training: bool) -> Any:
    """`remove_filler` in the graph, for Keras's own loops. Other data passes through."""
    origin = origin_of(data)
    if not (origin and origin.supervised and _weights(data.element_spec)):
        return data
    if must_keep_filler_rows(model, origin):
        return data
    # With several ranks, a batch can be all filler. In training it must still take its step.
    drop = can_drop_weights(model, data) and not (training and origin.ranks > 1)
    has_rows = no_autograph(lambda *batch: tf.reduce_any(_real_rows(batch, True)))
    if origin.ranks > 1 and not training:
        data = data.filter(has_rows)
    elif origin.ranks == 1 and origin.has_gaps:
        length = int(data.cardinality())
        data = data.filter(has_rows)
        if length != tf.data.UNKNOWN_CARDINALITY:
            data = datasets.with_length(data, None if length < 0 else length)

    def real(*batch: Any) -> Any:
        keep = _real_rows(batch, True)
        whole = tf.reduce_all(keep) | ~tf.reduce_any(keep)
        if drop:
            batch = batch[:2]
        return tf.cond(whole, lambda: batch, lambda: _take_rows(batch, keep))

    real_rows = data.map(no_autograph(real))
    return replace(origin, has_filler=False, has_gaps=False, unit_weights=False).attach(real_rows)
