"""Copies batches to the device, and small results back.

On a GPU, a thread makes each copy, so that the loop never waits for one.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.feed import filler, in_use
from tfpipe.feed.origin import origin_of
from tfpipe.parallel import threaded, threads
from tfpipe.training import devices, job

Batches = Generator[tuple[Any, int], None, None]  # each with its number of real rows

_AHEAD = 2  # batches


def spec_for(model: keras.Model, data: tf.data.Dataset) -> Any:
    """The `element_spec` of what `real_batches` yields."""
    return data.element_spec[:2] if filler.can_drop_weights(model, data) else data.element_spec


def real_batches(model: keras.Model, batches: Iterator[Any], data: object = None) -> Batches:
    """The batches without their filler, on the model's device.

    `data` is the dataset that they come from. Without it, nothing is read ahead.
    """
    origin = in_use.origin() if data is None else origin_of(data)
    whole, unweighted = filler.stays(model, origin), filler.can_drop_weights(model, data)
    device = devices.current()

    def prepare(batch: Any) -> tuple[Any, int]:
        cut, real = filler.cut(batch, origin)
        batch = batch if whole else cut
        return batch[:2] if unweighted else batch, real

    def fetch(_: object) -> tuple[Any, int] | None:
        for batch, real in map(prepare, batches):
            with tf.device(device):
                return tf.nest.map_structure(_copied, batch), real
        return None

    if device == job.CPU or data is None or (origin and not origin.background):
        yield from map(prepare, batches)
        return
    fetched: Any = threaded(fetch, itertools.repeat(None), 1, depth=_AHEAD + 1, name="prefetch")
    with closing(fetched):
        yield from itertools.takewhile(bool, fetched)


def _copied(field: Any) -> Any:
    numeric = isinstance(field, tf.Tensor) and field.dtype not in (tf.string, tf.variant)
    return tf.identity(field) if numeric else field


def later(tensor: tf.Tensor) -> Callable[[], np.ndarray]:
    """A function that gives the tensor's value, and waits only if that isn't computed yet."""
    return tensor.numpy if devices.current() == job.CPU else _reader().submit(tensor.numpy).result


@functools.cache
def _reader() -> Executor:
    return threads(1, "results")
