"""One random change of geometry for an image and its mask, and of intensity for the image."""

import math
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import tensorflow as tf

from tfpipe.arguments import as_list, is_list
from tfpipe.console import warn
from tfpipe.core.blocks import Batch
from tfpipe.core.graph import mapped_source
from tfpipe.errors import UsageError
from tfpipe.feed.bridge import no_autograph
from tfpipe.imaging import values

PerAxis = float | Sequence[float]

_CELLS = 4  # of the elastic deformation's grid, along the longest side
_CONTROL_POINTS = _CELLS + 3  # a cubic spline reaches one point beyond each end


@dataclass(frozen=True)
class _Amounts:
    """The options, with a value for each axis. A slice has one angle."""

    flip: list[float]
    rotate: list[float]
    zoom: list[float]
    elastic: list[float]
    spacing: list[float]
    intensity: float
    noise: float
    gamma: float


def augment(
    *,
    flip: PerAxis = 0.5,
    rotate: PerAxis = 15.0,
    zoom: PerAxis = 0.1,
    elastic: PerAxis = 0.0,
    spacing: Sequence[float] | None = None,
    intensity: float = 0.1,
    noise: float = 0.0,
    gamma: float = 0.0,
    soft_masks: Iterable[str] = (),
    keep: Iterable[str] = (),
) -> Callable[[Batch, tf.Tensor], Batch]:
    """Returns a function for `random_map` that augments slices or patches.

    All fields of an example move alike, masks by nearest neighbour. Only images change in
    intensity. Each amount is drawn at random, up to the limit given. `flip`, `rotate`, `zoom` and
    `elastic` also take a number for each axis.

    - `flip` is the chance of mirroring X, which runs left to right except in sagittal slices.
    - `rotate` is in degrees either way, about each axis of a patch. `(0, 0, 15)` rotates patches in
      the axial plane only. Slices take one angle.
    - `zoom` is the share by which an example grows or shrinks.
    - `elastic` is the largest shift of a smooth deformation, in voxels or in the units of
      `spacing`. Above a tenth of the longest side, the image may fold over itself.
    - `spacing` gives a voxel's sides, so that rotation keeps shapes where the sides differ.
    - `intensity` scales values by that share, and shifts them by that share of the channel's
      standard deviation.
    - `noise` adds Gaussian noise of that share of the channel's standard deviation.
    - `gamma` applies an exponent from `1 / (1 + gamma)` to `1 + gamma`, within the channel's range.
    - `soft_masks` names float fields to treat as masks, beside those that the builder took
      for masks. For other fields, the name decides.
    - `keep` names fields that pass unchanged and without a warning, such as a matrix for each row.

    An amount out of range, or a slice or patch that can't move with the others, raises
    `UsageError`.
    """
    geometry = {"flip": flip, "rotate": rotate, "zoom": zoom, "elastic": elastic}
    _check(geometry, spacing, {"intensity": intensity, "noise": noise, "gamma": gamma})
    soft = set(as_list(soft_masks))
    kept = set(as_list(keep))
    simple = not (any(map(is_list, geometry.values())) or elastic or noise or gamma)

    @no_autograph
    def apply(batch: Batch, seeds: tf.Tensor) -> Batch:
        spatial = {key: value for key, value in batch.items() if key not in kept}
        axes, fields = _spatial_fields(spatial, same_size=any(_numbers(elastic)))
        amounts = _Amounts(
            _each("flip", flip, axes) if is_list(flip) else _numbers(flip) + [0.0] * (axes - 1),
            _each("rotate", rotate, 1 if axes == 2 else 3),
            _each("zoom", zoom, axes),
            _each("elastic", elastic, axes),
            _each("spacing", 1 if spacing is None else spacing, axes),
            *map(float, (intensity, noise, gamma)),
        )
        images = [
            key
            for key, value in fields.items()
            if value.dtype.is_floating and key not in soft and not _is_mask(key)
        ]
        if (noise or gamma) and not images:
            raise UsageError(
                f"noise and gamma need an image, but {', '.join(fields)} count as masks. Cast the "
                "image to float32 first."
            )
        fields |= {key: tf.cast(fields[key], tf.float32) for key in images}
        if axes == 2 and simple and spacing is None:
            changed = _all_slices(fields, images, seeds, amounts)
        else:
            changed = tf.map_fn(
                lambda row: _one_row(row[0], images, row[1], amounts),
                (fields, seeds),
                fn_output_signature={key: value.dtype for key, value in fields.items()},
                parallel_iterations=1,  # a row's positions and weights are many times its size
            )
        return {**batch, **{key: _like(batch[key], value) for key, value in changed.items()}}

    return apply


def _is_mask(key: str) -> bool:
    """What the pipeline's builder decided, or else what the field's name says."""
    source = mapped_source.get()
    is_mask = (source.masks() if source else {}).get(key, values.is_mask_name(key))
    if is_mask is None:
        raise UsageError(values.unnamed_mask_message(key))
    return is_mask


def _numbers(value: Any) -> list[Any]:
    return list(value) if is_list(value) else [value]


def _check(geometry: dict[str, Any], spacing: Any, values: dict[str, Any]) -> None:
    for name, value in (geometry | values).items():
        numbers = _numbers(value) if name in geometry else [value]
        if not all(isinstance(number, Real) and math.isfinite(number) for number in numbers):
            more = ", or one for each axis" * (name in geometry)
            raise UsageError(f"{name} must be a number{more}, not {value!r}.")
        if name != "rotate" and min(numbers, default=0) < 0:
            raise UsageError(f"{name} must be at least 0, not {value!r}.")
        most = max(numbers, default=0)
        if (name == "flip" and most > 1) or (name in ("zoom", "intensity") and most >= 1):
            raise UsageError(f"flip, zoom and intensity are shares from 0 to 1, not {value!r}.")
    if spacing is not None and not all(
        isinstance(side, Real) and 0 < float(side) < math.inf for side in _numbers(spacing)
    ):
        raise UsageError(f"spacing is a length above 0 for each axis, not {spacing!r}.")


def _each(name: str, value: Any, count: int) -> list[float]:
    numbers = list(value) if is_list(value) else [value] * count
    if len(numbers) != count:
        wanted = f"one number or {count}" if count > 1 else "one number"
        raise UsageError(f"For these fields, {name} takes {wanted}, not {value!r}.")
    return list(map(float, numbers))


def _spatial_fields(batch: Batch, same_size: bool) -> tuple[int, Batch]:
    """The number of spatial axes, and the fields that have them, each with an axis of channels."""
    spatial = {key: v for key, v in batch.items() if any(map(_is_spatial, tf.nest.flatten(v)))}
    remedy = (
        "Reshape it, or augment before the map that changes it. If it must not move, use keep=."
    )
    if not spatial:
        raise UsageError(f"augment found no slices or patches among {', '.join(batch)}.")
    for key, value in spatial.items():
        if not tf.is_tensor(value) or isinstance(value, tf.SparseTensor | tf.RaggedTensor):
            raise UsageError(f"augment can't move {key!r}, which is no dense tensor. {remedy}")
        if value.shape.rank is None:
            raise UsageError(
                f"augment needs the shape of {key!r}. Set it with tf.ensure_shape, or use keep=."
            )
    lead = max(spatial, key=lambda key: spatial[key].shape.rank)
    rank = spatial[lead].shape.rank
    # Patches without a channel axis have the rank of slices. Their `corner` tells them apart.
    if rank > 4 or (rank == 4 and {"patient", "corner"} <= batch.keys()):
        axes = 3
    else:
        axes = 2
    fields = {}
    for key, value in spatial.items():
        problem = (
            f"augment can't move {key!r} {value.shape} with {lead!r} {spatial[lead].shape}. Each "
            f"must be (rows, {', '.join('XYZ'[:axes])}, channels), of one size. {remedy}"
        )
        if value.shape.rank == 3 and not _is_bare_slice(value, spatial[lead], axes, key):
            warn(f"augment leaves {key!r} {value.shape} as it is. If it should, name it in keep=.")
            continue
        if value.shape.rank not in (axes + 1, axes + 2):
            raise UsageError(problem)
        # A field of a proportional size rotates and zooms alike, but `elastic` needs one size.
        size = _size(value, axes)
        usual = _size(spatial[lead], axes)
        fits = [
            a == b if same_size else a * usual[0] == b * size[0]
            for a, b in zip(size, usual, strict=True)
        ]
        if any(fit is False for fit in fits):
            raise UsageError(problem)
        if any(map(tf.is_tensor, fits)):
            with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(fits), [problem])]):
                value = tf.identity(value)
        fields[key] = value if value.shape.rank == axes + 2 else value[..., None]
    return axes, fields


def _is_bare_slice(value: tf.Tensor, lead: tf.Tensor, axes: int, key: str) -> bool:
    """Whether a matrix for each row is a slice without channels, and no affine or list of boxes."""
    alike = axes == 2 and value.shape[1:].is_compatible_with(lead.shape[1:3])
    return alike or _is_mask(key)


def _is_spatial(value: Any) -> bool:
    shape = tf.TensorShape(getattr(value, "shape", ()))
    return shape.rank is None or shape.rank > 3 or (shape.rank == 3 and 1 not in shape[1:])


def _size(field: tf.Tensor, axes: int) -> list[Any]:
    """Integers where they are known, and otherwise tensors."""
    return [field.shape[axis] or tf.shape(field)[axis] for axis in range(1, axes + 1)]


def _like(original: tf.Tensor, changed: tf.Tensor) -> tf.Tensor:
    changed = tf.cast(changed, original.dtype)
    if changed.shape.rank == original.shape.rank:
        return changed
    return changed[..., 0]


def _draws(seed: tf.Tensor, stream: int, shape: Sequence[int]) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, _stream(seed, stream, 0), -1, 1)


def _stream(seed: tf.Tensor, stream: int, part: int) -> tf.Tensor:
    """A row's seed uses 32 bits of each number, so the upper bits tell its streams apart."""
    return tf.cast(seed, tf.int64) + tf.constant([stream << 32, part % 2**31 << 32], tf.int64)


def _one_row(fields: Batch, images: Collection[str], seed: tf.Tensor, amounts: _Amounts) -> Batch:
    axes = len(amounts.spacing)
    spacing = amounts.spacing
    coin, turn, scale, gain, shift = tf.unstack(_draws(seed, 0, [5]))
    coin_y, coin_z, turn_x, turn_y, power, level = tf.unstack(_draws(seed, 1, [6]))
    coins = tf.stack([coin, coin_y, coin_z][:axes])
    mirror = tf.where(coins < [2 * chance - 1 for chance in amounts.flip], -1.0, 1.0)
    turns = tf.stack([turn] if axes == 2 else [turn_x, turn_y, turn])
    matrix = _rotation(turns * list(map(math.radians, amounts.rotate)))
    matrix = mirror[:, None] * matrix / (1 + scale * amounts.zoom)
    matrix *= [[to / of for to in spacing] for of in spacing]
    control = _draws(seed, 2, [axes] + [_CONTROL_POINTS] * axes)

    def positions(size: tf.Tensor) -> list[tf.Tensor]:
        places = _positions(size, matrix)
        for axis, most in enumerate(amounts.elastic):
            if most:
                places[axis] += _displacement(size, spacing, control[axis]) * (most / spacing[axis])
        return places

    changed = {}
    shared = {}
    for key, value in fields.items():
        grid = tuple(value.shape[:-1]) if value.shape[:-1].is_fully_defined() else key
        if grid not in shared:
            shared[grid] = positions(tf.shape(value)[:-1])
        moved = _resample(value, shared[grid], nearest=key not in images)
        if key in images:
            # In float64, so that the result doesn't depend on how threads order the sum.
            spread = tf.math.reduce_std(tf.cast(value, tf.float64), list(range(axes)))
            spread = tf.cast(spread, tf.float32)
            if amounts.gamma:
                moved = _gamma(moved, (1 + amounts.gamma) ** power)
            moved = moved * (1 + amounts.intensity * gain) + amounts.intensity * shift * spread
            if amounts.noise:
                noise_seed = _stream(seed, 3, zlib.crc32(key.encode()))
                deviation = amounts.noise * tf.abs(level) * spread
                moved += tf.random.stateless_normal(tf.shape(moved), noise_seed) * deviation
        changed[key] = tf.ensure_shape(moved, value.shape)
    return changed


def _gamma(image: tf.Tensor, exponent: tf.Tensor) -> tf.Tensor:
    """Each channel is scaled to 0 to 1 and back, since a negative value has no such power."""
    grid = list(range(image.shape.rank - 1))
    low = tf.reduce_min(image, grid)
    span = tf.reduce_max(image, grid) - low
    return low + span * tf.math.divide_no_nan(image - low, span) ** exponent


def _all_slices(
    fields: Batch, images: Collection[str], seeds: tf.Tensor, amounts: _Amounts
) -> Batch:
    """What `_one_row` does with slices and the basic options, in one faster op for all rows."""
    draws = tf.map_fn(lambda seed: _draws(seed, 0, [5]), seeds, fn_output_signature=tf.float32)
    coin, turn, scale, gain, shift = tf.unstack(draws, axis=1)
    mirror = tf.where(coin < 2 * amounts.flip[0] - 1, -1.0, 1.0)
    angle = math.radians(amounts.rotate[0])
    zoom = amounts.zoom[0]
    intensity = amounts.intensity
    changed = {}
    for key, value in fields.items():
        # Keep these ops in this order. TensorFlow regroups products by the ops' names, which
        # changes the last bit of results that must stay the same between releases.
        moved = _move(value, mirror, turn * angle, 1 + scale * zoom, nearest=key not in images)
        if key in images:
            offset = shift[:, None, None, None] * tf.math.reduce_std(value, (1, 2), True)
            moved = moved * (1 + intensity * gain[:, None, None, None]) + intensity * offset
        changed[key] = moved
    return changed


def _move(
    slices: tf.Tensor, mirror: tf.Tensor, angle: tf.Tensor, scale: tf.Tensor, nearest: bool
) -> tf.Tensor:
    if not (slices.dtype.is_floating or slices.dtype in (tf.uint8, tf.int32)):
        slices = tf.cast(slices, tf.int64)  # the op takes no other integers, and no bool
    # The op maps each output (column, row) to its input, and our X runs along its rows.
    row, column = tf.unstack((tf.cast(tf.shape(slices)[1:3], tf.float32) - 1) / 2)
    cos = tf.cos(angle) / scale
    sin = tf.sin(angle) / scale
    zero = tf.zeros_like(angle)
    a = cos
    b = -sin
    c = mirror * sin
    d = mirror * cos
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


def _rotation(angles: tf.Tensor) -> tf.Tensor:
    """The matrix for one angle in a plane, or for three: about X, Y and Z. In radians."""
    if angles.shape[0] == 1:
        planes = [(0, 1)]
    else:
        planes = [(1, 2), (2, 0), (0, 1)]
    matrix = identity = tf.eye(max(2, len(planes)))
    for (i, j), angle in zip(planes, tf.unstack(angles), strict=True):
        cos = tf.cos(angle)
        sin = tf.sin(angle)
        turn = tf.tensor_scatter_nd_update(
            identity, [[i, i], [i, j], [j, i], [j, j]], tf.stack([cos, sin, -sin, cos])
        )
        matrix = matrix @ turn
    return matrix


def _positions(size: tf.Tensor, matrix: tf.Tensor) -> list[tf.Tensor]:
    """For each axis, where each voxel is read from. `matrix` acts about the centre."""
    axes = matrix.shape[0]
    centre = (tf.cast(size, tf.float32) - 1) / 2
    offsets = [
        tf.reshape(_steps(size[axis]) - centre[axis], [-1] + [1] * (axes - 1 - axis))
        for axis in range(axes)
    ]
    return [sum((matrix[i, j] * offsets[j] for j in range(axes)), centre[i]) for i in range(axes)]


def _displacement(size: tf.Tensor, spacing: Sequence[float], control: tf.Tensor) -> tf.Tensor:
    """A cubic B-spline of the control points, scaled so that its largest magnitude is 1.

    The points are equally far apart along all axes, in the units of `spacing`.
    """
    cell = tf.reduce_max(tf.cast(size, tf.float32) * spacing) / _CELLS
    field = control
    for axis, step in enumerate(spacing):
        places = (_steps(size[axis]) + 0.5) * step / cell + 1
        distance = tf.abs(_steps(_CONTROL_POINTS)[:, None] - places)
        weights = (tf.nn.relu(2 - distance) ** 3 - 4 * tf.nn.relu(1 - distance) ** 3) / 6
        field = tf.tensordot(field, weights, [[0], [0]])
    return field / tf.reduce_max(tf.abs(field))


def _resample(voxels: tf.Tensor, positions: Sequence[tf.Tensor], nearest: bool) -> tf.Tensor:
    """`(*grid, channels)` read at these positions, linearly or by nearest neighbour.

    Beyond the edge, the edge repeats: 0 isn't the background of a CT, and may be a new label.
    """
    shape = tf.shape(voxels)
    flat = tf.reshape(voxels, [-1, shape[-1]])
    strides = tf.math.cumprod(shape[:-1], exclusive=True, reverse=True)
    first = 0
    steps = []
    weights = []
    for axis, position in enumerate(positions):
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
        low = blend(index, axis + 1)
        high = blend(index + steps[axis], axis + 1)
        return low + weights[axis] * (high - low)

    return tf.reshape(blend(first, 0), shape)


def _steps(count: tf.Tensor | int) -> tf.Tensor:
    return tf.cast(tf.range(count), tf.float32)
