"""The networks of `keras.applications`: their names, input scaling and ImageNet weights."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from tfpipe.errors import UsageError

# ImageNet's, for pixels from 0 to 1.
MEAN = (0.485, 0.456, 0.406)
DEVIATION = (0.229, 0.224, 0.225)


def builders() -> dict[str, Callable[..., keras.Model]]:
    """Keras's function for each network, by its name in lower case."""
    members = inspect.getmembers(keras.applications, inspect.isfunction)
    return {name.lower(): function for name, function in members}


def build(name: str, side: int, weights: str | None = None) -> keras.Model:
    """The network without its pooling and its last layer."""
    return builders()[name](include_top=False, weights=weights, input_shape=(side, side, 3))


def input_scaling(name: str) -> layers.Layer:
    """A layer from three equal channels, from 0 to 1, to what the network's weights expect."""
    if _is_first_efficientnet(name):
        black = -255 * np.divide(MEAN, DEVIATION)
        white = black + 255 / np.array(DEVIATION)
    else:
        family: Any = inspect.getmodule(builders()[name])
        ends = np.array([[[0, 0, 0], [255, 255, 255]]], np.float32)
        black, white = np.asarray(family.preprocess_input(ends), float)[0]
    span = white - black
    return layers.Normalization(mean=(-black / span).tolist(), variance=(span**-2).tolist())


def load_imagenet(network: keras.Model, name: str) -> None:
    try:
        pretrained = build(name, network.input.shape[1], "imagenet")
    except Exception as error:  # Keras raises a bare Exception for a failed download
        from_timm = ", try --weights timm/densenet121.tv_in1k" if name == "densenet121" else ""
        raise UsageError(
            f"ImageNet weights can't be fetched ({error}). Download that file elsewhere and pass "
            f"--weights FILE{from_timm}, or start from random weights with --weights none."
        ) from error
    network.set_weights(pretrained.get_weights())
    undo_own_scaling(network, name)


def undo_own_scaling(network: keras.Model, name: str) -> None:
    """Call it after loading Keras's weights.

    The first EfficientNets keep half of their scaling among the weights, where a broadcast or a
    resume doesn't take effect, and the rest in a layer that only a download adds. So
    `input_scaling` does all of it.
    """
    if _is_first_efficientnet(name):
        (layer,) = (layer for layer in network.layers if isinstance(layer, layers.Normalization))
        layer.set_weights([np.zeros(3), np.ones(3), np.zeros(())])
        layer.finalize_state()


def _is_first_efficientnet(name: str) -> bool:
    return bool(re.fullmatch(r"efficientnetb\d", name))
