"""Converted chest X-rays, and CheXNet's augmentation of them."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tfpipe import Pipeline, chexnet, tables
from tfpipe.bench import record_peers
from tfpipe.bench.jobs import Job, Peer
from tfpipe.bench.record_peers import SIZE
from tfpipe.chexnet import phantoms
from tfpipe.chexnet.images import list_images, read_grey

BATCH = 64
GPU_RATE = 3000  # images a second
_ORIGINALS = 16


def converted(work: Path, images: Path | None, count: int, shards: int) -> Path:
    """A folder whose training split has `count` images: a few of `images` or phantoms, repeated."""
    folder = images or phantoms.draw(work / "drawn", _ORIGINALS, SIZE)[0]
    originals = list_images(folder)[:_ORIGINALS]
    (work / "images").mkdir()
    splits = ["train"] * count + ["val", "test"]
    paths = [work / "images" / f"{number:08}_000.png" for number in range(len(splits))]
    for path, original in zip(paths, originals, strict=False):
        # Already small and uncompressed, or converting would take longer than the benchmark.
        Image.fromarray(read_grey(original, SIZE)).save(path, compress_level=0)
    for path, original in zip(paths[len(originals) :], itertools.cycle(paths[: len(originals)])):
        path.hardlink_to(original)
    rows = [[path.name, chexnet.FINDINGS[n % 14], splits[n]] for n, path in enumerate(paths)]
    tables.write(work / "labels.csv", [["Image Index", "Finding Labels", "split"], *rows])
    given = work / "images", work / "labels.csv", work / "converted"
    chexnet.convert(*given, shards=shards, split_column="split")
    return work / "converted"


def shards_of(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("train-*")))


def augmented(folder: Path, **options: Any) -> Pipeline:
    return chexnet.load(folder, **options).transform(*chexnet.augmentations("all"))


def job(work: Path, data: Path | None, quick: bool) -> Job:
    """`data` is a folder of X-rays."""
    count = 2 * BATCH if quick else 4096
    folder = converted(work, data, count, 8)
    shards = shards_of(folder)
    pixels = work / "pixels.npy"
    batches = chexnet.load(folder, global_batch_size=BATCH).batches()
    np.save(pixels, np.concatenate([batch["image"] for batch in batches]))
    return Job(
        title="Augmented X-rays",
        about=f"{count:,} X-rays of {SIZE} px ({'real' if data else 'synthetic'} ones, repeated)",
        rate=GPU_RATE,
        batch=BATCH,
        seconds=2,
        storage=folder,
        pipeline=partial(augmented, folder),
        peers=[
            Peer(
                "Albumentations",
                partial(record_peers.albumentations, pixels),
                ["albumentations", "torch"],
                goal=1.5,
            ),
            Peer(
                "NVIDIA DALI (threads: {})",
                partial(
                    record_peers.dali, shards, record_peers.dali_indexes(shards, work), augment=True
                ),
                ["nvidia.dali"],
                goal=5,
                settings=[(1, 2, True), (2, 2, True)],
            ),
        ],
    )
