"""Work for each of many patients: on threads, divided among the ranks, and remembered."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from tfpipe.console import progress
from tfpipe.errors import DataError, StorageError, listing
from tfpipe.parallel import threaded
from tfpipe.storage.cache import Entry, Unwritable
from tfpipe.storage.division import divided_list
from tfpipe.world import World

A = TypeVar("A")
B = TypeVar("B")


def _attempts(
    function: Callable[[A], B], items: Iterable[A], workers: int, advance: Callable[[int], object]
) -> list[B | DataError]:
    def attempt(item: A) -> B | DataError:
        try:
            return function(item)
        except StorageError:
            raise
        except DataError as error:
            return error

    results = []
    for result in threaded(attempt, items, workers, depth=4 * workers, name="volumes"):
        results.append(result)
        advance(1)
    return results


def for_all(title: str, function: Callable[[A], B], items: Sequence[A], workers: int) -> list[B]:
    """`map` on threads, over patients. It goes on past a bad one, to report them all together."""
    with progress(title, len(items), "patients") as advance:
        results = _attempts(function, items, workers, advance)
    if problems := [str(result) for result in results if isinstance(result, DataError)]:
        raise DataError(
            f"{len(problems)} of {len(items)} patients can't be used. Repair them, or leave them "
            f"out.{listing(problems, 1000)}"
        )
    return [result for result in results if not isinstance(result, DataError)]


def remembered(
    title: str,
    entry: Entry,
    function: Callable[[A], Any],
    items: Sequence[A],
    world: World,
    workers: int,
    uses: Iterable[Entry] = (),
) -> list[Any]:
    """`function`'s JSON value for each item. The ranks divide the work, and `entry` keeps it.

    An item has None if it failed, or if the cache can't be written. Errors aren't remembered.
    """
    with progress(title, -(-len(items) // world.size), "patients") as advance:

        def compute(some: Sequence[A]) -> list[Any]:
            results = _attempts(function, some, workers, advance)
            return [None if isinstance(result, DataError) else result for result in results]

        try:
            return divided_list(entry, items, compute, world, uses)
        except Unwritable:
            return [None] * len(items)
