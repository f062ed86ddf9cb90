"""A dataset with `__getitem__` as a source."""

from collections.abc import Generator, Iterator
from functools import cached_property
from typing import Any

from tfpipe import seeding
from tfpipe.blocks import Block
from tfpipe.parallel import threaded
from tfpipe.plan import Rows
from tfpipe.source import Source, rows_in_a_mebibyte
from tfpipe.sources import fields
from tfpipe.sources import workers as processes
from tfpipe.sources.fetching import Batcher, Collate, Fetcher
from tfpipe.storage import cache


class DatasetSource(Source):
    def __init__(
        self, dataset: Any, workers: int, threads: bool, spec: fields.Spec, collate: Collate | None
    ) -> None:
        self.size, self.workers, self.threads = len(dataset), workers, threads
        self.fetcher = Fetcher(dataset, Batcher(None), seeded=not (threads and workers))
        with seeding.borrowed(0):
            self.fetcher.batcher = fields.learn(self.fetcher.items([0], [0])[0], collate, spec)
        if workers and not threads:
            processes.pickled(self.fetcher)  # to fail now, and not inside the graph
        self.fields = self.fetcher.batcher.kinds
        self.identity = cache.digest(fields.identity(dataset, self.fields))
        self.rows_per_read = rows_in_a_mebibyte(self.fields, 1024)
        # Without workers, the items draw from the same global generators as the user's loop.
        self.background = workers > 0

    def __len__(self) -> int:
        return self.size

    def facts(self) -> dict[str, object]:
        return self._samples

    @cached_property
    def _samples(self) -> dict[str, object]:
        seeded = Fetcher(self.fetcher.source, self.fetcher.batcher, seeded=True)
        return fields.samples(lambda n: seeded([n], [0], [1]), self.size)

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        tasks = (
            (rows.index.tolist(), rows.bits.tolist(), rows.sizes.tolist()) for rows in requests
        )
        if not self.workers:
            return (self.fetcher(*task) for task in tasks)
        if self.threads:
            return threaded(lambda task: self.fetcher(*task), tasks, self.workers, name="source")
        return processes.fetch(self.fetcher, tasks, self.workers)
