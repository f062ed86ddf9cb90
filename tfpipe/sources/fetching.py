"""Fetches a dataset's items, each with its own seed, in this process or in workers."""

import bisect
import mmap
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from tfpipe import seeding
from tfpipe.arguments import loaded_classes
from tfpipe.core import workers
from tfpipe.core.blocks import Block
from tfpipe.core.items import checksums, copy_item, stack_at_once
from tfpipe.errors import DataError, StorageError, SystemFault, current_error
from tfpipe.parallel import map_ahead
from tfpipe.plan.randomness import AUGMENT, random_bits
from tfpipe.seeding import HeldGenerators, generators_of
from tfpipe.sources import samples
from tfpipe.sources.batching import Batcher, step_slices
from tfpipe.storage.faults import RetryBudget, retrying

ALL = -1  # in `current`: all the task's items

_PROBE_SEEDS = 16
_PROBE_SECONDS = 0.03  # for slower items, seeding costs next to nothing
_IDLE = -2  # in a task's slot while no worker has it
_LISTED = 32  # item numbers of a task, in an error


@dataclass(frozen=True)
class FetchTask:
    index: list[int]
    seeds: list[int]
    sizes: list[int]  # of the steps
    epoch: int
    unstacked: bool  # as in `Rows`


@dataclass
class Fetcher:
    """Turns a `FetchTask` into a block, and seeds the random generators for each item.

    Seeding takes longer than indexing an array. So unless the source has been seen to draw, items
    are fetched without it, and fetched again if that has changed a generator's state.

    Attributes:
        seeded: False on threads, which share the generators.
        samples: The number of samples in each item; 0 if an item is one example.
        draws: Whether the source has been seen to draw.
        salt: Changes the seeds of the generators that the source holds.
        current: Its first entry is the item being fetched, for the report if the process dies.
    """

    source: Any
    batcher: Batcher
    seeded: bool = True
    samples: int = 0
    draws: bool = False
    salt: int = 0
    # Every copy works these out for itself, since it may be in another process.
    current: Any = field(default_factory=lambda: [ALL], init=False)
    held: HeldGenerators = field(default_factory=HeldGenerators, init=False)
    epoch: int | None = field(default=None, init=False)
    stacks_at_once: bool = field(default=True, init=False)  # until an item doesn't allow it

    def __call__(self, task: FetchTask) -> Block:
        if not self.seeded:
            return self.batcher(*self._examples(task.index, task.seeds), task.sizes, task.unstacked)
        is_first = self.epoch is None
        with self.temporary_seed(task.seeds[0], task.epoch):
            block = self._seeded_block(task)
        if is_first:  # a source may make its generators on first use
            before = self.held
            self.held = generators_of(self.source, self.batcher.collate)
            if self.held.paths - before.paths:
                return self(task)
        return block

    def temporary_seed(self, bits: int, epoch: int) -> AbstractContextManager[None]:
        """A context in which the generators are seeded with `bits`. It restores them afterwards."""
        if epoch != self.epoch:  # the program may have given the source other transforms
            self.held = generators_of(self.source, self.batcher.collate)
            self.epoch = epoch
        return self.held.temporary_seed(bits)

    def probe(self, number: int) -> Any:
        """Returns that item, and learns from it whether the source must be seeded for each item."""
        if _is_batched(self.source):
            return self.items([number], [0])[0]
        started = time.perf_counter()
        with self._noticing_draws():
            (item,) = self._singly([number], None)
        is_slow = time.perf_counter() - started > _PROBE_SECONDS
        self.draws = self.draws or is_slow or not self._ignores_the_seed(number, item)
        return item

    def _ignores_the_seed(self, number: int, item: Any) -> bool:
        """Whether it stays equal to `item`. `torch.initial_seed()` changes no state."""
        expected = checksums(item)
        deadline = time.perf_counter() + _PROBE_SECONDS
        for seed in random_bits(np.arange(_PROBE_SEEDS), AUGMENT).tolist():
            (again,) = self._singly([number], [seed])
            if checksums(again) != expected or time.perf_counter() > deadline:
                return False
        return True

    @contextmanager
    def _noticing_draws(self) -> Iterator[None]:
        """For a fetch without seeds. It starts from one state on any number of ranks."""
        if self.seeded:
            self._seed(self.epoch or 0)
        have_drawn = self.held.watch()
        yield
        self.draws = self.seeded and have_drawn()

    def _seed(self, bits: int, number: int | None = None) -> None:
        seeding.seed_globals(bits)
        held = self.held
        if not held.generators:
            return
        # Each of a ConcatDataset's many parts may have transforms of its own.
        if number is None:
            part = self.source
        else:
            part = _dataset_with(self.source, number)
        if part is not self.source:
            held = held.within(part)
        held.seed(bits ^ self.salt)

    def _seeded_block(self, task: FetchTask) -> Block:
        if self.stacks_at_once and not self.draws:
            block = self._stacked_at_once(task.index)
            if block is not None:
                return block
            self.stacks_at_once = False
        if not self.batcher.collate:
            return self.batcher(*self._examples(task.index, task.seeds), task.sizes, task.unstacked)
        steps = []
        for part in step_slices(task.sizes):
            examples, numbers = self._examples(task.index[part], task.seeds[part])
            self._seed(task.seeds[part.start] ^ 1)  # `collate` may draw too
            steps.append(self.batcher.step(examples, numbers))
        return self.batcher.block(steps)

    def _stacked_at_once(self, index: list[int]) -> Block | None:
        if self.batcher.collate or self.samples or _is_batched(self.source):
            return None
        with self._noticing_draws():
            block = stack_at_once(self.source, index, self.batcher.fields, self.current)
        self.current[0] = ALL
        return None if self.draws else block

    def _examples(self, index: list[int], seeds: list[int]) -> tuple[list[Any], list[int]]:
        """The examples `index`, and the number of each one's item."""
        if not self.samples:
            return self.items(index, seeds), index
        examples = samples.fetch_samples(self.items, index, seeds, self.samples)
        return examples, [number // self.samples for number in index]

    def items(self, index: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        if _is_batched(self.source) and not self.draws:
            with self._noticing_draws():
                items = self._together(index, seeds)
            if not self.draws:
                return items
        elif self.seeded and not self.draws:
            with self._noticing_draws():
                items = self._singly(index, None)
            if not self.draws:
                return items
        # Unseeded draws would depend on the batch's other items, and so on the number of ranks.
        return self._singly(index, seeds if self.seeded else None)

    def refills(self, number: int) -> bool:
        """Whether fetching another item changes item `number`, which was fetched before."""
        first = retrying(f"item {number}", lambda: self.source[number])
        before = checksums(first)
        with suppress(DataError):  # it is reported when its turn comes
            self.items([len(self.source) - 1], [0])
        return checksums(first) != before

    def _together(self, index: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        try:
            items = retrying("the source", lambda: list(self.source.__getitems__(list(index))))
        except StorageError:
            raise
        except Exception:
            fault = current_error(f"The source failed on the items {list(index)}")
            self._singly(index, seeds if self.seeded else None)  # raises for the item at fault
            raise fault from None
        if len(items) != len(index):
            raise DataError(f"__getitems__ gave {len(items)} items for {len(index)} numbers.")
        return items

    def _singly(self, index: Sequence[int], seeds: Sequence[int] | None) -> list[Any]:
        source = self.source
        current = self.current
        get_many = getattr(source, "__getitems__", None)
        budgets: defaultdict[int, RetryBudget] = defaultdict(RetryBudget)
        items: list[Any] = []
        while len(items) < len(index):
            try:
                for place, number in enumerate(index[len(items) :], len(items)):
                    current[0] = number
                    if seeds:
                        self._seed(seeds[place], number)
                    item = get_many([number])[0] if get_many else source[number]
                    items.append(copy_item(item))
            except Exception as error:
                if not budgets[place].wait(f"item {number}", error):
                    raise current_error(f"The source failed on item {number}") from None
        current[0] = ALL
        return items


def _is_batched(source: Any) -> bool:
    """Whether the source really fetches many items at once.

    PyTorch's `Subset` has `__getitems__` even where it can only loop over the items.
    """
    if _is_stock(source, "Subset"):
        return _is_batched(source.dataset)
    return callable(getattr(source, "__getitems__", None))


def _dataset_with(source: Any, number: int) -> Any:
    """The dataset that holds item `number`, inside PyTorch's `Subset` and `ConcatDataset`."""
    if _is_stock(source, "Subset"):
        return _dataset_with(source.dataset, source.indices[number])
    if _is_stock(source, "ConcatDataset"):
        ends = source.cumulative_sizes
        number = int(number) % len(source)
        place = bisect.bisect_right(ends, number)
        return _dataset_with(source.datasets[place], number - (ends[place - 1] if place else 0))
    return source


def _is_stock(source: Any, name: str) -> bool:
    """Whether `source` is exactly PyTorch's class `name`, and not a subclass."""
    return type(source) in loaded_classes("torch.utils.data", name)


class _Slots:
    """Shared memory with a number for each task under way: the item that is being fetched.

    It is unpickled in a worker as a view of the same `values`.
    """

    def __init__(self, count: int) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(_IDLE.to_bytes(8, sys.byteorder, signed=True) * count)
        self.values = memoryview(mmap.mmap(self.file.fileno(), 0)).cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_slots, (DupFd(self.file.fileno()),)


def _map_slots(inherited: Any) -> memoryview:
    return memoryview(mmap.mmap(inherited.detach(), 0)).cast("q")


def pickled(fetcher: Fetcher) -> bytes:
    remedy = "Open its files and connections in __getitem__, or pass threads=True, or workers=0."
    return workers.pickled(fetcher, "The source", remedy)


def fetch_in_processes(
    fetcher: Fetcher, tasks: Iterable[FetchTask], count: int
) -> Generator[Any, None, None]:
    """Yields each task's block, in order. It raises `DataError` if a worker dies."""
    depth = 3 * count
    task_in_slot = {}
    slots = _Slots(depth)

    def numbered() -> Iterator[tuple[int, FetchTask]]:
        for number, task in enumerate(tasks):
            task_in_slot[number % depth] = task
            yield number % depth, task

    try:
        with workers.worker_pool(count, pickled(fetcher), slots) as pool:
            yield from map_ahead(pool, _work, numbered(), depth, cancel=False)
    except BrokenExecutor as error:
        fetching = _being_fetched(slots.values, task_in_slot, fetcher.samples or 1)
        reason = " ".join(str(error).split())
        raise SystemFault(
            f"A worker process died, with {fetching} being fetched ({reason}). "
            "If memory ran out, use fewer workers. With workers=0, a crash shows its cause."
        ) from None
    finally:
        slots.file.close()


def _being_fetched(slots: memoryview, tasks: Mapping[int, FetchTask], samples: int) -> str:
    """The items that the workers are fetching, in words."""
    descriptions = []
    for slot, task in tasks.items():
        if slots[slot] == ALL:
            numbers = list(dict.fromkeys(number // samples for number in task.index))
            more = f" and {len(numbers) - _LISTED} more" * (len(numbers) > _LISTED)
            descriptions.append(f"the items {numbers[:_LISTED]}{more}")
        elif slots[slot] != _IDLE:
            descriptions.append(f"item {slots[slot]}")
    return " and ".join(descriptions) or "no item"


def _work(numbered: tuple[int, FetchTask]) -> Any:
    fetcher, slots = workers.own_work("the source")
    slot, task = numbered
    fetcher.current = slots[slot:]
    slots[slot] = ALL
    try:
        return fetcher(task)
    finally:
        slots[slot] = _IDLE
