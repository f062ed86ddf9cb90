"""The seven promises, for every builder, alone and under every operation."""

import hashlib
import json
import pickle
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tests.builders import BUILDERS, OPERATIONS, Case
from tests.support import ROOT, batches, column
from tfpipe import World

COUNT, BATCH = 53, 12
PAIRS = [
    pytest.param((b, o), marks=[] if o == "alone" or b == "source" else pytest.mark.thorough)
    for b in BUILDERS
    for o in OPERATIONS
    if b != "iterable" or o.endswith("alone")
]
# Stored runs depend on these orders. A new case adds a line, and no line ever changes.
GOLDEN = {
    name: order
    for file in ("golden_orders.json", "golden_operations.json")
    for name, order in json.loads((ROOT / "tests" / file).read_text()).items()
}


@dataclass
class Subject:
    builder: str
    operation: str
    case: Case
    built: dict = field(default_factory=dict)

    def build(self, **options):
        """Tests that give the same options share a pipeline, which reading must not change."""
        if (key := frozenset(options.items())) not in self.built:
            data = self.case.build(**{"global_batch_size": BATCH, **options})
            self.built[key] = OPERATIONS[self.operation](data)
        return self.built[key]

    def noisy(self, **options):
        return self.build(**options).random_map(lambda batch, seeds: {**batch, "noise": seeds})

    def assert_identified(self, batch):
        found = self.case.identify(batch) + COUNT * batch.get("source", 0)
        np.testing.assert_array_equal(found, batch["index"])

    @property
    def order(self):
        """The operation that decides the order, which no transform changes."""
        return self.operation.removeprefix("transformed ")

    @property
    def draws(self):
        return self.order == "sample" or "mix" in self.operation


@pytest.fixture(scope="module", params=PAIRS, ids=", ".join)
def subject(request, tmp_path_factory):
    builder, operation = request.param
    return Subject(builder, operation, BUILDERS[builder](tmp_path_factory.mktemp("data"), COUNT))


@pytest.fixture(scope="module")
def whole(subject):
    """Two epochs, as one process gets them."""
    data = subject.noisy()
    steps = batches(data.dataset(epochs=2))
    assert len(steps) == 2 * data.steps_per_epoch
    return steps[: data.steps_per_epoch], steps[data.steps_per_epoch :]


def assert_same(steps, expected, without=None):
    steps = list(steps)
    assert len(steps) == len(expected)
    for batch, wanted in zip(steps, expected, strict=True):
        np.testing.assert_equal(batch, {k: v for k, v in wanted.items() if k != without})


def assert_released_order(subject, epochs):
    has_their_order = subject.builder.startswith(("image", "token"))
    builder = "records" if has_their_order else subject.builder
    name = builder + f", {subject.order}" * (subject.order != "alone")
    order = json.dumps([column(steps, "index", valid_only=False).tolist() for steps in epochs])
    assert (name, hashlib.sha256(order.encode()).hexdigest()[:16]) == (name, GOLDEN.get(name))


def test_once(subject, whole):
    data = subject.build()
    everything = range(COUNT) if subject.order == "alone" else data.index
    for steps in whole:
        seen = Counter(column(steps, "index").tolist())
        assert seen.total() == data.num_examples
        if subject.order == "sample":
            assert all(number < 12 or number % 2 for number in seen)
            assert sum(seen[number] for number in range(12)) > 0.7 * COUNT
        else:
            assert sorted(seen) == sorted(everything)
            small = [seen[number] for number in everything if number >= COUNT and subject.draws]
            assert {seen[n] for n in everything if n < COUNT or not subject.draws} == {1}
            assert not small or max(small) - min(small) <= 1 < max(small)
        for batch in steps:
            subject.assert_identified(batch)
            assert "mix" not in subject.operation or batch["source"].sum() == BATCH // 3


def test_in_step(subject, whole):
    data, dropped = subject.build(), subject.build(remainder="drop")
    valid = column(whole[0], "valid", valid_only=False)
    assert {len(batch["valid"]) for batch in whole[0]} == {BATCH}
    np.testing.assert_array_equal(valid, np.arange(len(valid)) < data.num_examples)
    assert len(valid) - data.num_examples < BATCH
    assert data.examples_in(0, range(1, len(whole[0]))) == data.num_examples - BATCH
    steps = list(dropped.batches())
    assert len(steps) == dropped.steps_per_epoch == data.num_examples // BATCH
    assert subject.builder == "iterable" or len(dropped.epoch(0)) == len(steps)
    assert column(steps, "valid", valid_only=False).all()
    assert subject.draws or len(set(column(steps, "index"))) == len(steps) * BATCH


def test_more_rows_than_examples(subject):
    (batch,) = subject.build(global_batch_size=240, world=World(1, 2)).batches()
    assert len(batch["valid"]) == 120 and not batch["valid"].any()
    subject.assert_identified(batch)


def test_any_rank_count(subject, whole):
    ranks = [subject.build(world=World(rank, 3)) for rank in range(3)]
    steps = [data.batches(epochs=2, start_step=len(whole[0])) for data in ranks]
    joined = [
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        for parts in zip(*steps, strict=True)
    ]
    assert_same(joined, whole[1], without="noise")
    # Through tf.data: the middle rank's share, with its seeds, resumed in the first epoch.
    rest = (whole[0] + whole[1])[2:]
    middle = [{k: v[BATCH // 3 : -BATCH // 3] for k, v in batch.items()} for batch in rest]
    assert_same(batches(subject.noisy(world=World(1, 3)).dataset(epochs=2, start_step=2)), middle)
    assert ranks[2].fingerprint == json.loads(json.dumps(subject.build().fingerprint))
    with pytest.raises(tfpipe.UsageError, match="multiple of 5"):
        subject.build(world=World(0, 5))


def test_it_pickles(subject, whole):
    assert_same(batches(pickle.loads(pickle.dumps(subject.noisy())).epoch(0)), whole[0])


def test_resume(subject, whole):
    data, steps = subject.build(), whole[0] + whole[1]
    for start in (*range(len(whole[0]) + 2), len(steps)):
        assert_same(data.batches(epochs=2, start_step=start), steps[start:], without="noise")
    assert_same(batches(subject.noisy().dataset(epochs=2, start_step=2)), steps[2:])


def test_reproducible(subject, whole):
    first, second = (column(steps, "index") for steps in whole)
    assert not np.array_equal(first, second)
    noise = np.concatenate([column(steps, "noise") for steps in whole])
    assert len(np.unique(noise, axis=0)) == 2 * len(first)
    if subject.order != subject.operation:
        pictures = np.concatenate([column(steps, "picture") for steps in whole])
        assert len(np.unique(pictures, axis=0)) == 2 * len(first)
    assert not np.array_equal(first, column(list(subject.build(seed=1).batches()), "index"))
    assert_released_order(subject, whole)


def test_loud(subject, tmp_path):
    damaged = Subject(
        subject.builder, subject.operation, BUILDERS[subject.builder](tmp_path, COUNT)
    )
    culprit = damaged.case.damage()
    with pytest.raises(tfpipe.DataError, match=culprit), tfpipe.data_errors():
        batches(damaged.build().dataset(epochs=2))


def test_predictions_come_in_source_order(subject):
    data = subject.build(remainder="drop")
    expected = range(COUNT) if subject.order == "alone" else data.index
    np.testing.assert_array_equal(tfpipe.predict(tf.identity, data, x="index"), expected)
