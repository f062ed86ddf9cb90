"""Keeps builders running that pass `Pipeline` a `Reader`. New ones subclass `Source`."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from tfpipe.blocks import Block
from tfpipe.plan import Plan, Rows
from tfpipe.source import Field, Source


@dataclass(frozen=True)
class Reader:
    read: Callable[[Iterator[Rows]], Generator[Block, None, None]]
    spec: dict[str, Any]  # a tf.TensorSpec for one row of each field
    source: str
    block: int = 1  # steps in a request

    def as_source(self, plan: Plan, batch_size: int) -> Source:
        return _Adapted(self, plan.size, self.block * batch_size)


class _Adapted(Source):
    def __init__(self, reader: Reader, size: int, rows_per_read: int) -> None:
        self.reader, self.size = reader, size
        self.identity, self.rows_per_read = reader.source, rows_per_read
        self.fields = {k: Field(s.shape, s.dtype.as_numpy_dtype) for k, s in reader.spec.items()}

    def __len__(self) -> int:
        return self.size

    def read(self, requests: Iterator[Rows]) -> Generator[Block, None, None]:
        return self.reader.read(requests)
