"""A cheaper `next` for Python loops over a dataset.

For each batch, TensorFlow's `next` converts the types and shapes and walks the structure again.
That takes longer than the runtime needs to deliver a small batch.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, iterator_ops
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_dataset_ops


def quick(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The same dataset with the cheaper `next`. Tracing and derived datasets are unaffected."""
    specs = tf.nest.flatten(dataset.element_spec)
    plain = all(type(spec) is tf.TensorSpec and spec.shape.rank is not None for spec in specs)
    return _Dataset(dataset, dataset._variant_tensor) if plain else dataset


class _Dataset(dataset_ops.UnaryUnchangedStructureDataset):
    def __iter__(self) -> Iterator[Any]:
        if not tf.executing_eagerly():
            return super().__iter__()
        with tf.device(self._variant_tensor.device):
            iterator = _Iterator(self)
        specs, pack = tf.nest.flatten(self.element_spec), _packer(self.element_spec)
        types = [spec.dtype.as_datatype_enum for spec in specs]
        shapes = [spec.shape.as_list() for spec in specs]
        iterator.take = lambda handle: pack(
            gen_dataset_ops.iterator_get_next(handle, types, shapes)
        )
        return iterator


class _Iterator(iterator_ops.OwnedIterator):
    take: Callable[[tf.Tensor], Any]

    def __next__(self) -> Any:
        # In the asynchronous mode, the end of the data would be reported too late.
        if not tf.executing_eagerly() or context.is_async():
            return super().__next__()
        try:
            return self.take(self._iterator_resource)
        except tf.errors.OutOfRangeError:
            raise StopIteration from None


def _packer(spec: Any) -> Callable[[list[tf.Tensor]], Any]:
    """Gives flat tensors the structure of `spec`."""

    def of(places: Any) -> Callable[[list[tf.Tensor]], Any]:
        if type(places) is dict:
            named = {name: of(part) for name, part in places.items()}
            return lambda flat: {name: part(flat) for name, part in named.items()}
        if type(places) is tuple:
            parts = list(map(of, places))
            return lambda flat: tuple([part(flat) for part in parts])
        if isinstance(places, int):
            return operator.itemgetter(places)
        return lambda flat: tf.nest.map_structure(flat.__getitem__, places)

    return of(tf.nest.pack_sequence_as(spec, list(range(len(tf.nest.flatten(spec))))))
