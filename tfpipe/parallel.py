"""Working ahead of a consumer, within bounds."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from typing import TypeVar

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
