"""A user's own Keras model, from a function of the class count and the image size."""

import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import keras

from tfpipe.errors import UsageError
from tfpipe.storage import folders

NAME = "chexnet_own"


def wrapped(given: Any, image: Any, classes: int) -> keras.Model:
    """Builds and checks the user's model, and feeds it `image` as floats from 0 to 255."""
    size = image.shape[1]
    model = (given if callable(given) else _function(given))(classes, size)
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
    output = output if output.dtype == "float32" else keras.ops.cast(output, "float32")
    return keras.Model(image, output, name=NAME)


def inside(model: keras.Model) -> keras.Model:
    """The user's model inside one that `wrapped` returned."""
    return next(layer for layer in model.layers if isinstance(layer, keras.Model))


def _function(given: str) -> Callable[..., Any]:
    path, _, name = given.rpartition(":")
    if not folders.is_file(path):
        raise UsageError(f"--model takes FILE.py:FUNCTION, and there is no file {path}.")
    sys.path.insert(0, folder := os.path.dirname(os.path.abspath(path)))  # as for a script
    try:
        function = runpy.run_path(path, run_name="tfpipe_own_model").get(name)
    finally:
        sys.path.remove(folder)
    if not callable(function):
        raise UsageError(f"{path} has no function {name!r}.")
    return function
