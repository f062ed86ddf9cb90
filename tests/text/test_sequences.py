import itertools

import keras
import numpy as np
import pytest

import tfpipe
from tests.support import batches, column
from tfpipe import DataError, UsageError, World
from tfpipe.text.length_buckets import LengthBucketPlan, best_widths

LENGTHS = np.random.default_rng(0).lognormal(2.5, 0.6, 2000).astype(int)
ROWS = [[7] * length for length in LENGTHS]


def first(*args, **options):
    options = {"global_batch_size": len(args[0]), "shuffle": False, **options}
    return batches(tfpipe.from_sequences(*args, **options).epoch(0))[0]


@pytest.mark.parametrize("seed", range(40))
def test_no_choice_of_widths_pads_less(seed):
    random = np.random.default_rng(seed)
    needed, most = random.integers(1, 60, size=14), int(random.integers(1, 6))

    def total(widths):
        return sum(min(w for w in widths if w >= n) for n in needed)

    others = itertools.combinations(set(needed), most - 1)
    chosen = best_widths(needed, most)
    assert len(chosen) <= most
    assert total(chosen) == min(total([needed.max(), *widths]) for widths in others)


@pytest.mark.parametrize("seed", range(120))
def test_any_bucket_plan(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(0, 40, size=random.integers(1, 300)) ** 2 // 20
    rows, multiple, most = random.integers(1, [9, 9, 6]).tolist()
    buckets = [most, (8, 20), None][seed % 3]
    budget = 100 * rows if buckets and seed % 2 else None
    remainder = "drop" if seed % 5 == 0 and len(lengths) > 100 * rows // 4 else "pad"
    plan = LengthBucketPlan(
        len(lengths), rows, seed, seed % 7 > 0, remainder, buckets, 0.1, multiple, budget, lengths
    )
    for epoch in range(2):
        layout = plan.layout(epoch)
        sizes, real = np.diff(layout.bounds), layout.index[layout.valid]
        assert len(sizes) == plan.steps_per_epoch and not (sizes % rows).any()
        assert len(set(real)) == len(real) == (len(lengths) if remainder == "pad" else sum(sizes))
        assert layout.valid[: layout.bounds[-2] + 1].all()
        assert (lengths[layout.index] <= np.repeat(layout.widths, sizes)).all()
        assert layout.widths.min() > 0 and not (layout.widths % multiple).any()
        assert not budget or (sizes * layout.widths).max() <= budget
        assert buckets != most or len(set(zip(sizes, layout.widths, strict=True))) <= most


@pytest.mark.parametrize("buckets", [8, None])
def test_no_trend_and_new_batch_mates(buckets):
    plan = tfpipe.from_sequences(ROWS, buckets=buckets, global_batch_size=8).plan
    layouts = plan.layout(0), plan.layout(1)
    assert abs(np.corrcoef(layouts[0].widths, range(250))[0, 1]) < 0.2
    mates = [
        {
            pair
            for batch in np.sort(layout.index.reshape(-1, 8))
            for pair in itertools.combinations(batch, 2)
        }
        for layout in layouts
    ]
    assert len(mates[0] & mates[1]) < 0.2 * len(mates[0])


def test_dropping_spares_no_length():
    plan = tfpipe.from_sequences(ROWS[:40], global_batch_size=32, remainder="drop").plan
    counts = np.bincount(np.concatenate([plan.layout(epoch).index for epoch in range(200)]))
    assert 135 < counts.min() < counts.max() < 185


def test_ranks_agree_on_shapes_under_a_token_budget():
    options = {"buckets": 5, "global_batch_size": 4, "max_tokens": 512}
    data = tfpipe.from_sequences(ROWS, **options)
    whole = batches(data.epoch(0))
    ranks = [
        batches(tfpipe.from_sequences(ROWS, world=World(r, 2), **options).epoch(0)) for r in (0, 1)
    ]
    for batch, left, right in zip(whole, *ranks, strict=True):
        np.testing.assert_array_equal(
            np.vstack([left["token_ids"], right["token_ids"]]), batch["token_ids"]
        )
    assert {batch["token_ids"].shape for batch in whole} == set(data.shapes)
    assert data.shapes[0][0] > 4 * data.shapes[-1][0]
    assert data.padding_share == pytest.approx(
        1 - LENGTHS.sum() / sum(b["token_ids"].size for b in whole)
    )
    assert sorted(column(whole, "index")) == list(range(2000))
    with pytest.raises(UsageError, match="max_length"):
        tfpipe.from_sequences(ROWS, global_batch_size=64, max_tokens=512)


def test_the_mask_comes_from_lengths():
    batch = first([[0, 1, 0], np.array([1]), []], pad_id=1, padding_side="left")
    assert batch["token_ids"].tolist() == [[0, 1, 0], [1, 1, 1], [1, 1, 1]]
    assert batch["padding_mask"].tolist() == [[1, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert first([[], []])["token_ids"].shape == (2, 1)
    assert first([[5] * 3], buckets=[2, 8])["token_ids"].tolist() == [[5] * 3 + [0] * 5]


def test_truncation_is_counted():
    data = tfpipe.from_sequences(ROWS, global_batch_size=8, max_length=30)
    assert data.truncated == (LENGTHS > 30).sum() > 0 and data.shapes[-1] == (8, 30)


def test_kinds_of_label():
    rows = [[1, 2], [3], [4, 5, 6]]
    assert first(rows, ["b", "c", "a"])["label"].tolist() == [1, 2, 0]
    assert first(rows, ["b", "c", "b"], classes=("a", "b", "c"))["label"].tolist() == [1, 2, 1]
    assert first(rows, [1, 0.5, 2])["label"].tolist() == [1, 0.5, 2]
    assert first(rows, [[1, 0], [0, 1], [1, 1]])["label"].shape == (3, 2)
    tagged = first(rows, [["O", "PER"], ["PER"], [-100, "O", "PER"]])
    assert tagged["label"].tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 1]]
    assert tagged["sample_weight"].tolist() == [[1, 1, 0], [1, 0, 0], [0, 1, 1]]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["a"], {}, "2 sequences but 1 labels"),
        (["a", "z"], {"classes": ["a"]}, "Label 1 is 'z'"),
        (["a", None], {}, "Label 1 is None"),
        ([1.0, np.nan], {}, "Label 1 is nan"),
        ([[1, 1], [1, 1, 1]], {}, "Sequence 1 has 1 tokens but 3 labels"),
    ],
)
def test_bad_labels_are_named(labels, options, message):
    with pytest.raises(DataError, match=message):
        first([[1, 2], [3]], labels, **options)


def test_a_tagger_trains_and_predicts_in_source_order():
    rows = [[n % 5] * (1 + n % 7) for n in range(60)]
    data = tfpipe.from_sequences(rows, rows, 3, global_batch_size=4, max_tokens=32)
    model = keras.Sequential([keras.layers.Embedding(5, 5), keras.layers.Softmax()])
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    data = data.supervised("token_ids", "label")
    tfpipe.fit(model, data, validation=data, epochs=2, verbose=False)
    found = tfpipe.predict(model, data).argmax(-1)
    assert [found[n, : len(row)].tolist() for n, row in enumerate(rows)] == rows

    train, val = (
        tfpipe.from_sequences([[1], [2]], list(n), global_batch_size=1) for n in ("ab", "bc")
    )
    with pytest.raises(UsageError, match=r"classes=train\.classes"):
        tfpipe.fit(
            model,
            train.supervised("token_ids", "label"),
            validation=val.supervised("token_ids", "label"),
        )


def test_classes_and_ignored_labels_in_other_containers():
    def build(labels, **options):
        return tfpipe.from_sequences([[1]] * len(labels), labels, global_batch_size=1, **options)

    names = list("abcdefghijkl")
    assert build(names, classes=set(names)).classes == tuple(names)
    assert build([2, 10], classes={10, 2}).classes == (2, 10)
    assert build(["a", "b"], classes={"b": 0, "a": 1}).classes == ("b", "a")
    assert build([0, 1, 2], ignore_labels=np.array([0])).index.tolist() == [1, 2]
    with pytest.raises(UsageError, match="order of their numbers"):
        build(["a", "b"], classes={"a": 1, "b": 0})
    with pytest.raises(UsageError, match=r"a list, such as \[0\]"):
        build([0, 1, 2], ignore_labels=0)
    data = tfpipe.from_sequences({bytes([n] * n) for n in range(1, 20)}, global_batch_size=1)
    assert data.lengths.tolist() == sorted(range(1, 20), key=lambda n: str(bytes([n] * n)))
    unique = {(5, 6, 7), (1,), (9, 9)}
    data = tfpipe.from_sequences(unique, global_batch_size=1)
    assert data.lengths.tolist() == list(map(len, unique))
