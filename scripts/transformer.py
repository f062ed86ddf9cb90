"""A small Transformer of stock Keras layers, for train_text.py."""

import keras
import numpy as np
from keras import layers, ops

from tfpipe import Pipeline

INPUTS = ["token_ids", "padding_mask"]
_POSITIONS = 512


def pieces_in(data: Pipeline) -> np.ndarray:
    return np.unique(np.concatenate([np.unique(batch["token_ids"]) for batch in data.batches()]))


def build(pieces: np.ndarray, classes: int, width: int = 64, depth: int = 2) -> keras.Model:
    """Only `pieces` get an embedding: updating one for every id would be most of a step."""
    ids = keras.Input((None,), dtype="int32", name="token_ids")
    mask = keras.Input((None,), dtype="bool", name="padding_mask")
    rows = np.zeros((pieces.max() + 2, 1), np.float32)  # row 0 is for all unknown pieces
    rows[pieces, 0] = np.arange(len(pieces)) + 1
    row = layers.Embedding(*rows.shape, weights=rows, trainable=False)(
        ops.minimum(ids, len(rows) - 1)
    )
    place = ops.minimum(ops.cumsum(ops.cast(mask, "int32"), axis=1), _POSITIONS - 1)
    x = layers.Embedding(len(pieces) + 1, width)(ops.squeeze(row, -1))
    x = x + layers.Embedding(_POSITIONS, width)(place)
    for _ in range(depth):
        normed = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(4, width // 4)
        x = x + attention(normed, normed, attention_mask=ops.expand_dims(mask, 1))
        hidden = layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(hidden)
    pooled = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x), mask=mask)
    output = layers.Dense(classes, "softmax")(layers.Dropout(0.2)(pooled))
    return keras.Model({"token_ids": ids, "padding_mask": mask}, output)
