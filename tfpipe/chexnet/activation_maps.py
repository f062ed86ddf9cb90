"""Class activation maps: where in an X-ray a class's score comes from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import matplotlib
import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont

from tfpipe.chexnet import own_model
from tfpipe.chexnet.model import FEATURES, OUTPUT

_GRID = 7

Mapper = Callable[[Any], tuple[Any, Any]]


def activation_maps(model: keras.Model, flip: bool = False) -> Mapper:
    """A function from images to probabilities and `(rows, height, width, classes)` maps.

    With `flip`, both are averaged with those of the mirror images.
    """
    mapper = _mapper(model)

    def with_mirror_image(images: Any) -> tuple[Any, Any]:
        scores, maps = mapper(images)
        mirrored_scores, mirrored_maps = mapper(images[:, :, ::-1])
        return (scores + mirrored_scores) / 2, (maps + mirrored_maps[:, :, ::-1]) / 2

    return with_mirror_image if flip else mapper


def _mapper(model: keras.Model) -> Mapper:
    if model.name == own_model.NAME:
        return lambda images: _by_occlusion(model, images)
    both = keras.Model(model.input, [model.output, model.get_layer(FEATURES).output])
    _, height, width, channels = both.output[1].shape
    kernel = model.get_layer(OUTPUT).kernel.numpy()
    places = (1, 1) if len(kernel) == channels else (height, width)
    kernel = kernel.reshape(*places, channels, -1) * np.prod(places) / (height * width)
    kernel = np.broadcast_to(kernel, (height, width, *kernel.shape[2:])).astype(np.float32)

    def call(images: Any) -> tuple[Any, Any]:
        probabilities, features = both(images, training=False)
        features = keras.ops.cast(features, "float32")
        return probabilities, keras.ops.einsum("bhwf,hwfc->bhwc", features, kernel)

    return call


def _by_occlusion(model: keras.Model, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For any architecture: how far the score falls when a square is painted grey."""
    band = np.arange(images.shape[1]) * _GRID // images.shape[1]
    place = tf.constant((band[:, None] * _GRID + band)[..., None])
    grey = tf.cast(tf.reduce_mean(tf.cast(images, tf.float32), [1, 2], keepdims=True), tf.uint8)
    hidden = tf.map_fn(
        lambda square: model(tf.where(place == square, grey, images), training=False),
        tf.range(_GRID**2, dtype=place.dtype),
        fn_output_signature=tf.float32,
        parallel_iterations=1,
    )
    probabilities = model(images, training=False)
    fall = tf.transpose(probabilities - hidden, [1, 0, 2])
    return probabilities, tf.reshape(fall, [-1, _GRID, _GRID, probabilities.shape[1]])


def heat(activation: np.ndarray, side: int) -> np.ndarray:
    """The activation map, resized to `(side, side)` and scaled from 0 to 1."""
    small = Image.fromarray(activation.astype(np.float32))
    large = np.asarray(small.resize((side, side), Image.Resampling.BICUBIC))
    return (large - large.min()) / max(np.ptp(large), 1e-12)


def overlay(grey: np.ndarray, warmth: np.ndarray) -> Image.Image:
    opacity = 0.55 * warmth[..., None]
    colour = 255 * matplotlib.colormaps["turbo"](warmth)[..., :3]
    return Image.fromarray((grey[..., None] * (1 - opacity) + colour * opacity).astype(np.uint8))


def write_title(picture: Image.Image, text: str) -> None:
    """Writes `text` into the top left corner, small enough to fit."""
    path = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    font = ImageFont.truetype(path, 22)
    font = font.font_variant(size=min(22, 22 * (picture.width - 20) / font.getlength(text)))
    ImageDraw.Draw(picture).text((8, 6), text, "white", font, stroke_width=2, stroke_fill="black")
