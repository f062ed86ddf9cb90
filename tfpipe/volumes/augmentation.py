"""One random change of geometry for an image and its mask."""

import math
from collections.abc import Callable, Iterable

import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.imaging.values import looks_like_mask
from tfpipe.pipeline import Batch


def augment(
    *,
    flip: float = 0.5,
    rotate: float = 15.0,
    zoom: float = 0.1,
    intensity: float = 0.1,
    soft_masks: Iterable[str] = (),
) -> Callable[[Batch, tf.Tensor], Batch]:
    """A function for `random_map`. Every field of slices moves alike, masks by nearest neighbour.

    Args:
        flip: The chance of mirroring X, which is left and right in axial and coronal slices.
        rotate: At most this many degrees either way.
        zoom, intensity: At most this share more or less. Intensity is scaled, and shifted by that
            share of the slice's standard deviation.
        soft_masks: Float fields whose values must stay, beside those named like masks.
    """
    if not (0 <= flip <= 1 and 0 <= zoom < 1 and 0 <= intensity < 1):
        raise UsageError("flip, zoom and intensity are shares from 0 to 1.")
    soft = {soft_masks} if isinstance(soft_masks, str) else set(soft_masks)

    def apply(batch: Batch, seeds: tf.Tensor) -> Batch:
        draws = tf.map_fn(
            lambda s: tf.random.stateless_uniform([5], s, -1, 1),
            seeds,
            fn_output_signature=tf.float32,
        )
        coin, turn, scale, gain, shift = tf.unstack(draws, axis=1)
        mirror = tf.where(coin < 2 * flip - 1, -1.0, 1.0)
        changed = dict(batch)
        for key, value in batch.items():
            if value.shape.rank != 4:
                continue
            is_mask = not value.dtype.is_floating or key in soft or looks_like_mask(key)
            moved = _move(value, mirror, turn * math.radians(rotate), 1 + scale * zoom, is_mask)
            if not is_mask:
                offset = shift[:, None, None, None] * tf.math.reduce_std(value, (1, 2), True)
                moved = moved * (1 + intensity * gain[:, None, None, None]) + intensity * offset
            changed[key] = moved
        return changed

    return apply


def _move(
    slices: tf.Tensor, mirror: tf.Tensor, angle: tf.Tensor, scale: tf.Tensor, nearest: bool
) -> tf.Tensor:
    # The op maps each output (column, row) to its input, and our X runs along its rows.
    row, column = tf.unstack((tf.cast(tf.shape(slices)[1:3], tf.float32) - 1) / 2)
    cos, sin, zero = tf.cos(angle) / scale, tf.sin(angle) / scale, tf.zeros_like(angle)
    a, b, c, d = cos, -sin, mirror * sin, mirror * cos
    matrix = [a, b, column - a * column - b * row, c, d, row - c * column - d * row, zero, zero]
    moved = tf.raw_ops.ImageProjectiveTransformV3(
        images=slices,
        transforms=tf.stack(matrix, axis=1),
        output_shape=tf.shape(slices)[1:3],
        fill_value=0.0,
        interpolation="NEAREST" if nearest else "BILINEAR",
        fill_mode="NEAREST",  # 0 isn't the background of a CT, or of a normalised scan
    )
    return tf.ensure_shape(moved, slices.shape)
