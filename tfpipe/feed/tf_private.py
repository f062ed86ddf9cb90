"""Every use of TensorFlow's private names. setup.cfg bounds the versions that it was tested on.

Most of them only save time. For each batch, TensorFlow's own `next` converts the types and shapes
and walks the structure again, which takes longer than the runtime needs to deliver a small batch.
"""

import ctypes
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, interleave_op, iterator_ops, map_op
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_dataset_ops, script_ops

_DERIVING = ("apply", "cache", "filter", "map", "prefetch", "repeat", "shuffle", "skip", "take")


def refuse_existing_iterators(error: Callable[[], Exception]) -> None:
    """From now on, only iterators that are made later give elements. The others raise `error`."""
    kind = iterator_ops.OwnedIterator
    later = weakref.WeakValueDictionary[int, Any]()
    start = kind.__init__

    def noted(iterator: Any, *args: Any, **kwargs: Any) -> None:
        later[id(iterator)] = iterator
        start(iterator, *args, **kwargs)

    def guarded(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(iterator: Any) -> Any:
            if id(iterator) not in later:
                # Never freed, since its destructor would wait for threads too.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(iterator))
                raise error()
            return method(iterator)

        return call

    kind.__init__ = noted
    kind._next_internal = guarded(kind._next_internal)
    _Iterator.__next__ = guarded(_Iterator.__next__)  # type: ignore[method-assign,assignment]


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The datasets that `dataset` was made from."""
    return dataset._inputs()


def map_function(dataset: tf.data.Dataset) -> Any:
    """The traced function of a dataset that `map` made, or else None."""
    is_map = isinstance(dataset, map_op._MapDataset | map_op._ParallelMapDataset)
    return dataset._map_func.function if is_map else None


def has_function(dataset: tf.data.Dataset) -> bool:
    """Whether a function makes its elements, as in `flat_map` and `scan`, but not in `filter`."""
    return hasattr(dataset, "_map_func") or hasattr(dataset, "_scan_func")


def python_function(node: Any) -> Any:
    """A wrapper of what a node of `tf.numpy_function` or `tf.py_function` calls, or else None."""
    if "token" not in node.attr:
        return None
    return script_ops._py_funcs._funcs.get(node.attr["token"].s.decode())


def map_inline(dataset: tf.data.Dataset, function: Callable[..., object]) -> tf.data.Dataset:
    """`map` for a few cheap operations. Handing them to a thread pool would cost 60 µs more."""
    as_written = tf.autograph.experimental.do_not_convert(function)
    return map_op._MapDataset(
        dataset, as_written, use_inter_op_parallelism=False, preserve_cardinality=True
    )


def interleave_just_ahead(
    dataset: tf.data.Dataset, function: Callable[..., tf.data.Dataset], threads: int
) -> tf.data.Dataset:
    """`interleave` of datasets with one element. The public one holds three times as many."""
    return interleave_op._ParallelInterleaveDataset(
        dataset,
        function,
        cycle_length=threads,
        block_length=1,
        num_parallel_calls=threads,
        buffer_output_elements=2,
        prefetch_input_elements=0,
        deterministic=True,
    )


def direct_call(traced: Any, *specs: Any) -> Callable[..., Any]:
    """Calls one trace without matching its arguments, which takes as long as a small step."""
    concrete = traced.get_concrete_function(*specs)
    captured = concrete.captured_inputs
    return lambda *arguments: concrete._call_flat(
        tf.nest.flatten(arguments, expand_composites=True), captured
    )


def array_view(tensor: tf.Tensor) -> np.ndarray:
    """The tensor's memory. `numpy()` would copy it."""
    return tensor._numpy()


def set_heartbeat_timeout(seconds: int) -> None:
    """How long a rank may be silent before TensorFlow's servers end the job."""
    context.context().configure_coordination_service(
        "standalone", "/job:worker/task:0", heartbeat_timeout_in_ms=1000 * seconds
    )


def with_fast_iterator(
    dataset: tf.data.Dataset, seen: Callable[[Any], Any] | None = None
) -> tf.data.Dataset:
    """The same dataset with the cheaper `next`. Tracing is unaffected.

    `seen` gets each element that a Python loop takes from it, or from a dataset that one of
    `_DERIVING` makes of it.
    """
    specs = tf.nest.flatten(dataset.element_spec)
    all_dense = all(type(spec) is tf.TensorSpec and spec.shape.rank is not None for spec in specs)
    if not all_dense:
        return dataset
    result = _Dataset(dataset, dataset._variant_tensor)
    result.seen = seen
    return result


class _Dataset(dataset_ops.UnaryUnchangedStructureDataset):
    seen: Callable[[Any], Any] | None

    def as_numpy_iterator(self) -> Iterator[Any]:
        if self.seen is None:
            return super().as_numpy_iterator()
        return _NumpyIterator(self)

    def __iter__(self) -> Iterator[Any]:
        if not tf.executing_eagerly():
            return super().__iter__()
        with tf.device(self._variant_tensor.device):
            iterator = _Iterator(self)
        specs = tf.nest.flatten(self.element_spec)
        pack = _packer(self.element_spec)
        types = [spec.dtype.as_datatype_enum for spec in specs]
        shapes = [spec.shape.as_list() for spec in specs]
        iterator.seen = self.seen
        iterator.take = lambda handle: pack(
            gen_dataset_ops.iterator_get_next(handle, types, shapes)
        )
        return iterator


def _deriving(name: str) -> Callable[..., tf.data.Dataset]:
    def method(dataset: _Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        derived = getattr(tf.data.Dataset, name)(dataset, *args, **kwargs)
        if dataset.seen is None:
            return derived
        return with_fast_iterator(derived, dataset.seen)

    return method


for _name in _DERIVING:
    setattr(_Dataset, _name, _deriving(_name))


class _NumpyIterator(dataset_ops.NumpyIterator):
    def __init__(self, dataset: _Dataset) -> None:
        super().__init__(dataset)
        self.seen: Any = dataset.seen

    def __next__(self) -> Any:
        batch = super().__next__()
        self.seen(batch)
        return batch


class _Iterator(iterator_ops.OwnedIterator):
    take: Callable[[tf.Tensor], Any]
    seen: Callable[[Any], Any] | None

    def __next__(self) -> Any:
        # In the asynchronous mode, the end of the data would be reported too late.
        if not tf.executing_eagerly() or context.is_async():
            return super().__next__()
        try:
            batch = self.take(self._iterator_resource)
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        if self.seen:
            self.seen(batch)
        return batch


def _packer(spec: Any) -> Callable[[list[tf.Tensor]], Any]:
    """Gives flat tensors the structure of `spec`."""

    def packer_for(places: Any) -> Callable[[list[tf.Tensor]], Any]:
        if type(places) is dict:
            named = {name: packer_for(part) for name, part in places.items()}
            return lambda flat: {name: part(flat) for name, part in named.items()}
        if type(places) is tuple:
            parts = list(map(packer_for, places))
            return lambda flat: tuple([part(flat) for part in parts])
        if isinstance(places, int):
            return operator.itemgetter(places)
        return lambda flat: tf.nest.map_structure(flat.__getitem__, places)

    return packer_for(tf.nest.pack_sequence_as(spec, list(range(len(tf.nest.flatten(spec))))))
