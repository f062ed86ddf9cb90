"""The networks and their losses.

A network holds its own preprocessing, so batches stay uint8 and Keras alone loads it.
"""

import os
import runpy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from tfpipe.arguments import check_choice
from tfpipe.chexnet import torch_weights
from tfpipe.errors import UsageError
from tfpipe.storage import PathLike, folders, handles

MODELS = ("densenet121", "resnet18", "resnet50", "small")
FEATURES = "features"
OUTPUT = "probabilities"
_SIDE = 224
_IMAGENET = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_KERAS_FILES = (".keras", ".h5", ".hdf5")

ModelChoice = str | Callable[[int, int], keras.Model]


def build_model(
    classes: int,
    size: int,
    name: ModelChoice = "densenet121",
    weights: PathLike | None = "imagenet",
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
        model = _wrap_own_model(name, image, classes)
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


def backbone(name: str, weights: PathLike | None) -> keras.Model:
    """Returns a network without its pooling and its last layer, for a model of your own.

    It takes `(224, 224, 3)` floats that are normalised as for ImageNet. `name` is "resnet18",
    "resnet50" or "densenet121". `weights` is a Hugging Face name, a PyTorch or safetensors file, or
    None. The errors are those of `build_model`.
    """
    check_choice("name", name, [*_RESNETS, "densenet121"])
    network = _densenet(False) if name == "densenet121" else _resnet(name, _SIDE)
    if weights is not None:
        torch_weights.load(network, str(weights))
    return network


def is_own(name: ModelChoice) -> bool:
    return callable(name) or ":" in str(name)


def has_backbone(name: ModelChoice) -> bool:
    return name != "small" and not is_own(name)


def _built_in(name: str, image: Any, classes: int, pretrained: bool) -> keras.Model:
    grey = layers.Rescaling(1 / 255)(image)
    if name == "small":
        pooled = layers.Flatten()(layers.Identity(name=FEATURES)(_small(grey, image.shape[1])))
    else:
        colour = _as_imagenet(grey)
        if name == "densenet121":
            network = _densenet(pretrained)
        else:
            network = _resnet(name, _SIDE)
        pooled = layers.GlobalAveragePooling2D()(layers.Identity(name=FEATURES)(network(colour)))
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
    mean = [0.485, 0.456, 0.406]
    deviation = [0.229, 0.224, 0.225]
    return layers.Normalization(mean=mean, variance=[of_channel**2 for of_channel in deviation])(x)


def _densenet(pretrained: bool) -> keras.Model:
    weights = "imagenet" if pretrained else None
    shape = (_SIDE, _SIDE, 3)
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


def _load_keras_weights(model: keras.Model, name: ModelChoice, path: str) -> None:
    try:
        with handles.local_copy(path) as copy:
            if path.endswith(".keras"):  # all but the last layer, since the classes may differ
                theirs = keras.saving.load_model(copy, compile=False).get_weights()[:-2]
                model.set_weights(theirs + model.get_weights()[-2:])
            elif is_own(name):
                _own_model_inside(model).load_weights(copy)
            else:
                (model.get_layer(name) if has_backbone(name) else model).load_weights(copy)
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UsageError(f"--weights {path} can't be loaded into this model: {reason}") from error


OWN_MODEL = "chexnet_own"


def _wrap_own_model(given: Any, image: Any, classes: int) -> keras.Model:
    """Builds and checks the user's model, and feeds it `image` as floats from 0 to 255."""
    size = image.shape[1]
    model = (given if callable(given) else _function_in_file(given))(classes, size)
    if not isinstance(model, keras.Model):
        raise UsageError(f"The model's function must return a Keras model, not {model!r:.100}.")
    try:
        output = model(keras.ops.cast(image, "float32"))
    except ValueError as error:
        raise UsageError(f"The model must take ({size}, {size}, 1) images. {error}") from error
    if getattr(output, "shape", None) != (None, classes):
        raise UsageError(f"The model must give {classes} probabilities for each image: {output}")
    last = model.layers[-1] if model.layers else None
    activation = getattr(getattr(last, "activation", None), "__name__", "sigmoid")
    if activation != "sigmoid" or isinstance(last, keras.layers.Softmax):
        raise UsageError("The model must end in a sigmoid, since each class is a yes or a no.")
    if output.dtype != "float32":
        output = keras.ops.cast(output, "float32")
    return keras.Model(image, output, name=OWN_MODEL)


def _own_model_inside(model: keras.Model) -> keras.Model:
    """The user's model inside one that `_wrap_own_model` returned."""
    return next(layer for layer in model.layers if isinstance(layer, keras.Model))


def _function_in_file(given: str) -> Callable[..., Any]:
    path, _, name = given.rpartition(":")
    if not folders.is_file(path):
        raise UsageError(f"--model takes FILE.py:FUNCTION, and there is no file {path}.")
    folder = os.path.dirname(os.path.abspath(path))
    sys.path.insert(0, folder)  # as for a script
    try:
        function = runpy.run_path(path, run_name="tfpipe_own_model").get(name)
    finally:
        sys.path.remove(folder)
    if not callable(function):
        raise UsageError(f"{path} has no function {name!r}.")
    return function


# The blocks of each stage, and each block's convolutions as (size, multiple of the stage's width).
_RESNETS = {
    "resnet18": ((2, 2, 2, 2), ((3, 1), (3, 1))),
    "resnet50": ((3, 4, 6, 3), ((1, 1), (3, 1), (1, 4))),
}


def _resnet(name: str, side: int) -> keras.Model:
    """The backbone: the ResNet without its pooling and its last layer."""
    stages, convolutions = _RESNETS[name]
    image = keras.Input((side, side, 3))
    x = layers.ReLU()(_conv_and_norm(image, 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            x = _resnet_block(x, convolutions, 64 << stage, stride, f"layer{stage + 1}.{block}")
    return keras.Model(image, x, name=name)


def _resnet_block(
    x: Any, convolutions: tuple[tuple[int, int], ...], width: int, stride: int, name: str
) -> Any:
    strided = [size for size, _ in convolutions].index(3)
    y = x
    for number, (size, multiple) in enumerate(convolutions):
        names = f"{name}.conv{number + 1}", f"{name}.bn{number + 1}"
        if number:
            y = layers.ReLU()(y)
        y = _conv_and_norm(y, width * multiple, size, stride if number == strided else 1, *names)
    if x.shape != y.shape:
        x = _conv_and_norm(
            x, y.shape[-1], 1, stride, f"{name}.downsample.0", f"{name}.downsample.1"
        )
    return layers.ReLU()(layers.Add()([x, y]))


def _conv_and_norm(x: Any, filters: int, size: int, stride: int, conv: str, norm: str) -> Any:
    # With a stride, Keras's "same" pads one side only.
    if stride > 1 and size > 1:
        x = layers.ZeroPadding2D(size // 2)(x)
    padding = "valid" if stride > 1 else "same"
    options = {"use_bias": False, "kernel_initializer": "he_normal", "name": conv}
    x = layers.Conv2D(filters, size, stride, padding, **options)(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm)(x)


def masked_loss(label: Any, probability: Any) -> Any:
    """A Keras loss: each image's mean binary cross-entropy over the classes.

    Both arguments are `(rows, classes)`, and the result is `(rows,)`. An ignored label, which is
    NaN or -1, adds 0 to the sum, which is still divided by the number of classes.
    """
    return _loss(label, probability, 1.0, 1.0)


def balanced_loss(positives: Sequence[int], count: Any) -> Callable[[Any, Any], Any]:
    """`masked_loss`, in which a class's positives weigh, together, as much as its negatives.

    `count` is the number of labels that aren't ignored: one for each class, or one for all.
    """
    count = np.maximum(count, 2)
    share = np.clip(np.array(positives) / count, 1 / count, 1 - 1 / count).astype(np.float32)
    return lambda label, probability: _loss(label, probability, 1 - share, share)


def _loss(label: Any, probability: Any, positive: Any, negative: Any) -> Any:
    known = label >= 0
    label = keras.ops.where(known, label, 0.0)
    weight = keras.ops.where(known, label * positive + (1 - label) * negative, 0.0)
    return keras.ops.mean(weight * keras.ops.binary_crossentropy(label, probability), axis=-1)
