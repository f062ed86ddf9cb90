"""`from_iterable`: a generator function or an `IterableDataset`."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any, cast

from tfpipe import seeding
from tfpipe.blocks import Block, as_rows
from tfpipe.errors import DataError, UsageError, check_int, check_not_a_path
from tfpipe.pipeline import Pipeline
from tfpipe.plan import FOREVER, Rows
from tfpipe.source import Source, rows_in_a_mebibyte
from tfpipe.sources import fields, items, samples, streams
from tfpipe.sources.batching import Batcher, Collate
from tfpipe.sources.own_share import as_another_rank
from tfpipe.sources.stream_plan import NO_LENGTH, ItemRows, StreamPlan
from tfpipe.sources.streams import RESTART_ADVICE
from tfpipe.storage import cache
from tfpipe.world import World, current_world

_COMPARED = 4  # items at the stream's start
_TAKE_WORLD = "If it takes its rank's share itself, pass `lambda world: dataset`."


def from_iterable(
    factory: Any,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    shuffle_buffer: int = 1024,
    spec: fields.Spec = None,
    collate: Collate | None = None,
) -> Pipeline:
    """Returns a pipeline over a stream of unknown length.

    `factory` is a generator function, or an iterable such as an `IterableDataset`. It must start
    anew, with the same items, each time that it is called or iterated. A function may take the
    arguments `epoch` and `world`. If it takes `world`, it must yield only that rank's share.
    Otherwise every rank reads the whole stream, and keeps its own rows.

    `shuffle_buffer` is the number of items that are kept in memory to be shuffled. The items,
    `spec` and `collate` are as in `from_source`. `global_batch_size`, `seed`, `shuffle`,
    `remainder` and `world` are as for every builder.

    It raises `UsageError` for wrong arguments, such as an iterator, or a stream that depends on the
    rank without taking `world`. It raises `DataError` if the stream is empty, fails, or begins
    with another item the second time.
    """
    check_int("shuffle_buffer", shuffle_buffer)
    check_int("seed", seed, 0)
    check_not_a_path("from_iterable", factory)
    fields.check_options(world, spec, collate)
    world = world or current_world()
    stream = streams.as_stream(factory, samples.takes_samples(collate))
    starts = [list(itertools.islice(stream.items(seed, 0, World(), 1), 1)) for _ in range(2)]
    if not all(starts):
        raise DataError(f"The stream is empty, or used up. {RESTART_ADVICE}")
    if len({cache.digest(items.contents(start[0])) for start in starts}) > 1:
        raise DataError(f"The stream began with another item the second time. {RESTART_ADVICE}")
    if world.size > 1 and not stream.shards_itself:
        _check_whole(stream, factory, seed, world)
    first, order = starts[0][0], (global_batch_size, seed, shuffle, remainder)
    plan = StreamPlan(
        FOREVER, *order, stream=stream, buffer=shuffle_buffer, world=world, spare=first
    )
    return Pipeline(plan, world, StreamSource(plan, fields.learn(first, collate, spec)))


def _check_whole(stream: streams.Stream, factory: Any, seed: int, world: World) -> None:
    """Raises `UsageError` if the stream would begin with other items on another rank."""

    def start() -> list[list[object]]:
        some = stream.items(seed, 0, World(), _COMPARED)
        return list(map(items.contents, itertools.islice(some, _COMPARED)))

    own = start()
    other = (world.rank + 1) % world.size
    with as_another_rank(factory, world.rank, other), suppress(DataError):
        if start() == own:
            return
    raise UsageError(f"The stream depends on the rank, and would be divided twice. {_TAKE_WORLD}")


class StreamSource(Source):
    """A source without a length. Its plan reads the items, and it turns them into arrays."""

    background = False  # the stream draws from the global generators, and may talk to other ranks

    def __init__(self, plan: StreamPlan, batcher: Batcher) -> None:
        self.batcher, self.fields, self.first = batcher, batcher.kinds, plan.spare
        ranks = plan.stream.shards_itself and plan.world.size
        self.identity = cache.digest([plan.buffer, ranks, *map(str, self.fields.values())])
        self.whole_on_each_rank = not plan.stream.shards_itself
        self.rows_per_read = 1 if plan.among_ranks else rows_in_a_mebibyte(self.fields, 1024)

    def __len__(self) -> int:
        raise UsageError(NO_LENGTH)

    def facts(self) -> dict[str, object]:
        with seeding.borrowed(0):
            block = self.batcher([self.first], [0], [1])
        return {fields.sample_title(k): fields.summary(as_rows(v)) for k, v in block.items()}

    def checked_among_ranks(self) -> dict[str, object]:
        if not self.whole_on_each_rank:
            return {}
        return {f"the stream's first item ({_TAKE_WORLD})": cache.digest(self.facts())[:8]}

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        for rows in cast(Iterator[ItemRows], requests):
            yield self.batcher(rows.items, rows.index.tolist(), rows.sizes.tolist())
