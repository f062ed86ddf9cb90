"""Indexed shards as a source."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays, Block
from tfpipe.plan import Rows
from tfpipe.records import examples, features
from tfpipe.records.features import Feature
from tfpipe.records.raw import RawFeature
from tfpipe.records.store import OpenStore, Store
from tfpipe.source import Field, ThreadedSource
from tfpipe.storage import cache
from tfpipe.tables.columns import names_a_person, person_columns


class RecordSource(ThreadedSource):
    """Reads and parses the features that need no TensorFlow. The others stay in the field `record`.

    Attributes:
        own: The features that are parsed here.
        direct: The name of the one that goes from the file into the batch without a copy.
        rest: The remainder of the feature spec, which TensorFlow parses.
        complete: Whether the spec should name all of a record's features, as with "auto".
    """

    def __init__(
        self,
        store: Store,
        spec: Any,
        complete: bool,
        workers: int,
        column_names: Sequence[str],
        read_columns: Callable[[Sequence[str]], Arrays],
    ) -> None:
        self.store, self.complete, self.workers = store, complete, workers
        self._column_names, self._read_columns = column_names, read_columns
        self.identity = cache.digest([shard.index.digest for shard in store.shards])
        self.paces = [store.pace]
        named = spec if isinstance(spec, Mapping) else {}
        self.own = {name: f for name, f in named.items() if isinstance(f, Feature)}
        raw = {name: f for name, f in named.items() if isinstance(f, RawFeature)}
        self.direct = max(raw, key=lambda name: raw[name].nbytes, default=None)
        if (name := self.direct) is not None:
            given = raw[name]
            self.own[name] = Feature(given.field or name, "raw", (*given.shape,), given.numpy_dtype)
        elif (name := features.largest(self.own)) is not None:
            last = self.own[name]
            self.direct = None if last.varies or last.dtype != last.stored_dtype else name
        self.rest = {name: feature for name, feature in named.items() if name not in self.own}
        self._whole = bool(self.rest or not named)
        self.fields = features.fields_of(self.own)
        self.fields |= {"record": Field((), object)} if self._whole else {}

    def __len__(self) -> int:
        return len(self.store)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        found = self._read_columns(self._column_names)
        listed = {k: f for k, f in self.own.items() if k in found and f.encoding != "raw"}
        # Give a column the shape that its feature has in a batch, even if that is (1,).
        return found | {k: found[k].reshape(len(self), *f.shape) for k, f in listed.items()}

    def groups(self) -> Mapping[str, np.ndarray]:
        """The features that name a person, whether or not they are parsed or columns."""
        with closing(OpenStore(self.store)) as opened:
            (first,) = opened.read(np.zeros(1, np.int64), 0)
        return person_columns(
            self._read_columns([*filter(names_a_person, examples.features(first))])
        )

    def locate(self, number: int) -> str:
        return self.store.locate(number)

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], Block]]:
        small = {name: feature for name, feature in self.own.items() if name != self.direct}

        def block(rows: Rows) -> Block:
            arrays: Arrays = {}
            if self.direct is None:
                records = opened.read(rows.index, rows.epoch)
            else:
                last = self.own[self.direct]
                records, arrays[last.field] = features.read_last(opened, rows, self.direct, last)
            if small or self.complete:
                parsed = features.parse(
                    records, small, lambda n: self.locate(rows.index[n]), self.complete
                )
                arrays = parsed | arrays
            return {"record": np.array(records, object), **arrays} if self._whole else arrays

        if self.store.stage:
            self.store.stage.start()
        with closing(OpenStore(self.store)) as opened:
            yield block
