"""From Python generators to `tf.data.Dataset`s, at little cost per batch."""

import atexit
import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from tfpipe.errors import DataError, marked_for_graph
from tfpipe.feed import tf_private
from tfpipe.feed.tf_private import map_inline
from tfpipe.memory import aligned_empty
from tfpipe.parallel import fork_error

B = TypeVar("B")


Element = dict[str, np.ndarray]
# For each field: some steps' arrays, flat and end to end, and each step's shape.
FlatSteps = dict[str, tuple[np.ndarray, np.ndarray]]


class BlockIterator(Protocol):
    """Like a generator of tuples, but it may go on after an error."""

    def __next__(self) -> tuple[Any, ...]: ...

    def close(self) -> None: ...


_tokens = itertools.count()
_open_iterators: dict[int, tuple[BlockIterator, threading.Lock]] = {}
_inherited: list[object] = []  # kept, since closing them would wait for those threads
_exiting = threading.Event()


def from_blocks(
    start: Callable[[], BlockIterator],
    as_element: Callable[..., Element],
    spec: dict[str, tf.TensorSpec],
) -> tf.data.Dataset:
    """A dataset with the element `as_element(*block)` for each block.

    Each iterator calls `start`, and closes the result.

    `Dataset.from_generator` is of no use here: it is slow per element, and it retunes malloc for
    the whole process, after which every large batch costs page faults.
    """
    names = list(spec)
    types = [tf.bool, *(s.dtype for s in spec.values())]
    ended = [np.array(b"" if t == tf.string else 0, t.as_numpy_dtype) for t in types]

    def begin() -> np.ndarray:
        token = aligned_empty((), np.int64)
        number = next(_tokens)
        token[()] = number
        _open_iterators[number] = start(), threading.Lock()
        # TensorFlow holds this array for as long as the iterator lives, and then frees it.
        weakref.finalize(token, _close, number).atexit = False
        return token

    def pull(token: np.int64) -> list[np.ndarray]:
        blocks, lock = _open_iterators[int(token)]
        try:
            with lock:
                if _exiting.is_set():
                    return ended
                arrays = as_element(*next(blocks))
        except StopIteration:
            return ended
        except DataError as error:
            raise marked_for_graph(error) from None
        return [np.array(True), *(arrays[name] for name in names)]

    def elements(token: tf.Tensor) -> tf.data.Dataset:
        def step(token: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            more, *tensors = tf.numpy_function(pull, [token], types)
            for tensor, wanted in zip(tensors, spec.values(), strict=True):
                tensor.set_shape(wanted.shape)
            return tf.reshape(more, []), dict(zip(names, tensors, strict=True))

        pulls = tf.data.Dataset.from_tensors(token).repeat().map(no_autograph(step))
        pulls = pulls.take_while(no_autograph(lambda more, _: more))
        return pulls.map(no_autograph(lambda _, batch: batch))

    tokens = tf.data.Dataset.range(1).map(
        no_autograph(lambda _: tf.numpy_function(begin, [], tf.int64))
    )
    return tokens.flat_map(no_autograph(elements))


def from_flat_steps(
    start: Callable[[], BlockIterator],
    as_steps: Callable[..., FlatSteps],
    spec: dict[str, tf.TensorSpec],
    prefetch: bool,
) -> tf.data.Dataset:
    """A dataset with an element for each step, whose shapes differ. It transfers whole blocks."""
    fixed = {name: s.shape.as_list() for name, s in spec.items() if s.shape.is_fully_defined()}
    varying = [name for name in spec if name not in fixed]
    block_spec = {}
    for name, shape in fixed.items():
        block_spec[f"fixed {name}"] = tf.TensorSpec([None, *shape], spec[name].dtype)
    for name in varying:
        block_spec[f"values {name}"] = tf.TensorSpec([None], spec[name].dtype)
        block_spec[f"start {name}"] = tf.TensorSpec([None, 1], tf.int64)
        block_spec[f"size {name}"] = tf.TensorSpec([None, 1], tf.int64)
        block_spec[f"shape {name}"] = tf.TensorSpec([None, spec[name].shape.rank], tf.int64)

    def pack(*block: Any) -> Element:
        arrays = {}
        for name, (values, shapes) in as_steps(*block).items():
            if name in fixed:
                arrays[f"fixed {name}"] = values.reshape(len(shapes), *fixed[name])
            elif name in spec:
                sizes = shapes.prod(axis=1, keepdims=True)
                arrays[f"values {name}"] = values
                arrays[f"start {name}"] = np.cumsum(sizes, axis=0) - sizes
                arrays[f"size {name}"] = sizes
                arrays[f"shape {name}"] = shapes
        return arrays

    def unpack(block: dict[str, tf.Tensor]) -> tf.data.Dataset:
        values = {name: block.pop(f"values {name}") for name in varying}

        def element(step: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            fields = {name: step[f"fixed {name}"] for name in fixed}
            for name in varying:
                flat = tf.slice(values[name], step[f"start {name}"], step[f"size {name}"])
                shaped = tf.reshape(flat, step[f"shape {name}"])
                fields[name] = tf.ensure_shape(shaped, spec[name].shape)
            return fields

        return map_inline(tf.data.Dataset.from_tensor_slices(block), element)

    blocks = from_blocks(start, pack, block_spec)
    if prefetch:
        blocks = blocks.prefetch(1)
    return blocks.flat_map(no_autograph(unpack))


def no_autograph(function: Callable[..., B]) -> Callable[..., B]:
    """Skips AutoGraph, whose source rewriting takes longer than the rest of start-up."""
    return tf.autograph.experimental.do_not_convert(function)


def with_autograph(function: Callable[..., B], *arguments: object) -> B:
    """Calls a user's function, which may branch on tensors, from code that skips AutoGraph."""
    return _converted_call()(function, arguments)


def _call(function: Callable[..., B], arguments: tuple[object, ...]) -> B:
    return function(*arguments)


@functools.cache
def _converted_call() -> Callable[..., Any]:
    return tf.autograph.to_graph(_call)


def _disown() -> None:
    """A forked child has none of the threads that its parent's iterators wait for."""
    if _open_iterators:
        _inherited.append(_open_iterators.copy())
        _open_iterators.clear()
        tf_private.refuse_existing_iterators(fork_error)


os.register_at_fork(after_in_child=_disown)


def _close(token: int) -> None:
    if token not in _open_iterators:
        return
    blocks, lock = _open_iterators[token]
    with lock:
        blocks.close()
    del _open_iterators[token]


@atexit.register
def _close_all() -> None:
    """Closes every generator. If a TensorFlow thread calls Python during its exit, that hangs."""
    _exiting.set()
    for blocks, lock in list(_open_iterators.values()):
        with lock:
            blocks.close()
    if _open_iterators:
        time.sleep(0.1)  # let calls from TensorFlow that are under way return
