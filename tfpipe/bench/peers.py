"""Plain datasets, and other libraries' loaders for them. This module must not import TensorFlow."""

import itertools
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tfpipe.errors import import_extra
from tfpipe.timing import rate, rates


@dataclass
class Digits:
    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        return self.images[number], int(self.labels[number])


class Shifted(Digits):
    """It draws, so the generators are seeded for each item."""

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        return self.images[number] + np.uint8(random.getrandbits(2)), int(self.labels[number])


class BatchedDigits(Digits):
    """It is indexed by a whole batch's numbers."""

    def __getitem__(self, numbers: Any) -> Any:
        index = np.array(numbers)
        return self.images.take(index, axis=0), self.labels[index]


@dataclass
class Blanks:
    """Any number of items, in no memory."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        return np.zeros((28, 28), np.uint8), number


@dataclass
class Pictures:
    paths: list[Path]

    def __len__(self) -> int:
        return 100 * len(self.paths)  # so that no loader is timed across an epoch's end

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        with Image.open(self.paths[number % len(self.paths)]) as image:
            return np.array(image.convert("L")), number


def bare(source: Any, seconds: float) -> float:
    """Items a second, with no loader."""
    order = np.random.default_rng().permutation(len(source)).tolist()
    return rate(map(source.__getitem__, itertools.cycle(order)), 1, seconds)


def data_loader(source: Any, workers: int, batch: int, seconds: float) -> float:
    return rate(_loaded(source, workers, batch), batch, seconds, 8)


def _loaded(source: Any, workers: int, batch: int) -> Iterator[Any]:
    if workers:
        options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    else:
        options = {}
    kind = import_extra("torch.utils.data", "bench").DataLoader
    loader = kind(source, batch, shuffle=True, drop_last=True, num_workers=workers, **options)
    return (step for _ in itertools.count() for step in loader)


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


def albumentations(pixels: Path, batch: int, seconds: float, workers: int) -> tuple[float, float]:
    import_extra("torch", "bench").set_num_threads(1)  # idle threads would spin
    return rates(_loaded(_Albumented(pixels), workers, batch), batch, seconds, 8)


def batch_sampler(source: Any, workers: int, batch: int, seconds: float) -> float:
    """A DataLoader that asks the source once for each batch."""
    data = import_extra("torch.utils.data", "bench")
    sampler = data.BatchSampler(data.RandomSampler(source), batch, drop_last=True)
    loader = data.DataLoader(source, batch_size=None, sampler=sampler, num_workers=workers)
    return rate((step for _ in itertools.count() for step in loader), batch, seconds, 8)


def whole_batches(source: Any, batch: int) -> Iterator[tuple[np.ndarray, ...]]:
    """What a generator for `from_generator` should yield: shuffled items, already stacked."""
    while True:
        order = np.random.default_rng().permutation(len(source))
        for numbers in order[: len(order) // batch * batch].reshape(-1, batch).tolist():
            yield tuple(map(np.array, zip(*[source[n] for n in numbers], strict=True)))


def grain_source(source: Any, workers: int, batch: int, seconds: float) -> float:
    """Without reading threads, as Grain advises for data in memory."""
    grain = import_extra("grain", "bench")
    data = grain.MapDataset.source(source).shuffle(seed=0).repeat().batch(batch)
    return rate(data.to_iter_dataset(grain.ReadOptions(workers, 0)), batch, seconds, 8)


def grain_records(records: str, size: int, batch: int, seconds: float, threads: int) -> float:
    """Raw pixels from an ArrayRecord file, Grain's own format, fully shuffled."""
    grain = import_extra("grain", "bench")
    data = (
        grain.MapDataset.source(grain.sources.ArrayRecordDataSource(records))
        .shuffle(seed=0)
        .repeat()
    )

    def parse(record: bytes) -> dict[str, np.ndarray]:
        image = np.frombuffer(record, np.uint8, size * size).reshape(size, size, 1)
        return {"image": image, "label": np.frombuffer(record, np.float32, offset=size * size)}

    batches = data.map(parse).batch(batch).to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
    return rate(batches, batch, seconds)


def dali_records(
    shards: list[str],
    indexes: list[str],
    size: int,
    batch: int,
    seconds: float,
    threads: int,
    depth: int,
    mapped: bool,
    augment: bool = False,
) -> tuple[float, float]:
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
        image = fn.reinterpret(fields["image/encoded"], shape=[size, size, 1], dtype=types.UINT8)
        if augment:
            image = _dali_augmented(image, size)
        return image, fields["label"]

    options = {"num_threads": threads, "device_id": None, "prefetch_queue_depth": depth}
    pipeline = pipeline_def(graph, batch_size=batch, **options)()
    return rates((pipeline.run() for _ in itertools.count()), batch, seconds, 8)


def _dali_augmented(image: Any, size: int) -> Any:
    """Flip, crop and rotation as one resampling, and brightness and contrast as one pass."""
    from nvidia.dali import fn

    uniform = fn.random.uniform
    centre = (size / 2, size / 2)
    zoom = uniform(range=(1, 1.14))
    scale = fn.stack(zoom * uniform(values=[-1.0, 1.0]), zoom)
    matrix = fn.transforms.scale(scale=scale, center=centre)
    matrix = fn.transforms.rotation(matrix, angle=uniform(range=(-10, 10)), center=centre)
    offset = uniform(range=(-0.06 * size, 0.06 * size), shape=[2])
    matrix = fn.transforms.translation(matrix, offset=offset)
    image = fn.warp_affine(fn.reshape(image, layout="HWC"), matrix, fill_value=0, inverse_map=False)
    return fn.brightness_contrast(
        image, brightness_shift=uniform(range=(-0.1, 0.1)), contrast=uniform(range=(0.8, 1.2))
    )
