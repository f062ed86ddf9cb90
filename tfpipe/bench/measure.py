"""Timing, and the report that a benchmark returns."""

import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tfpipe.console import import_tensorflow, progress, table

K = TypeVar("K")


@dataclass(frozen=True)
class Figure:
    way: str
    value: float
    unit: str


@dataclass(frozen=True)
class Target:
    what: str
    value: float
    limit: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value <= self.limit if self.at_most else self.value >= self.limit


@dataclass
class Report:
    name: str
    setting: str
    figures: list[Figure] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)

    def add(self, values: Mapping[str, float], unit: str) -> None:
        self.figures += [Figure(way, value, unit) for way, value in values.items()]

    def __str__(self) -> str:
        figures = [(f.way, _number(f.value), f.unit) for f in self.figures]
        targets = [
            (
                t.what,
                _number(t.value),
                f"{'≥≤'[t.at_most]} {t.limit:g}",
                "met" if t.met else "MISSED",
            )
            for t in self.targets
        ]
        parts = (
            table(["Way", "Result", "Unit"], figures),
            table(["Goal", "Result", "Target", ""], targets),
        )
        return "\n\n".join([f"{self.name}: {self.setting}", *parts])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def medians(ways: Mapping[K, Callable[[], float]], rounds: int = 5) -> dict[K, float]:
    """The ways take turns, so that a slow moment of the machine strikes them alike."""
    results: dict[K, list[float]] = {name: [] for name in ways}
    with progress("Measuring", rounds * len(ways), "runs") as advance:
        for _ in range(rounds):
            for name, way in ways.items():
                gc.collect()
                results[name].append(way())
                advance(1)
    return {name: statistics.median(values) for name, values in results.items()}


def rate(batches: Iterable[object], batch_size: int, seconds: float, warm_up: int = 2) -> float:
    """Examples a second from an endless stream, once it has given `warm_up` batches."""
    stream = iter(batches)
    for _ in range(warm_up):
        next(stream)
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or count < 3:
        next(stream)
        count += 1
    return count * batch_size / elapsed


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def drain(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


def memory() -> float:
    """This process's resident MiB, without file pages, which the kernel can take back."""
    used = psutil.Process().memory_info()
    return (used.rss - used.shared) / 2**20


def peak_memory() -> float:
    """This process's most resident MiB so far. `getrusage` would count its parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@contextmanager
def apart(with_tensorflow: bool = False) -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *args)` for a fresh process. Peers need one, since they fork."""
    start = import_tensorflow if with_tensorflow else None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start) as process:
        yield lambda *call: process.submit(*call).result()


def in_new_process(work: Callable[[], float]) -> float:
    with apart(with_tensorflow=True) as call:
        return call(work)
