"""`columns`, `select`, `split` and `sample`, beyond what the contract test asks."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import StratifiedGroupKFold

import tfpipe
from tests.support import column
from tfpipe import DataError, UsageError, sources


def table(**columns):
    count = len(next(iter(columns.values())))
    return tfpipe.from_source(range(count), global_batch_size=4, columns=columns)


def test_a_selection_keeps_its_order_its_numbers_and_its_seeds():
    data = tfpipe.from_source({"x": np.arange(20) * 10}, global_batch_size=4, shuffle=False)
    some = data.select([15, 2, 9, 11]).select([True, True, False, True])
    assert some.index.tolist() == column(list(some.batches()), "index").tolist() == [15, 2, 11]
    assert (
        some.columns["x"].tolist() == tfpipe.predict(lambda x: x, some).tolist() == [150, 20, 110]
    )
    seeds = [column(list(d.random_map(lambda _, s: {"s": s}).batches()), "s") for d in (data, some)]
    np.testing.assert_array_equal(seeds[0][some.index], seeds[1])
    with pytest.raises(ValueError, match="read-only"):
        data.columns["x"][0] = 1


@pytest.mark.parametrize(
    ("which", "message"),
    [
        ([True] * 5, "5 values, for 6 examples"),
        ([False] * 6, "empty"),
        ([], "empty"),
        ([6], "from 0 to 5, not 6"),
        ([-1], "not -1"),
        ([0, 1, 1, 0, 0, 1], "pass bools"),
        ([0.5], "whole numbers"),
        ([[1], [2]], "shape"),
        ([[1], [2, 3]], "one flat list"),
        ("age", "whole numbers"),
        (3, "whole numbers"),
        (None, "whole numbers"),
    ],
)
def test_a_wrong_selection(which, message):
    with pytest.raises(UsageError, match=message):
        table(age=range(6)).select(which)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"folds": 1}, UsageError, "folds must be"),
        ({"folds": 4, "by": "patient"}, UsageError, "only 3 groups"),
        ({"folds": 10**12}, UsageError, "only 3 groups, so use at most 3 folds"),
        ({"by": "person"}, UsageError, "no column 'person'. Columns: patient, age, site"),
        ({"by": [1, 2]}, UsageError, "each of 6"),
        ({"folds": 2, "by": "age"}, DataError, "Example 1 has no value"),
        ({"folds": 2, "by": "site"}, DataError, "Example 5 has no value"),
        ({"folds": 2, "by": [1, 1, 2, None, 3, 3]}, DataError, "Example 3 has no value"),
        ({"by": np.array([b"a", b"", *[b"c"] * 4], object)}, DataError, "Example 1 has no value"),
        ({"by": pd.array([*"aabb", None, "c"], "string")}, DataError, "Example 4 has no value"),
        ({"stratify": [["a", "b"]] * 6}, UsageError, "rows of 0/1 flags"),
        ({"shares": (0.8, 0.1)}, UsageError, "add up to 1"),
        ({"shares": (1, 0)}, UsageError, "above 0"),
        ({"shares": 0.2}, UsageError, "two or more"),
        ({"folds": 2, "shares": (0.5, 0.5)}, UsageError, "not both"),
    ],
)
def test_a_wrong_split(options, error, message):
    data = table(patient=list("aabbcc"), age=[1, np.nan, 3, 4, 5, 6], site=[*"xxyyz", ""])
    with pytest.raises(error, match=message):
        data.split(**options)


@pytest.fixture(scope="module")
def cohort():
    """Patients have 1 to 12 images, and their findings persist, as in NIH's set."""
    random = np.random.default_rng(0)
    patient = np.repeat(np.arange(900), np.minimum(random.zipf(1.8, 900), 12))
    flags = (random.random((900, 6)) < [0.4, 0.2, 0.1, 0.05, 0.03, 0.02])[patient]
    flags &= random.random(flags.shape) < 0.8
    kind = random.choice(4, 900, p=[0.7, 0.2, 0.07, 0.03])[patient]
    age = random.normal(50, 15, 900)[patient]
    return table(patient=patient.astype(str), flags=flags.astype("f4"), kind=kind, age=age)


def worst(counts):
    """The largest relative distance of a fold's count from the folds' mean."""
    return np.abs(np.array(counts) / np.mean(counts, axis=0) - 1).max()


@pytest.mark.parametrize("stratify", [None, "kind", "flags", "age", ["kind", "flags"]])
def test_folds_share_no_patient_and_cover_all(cohort, stratify):
    pairs = cohort.split(5, by="patient", stratify=stratify)
    assert sorted(np.concatenate([fold.index for _, fold in pairs])) == cohort.index.tolist()
    for rest, fold in pairs:
        assert not set(rest.columns["patient"]) & set(fold.columns["patient"])
        assert sorted([*rest.index, *fold.index]) == cohort.index.tolist()
    assert worst([fold.num_examples for _, fold in pairs]) < 0.03
    again, other = (cohort.split(5, by="patient", stratify=stratify, seed=s)[0][1] for s in (0, 1))
    assert again.fingerprint == pairs[0][1].fingerprint != other.fingerprint


def test_classes_are_as_even_as_scikit_learn_makes_them(cohort):
    kind, patient = cohort.columns["kind"], cohort.columns["patient"]
    theirs = [test for _, test in StratifiedGroupKFold(5).split(kind, kind, patient)]
    ours = [fold.index for _, fold in cohort.split(by="patient", stratify="kind")]
    found = [worst([np.bincount(kind[fold]) for fold in folds]) for folds in (ours, theirs)]
    assert found[0] < found[1] + 0.03


@pytest.mark.parametrize("by", [None, "patient"])
def test_flags_and_measurements_are_spread_evenly(cohort, by):
    def folds(stratify):
        return [fold.columns for _, fold in cohort.split(by=by, stratify=stratify)]

    counts = [[fold["flags"].sum(axis=0) for fold in folds(name)] for name in ("flags", None)]
    even, plain = (np.ptp(found, axis=0).max() for found in counts)
    assert even <= (12 if by else 2) and plain > 3 * even
    assert worst([np.quantile(f["age"], [0.25, 0.75]) for f in folds("age")]) < 0.04


def test_shares(cohort):
    parts = cohort.split(shares=(0.7, 0.1, 0.2), by="patient", stratify="kind")
    sizes = np.array([np.bincount(part.columns["kind"]) for part in parts])
    np.testing.assert_allclose(
        sizes / sizes.sum(axis=0), [[0.7] * 4, [0.1] * 4, [0.2] * 4], 0, 0.03
    )
    tiny = table(patient=list("aaaabbbc")).split(shares=(0.98, 0.01, 0.01), by="patient")
    assert sorted(part.num_examples for part in tiny) == [1, 3, 4]


def test_a_class_for_each_fold_without_groups():
    pairs = table(kind=["rare"] * 5 + ["usual"] * 98).split(stratify="kind")
    assert [(fold.columns["kind"] == "rare").sum() for _, fold in pairs] == [1] * 5
    assert sorted(fold.num_examples for _, fold in pairs) == [20, 20, 21, 21, 21]


def test_flags_as_objects_are_still_flags(cohort):
    flags = cohort.columns["flags"]
    plain, objects = (cohort.split(stratify=f)[0][1] for f in (flags, flags.astype(object)))
    assert plain.index.tolist() == objects.index.tolist()


def test_balanced_flags(cohort):
    flags = cohort.columns["flags"]
    drawn = cohort.sample(sources.balanced(flags, 20_000))
    shares = flags[column(list(drawn.batches()), "x")].mean(axis=0)
    assert flags.mean(axis=0).min() < 0.03 and shares.min() > 1 / 7 - 0.01


@pytest.mark.parametrize("classes", [[0, 1, 2], ["a", "b", "c"]])
def test_classes_with_a_second_axis_are_no_flags(classes):
    """Keras's CIFAR labels have the shape (examples, 1)."""
    label = np.repeat(classes, [100, 90, 10])[:, None]
    data = table(label=label, site=np.arange(200) % 2)
    drawn = column(list(data.sample(sources.balanced(label, 900)).batches()), "x")
    assert np.unique(label[drawn], return_counts=True)[1].min() > 250
    for _, fold in data.split(stratify=["label", "site"]):
        assert np.unique(fold.columns["label"], return_counts=True)[1].tolist() == [20, 18, 2]


def test_selecting_after_sampling():
    data = table(n=range(12))
    weighted = data.sample(sources.weighted([1, 0, 9] * 4, 2400)).select(range(3, 6))
    counts = np.bincount(column(list(weighted.batches()), "x"))
    assert counts.sum() == 600 and counts[[3, 5]].sum() == 600 and 40 < counts[3] < 80
    listed = data.sample([7, 1, 7, 2]).select([2, 7])
    assert column(list(listed.batches()), "x").tolist() == [7, 7, 2]
    with pytest.raises(UsageError, match="first, and then sample"):
        data.sample(lambda epoch: [epoch] * 3).select([0])
    with pytest.raises(UsageError, match="3 weights for 12"):
        data.sample(sources.weighted([1, 2, 3]))
    with pytest.raises(UsageError, match="A sampler is"):
        data.sample("balanced")
