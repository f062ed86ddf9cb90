"""Reading a stream of unknown length: in order, shuffled, and divided among ranks."""

import inspect
import itertools
import operator
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from tfpipe import seeding
from tfpipe.arguments import in_fixed_order
from tfpipe.core.items import copy_item, is_samples
from tfpipe.distributed.world import RANK_VARIABLES, World, current_world
from tfpipe.errors import DataError, UsageError, current_error
from tfpipe.plan.order import Plan
from tfpipe.plan.randomness import ORDER, RUNS, random_bits
from tfpipe.seeding import HeldGenerators, generators_of
from tfpipe.storage.faults import RetryBudget

Numbered = tuple[int, Any]
RESTART_ADVICE = (
    "The factory must start the stream anew, with the same items, each time that it is called: "
    "open files inside it, and draw random numbers from the global generators."
)
_ITEMS_PER_TURN = 256  # read each time that the global generators are seeded

_RANK_NAME = re.compile(
    r"_*((global|world|node|ddp|dist|dp|my)_?)?rank|(process|shard)_(index|id)", re.IGNORECASE
)
_RANK_FUNCTIONS = {"torch.distributed": "get_rank", "jax": "process_index"}
_DEPTH = 4  # of the objects that are searched: enough for a wrapped dataset's settings

Setter = Callable[[Any], object]


class _NoStream(Exception):
    """The factory returned no usable stream. This is a `UsageError`, unlike the stream's faults."""


@dataclass(frozen=True)
class Stream:
    factory: Callable[..., Iterable[Any]]
    takes: tuple[str, ...]  # which of the arguments "world" and "epoch" the factory takes
    held: HeldGenerators
    samples: bool  # whether a list of dicts is several items

    @property
    def shards_itself(self) -> bool:
        return "world" in self.takes

    def items(
        self, seed: int, epoch: int, world: World, turn: int = _ITEMS_PER_TURN
    ) -> Iterator[Any]:
        """Yields the stream's items, with the random generators seeded from `seed` and `epoch`.

        So all ranks see the same stream. It reads `turn` items at a time, and in between gives the
        generators their own state back. After a passing fault, it starts anew and skips ahead.
        """
        done = 0
        budgets = defaultdict[int, RetryBudget](RetryBudget)
        while True:
            try:
                stream = self._from_start(seed, epoch, world, turn)
                if sum(1 for _ in itertools.islice(stream, done)) < done:
                    raise UsageError(f"After a fault, the stream ended sooner. {RESTART_ADVICE}")
                for item in stream:
                    done += 1
                    yield item
                return
            except DataError as error:
                if not budgets[done].wait("the stream", error):
                    raise

    def _from_start(self, seed: int, epoch: int, world: World, turn: int) -> Iterator[Any]:
        bits = int(random_bits(np.array([world.rank]), ORDER, seed, epoch)[0])
        given = {"world": world, "epoch": epoch}
        state = None
        source = None
        for start in itertools.count(0, turn):
            items: list[Any] = []
            with self.held.temporary_seed(bits), self._as_rank_of(world):
                try:
                    if source is None or state is None:
                        source = self._start({name: given[name] for name in self.takes})
                    else:
                        seeding.restore_globals(state[0])
                        self.held.restore(state[1])
                    for item in itertools.islice(source, turn):
                        items.append(copy_item(item))
                except _NoStream as error:
                    raise UsageError(*error.args) from None
                except Exception:
                    raise current_error(f"The stream failed at item {start + len(items)}") from None
                state = seeding.global_state(), self.held.state()
            yield from items
            if len(items) < turn:
                return

    def _as_rank_of(self, world: World) -> AbstractContextManager[None]:
        """A dataset may take its share by the launcher's variables, and not by `world`."""
        running = current_world()
        if self.shards_itself and world.size == running.size and world.rank != running.rank:
            return as_another_rank(self.factory, running.rank, world.rank)
        return nullcontext()

    def _start(self, arguments: dict[str, Any]) -> Iterator[Any]:
        made = self.factory(**arguments)
        if not (isinstance(made, Iterable) or hasattr(made, "__getitem__")):
            raise _NoStream(f"The factory must yield items, but it returned {made!r:.100}.")
        for item in in_fixed_order(made):
            if self.samples and is_samples(item):
                yield from item
            else:
                yield item

    def chunks(self, plan: Plan, buffer: int, epoch: int, world: World) -> Iterator[list[Numbered]]:
        """What `world` reads for each step: its own rows if the factory shards, else all rows."""
        if not self.shards_itself:
            world = World()
        numbers = itertools.count(world.rank, world.size)
        numbered: Iterator[Numbered] = zip(
            numbers, self.items(plan.seed, epoch, world), strict=False
        )
        if plan.shuffle:
            numbered = _shuffled(numbered, buffer, (RUNS, plan.seed, epoch, world.rank))
        rows = plan.global_batch_size // world.size
        while chunk := list(itertools.islice(numbered, rows)):
            if len(chunk) == rows or plan.remainder == "pad":
                yield chunk


def as_stream(factory: Any, samples: bool) -> Stream:
    if isinstance(factory, Iterator):
        raise UsageError(
            f"An iterator lasts one epoch. Pass the function that makes it. {RESTART_ADVICE}"
        )
    # Seed only transforms. Other generators may decide the order, which must be equal on all ranks.
    held = generators_of(factory, transforms_only=True)
    if isinstance(factory, Iterable) and not inspect.isclass(factory):

        def start(epoch: int) -> Iterable[Any]:
            if hasattr(factory, "set_epoch"):
                factory.set_epoch(epoch)
            return factory

        return Stream(start, ("epoch",), held, samples)
    if not callable(factory):
        raise UsageError(
            f"from_iterable takes a generator function or an iterable, not {factory!r:.100}."
        )
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError as error:
        raise UsageError(f"Call {factory!r:.100} in a function, and pass that.") from error
    takes = tuple(name for name in ("world", "epoch") if name in parameters)
    for name, parameter in parameters.items():
        needed = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
        if needed and name not in takes:
            raise UsageError(f"The factory may take `world` and `epoch`, but it needs {name!r}.")
    return Stream(factory, takes, held, samples)


def _shuffled(source: Iterator[Any], size: int, key: tuple[int, ...]) -> Generator[Any, None, None]:
    """Shuffles through a buffer of `size` items, as `tf.data.Dataset.shuffle` does."""
    blocks = (random_bits(np.arange(n, n + 1024), *key).tolist() for n in itertools.count(0, 1024))
    draws = itertools.chain.from_iterable(blocks)
    buffer = list(itertools.islice(source, size))
    for item in source:
        place = next(draws) % size
        yield buffer[place]
        buffer[place] = item
    while buffer:
        place = next(draws) % len(buffer)
        buffer[place], buffer[-1] = buffer[-1], buffer[place]
        yield buffer.pop()


@contextmanager
def as_another_rank(factory: Any, rank: int, other: int) -> Iterator[None]:
    """Inside, the launchers' variables, and those in `factory` that hold `rank`, say `other`."""
    with ExitStack() as stack:

        def swap(assign: Setter, before: object, now: object) -> None:
            stack.callback(assign, before)
            assign(now)

        for name in filter(os.environ.__contains__, RANK_VARIABLES):
            swap(partial(operator.setitem, os.environ, name), os.environ[name], str(other))
        for home, name in _RANK_FUNCTIONS.items():
            module = sys.modules.get(home)
            if module:
                swap(partial(setattr, module, name), getattr(module, name), lambda *_, **__: other)
        for assign in _held_ranks(factory, rank):
            swap(assign, rank, other)
        yield


def _held_ranks(factory: Any, rank: int) -> list[Setter]:
    """A setter for each variable that `factory` can reach, and that holds the rank by that name."""
    setters: list[Setter] = []
    owners = [factory]
    seen = {id(factory)}
    for _ in range(_DEPTH):
        reached = []
        for owner in owners:
            entries = itertools.islice(seeding.entries(owner), seeding.SAMPLED_ENTRIES)
            for name, value in [*seeding.references(owner), *entries]:
                if type(value) is int and value == rank and _RANK_NAME.fullmatch(name):
                    setters += _setters(owner, name)
                elif not issubclass(type(value), seeding.ATOMS) and id(value) not in seen:
                    seen.add(id(value))
                    reached.append(value)
        owners = reached
    return setters


def _setters(owner: Any, name: str) -> list[Setter]:
    """The way to assign to that variable, if there is one."""
    if isinstance(owner, dict):
        return [partial(dict.__setitem__, owner, name)]
    if isinstance(owner, type):
        return [partial(setattr, owner, name)]
    if not isinstance(owner, FunctionType):
        return [partial(object.__setattr__, owner, name)]
    cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
    if name in cells:
        return [partial(setattr, cells[name], "cell_contents")]
    spaces = [owner.__kwdefaults__ or {}, owner.__globals__]
    space = next((space for space in spaces if name in space), None)
    if space is None:
        return []
    return [partial(operator.setitem, space, name)]
