import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.builders import BUILDERS
from tests.support import column, example, mpirun, program, run, shared, write_records
from tfpipe import DataError, UsageError
from tfpipe.storage import files


def read(prefix, **options):
    options = {"global_batch_size": 4, "shuffle": False, **options}
    return list(tfpipe.from_records(f"{prefix}-*", "auto", **options).batches())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*-of-*")}


@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 3), (0,)])
def test_every_type_comes_back_exactly(inner_loop, tmp_path, shape):
    random, size, fields = np.random.default_rng(0), 6 * int(np.prod(shape)), {}
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", ">i4"):
        limits = np.iinfo(code)
        fields[code] = np.resize(np.array([limits.min, limits.max, 0, 1, 7], code), size)
    for code in ("f2", "f4", "f8", ">f4", "c8"):
        fields[code] = np.resize(np.array([np.nan, -np.inf, -0.0, 1 / 3, 1e-7], code), size)
    fields["bool"] = random.random(size) < 0.5
    fields = {name: values.reshape(6, *shape) for name, values in fields.items()}
    tfpipe.write_records(fields, tmp_path / "s", shards=2)
    steps = read(tmp_path / "s")
    for name, values in fields.items():
        native = values.astype(values.dtype.newbyteorder("="))
        np.testing.assert_array_equal(column(steps, name), native, name, strict=True)


def test_python_values_give_from_sources_batches(tmp_path):
    items = [
        {"a": n, "b": n / 3, "c": n > 1, "d": [n, 2], "t": "é" * n, "raw": b"\0" * n}
        | {"words": ["x", str(n)], "meta": {"age": n, "in/out": [0.5]}}
        for n in range(4)
    ]
    tfpipe.write_records(items, tmp_path / "s")
    (ours,) = read(tmp_path / "s")
    (expected,) = tfpipe.from_source(items, global_batch_size=4, shuffle=False).batches()
    expected["b"] = expected["b"].astype(np.float32)
    expected["meta"]["in/out"] = expected["meta"]["in/out"].astype(np.float32)
    tf.nest.map_structure(
        lambda *pair: np.testing.assert_array_equal(*pair, strict=True), ours, expected
    )


def test_floats_too_large_for_float32_are_refused(tmp_path):
    with pytest.raises(tfpipe.DataError, match=r"'time'.* Pass it as np.float64"):
        tfpipe.write_records({"time": [1_700_000_001.0] * 3, "x": [0.1] * 3}, tmp_path / "s")


def test_tensorflow_alone_reads_them(tmp_path):
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    item = {"n": 3, "y": [0.5, 1.0], "name": "é", "image": pixels, "meta": {"ids": [1, 2]}}
    names = tfpipe.write_records([item] * 3, tmp_path / "s", shards=99)
    assert names == [f"{tmp_path}/s-0000{n}-of-00003" for n in range(3)]
    expected = {"n": 3, "y": [0.5, 1.0], "name": "é".encode(), "image": pixels.tobytes()}
    expected = tf.train.Example.FromString(example(**expected, **{"meta/ids": [1, 2]}))
    records = tf.data.TFRecordDataset(names).as_numpy_iterator()
    assert list(map(tf.train.Example.FromString, records)) == [expected] * 3
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        ".index",
        *sorted(contents(tmp_path)),
    ]


def test_a_first_axis_that_varies_is_padded(tmp_path):
    items = [
        {"ids": [7] * n, "boxes": np.ones((n, 4), "f4"), "words": ["a"] * n} for n in (0, 2, 1)
    ]
    tfpipe.write_records(items, tmp_path / "s", shards=3)
    steps = read(tmp_path / "s")
    assert column(steps, "ids").tolist() == [[0, 0], [7, 7], [7, 0]]
    assert column(steps, "words").tolist() == [[b"", b""], [b"a", b"a"], [b"a", b""]]
    assert column(steps, "boxes").sum(axis=(1, 2)).tolist() == [0, 8, 4]
    for name in items[0]:
        assert column(steps, f"{name}_length").tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": 1.5}, "Example 7 has float32 .* earlier ones have int64"),
        ({"x": [1]}, r"Example 7 has int64 \(1,\)"),
        ({"y": 1}, "Example 7 lacks the field 'x'"),
        ({"x": 1, "y": 1}, "Example 7 has a field 'y'"),
        ({"x": None}, "Example 7, field 'x'"),
        ({"x": 2**70}, "Example 7, field 'x'"),
        ({"x": 1e300}, "Example 7, field 'x'"),
        ({"x": [[1], [1, 2]]}, "Example 7, field 'x'"),
        ({"x": ["a", 1]}, "Example 7, field 'x'"),
        ((1, 2), "Example 7 must be a dict"),
    ],
)
@pytest.mark.parametrize("shards", [1, 2, 8])
def test_a_bad_example_is_named_and_loses_nothing(tmp_path, bad, message, shards):
    tfpipe.write_records([{"x": 5}], tmp_path / "s")
    before = contents(tmp_path)
    with pytest.raises(DataError, match=message):
        tfpipe.write_records([{"x": 1}] * 7 + [bad], tmp_path / "s", shards=shards, overwrite=True)
    assert contents(tmp_path) == before and column(read(tmp_path / "s"), "x") == [5]


def test_wrong_arguments(tmp_path):
    for examples, options, message in [
        ("some/path", {}, "not the path"),
        (5, {}, "takes a list"),
        ({"a": [1], "b": [1, 2]}, {}, "one length"),
        ([{"index": 1}], {}, "own 'index'"),
        ([{"a": 1}], {"shards": 0}, "shards must be"),
        ([{"a": 1}], {"shards": 10**5}, "at most 99,999"),
        ([{"a": 1}], {"prefix": f"{tmp_path}/"}, "must end in a name"),
    ]:
        with pytest.raises(UsageError, match=message):
            tfpipe.write_records(examples, **{"prefix": tmp_path / "s", **options})
    with pytest.raises(DataError, match="no examples"):
        tfpipe.write_records(iter([]), tmp_path / "s")
    assert not list(tmp_path.iterdir())


def test_other_records_are_replaced_only_on_request(tmp_path):
    tfpipe.write_records({"n": [9]}, tmp_path / "s-old")
    for _ in range(2):
        tfpipe.write_records({"n": [1, 2, 3]}, tmp_path / "s", shards=3)
    for examples, shards in (({"n": [1, 5, 3]}, 3), ({"n": [1, 2, 3]}, 2)):
        with pytest.raises(UsageError, match="overwrite=True"):
            tfpipe.write_records(examples, tmp_path / "s", shards=shards)
    tfpipe.write_records({"m": [4]}, tmp_path / "s", overwrite=True)
    assert sorted(contents(tmp_path)) == ["s-00000-of-00001", "s-old-00000-of-00001"]
    assert len(list((tmp_path / ".index").iterdir())) == 4


@pytest.mark.system
def test_a_killed_writer_resumes(tmp_path):
    run([*program("writing"), tmp_path / "s", "killed"], status=9)
    assert not contents(tmp_path)
    again = json.loads(run([*program("writing"), tmp_path / "s"]))
    assert again == [0, 4, 7, 8, 12, 15, 16, 20, 23, *range(24, 40)]  # three of each finished shard
    assert column(read(tmp_path / "s"), "n").tolist() == list(range(40))


def test_drafts_of_other_examples_are_not_kept(tmp_path):
    items = [{"n": n} for n in range(20)]
    with pytest.raises(DataError):
        tfpipe.write_records([*items[:-1], {}], tmp_path / "s", shards=2, workers=1)
    items[3] = {"n": -3}
    tfpipe.write_records(items, tmp_path / "s", shards=2)
    assert column(read(tmp_path / "s"), "n").tolist() == [item["n"] for item in items]


def test_an_interruption_while_renaming_leaves_no_readable_part(tmp_path, monkeypatch):
    tfpipe.write_records({"n": [0, 0, 0]}, tmp_path / "s", shards=3)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        move = files.move
        patch.setattr(files, "move", lambda a, b: 1 / 0 if "00001-of" in b else move(a, b))
        tfpipe.write_records({"n": [1, 2, 3]}, tmp_path / "s", shards=3, overwrite=True)
    with pytest.raises(DataError, match="shards are missing"):
        read(tmp_path / "s")
    tfpipe.write_records({"n": [1, 2, 3]}, tmp_path / "s", shards=3)
    assert column(read(tmp_path / "s"), "n").tolist() == [1, 2, 3]


@pytest.mark.ranks
def test_ranks_divide_the_shards(tmp_path):
    tfpipe.write_records({"n": range(40)}, tmp_path / "alone/s", shards=5)
    printed = run([*mpirun(2), *program("writing"), tmp_path / "ranks/s"])
    second, first = sorted(map(json.loads, printed.splitlines()), key=len)
    assert second == [0, *range(8, 16), *range(24, 32)] and set(first) & set(second) == {0}
    run([*mpirun(2), *program("writing"), tmp_path / "stream/s", "stream"])
    for name in ("ranks", "stream"):
        assert contents(tmp_path / name) == contents(tmp_path / "alone")


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("mode", "message"), [("bad", "Example 9, field 'n'"), ("different", "The ranks differ")]
)
def test_one_ranks_fault_is_raised_on_all(tmp_path, mode, message):
    assert run([*mpirun(2), *program("writing"), tmp_path / "s", mode]).count(message) == 2
    assert not contents(tmp_path)


@pytest.mark.parametrize("name", BUILDERS)
def test_any_pipeline_is_written_once_and_in_order(tmp_path, name):
    case = BUILDERS[name](tmp_path, 30)
    data, expected = case.build(global_batch_size=8, remainder="drop"), list(range(30))
    if name != "iterable":
        data = data.select(expected := [*range(29, 20, -1), *range(0, 20, 2)])
    tfpipe.write_records(data, tmp_path / "out/s", shards=2)
    steps = read(tmp_path / "out/s")
    assert [n for batch in steps for n in case.identify(batch)[batch["valid"]]] == expected


def test_a_pipelines_maps_are_applied(tmp_path):
    data = tfpipe.from_source({"x": np.arange(5)}, global_batch_size=2)
    tfpipe.write_records(
        tfpipe.concat([data, data]).map(lambda b: {"y": 2 * b["x"]}), tmp_path / "s"
    )
    steps = read(tmp_path / "s")
    assert column(steps, "y").tolist() == [0, 2, 4, 6, 8] * 2 and "source" not in steps[0]


def test_auto_on_other_writers_files_gives_tensorflows_values():
    understood = 0
    for path in filter(Path.is_file, sorted(shared("tfrecords").rglob("*"))):
        try:
            data = tfpipe.from_records(path, "auto", global_batch_size=7, shuffle=False)
        except DataError as error:
            assert "'auto'" in str(error)
            continue
        steps, understood = list(data.batches()), understood + 1
        compression = "GZIP" if path.read_bytes()[:2] == b"\x1f\x8b" else ""
        stored = tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator()
        parsed = [tf.train.Example.FromString(record).features.feature for record in stored]
        assert steps[0].keys() - {"index", "valid"} == parsed[0].keys()
        for name, first in parsed[0].items():
            expected = [getattr(own[name], first.WhichOneof("kind")).value[:] for own in parsed]
            assert column(steps, name).reshape(len(parsed), -1).tolist() == expected
    assert understood == 2  # the others hold no examples, or features with missing values


def test_auto_says_which_feature_it_cannot_infer(tmp_path):
    write_records(tmp_path / "a-0", [example(n=1, ids=[1, 2]), example(n=1, ids=[0.5])])
    with pytest.raises(DataError, match=r"'ids' has int64 .*record 0, and has float .*record 1"):
        read(tmp_path / "a")


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (example(n=1, x=[0.5], more=1), "has the feature 'more'"),
        (example(x=[0.5]), "has no feature 'n'"),
        (example(n=[1, 2], x=[0.5]), "has no feature 'n'"),
        (example(n=1.0, x=[0.5]), "has no feature 'n'"),
        (example(n=1, x=[0.5, 1.0]), "has no feature 'x'"),
    ],
)
def test_a_record_that_the_sample_missed_is_named(tmp_path, odd, message):
    records = [example(n=1, x=[0.5])] * 2000
    write_records(tmp_path / "s-0", [records[0], odd, *records])
    with pytest.raises(DataError, match=f"record 1 {message}"):
        read(tmp_path / "s")


def test_two_faults_in_a_block_do_not_cancel_out(tmp_path):
    records = [example(n=1)] * 2000
    write_records(tmp_path / "s-0", [*records[:4], example(n=1.0), example(n=[1, 2]), *records])
    data = tfpipe.from_records(tmp_path / "s-0", "auto", global_batch_size=2, shuffle=False)
    with pytest.raises(DataError, match="record 4 has no feature 'n'"):
        next(data.select([4, 5]).batches())
