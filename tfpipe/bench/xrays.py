"""The X-rays and the hand-tuned tf.data pipeline that several benchmarks share."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import tensorflow as tf

from tfpipe import chexnet, tables, timing

BATCH = 64
SIZE = 256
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
