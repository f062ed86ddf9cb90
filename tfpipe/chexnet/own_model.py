"""A user's own model: the function that builds it, and what it must be like."""

import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import keras

from tfpipe.errors import UsageError
from tfpipe.storage import folders
from tfpipe.training import keras_private

NAME = "chexnet_own"  # of the model around the user's
_TRAINING_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")


def probabilities(given: Any, image: Any, classes: int) -> Any:
    """Builds and checks the user's model, and applies it to `image`, floats from 0 to 255."""
    size = image.shape[1]
    model = (given if callable(given) else _function_in_file(given))(classes, size)
    if not isinstance(model, keras.Model):
        raise UsageError(f"The model's function must return a Keras model, not {model!r:.100}.")
    for layer in keras_private.all_layers(model):
        if getattr(layer, "compiled", False):
            keras_private.uncompile(layer)
    _end_in_float32(model)
    try:
        output = model(image)
    except ValueError as error:
        raise UsageError(f"The model must take ({size}, {size}, 1) images. {error}") from error
    if getattr(output, "shape", None) != (None, classes):
        raise UsageError(f"The model must give {classes} probabilities for each image: {output}")
    last = model.layers[-1] if model.layers else None
    activation = getattr(getattr(last, "activation", None), "__name__", "sigmoid")
    if activation != "sigmoid" or isinstance(last, keras.layers.Softmax):
        raise UsageError("The model must end in a sigmoid, since each class is a yes or a no.")
    if output.dtype != "float32":
        return keras.ops.cast(output, "float32")
    return output


def check_trainable(model: keras.Model) -> None:
    """`train` trains the model around the user's, which would skip these methods."""
    for method in _TRAINING_METHODS:
        if not keras_private.is_keras_own(getattr(model, method)):
            raise UsageError(
                f"The model has a {method} of its own, which train can't use. Train it with "
                "tfpipe.fit on the pipelines of chexnet.load."
            )


def title(given: Any) -> str:
    """The function's name, for a reader."""
    if isinstance(given, str):
        return given
    return getattr(given, "__qualname__", type(given).__name__)


def _end_in_float32(layer: keras.Layer) -> None:
    """In 16 bits, probabilities near 1 would round to it."""
    while getattr(layer, "layers", None):
        layer = layer.layers[-1]
    if getattr(layer, "activation", None) is keras.activations.sigmoid:
        layer.dtype_policy = "float32"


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
