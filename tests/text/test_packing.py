import hashlib
import itertools
import json
import sys
from collections import Counter

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import tfpipe
from tests.support import ROOT, batches, shared
from tests.test_contract import GOLDEN
from tests.text.test_files import BERT, hub
from tfpipe import UsageError, World
from tfpipe.plan.packing import PackedPlan

sys.path.insert(0, str(ROOT / "scripts"))
import transformer

RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.integers(1, 50, size=1 + n * n % 37 // 2).tolist() for n in range(150)]
LABELS = [row[0] % 3 for row in ROWS]


def packed(rows=ROWS, labels=None, **options):
    return tfpipe.from_sequences(rows, labels, **{"pack": 48, "global_batch_size": 6, **options})


def texts_in(steps, field="token_ids"):
    """Each text's number and values, from `sequence_ids` alone."""
    for batch in steps:
        for ids, values, places in zip(
            batch["sequence_ids"], batch[field], batch["positions"], strict=True
        ):
            for number in dict.fromkeys(ids[ids >= 0].tolist()):
                own = np.flatnonzero(ids == number)
                assert (own - own[0]).tolist() == places[own].tolist() == list(range(len(own)))
                yield number, values[own].tolist()


def neighbours(steps):
    rows = (sorted(set(row) - {-1}) for batch in steps for row in batch["sequence_ids"].tolist())
    return {pair for row in rows for pair in itertools.combinations(row, 2)}


def odd(data):
    return data.select(np.flatnonzero(data.index % 2)[::-1])


# Each with the texts that an epoch holds once, and those that may repeat.
OPERATIONS = {
    "alone": (lambda data: data, range(150), ()),
    "select": (odd, range(1, 150, 2), ()),
    "concat": (lambda d: tfpipe.concat([odd(d), d]), [*range(1, 150, 2), *range(150, 300)], ()),
    "mix": (lambda d: tfpipe.mix([d, d.select(range(20))], [2, 1]), range(150), range(150, 170)),
    "select of a mixture": (
        lambda d: odd(tfpipe.mix([d, d.select(range(20))], [2, 1])),
        range(1, 150, 2),
        range(151, 170, 2),
    ),
    "concat of own maps": (lambda d: tfpipe.concat([d.map(dict), d]), range(300), ()),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_promises(operation):
    apply, once, repeated = OPERATIONS[operation]
    data = apply(packed(labels=LABELS))
    steps, count = batches(data.dataset(5)), data.steps_per_epoch
    assert len(steps) == 5 * count and data.shapes == [(6, 48)]
    assert all(spec.shape.is_fully_defined() for spec in data.epoch(0).element_spec.values())
    for epoch in range(5):
        own = steps[epoch * count :][:count]
        found = list(texts_in(own))
        seen = Counter(number for number, _ in found)
        assert sorted(seen) == [*once, *repeated] and {seen[n] for n in once} == {1}
        assert all(ids == ROWS[number % 150] for number, ids in found)
        assert data.examples_in(epoch, range(count)) == len(found)
        assert epoch or data.num_examples == len(found)
        assert all(batch["valid"].all() for batch in own[:-1])
    for batch in steps:
        slots = batch["slot_ids"]
        np.testing.assert_array_equal(batch["padding_mask"], batch["sequence_ids"] >= 0)
        np.testing.assert_array_equal(batch["padding_mask"].any(axis=1), batch["valid"])
        np.testing.assert_array_equal(batch["sample_weight"], slots >= 0)
        assert batch["label"][slots >= 0].tolist() == [LABELS[n % 150] for n in slots[slots >= 0]]
        first = np.take_along_axis(batch["sequence_ids"], batch["slot_starts"], 1)
        np.testing.assert_array_equal(first[slots >= 0], slots[slots >= 0])
        assert "mix" not in operation or batch["source"].sum() == 2

    ranks = [apply(packed(labels=LABELS, world=World(rank, 3))) for rank in range(3)]
    for whole, *parts in zip(steps, *(rank.batches(2) for rank in ranks), strict=False):
        np.testing.assert_equal({k: np.concatenate([p[k] for p in parts]) for k in whole}, whole)
    assert ranks[2].fingerprint == json.loads(json.dumps(data.fingerprint))
    for start in (1, count - 1, count, count + 1):
        np.testing.assert_equal(list(data.batches(5, start)), steps[start:])
    found = tfpipe.predict(tf.identity, data, x="slot_ids")
    np.testing.assert_array_equal(found, data.index)
    found = tfpipe.predict(tf.identity, data, x="token_ids")
    assert [row[row > 0].tolist() for row in found] == [ROWS[n % 150] for n in data.index]


@pytest.mark.parametrize("name", [*OPERATIONS, "a large corpus"])
def test_stored_runs_keep_their_order(name):
    data = OPERATIONS[name][0](packed()) if name in OPERATIONS else packed(ROWS * 200)
    order = json.dumps([batch["sequence_ids"].tolist() for batch in data.batches(5)])
    assert hashlib.sha256(order.encode()).hexdigest()[:16] == GOLDEN.get(f"packed, {name}")


@pytest.mark.parametrize("seed", range(60))
def test_any_packed_plan(seed):
    random = np.random.default_rng(seed)
    width, rows = int(random.integers(1, 70)), int(random.integers(1, 5))
    count = 30_000 if seed % 10 == 0 else int(random.integers(1, 200))
    lengths = random.integers(0, 1 + random.integers(1, 2 * width), size=count)
    plan = PackedPlan(count, rows, seed, seed % 7 > 0, pack=width, lengths=lengths)
    for epoch in range(6):
        layout = plan.layout(epoch)
        assert len(layout.valid) == rows * plan.steps_per_epoch > layout.valid.sum() - 1
        packs = layout.packs.take(np.flatnonzero(layout.valid))
        _, slot, start = packs.places()
        assert slot.max() < plan.slots != width and np.diff(packs.bounds).min() > 0
        assert (start + np.maximum(packs.lengths, 1)).max() <= width
        np.testing.assert_array_equal(np.bincount(packs.texts, packs.lengths), lengths)
        assert len(set(zip(packs.texts, packs.offsets, strict=True))) == len(packs.texts)
        assert plan.shuffle or (np.diff(packs.texts) >= 0).all()


@pytest.mark.parametrize("rows", [ROWS, [[1] * n for n in range(1, 200)]], ids=["few", "distinct"])
def test_neighbours_are_new(rows):
    data = packed(rows, pack=48 if rows is ROWS else 1024)
    first, second = (neighbours(batches(data.epoch(epoch))) for epoch in (0, 1))
    assert len(first & second) < 0.15 * len(first)
    assert neighbours(packed(rows, pack=data.plan.pack, seed=1).batches()) != first


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "width", "options"),
    [
        ("banking77/train.csv", 128, {}),
        ("ag_news/test.csv", 512, {"text": (1, 2), "label": 0, "header": False}),
    ],
)
def test_real_texts_leave_little_padding(name, width, options):
    path = shared(f"text/{name}")
    data = tfpipe.from_text(path, hub(BERT), pack=width, global_batch_size=8, **options)
    for epoch in (0, 7):
        masks = [batch["padding_mask"][batch["valid"]] for batch in batches(data.epoch(epoch))]
        assert np.concatenate(masks).mean() > 0.99


def test_long_texts_are_cut_or_split():
    rows = [list(range(1, 1 + n)) for n in (3, 8, 9, 20, 0)]
    for options in ({}, {"next_token": True, "split_long": False}):
        with pytest.raises(tfpipe.DataError, match=r"2 texts are longer than pack=8.*max_length=8"):
            packed(rows, pack=8, **options)
    cut = packed(rows, pack=8, max_length=9)
    assert dict(texts_in(cut.batches())) == {n: row[:8] for n, row in enumerate(rows) if row}
    assert cut.truncated == 2 and packed(rows, pack=8, max_length=5).truncated == 3
    assert sorted(tfpipe.predict(tf.identity, cut, x="slot_ids")) == [0, 1, 2, 3, 4]

    data = packed(rows, pack=8, next_token=True)
    pieces = [(n, row[at : at + 8]) for n, row in enumerate(rows) for at in range(0, len(row), 8)]
    assert sorted(texts_in(data.batches())) == pieces
    assert data.truncated == 0 and data.num_examples == 5
    found = tfpipe.predict(lambda b: b, data, x=["label", "sample_weight"])
    for row, label, weight in zip(rows, found["label"], found["sample_weight"], strict=True):
        assert label[weight > 0].tolist() == row[1:]


def test_the_remainder_can_be_dropped():
    data = packed(global_batch_size=10, remainder="drop")
    seen = [Counter(n for n, _ in texts_in(batches(data.epoch(epoch)))) for epoch in range(6)]
    assert all(batch["valid"].all() for batch in data.batches()) and len(seen[0]) < 150
    assert {max(s.values()) for s in seen} == {1} and len(set().union(*seen)) == 150


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: packed(pack=0), "pack must be"),
        (lambda: packed(pack=True), "pack must be"),
        (lambda: packed(max_tokens=999), "combined with max_tokens"),
        (lambda: packed(padding_side="left"), "combined with padding_side"),
        (lambda: packed(targets=ROWS), "combined with targets"),
        (lambda: packed(pack=None, split_long=True), "needs pack"),
        (lambda: packed(labels=LABELS, split_long=True), "can't be split"),
        (lambda: packed(global_batch_size=99, remainder="drop"), "pack into 3. rows"),
        (lambda: packed().sample([1, 2]), "tfpipe.mix"),
        (lambda: tfpipe.concat([packed(), packed(pack=None)]), "differ in pack"),
        (lambda: tfpipe.mix([packed(), packed()], [1]), "a number for each"),
        (lambda: tfpipe.predict(tf.identity, packed(), x="index"), "output for each of 48"),
        (lambda: tfpipe.write_records(packed(), "unused"), "without pack"),
    ],
)
def test_what_cannot_be_packed_is_refused(make, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        make()


@pytest.mark.parametrize("convert", [np.array, tf.constant, torch.tensor, jnp.array])
def test_the_mask_and_the_means_in_each_library(convert):
    ids = convert([[7, 7, 0, -1]])
    both, causal = (tfpipe.text.attention_mask(ids, causal) for causal in (False, True))
    assert type(both) is type(causal) is type(ids)
    expected = np.array([[[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]], bool)
    np.testing.assert_array_equal(np.asarray(both), expected)
    np.testing.assert_array_equal(np.asarray(causal), np.tril(expected))
    means = tfpipe.text.pool(convert([[[1.0], [2], [5], [9]]]), ids, convert([[7, 0, -1]]))
    assert np.asarray(means).tolist() == [[[1.5], [5], [0]]]


def test_a_packed_text_has_the_outputs_and_loss_that_it_has_alone(tmp_path):
    together, alone = (transformer.build(np.arange(50), 3, pack, 16) for pack in (True, False))
    together.set_weights(alone.get_weights())
    expected = np.concatenate(
        [
            alone({"token_ids": np.array([row]), "padding_mask": np.ones((1, len(row)), bool)})
            for row in ROWS[:40]
        ]
    )
    data = packed(ROWS[:40], LABELS[:40], global_batch_size=4)
    np.testing.assert_allclose(tfpipe.predict(together, data), expected, atol=1e-5)

    together.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    loaded.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    loss, accuracy = loaded.evaluate(data.supervised(list(loaded.input), "label").epoch(0))
    assert loss == pytest.approx(-np.log(expected[range(40), LABELS[:40]]).mean(), abs=1e-5)
    assert accuracy == pytest.approx(np.mean(expected.argmax(1) == LABELS[:40]))


def test_a_language_model_gives_packed_texts_their_own_loss():
    """Hugging Face's GPT-2, with random weights, on each text alone is the reference."""
    import transformers

    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
    model, rows = transformers.GPT2LMHeadModel(config).eval(), [r for r in ROWS[:30] if r[1:]]
    with torch.no_grad():
        alone = [model(torch.tensor([row]), labels=torch.tensor([row])) for row in rows]
        for batch in packed(rows, next_token=True).batches():
            batch = {name: torch.as_tensor(values) for name, values in batch.items()}
            attends = tfpipe.text.attention_mask(batch["sequence_ids"], causal=True)
            logits = model(
                batch["token_ids"], attention_mask=attends[:, None], position_ids=batch["positions"]
            ).logits
            losses = torch.nn.functional.cross_entropy(logits.mT, batch["label"], reduction="none")
            for number in batch["slot_ids"][batch["slot_ids"] >= 0]:
                own = batch["sequence_ids"] == number
                np.testing.assert_allclose(logits[own], alone[number].logits[0], atol=1e-5)
                counted = own & (batch["sample_weight"] > 0)
                assert abs(losses[counted].mean() - alone[number].loss) < 1e-5
