"""The network. It holds its own preprocessing, so batches stay uint8 and Keras alone loads it."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from tfpipe.arguments import check_choice
from tfpipe.chexnet import own_model, resnet, torch_weights
from tfpipe.errors import UsageError
from tfpipe.storage import PathLike, handles

MODELS = ("densenet121", "resnet18", "resnet50", "small")
FEATURES, OUTPUT = "features", "probabilities"
_SIDE = 224
_IMAGENET = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_KERAS_FILES = (".keras", ".h5", ".hdf5")

Model = str | Callable[[int, int], keras.Model]


def build_model(
    classes: int, size: int, name: Model = "densenet121", weights: PathLike | None = "imagenet"
) -> keras.Model:
    """Returns a Keras model from uint8 `(size, size, 1)` images to `classes` probabilities.

    The model holds its own preprocessing, and is not compiled.

    - `name`: "densenet121", "resnet18", "resnet50" or "small". Or your own function of `classes`
      and `size`, given as itself or as "FILE.py:FUNCTION".
    - `weights`: "imagenet", "none", a Hugging Face name, or a PyTorch, safetensors or Keras file.
      The last layer is always new. "small" and your own model take only "none" or a Keras file.

    Raises `UsageError` if the weights can't be fetched or don't fit the model, and `DataError` if
    their file can't be read.
    """
    weights = "none" if weights is None else str(weights)
    if not is_own(name):
        check_choice("model", name, MODELS)
    if not has_backbone(name) and weights == "imagenet":
        raise UsageError("This model has no ImageNet weights. Pass --weights none.")
    image = keras.Input((size, size, 1), dtype="uint8", name="image")
    if is_own(name):
        model = own_model.wrapped(name, image, classes)
    else:
        model = _built_in(str(name), image, classes, weights == "imagenet")
    if weights == "imagenet":
        weights = _IMAGENET.get(str(name), "none")  # Keras has loaded DenseNet's
    if weights.endswith(_KERAS_FILES):
        _load_keras_weights(model, name, weights)
    elif weights != "none" and has_backbone(name):
        torch_weights.load(model.get_layer(name), weights)
    elif weights != "none":
        raise UsageError(f"For this model, --weights takes none or a Keras file, not {weights}.")
    return model


def is_own(name: Model) -> bool:
    return callable(name) or ":" in str(name)


def has_backbone(name: Model) -> bool:
    return name != "small" and not is_own(name)


def _built_in(name: str, image: Any, classes: int, pretrained: bool) -> keras.Model:
    grey = layers.Rescaling(1 / 255)(image)
    if name == "small":
        pooled = layers.Flatten()(layers.Identity(name=FEATURES)(_small(grey, image.shape[1])))
    else:
        colour = _as_imagenet(grey)
        backbone = _densenet(pretrained) if name == "densenet121" else resnet.build(name, _SIDE)
        pooled = layers.GlobalAveragePooling2D()(layers.Identity(name=FEATURES)(backbone(colour)))
    # float32 also under mixed precision, where probabilities near 1 would round to it.
    output = layers.Dense(classes, "sigmoid", name=OUTPUT, dtype="float32")(pooled)
    return keras.Model(image, output, name=f"chexnet_{name}")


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
    # This Resizing layer changes nothing. It stays because checkpoints record the list of layers.
    return layers.Resizing(to, to)(keras.ops.einsum("bywc,xw->byxc", rows, matrix))


def _as_imagenet(grey: Any) -> Any:
    x = layers.Resizing(_SIDE, _SIDE)(grey)
    x = layers.Concatenate()([x, x, x])
    mean, deviation = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    return layers.Normalization(mean=mean, variance=[own**2 for own in deviation])(x)


def _densenet(pretrained: bool) -> keras.Model:
    weights, shape = "imagenet" if pretrained else None, (_SIDE, _SIDE, 3)
    try:
        return keras.applications.DenseNet121(include_top=False, weights=weights, input_shape=shape)
    except Exception as error:  # Keras raises a bare Exception for a failed download
        if not pretrained:
            raise
        raise UsageError(
            f"ImageNet weights can't be fetched ({error}). Download that file elsewhere and pass "
            "--weights FILE, try --weights timm/densenet121.tv_in1k, or start from random weights "
            "with --weights none."
        ) from error


def _load_keras_weights(model: keras.Model, name: Model, path: str) -> None:
    try:
        with handles.local_copy(path) as copy:
            if path.endswith(".keras"):  # all but the last layer, since the classes may differ
                theirs = keras.saving.load_model(copy, compile=False).get_weights()[:-2]
                model.set_weights(theirs + model.get_weights()[-2:])
            elif is_own(name):
                own_model.inside(model).load_weights(copy)
            else:
                (model.get_layer(name) if has_backbone(name) else model).load_weights(copy)
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UsageError(f"--weights {path} can't be loaded into this model: {reason}") from error
