"""Clocks, memory and fresh processes for the benchmarks."""

import gc
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import psutil

from tfpipe.bench.report import Result
from tfpipe.console import import_tensorflow, progress
from tfpipe.timing import rate, timed

K = TypeVar("K")
S = TypeVar("S", bound=tuple[Any, ...])


def medians(ways: Mapping[K, Callable[[], float]], rounds: int) -> dict[K, Result]:
    """The ways take turns, so that a slow moment of the machine slows them alike."""
    return {name: Result.of(values) for name, values in _in_turns(ways, rounds).items()}


def medians_of_figures(
    ways: Mapping[K, Callable[[], Sequence[float]]], rounds: int
) -> list[dict[K, Result]]:
    """`medians` for ways that return several figures. The list has an entry for each figure."""
    by_way = _in_turns(ways, rounds)
    columns = (map(Result.of, zip(*of_way, strict=True)) for of_way in by_way.values())
    return [dict(zip(by_way, results, strict=True)) for results in zip(*columns, strict=True)]


def _in_turns(ways: Mapping[K, Callable[[], Any]], rounds: int) -> dict[K, list[Any]]:
    by_way: dict[K, list[Any]] = {name: [] for name in ways}
    with progress("Measuring", rounds * len(ways), "runs") as advance:
        for _ in range(rounds):
            for name, way in ways.items():
                gc.collect()
                by_way[name].append(way())
                advance(1)
    return by_way


def fastest(rate: Callable[..., float], settings: Sequence[S]) -> S:
    """The arguments with which one trial of `rate` is highest."""
    if len(settings) == 1:
        return settings[0]
    return max(settings, key=lambda setting: rate(*setting))


def drain(batches: Iterable[object]) -> Iterator[object]:
    """Returns the iterator, so that `timed` doesn't count its closing."""
    stream = iter(batches)
    for _ in stream:
        pass
    return stream


def rate_of(
    build: Callable[..., Iterable[object]], *arguments: Any, batch: int, seconds: float
) -> float:
    """Examples a second from the endless batches `build(*arguments)`."""
    return rate(build(*arguments), batch, seconds, warm_up=8)


def paced(batches: Iterable[object], step: float) -> Iterator[object]:
    """Stands in for a GPU, which needs `step` seconds for a batch while the next is fetched."""
    free_at = 0.0
    for batch in batches:
        now = time.perf_counter()
        time.sleep(max(0, free_at - now))
        free_at = max(free_at, now) + step
        yield batch


def first_batch(build: Callable[[], Iterable[object]]) -> float:
    """Seconds to build a pipeline and take one batch."""

    def start() -> object:
        stream = iter(build())
        return stream, next(stream)

    return timed(start)


def memory() -> float:
    """This process's resident MiB, without file pages, which the kernel can take back."""
    used = psutil.Process().memory_info()
    return (used.rss - used.shared) / 2**20


@contextmanager
def sampled(read: Callable[[], float], every: float) -> Iterator[list[float]]:
    """Yields a list, to which a thread adds `read()` every so many seconds."""
    values = [read()]
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(every):
            values.append(read())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield values
    finally:
        ended.set()
        watcher.join()


@contextmanager
def fresh_process(
    with_tensorflow: bool = False, here: bool = False
) -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *args)` for a fresh process. PyTorch's loaders fork, and need one.

    With `here`, the calls run in this process, which saves importing TensorFlow again.
    """
    if here:
        yield lambda function, *args: function(*args)
        return
    start = import_tensorflow if with_tensorflow else None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start) as process:
        yield lambda *call: process.submit(*call).result()
