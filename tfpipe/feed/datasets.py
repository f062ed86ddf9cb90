"""The operations that make a dataset of batches ready for Keras or a Python loop."""

from collections.abc import Generator
from typing import Any

import tensorflow as tf

from tfpipe.distributed.world import allowed_cores
from tfpipe.errors import data_errors
from tfpipe.feed import tf_private
from tfpipe.feed.bridge import no_autograph
from tfpipe.feed.origin import Origin, origin_of
from tfpipe.feed.tf_private import map_inline

Tensors = dict[str, Any]


def for_the_user(batches: tf.data.Dataset, origin: Origin) -> tf.data.Dataset:
    """The last operations on a pipeline's dataset: a prefetch, the options, and its origin."""
    options = without_autotuning()
    options.deterministic = True
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # A read that waits for the disk must not hold one of the model's threads.
    options.threading.private_threadpool_size = thread_count() + 1
    if origin.background:
        batches = batches.prefetch(2)
    else:  # some default optimizations add a prefetch
        options.experimental_optimization.apply_default_optimizations = False
    batches = batches.with_options(options)
    batches = tf_private.with_fast_iterator(batches, origin.note if origin.supervised else None)
    return origin.attach(batches)


def thread_count() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or len(allowed_cores())


def without_autotuning() -> tf.data.Options:
    """Turns autotuning off. Closing an iterator would wait for the autotuner's growing sleep."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return options


def with_length(dataset: tf.data.Dataset, length: int | None) -> tf.data.Dataset:
    """The same elements, with that cardinality. None stands for no end.

    `assert_cardinality` would fail at every `next` once `ignore_errors` has left an element out.
    """
    nothing = dataset.take(0).filter(no_autograph(lambda *_: False))
    endless = dataset.concatenate(nothing.repeat())  # as far as TensorFlow can tell
    return endless if length is None else endless.take(length)


def as_numpy(dataset: tf.data.Dataset) -> Generator[Any, None, None]:
    """Unlike those of `as_numpy_iterator`, the arrays are writable, as PyTorch wants them."""

    def array(value: Any) -> Any:
        if isinstance(value, tf.SparseTensor):
            with tf.device("/CPU:0"):
                value = tf.sparse.to_dense(value)
        return value.numpy()

    origin = origin_of(dataset)
    with data_errors():
        with tf.device("/CPU:0"):
            batches = iter(dataset)
        for batch in batches:
            arrays = tf.nest.map_structure(array, batch)
            if origin and origin.supervised:
                origin.note(arrays)
            yield arrays


def unbatch_as_views(blocks: tf.data.Dataset) -> tf.data.Dataset:
    """Splits blocks into steps that share their memory. `unbatch` would copy each step."""

    def steps_of(block: Tensors) -> tf.data.Dataset:
        steps = tf.data.Dataset.range(tf.shape(block["index"], tf.int64)[0])
        return map_inline(steps, lambda step: {name: block[name][step] for name in block})

    return blocks.flat_map(no_autograph(steps_of))


def with_weightless_filler(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Sets the `sample_weight` of filler rows to 0, if there is such a field of numbers."""
    spec = batches.element_spec.get("sample_weight")
    if not (isinstance(spec, tf.TensorSpec) and spec.shape.rank and spec.dtype != tf.string):
        return batches

    def zeroed(batch: Tensors) -> Tensors:
        weight = batch["sample_weight"]
        valid = batch["valid"][(..., *[None] * (weight.shape.rank - 1))]
        return {**batch, "sample_weight": tf.where(valid, weight, tf.zeros((), weight.dtype))}

    return map_inline(batches, zeroed)
