"""Random changes to a batch of X-rays. Each row's changes depend on its own seed alone."""

import math
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tfpipe.arguments import as_list
from tfpipe.core.blocks import Batch
from tfpipe.errors import UsageError

# Each augmentation's default and largest amount.
_AMOUNTS = {
    "flip": (1.0, 1.0),
    "crop": (0.125, 0.9),
    "rotation": (10.0, 180.0),
    "brightness": (0.1, 1.0),
    "contrast": (0.2, 1.0),
}

Augment = str | Sequence[str] | Mapping[str, float]


def amounts(given: Augment) -> dict[str, float]:
    """Each chosen augmentation's amount, from words such as `crop`, `rotation=15` or `all`."""
    listed = [f"{k}={v}" for k, v in given.items()] if isinstance(given, Mapping) else given
    chosen: dict[str, float] = {}
    for word in ",".join(as_list(listed)).casefold().replace(" ", "").split(","):
        name, _, amount = word.partition("=")
        if word == "all":
            chosen = {name: usual for name, (usual, _) in _AMOUNTS.items()} | chosen
        elif name in _AMOUNTS:
            usual, most = _AMOUNTS[name]
            is_number = amount.replace(".", "", 1).isdecimal()
            if is_number:
                chosen[name] = float(amount)
            else:
                chosen[name] = math.nan if amount else usual
            if not chosen[name] <= most or (name == "flip" and chosen[name] % 1):
                if name == "flip":
                    allowed = "0 or 1"
                else:
                    allowed = f"a number from 0 to {most:g}"
                raise UsageError(f"--augment {name} takes {allowed}, not {amount!r}.")
        elif word not in ("none", ""):
            raise UsageError(f"--augment takes none, all, or {', '.join(_AMOUNTS)}; not {word!r}.")
    return {name: chosen[name] for name in _AMOUNTS if chosen.get(name)}


def augmenter(amount: Mapping[str, float]) -> Callable[[Batch, tf.Tensor], Batch]:
    """A function for `random_map`."""

    def augment(batch: Batch, seeds: tf.Tensor) -> Batch:
        image = batch["image"]
        if "flip" in amount:
            image = _flip(image, seeds[:, 0] % 2 == 1)  # a seed's bits are random
        if amount.keys() - {"flip"}:
            draws = tf.map_fn(_draws, seeds, fn_output_signature=tf.float32)
            x = tf.cast(image, tf.float32)
            if amount.keys() & {"crop", "rotation"}:
                x = _crop_and_rotate(x, draws, amount.get("crop", 0.0), amount.get("rotation", 0.0))
            brightness, contrast = tf.unstack(draws[:, 4:, None, None, None], axis=1)
            mean = tf.reduce_mean(x, [1, 2, 3], keepdims=True)
            x = (x - mean) * (1 + contrast * amount.get("contrast", 0.0)) + mean
            x += 255 * brightness * amount.get("brightness", 0.0)
            image = tf.ensure_shape(tf.saturate_cast(tf.round(x), tf.uint8), image.shape)
        return {**batch, "image": image}

    return augment


def _flip(images: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
    """Mirrors the chosen rows. `tf.reverse` is several times faster on the last axis."""
    planes = tf.squeeze(images, 3)
    rows = tf.dynamic_partition(tf.range(tf.shape(planes)[0]), tf.cast(chosen, tf.int32), 2)
    kept, turned = (tf.gather(planes, picked) for picked in rows)
    # This copies whole rows, while `tf.where` would choose pixel by pixel.
    merged = tf.dynamic_stitch(rows, [kept, tf.reverse(turned, [2])])
    return tf.ensure_shape(merged[..., None], images.shape)


def _draws(seed: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_uniform([6], seed, -1, 1)


def _crop_and_rotate(images: tf.Tensor, draws: tf.Tensor, crop: float, degrees: float) -> tf.Tensor:
    """Crops, enlarges and rotates in one resampling, which blurs less than several."""
    size = images.shape[1]
    cut, across, down, turn = tf.unstack(draws[:, :4], axis=1)
    scale = 1 - crop * (cut + 1) / 2
    centre = (size - 1) / 2
    angle = turn * math.radians(degrees)
    cos = scale * tf.cos(angle)
    sin = scale * tf.sin(angle)
    x = centre * (1 + across * (1 - scale) - cos + sin)
    y = centre * (1 + down * (1 - scale) - cos - sin)
    zero = tf.zeros_like(x)
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.stack([cos, -sin, x, sin, cos, y, zero, zero], axis=1),
        output_shape=[size, size],
        fill_value=0.0,
        interpolation="BILINEAR",
    )
