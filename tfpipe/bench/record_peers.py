"""Other libraries' loaders for converted X-rays. Each gives endless batches."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe import World
from tfpipe.bench.peers import endless_loader, torch_on_one_thread
from tfpipe.errors import import_extra
from tfpipe.records.files import list_shards
from tfpipe.records.index import open_shards

SIZE = 256
DALI_SETTINGS = list(itertools.product((1, 2), (2, 4), (True, False)))  # threads, depth, mmap


def hand_tuned(
    shards: list[str], batch: int, cycle: int, autotuned: bool, buffer: int
) -> Iterable[Any]:
    """tf.data, with `cycle` files at once in any order, and a read buffer of that many KiB."""
    import tensorflow as tf

    auto = tf.data.AUTOTUNE
    spec = {
        "image/encoded": tf.io.FixedLenFeature((), tf.string),
        "label": tf.io.FixedLenFeature((14,), tf.float32),
    }

    def parse(records: tf.Tensor) -> dict[str, tf.Tensor]:
        fields = tf.io.parse_example(records, spec)
        pixels = tf.io.decode_raw(fields["image/encoded"], tf.uint8)
        return {"image": tf.reshape(pixels, (batch, SIZE, SIZE, 1)), "label": fields["label"]}

    def read(name: tf.Tensor) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(name, buffer_size=buffer * 1024)

    calls = auto if autotuned else cycle
    data = tf.data.Dataset.from_tensor_slices(shards).shuffle(len(shards)).repeat()
    data = data.interleave(read, cycle, num_parallel_calls=calls, deterministic=False)
    data = data.shuffle(1024).batch(batch, drop_remainder=True)
    return data.map(parse, num_parallel_calls=auto).prefetch(auto)


def hand_tuned_settings(*cycles: int) -> list[tuple[int, bool, int]]:
    return list(itertools.product(cycles, (False, True), (0, 256, 1024)))


def hand_tuned_name(cycle: int, autotuned: bool, buffer: int) -> str:
    calls = "AUTOTUNE" if autotuned else cycle
    return f"Hand-tuned tf.data ({cycle} files, {calls} calls, {buffer} KiB)"


class _Albumented:
    """Pixels from a memory map, with crop and rotation as one resampling."""

    def __init__(self, pixels: Path) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network
        library = import_extra("albumentations", "bench")
        import_extra("cv2", "bench").setNumThreads(0)  # as its manual advises for loaders
        affine = library.Affine(
            scale=(1, 1.14), keep_ratio=True, translate_percent=(-0.06, 0.06), rotate=(-10, 10), p=1
        )
        tones = library.RandomBrightnessContrast(0.1, 0.2, p=1)
        self.transform = library.Compose([library.HorizontalFlip(), affine, tones])
        self.images = np.asarray(np.load(pixels, "r"))

    def __len__(self) -> int:
        return 100 * len(self.images)  # so that no loader is timed across an epoch's end

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        return self.transform(image=self.images[number % len(self.images)])["image"], number


def albumentations(pixels: Path, batch: int) -> Iterable[Any]:
    torch_on_one_thread()
    return endless_loader(_Albumented(pixels), batch)


def dali_indexes(shards: list[str], work: Path) -> list[str]:
    """DALI's own format: each record's offset and size, on a line."""
    paths = [work / f"dali-{number}" for number in range(len(shards))]
    for path, shard in zip(paths, open_shards(list_shards(shards), World()), strict=True):
        sizes = shard.index.sizes.tolist()
        starts = itertools.accumulate(sizes, initial=0)
        path.write_text("".join(f"{start} {n}\n" for start, n in zip(starts, sizes, strict=False)))
    return list(map(str, paths))


def dali(
    shards: list[str],
    indexes: list[str],
    batch: int,
    threads: int,
    depth: int,
    mapped: bool,
    augment: bool = False,
) -> Iterable[Any]:
    """NVIDIA DALI on the CPU, to its own tensors. It shuffles in a buffer, and checks no CRC."""
    from nvidia.dali import fn, pipeline_def, tfrecord, types

    def graph() -> tuple[Any, Any]:
        features = {
            "image/encoded": tfrecord.FixedLenFeature([], tfrecord.string, ""),
            "label": tfrecord.FixedLenFeature([14], tfrecord.float32, 0.0),
        }
        fields: Any = fn.readers.tfrecord(
            path=shards,
            index_path=indexes,
            features=features,
            random_shuffle=True,
            initial_fill=1024,
            dont_use_mmap=not mapped,
            prefetch_queue_depth=depth // 2,
        )
        image = fn.reinterpret(fields["image/encoded"], shape=[SIZE, SIZE, 1], dtype=types.UINT8)
        if augment:
            image = _dali_augmented(image)
        return image, fields["label"]

    options = {"num_threads": threads, "device_id": None, "prefetch_queue_depth": depth}
    pipeline = pipeline_def(graph, batch_size=batch, **options)()
    return (pipeline.run() for _ in itertools.count())


def _dali_augmented(image: Any) -> Any:
    """Flip, crop and rotation as one resampling, and brightness and contrast as one pass."""
    from nvidia.dali import fn

    uniform = fn.random.uniform
    centre = (SIZE / 2, SIZE / 2)
    zoom = uniform(range=(1, 1.14))
    scale = fn.stack(zoom * uniform(values=[-1.0, 1.0]), zoom)
    matrix = fn.transforms.scale(scale=scale, center=centre)
    matrix = fn.transforms.rotation(matrix, angle=uniform(range=(-10, 10)), center=centre)
    offset = uniform(range=(-0.06 * SIZE, 0.06 * SIZE), shape=[2])
    matrix = fn.transforms.translation(matrix, offset=offset)
    image = fn.warp_affine(fn.reshape(image, layout="HWC"), matrix, fill_value=0, inverse_map=False)
    return fn.brightness_contrast(
        image, brightness_shift=uniform(range=(-0.1, 0.1)), contrast=uniform(range=(0.8, 1.2))
    )
