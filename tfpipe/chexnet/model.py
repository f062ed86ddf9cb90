"""`build_model`: a network with its preprocessing, its last layer and its first weights.

The preprocessing is in the model, so batches stay uint8 and Keras alone loads it.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import layers

from tfpipe.arguments import check_choice, check_int
from tfpipe.chexnet import applications, own_model, resnets, torch_weights
from tfpipe.chexnet.images import MAX_SIZE
from tfpipe.errors import UsageError
from tfpipe.storage import PathLike, handles

FEATURES = "features"
OUTPUT = "probabilities"
# Keras's policy for each. The weights stay float32.
PRECISIONS = {"float32": "float32", "float16": "mixed_float16", "bfloat16": "mixed_bfloat16"}
_SIDE = 224
_SMALL_SIDE = 64
_LARGEST_RESIZED = 256  # larger images were converted so on purpose
_FROM_PYTORCH = ("densenet121", *resnets.NAMES)
_IMAGENET = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_KERAS_FILES = (".keras", ".h5", ".hdf5")

ModelChoice = str | Callable[[int, int], keras.Model]


def build_model(
    classes: int,
    size: int,
    name: ModelChoice = "densenet121",
    weights: PathLike | None = "imagenet",
    *,
    resolution: int | None = None,
    antialias: bool = True,
) -> keras.Model:
    """Returns a Keras model from uint8 `(size, size, 1)` images to `classes` probabilities.

    The model holds its own preprocessing, and is not compiled.

    - `name`: "densenet121" or another network of `keras.applications`, "resnet18", "resnet50" or
      "small". Or your own function of `classes` and the resolution, given as itself or as
      "FILE.py:FUNCTION".
    - `weights`: "imagenet", "none" or a Keras file. "densenet121", "resnet18" and "resnet50" also
      take a Hugging Face name, or a PyTorch or safetensors file. The last layer is always new.
      "small" and your own model have no ImageNet weights.
    - `resolution`: the side to which the model resizes the images. By default, your own model and
      images above 256 px keep `size`; else it is 224, and 64 for "small".
    - `antialias`: whether resizing to less than half averages all pixels. "small" always does.

    Raises `UsageError` if the weights can't be fetched or don't fit the model, and `DataError` if
    their file can't be read.
    """
    weights = "none" if weights is None else str(weights)
    name = checked_name(name)
    if not has_backbone(name) and weights == "imagenet":
        raise UsageError("This model has no ImageNet weights. Pass --weights none.")
    if resolution is None:
        resolution = default_resolution(name, size)
    check_int("resolution", resolution)
    if resolution > MAX_SIZE:
        raise UsageError(f"resolution must be at most {MAX_SIZE}, not {resolution}.")

    image = keras.Input((size, size, 1), dtype="uint8", name="image")
    if is_own(name):
        pixels = keras.ops.cast(image, "float32")
        if resolution != size:
            pixels = _resized(pixels, resolution, antialias)
        output = own_model.probabilities(name, pixels, classes)
        model = keras.Model(image, output, name=own_model.NAME)
    else:
        pooled = _pooled_features(str(name), image, resolution, antialias)
        # float32 also under mixed precision, where probabilities near 1 would round to it.
        output = layers.Dense(classes, "sigmoid", name=OUTPUT, dtype="float32")(pooled)
        model = keras.Model(image, output, name=f"chexnet_{name}")
    _load_weights(model, name, weights)
    return model


def backbone(name: str, weights: PathLike | None) -> keras.Model:
    """Returns a network without its pooling and its last layer, for a model of your own.

    It takes `(224, 224, 3)` floats that are normalised as for ImageNet. `name` is "resnet18",
    "resnet50" or "densenet121". `weights` is a Hugging Face name, a PyTorch or safetensors file, or
    None. The errors are those of `build_model`.
    """
    check_choice("name", name, _FROM_PYTORCH)
    network = _backbone(name, _SIDE)
    if weights is not None:
        torch_weights.load(network, str(weights))
    return network


@contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """Layers that are made inside compute in that precision."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(PRECISIONS[precision])
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def checked_name(name: ModelChoice) -> ModelChoice:
    """A network's name in its one spelling: `ConvNeXt_Tiny` is `convnexttiny`."""
    if is_own(name):
        return name
    known = sorted({*applications.builders(), *resnets.NAMES, "small"})
    plain = re.sub(r"[-_ ]", "", str(name).lower())
    if plain not in known:
        raise UsageError(f"--model takes FILE.py:FUNCTION or {', '.join(known)}; not {name!r}.")
    return plain


def is_own(name: ModelChoice) -> bool:
    return callable(name) or ":" in str(name)


def has_backbone(name: ModelChoice) -> bool:
    return name != "small" and not is_own(name)


def inner_model(model: keras.Model) -> keras.Model:
    """The backbone or the user's model, inside one that `build_model` returned."""
    return next(layer for layer in model.layers if isinstance(layer, keras.Model))


def usual_resolution(name: ModelChoice, size: int) -> int:
    """The side that the network was designed for."""
    if is_own(name):
        return size
    return _SMALL_SIDE if name == "small" else _SIDE


def default_resolution(name: ModelChoice, size: int) -> int:
    return size if size > _LARGEST_RESIZED else usual_resolution(name, size)


def _pooled_features(name: str, image: Any, resolution: int, antialias: bool) -> Any:
    size = image.shape[1]
    grey = layers.Rescaling(1 / 255)(image)
    if name == "small":
        if resolution != size:
            grey = _resized_smoothly(grey, resolution)
        return layers.Flatten()(layers.Identity(name=FEATURES)(_small(grey)))
    # Checkpoints record the layers, so small images have this one even if it changes nothing.
    if resolution != size or size <= _LARGEST_RESIZED:
        grey = _resized(grey, resolution, antialias)
    colour = _input_scaling(name)(layers.Concatenate()([grey, grey, grey]))
    features = layers.Identity(name=FEATURES)(_backbone(name, resolution)(colour))
    return layers.GlobalAveragePooling2D()(features)


def _small(grey: Any) -> Any:
    """No BatchNorm and no dropout, so any number of ranks gives the same weights."""
    x = layers.Rescaling(4.0, -2.0)(grey)
    for filters in (16, 32, 32):
        x = layers.Conv2D(filters, 3, strides=2, padding="same", activation="relu")(x)
    return x


def _resized(image: Any, side: int, antialias: bool) -> Any:
    if antialias and image.shape[1] > 2 * side:  # a bilinear resize would skip pixels
        return _resized_smoothly(image, side)
    return layers.Resizing(side, side)(image)


def _resized_smoothly(image: Any, side: int) -> Any:
    """An antialiased resize as two matrix products, since XLA has no kernel for TensorFlow's."""
    size = image.shape[1]
    unit = np.eye(size, dtype=np.float32)[..., None]
    matrix = np.asarray(keras.ops.image.resize(unit, (side, size), antialias=True))[..., 0]
    rows = keras.ops.einsum("bhwc,yh->bywc", image, matrix)
    # This Resizing layer changes nothing. It stays because checkpoints record the list of layers.
    return layers.Resizing(side, side)(keras.ops.einsum("bywc,xw->byxc", rows, matrix))


def _input_scaling(name: str) -> layers.Layer:
    if name not in _FROM_PYTORCH:
        return applications.input_scaling(name)
    variance = [of_channel**2 for of_channel in applications.DEVIATION]
    return layers.Normalization(mean=list(applications.MEAN), variance=variance)


def _backbone(name: str, side: int) -> keras.Model:
    if name in resnets.NAMES:
        return resnets.resnet(name, side)
    try:
        return applications.build(name, side)
    except ValueError as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UsageError(f"{name} doesn't take the --resolution {side}: {reason}") from error


def _load_weights(model: keras.Model, name: ModelChoice, weights: str) -> None:
    if weights == "imagenet":
        weights = _IMAGENET.get(str(name), weights)
    if weights == "imagenet":
        applications.load_imagenet(inner_model(model), str(name))
    elif weights.endswith(_KERAS_FILES):
        _load_keras_weights(model, name, weights)
    elif weights != "none" and name in _FROM_PYTORCH:
        torch_weights.load(inner_model(model), weights)
    elif weights != "none":
        choices = "imagenet, none" if has_backbone(name) else "none"
        raise UsageError(
            f"For this model, --weights takes {choices} or a Keras file, not {weights}."
        )


def _load_keras_weights(model: keras.Model, name: ModelChoice, path: str) -> None:
    try:
        with handles.local_copy(path) as copy:
            if path.endswith(".keras"):  # all but the last layer, since the classes may differ
                theirs = keras.saving.load_model(copy, compile=False).get_weights()[:-2]
                model.set_weights(theirs + model.get_weights()[-2:])
            elif name == "small":
                model.load_weights(copy)
            else:
                inner_model(model).load_weights(copy)
                applications.undo_own_scaling(inner_model(model), str(name))
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UsageError(f"--weights {path} can't be loaded into this model: {reason}") from error
