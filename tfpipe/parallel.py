"""Ordered `map`s on threads, which run a bounded number of items ahead of their consumer."""

import atexit
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar
from weakref import WeakSet

from tfpipe.distributed.world import World
from tfpipe.errors import UsageError

A = TypeVar("A")
B = TypeVar("B")
Depth = int | Callable[[], int]  # a function is called again for each item
_inherited: list[object] = []  # never closed, since that would wait for the parent's threads
_open: WeakSet[Generator[object, None, None]] = WeakSet()
os.register_at_fork(after_in_child=_open.clear)


def thread_pool(count: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, f"tfpipe-{name}")


def retrying_numpy_parse(read: Callable[[], B]) -> B:
    """Calls `read`, which parses the header of a NumPy file, on any thread.

    Early Python 3.11 and 3.12 raise SystemError if another thread parses at the same moment.
    """
    try:
        return read()
    except SystemError:
        return read()


def threaded_map(
    function: Callable[[A], B],
    items: Iterable[A],
    workers: int,
    *,
    name: str,
    depth: Depth | None = None,
) -> Generator[B, None, None]:
    """`map(function, items)` in order, on threads that end when the generator does.

    `items` is read on the caller's thread, at most `depth` ahead: by default twice the workers.
    """
    with thread_pool(workers, name) as pool:
        yield from map_ahead(pool, function, items, depth or 2 * workers)


def map_ahead(
    pool: Executor,
    function: Callable[[A], B],
    items: Iterable[A],
    depth: Depth,
    cancel: bool = True,
) -> Generator[B, None, None]:
    """`map(function, items)` in order, with at most `depth` calls under way.

    With `cancel`, closing the generator cancels the calls that haven't started.
    """
    pending: deque[Future[B]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while len(pending) >= (depth() if callable(depth) else depth):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if cancel:
            for future in pending:
                future.cancel()


def staggered(
    process_all: Callable[[list[A]], list[B]], items: Sequence[A], world: World
) -> list[B]:
    """`process_all(items)`, with every rank starting at a different item.

    Ranks that fill a cache then share the work, and don't all wait for the same lock.
    """
    first = len(items) * world.rank // world.size
    results = process_all([*items[first:], *items[:first]])
    return results[len(items) - first :] + results[: len(items) - first]


def fork_error() -> UsageError:
    return UsageError(
        "This iterator was started before the process was forked, and its threads stayed in the "
        "parent. Start a new one in the child, or use the start method 'spawn'."
    )


def refusing_forks(items: Generator[A, None, None]) -> Generator[A, None, None]:
    """`items`. A forked child that goes on gets an error, where it would wait forever."""
    guarded = _only_in_this_process(items)
    _open.add(guarded)
    return guarded


def _only_in_this_process(items: Generator[A, None, None]) -> Generator[A, None, None]:
    owner = os.getpid()
    try:
        for item in items:
            yield item
            if os.getpid() != owner:
                raise fork_error()
    finally:
        if os.getpid() == owner:
            items.close()
        else:
            _inherited.append(items)


@atexit.register
def _close_all() -> None:
    """Later, closing a forgotten iterator would fail for lack of the modules that it uses."""
    for items in list(_open):
        with suppress(ValueError):  # a daemon thread is inside it
            items.close()
