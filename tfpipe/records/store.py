"""Reads records by number from indexed shards, checking every CRC."""

import functools
import os
from collections.abc import Iterator, Sequence

import numpy as np

from tfpipe.errors import DataError
from tfpipe.records.framing import FOOTER, HEADER, OVERHEAD, REMEDY, crc32c, header_for, masked
from tfpipe.records.index import Shard
from tfpipe.storage import cache

MAX_OPEN_FILES = 96
_MAX_RUN = 256  # records in one system call, which takes at most 1,024 buffers
_READ_BYTES = 2**24

_header_for = functools.lru_cache(4096)(header_for)


class _Handle:
    """Closes when its last reference goes, so evicting one that a thread is using is safe."""

    fd = -1

    def __init__(self, shard: Shard) -> None:
        try:
            self.fd = os.open(shard.path, os.O_RDONLY)
        except OSError as error:
            raise DataError(f"Can't open {shard.name}: {error.strerror}.") from error
        if cache.stamp(self.fd)[:2] != shard.stamp[:2]:
            raise DataError(f"{shard.name} changed after it was indexed. Build the pipeline again.")

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        if self.fd >= 0:
            close(self.fd)


class Store:
    """The records of several shards, numbered end to end."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.ends = np.cumsum([len(shard) for shard in shards])
        self.offsets = np.concatenate([shard.offsets[:-1] for shard in shards])
        self.sizes = np.concatenate([np.diff(shard.offsets) for shard in shards])

    def __len__(self) -> int:
        return len(self.offsets)

    def locate(self, index: int) -> str:
        file = int(np.searchsorted(self.ends, index, "right"))
        shard = self.shards[file]
        return f"{shard.name}, record {index - self.ends[file] + len(shard)}"


class OpenStore:
    """Open files on a `Store`. Threads may share it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._open = functools.lru_cache(MAX_OPEN_FILES)(lambda file: _Handle(store.shards[file]))

    def read(self, index: np.ndarray, tails: Sequence[memoryview] | None = None) -> list[bytes]:
        """The records. With `tails`, which are equally long, each one's end goes there instead."""
        sizes = self.store.sizes[index] - OVERHEAD
        bodies = tails or [memoryview(bytearray())] * len(index)
        tail = len(bodies[0])
        # All else goes to one buffer: per record its header, its head and its footer.
        ends = np.cumsum(sizes + (OVERHEAD - tail)).tolist()
        starts = [0, *ends]
        rest = np.empty(ends[-1], np.uint8).data

        for file, offset, size, rows in self._runs(index):
            buffers: list[memoryview] = []
            for row in rows:
                cut = ends[row] - FOOTER.size
                buffers += rest[starts[row] : cut], bodies[row], rest[cut : ends[row]]
            handle = self._open(file)
            try:
                complete = os.preadv(handle.fd, buffers, offset) == size
            except OSError as error:
                raise self._fault(index[rows[0]], f"can't be read: {error.strerror}") from error
            if not complete:
                raise self._fault(index[rows[-1]], "is truncated")

        heads = []
        for row, size in enumerate(sizes.tolist()):
            first, cut = starts[row] + HEADER.size, ends[row] - FOOTER.size
            head = bytes(rest[first:cut])
            crc = crc32c(bodies[row], crc32c(head)) if tail else crc32c(head)
            framed = rest[starts[row] : first] == _header_for(size)
            if not framed or masked(crc) != FOOTER.unpack_from(rest, cut)[0]:
                raise self._fault(index[row], "is damaged: its checksum is wrong")
            heads.append(head)
        return heads

    def _runs(self, index: np.ndarray) -> Iterator[tuple[int, int, int, list[int]]]:
        """The file, offset, size and rows of each stretch of neighbouring records."""
        rows = np.argsort(index)
        index = index[rows]
        files = np.searchsorted(self.store.ends, index, "right")
        offsets, sizes = self.store.offsets[index], self.store.sizes[index]
        first = np.ones(len(index), bool)
        first[1:] = (np.diff(index) != 1) | (np.diff(files) != 0)
        first[::_MAX_RUN] = True
        first[1:] |= np.diff(np.cumsum(sizes) >> 29) != 0  # a read returns less than 2 GiB
        cuts = np.flatnonzero(first)
        listed, edges = rows.tolist(), [*cuts.tolist(), len(index)]
        return zip(
            files[cuts].tolist(),
            offsets[cuts].tolist(),
            np.add.reduceat(sizes, cuts).tolist(),
            map(listed.__getitem__, map(slice, edges, edges[1:])),
            strict=True,
        )

    def _fault(self, index: int, what: str) -> DataError:
        return DataError(f"{self.store.locate(index)} {what}. {REMEDY}")


def all_records(store: Store) -> Iterator[bytes]:
    opened, step = OpenStore(store), max(1, _READ_BYTES // int(store.sizes.max(initial=2**12)))
    for start in range(0, len(store), step):
        yield from opened.read(np.arange(start, min(start + step, len(store))))
