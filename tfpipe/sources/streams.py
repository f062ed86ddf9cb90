"""Reading a stream of unknown length: in order, shuffled, and divided among ranks."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe import seeding
from tfpipe.errors import DataError, UsageError, in_fixed_order
from tfpipe.plan import ORDER, RUNS, Plan, random_bits
from tfpipe.seeding.held import Held, held_by
from tfpipe.sources.batching import failure
from tfpipe.sources.nesting import copied, is_samples
from tfpipe.sources.own_share import as_another_rank
from tfpipe.storage.retries import Patience
from tfpipe.world import World, current_world

Numbered = tuple[int, Any]
RESTART_ADVICE = (
    "The factory must start the stream anew, with the same items, each time that it is called: "
    "open files inside it, and draw random numbers from the global generators."
)
_ITEMS_PER_TURN = 256  # read each time that the global generators are borrowed


class _NoStream(Exception):
    """The factory returned no usable stream. This is a `UsageError`, unlike the stream's faults."""


@dataclass(frozen=True)
class Stream:
    factory: Callable[..., Iterable[Any]]
    takes: tuple[str, ...]  # which of the arguments "world" and "epoch" the factory takes
    held: Held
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
        done, waits = 0, defaultdict[int, Patience](Patience)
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
                if not waits[done].wait("the stream", error):
                    raise

    def _from_start(self, seed: int, epoch: int, world: World, turn: int) -> Iterator[Any]:
        bits = int(random_bits(np.array([world.rank]), ORDER, seed, epoch)[0])
        given, state, source = {"world": world, "epoch": epoch}, None, None
        for start in itertools.count(0, turn):
            some: list[Any] = []
            with self.held.borrowed(bits), self._as_rank_of(world):
                try:
                    if source is None or state is None:
                        source = self._start({name: given[name] for name in self.takes})
                    else:
                        seeding.restore(state[0])
                        self.held.restore(state[1])
                    for item in itertools.islice(source, turn):
                        some.append(copied(item))
                except _NoStream as error:
                    raise UsageError(*error.args) from None
                except Exception:
                    raise failure(f"The stream failed at item {start + len(some)}") from None
                state = seeding.state(), self.held.state()
            yield from some
            if len(some) < turn:
                return

    def _as_rank_of(self, world: World) -> AbstractContextManager[None]:
        """A dataset may take its share by the launcher's variables, and not by `world`."""
        own = current_world()
        if self.shards_itself and world.size == own.size and world.rank != own.rank:
            return as_another_rank(self.factory, own.rank, world.rank)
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
        world = world if self.shards_itself else World()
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
    held = held_by(factory, transforms_only=True)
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
