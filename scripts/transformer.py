"""A small Transformer of stock Keras layers, for train_text.py."""

import keras
import numpy as np
from keras import layers, ops

from tfpipe import Pipeline, text

_POSITIONS = 512


def pieces_in(data: Pipeline) -> np.ndarray:
    """The distinct token ids in the pipeline's batches."""
    return np.unique(np.concatenate([np.unique(batch["token_ids"]) for batch in data.batches()]))


def build(
    pieces: np.ndarray, classes: int, packed: bool = False, width: int = 64, depth: int = 2
) -> keras.Model:
    """A text classifier for padded or packed batches.

    Only the token ids in `pieces` get an embedding. Updating one for each id of a large vocabulary
    would take most of a step's time.
    """
    names = ["sequence_ids", "positions", "slot_ids"] if packed else ["padding_mask"]
    inputs = {
        name: keras.Input((None,), dtype="bool" if name == "padding_mask" else "int32", name=name)
        for name in ("token_ids", *names)
    }
    if packed:
        place, attends = inputs["positions"], text.attention_mask(inputs["sequence_ids"])
    else:
        place = ops.maximum(ops.cumsum(ops.cast(inputs["padding_mask"], "int32"), axis=1) - 1, 0)
        attends = ops.expand_dims(inputs["padding_mask"], 1)

    # A frozen lookup from each token id to its embedding's row. All other ids share row 0.
    rows = np.zeros((pieces.max() + 2, 1), np.float32)
    rows[pieces, 0] = np.arange(len(pieces)) + 1
    row = layers.Embedding(*rows.shape, weights=rows, trainable=False)(
        ops.minimum(inputs["token_ids"], len(rows) - 1)
    )
    x = layers.Embedding(len(pieces) + 1, width)(ops.squeeze(row, -1))
    x = x + layers.Embedding(_POSITIONS, width)(ops.minimum(place, _POSITIONS - 1))
    for _ in range(depth):
        normed = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(4, width // 4)
        x = x + attention(normed, normed, attention_mask=attends)
        hidden = layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(hidden)
    x = layers.LayerNormalization()(x)
    if packed:
        pooled = text.pool(x, inputs["sequence_ids"], inputs["slot_ids"])
    else:
        pooled = layers.GlobalAveragePooling1D()(x, mask=inputs["padding_mask"])
    return keras.Model(inputs, layers.Dense(classes, "softmax")(layers.Dropout(0.2)(pooled)))
