import os

import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.support import batches, example, flip_byte, write_records

N = {"n": tf.io.FixedLenFeature((), tf.int64)}


def numbers(files, parse=N, **options):
    data = tfpipe.interleave_records(
        files, parse, **{"global_batch_size": 6, "epochs": 1} | options
    )
    return np.concatenate([batch["n"] for batch in batches(data)]).tolist()


def write(folder, files):
    for file in range(files):
        records = [example(n=n) for n in range(file, 60, files)]
        write_records(f"{folder}/s-{file}", records, ["", "GZIP", "ZLIB"][file % 3])
    return f"{folder}/s-*"


@pytest.mark.parametrize("files", [1, 2, 7])
def test_ranks_divide_the_records_before_decoding(tmp_path, files):
    pattern, decoded = write(tmp_path, files), []

    def parse(record):
        n = tf.io.parse_single_example(record, N)["n"]
        return {"n": tf.numpy_function(lambda n: decoded.append(n) or n, [n], tf.int64)}

    seen = [n for rank in range(3) for n in numbers(pattern, parse, world=tfpipe.World(rank, 3))]
    assert sorted(seen) == sorted(decoded) == list(range(60))


def test_each_pass_has_a_new_reproducible_order(tmp_path):
    pattern = write(tmp_path, 4)
    twice = numbers(pattern, epochs=2)
    assert sorted(twice[:60]) == sorted(twice[60:]) and twice[:60] != twice[60:]
    assert twice == numbers(pattern, epochs=2) != numbers(pattern, epochs=2, seed=1)


def test_a_rank_without_records_says_so(tmp_path):
    write_records(tmp_path / "s-1", [])
    with pytest.raises(tf.errors.OpError, match="Rank 1 has no records"):
        numbers(write(tmp_path, 1), epochs=None, world=tfpipe.World(1, 2))


def test_a_path_that_only_tensorflow_reads():
    pattern = write("ram://shards", 1)
    with tf.io.gfile.GFile("ram://shards/s-0.idx", "w") as file:
        file.write("0 30\n")
    assert numbers(pattern, shuffle=False) == list(range(60))
    with pytest.raises(tfpipe.UsageError, match="interleave_records"):
        tfpipe.from_records(pattern, global_batch_size=1)


def test_a_scheme_that_tensorflow_lacks():
    with pytest.raises(tfpipe.DataError, match=r"Use from_records.*tfpipe\[buckets\]"):
        numbers("nothing://bucket/s-*")


@pytest.mark.parametrize("spoil", [lambda p: flip_byte(p, 75), lambda p: os.truncate(p, 75)])
def test_a_bad_shard_is_named(tmp_path, spoil):
    pattern = write(tmp_path, 2)
    spoil(tmp_path / "s-0")
    with pytest.raises(tf.errors.OpError, match="s-0 is truncated, damaged"):
        numbers(pattern)


def test_auto_points_to_from_records(tmp_path):
    with pytest.raises(tfpipe.UsageError, match="from_records"):
        numbers(write(tmp_path, 1), "auto")
