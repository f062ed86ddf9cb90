"""The classic tf.data recipe for TFRecords: no index, and so no exact epochs."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.arguments import check_int
from tfpipe.core.blocks import as_rows
from tfpipe.core.pipeline import check_divides
from tfpipe.distributed.world import World, current_world
from tfpipe.errors import DataError, UsageError, marked_for_graph
from tfpipe.feed.bridge import no_autograph
from tfpipe.feed.origin import Origin
from tfpipe.parallel import threaded_map
from tfpipe.records import framing, specs
from tfpipe.records.features import ParseOption
from tfpipe.records.files import ShardPatterns, dali_indexes, list_shards, listed_twice, patterns_of
from tfpipe.records.parse import parse_spec, takes_seed
from tfpipe.storage import identity
from tfpipe.storage.files import is_remote, missing_shards

_END = bytes.fromhex("8e1f0c6b52d94a77b3a05de1c49f2768")  # a sentinel after a file's last record


def interleave_records(
    files: ShardPatterns,
    parse: ParseOption = None,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    world: World | None = None,
    epochs: int | None = None,
    shuffle_buffer: int = 1024,
    parallel_reads: int = 8,
) -> tf.data.Dataset:
    """Returns this rank's batches as a plain dataset, made by the classic tf.data recipe.

    It needs no index, and reads any path that TensorFlow can. But ranks get different files, so
    unequal files give them unequal work, and a run can't resume. Batches have no `index` or
    `valid`. Prefer `from_records` wherever that can read the files.

    - `files`, `parse`: As in `from_records`, except that `parse` can't be "auto".
    - `epochs`: The number of passes over this rank's records. None repeats for ever.
    - `shuffle_buffer`: The number of records that are kept in memory to be shuffled.
    - `parallel_reads`: The number of files that are read at once.

    It raises `UsageError` for wrong arguments, and `DataError` for files that are missing or
    unreadable. A damaged record raises a TensorFlow error that names its file.
    """
    if not (parse is None or callable(parse) or isinstance(parse, Mapping)):
        raise UsageError(
            f"parse must be a feature spec, a function or None, not {parse!r}. For 'auto', use "
            "from_records."
        )
    world = world or current_world()
    check_int("global_batch_size", global_batch_size)
    check_int("shuffle_buffer", shuffle_buffer)
    check_int("parallel_reads", parallel_reads)
    if epochs is not None:
        check_int("epochs", epochs)
    check_divides(global_batch_size, world)
    batch_size = global_batch_size // world.size

    names = _listed(files)
    facts = {"files": f"{len(names)} ({identity.digest([*map(os.path.basename, names)])[:12]})"}
    shard_files = len(names) >= world.size
    if shard_files:
        names = names[world.rank :: world.size]
    compressions = list(threaded_map(_compression, names, parallel_reads, name="records"))

    numpy_spec = None
    if isinstance(parse, Mapping) and specs.is_for_numpy(parse):
        numpy_spec = specs.NumpySpec.of(parse)

    def read(number: tf.Tensor, name: tf.Tensor, compression: tf.Tensor) -> tf.data.Dataset:
        records = _named_records(name, compression, with_places=numpy_spec is not None)
        if shard_files:
            return records
        return records.shard(world.size, (world.rank + number) % world.size)

    numbers = tf.range(len(names), dtype=tf.int64)
    data = tf.data.Dataset.from_tensor_slices((numbers, names, compressions))
    if shuffle:
        data = data.shuffle(len(names), seed=seed)
    cycle = min(parallel_reads, len(names)) if shuffle else 1
    data = data.interleave(no_autograph(read), cycle, num_parallel_calls=cycle, deterministic=True)
    data = data.prefetch(batch_size)
    if shuffle:
        # Before repeat, so that one pass ends before the next begins.
        data = data.shuffle(shuffle_buffer, seed=seed * world.size + world.rank)
    data = data.repeat(epochs)
    if epochs is None:  # an empty share would end at once, and leave the other ranks waiting
        message = f"Rank {world.rank} has no records in {names[:5]}."
        data = data.concatenate(_failure(message, data.element_spec))
    if takes_seed(parse):
        seeds = tf.data.Dataset.random(seed * world.size + world.rank).batch(2)
        data = tf.data.Dataset.zip(data, seeds)
    if callable(parse):
        data = data.map(parse, num_parallel_calls=tf.data.AUTOTUNE)  # tf.data fuses it with batch
    data = data.batch(batch_size, drop_remainder=epochs is None)
    if numpy_spec:
        parse_batch = no_autograph(lambda *batch: _parsed_in_numpy(numpy_spec, *batch))
        data = data.map(parse_batch, num_parallel_calls=tf.data.AUTOTUNE)
    elif isinstance(parse, Mapping):
        data = data.map(
            no_autograph(lambda r: parse_spec(r, parse)), num_parallel_calls=tf.data.AUTOTUNE
        )
    elif parse is None:
        data = data.map(no_autograph(lambda records: {"record": records}))
    data = data.prefetch(tf.data.AUTOTUNE)
    origin = Origin(world.rank, world.size, facts, planned=False)
    return origin.attach(data) if world.size > 1 else data


def _listed(files: ShardPatterns) -> list[str]:
    patterns = patterns_of(files)
    if not any(map(is_remote, patterns)):
        return [file.name for file in list_shards(patterns)]
    names = [name for p in patterns for name in (_remote(p) if is_remote(p) else _listed(p))]
    problem = next(listed_twice(names), None)
    if problem:
        raise DataError(problem)
    indexes = dali_indexes(names)
    return [name for name in names if name not in indexes]


def _remote(pattern: str) -> list[str]:
    try:
        names = sorted(tf.io.gfile.glob(pattern))
    except tf.errors.UnimplementedError:
        raise DataError(
            f"This TensorFlow can't read {pattern}. Use from_records, which reads s3://, gs:// "
            "and az:// after pip install 'tfpipe[buckets]', or copy the shards here."
        ) from None
    except tf.errors.OpError as error:
        raise DataError(f"TensorFlow can't list {pattern}: {error.message}") from error
    if not names:
        raise DataError(f"No file matches {pattern}. Check it.")
    problems = missing_shards(names, pattern)
    if problems:
        raise DataError(problems[0])
    return names


def _failure(message: str, spec: Any) -> tf.data.Dataset:
    """A dataset that fails with `message` when it is read."""

    def fail(text: tf.Tensor) -> Any:
        with tf.control_dependencies([tf.raw_ops.Assert(condition=text == "", data=[text])]):
            return tf.experimental.Optional.empty(spec).get_value()

    return tf.data.Dataset.from_tensors(f"{message} Leave out empty files.").map(no_autograph(fail))


def _compression(name: str) -> str:
    try:
        with tf.io.gfile.GFile(name, "rb") as file:
            return framing.compression_of(file.read(framing.HEADER.size), name)
    except tf.errors.OpError as error:
        raise DataError(f"TensorFlow can't read {name}: {error.message}") from error


def _named_records(name: tf.Tensor, compression: tf.Tensor, with_places: bool) -> tf.data.Dataset:
    """A file's records. A bad one raises an error that, unlike TensorFlow's, names the file.

    `with_places`, each comes after the file's name and its own number.
    """

    def intact(arrived: tf.Tensor, numbered: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        number, record = numbered
        message = tf.strings.join([name, " is truncated, damaged or unreadable at record"])
        check = tf.raw_ops.Assert(condition=arrived == number, data=[message, arrived])
        with tf.control_dependencies([check]):
            return tf.not_equal(record, _END)

    records = tf.data.TFRecordDataset(name, compression)
    records = records.concatenate(tf.data.Dataset.from_tensors(_END))
    # A failed read uses up a number, and the gap shows at the next element.
    records = records.enumerate().ignore_errors().enumerate().filter(no_autograph(intact))
    if with_places:
        return records.map(no_autograph(lambda _, numbered: (name, *numbered)))
    return records.map(no_autograph(lambda _, numbered: numbered[1]))


def _parsed_in_numpy(
    spec: specs.NumpySpec, names: tf.Tensor, numbers: tf.Tensor, records: tf.Tensor
) -> dict[str, tf.Tensor]:
    fields = spec.fields

    def parse(names: np.ndarray, numbers: np.ndarray, records: np.ndarray) -> list[np.ndarray]:
        def locate(row: int) -> str:
            return f"{os.fsdecode(names[row])}, record {numbers[row]}"

        try:
            block = spec.parse(records.tolist(), locate, np.array([len(records)]))
        except DataError as error:
            raise marked_for_graph(error) from None
        return [as_rows(block[name]) for name in fields]

    types = [tf.as_dtype(field.dtype) for field in fields.values()]
    tensors = tf.nest.flatten(tf.numpy_function(parse, [names, numbers, records], types))
    for tensor, field in zip(tensors, fields.values(), strict=True):
        tensor.set_shape([records.shape[0], *field.shape])
    return dict(zip(fields, tensors, strict=True))
