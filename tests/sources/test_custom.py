"""A `tfpipe.Source` of a user's own. The contract test holds one to the promises."""

import numpy as np
import pytest

import tfpipe
from tests.support import batches, column
from tfpipe import DataError, Field, UsageError


def pipeline(read, **attributes):
    members = {"__len__": lambda self: 10, "read": lambda self, requests: read(requests)}
    source = type("Mine", (tfpipe.Source,), members | {"rows_per_read": 4} | attributes)()
    return tfpipe.from_source(source, global_batch_size=4, shuffle=False)


def each(function):
    return lambda requests: (function(rows.index) for rows in requests)


def test_lists_text_nested_fields_and_given_types():
    def block(index):
        return {"name": [f"é{n}" for n in index], "more": {"half": index / 2}}

    data = pipeline(each(block), columns={"odd": [0, 1] * 5})
    for steps in (list(data.batches()), batches(data.epoch(0))):
        assert steps[0]["name"][3] == "é3".encode() and steps[0]["more"]["half"][3] == 1.5
    assert data.select(data.columns["odd"] == 1).index.tolist() == [1, 3, 5, 7, 9]
    given = pipeline(each(lambda index: {"x": index}), fields={"x": Field((), "uint8")})
    assert next(given.batches())["x"].dtype == np.uint8


def test_a_buffer_may_be_filled_again():
    def read(requests):
        buffer = np.zeros(4, int)
        for rows in requests:
            buffer[: len(rows.index)] = rows.index
            yield {"x": buffer[: len(rows.index)]}

    assert column(list(pipeline(read).batches()), "x").tolist() == list(range(10))


@pytest.mark.parametrize(
    ("read", "error", "message"),
    [
        (each(lambda i: {"x": i[:3]}), DataError, r"'x' is int64 \(3,\), but int64 \(4,\)"),
        (each(lambda i: {"x": i / 2 if i[0] else i}), DataError, r"\[4\].*float64.*index is 4"),
        (each(lambda i: {"y" if i[0] else "x": i}), DataError, r"has the fields \['y'\]"),
        (each(lambda i: {"x": i.sort() or i}), DataError, "read-only"),
        (each(lambda i: {"index": i}), UsageError, "its own 'index'"),
        (each(lambda i: i), UsageError, "one dict for each request"),
        (lambda r: [{"x": next(r).index}], UsageError, "one dict for each request"),
        (lambda r: ({"x": x.index} for x in r for _ in "ab"), UsageError, "one dict for each"),
    ],
)
def test_a_wrong_answer_is_an_error(read, error, message):
    with pytest.raises(error, match=message):
        list(pipeline(read).batches())


def test_the_fingerprint_follows_the_identity_or_else_the_examples():
    def fingerprint(shift, **attributes):
        return pipeline(each(lambda index: {"x": index + shift}), **attributes).fingerprint

    assert fingerprint(0) == fingerprint(0) != fingerprint(1)
    assert fingerprint(0, identity="a") == fingerprint(1, identity="a")
    assert fingerprint(0, identity="a") != fingerprint(0, identity="b")


@pytest.mark.parametrize("shape, dtype", [(3, "float32"), (None, int), ((3,), "real")])
def test_a_field_with_a_wrong_shape_or_type(shape, dtype):
    with pytest.raises(UsageError, match="Field takes a tuple of sizes"):
        Field(shape, dtype)
