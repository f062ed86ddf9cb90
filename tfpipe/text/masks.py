"""The functions that a model needs to keep packed texts apart."""

import importlib
from typing import Any


def attention_mask(sequence_ids: Any, causal: bool = False) -> Any:
    """Returns the attention mask that keeps the texts of a packed batch apart.

    `sequence_ids` is the batch's field of that name. The result holds bools of shape `(rows, width,
    width)`, which are true where the token on axis 1 may attend to the token on axis 2. With
    `causal`, a token attends only to itself and to earlier tokens of its text. Padding attends to
    padding, since a token that attends to nothing would make the softmax NaN.

    It takes a Keras, TensorFlow, PyTorch, JAX or NumPy value, and returns the same kind.
    """
    mask = _equal(sequence_ids, sequence_ids)
    if causal:
        ops = _ops(sequence_ids)
        place = ops.cumsum(ops.ones_like(sequence_ids), 1)
        mask = mask & (place[:, :, None] >= place[:, None, :])
    return mask


def pool(values: Any, sequence_ids: Any, slot_ids: Any) -> Any:
    """Returns the mean of `values` over the tokens of each text in a packed batch.

    `values` has the shape `(rows, width, features)`. `sequence_ids` and `slot_ids` are the batch's
    fields of those names. The result has the shape `(rows, slots, features)`, with zeros for unused
    slots and empty texts.

    It takes Keras, TensorFlow, PyTorch, JAX or NumPy values, and returns the same kind.
    """
    ops = _ops(values)
    in_slot = _equal(slot_ids, sequence_ids) & (slot_ids[:, :, None] >= 0)
    ones = ops.ones_like(values[:, None, :, 0])
    weights = ops.where(in_slot, ones, ops.zeros_like(ones))
    counts = ops.sum(weights, 2)[:, :, None]
    return (weights / ops.maximum(counts, ops.ones_like(counts))) @ values


def _equal(left: Any, right: Any) -> Any:
    return ~(left[:, :, None] != right[:, None, :])  # Keras's symbolic tensors have no `==`


def _ops(value: Any) -> Any:
    """The module with the array functions for `value`."""
    if hasattr(value, "__array_namespace__"):
        return value.__array_namespace__()
    library = type(value).__module__.partition(".")[0]
    return importlib.import_module(library if library in ("torch", "numpy") else "keras.ops")
