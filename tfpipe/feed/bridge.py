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

from tfpipe.blocks import Arrays, Block, aligned_empty, as_ragged, as_rows
from tfpipe.errors import DataError, for_graph
from tfpipe.feed import tf_private
from tfpipe.feed.tf_private import map_inline
from tfpipe.parallel import forked
from tfpipe.plan import Rows

B = TypeVar("B")


class Blocks(Protocol):
    """Like a generator, but it may go on after an error."""

    def __next__(self) -> tuple[Rows, Block]: ...

    def close(self) -> None: ...


_tokens = itertools.count()
_open: dict[int, tuple[Blocks, threading.Lock]] = {}
_inherited: list[object] = []  # kept, since closing them would wait for those threads
_exiting = threading.Event()


def feed(
    start: Callable[[], Blocks],
    as_element: Callable[[Rows, Block], Arrays],
    spec: dict[str, tf.TensorSpec],
) -> tf.data.Dataset:
    """A dataset with an element for each block. Each iterator calls `start`, and closes the result.

    `Dataset.from_generator` is of no use here: it is slow per element, and it retunes malloc for
    the whole process, after which every large batch costs page faults.
    """
    names = list(spec)
    types = [tf.bool, *(s.dtype for s in spec.values())]
    ended = [np.array(b"" if t == tf.string else 0, t.as_numpy_dtype) for t in types]

    def begin() -> np.ndarray:
        token = aligned_empty((), np.int64)
        token[()] = number = next(_tokens)
        _open[number] = start(), threading.Lock()
        # TensorFlow holds this array for as long as the iterator lives, and then frees it.
        weakref.finalize(token, _close, number).atexit = False
        return token

    def pull(token: np.int64) -> list[np.ndarray]:
        generator, lock = _open[int(token)]
        try:
            with lock:
                if _exiting.is_set():
                    return ended
                arrays = as_element(*next(generator))
        except StopIteration:
            return ended
        except DataError as error:
            raise for_graph(error) from None
        return [np.array(True), *(arrays[name] for name in names)]

    def elements(token: tf.Tensor) -> tf.data.Dataset:
        def step(token: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            more, *tensors = tf.numpy_function(pull, [token], types)
            for tensor, wanted in zip(tensors, spec.values(), strict=True):
                tensor.set_shape(wanted.shape)
            return tf.reshape(more, []), dict(zip(names, tensors, strict=True))

        pulls = tf.data.Dataset.from_tensors(token).repeat().map(plain(step))
        return pulls.take_while(plain(lambda more, _: more)).map(plain(lambda _, batch: batch))

    tokens = tf.data.Dataset.range(1).map(plain(lambda _: tf.numpy_function(begin, [], tf.int64)))
    return tokens.flat_map(plain(elements))


def feed_steps(
    start: Callable[[], Blocks], spec: dict[str, tf.TensorSpec], prefetch: bool
) -> tf.data.Dataset:
    """Like `feed`, for blocks of steps whose shapes differ. One call transfers a whole block."""
    fixed = {name: s.shape.as_list() for name, s in spec.items() if s.shape.is_fully_defined()}
    varying = [name for name in spec if name not in fixed]
    packed = {
        f"fixed {name}": tf.TensorSpec([None, *fixed[name]], spec[name].dtype) for name in fixed
    }
    for name in varying:
        packed[f"values {name}"] = tf.TensorSpec([None], spec[name].dtype)
        for part, width in (("start", 1), ("size", 1), ("shape", spec[name].shape.rank)):
            packed[f"{part} {name}"] = tf.TensorSpec([None, width], tf.int64)

    def pack(rows: Rows, block: Block) -> Arrays:
        steps = len(rows.sizes)
        arrays = {f"fixed {k}": as_rows(block[k]).reshape(steps, *s) for k, s in fixed.items()}
        for name in varying:
            field = as_ragged(block[name], rows.sizes)
            sizes = field.shapes.prod(axis=1, keepdims=True)
            arrays[f"values {name}"] = field.values
            arrays[f"start {name}"] = np.cumsum(sizes, axis=0) - sizes
            arrays[f"size {name}"], arrays[f"shape {name}"] = sizes, field.shapes
        return arrays

    def unpack(block: dict[str, tf.Tensor]) -> tf.data.Dataset:
        values = {name: block.pop(f"values {name}") for name in varying}

        def element(at: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            fields = {name: at[f"fixed {name}"] for name in fixed}
            for name in varying:
                flat = tf.slice(values[name], at[f"start {name}"], at[f"size {name}"])
                shaped = tf.reshape(flat, at[f"shape {name}"])
                fields[name] = tf.ensure_shape(shaped, spec[name].shape)
            return fields

        return map_inline(tf.data.Dataset.from_tensor_slices(block), element)

    blocks = feed(start, pack, packed)
    return (blocks.prefetch(1) if prefetch else blocks).flat_map(plain(unpack))


def with_length(dataset: tf.data.Dataset, length: int | None) -> tf.data.Dataset:
    """The same elements, with that cardinality. None stands for no end.

    `assert_cardinality` would fail at every `next` once `ignore_errors` has left an element out.
    """
    nothing = dataset.take(0).filter(plain(lambda *_: False))
    endless = dataset.concatenate(nothing.repeat())  # as far as TensorFlow can tell
    return endless if length is None else endless.take(length)


def untuned() -> tf.data.Options:
    """Turns autotuning off. Closing an iterator would wait for the autotuner's growing sleep."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return options


def plain(function: Callable[..., B]) -> Callable[..., B]:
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
    if _open:
        _inherited.append(_open.copy())
        _open.clear()
        tf_private.refuse_existing_iterators(forked)


os.register_at_fork(after_in_child=_disown)


def _close(token: int) -> None:
    if token not in _open:
        return
    generator, lock = _open[token]
    with lock:
        generator.close()
    del _open[token]


@atexit.register
def _close_all() -> None:
    """Closes every generator. If a TensorFlow thread calls Python during its exit, that hangs."""
    _exiting.set()
    for generator, lock in list(_open.values()):
        with lock:
            generator.close()
    if _open:
        time.sleep(0.1)  # let calls from TensorFlow that are under way return
