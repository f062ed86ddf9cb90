"""Batches beside those of PyTorch's `default_collate`, and the arguments that are refused."""

import os
import types
from collections import OrderedDict, UserDict, deque, namedtuple
from collections.abc import Mapping
from pathlib import Path

import monai.data
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
import torch
import torchio as tio
from torch.utils.data import DataLoader, default_collate

import tfpipe
from tests.sources.common import dataset, rows
from tests.support import batches
from tfpipe import DataError, UsageError

Pair = namedtuple("Pair", "image label")
ALIKE = {
    "bool": lambda n: n > 1,
    "int": lambda n: n - 2**62,
    "float": lambda n: n / 3,
    "text": lambda n: "é" * n + "\0",
    "bytes": lambda n: b"\xff" * n + b"\0",
    **{kind: np.dtype(kind).type for kind in ("bool_", "uint8", "float16", "complex64")},
    "np.str_": np.str_,
    "no axis": np.array,
    "empty": lambda n: np.zeros((0, 4), np.float32),
    "tensor": lambda n: torch.full((2, 3), n, dtype=torch.int16).T,
    "with a gradient": lambda n: torch.ones(2, requires_grad=True) * n,
    "bfloat16": lambda n: torch.tensor([n / 3, 1e30], dtype=torch.bfloat16),
    "conjugate": lambda n: torch.tensor([n + 1j]).conj(),
    "MetaTensor": lambda n: monai.data.MetaTensor(torch.full((1, 2, 2), n / 3)),
    "named tuple": lambda n: Pair(np.full(2, n), n),
    "OrderedDict": lambda n: OrderedDict(b=n, a={"deep": "t"}),
    "UserDict": lambda n: UserDict(a=n),
    "read-only mapping": lambda n: types.MappingProxyType({"a": n}),
    "number keys": lambda n: {3: n, 4: 0.5},
    "tuple of arrays": lambda n: (np.full(2, n), np.zeros(2, "f4")),
    "text beside a number": lambda n: ["a", n],
    "tuple of text and a number": lambda n: ("a", n),
    "list of two shapes": lambda n: [torch.zeros(2), n, torch.ones(3), 0.5],
    "list of dicts": lambda n: [{"a": n}, {"b": 0.5}],
    "list of pairs": lambda n: [(np.zeros(2), n), (np.ones(2), n)],
    "deque": lambda n: deque([np.zeros(2), n]),
    "TorchIO": lambda n: tio.Subject(
        t1=tio.ScalarImage(tensor=torch.full((1, 2, 2, 2), n / 3)),
        seg=tio.LabelMap(tensor=torch.ones(1, 2, 2, 2, dtype=torch.uint8)),
        age=n,
    ),
}
# One array with the rows first. PyTorch gives a list with a batch for each entry.
AS_ONE = {
    "numbers": lambda n: [n, 1, 2],
    "tuple": lambda n: (n / 3, 1.0),
    "range": lambda n: range(n, n + 2),
    "texts": lambda n: ["a\0", str(n)],
    "tensors": lambda n: [torch.ones(2, requires_grad=True) * n, torch.zeros(2)],
    "bfloat16": lambda n: [torch.tensor(n / 3, dtype=torch.bfloat16)] * 2,
}


def assert_same(ours, theirs):
    if isinstance(ours, dict):
        theirs = theirs._asdict() if isinstance(theirs, Pair) else theirs
        named = dict(theirs.items() if isinstance(theirs, Mapping) else enumerate(theirs))
        assert set(ours) == set(map(str, named))
        for name, part in named.items():
            assert_same(ours[str(name)], part)
    elif isinstance(theirs, torch.Tensor):
        assert (f"torch.{ours.dtype}", ours.shape) == (str(theirs.dtype), theirs.shape)
        assert ours.tolist() == theirs.tolist()
    else:
        assert ours.tolist() == [t.encode() if isinstance(t, str) else t for t in theirs]


def both(make):
    """The batches of three items, through NumPy and through tf.data."""
    data = tfpipe.from_source([make(n) for n in range(3)], global_batch_size=3, shuffle=False)
    return [*data.batches(), *batches(data.epoch(0))]


@pytest.mark.parametrize("name", ALIKE)
def test_a_value_is_batched_as_pytorch_does(name):
    for batch in both(lambda n: {"v": ALIKE[name](n)}):
        assert_same(batch["v"], default_collate([ALIKE[name](n) for n in range(3)]))


@pytest.mark.parametrize("name", AS_ONE)
def test_a_list_of_like_values_is_one_array(name):
    theirs = default_collate([AS_ONE[name](n) for n in range(3)])
    for batch in both(lambda n: {"v": AS_ONE[name](n)}):
        assert batch["v"].shape[1] == len(theirs)
        for place, part in enumerate(theirs):
            assert_same(batch["v"][:, place], part)


@pytest.mark.parametrize("name", ["text beside a number", "list of two shapes", "tuple of arrays"])
def test_the_parts_of_an_item_are_x_and_y(name):
    theirs = default_collate([ALIKE[name](n) for n in range(3)])
    for batch in both(ALIKE[name]):
        for field, part in zip(("x", "y", "2", "3"), theirs, strict=False):
            assert_same(batch[field], part)


def test_tables_and_streams_take_the_same_values():
    half = torch.arange(4, dtype=torch.bfloat16)
    assert_same(rows({"x": half}, epochs=1, shuffle=False), half)
    stream = tfpipe.from_iterable(lambda: iter(half), global_batch_size=4, shuffle=False)
    assert_same(next(stream.batches())["x"], half)
    assert rows(np.zeros((4, 0)), epochs=1).shape == (4, 0)
    (batch,) = tfpipe.from_source({"a": [{"b": 1}, {"b": 1}]}, global_batch_size=2).batches()
    assert batch["a"]["b"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "a NoneType"),
        (Path("a"), "a PosixPath"),
        ([1, None], "a NoneType"),
        (2**70, "a int"),
        ([2**60 + 1, 0.5], "would be rounded"),
        (torch.zeros(2).to_sparse(), "[sS]parse"),
        (torch.zeros(2).to(torch.float8_e4m3fn), "Float8"),
        ({1: 0, "1": 0}, "must differ as text"),
        ({}, "holds no value"),
    ],
)
def test_what_no_array_can_hold_is_refused(value, message):
    with pytest.raises(DataError, match=message):
        rows([{"x": value}])
    with pytest.raises(DataError):
        rows([{"x": torch.zeros(2)}, {"x": value}])


def test_a_list_that_pytorch_transposed_is_refused():
    with pytest.raises(DataError, match="rows must be the first axis"):
        rows([{"x": [1, 2, 3, 4]}] * 4, collate=default_collate)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_that_dies_has_its_item_named(workers):
    dying = dataset(lambda self, n: os._exit(3) if n == 7 else n, 20)
    with pytest.raises(DataError, match=r"process died, with .*item 7\b"):
        rows(dying, workers=workers)


def test_a_worker_that_dies_in_collate_has_its_batch_named():
    def collate(items):
        return os._exit(3) if 7 in items else np.array(items)

    with pytest.raises(DataError, match=r"died, with the items \[0, 1, 2, 3, 4, 5, 6, 7\]"):
        rows(range(8), workers=1, collate=collate, shuffle=False, epochs=1)


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize(
    "source",
    [
        None,
        5,
        {1, 2},
        iter([1]),
        list,
        Stream,
        Stream(),
        lambda: [1],
        np.array(1),
        {"x": np.array(1)},
        {"x": {1, 2}},
        scipy.sparse.eye(3, format="csr"),
        pd.DataFrame({"a": [1]}),
        DataLoader([1]),
        tf.data.Dataset.range(3),
    ],
    ids=lambda source: type(source).__name__,
)
def test_what_is_no_source(source):
    with pytest.raises(UsageError):
        tfpipe.from_source(source, global_batch_size=2)


SHARED = [
    {"global_batch_size": "2"},
    {"global_batch_size": None},
    {"seed": 0.5},
    {"shuffle": "yes"},
    {"remainder": None},
    {"world": (0, 2)},
    {"world": 2},
    {"spec": tf.TensorSpec(())},
    {"spec": [tfpipe.Field((), int)]},
    {"spec": {"x": "float32"}},
    {"collate": "pad"},
]
OF_SOURCES = [
    {"workers": 1.5},
    {"threads": "no"},
    {"sampler": 3},
    {"sampler": lambda: [0]},
    {"columns": ["a"]},
    {"columns": {0: [1, 2]}},
    {"columns": {"a": 1}},
]


@pytest.mark.parametrize("options", SHARED + OF_SOURCES)
@pytest.mark.parametrize("source", [[1, 2], np.arange(2)], ids=["list", "array"])
def test_wrong_arguments_of_from_source(source, options):
    with pytest.raises(UsageError):
        tfpipe.from_source(source, **{"global_batch_size": 2, **options})


@pytest.mark.parametrize(
    "options",
    [*SHARED, {"shuffle_buffer": None}, *({"factory": f} for f in (None, 5, int, lambda: None))],
    ids=lambda options: next(iter(options)),
)
def test_wrong_arguments_of_from_iterable(options):
    with pytest.raises(UsageError):
        tfpipe.from_iterable(**{"factory": [1, 2], "global_batch_size": 2, **options})


@pytest.mark.parametrize("names", [("image", "image_mask"), ("image_mask", "image")])
def test_pad_keeps_a_field_that_is_named_like_its_mask(names):
    batch = tfpipe.sources.pad([dict.fromkeys(names, values) for values in ([0, 5], [7])])
    assert batch["image_mask"].tolist() == [[0, 5], [7, 0]]
