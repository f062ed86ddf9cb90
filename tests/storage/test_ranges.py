import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
from fastcrc import crc32

from tfpipe import DataError, memory
from tfpipe.storage import files, ranges, read_concurrency
from tfpipe.storage.ranges import Destination, OpenFiles
from tfpipe.storage.read_concurrency import ReadTimings


@pytest.fixture
def contents(tmp_path):
    random = np.random.default_rng(0)
    data = [random.bytes(300_000) for _ in range(3)]
    for number, own in enumerate(data):
        (tmp_path / str(number)).write_bytes(own)
    return data


def opened(folder, wait=None):
    return closing(OpenFiles(files.matching(f"{folder}/*"), ReadTimings(wait=wait)))


@pytest.mark.parametrize("wait", [None, 1.0])
@pytest.mark.parametrize(("count", "longest"), [(1, 9), (40, 30_000), (3000, 20)])
def test_any_ranges_land_in_place(inner_loop, tmp_path, contents, count, longest, wait):
    """They overlap, repeat, touch and are empty, and their lengths fall around the CRC's lanes."""
    random = np.random.default_rng(count)
    with opened(tmp_path, wait) as reader:
        for epoch in (0, 0, 1):
            file, offset = random.integers(3, size=count), random.integers(200_000, size=count)
            sizes = random.integers(longest, size=(3, count))
            parts = [Destination(np.zeros(n.sum() + 1, np.uint8), n.cumsum() - n, n) for n in sizes]
            sums = reader.read(file, offset, parts, range(1, 3), epoch)
            for row in range(count):
                found = [p.buffer[p.start[row] :][: p.size[row]].tobytes() for p in parts]
                assert b"".join(found) == contents[file[row]][offset[row] :][: sizes[:, row].sum()]
                assert sums[row] == crc32.iscsi(found[1] + found[2])
            assert not any(part.buffer[-1] for part in parts)


def test_change_times_are_those_of_the_open_files(inner_loop, tmp_path, contents):
    with opened(tmp_path) as reader:
        reader.read(np.array([0, 2]), np.zeros(2, int), [Destination(np.empty(1, np.uint8), 0, 1)])
        os.utime(tmp_path / "2")
        first, last = ((tmp_path / name).stat().st_ctime_ns for name in "02")
        assert reader.changed_at(np.array([2, 1, 0, 2])).tolist() == [last, 0, first, last]


def test_the_checksum_is_crc32c(inner_loop, tmp_path):
    (tmp_path / "digits").write_bytes(b"123456789")
    with opened(tmp_path) as reader:
        for _ in range(2):  # the first read opens the file, in Python
            part = Destination(np.empty(9, np.uint8), 0, 9)
            assert reader.read(np.zeros(1, int), np.zeros(1, int), [part], range(1)) == 0xE3069283


def test_neighbours_are_one_read(inner_loop, tmp_path, contents):
    with opened(tmp_path) as reader:
        part = Destination(np.empty(400, np.uint8), 100 * np.arange(4), 100)
        reader.read(np.array([0, 0, 0, 1]), np.array([100, 2000, 0, 2100]), [part])
        assert reader.timings.totals["reads"] == 2


def test_faults_are_errors(inner_loop, tmp_path, contents):
    file, offset, room = np.zeros(1, int), np.array([250_000]), np.empty(100, np.uint8)
    with opened(tmp_path) as reader:
        reader.read(file, offset, [Destination(room, 0, 100)])
        for start, size in ((1, 100), (-1, 5), (0, -1)):
            with pytest.raises(IndexError):
                reader.read(file, offset, [Destination(room, start, size)])
        os.truncate(tmp_path / "0", 250_050)
        with pytest.raises(DataError, match="0 changed while it was in use"):
            reader.read(file, offset, [Destination(room, 0, 100)])
        (tmp_path / "1").unlink()
        with pytest.raises(DataError, match="1 was deleted"):
            reader.read(file + 1, offset, [Destination(room, 0, 100)])


def test_read_ahead_follows_the_wait_and_the_demand_within_its_memory(monkeypatch):
    def plan(wait, size, reads_a_second=50_000):
        own = ReadTimings(wait=wait)
        for call in range(100):
            now = call * 512 / reads_a_second
            monkeypatch.setattr(read_concurrency, "time", Mock(monotonic=lambda now=now: now))
            own.note_call(512, size)
        own.note_call(3, size // 200)  # an epoch's end
        return read_concurrency.blocks_ahead([own], 3, 64), own.threads(2048)

    assert plan(0.0, 2**25) == (3, 1)
    for wait, least in ((2e-3, 180), (2e-2, 1800), (9.0, 2048)):
        count, threads = plan(wait, 2**25)
        assert count * 2**25 <= read_concurrency.MEMORY and least <= count * threads <= 2056
    count, threads = plan(2e-2, 2**25, reads_a_second=3000)
    assert 4 * 3000 * 2e-2 < count * threads <= 512


def test_one_call_of_a_few_long_reads_leaves_the_others_their_threads():
    """As when a patch is as tall as its scan, so that its planes are read together."""
    own = ReadTimings(wait=2e-3)
    for reads, size in [(128, 2**23)] * 20 + [(16, 2**25)]:
        own.note_call(reads, size)
    assert own.in_flight > 32 and not own.from_memory
    assert read_concurrency.blocks_ahead([own], 3, 64, block_bytes=2**26) == 4


def test_a_new_epoch_notices_a_file_that_was_replaced(inner_loop, tmp_path, contents):
    file, part = np.array([0, 1]), Destination(np.empty(2, np.uint8), np.arange(2), 1)
    with opened(tmp_path, wait=1e-3) as reader:
        reader.read(file, file, [part])
        shutil.copy2(tmp_path / "1", tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / "1")
        reader.read(file, file, [part])
        for _ in range(2):
            with pytest.raises(DataError, match="1 changed while it was in use"):
                reader.read(file, file, [part], epoch=1)


def test_many_calls_share_the_helpers_and_a_forked_child_starts_its_own(tmp_path, contents):
    def is_right(seed):
        offset = np.random.default_rng(seed).integers(29, size=40) * 10_000
        part = Destination(np.zeros(40, np.uint8), np.arange(40), 1)
        reader.timings.wait = 1e-3
        reader.read(np.zeros(40, int), offset, [part])
        return part.buffer.tolist() == [contents[0][n] for n in offset]

    with opened(tmp_path) as reader:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(is_right, range(400)))
        if ranges.read_runs:
            child = multiprocessing.get_context("fork").Process(
                target=lambda: os._exit(not all(map(is_right, range(20))))
            )
            child.start()
            child.join(60)
            assert child.exitcode == 0


def test_memory_is_reused_only_when_nothing_refers_to_it():
    shape = (3, 2**20 + 64)
    first = memory.recycled_empty(shape, np.uint8)
    address, view = first.ctypes.data, first[1, ::2]
    del first
    assert memory.recycled_empty(shape, np.uint8).ctypes.data != address
    del view
    assert memory.recycled_empty(shape, np.uint8).ctypes.data == address


def test_the_stall_watcher_may_look_while_reads_end(tmp_path, contents):
    """An error there would end its thread, and no later stall would be noticed."""
    count = 100_000
    part = Destination(np.zeros(count, np.uint8), np.arange(count), 1)
    with opened(tmp_path) as reader, ThreadPoolExecutor(1) as pool:
        request = reader._request(part.start * 0, part.start * 2, [part], part.start, range(0))
        last = np.arange(len(request.states)) == len(request.states) - 1

        def read():
            for _ in range(20_000):  # as the C loop does, without the GIL
                np.copyto(request.states, last)
                np.logical_and(last, False, out=request.states)

        reading = pool.submit(read)
        places = set()
        while not reading.done():
            np.full(1, 2**40)  # NumPy reuses this memory, so an index that isn't written would fail
            places.add(reader._being_read(request))
    assert places <= {"", f"{tmp_path}/0, byte {2 * request.edges[-2]}"}
