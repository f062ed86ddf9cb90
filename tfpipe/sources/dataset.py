"""A dataset with `__getitem__` as a source."""

import itertools
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.blocks import Block
from tfpipe.errors import UsageError
from tfpipe.parallel import threaded
from tfpipe.plan import AUGMENT, Rows, random_bits
from tfpipe.source import Source, rows_in_a_mebibyte
from tfpipe.sources import fields, samples
from tfpipe.sources import workers as processes
from tfpipe.sources.batching import Batcher, Collate
from tfpipe.sources.fetching import Fetcher, Task
from tfpipe.sources.nesting import is_samples
from tfpipe.storage import cache
from tfpipe.storage.retries import retrying


class DatasetSource(Source):
    """Reads a dataset in which each item is one example, or a list of `count` examples."""

    def __init__(
        self, dataset: Any, workers: int, threads: bool, spec: fields.Spec, collate: Collate | None
    ) -> None:
        self.workers, self.threads = workers, threads
        fetcher = Fetcher(dataset, Batcher(collate))
        with fetcher.borrowed(0, 0):
            first = fetcher.items([0], [0])[0]
            if threads and workers > 1 and fetcher.refills():
                raise UsageError(
                    "The source fills one array for all its items, so threads would mix them up. "
                    "Leave out threads=True."
                )
            if is_samples(first) and samples.takes_samples(collate):
                first, fetcher.samples = first[0], len(first)
            fetcher.batcher = fields.learn(first, collate, spec)
        seeded = not (threads and workers)
        self.fetcher = replace(fetcher, seeded=seeded, draws=seeded and fetcher.draws)
        if workers and not threads:
            processes.pickled(self.fetcher)  # to fail now, and not inside the graph
        self.fields, self.count = fetcher.batcher.kinds, fetcher.samples or 1
        self.size = retrying("the source", lambda: len(dataset)) * self.count
        several = [self.count] * (self.count > 1)
        self.identity = cache.digest(fields.identity(dataset, self.fields) + several)
        self.rows_per_read = rows_in_a_mebibyte(self.fields, 1024)
        # Without workers, the items draw from the same global generators as the user's loop.
        self.background = workers > 0

    def __len__(self) -> int:
        return self.size

    def groups(self) -> Mapping[str, np.ndarray]:
        if self.count == 1:
            return super().groups()
        return {f"item of {self.identity}": self.columns[samples.ITEM], **super().groups()}

    def facts(self) -> dict[str, object]:
        return self._samples

    @cached_property
    def _samples(self) -> dict[str, object]:
        """Digests of a few items, for the fingerprint.

        The dataset's own generators get a new seed for each reading, so the fields that they change
        are left out. Stored runs have no digest of those fields.
        """
        fetcher, readings = replace(self.fetcher, seeded=True), itertools.count()

        def read(number: int) -> Block:
            fetcher.salt = int(random_bits(np.array([next(readings)]), AUGMENT)[0])
            return fetcher(Task([number], [0], [1], 0))

        return fields.samples(read, self.size)

    def locate(self, number: int) -> str:
        item, sample = divmod(number, self.count)
        return f"Sample {sample} of item {item}" if self.count > 1 else super().locate(number)

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        fetcher, tasks = replace(self.fetcher), map(self._task, requests)
        if not self.workers:
            return (fetcher(task) for task in tasks)
        if self.threads:
            return threaded(fetcher, tasks, self.workers, name="source")
        return processes.fetch(fetcher, tasks, self.workers)

    def _task(self, rows: Rows) -> Task:
        seeds = samples.item_bits(rows, self.count)
        return Task(rows.index.tolist(), seeds.tolist(), rows.sizes.tolist(), rows.epoch)
