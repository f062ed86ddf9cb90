"""The network. It holds its own preprocessing, so batches stay uint8 and Keras alone loads it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from tfpipe.errors import UsageError, check_choice

MODELS = ("densenet121", "small")
_BACKBONE, _FEATURES, _OUTPUT = "densenet121", "features", "probabilities"


def build_model(
    classes: int, size: int, name: str = "densenet121", weights: str | None = "imagenet"
) -> keras.Model:
    """From uint8 `(size, size, 1)` images to a probability for each class.

    Args:
        weights: "imagenet", "none", or a file: DenseNet-121's weights, or another run's model.
    """
    check_choice("model", name, MODELS)
    image = keras.Input((size, size, 1), dtype="uint8", name="image")
    grey = layers.Rescaling(1 / 255)(image)
    if name == "small":
        pooled = layers.Flatten()(layers.Identity(name=_FEATURES)(_small(grey, size)))
    else:
        features = layers.Identity(name=_FEATURES)(_densenet(grey, weights == "imagenet"))
        pooled = layers.GlobalAveragePooling2D()(features)
    # float32 also under mixed precision, where probabilities near 1 would round to it.
    output = layers.Dense(classes, "sigmoid", name=_OUTPUT, dtype="float32")(pooled)
    model = keras.Model(image, output, name=f"chexnet_{name}")
    if name == "small" and weights == "imagenet":
        raise UsageError("The small model has no ImageNet weights. Pass --weights none.")
    if weights not in (None, "none", "imagenet"):
        _load_weights(model, name, str(weights))
    return model


def _small(grey: Any, size: int) -> Any:
    """No BatchNorm and no dropout, so any number of ranks gives the same weights."""
    x = _resized(grey, size, 64) if size != 64 else grey
    x = layers.Rescaling(4.0, -2.0)(x)
    for filters in (16, 32, 32):
        x = layers.Conv2D(filters, 3, strides=2, padding="same", activation="relu")(x)
    return x


def _resized(image: Any, size: int, to: int) -> Any:
    """An antialiased resize as two matrix products, since XLA has no kernel for TensorFlow's."""
    unit = np.eye(size, dtype=np.float32)[..., None]
    matrix = np.asarray(keras.ops.image.resize(unit, (to, size), antialias=True))[..., 0]
    rows = keras.ops.einsum("bhwc,yh->bywc", image, matrix)
    # The layer changes nothing, but checkpoints know their model by its layers.
    return layers.Resizing(to, to)(keras.ops.einsum("bywc,xw->byxc", rows, matrix))


def _densenet(grey: Any, pretrained: bool) -> Any:
    x = layers.Resizing(224, 224)(grey)
    x = layers.Concatenate()([x, x, x])
    x = layers.Normalization(mean=[0.485, 0.456, 0.406], variance=[0.229**2, 0.224**2, 0.225**2])(x)
    try:
        backbone = keras.applications.DenseNet121(
            include_top=False, weights="imagenet" if pretrained else None, input_shape=(224, 224, 3)
        )
    except Exception as error:  # Keras raises a bare Exception for a failed download
        if not pretrained:
            raise
        raise UsageError(
            f"ImageNet weights can't be fetched ({error}). Download that file elsewhere and pass "
            "--weights FILE, or start from random weights with --weights none."
        ) from error
    return backbone(x)


def _load_weights(model: keras.Model, name: str, path: str) -> None:
    if not Path(path).is_file():
        raise UsageError(f"--weights takes imagenet, none or a file, and {path} is none of these.")
    try:
        if path.endswith(".keras"):  # all but the last layer, since the classes may differ
            theirs = keras.saving.load_model(path, compile=False).get_weights()[:-2]
            model.set_weights(theirs + model.get_weights()[-2:])
        else:
            (model if name == "small" else model.get_layer(_BACKBONE)).load_weights(path)
    except (OSError, ValueError, KeyError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UsageError(f"--weights {path} doesn't fit the model {name}: {reason}") from error


def balanced_loss(positives: Sequence[int], count: int) -> Callable[[Any, Any], Any]:
    """Cross-entropy in which a class's positives weigh, together, as much as its negatives."""
    share = np.clip(np.array(positives, np.float32) / count, 1 / count, 1 - 1 / count)

    def loss(label: Any, probability: Any) -> Any:
        weight = label * (1 - share) + (1 - label) * share
        return keras.ops.mean(weight * keras.ops.binary_crossentropy(label, probability), axis=-1)

    return loss


def activation_maps(model: keras.Model) -> Callable[[Any], tuple[Any, Any]]:
    """A function from images to probabilities, and each place's share of each class's logit."""
    both = keras.Model(model.input, [model.output, model.get_layer(_FEATURES).output])
    _, height, width, channels = both.output[1].shape
    kernel = model.get_layer(_OUTPUT).kernel.numpy()
    places = (1, 1) if len(kernel) == channels else (height, width)
    kernel = kernel.reshape(*places, channels, -1) * np.prod(places) / (height * width)
    kernel = np.broadcast_to(kernel, (height, width, *kernel.shape[2:])).astype(np.float32)

    def call(images: Any) -> tuple[Any, Any]:
        probabilities, features = both(images)
        features = keras.ops.cast(features, "float32")
        return probabilities, keras.ops.einsum("bhwf,hwfc->bhwc", features, kernel)

    return call
