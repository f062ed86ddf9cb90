"""Plain datasets, and PyTorch's loader for them. This module must not import TensorFlow."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tfpipe.errors import import_extra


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


class ShiftedByNumpy(Digits):
    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        return self.images[number] + np.uint8(np.random.randint(4)), int(self.labels[number])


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


def torch_on_one_thread() -> Any:
    """Idle threads would spin, which would count against the peer."""
    torch = import_extra("torch", "bench")
    torch.set_num_threads(1)
    return torch


def worker_options(workers: int) -> dict[str, Any]:
    """For a DataLoader whose workers are forked once."""
    if not workers:
        return {}
    return {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"}


def endless_loader(source: Any, batch: int, workers: int = 0) -> Iterator[Any]:
    kind = import_extra("torch.utils.data", "bench").DataLoader
    return _endless(kind(source, batch, shuffle=True, drop_last=True, **worker_options(workers)))


def batch_sampler(source: Any, batch: int) -> Iterator[Any]:
    """A DataLoader that asks the source once for each batch."""
    data = import_extra("torch.utils.data", "bench")
    sampler = data.BatchSampler(data.RandomSampler(source), batch, drop_last=True)
    return _endless(data.DataLoader(source, batch_size=None, sampler=sampler))


def _endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader
