"""Each item is seen once, and as it was when the dataset gave it."""

import collections
import os

import numpy as np
import pytest
import torch
from PIL import Image

import tfpipe
from tests.support import column
from tfpipe import UsageError

Pair = collections.namedtuple("Pair", "x y")


class Refilling:
    def __init__(self, form):
        self.form, self.array, self.item = form, np.zeros(3, np.int64), {}

    def __len__(self):
        return 12

    def __getitem__(self, number):
        self.array[:] = number
        return FORMS[self.form](self)


FORMS = {
    "array": lambda own: own.array,
    "view": lambda own: (own.array[1:], 0),
    "tensor": lambda own: {"x": torch.from_numpy(own.array)},
    "named": lambda own: Pair(own.array, 0),
    "dict": lambda own: own.item.update(x=own.array.tolist()) or own.item,
    "mapping": lambda own: collections.UserDict(x=own.array),
}


def firsts(data, field="x"):
    return sorted(column(list(data.batches()), field)[:, 0].tolist())


@pytest.mark.parametrize("form", FORMS)
def test_one_array_for_all_items(form):
    dataset = Refilling(form)
    for data in (
        tfpipe.from_source(dataset, global_batch_size=4),
        tfpipe.from_source(dataset, global_batch_size=4, collate=tfpipe.sources.pad),
        tfpipe.from_iterable(lambda: map(dataset.__getitem__, range(12)), global_batch_size=4),
    ):
        assert firsts(data) == list(range(12))
    with pytest.raises(UsageError, match="threads=True"):
        tfpipe.from_source(dataset, 2, threads=True, global_batch_size=4)


@pytest.mark.parametrize(
    "fill",
    [
        "self.array[:] = n",
        "self.array.fill(n)",
        "array = self.array; array *= 0; array += n",
        "np.copyto(self.array, n)",
        "np.add(n, 0, self.array)",
        "add(n, 0, self.array)",
        "self.rows.take(n, 0, self.array)",
        "self.helper(n)",
    ],
)
def test_any_way_to_refill_an_array(fill):
    names = {"np": np, "add": np.add}
    exec(f"def item(self, n): {fill}; return self.array", names)

    class Plain:
        __getitem__ = names["item"]

        def __init__(self):
            self.array, self.rows = np.zeros(1, np.int64), np.arange(40)[:, None]

        def __len__(self):
            return 40

        def helper(self, n):
            self.array[0] = n

    assert firsts(tfpipe.from_source(Plain(), global_batch_size=20)) == list(range(40))


@pytest.mark.parametrize("forms_in_use", [1, 2, 3, 4, 5, 6])
def test_items_of_several_forms_share_a_block(forms_in_use):
    array = np.zeros(2, np.int64)
    forms = [
        lambda n: (array, n),
        lambda n: (torch.from_numpy(array), np.int64(n)),
        lambda n: {"y": array[0, ...], "x": array},
        lambda n: {"y": n, "x": np.repeat(array, 2)[::2]},
        lambda n: (array.tolist(), n),
        lambda n: Pair(array, n),
    ]

    class Mixed:
        def __len__(self):
            return 20

        def __getitem__(self, number):
            array[:] = number, -number
            return forms[number % forms_in_use](number)

    (batch,) = tfpipe.from_source(Mixed(), global_batch_size=20, shuffle=False).batches()
    assert batch["x"].tolist() == [[n, -n] for n in range(20)]
    assert batch["y"].tolist() == list(range(20)) and batch["x"].flags.writeable


def test_batches_that_are_kept_stay_as_they_were():
    items = [np.full(2**15, number, np.uint8) for number in range(200)]
    data = tfpipe.from_source(items, global_batch_size=8, shuffle=False)
    kept = [batch["x"] for step, batch in enumerate(data.batches()) if step % 7 == 0]
    assert [np.unique(x).tolist() for x in kept] == [
        list(range(n, n + 8)) for n in range(0, 200, 56)
    ]


@pytest.mark.parametrize("wrong", [2**63, 1.5, True, np.int32(1), np.ones(1, np.int64), "1"])
def test_a_value_of_another_type_is_not_cast_into_its_row(wrong):
    items = [(np.zeros(2), number) for number in range(40)]
    items[17] = (np.zeros(2), wrong)
    with pytest.raises(tfpipe.DataError, match="Item 17, field 'y'"):
        list(tfpipe.from_source(items, global_batch_size=8).batches())


def test_one_array_for_all_batches_texts_or_tokens(tmp_path):
    batch, dataset = np.zeros((4, 3), np.int64), Refilling("array")

    def collate(items):
        return np.stack(items, out=batch[: len(items)])

    (tmp_path / "t.txt").write_text("\n".join(map(str, range(12))))
    texts = tfpipe.from_text(tmp_path / "t.txt", lambda t: dataset[int(t)], global_batch_size=4)
    sequences = tfpipe.from_sequences(map(dataset.__getitem__, range(12)), global_batch_size=4)
    collated = tfpipe.from_source(dataset, global_batch_size=4, collate=collate)
    assert firsts(collated) == firsts(texts, "token_ids") == list(range(12))
    assert firsts(sequences, "token_ids") == list(range(12))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_list_of_an_image_and_its_mask(kind):
    item = [kind(np.ones((2, 2), np.float32)), kind(np.ones((2, 2), np.int64))]
    image, mask = torch.utils.data.default_collate([item] * 2)
    (batch,) = tfpipe.from_source([item] * 2, global_batch_size=2).batches()
    (nested,) = tfpipe.from_source([{"pair": item}] * 2, global_batch_size=2).batches()
    for found in ((batch["x"], batch["y"]), nested["pair"].values()):
        for ours, theirs in zip(found, (image, mask), strict=True):
            np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


def test_a_list_of_pictures_has_fields_and_one_of_numbers_has_not():
    pictures = tfpipe.from_source([[Image.new("L", (2, 2))] * 2], global_batch_size=1)
    numbers = tfpipe.from_source([[1, 2]], global_batch_size=1)
    assert [list(data.source.fields) for data in (pictures, numbers)] == [["x", "y"], ["x"]]


class ByVariable(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(int(os.environ["RANK"]), 40, int(os.environ["WORLD_SIZE"])))


class ByAttribute(torch.utils.data.IterableDataset):
    def __init__(self, shards=True):
        self.settings, self.shards = {"rank": int(os.environ["RANK"])}, shards

    def __iter__(self):
        first = 20 * self.settings["rank"]
        return iter(range(first, first + 20) if self.shards else range(40))


def by_closure():
    rank = int(os.environ["RANK"])
    return lambda: range(rank, 40, 2)


@pytest.mark.parametrize("make", [ByVariable, ByAttribute, by_closure])
def test_a_stream_that_takes_its_own_share_must_say_so(monkeypatch, make):
    monkeypatch.setenv("WORLD_SIZE", "2")
    whole = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(UsageError, match=r"divided twice.*lambda world"):
            tfpipe.from_iterable(make(), global_batch_size=4)
        assert os.environ["RANK"] == rank
        data = tfpipe.from_iterable(ByAttribute(shards=False), global_batch_size=4)
        whole += column(list(data.batches()), "x").tolist()
    assert sorted(whole) == list(range(40))


@pytest.mark.parametrize("make", [ByVariable, ByAttribute])
def test_with_world_it_gives_all_items_in_equally_many_steps(monkeypatch, make):
    def steps(rank):
        monkeypatch.setenv("RANK", str(rank))
        dataset = make()
        return list(tfpipe.from_iterable(lambda world: dataset, global_batch_size=3).batches())

    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setattr(
        "tfpipe.distributed.world._all_reduce", None
    )  # as before any test's `tfpipe.init`
    ranks = list(map(steps, range(3)))
    expected = {ByVariable: (40, 14), ByAttribute: (60, 20)}[make]
    assert sorted(n for own in ranks for n in column(own, "x")) == list(range(expected[0]))
    assert list(map(len, ranks)) == [expected[1]] * 3


def test_torchios_queue_is_refused():
    import torchio

    subject = torchio.Subject(image=torchio.ScalarImage(tensor=torch.zeros(1, 4, 4, 4)))
    queue = torchio.Queue(torchio.SubjectsDataset([subject]), 4, 2, torchio.UniformSampler(2))
    with pytest.raises(UsageError, match="from_patches"):
        tfpipe.from_source(queue, global_batch_size=2)
