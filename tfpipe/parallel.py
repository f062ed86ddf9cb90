"""Working ahead of a consumer, within bounds."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, Future
from typing import TypeVar

from tfpipe.world import World

A = TypeVar("A")
B = TypeVar("B")


def ahead(
    pool: Executor, function: Callable[[A], B], items: Iterable[A], depth: int, cancel: bool = True
) -> Generator[B, None, None]:
    """`map(function, items)` in order, with at most `depth` calls under way."""
    pending: deque[Future[B]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending if cancel else ():
            future.cancel()


def staggered(each: Callable[[list[A]], list[B]], items: Sequence[A], world: World) -> list[B]:
    """`each(items)`, with every rank starting elsewhere. So ranks that fill a cache share the work,
    and don't queue for one lock."""
    first = len(items) * world.rank // world.size
    results = each([*items[first:], *items[:first]])
    return results[len(items) - first :] + results[: len(items) - first]
