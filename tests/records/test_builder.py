import gzip
import os
import resource

import numpy as np
import psutil
import pytest
import tensorflow as tf

import tfpipe
from tests.support import batches, cached, column, example, flip_byte, shared, write_records
from tfpipe import DataError, World
from tfpipe.records import examples, features, index
from tfpipe.records.examples import entry_opening

N = {"n": tf.io.FixedLenFeature((), tf.int64)}
pytestmark = pytest.mark.usefixtures("inner_loop")


def read(files, parse=None, field="record", **options):
    options = {"global_batch_size": 16, "shuffle": False, **options}
    with tfpipe.data_errors():
        return column(batches(tfpipe.from_records(files, parse, **options).epoch(0)), field)


def numbered(path, numbers, compression=""):
    return write_records(path, [example(n=n) for n in numbers], compression)


def test_other_writers_files_give_tensorflows_bytes():
    files = [path for path in sorted(shared("tfrecords").rglob("*")) if path.is_file()]
    assert len(files) >= 16
    for path in files:
        compression = "GZIP" if path.read_bytes()[:2] == b"\x1f\x8b" else ""
        expected = batches(tf.data.TFRecordDataset(str(path), compression))
        assert list(read(path, global_batch_size=500)) == expected


def test_compressions_mix_and_bytes_stay_whole(tmp_path):
    # The third's length starts with gzip's magic number, and NumPy's strings drop trailing zeros.
    records = [b"", b"a\0\0", b"x" * 0x8B1F]
    for kind in ("", "GZIP", "ZLIB"):
        write_records(tmp_path / f"a{kind}", records[::-1], kind)
        write_records(tmp_path / f"b{kind}", [], kind)
    (tmp_path / "c").write_bytes(2 * gzip.compress((tmp_path / "a").read_bytes()))
    assert list(read(tmp_path / "*")) == records[::-1] * 5


def test_one_sorted_file_is_mixed_on_every_rank(tmp_path):
    numbered(tmp_path / "f", [0] * 500 + [1] * 500)
    labels = read(tmp_path / "f", N, "n", shuffle=True, global_batch_size=200, world=World(3, 4))
    assert all(0.25 < share < 0.75 for share in labels.reshape(5, 50).mean(axis=1))


def test_a_parse_function_may_branch(tmp_path):
    def parse(record):
        n = tf.io.parse_single_example(record, N)["n"]
        if n % 2 == 0:
            n = -n
        return {"n": n}

    assert list(read(numbered(tmp_path / "f", range(4)), parse, "n")) == [0, 1, -2, 3]


@pytest.mark.parametrize("alone", [True, False])
def test_raw_features_in_any_place(tmp_path, alone):
    arrays = np.arange(24, dtype="<f4").reshape(4, 2, 3)
    ours = examples.serialize_with_last({}, "a", arrays[0].tobytes())
    assert ours == example(a=arrays[0].tobytes())
    others = [example(a=array.tobytes(), z=1) for array in arrays[1:]]
    spec = {"a": tfpipe.RawFeature((2, 3), "float32")}
    spec |= {} if alone else {"z": tf.io.FixedLenFeature((), tf.int64, 0)}
    write_records(tmp_path / "f", [ours, *others])
    np.testing.assert_array_equal(read(tmp_path / "f", spec, "a"), arrays)
    with pytest.raises(DataError, match="record 0 has no feature 'a' of 8 bytes"):
        read(tmp_path / "f", {"a": tfpipe.RawFeature((8,))}, "a")


@pytest.mark.parametrize("parse", [N, lambda record: tf.io.parse_single_example(record, N)])
def test_a_record_that_does_not_parse_is_named(tmp_path, parse):
    write_records(tmp_path / "odd", [example(n=1), example(n=2), example(other=3)])
    with pytest.raises(DataError, match="odd, record 2 can't be parsed"):
        read(tmp_path / "odd", parse, "n")


@pytest.mark.parametrize(
    ("compression", "spoil", "message"),
    [
        ("", lambda p: os.truncate(p, p.stat().st_size - 3), "is truncated inside record 9"),
        ("", lambda p: flip_byte(p, 15), ", record 0 is damaged"),
        ("", lambda p: flip_byte(p, p.stat().st_size // 2), ": record 5 .* damaged header"),
        ("", lambda p: p.write_text("Notes on the data"), "is not a TFRecord file"),
        ("", lambda p: p.write_bytes(gzip.compress(b"a,b,c\n" * 9)), "is not a TFRecord file"),
        ("GZIP", lambda p: os.truncate(p, p.stat().st_size - 3), "is truncated"),
        ("ZLIB", lambda p: flip_byte(p, -2), ": its compressed data is damaged"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, compression, spoil, message):
    numbered(tmp_path / "s-0", range(10))
    spoil(numbered(tmp_path / "s-1", range(10), compression))
    with pytest.raises(DataError, match=f"s-1 ?{message}"):
        read(tmp_path / "s-*")


def test_no_files_no_records_and_a_file_twice(tmp_path):
    with pytest.raises(DataError, match=r"No file matches .*nothing-\*"):
        read(tmp_path / "nothing-*")
    with pytest.raises(DataError, match="no records"):
        read(numbered(tmp_path / "empty", []))
    with pytest.raises(DataError, match="listed 2 times"):
        read([tmp_path / "empty", tmp_path / "e*"])


def test_indexes_are_made_once_and_follow_the_file(tmp_path, monkeypatch):
    scans, scan = [], index.scan
    monkeypatch.setattr(index, "scan", lambda *args: scans.append(1) or scan(*args))
    path, cache = write_records(tmp_path / "f", [b"aa", b"bbbb"]), tmp_path / "cache"
    read(path, cache_dir=cache)
    read(path, cache_dir=cache)
    assert len(scans) == 1
    assert sorted(p.name for p in tmp_path.iterdir()) == ["cache", "f"]  # so it may be read-only

    before = path.stat()
    write_records(path, [b"aaaa", b"bb"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(read(path, cache_dir=cache)) == [b"aaaa", b"bb"]
    for stored in cached(cache):
        stored.write_bytes(b"PK\3\4 rubbish")
    assert list(read(path, cache_dir=cache)) == [b"aaaa", b"bb"]


def test_index_files_are_no_shards(tmp_path):
    tfpipe.write_records({"n": [0, 1, 2]}, tmp_path / "train")
    (tmp_path / "train-00000-of-00001.idx").write_text("0 30\n")
    assert list(read(tmp_path / "*", N, "n")) == [0, 1, 2]


def test_open_files_are_bounded(tmp_path):
    for number in range(400):
        numbered(tmp_path / f"s-{number:03}", [number])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 128, limits[1]))
    try:
        assert sorted(read(tmp_path / "s-*", N, "n", shuffle=True)) == list(range(400))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_floats_without_tensorflow_are_not_confused_with_other_bytes(tmp_path):
    decoy = entry_opening("y", 8, floats=True) + bytes(8)
    rows = [example(y=[1.0, 2.5]), example(a=decoy, y=[3.0, 4.0], z=decoy), example(y=[1.0])]
    write_records(tmp_path / "r", rows)
    spec = {"y": features.floats("y", 2)}
    data = tfpipe.from_records(tmp_path / "r", spec, global_batch_size=2, shuffle=False)
    assert next(data.select([0, 1]).batches())["y"].tolist() == [[1, 2.5], [3, 4]]
    with pytest.raises(tfpipe.DataError, match="record 2 has no feature 'y' of 2 floats"):
        list(data.batches())


def test_batches_that_are_kept_stay_as_they_were(tmp_path):
    """Their memory is reused, and TensorFlow holds it without a copy."""
    pixels = np.arange(200, dtype=np.uint8)[:, None].repeat(2**18, axis=1)
    tfpipe.write_records({"x": pixels}, tmp_path / "s")
    data = tfpipe.from_records(tmp_path / "s-*", "auto", global_batch_size=4)
    for stream in (data.dataset(4), data.batches(4)):
        kept = [batch for step, batch in enumerate(stream) if step % 40 == 3]
        assert len(kept) == 5
        for batch in kept:
            np.testing.assert_array_equal(batch["x"], pixels[np.asarray(batch["index"])])
