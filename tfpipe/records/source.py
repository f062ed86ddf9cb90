"""Indexed shards as a source."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays, Block
from tfpipe.errors import DataError
from tfpipe.plan import Rows
from tfpipe.records import raw
from tfpipe.records.raw import FloatFeature
from tfpipe.records.store import OpenStore, Store
from tfpipe.source import Field, ThreadedSource
from tfpipe.storage import cache


class RecordSource(ThreadedSource):
    """It reads the features that need no TensorFlow, and leaves the others as `record`.

    Attributes:
        direct: The name and spec of the raw feature that goes from the file into the batch.
        floats: The small features that are read here too.
        rest: What remains of the feature spec, for the graph.
    """

    def __init__(
        self, store: Store, spec: Any, parallel_reads: int, columns: Callable[[], Arrays]
    ) -> None:
        self.store, self.workers, self._columns = store, parallel_reads, columns
        self.identity = cache.digest([shard.digest for shard in store.shards])
        named = spec if isinstance(spec, Mapping) else {}
        self.direct = raw.largest_raw(named)
        self.floats = {name: f for name, f in named.items() if isinstance(f, FloatFeature)}
        fields = {name: Field((f.count,), np.float32) for name, f in self.floats.items()}
        done = set(fields)
        if self.direct:
            name, feature = self.direct
            fields[feature.field or name] = Field(feature.shape, feature.numpy_dtype)
            done.add(name)
        self.rest = {name: feature for name, feature in named.items() if name not in done}
        self.fields = fields if named and not self.rest else fields | {"record": Field((), object)}

    def __len__(self) -> int:
        return len(self.store)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        found = self._columns()  # floats have the batches' shape, even if there is only one
        return found | {k: found[k].reshape(len(self), -1) for k in self.floats if k in found}

    def locate(self, number: int) -> str:
        return self.store.locate(number)

    def open(self) -> Callable[[Rows], Block]:
        opened = OpenStore(self.store)

        def block(rows: Rows) -> Block:
            if self.direct:
                name, feature = self.direct
                records, values = raw.read_raw(opened, rows, name, feature)
                arrays = {feature.field or name: values}
            else:
                records, arrays = opened.read(rows.index), {}
            for name, floats in self.floats.items():
                arrays[name] = self._floats(records, rows.index, name, floats.count)
            return {"record": np.array(records, object), **arrays} if self._whole else arrays

        return block

    @property
    def _whole(self) -> bool:
        return self.fields.get("record") == Field((), object)

    def _floats(self, records: list[bytes], index: np.ndarray, name: str, count: int) -> np.ndarray:
        size = 4 * count
        mark = raw.entry_opening(name, size, floats=True)
        values = [raw.read_floats(record, name, mark, size) for record in records]
        for row in (row for row, value in enumerate(values) if len(value) != size):
            raise DataError(
                f"{self.locate(index[row])} has no feature {name!r} of {count} floats. "
                "Write that file again."
            )
        return np.frombuffer(bytearray().join(values), "<f4").reshape(-1, count)
