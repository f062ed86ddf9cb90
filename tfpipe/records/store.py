"""Reads records by number from indexed shards, checking every CRC."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tfpipe.core.damage import sound_or
from tfpipe.errors import DataError, SystemFault
from tfpipe.records.copies import Stage
from tfpipe.records.framing import FOOTER, HEADER, OVERHEAD, REMEDY, header_for, masked
from tfpipe.records.index import Shard, stale_index_remedy
from tfpipe.storage.handles import FileChanged
from tfpipe.storage.ranges import Destination, OpenFiles
from tfpipe.storage.read_concurrency import ReadTimings

_READ_BYTES = 2**22

_header_for = functools.lru_cache(4096)(header_for)


class RecordStore:
    """The records of several shards, numbered end to end. Sizes include the frame."""

    def __init__(self, shards: Sequence[Shard], stage: Stage | None = None) -> None:
        self.shards = shards
        self.stage = stage
        self.timings = ReadTimings()
        self.damaged_at_source: set[int] = set()  # records that a new copy didn't mend
        self.ends = np.cumsum([len(shard) for shard in shards])
        self.sizes = np.concatenate([shard.index.sizes for shard in shards])
        self.checksums = np.concatenate([shard.index.checksums for shard in shards])
        self.starts = np.zeros(len(self.sizes) + 1, np.int64)  # as if the shards were one file
        np.cumsum(self.sizes, dtype=np.int64, out=self.starts[1:])
        self.file_starts = self.starts[[0, *self.ends[:-1]]]

    def __len__(self) -> int:
        return len(self.sizes)

    def shard_of(self, index: int) -> int:
        return int(np.searchsorted(self.ends, index, "right"))

    def locate(self, index: int) -> str:
        number = self.shard_of(index)
        shard = self.shards[number]
        return f"{shard.name}, record {index - self.ends[number] + len(shard)}"


@dataclass
class _BadFile(Exception):
    """A file didn't hold what its index says. `record` is -1 if the whole file has changed."""

    file: int
    record: int
    error: DataError


class OpenRecords:
    """Open files on a `Store`. Threads may share it. A copy that is damaged is made again."""

    def __init__(self, store: RecordStore) -> None:
        self.store = store
        # File number n is shard n, and number len(shards) + n is its staged copy.
        self._all_files = [shard.file for shard in store.shards]
        self._all_files += store.stage.copies if store.stage else []
        self._files = OpenFiles(self._all_files, store.timings)

    def close(self) -> None:
        self._files.close()

    def read(
        self, index: np.ndarray, epoch: int = 0, tails: Destination | None = None
    ) -> list[bytes]:
        """The records numbered `index`, after checking their CRCs.

        With `tails`, the last `tails.size` bytes of each record are read into it, and not returned.
        """
        store = self.store
        count = len(self.store.shards)
        shard = store.ends.searchsorted(index, "right")
        if store.stage:
            staged = store.stage.ready.copy()
        else:
            staged = np.zeros(count, bool)
        remade: set[int] = set()
        bad_copies = []
        while True:
            try:
                records = self._read(index, shard, shard + count * staged[shard], epoch, tails)
                break
            except _BadFile as bad:
                if bad.file >= count:
                    staged[bad.file - count] = False
                    bad_copies.append(bad.file - count)
                else:
                    self._copy_again(bad, remade)
        # Only now is it known that the fault was the copy's, and not the source's.
        for number in bad_copies:
            self._stage_again(number)
        return records

    def _copy_again(self, bad: _BadFile, remade: set[int]) -> None:
        """Raises the error, unless a new copy in the cache may mend it."""
        copy = self.store.shards[bad.file].copy
        if copy is None or bad.record in self.store.damaged_at_source:
            raise bad.error from None
        if bad.file in remade:
            self.store.damaged_at_source |= {bad.record} - {-1}
            raise bad.error from None
        copy.make()
        remade.add(bad.file)
        self._files.forget(bad.file)

    def _stage_again(self, number: int) -> None:
        stage = self.store.stage
        if stage and stage.ready[number]:
            stage.ready[number] = False
            self._files.forget(len(self.store.shards) + number)
            stage.redo(number)

    def _read(
        self,
        index: np.ndarray,
        shard: np.ndarray,
        file: np.ndarray,
        epoch: int,
        tails: Destination | None,
    ) -> list[bytes]:
        store = self.store
        count = len(index)
        lengths = store.sizes[index].astype(np.int64) - OVERHEAD
        sizes = lengths - tails.size if tails else lengths
        ends = sizes.cumsum()
        heads = np.empty(ends[-1], np.uint8)
        frames = np.empty(count * OVERHEAD, np.uint8)
        frame_starts = np.arange(0, len(frames), OVERHEAD)
        data = [Destination(heads, ends - sizes, sizes), *([tails] if tails else [])]
        parts = [
            Destination(frames, frame_starts, HEADER.size),
            *data,
            Destination(frames, frame_starts + HEADER.size, FOOTER.size),
        ]
        offsets = store.starts[index] - store.file_starts[shard]
        try:
            sums = self._files.read(file, offsets, parts, range(1, 1 + len(data)), epoch)
        except FileChanged as error:
            used = np.unique(file).tolist()
            changed = next(n for n in used if self._all_files[n].path == error.path)
            raise _BadFile(changed, -1, error) from None

        words = frames.view("<u4").reshape(count, 4)
        headers = np.frombuffer(b"".join(map(_header_for, lengths.tolist())), "<u4")
        intact = (words[:, :3] == headers.reshape(count, 3)).all(axis=1)
        intact &= words[:, 3] == masked(sums)
        good = intact & (words[:, 3] == store.checksums[index])
        if not good.all():
            row = good.argmin()
            raise _BadFile(int(file[row]), int(index[row]), self._fault(index[row], intact[row]))
        view = heads.data
        cuts = ends.tolist()
        return [view[start:end].tobytes() for start, end in zip([0, *cuts], cuts, strict=False)]

    def _fault(self, index: int, intact: bool) -> DataError:
        where = self.store.locate(index)
        stored = self.store.shards[self.store.shard_of(index)]
        if intact:
            return SystemFault(
                f"{where} isn't the one that was indexed. {stale_index_remedy(stored.index_file)}"
            )
        message = f"{where} is damaged: its checksum is wrong. {REMEDY}"
        if stored.index_file:
            message += f" If it was replaced on purpose, delete {stored.index_file}."
        return DataError(message)


def some_records(store: RecordStore, index: np.ndarray) -> list[bytes]:
    with closing(OpenRecords(store)) as opened:
        return opened.read(index)


def all_records(store: RecordStore) -> Iterator[bytes]:
    with closing(OpenRecords(store)) as opened:
        for numbers in _in_reads(store, np.arange(len(store))):
            yield from opened.read(numbers)


def sound_records(store: RecordStore, index: np.ndarray) -> Iterator[bytes | None]:
    """The records numbered `index`, with None for each that is damaged."""
    with closing(OpenRecords(store)) as opened:
        for numbers in _in_reads(store, index):
            yield from sound_or(None, opened.read, numbers)


def _in_reads(store: RecordStore, index: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _READ_BYTES // int(store.sizes.max(initial=2**12)))
    for start in range(0, len(index), step):
        yield index[start : start + step]
