"""What a model needs to keep packed texts apart. Both work on Keras, TensorFlow, PyTorch, JAX and
NumPy values, and return the same kind."""

import importlib
from typing import Any


def attention_mask(sequence_ids: Any, causal: bool = False) -> Any:
    """Bools `(rows, width, width)`, true where the token on axis 1 may attend to that on axis 2.

    Padding attends to padding, since a token without any key would make a softmax NaN.

    Args:
        causal: A token attends only to itself and to earlier ones.
    """
    mask = _equal(sequence_ids, sequence_ids)
    if causal:
        ops = _ops(sequence_ids)
        place = ops.cumsum(ops.ones_like(sequence_ids), 1)
        mask = mask & (place[:, :, None] >= place[:, None, :])
    return mask


def pool(values: Any, sequence_ids: Any, slot_ids: Any) -> Any:
    """Each text's mean of `values` `(rows, width, features)`, as `(rows, slots, features)`.

    Empty slots get zeros.
    """
    ops = _ops(values)
    own = _equal(slot_ids, sequence_ids) & (slot_ids[:, :, None] >= 0)
    ones = ops.ones_like(values[:, None, :, 0])
    weights = ops.where(own, ones, ops.zeros_like(ones))
    counts = ops.sum(weights, 2)[:, :, None]
    return (weights / ops.maximum(counts, ops.ones_like(counts))) @ values


def _equal(left: Any, right: Any) -> Any:
    return ~(left[:, :, None] != right[:, None, :])  # Keras's symbolic tensors have no `==`


def _ops(value: Any) -> Any:
    if hasattr(value, "__array_namespace__"):
        return value.__array_namespace__()
    library = type(value).__module__.partition(".")[0]
    return importlib.import_module(library if library in ("torch", "numpy") else "keras.ops")
