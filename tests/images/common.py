"""Photographs in each of the forms that `from_images` reads."""

import io
import tarfile

import numpy as np
from PIL import Image

from tests.support import column, example, write_records
from tests.transforms.common import scene
from tfpipe import transforms as T

SIZED = T.Resize(20), T.CenterCrop(16)
CLASSES = ("ant", "bee", "cat")


def encoded(pixels, format="jpeg", **options):
    file = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file, format, **options)
    return file.getvalue()


def photos(count=9):
    """Each one's name, class and bytes, sorted by name."""
    return [
        (
            f"{n:03}.jpg",
            CLASSES[3 * n // count],
            encoded(np.roll(scene((40 + n, 60 - n, 3)), 5 * n, 0)),
        )
        for n in range(count)
    ]


def as_folders(folder, photos):
    for name, label, data in photos:
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / name).write_bytes(data)
    return folder


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def as_tars(folder, photos, shards=2, suffix="tar"):
    folder.mkdir(parents=True, exist_ok=True)
    classes = sorted({label for _, label, _ in photos})
    for shard, part in enumerate(np.array_split(range(len(photos)), shards)):
        members = []
        for name, label, data in (photos[n] for n in part):
            members += [(name[:-3] + "cls", b"%d" % classes.index(label)), (name, data)]
        write_tar(folder / f"train-{shard:03}.{suffix}", members, "w:gz" if "gz" in suffix else "w")
    return str(folder / f"train-{{000..{shards - 1:03}}}.{suffix}")


def as_records(folder, photos, shards=2, prefix="train"):
    """In ImageNet's layout, whose labels count from 1."""
    folder.mkdir(parents=True, exist_ok=True)
    classes = sorted({label for _, label, _ in photos})
    records = [
        example(
            **{
                "image/encoded": data,
                "image/filename": name.encode(),
                "image/class/label": 1 + classes.index(label),
                "image/class/synset": label.encode(),
                "image/object/bbox/xmin": np.arange(n % 3) / 4,
            }
        )
        for n, (name, label, data) in enumerate(photos)
    ]
    for shard, part in enumerate(np.array_split(range(len(photos)), shards)):
        write_records(folder / f"{prefix}-{shard:05}-of-{shards:05}", [records[n] for n in part])
    return str(folder / f"{prefix}-*")


def in_order(data, name):
    steps = list(data.batches())
    return column(steps, name)[np.argsort(column(steps, "index"))]


def by_pillow(data, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(data)).convert(mode))
