"""Resampling one slice or patch in TensorFlow's graph, with two or three spatial axes."""

from collections.abc import Sequence

import tensorflow as tf

_CELLS = 4  # of the elastic deformation's grid, along the longest side
CONTROL_POINTS = _CELLS + 3  # a cubic spline reaches one point beyond each end


def rotation(angles: tf.Tensor) -> tf.Tensor:
    """The matrix for one angle in a plane, or for three: about X, Y and Z. In radians."""
    planes = [(0, 1)] if angles.shape[0] == 1 else [(1, 2), (2, 0), (0, 1)]
    matrix = identity = tf.eye(max(2, len(planes)))
    for (i, j), angle in zip(planes, tf.unstack(angles), strict=True):
        cos, sin = tf.cos(angle), tf.sin(angle)
        turn = tf.tensor_scatter_nd_update(
            identity, [[i, i], [i, j], [j, i], [j, j]], tf.stack([cos, sin, -sin, cos])
        )
        matrix = matrix @ turn
    return matrix


def positions(size: tf.Tensor, matrix: tf.Tensor) -> list[tf.Tensor]:
    """For each axis, where each voxel is read from. `matrix` acts about the centre."""
    axes = matrix.shape[0]
    centre = (tf.cast(size, tf.float32) - 1) / 2
    offsets = [
        tf.reshape(_steps(size[axis]) - centre[axis], [-1] + [1] * (axes - 1 - axis))
        for axis in range(axes)
    ]
    return [sum((matrix[i, j] * offsets[j] for j in range(axes)), centre[i]) for i in range(axes)]


def displacement(size: tf.Tensor, spacing: Sequence[float], control: tf.Tensor) -> tf.Tensor:
    """A cubic B-spline of the control points, scaled so that its largest magnitude is 1.

    The points are equally far apart along all axes, in the units of `spacing`.
    """
    cell = tf.reduce_max(tf.cast(size, tf.float32) * spacing) / _CELLS
    field = control
    for axis, step in enumerate(spacing):
        at = (_steps(size[axis]) + 0.5) * step / cell + 1
        distance = tf.abs(_steps(CONTROL_POINTS)[:, None] - at)
        weights = (tf.nn.relu(2 - distance) ** 3 - 4 * tf.nn.relu(1 - distance) ** 3) / 6
        field = tf.tensordot(field, weights, [[0], [0]])
    return field / tf.reduce_max(tf.abs(field))


def sample(voxels: tf.Tensor, at: Sequence[tf.Tensor], nearest: bool) -> tf.Tensor:
    """`(*grid, channels)` read at these positions, linearly or by nearest neighbour.

    Beyond the edge, the edge repeats: 0 isn't the background of a CT, and may be a new label.
    """
    shape = tf.shape(voxels)
    flat = tf.reshape(voxels, [-1, shape[-1]])
    strides = tf.math.cumprod(shape[:-1], exclusive=True, reverse=True)
    first, steps, weights = 0, [], []
    for axis, position in enumerate(at):
        last = shape[axis] - 1
        position = tf.clip_by_value(tf.reshape(position, [-1]), 0.0, tf.cast(last, tf.float32))
        below = tf.floor(position + 0.5 if nearest else position)
        index = tf.cast(below, tf.int32)
        first += index * strides[axis]
        if not nearest:
            steps.append(tf.minimum(last - index, 1) * strides[axis])
            weights.append((position - below)[:, None])

    def blend(index: tf.Tensor, axis: int) -> tf.Tensor:
        if axis == len(steps):
            return tf.gather(flat, index)
        low, high = blend(index, axis + 1), blend(index + steps[axis], axis + 1)
        return low + weights[axis] * (high - low)

    return tf.reshape(blend(first, 0), shape)


def _steps(count: tf.Tensor | int) -> tf.Tensor:
    return tf.cast(tf.range(count), tf.float32)
