"""Feature specs that are parsed without TensorFlow, against TensorFlow's own parser."""

import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.images.common import as_records, photos
from tests.support import batches, example, write_records
from tfpipe import DataError, Field, UsageError

RANDOM = np.random.default_rng(0)


def record(n):
    features = {"n": n, "pair": RANDOM.random(2), "name": b"x" * n}
    if n % 4:
        features |= {"ids": np.arange(n % 5), "boxes": RANDOM.random(4 * (n % 3)), "weight": n / 2}
    return example(**features)


RECORDS = [record(n) for n in range(12)]


@pytest.fixture
def read(tmp_path):
    path = write_records(tmp_path / "records", RECORDS)
    return lambda spec, **options: tfpipe.from_records(
        path, spec, global_batch_size=4, shuffle=False, **options
    )


def test_fixed_and_varying_lengths(read):
    theirs = {
        "n": tf.io.FixedLenFeature((), tf.int64),
        "pair": tf.io.FixedLenFeature((2,), tf.float32),
        "name": tf.io.FixedLenFeature((), tf.string),
        "weight": tf.io.FixedLenFeature((), tf.float32, default_value=-1),
        "ids": tf.io.FixedLenSequenceFeature((), tf.int64, allow_missing=True),
        "boxes": tf.io.FixedLenSequenceFeature((4,), tf.float32, allow_missing=True),
    }
    ours = {
        "n": Field((), "int64"),
        "pair": Field((2,), "float32"),
        "name": Field((), bytes),
        "weight": theirs["weight"],
        "ids": Field((None,), "int64"),
        "boxes": Field((None, 4), "float32"),
    }
    for spec in (ours, theirs | {"n": ours["n"]}):
        assert read(spec).parser is None
        for steps in (list(read(spec).batches()), batches(read(spec).epoch(0))):
            for step, batch in enumerate(steps):
                numbers = range(4 * step, 4 * step + 4)
                wanted = tf.io.parse_example([RECORDS[n] for n in numbers], theirs)
                for name in theirs:
                    np.testing.assert_array_equal(batch[name], wanted[name].numpy(), strict=True)
                assert batch["ids_length"].tolist() == [n % 5 * bool(n % 4) for n in numbers]


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ({"weight": Field((), "float32")}, DataError, "record 0 has no feature 'weight'"),
        ({"pair": Field((3,), "float32")}, DataError, "record 0 has no feature 'pair'"),
        ({"pair": Field((None,), "int64")}, DataError, "record 0 has no feature 'pair'"),
        ({"n": Field((), bool)}, DataError, "record 2 has no feature 'n'"),
        ({"boxes": Field((None, 3), "float32")}, DataError, "record 1 has no feature 'boxes'"),
        ({"idz": Field((None,), "int64")}, UsageError, "No sampled record has 'idz'"),
        ({"ids": Field((2, None), "int64")}, UsageError, "only its first axis"),
        (
            {"n": Field((), int), "ids": tf.io.RaggedFeature(tf.int64)},
            UsageError,
            "Make it a Field",
        ),
    ],
)
def test_what_doesnt_fit(read, spec, error, message):
    with pytest.raises(error, match=message):
        list(read(spec).batches())


def test_auto_takes_lists_of_boxes(tmp_path):
    data = tfpipe.from_records(
        as_records(tmp_path, photos()), "auto", global_batch_size=3, shuffle=False
    )
    for batch in batches(data.epoch(0)):
        assert batch["image/object/bbox/xmin"].tolist() == [[0, 0], [0, 0], [0, 0.25]]
        assert batch["image/object/bbox/xmin_length"].tolist() == [0, 1, 2]
    parts = [data.select([0, 3, 1]), data.select([2, 5, 8])]
    assert all(b["valid"].all() for b in tfpipe.mix(parts).batches())


def test_fields_pick_features(read, tmp_path):
    with pytest.raises(DataError, match=r"(?s)fields=.*'weight' has no values in .*record 0"):
        read("auto")
    assert next(read("auto", fields=["pair", "n"]).batches()).keys() == {
        "n",
        "pair",
        "index",
        "valid",
    }
    names = tfpipe.write_records([{"a": 1, "b": np.ones(3)}], tmp_path / "written")
    picked = tfpipe.from_records(names, "auto", fields="a", global_batch_size=1)
    assert next(picked.batches()).keys() == {"a", "index", "valid"}
    for spec, fields in (("auto", ["m"]), ("auto", []), (None, ["n"])):
        with pytest.raises(UsageError, match="fields"):
            read(spec, fields=fields)
