"""Other libraries' loaders for ImageNet's training recipe. Each gives endless batches."""

import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tfpipe.bench.peers import endless_loader, torch_on_one_thread
from tfpipe.errors import import_extra

SIDE = 224


@functools.cache
def _recipe() -> Any:
    """On Pillow's images, and to uint8, which leaves the conversion to the GPU."""
    torch = torch_on_one_thread()
    if torch.__version__.endswith("+cpu"):  # torchvision's wheel then lacks these, and fails
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    steps = import_extra("torchvision.transforms", "bench")
    return steps.Compose(
        [steps.RandomResizedCrop(SIDE), steps.RandomHorizontalFlip(), steps.PILToTensor()]
    )


def image_folder(folder: Path, batch: int) -> Iterable[Any]:
    recipe = _recipe()
    data = import_extra("torchvision.datasets", "bench").ImageFolder(folder, recipe)
    return endless_loader(data, batch)


def web_dataset(tars: list[str], batch: int) -> Iterable[Any]:
    """It shuffles the tars, and the encoded samples in a buffer."""
    recipe = _recipe()
    data = import_extra("webdataset", "bench").WebDataset(tars, resampled=True, shardshuffle=False)
    data = data.shuffle(1000).decode("pil").to_tuple("jpg", "cls").map_tuple(recipe, None)
    return data.batched(batch, partial=False)


def dali(shards: list[str], indexes: list[str], batch: int, threads: int) -> Iterable[Any]:
    """NVIDIA DALI on the CPU. It decodes only the crop, and antialiases."""
    from nvidia.dali import fn, pipeline_def, tfrecord

    def graph() -> tuple[Any, Any]:
        features = {
            "image/encoded": tfrecord.FixedLenFeature([], tfrecord.string, ""),
            "image/class/label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
        }
        fields: Any = fn.readers.tfrecord(
            path=shards, index_path=indexes, features=features, random_shuffle=True
        )
        image = fn.decoders.image_random_crop(fields["image/encoded"], random_area=[0.08, 1.0])
        image = fn.resize(image, size=[SIDE, SIDE])
        return fn.flip(image, horizontal=fn.random.coin_flip()), fields["image/class/label"]

    pipeline = pipeline_def(graph, batch_size=batch, num_threads=threads, device_id=None)()
    return (pipeline.run() for _ in itertools.count())


def official(shards: list[str], batch: int) -> Iterable[Any]:
    """The steps of TensorFlow's Model Garden: it decodes only the crop, and doesn't antialias."""
    import tensorflow as tf

    auto = tf.data.AUTOTUNE
    spec = {
        "image/encoded": tf.io.FixedLenFeature((), tf.string),
        "image/class/label": tf.io.FixedLenFeature((), tf.int64),
    }

    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        fields = tf.io.parse_single_example(record, spec)
        jpeg = fields["image/encoded"]
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(jpeg),
            tf.zeros((1, 0, 4)),
            min_object_covered=0.1,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.image.decode_and_crop_jpeg(jpeg, tf.concat([corner[:2], size[:2]], 0), channels=3)
        image = tf.image.resize(tf.image.random_flip_left_right(crop), (SIDE, SIDE))
        return tf.cast(image, tf.uint8), fields["image/class/label"]

    names = tf.data.Dataset.from_tensor_slices(shards).shuffle(len(shards)).repeat()
    records = names.interleave(tf.data.TFRecordDataset, len(shards), num_parallel_calls=auto)
    images = records.shuffle(1024).map(parse, num_parallel_calls=auto, deterministic=False)
    return images.batch(batch, True).prefetch(auto)
