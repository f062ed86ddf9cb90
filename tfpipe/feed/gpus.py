"""Keeps TensorFlow's work on the input from taking the GPU's memory from another framework."""

import sys
from contextlib import suppress
from typing import Any


def take_only_what_is_used() -> None:
    """By default, TensorFlow reserves nearly all of a GPU's memory with its first operation."""
    tf: Any = sys.modules.get("tensorflow")
    with suppress(RuntimeError, ValueError):  # it has started, or the user has set a limit
        for gpu in tf.config.get_visible_devices("GPU") if tf else ():
            tf.config.experimental.set_memory_growth(gpu, True)


def hide_from_tensorflow() -> None:
    """For a program that trains with another framework."""
    import tensorflow as tf

    with suppress(RuntimeError):  # it has started, and its settings are fixed
        tf.config.set_visible_devices([], "GPU")
