"""ImageNet's training recipe on JPEGs: in records, in class folders and in tars."""

import importlib.util
import io
import itertools
import tarfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import tensorflow as tf

from tfpipe import from_images, transforms, write_records
from tfpipe.bench import latency, measure, photo_peers, xrays
from tfpipe.bench.photo_peers import BATCH, SIDE, WARM_UP
from tfpipe.bench.report import Report
from tfpipe.images.listing import listing_of
from tfpipe.imaging import photos
from tfpipe.timing import rates

Way = Callable[[], tuple[float, float]]  # gives images a second, and for each CPU second

_SHARDS = 8
_CLASSES = 10
_LATENCY = 0.002
_OFFICIAL = "TensorFlow's official pipeline"
_RECORDS = "Records"
_NEW = "Records, each JPEG new to the process"
_SHRUNK = "Records, `shrink=256`"
_FOLDERS = "Class folders"
_SLOW = "Class folders, 2 ms for each open"
_TARS = "Tars"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` is a folder of JPEG photographs."""
    count, seconds, rounds = (BATCH, 0.01, 1) if quick else (3000, 4.0, 5)
    jpegs = _real(data) if data else _synthetic(8 if quick else 150)
    folder, shards, tars = _store(jpegs, count, work)
    report = Report(
        "images",
        f"{count:,} JPEGs ({len(jpegs)} {'real' if data else 'synthetic'} ones, repeated) of "
        f"{np.mean(list(map(len, jpegs))) / 1000:.0f} kB, cropped to {SIDE} px and flipped, batch "
        f"{BATCH}, {rounds} rounds of {seconds:g} s",
    )
    goals = [(1.0, _RECORDS, _OFFICIAL), (1.0, _NEW, _OFFICIAL), (3.0, _SHRUNK, _OFFICIAL)]
    with (
        latency.preloaded(work),
        measure.fresh_process(with_tensorflow=True) as call,
        measure.fresh_process() as call_peer,
    ):
        ours = partial(call, _ours, work / "cache", seconds)
        ways: dict[str, Way] = {
            _RECORDS: partial(ours, shards),
            _NEW: partial(call, _as_if_new, work / "cache", seconds, shards),
            _SHRUNK: partial(ours, shards, 256),
            _FOLDERS: partial(ours, folder),
            _SLOW: partial(ours, folder, None, _LATENCY),
            _TARS: partial(ours, tars),
        }
        peers: dict[str, Way] = {_OFFICIAL: partial(call, _official, shards, seconds)}

        def add_peer(name: str, against: str, counts: list[int], *peer: Any) -> None:
            trial = partial(call_peer, *peer, seconds / 2)
            tried = [(number,) for number in counts[: 1 if quick else None]]
            (best,) = measure.fastest(lambda number: trial(number)[1], tried)
            peers[name.format(best)] = partial(call_peer, *peer, seconds, best)
            goals.append((1.4, against, name.format(best)))

        if xrays.has_dali():
            dali = photo_peers.dali, shards, xrays.dali_indexes(shards, work)
            add_peer("NVIDIA DALI (threads: {})", _RECORDS, [1, 2], *dali)
        if importlib.util.find_spec("torchvision"):
            name = "A DataLoader over `ImageFolder` (workers: {})"
            add_peer(name, _FOLDERS, [0, 1, 2], photo_peers.image_folder, folder)
            if importlib.util.find_spec("webdataset"):
                add_peer(
                    "WebDataset (workers: {})", _TARS, [0, 1, 2], photo_peers.web_dataset, tars
                )
        per_second, per_cpu_second = measure.medians_of_figures(ways | peers, rounds)

    for title, of_table in {"`from_images`": ways, "Peers": peers}.items():
        report.add(title, "Images/CPU second", {way: per_cpu_second[way] for way in of_table})
        report.add(title, "Images/s", {way: per_second[way] for way in of_table})
    for goal, way, other in goals:
        what = f"{way} ÷ {other.partition(' (')[0]}, per CPU second"
        report.at_least(goal, what, per_cpu_second[way] / per_cpu_second[other])
    report.at_least(
        0.9, f"{_SLOW} ÷ {_FOLDERS}, per second", per_second[_SLOW] / per_second[_FOLDERS]
    )
    return report


def _real(folder: Path) -> list[bytes]:
    return [(folder / name).read_bytes() for name in listing_of(str(folder), None).images.tolist()]


def _synthetic(count: int) -> list[bytes]:
    """Noise at several scales, which takes about as many bytes as a photograph."""
    random = np.random.default_rng(0)

    def layer(coarseness: int) -> np.ndarray:
        noise = random.normal(0, 25, (375 // coarseness, 500 // coarseness, 3))
        return cv2.resize(noise, (500, 375))

    scenes = (128 + layer(2) + layer(8) + layer(50) for _ in range(count))
    return [photos.as_jpeg(scene.clip(0, 255).astype(np.uint8), 95) for scene in scenes]


def _store(jpegs: list[bytes], count: int, work: Path) -> tuple[Path, list[str], list[str]]:
    """The same images as class folders, records and tars."""
    examples: list[dict[str, Any]] = []
    for number, photo in zip(range(count), itertools.cycle(jpegs)):
        label = number % _CLASSES
        examples.append({"image/encoded": photo, "image/class/label": label})
        path = work / "folders" / f"class {label}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo)
    tars = [str(work / f"train-{shard}.tar") for shard in range(_SHARDS)]
    for shard, name in enumerate(tars):
        with tarfile.open(name, "w") as archive:
            for number in range(shard, count, _SHARDS):
                photo, label = examples[number].values()
                _add(archive, f"{number}.jpg", photo)
                _add(archive, f"{number}.cls", str(label).encode())
    return work / "folders", write_records(examples, work / "records/train", shards=_SHARDS), tars


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def _ours(
    cache: Path, seconds: float, path: Any, shrink: int | None = None, wait: float = 0
) -> tuple[float, float]:
    images = from_images(path, global_batch_size=BATCH, shrink=shrink, cache_dir=cache)
    augmented = images.transform(transforms.RandomResizedCrop(SIDE), transforms.Flip("x"))
    with latency.slow(path, wait) if wait else nullcontext():
        return rates(augmented.dataset(), BATCH, seconds, WARM_UP)


def _as_if_new(*arguments: Any) -> tuple[float, float]:
    """A process decodes a JPEG whole the first time. Here it forgets each at the next."""
    with mock.patch.object(photos, "sound_jpegs", np.zeros(1, np.uint64)):
        return _ours(*arguments)


def _official(shards: list[str], seconds: float) -> tuple[float, float]:
    """The steps of TensorFlow's Model Garden: it decodes only the crop, and doesn't antialias."""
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
    records = names.interleave(tf.data.TFRecordDataset, _SHARDS, num_parallel_calls=xrays.AUTO)
    images = records.shuffle(1024).map(parse, num_parallel_calls=xrays.AUTO, deterministic=False)
    return rates(images.batch(BATCH, True).prefetch(xrays.AUTO), BATCH, seconds, WARM_UP)
