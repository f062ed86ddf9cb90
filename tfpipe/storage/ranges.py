"""Reads many byte ranges of many files into their places, as many at once as the storage needs."""

import copy
import itertools
import math
import os
import resource
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from fastcrc import crc32

from tfpipe.storage import PathLike, folders
from tfpipe.storage.faults import StallWatch
from tfpipe.storage.files import File, is_remote
from tfpipe.storage.handles import Handle
from tfpipe.storage.read_concurrency import (
    MOST_IN_FLIGHT,
    MOST_IN_PYTHON,
    ReadTimings,
    in_shares,
    noticed_wait,
    read_in_shares,
    shared_pool,
)

_GAP = 8192  # bytes between two ranges that are cheaper to read than to skip
_SKIPPED = memoryview(bytearray(_GAP))  # receives those bytes, and is never read
_MOST_RANGES = 200  # in one system call, which takes at most 1,024 buffers
_MOST_BYTES = 2**26  # roughly, in one read, so that a retry repeats little
_MOST_BOX_BYTES = 2**26  # in one range, so that a retry repeats little
_WAITING, _BUSY, _DONE = range(3)  # a run's state, as in `_native.c`


try:
    from tfpipe.storage._native import change_times, read_runs
except ImportError:  # installed without a compiler, or not on x86-64
    read_runs = None


class Destination(NamedTuple):
    """A stretch of every range: `size` bytes, which go to `buffer[start:]`.

    `buffer` is a flat array of uint8. `start` and `size` are one number, or one for each range.
    """

    buffer: np.ndarray
    start: Any
    size: Any


class _Ranges(NamedTuple):
    table: np.ndarray  # for each range: its file, its offset, and each part's address and size
    edges: np.ndarray  # the first range of each run, which is one read, and the end
    sums: np.ndarray
    states: np.ndarray  # of the runs
    buffers: list[tuple[memoryview, int]]  # with their addresses
    summed: range
    native_arguments: tuple[int, ...]  # the same as addresses and numbers, for `read_runs`


def _change_times(descriptors: np.ndarray) -> np.ndarray:
    if read_runs:  # in Python, each `fstat` hands the GIL over, which slows two workers by 10%
        times = descriptors.copy()
        change_times(times.ctypes.data, len(times))
        return times
    times = np.zeros_like(descriptors)
    for place, descriptor in enumerate(descriptors.tolist()):
        with suppress(OSError):
            times[place] = os.fstat(descriptor).st_ctime_ns
    return times


def _run_edges(table: np.ndarray) -> np.ndarray:
    """Cuts sorted ranges into runs, each of which one system call reads."""
    lengths = table[:, 3::2].sum(axis=1)
    gaps = table[1:, 1] - table[:-1, 1] - lengths[:-1]
    in_next_file = table[1:, 0] != table[:-1, 0]
    is_edge = np.ones(len(table) + 1, bool)
    is_edge[1:-1] = (gaps < 0) | (gaps > _GAP) | in_next_file
    is_edge[::_MOST_RANGES] = True
    bytes_so_far = lengths.cumsum()
    if bytes_so_far[-1] > _MOST_BYTES:
        is_edge[1:-1] |= np.diff(bytes_so_far // _MOST_BYTES) != 0
    return is_edge.nonzero()[0]


class OpenFiles:
    """Opens each file when it is first read, and keeps it. Threads may share it."""

    def __init__(self, files: Sequence[File], timings: ReadTimings) -> None:
        self.files = files
        self.timings = timings
        self._epoch = -1
        self._handles: dict[int, Handle] = {}
        self._locks: dict[int, threading.Lock] = {}
        # Descriptors that are out of use, followed by the next such list. A read holds the list of
        # its start, so no descriptor that it may have seen is closed before it ends.
        self._retired: list[object] = []
        self._retiring = threading.Lock()
        self._fds = np.full(len(files), -1, np.int32)  # the kept descriptors
        self._is_due = np.zeros(len(files), bool)  # kept, but not yet found unchanged in this epoch
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # Keep only descriptors up to this number open. A new one gets the lowest free number,
        # so this limits the whole process.
        self._last_kept = limit * 5 // 8
        # Limits the descriptors and sockets that are open for a single read.
        self._single_use = threading.Semaphore(max(1, limit // 8))
        self._pool = shared_pool()
        self._opening = threading.Lock()
        self._has_room = True  # for more descriptors

    def close(self) -> None:
        del self._pool
        self._fds[:] = -1
        while self._handles:
            self._handles.popitem()[1].close()
        self._retired = []

    def forget(self, number: int) -> None:
        """Makes the next read of that file open it anew."""
        with self._locks.setdefault(number, threading.Lock()), self._retiring:
            self._fds[number] = -1
            handle = self._handles.pop(number, None)
            if handle:
                later: list[object] = []
                self._retired += [handle, later]
                self._retired = later

    def changed_at(self, file: np.ndarray) -> np.ndarray:
        """When each of those files was last changed, in ns. It is 0 for one that isn't open."""
        numbers, places = np.unique(file, return_inverse=True)
        retired = self._retired  # keeps their descriptors open
        descriptors = self._fds[numbers].astype(np.int64)
        with StallWatch(self.files[numbers[0]].name):
            times = _change_times(descriptors)
        del retired
        return times[places]

    def read(
        self,
        file: np.ndarray,
        offset: np.ndarray,
        parts: Sequence[Destination],
        summed: range = range(0),
        epoch: int = 0,
    ) -> np.ndarray:
        """Reads the ranges that begin at `offset` in the files numbered `file`.

        Args:
            parts: At most four, in the file's order.
            summed: The parts over which each range's CRC-32C is returned.
            epoch: In each new one, the files are checked again for a change.
        """
        if epoch > self._epoch:
            self._epoch = epoch
            self._is_due = self._fds >= 0
        order = np.lexsort((offset, file))
        request = self._request(file, offset, parts, order, summed)
        retired = self._retired  # keeps their descriptors open
        with StallWatch(partial(self._being_read, request)):
            self._read_request(request)
        del retired
        # Only now, so that no read waits for the checks.
        self._open_or_check(file, lambda: self._is_due[file])
        sums = np.empty_like(request.sums)
        sums[order] = request.sums
        return sums

    def _being_read(self, request: _Ranges) -> str:
        busy_runs = np.flatnonzero(request.states == _BUSY)
        if not busy_runs.size:
            return ""
        file, offset = request.table[request.edges[busy_runs[0]], :2]
        return f"{self.files[file].name}, byte {offset}"

    def _read_request(self, request: _Ranges) -> None:
        """C does the reads that succeed at once, and Python all others."""
        count = len(request.states)
        self.timings.note_call(count, int(request.table[:, 3::2].sum()))
        if read_runs:
            if self.timings.wait is None:  # time one read, to choose the number of threads
                self._read_in_python(request, [0])
                count -= 1
            if self._read_in_c(request) == count:
                return
        self._read_in_python(request, np.flatnonzero(request.states != _DONE).tolist())

    def _read_in_c(self, request: _Ranges) -> int:
        """Returns how many runs it has read."""
        files = request.table[:, 0]
        if self._fds[files].min() < 0:
            self._open_or_check(files, lambda: (self._fds[files] < 0) & self._has_room)
            if self._fds[files].max() < 0:
                return 0
        threads = min(self.timings.threads(MOST_IN_FLIGHT), len(request.states))
        done, waited = read_runs(*request.native_arguments, threads, MOST_IN_FLIGHT)
        if done:
            self.timings.note_waits(done, waited)
        return done

    def _open_or_check(self, files: np.ndarray, needs_it: Callable[[], np.ndarray]) -> None:
        """Blocks take turns, since they need the same files. Objects in buckets aren't kept."""

        def visit(first: int, stop: int) -> None:
            for number in numbers[first:stop]:
                if self._has_room or self._is_due[number]:
                    with self._opened(number):
                        pass

        if not needs_it().any():
            return
        with self._opening:
            wanted = np.unique(files[needs_it()]).tolist()
            numbers = [number for number in wanted if not is_remote(self.files[number].path)]
            threads = min(self.timings.in_flight, MOST_IN_PYTHON)
            in_shares(visit, range(len(numbers)), threads, self._pool)

    def _read_in_python(self, request: _Ranges, runs: list[int]) -> None:
        def read_some(first: int, stop: int) -> float:
            return self._read_waiting(request, runs[first], runs[stop - 1] + 1)

        read_in_shares(read_some, len(runs), self.timings, self._pool)

    def _request(
        self,
        file: np.ndarray,
        offset: np.ndarray,
        parts: Sequence[Destination],
        order: np.ndarray,
        summed: range,
    ) -> _Ranges:
        table = np.empty((len(file), 2 + 2 * len(parts)), np.int64)
        table[:, 0] = file
        table[:, 1] = offset
        for number, part in enumerate(parts, 1):
            table[:, 2 * number] = part.start
            table[:, 2 * number + 1] = part.size
        table = table[order]
        starts = table[:, 2::2]
        sizes = table[:, 3::2]
        # The C code trusts these numbers.
        room = [len(part.buffer) for part in parts]
        if table.min() < 0 or table[-1, 0] >= len(self.files) or (starts + sizes > room).any():
            raise IndexError("A range lies outside its buffer.")
        buffers = [(part.buffer.data, part.buffer.ctypes.data) for part in parts]
        starts += [address for _, address in buffers]

        edges = _run_edges(table)
        sums = np.zeros(len(table), np.uint32)
        states = np.full(len(edges) - 1, _WAITING, np.int8)
        addresses = [array.ctypes.data for array in (self._fds, table, edges, sums, states)]
        native_arguments = *addresses, len(parts), summed.start, summed.stop, len(states)
        return _Ranges(table, edges, sums, states, buffers, summed, native_arguments)

    def _read_waiting(self, request: _Ranges, run: int, stop: int) -> float:
        """Reads those of the runs that aren't done. Returns the seconds spent waiting."""
        edges = request.edges[run : stop + 1]
        table = request.table[edges[0] : edges[-1]]
        sums = request.sums[edges[0] : edges[-1]]
        waits = []
        files, offsets = table[:, :2].T.tolist()
        ends = (table[:, 1] + table[:, 3::2].sum(axis=1)).tolist()
        parts = []  # for each part, each range's place in its buffer
        for number, (view, address) in enumerate(request.buffers):
            starts = (table[:, 2 + 2 * number] - address).tolist()
            sizes = table[:, 3 + 2 * number].tolist()
            parts.append([view[n : n + size] for n, size in zip(starts, sizes, strict=True)])
        ranges = list(zip(*parts, strict=True))
        summed = [parts[number] for number in request.summed]
        rows_of_runs = itertools.pairwise((edges - edges[0]).tolist())
        for this_run, (first, after) in enumerate(rows_of_runs, run):
            if request.states[this_run] == _DONE:
                continue
            views = [*ranges[first]]
            for row in range(first + 1, after):
                views += [_SKIPPED[: offsets[row] - ends[row - 1]], *ranges[row]]
            request.states[this_run] = _BUSY
            waits.append(self._one_read(files[first], offsets[first], ends[after - 1], views))
            request.states[this_run] = _DONE
            for row in range(first, after):
                total = 0
                for part in summed:
                    total = crc32.iscsi(part[row], total)
                sums[row] = total
        return noticed_wait(waits)

    def _one_read(
        self, number: int, start: int, end: int, views: list[memoryview]
    ) -> tuple[float, int]:
        """Returns its seconds and its bytes."""
        began = time.perf_counter()
        fd = self._fds.item(number)
        try:
            whole = fd >= 0 and os.preadv(fd, views, start) == end - start
        except OSError:
            whole = False
            self.forget(number)  # a stale descriptor stays stale
        if not whole:  # the handle continues a short read, waits for a fault, or raises
            with self._opened(number) as handle:
                began = time.perf_counter()
                handle.read_into(start, views)
        return time.perf_counter() - began, end - start

    @contextmanager
    def _opened(self, number: int) -> Iterator[Handle]:
        """A handle for one read. It shares the kept one's descriptor, until a fault drops it."""
        with self._single_use:
            with self._locks.setdefault(number, threading.Lock()):
                handle = self._handles.get(number)
                if handle and self._is_due[number]:
                    handle.check()
                handle = handle or Handle(self.files[number])
                self._is_due[number] = False
                fd = handle.descriptor.number if handle.descriptor else -1
                if fd <= self._last_kept:
                    self._handles[number] = handle
                    self._fds[number] = fd
                else:
                    self._has_room = False
                    self.timings.totals["reopened"] += 1
                for_this_read = copy.copy(handle)
                del handle
            with closing(for_this_read):
                yield for_this_read


@dataclass(frozen=True)
class ArrayInFile:
    """An array in C order, which begins at the byte `offset`. It holds no open file."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    timings: ReadTimings = field(default_factory=ReadTimings, repr=False)

    @classmethod
    def at(
        cls, path: PathLike, offset: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> "ArrayInFile":
        """Raises `ValueError` if the file is too short."""
        size, modified, _ = folders.stamp(path)
        if offset + math.prod(shape) * dtype.itemsize > size:
            raise ValueError(f"it is truncated, and can't hold the shape {shape}")
        return cls(File(str(path), os.path.abspath(path), size, modified), offset, shape, dtype)

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        """Axes that `box` leaves out are read whole."""
        whole = (slice(None),) * (len(self.shape) - len(box))
        spans = [range(n)[part] for n, part in zip(self.shape, box + whole, strict=True)]
        values = np.empty(list(map(len, spans)), self.dtype)
        if not values.size:
            return values
        strides = np.cumprod([self.dtype.itemsize, *self.shape[:0:-1]])[::-1]
        inner = len(spans) - 1  # the axis along which one range runs
        while inner and len(spans[inner]) == self.shape[inner]:
            if len(spans[inner - 1]) * strides[inner - 1] > _MOST_BOX_BYTES:
                break
            inner -= 1
        offsets = np.array(self.offset + spans[inner].start * strides[inner])
        for span, stride in zip(spans[:inner], strides, strict=False):
            offsets = offsets[..., None] + np.arange(span.start, span.stop) * stride
        size = values.nbytes // offsets.size
        as_bytes = values.reshape(-1).view(np.uint8)
        ranges = Destination(as_bytes, size * np.arange(offsets.size), size)
        with closing(OpenFiles([self.file], self.timings)) as opened:
            opened.read(np.zeros(offsets.size, int), offsets.ravel(), [ranges])
        return values
