"""A kind of training, with tfpipe's ways to feed it and other libraries'."""

import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tfpipe import Pipeline
from tfpipe.imaging import photos

Build = Callable[..., Pipeline]  # takes `global_batch_size` and `seed`

_seeds = itertools.count()


@dataclass(frozen=True)
class Peer:
    """Another library's loader.

    Attributes:
        name: A format for the chosen setting.
        batches: Gives endless batches, for the batch size and one of the `settings`.
        goal: How many times tfpipe's cores it should need.
    """

    name: str
    batches: Callable[..., Iterable[Any]]
    packages: Sequence[str]
    goal: float | None = None
    settings: Sequence[tuple[Any, ...]] = ((),)

    @property
    def is_installed(self) -> bool:
        return all(map(is_installed, self.packages))


@dataclass(frozen=True)
class Job:
    """All its functions pickle, since they run in other processes.

    Attributes:
        rate: The examples that a GPU takes in a second.
        seconds: How long to measure, for the examples' costs to even out.
        storage: The folder that `pipeline` reads.
        variants: tfpipe's other ways, by name.
    """

    title: str
    about: str
    rate: float
    batch: int
    seconds: float
    storage: Path
    pipeline: Build
    peers: Sequence[Peer]
    variants: Mapping[str, Build] = field(default_factory=dict)


@contextmanager
def first_epoch(build: Build, batch: int) -> Iterator[Pipeline]:
    """A pipeline with new draws, which gains nothing from meeting the same few JPEGs again."""
    with mock.patch.object(photos, "sound_jpegs", np.zeros(1, np.uint64)):
        yield build(global_batch_size=batch, seed=next(_seeds))


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent
        return False
