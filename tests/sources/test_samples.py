from collections import Counter

import monai.data
import monai.transforms as T
import numpy as np
import pytest
import tensorflow as tf
import torch

import tfpipe
from tests.sources.common import dataset, distinct, rows
from tfpipe import DataError, sources
from tfpipe.plan.randomness import bits_before, random_bits


def crops(samples=2):
    voxels = np.arange(8000, dtype=np.float32).reshape(1, 20, 20, 20)
    scans = [{"image": voxels + 8000 * n, "label": voxels % 2, "scan": n} for n in range(4)]
    crop = T.RandCropByPosNegLabeld(["image", "label"], "label", (3, 3, 3), num_samples=samples)
    return monai.data.Dataset(scans, crop)


def listed(count=6, samples=3):
    def get(self, number):
        self.loads.append(number)
        drawn = np.random.rand()
        return [{"x": [number, sample], "drawn": drawn} for sample in range(samples)]

    return dataset(get, count, loads=[])


def test_four_scans_give_eight_crops():
    data = tfpipe.from_source(crops(), global_batch_size=6)
    assert (data.num_examples, data.steps_per_epoch) == (8, 2)
    first, last = data.epoch(0).as_numpy_iterator()
    assert first["image"].shape == (6, 1, 3, 3, 3) and last["valid"].tolist() == [1, 1, 0, 0, 0, 0]
    assert sorted([*first["index"], *last["index"][:2]]) == list(range(8))
    for batch in (first, last):
        np.testing.assert_array_equal(batch["image"][:, 0, 0, 0, 0] // 8000, batch["index"] // 2)
    assert tfpipe.predict(tf.identity, data, x="scan").tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert data.columns["item"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.system
def test_crops_on_any_rank_count_and_after_a_resume():
    expected = rows(crops(), "image")
    assert distinct(expected) == 16
    for options in ({"ranks": 4}, {"global_batch_size": 3}, {"workers": 1}):
        np.testing.assert_array_equal(rows(crops(), "image", **options), expected)
    np.testing.assert_array_equal(rows(crops(), "image", start=1), expected[4:])
    assert len(rows(crops(), "image", global_batch_size=5, remainder="drop")) == 10


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("collate", [monai.data.list_data_collate, sources.pad])
def test_a_collate_that_expects_samples(collate, samples):
    found = rows(crops(samples), "image", collate=collate)
    np.testing.assert_array_equal(found, rows(crops(samples), "image"))


def test_a_collate_of_ones_own_gets_whole_items():
    found = rows(listed(), collate=lambda items: np.array([[s["x"] for s in i] for i in items]))
    assert found.shape == (12, 3, 2)


@pytest.mark.parametrize(
    "operation",
    [
        lambda data: data,
        lambda data: data.select(data.index % 4 > 0),
        lambda data: data.split(3, by="item")[0][0],
        lambda data: tfpipe.concat([data.select(range(6)), data.select(range(6, 18))]),
    ],
)
def test_an_item_is_read_once_for_all_its_samples(operation):
    source = listed()
    data = operation(tfpipe.from_source(source, global_batch_size=2))
    source.loads.clear()
    steps = list(data.batches())
    index, x, drawn = (
        np.concatenate([b[k][b["valid"]] for b in steps]) for k in ("index", "x", "drawn")
    )
    assert sorted(index) == sorted(data.index)
    np.testing.assert_array_equal(x, np.column_stack(np.divmod(index % 18, 3)))
    assert distinct(drawn) == distinct(x[:, 0])
    assert len(source.loads) <= distinct(drawn) + 1  # for the filler


def test_large_items_are_read_once_when_a_batch_is_smaller():
    def get(self, number):
        self.loads.append(number)
        return [{"x": np.zeros(2**18)}] * 4

    source = dataset(get, 3, loads=[])
    data = tfpipe.from_source(source, global_batch_size=2)
    source.loads.clear()
    assert len(list(data.batches())) == 6
    assert Counter(source.loads) == {0: 1, 1: 1, 2: 1}


def test_samplers_and_columns_go_by_item():
    options = {"global_batch_size": 3, "epochs": 1}
    assert rows(listed(), "index", sampler=[5, 0], **options).tolist() == [15, 16, 17, 0, 1, 2]
    assert distinct(rows(listed(), "drawn", sampler=[5, 5], **options)) == 2
    last = sources.weighted([0, 0, 0, 0, 0, 1])
    assert rows(listed(), "index", sampler=last, **options).tolist() == [15, 16, 17] * 6
    shuffling = torch.utils.data.RandomSampler(range(6))
    assert sorted(rows(listed(), "index", sampler=shuffling, **options)) == list(range(18))
    data = tfpipe.from_source(listed(2), global_batch_size=3, columns={"site": ["a", "b"]})
    assert "".join(data.columns["site"]) == "aaabbb"
    mixed = tfpipe.mix([data, data.select([4])])
    index = np.concatenate([batch["index"] for batch in mixed.batches()])
    assert set(index) == {*range(6), 10}


@pytest.mark.parametrize(
    ("odd", "message"), [([{"x": 1}], "has 1"), ([], "has 0"), ({"x": 1}, "is no list")]
)
def test_the_number_of_samples_must_not_vary(odd, message):
    with pytest.raises(DataError, match=f"list of 2 samples, but item 1 {message}.*from_iterable"):
        rows([[{"x": 1}, {"x": 2}], odd])


def test_a_stream_takes_any_number_of_samples():
    data = tfpipe.from_iterable(
        lambda: ([{"x": n}] * n for n in (1, 3, 2)), global_batch_size=6, shuffle=False
    )
    assert next(data.batches())["x"].tolist() == [1, 3, 3, 3, 2, 2]


def test_bits_before():
    items, distance = np.arange(9, 999), np.arange(990) % 9
    found = bits_before(random_bits(items, 1, 2), distance)
    np.testing.assert_array_equal(found, random_bits(items - distance, 1, 2))
