"""The X-rays and the hand-tuned tf.data pipeline that several benchmarks share."""

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import tensorflow as tf

from tfpipe import World, chexnet, tables, timing
from tfpipe.chexnet import phantoms
from tfpipe.chexnet.images import list_images
from tfpipe.records.files import list_shards
from tfpipe.records.index import open_shards

BATCH = 64
SIZE = 256
SHARDS = 8
DALI_SETTINGS = list(itertools.product((1, 2), (2, 4), (True, False)))  # threads, depth, mmap
AUTO = tf.data.AUTOTUNE
LABEL = tf.io.FixedLenFeature((14,), tf.float32)
SPEC = {"image/encoded": tf.io.FixedLenFeature((), tf.string), "label": LABEL}


def repeat(originals: list[Path], count: int, work: Path) -> dict[str, Path]:
    """Writes `links/` and `labels.csv`, for `convert`. Returns each link's original by name."""
    (work / "links").mkdir()
    links = {}
    for number, original in zip(range(count), itertools.cycle(originals)):
        name = f"{number:08}_000.png"
        links[name] = original
        (work / "links" / name).symlink_to(original.absolute())
    rows = [[name, chexnet.FINDINGS[i % 14]] for i, name in enumerate(links)]
    tables.write(work / "labels.csv", [["Image Index", "Finding Labels"], *rows])
    return links


def converted(
    work: Path, images: Path | None, count: int, quick: bool
) -> tuple[Path, dict[str, Path]]:
    """A converted folder of `images` or of phantoms, repeated. Also returns what `repeat` does."""
    folder = images or phantoms.draw(work / "drawn", count // 32, 256 if quick else 1024)[0]
    links = repeat(list_images(folder), count, work)
    chexnet.convert(work / "links", work / "labels.csv", work / "converted", shards=SHARDS)
    return work / "converted", links


def has_dali() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def dali_indexes(shards: list[str], work: Path) -> list[str]:
    """DALI's own format: each record's offset and size, on a line."""
    paths = [work / f"dali-{number}" for number in range(len(shards))]
    for path, shard in zip(paths, open_shards(list_shards(shards), World()), strict=True):
        sizes = shard.index.sizes.tolist()
        starts = itertools.accumulate(sizes, initial=0)
        path.write_text("".join(f"{start} {n}\n" for start, n in zip(starts, sizes, strict=False)))
    return list(map(str, paths))


def hand_tuned(
    files: list[str], seconds: float, cycles: Sequence[int], quick: bool
) -> tuple[Callable[[], tf.data.Dataset], str]:
    """The fastest of several settings, each tried for `seconds`, and its description."""
    ways = {
        f"{cycle} files, {'AUTOTUNE' if calls == AUTO else calls} calls, {buffer} KiB": partial(
            _interleaved, files, cycle, calls, buffer
        )
        for cycle in cycles
        for calls in (AUTO, cycle)
        for buffer in (0, 256, 1024)
    }
    best = max(
        list(ways)[: 1 if quick else None],
        key=lambda name: timing.rate(ways[name](), BATCH, seconds),
    )
    return ways[best], best


def _interleaved(files: list[str], cycle: int, calls: int, buffer: int) -> tf.data.Dataset:
    def parse(records: tf.Tensor) -> dict[str, tf.Tensor]:
        fields = tf.io.parse_example(records, SPEC)
        pixels = tf.io.decode_raw(fields["image/encoded"], tf.uint8)
        return {"image": tf.reshape(pixels, (BATCH, SIZE, SIZE, 1)), "label": fields["label"]}

    def read(name: tf.Tensor) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(name, buffer_size=buffer * 1024)

    data = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
    data = data.interleave(read, cycle, num_parallel_calls=calls, deterministic=False)
    data = data.shuffle(1024).batch(BATCH, drop_remainder=True)
    return data.map(parse, num_parallel_calls=AUTO).prefetch(AUTO)
