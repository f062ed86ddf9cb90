"""Missing or damaged data is refused, and a damaged copy is made again."""

import gzip
import os
import shutil
import time
import tracemalloc
import zlib
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

import tfpipe
from tests.support import cached, column, example, flip_byte, wait_for, write_records
from tests.volumes.common import save, scan, write_series
from tfpipe import DataError, chunks
from tfpipe.chexnet.images import list_images, read_grey
from tfpipe.records import framing
from tfpipe.storage.ranges import ArrayInFile
from tfpipe.tables.decoding import MAX_LINE

NOISE = np.random.default_rng(0).integers(0, 40, (5, 24, 20)).astype(np.uint8)


def flipped(path, at):
    """Each copy of the file with one of these bytes changed in one bit. The file is restored."""
    data = path.read_bytes()
    for place in at:
        changed = bytearray(data)
        changed[place] ^= 1 << place % 8
        path.write_bytes(changed)
        yield
    path.write_bytes(data)


def check_never_wrong(path, read, skipped=0.5):
    """A flip in the file's pixels is refused, unless it changes nothing."""
    expected, size, refused = read(), path.stat().st_size, 0
    for _ in flipped(path, range(int(size * skipped), size - 20, size // 150 + 1)):
        try:
            np.testing.assert_equal(read(), expected)
        except DataError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("index_is_newer", [False, True])
def test_a_shard_that_is_cut_at_a_records_end(tmp_path, cli, index_is_newer):
    (shard,) = tfpipe.write_records({"n": np.zeros(100, int)}, tmp_path / "s", shards=1)
    os.truncate(shard, os.path.getsize(shard) * 60 // 100)
    if index_is_newer:
        os.utime(shard, (0, 0))
    with pytest.raises(DataError, match="cut short: it has 60 of the 100 records"):
        tfpipe.from_records(shard, "auto", global_batch_size=1)
    assert "60 of the 100" in cli("inspect", shard, "--out", tmp_path / "o.png", status=1)


@pytest.mark.parametrize("kept", [0, 100, 140, 500])
def test_a_series_without_suffixes_whose_last_file_is_cut(tmp_path, kept):
    series = write_series(tmp_path / "ct", np.ones((20, 20, 20), np.int16))
    for name in ("LOCKFILE", "VERSION", "notes.txt"):
        (series / name).touch()
    assert chunks.open_volume(series).shape[0] == len(list_images(series)) == 20
    os.truncate(series / "IM0019", kept)
    with pytest.raises(DataError, match="IM0019"):
        chunks.open_volume(series)
    with pytest.raises(DataError, match="IM0019"):
        [read_grey(path, 8) for path in list_images(series)]


def test_a_broken_link_is_no_absence(tmp_path):
    series = write_series(tmp_path / "ct", np.ones((4, 4, 3), np.int16))
    (series / "IM0003").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match="IM0003 is a broken link"):
        chunks.open_volume(series)
    (tmp_path / "sites/a").mkdir(parents=True)
    (tmp_path / "sites/b").symlink_to(tmp_path / "unmounted")
    write_records(tmp_path / "sites/a/train-0", [b"one"])
    save(tmp_path / "sites/a/ct.nii", NOISE)
    with pytest.raises(DataError, match="sites/b is a broken link"):
        tfpipe.from_records(tmp_path / "sites/*/train-*", None, global_batch_size=1)
    with pytest.raises(DataError, match="sites/b is a broken link"):
        tfpipe.from_volumes(tmp_path / "sites", global_batch_size=1)


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.mha", "a.mha"), ("a.mhd", "a.zraw"), ("a.nrrd", "a.nrrd"), ("a.nhdr", "a.raw.gz")],
)
def test_the_checksums_that_itk_ignores(tmp_path, name, data):
    sitk.WriteImage(sitk.GetImageFromArray(NOISE), tmp_path / name, True)
    np.testing.assert_array_equal(chunks.open_volume(tmp_path / name).read()[..., 0], NOISE)
    check_never_wrong(tmp_path / data, lambda: chunks.open_volume(tmp_path / name).read())


@pytest.mark.parametrize("files", ["LIST" + "".join(f"\n{z}.z" for z in range(5)), "%d.z 0 4 1"])
def test_a_header_with_a_file_for_each_slice(tmp_path, files):
    for z, plane in enumerate(NOISE):
        (tmp_path / f"{z}.z").write_bytes(gzip.compress(plane.tobytes()))
    header = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 20 24 5\nencoding: gzip\n"
    (tmp_path / "a.nhdr").write_text(f"{header}data file: {files}\n")
    np.testing.assert_array_equal(chunks.open_volume(tmp_path / "a.nhdr").read()[..., 0], NOISE)
    check_never_wrong(tmp_path / "4.z", lambda: chunks.open_volume(tmp_path / "a.nhdr").read())


@pytest.mark.parametrize("name", ["0.png", "0.tif"])
def test_the_checksums_of_pictures(tmp_path, name):
    picture = NOISE.reshape(40, 60)
    if name == "0.png":
        Image.fromarray(picture).save(tmp_path / name)
    else:
        tifffile.imwrite(tmp_path / name, picture, compression="zlib")
    check_never_wrong(tmp_path / name, lambda: read_grey(tmp_path / name, 40))
    check_never_wrong(tmp_path / name, lambda: chunks.open_volume(tmp_path).read())


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"imagej": True}])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_cut_tiff_is_refused_or_whole(tmp_path, options, compression):
    options = options | {"metadata": {"axes": "ZYX"}} if "imagej" in options else options
    tifffile.imwrite(path := tmp_path / "a.tif", NOISE, compression=compression, **options)
    for size in range(path.stat().st_size, 0, -37):
        os.truncate(path, size)
        try:
            np.testing.assert_array_equal(chunks.open_volume(path).read()[..., 0], NOISE)
        except DataError:
            assert size < 4000


def texts(path, **options):
    data = tfpipe.from_text(path, str.encode, global_batch_size=50, shuffle=False, **options)
    return list(data.batches())


def test_the_checksums_of_parquet_pages(tmp_path):
    table = pa.table({"text": [f"text number {n}" for n in range(400)]})
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    pq.write_table(table, path := tmp_path / "t.parquet", **options)
    for _ in flipped(path, range(200, 6000, 97)):
        with pytest.raises(DataError, match=r"t\.parquet.*CRC"):
            texts(path)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("times", "name"), [(1, "t.parquet"), (1, "t.arrow"), (5, "t.parquet")])
def test_an_arrow_cell_over_the_limit(tmp_path, nested, times, name):
    cell = "a" * (times * MAX_LINE + 1)
    table = pa.table({"text": [[cell] if nested else cell]})
    if name == "t.arrow":
        with pa.ipc.new_file(tmp_path / name, table.schema) as file:
            file.write(table)
    else:
        pq.write_table(table, tmp_path / name)
    with pytest.raises(DataError, match="longer than the limit of 16,777,216 characters"):
        texts(tmp_path / name)


def test_a_gzip_shard_that_is_bad_at_its_start_is_not_inflated(tmp_path, monkeypatch):
    start = write_records(tmp_path / "plain", [b"a"]).read_bytes()
    packer = zlib.compressobj(1, wbits=31)
    pieces = [start, b"rubbish", *[bytes(2**20)] * 200]
    (tmp_path / "s.gz").write_bytes(b"".join([*map(packer.compress, pieces), packer.flush()]))
    inflated, inflate = [], framing.inflate
    monkeypatch.setattr(
        framing, "inflate", lambda *a: (inflated.append(len(p)) or p for p in inflate(*a))
    )
    tracemalloc.start()
    with pytest.raises(DataError, match=r"s\.gz.*byte 17"):
        tfpipe.from_records(tmp_path / "s.gz", None, global_batch_size=1, cache_dir=tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(inflated) < 2**25 and peak < 2**26 and not cached(tmp_path, "inflated-v1")


SPOILERS = {
    "a bit": lambda path: flip_byte(path, path.stat().st_size // 2),
    "the head": lambda path: flip_byte(path, 20),
    "the end": lambda path: flip_byte(path, -1),
    "cut": lambda path: os.truncate(path, 200),
    "deleted": os.unlink,
}


@pytest.mark.usefixtures("inner_loop")
@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize("kind", ["slices", "patches", "hook"])
def test_a_damaged_cached_scan_is_made_again(tmp_path, kind, spoil):
    options = {"cache_dir": tmp_path, "global_batch_size": 6}
    patients = {name: scan(tmp_path, name, (20, 200, 18)) for name in "AB"}
    build = partial(tfpipe.from_volumes, patients, hook=dict if kind == "hook" else None, **options)
    if kind == "patches":
        build = partial(tfpipe.from_patches, patients, (16, 150, 9), foreground=0.5, **options)
    running = build().batches(4)
    expected = list(build().batches(4))
    for start in (lambda: build().batches(4), lambda: running):
        for path in cached(tmp_path, "volumes-v2") + cached(tmp_path, "centres-v2"):
            spoil(path)
        np.testing.assert_equal(list(start()), expected)
        shutil.rmtree(cached(tmp_path, "summaries-v1")[0].parent)
        np.testing.assert_equal(list(build().batches(4)), expected)


@pytest.mark.parametrize("from_memory", [True, False], ids=["overwritten", "rotten"])
@pytest.mark.parametrize("builder", [tfpipe.from_volumes, partial(tfpipe.from_patches, size=8)])
def test_a_scan_that_is_damaged_after_it_was_found_sound(
    inner_loop, tmp_path, monkeypatch, builder, from_memory
):
    monkeypatch.setattr("tfpipe.storage.read_concurrency.ReadTimings.from_memory", from_memory)
    if not from_memory:  # a disk that rots changes no date
        monkeypatch.setattr("tfpipe.storage.ranges.OpenFiles.changed_at", lambda _, n: n + 1)
    patients = {"A": {"image": save(tmp_path / "a.nii", np.ones((8, 8, 8), "f4"))}}
    data = builder(patients, global_batch_size=1, cache_dir=tmp_path)
    steps = data.batches(None)
    assert all(next(steps)["image"].min() == 1 for _ in range(100))
    (path,) = cached(tmp_path, "volumes-v2")
    sound = path.read_bytes()
    time.sleep(0.2)  # reading ahead ends, so no patch is copied at the very time of the write
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\x7f", 128 + 3)
    assert all(next(steps)["image"].max() == 1 for _ in range(300))
    assert path.read_bytes() == sound


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize("kind", ["staged-v1", "inflated-v1"])
def test_a_damaged_copy_of_a_shard_is_made_again(tmp_path, kind, spoil):
    records = [example(n=n) for n in range(50)]
    write_records(tmp_path / "s", records, "GZIP" if kind == "inflated-v1" else "")
    options = {"cache_dir": tmp_path, "stage": tmp_path if kind == "staged-v1" else None}
    build = partial(tfpipe.from_records, tmp_path / "s", "auto", global_batch_size=5, **options)
    expected = column(list((data := build()).batches()), "n")
    (copy,) = wait_for(lambda: cached(tmp_path, kind))
    sound = copy.read_bytes()
    for start in (build, lambda: data):
        if stage := data.source.store.stage:
            wait_for(stage.ready.all)
        spoil(copy)
        np.testing.assert_array_equal(column(list((data := start()).batches()), "n"), expected)
        wait_for(lambda: copy.exists() and copy.read_bytes() == sound, 10)


def test_boxes_of_an_array_in_a_file_are_numpys(tmp_path):
    random = np.random.default_rng(0)
    for axes in (1, 2, 3, 4) * 10:
        array = random.random(random.integers(1, 7, axes)).astype(">f4")
        (tmp_path / "a").write_bytes(b"abc" + array.tobytes())
        ends = [sorted(random.choice([0, n, random.integers(n)], 2)) for n in array.shape]
        box = tuple(slice(*pair) for pair in ends)[: random.integers(1, axes + 1)]
        stored = ArrayInFile.at(tmp_path / "a", 3, array.shape, array.dtype)
        np.testing.assert_array_equal(stored[box], array[box])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 7), (5, 6, 7, 2), (5, 6, 7, 2, 3)])
def test_npy_files_in_either_order(tmp_path, order, shape):
    from tfpipe.imaging import reading

    array = np.asarray(np.random.default_rng(0).random(shape), order=order)
    np.save(tmp_path / "a.npy", array)
    expected = array.reshape(*(*shape, 1)[:3], -1, order="F")
    header = reading.read_header(tmp_path / "a.npy")
    np.testing.assert_array_equal(reading.read_voxels(header), expected)
    box = slice(0, 1), slice(1, 4), slice(2, 5)
    np.testing.assert_array_equal(reading.checked_fetch(header)(box), expected.swapaxes(0, 2)[box])
