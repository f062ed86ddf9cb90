"""`concat` and `mix`, beyond what the contract test asks."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.support import batches, column, example, flip_byte, write_records
from tfpipe import DataError, UsageError, World, concat, mix, sources
from tfpipe.core import joins


def numbers(count, first=0, **options):
    values = {"x": np.arange(first, first + count)}
    return tfpipe.from_source(values, **{"global_batch_size": 8, **options})


@pytest.mark.parametrize(
    "weights", [(2, 1), (0.7, 0.3), (1, 1, 1), (5, 3, 2, 1), (1000, 1), (np.pi, 1, 2**0.5)]
)
def test_shares_are_kept_in_each_batch_and_carried_over(weights):
    parts = [numbers(int(40 * w / min(weights)) + 3 * n) for n, w in enumerate(weights)]
    data, ideal = mix(parts, weights), 8 * np.array(weights) / sum(weights)
    steps = list(data.batches())
    counts = np.array([np.bincount(b["source"], minlength=len(parts)) for b in steps])
    assert (np.abs(counts - ideal) < 1).all()
    assert (np.abs(np.cumsum(counts - ideal, axis=0)) < 1).all()
    part, x = column(steps, "source"), column(steps, "x")
    for number, own in enumerate(parts):
        drawn, count = x[part == number], own.num_examples
        passes = [drawn[start : start + count].tolist() for start in range(0, len(drawn), count)]
        assert len(passes[0]) == count and all(len(set(p)) == len(p) for p in passes)
        assert len(passes) == 1 or passes[1] != passes[0][: len(passes[1])]
    assert (x[part == part[-1]] == x[-1]).sum() == 1  # it ends as soon as all have been seen


def test_each_rank_gets_the_shares():
    for rank in range(4):
        parts = [numbers(count, global_batch_size=12, world=World(rank, 4)) for count in (50, 9)]
        assert {batch["source"].sum() for batch in mix(parts, [2, 1]).batches()} == {1}


def test_parts_of_one_size_are_shuffled_apart():
    steps = list(mix([numbers(40), numbers(40)]).batches())
    first, second = (column(steps, "x")[column(steps, "source") == n] for n in (0, 1))
    assert (first == second).mean() < 0.2


def test_parts_that_draw_or_are_joined_themselves():
    rare = numbers(10).sample(sources.weighted([0] * 8 + [1, 1], 30))
    together = concat([rare, numbers(5, 100)])
    x = column(list(together.batches()), "x")
    assert set(x[x < 100]) == {8, 9} and sorted(x[x >= 100]) == list(range(100, 105))
    assert len(x) == 35 and (x[-5:] < 100).any()
    outer = mix([mix([numbers(24), numbers(4, 100)], [3, 1]), together.select(range(9, 13))])
    for batch in list(outer.batches())[:-1]:
        inner = batch["x"][batch["source"] == 0]
        assert (len(inner), (inner >= 100).sum()) == (4, 1)
        assert set(batch["x"][batch["source"] == 1]) <= {9, 100, 101, 102}
    assert outer.columns["source"].tolist() == [0] * 28 + [1] * 4
    alone = outer.select(outer.columns["source"] == 1)
    assert set(column(list(alone.batches()), "source")) == {1}


def test_columns_are_those_that_all_parts_have():
    a = numbers(2, columns={"patient": [1, 2], "age": [50, 60], "source": ["x", "y"]})
    b = numbers(1, columns={"Patient": ["P7"], "source": ["z"]})
    columns = {name: values.tolist() for name, values in concat([a.select([1]), b]).columns.items()}
    assert columns == {
        "source": [0, 1],
        "x": [1, 0],
        "patient": ["2", "P7"],
        "source_1": ["y", "z"],
    }


def test_a_part_that_a_rank_never_needs_again_does_not_hold_it_up(monkeypatch):
    monkeypatch.setattr(joins, "_IDLE", 5)
    part = tfpipe.from_source(range(4), 2, threads=True, global_batch_size=2)
    data = concat([part, part]).sample(lambda epoch: [7, 7] if epoch % 20 else [1, 6])
    found = [batch["index"].tolist() == [1, 6] for batch in data.batches(41)]
    assert np.flatnonzero(found).tolist() == [0, 20, 40]
    once = concat([part, part]).sample(lambda epoch: [7, 7] if epoch else [1, 6])
    assert next(once.batches(None))["x"].tolist() == [1, 2]


def test_parts_with_work_of_their_own(tmp_path):
    write_records(tmp_path / "a", [example(n=n) for n in range(9)])
    write_records(tmp_path / "b", [example(twice=2.0 * n) for n in range(100, 105)])
    load, one = partial(tfpipe.from_records, global_batch_size=4), tf.io.FixedLenFeature

    def halved(record):
        twice = tf.io.parse_single_example(record, {"twice": one((), tf.float32)})["twice"]
        return {"x": tf.cast(twice / 2, tf.int64)}

    a = load(tmp_path / "a", {"n": one((), tf.int64)}).map(lambda b: {"x": b["n"]})
    c = numbers(3, global_batch_size=4).random_map(lambda b, s: {"x": -1 - s[:, 0]})
    data = concat([a, load(tmp_path / "b", halved), c]).map(lambda b: {"y": b["x"]})
    steps = batches(data.epoch(0))
    y = column(steps, "y")[np.argsort(column(steps, "index"))]
    assert y[:14].tolist() == [*range(9), *range(100, 105)] and len(set(y[14:])) == 3
    assert np.bincount(column(steps, "source")).tolist() == [9, 5, 3]
    write_records(tmp_path / "b", [example(other=1)])
    with pytest.raises(DataError, match="b, record 0 can't be parsed"):
        list(mix([a, load(tmp_path / "b", halved)]).batches())


def test_a_damaged_record_is_found_in_its_own_part(tmp_path):
    spec = {"n": tf.io.FixedLenFeature((), tf.int64)}
    write_records(tmp_path / "a", [example(n=n) for n in range(9)])
    write_records(tmp_path / "b", [example(n=1), example(m=1)])
    parts = [tfpipe.from_records(tmp_path / f, dict(spec), global_batch_size=4) for f in "ab"]
    with pytest.raises(DataError, match="b, record 1 can't be parsed"):
        list(concat(parts).batches())
    flip_byte(tmp_path / "a", -6)
    with pytest.raises(DataError, match=r"/a\b"):
        list(concat(parts[:1]).batches())


def test_collated_parts_are_padded_to_one_width():
    def part(rows, collate):
        return tfpipe.from_source(rows, global_batch_size=2, collate=collate, shuffle=False)

    pad = partial(sources.pad, value=-1)
    (batch,) = concat([part([[1]], pad), part([[2, 3]], pad)]).batches()
    assert (batch["x"].tolist(), batch["x_mask"].tolist()) == ([[1, -1], [2, 3]], [[1, 0], [1, 1]])
    with pytest.raises(DataError, match="'x' different shapes"):
        list(concat([part([[1]], np.array), part([[2, 3]], np.array)]).batches())


def texts(labels, **options):
    return tfpipe.from_sequences([[1]] * len(labels), labels, global_batch_size=8, **options)


def arrays(**fields):
    return tfpipe.from_source(fields, global_batch_size=8)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: [numbers(3), arrays(x=[1], y=[1])], "field 'y': part 0 has none, and part 1"),
        (lambda: [numbers(3), arrays(x=[0.5])], r"field 'x': part 0 has int64 \(\), and part 1"),
        (lambda: [numbers(3), arrays(x=[[1, 2]])], r"field 'x'.*int64 \(2,\)"),
        (lambda: [numbers(3), numbers(3).map(lambda b: {"z": b["x"]})], "field 'x'"),
        (lambda: [arrays(source=[1])] * 2, "its own 'source'"),
        (lambda: [numbers(3), numbers(3, global_batch_size=4)], "global_batch_size"),
        (lambda: [numbers(3), numbers(3, world=World(0, 2))], "world.*rank 0 of 2"),
        (lambda: [numbers(3), numbers(3).supervised("x", "x")], "supervised"),
        (lambda: [texts(["a", "b"]), texts(["b"])], "class 0 is 'b' in part 1"),
        (lambda: [texts([0]), texts([0], pad_id=3)], "pad_id"),
        (lambda: [], "a list of pipelines"),
        (lambda: numbers(3), "a list of pipelines"),
        (lambda: [numbers(3).epoch(0)], "a list of pipelines"),
    ],
)
@pytest.mark.parametrize("join", [concat, mix])
def test_parts_that_differ(join, parts, message):
    with pytest.raises(UsageError, match=message):
        join(parts())


@pytest.mark.parametrize(
    "weights",
    [
        [1, 0],
        [1, -1],
        [1, np.nan],
        [1, np.inf],
        [1],
        2,
        np.array(2),
        ["1", "2"],
        [1, [2]],
        [1, 1e-9],
    ],
)
def test_wrong_weights(weights):
    with pytest.raises(UsageError, match="weight"):
        mix([numbers(3), numbers(3)], weights)
