"""ImageNet's training recipe on JPEGs: in records, in class folders and in tars."""

import io
import itertools
import tarfile
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tfpipe import Pipeline, from_images, transforms, write_records
from tfpipe.bench import photo_peers, record_peers
from tfpipe.bench.jobs import Job, Peer
from tfpipe.bench.photo_peers import SIDE
from tfpipe.images.listing import listing_of
from tfpipe.imaging import photos

_SHARDS = 8
_CLASSES = 10


def job(work: Path, data: Path | None, quick: bool) -> Job:
    """`data` is a folder of JPEG photographs."""
    count = 64 if quick else 3000
    jpegs = _real(data) if data else _synthetic(8 if quick else 150)
    folder, shards, tars = _store(jpegs, count, work)
    ours = partial(_pipeline, cache_dir=work / "cache")
    return Job(
        title="ImageNet's JPEGs",
        about=f"{count:,} JPEGs of {np.mean(list(map(len, jpegs))) / 1000:.0f} kB "
        f"({len(jpegs)} {'real' if data else 'synthetic'} ones, repeated)",
        rate=1786,  # MLPerf Storage's ResNet-50 on an H100
        batch=64,
        seconds=3,
        storage=work / "records",
        pipeline=partial(ours, shards),
        variants={
            "`shrink=256`": partial(ours, shards, shrink=256),
            "class folders": partial(ours, folder),
            "tars": partial(ours, tars),
        },
        peers=[
            Peer(
                "TensorFlow's official pipeline",
                partial(photo_peers.official, shards),
                ["tensorflow"],
                goal=1,
            ),
            Peer(
                "NVIDIA DALI (threads: {})",
                partial(photo_peers.dali, shards, record_peers.dali_indexes(shards, work)),
                ["nvidia.dali"],
                goal=1.4,
                settings=[(1,), (2,)],
            ),
            Peer("`ImageFolder`", partial(photo_peers.image_folder, folder), ["torchvision"]),
            Peer(
                "WebDataset", partial(photo_peers.web_dataset, tars), ["torchvision", "webdataset"]
            ),
        ],
    )


def _pipeline(path: Any, **options: Any) -> Pipeline:
    images = from_images(path, **options)
    return images.transform(transforms.RandomResizedCrop(SIDE), transforms.Flip("x"))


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
