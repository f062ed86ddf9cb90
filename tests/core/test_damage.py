"""Damaged examples: the error that names them, skipping them, and leaving examples out."""

import errno
import os
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.builders import BUILDERS, Numbers
from tests.support import batches, column, example, flip_byte, write_records
from tfpipe import DataError, UsageError, World

COUNT = 53
# Texts are read whole at the start, and a stream's generator can't go on after an error.
READ_LATER = [name for name in BUILDERS if not any(w in name for w in ("seq", "text", "iterable"))]


def assert_same_but_for(steps, wanted, gone):
    assert len(steps) == len(wanted)
    for batch, sound in zip(steps, wanted, strict=True):
        np.testing.assert_array_equal(batch["index"], sound["index"])
        kept = sound["valid"] & ~np.isin(sound["index"], gone)
        np.testing.assert_array_equal(batch["valid"], kept)
        np.testing.assert_equal(*({k: v[kept] for k, v in b.items()} for b in (batch, sound)))


@pytest.mark.parametrize("builder", READ_LATER)
def test_damage_is_raised_with_its_index_or_skipped(builder, tmp_path, capsys):
    case = BUILDERS[builder](tmp_path, COUNT)
    worlds = World(), World(1, 3)
    sound = [list(case.build(global_batch_size=12, world=w).batches(2)) for w in worlds]
    culprit = case.damage()
    gone = list(range(3, 20)) if "volumes" in builder else [10 if builder.startswith("rec") else 7]
    with pytest.raises(DataError, match=culprit) as raised, tfpipe.data_errors():
        batches(case.build(global_batch_size=12).epoch(0))
    if not builder.startswith("cached"):  # those fail while their cache is filled
        assert raised.value.index in gone and f"index is {raised.value.index}." in str(raised.value)

    data = case.build(global_batch_size=12, on_error="skip")
    assert_same_but_for(list(data.batches(2)), sound[0], gone)
    assert_same_but_for(batches(data.dataset(2, start_step=3)), sound[0][3:], gone)
    assert sorted(data.skipped) == gone
    assert capsys.readouterr().err.count("Skipping index") == len(gone)
    of_a_rank = case.build(global_batch_size=12, on_error="skip", world=worlds[1])
    assert_same_but_for(list(of_a_rank.batches(2)), sound[1], gone)
    scores = tfpipe.predict(tf.identity, data, x="index")
    np.testing.assert_array_equal(scores, [np.nan if n in gone else n for n in range(COUNT)])


def failing_step(example, rng):
    assert example["index"] not in (0, 9), "a bad one"
    return example


@pytest.mark.parametrize("builder", BUILDERS)
def test_any_builder_skips_a_failing_step_and_leaves_examples_out(builder, tmp_path):
    build = BUILDERS[builder](tmp_path, COUNT).build
    plain = build(global_batch_size=12)
    sound = list(plain.batches(2))
    skipping = build(global_batch_size=12, on_error="skip")
    assert skipping.fingerprint == plain.fingerprint
    assert_same_but_for(list(skipping.transform(failing_step).batches(2)), sound, [0, 9])
    left = plain.without([0]).without({9})
    assert_same_but_for(list(left.transform(failing_step).batches(2)), sound, [0, 9])
    assert left.fingerprint != plain.fingerprint and left.steps_per_epoch == plain.steps_per_epoch
    np.testing.assert_equal(plain.batch_at(len(sound) - 2), sound[-2])
    if builder != "iterable":
        steps = [n for n, batch in enumerate(sound) if {3, 40} & {*batch["index"][batch["valid"]]}]
        assert build(global_batch_size=12, world=World(2, 3)).steps_with([3, 40], 2) == steps


def numbers(count=COUNT, **options):
    return tfpipe.from_source({"x": np.arange(count)}, **{"global_batch_size": 6, **options})


def inverse_of_distance(bad):
    def checked(batch):
        products = tf.reduce_prod(tf.cast(batch["x"][:, None] - np.int64(bad), tf.float32), 1)
        return {"x": batch["x"], "y": tf.debugging.check_numerics(1 / products, "a bad one")}

    return checked


@pytest.mark.parametrize("size", [1, 6])
def test_a_map_that_fails(size):
    function = inverse_of_distance([0, 9, 10])
    message = r"^Example 0 failed in a map: a bad one.* The example's index is 0\.$"
    with pytest.raises(DataError, match=message):
        list(numbers(shuffle=False, global_batch_size=size).map(function).batches())
    data = numbers(on_error="skip", global_batch_size=size)
    steps = list(data.map(function).batches(2))
    assert all(np.isfinite(batch.pop("y")).all() for batch in steps)
    assert_same_but_for(steps, list(data.batches(2)), [0, 9, 10])
    assert sorted(data.skipped) == [0, 9, 10]


def test_a_parser_and_a_map_name_the_record(tmp_path):
    records = [example(x=[n, n] if n == 4 else n) for n in range(20)]
    path = write_records(tmp_path / "part", records)
    spec = {"x": tf.io.FixedLenFeature((), tf.int64)}
    for parse in (spec, lambda record: tf.io.parse_single_example(record, spec)):

        def build(parse=parse, **options):
            data = tfpipe.from_records(path, parse, global_batch_size=8, shuffle=False, **options)
            return data.map(inverse_of_distance([6]))

        with pytest.raises(DataError, match=r"part, record 4 can't be parsed.*index is 4"):
            list(build().batches())
        with pytest.raises(DataError, match=r"part, record 6 failed in a map.*index is 6"):
            list(build().without([4]).batches())
        kept = column(list(build(on_error="skip").batches()), "x")
        assert kept.tolist() == [n for n in range(20) if n not in (4, 6)]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_the_parts_of_a_join(on_error):
    def checked(batch):
        with tf.control_dependencies([inverse_of_distance([5])(batch)["y"]]):
            return {"x": tf.identity(batch["x"])}

    part = numbers(on_error=on_error)
    joined = tfpipe.concat([part.without([2]), part.map(checked)])
    if on_error == "raise":
        with pytest.raises(DataError, match=r"Example 5 failed in a map.*index is 58\.$"):
            list(joined.batches())
    else:
        assert {*range(2 * COUNT)} - {*column(list(joined.batches()), "index")} == {2, 58}
    with pytest.raises(UsageError, match="differ in on_error"):
        tfpipe.concat([numbers(), numbers(on_error="skip")])


def test_an_item_of_a_stream_that_doesnt_fit_is_skipped_but_its_failure_is_not():
    def stream(fails):
        for n in range(40):
            assert not (fails and n == 30)
            yield {"x": np.zeros(3 if n == 9 else 2), "n": n}

    def read(fails):
        options = {"global_batch_size": 4, "shuffle": False, "on_error": "skip"}
        return column(list(tfpipe.from_iterable(lambda: stream(fails), **options).batches()), "n")

    assert read(False).tolist() == [n for n in range(40) if n != 9]
    with pytest.raises(DataError, match="AssertionError"):
        read(True)


class Failing(Numbers):
    def __init__(self, count, bad, error=ValueError):
        self.count, self.bad_ones, self.error, self.asked = count, bad, error, Counter()

    def __getitem__(self, number):
        self.asked[number] += 1
        if number in self.bad_ones:
            raise self.error
        return {"n": number}


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"workers": 2, "threads": True}])
def test_the_first_item_may_be_damaged_too(options):
    data = tfpipe.from_source(Failing(30, {0, 29}), global_batch_size=4, on_error="skip", **options)
    assert sorted(column(list(data.batches()), "n")) == list(range(1, 29))
    assert "examples" in data.fingerprint


def test_too_many_are_raised_after_all():
    def read(bad):
        source = Failing(200, range(5, 5 + bad))
        return column(
            list(tfpipe.from_source(source, global_batch_size=8, on_error="skip").batches(3)), "n"
        )

    assert len(read(10)) == 3 * 190
    with pytest.raises(DataError, match="Over 5% of an epoch's examples are damaged"):
        read(11)
    with pytest.raises(DataError, match="Over 5%"):
        list(numbers(on_error="skip").map(inverse_of_distance(range(1, 9))).batches())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "error",
    [OSError(errno.EIO, "I/O"), PermissionError(errno.EACCES, "no"), MemoryError(), TimeoutError()],
    ids=repr,
)
def test_a_fault_of_the_system_is_never_skipped(error, workers, monkeypatch):
    monkeypatch.setenv("TFPIPE_RETRY_SECONDS", "0.02")

    def step(example, rng):
        if example["x"] == 9:
            raise error
        return example

    source = tfpipe.from_source(
        Failing(30, {9}, error), workers, global_batch_size=4, on_error="skip"
    )
    for data in (source, numbers(on_error="skip").transform(step, workers=workers)):
        with pytest.raises(DataError):
            list(data.batches())
        assert not data.skipped


def test_nor_is_one_in_a_map_or_a_shard_that_has_changed(tmp_path):
    def reading(batch):
        return {**batch, "file": tf.io.read_file(str(tmp_path / "gone"))}

    with pytest.raises(DataError, match="No such file"):
        list(numbers(on_error="skip").map(reading).batches())
    path = write_records(tmp_path / "part", [example(x=n) for n in range(9)])
    data = tfpipe.from_records(path, "auto", global_batch_size=2, on_error="skip")
    flip_byte(path, 20)
    os.utime(path, (0, 0))
    with pytest.raises(DataError, match="changed while it was in use"):
        list(data.batches())


def test_what_is_left_out_is_never_read_and_may_fill_whole_batches():
    source = Failing(12, {4, 5, 6, 7, 11})
    data = tfpipe.from_source(source, global_batch_size=4, shuffle=False, world=World(0, 2))
    source.asked.clear()
    steps = list(data.without(data.index % 8 >= 3).without(11).batches())
    assert [batch["valid"].tolist() for batch in steps] == [[True] * 2, [False] * 2, [True] * 2]
    assert not source.asked.keys() & source.bad_ones


def test_a_packed_text_is_left_out_alone():
    rows = [[1 + n] * (2 + n % 7) for n in range(40)]
    data = tfpipe.from_sequences(rows, range(40), global_batch_size=2, pack=20)
    for batch, whole in zip(data.without([3, 17]).batches(), data.batches(), strict=True):
        kept = whole["padding_mask"] & ~np.isin(whole["sequence_ids"], [3, 17])
        np.testing.assert_array_equal(batch["padding_mask"], kept)
        np.testing.assert_array_equal(batch["token_ids"], whole["token_ids"] * kept)
        np.testing.assert_array_equal(
            batch["sample_weight"], whole["sample_weight"] * ~np.isin(whole["slot_ids"], [3, 17])
        )
    steps = [n for n, batch in enumerate(data.batches(3)) if 17 in batch["slot_ids"]]
    assert data.steps_with(17, epochs=3) == steps and len(steps) == 3
    firsts = tfpipe.predict(tf.identity, data.without([3, 39]), x="token_ids")[:, 0]
    np.testing.assert_array_equal(firsts, [np.nan if n in (3, 39) else 1 + n for n in range(40)])


def test_records_are_written_without_them(tmp_path):
    skipping = tfpipe.from_source(Failing(30, {9}), global_batch_size=4, on_error="skip")
    for name, data in {
        "a": skipping,
        "b": numbers(30).map(lambda b: {"n": b["x"]}).without([9]),
    }.items():
        shards = tfpipe.write_records(data, tmp_path / name)
        written = tfpipe.from_records(shards, "auto", global_batch_size=30, shuffle=False)
        assert column(list(written.batches()), "n").tolist() == [n for n in range(30) if n != 9]


@pytest.mark.parametrize(
    "wrong", ["without([53])", "without([-1])", "without([True])", "without(['a'])", "without(1.5)",
              "steps_with([53])", "steps_with([1], -1)", "batch_at(-1)"]
)  # fmt: skip
def test_wrong_indexes(wrong):
    with pytest.raises(UsageError):
        eval(f"numbers().{wrong}")
