"""Each figure against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from tfpipe import DataError, UsageError, chexnet
from tfpipe.chexnet import classes, evaluation, metrics
from tfpipe.tables.columns import Columns


@pytest.fixture(params=[2, 5, 10**6])
def scored(request):
    """Labels with some ignored, scores on that many levels, and patients."""
    random = np.random.default_rng(request.param)
    labels = random.choice([0, 0, 1, np.nan], size=(300, 2))
    scores = np.floor((random.random((300, 2)) + 0.3 * (labels == 1)) / 1.3 * request.param)
    return labels, scores / request.param, random.integers(60, size=300) ** 2


def test_the_figures_of_a_class(scored):
    labels, scores = scored[0][:, 0], scored[1][:, 0]
    y, s = labels[labels >= 0], scores[labels >= 0]
    assert chexnet.auroc(labels, scores) == pytest.approx(reference.roc_auc_score(y, s), abs=1e-12)
    precision = reference.average_precision_score(y, s)
    assert metrics.average_precision(labels, scores) == pytest.approx(precision, abs=1e-12)

    false, true, levels = reference.roc_curve(y, s, drop_intermediate=False)
    threshold = metrics.best_threshold(labels, scores, "youden")
    assert threshold == levels[np.argmax((true - false).round(12))]
    assert metrics.at_threshold(labels, scores, threshold) == pytest.approx(
        {
            "sensitivity": reference.recall_score(y, s >= threshold),
            "specificity": reference.recall_score(y, s >= threshold, pos_label=0),
            "f1": reference.f1_score(y, s >= threshold),
        }
    )
    best = max(levels[1:], key=lambda level: reference.f1_score(y, s >= level))
    assert metrics.best_threshold(labels, scores, "f1") == best
    expected = calibration_curve(y, s, n_bins=10, strategy="quantile")[::-1]
    np.testing.assert_allclose(metrics.calibration(labels, scores), expected)


@pytest.mark.parametrize("labels", [[1, 1, 2, 2], [0, 0, 0.9, 1], [0, 0, 255, 255]])
def test_only_one_is_a_positive_label(labels):
    assert chexnet.auroc([False, False, True, True], range(4)) == 1
    with pytest.raises(DataError, match="must be 0 or 1"):
        chexnet.auroc(labels, range(4))


def test_each_draw_holds_whole_patients(scored):
    labels, scores, patients = scored
    drawn = metrics.bootstrap(labels, scores, patients, 120, seed=3)
    ids, random = np.unique(patients), np.random.default_rng(3)
    for ours in drawn:
        chosen = ids[random.integers(len(ids), size=len(ids))]
        rows = np.concatenate([np.flatnonzero(patients == patient) for patient in chosen])
        rows = rows[labels[rows, 1] >= 0]
        assert ours[1] == pytest.approx(reference.roc_auc_score(labels[rows, 1], scores[rows, 1]))


def test_copies_of_an_image_do_not_narrow_the_interval(scored):
    once = metrics.bootstrap(*scored, 50, 0)
    np.testing.assert_allclose(metrics.bootstrap(*(a.repeat(5, 0) for a in scored), 50, 0), once)


def test_classes_without_both_labels():
    labels = np.array([[1, 0, np.nan], [0, 0, np.nan], [0, 0, np.nan]])
    scores = np.array([[0.9] * 3, [0.1] * 3, [0.2] * 3])
    drawn = metrics.bootstrap(labels, scores, np.arange(3), 50, 0)
    figures = metrics.summary("abc", labels, scores, [0.5] * 3, drawn)
    assert figures["auroc_interval"] == {"a": [1, 1], "b": None, "c": None}
    assert figures["mean_auroc"] == 1 and figures["mean_auroc_interval"] == [1, 1]
    assert figures["sensitivity"] == {"a": 1, "b": None, "c": None}


def test_classes_are_matched_by_name():
    theirs = [
        "pleural effusion",
        "PLEURAL THICKENING",
        "COVID-",
        "Lung Opacity",
        "Mass",
        "Lung Mass",
    ]
    ours = ["Pleural_Thickening", "Effusion", "COVID+", "Consolidation", "Lung mass"]
    assert classes.places(ours, theirs) == [1, 0, -1, -1, 5]
    for match in ("consolidation=lung_opacity", {"Lung Opacity": "Consolidation"}):
        assert classes.places(ours, theirs, classes.pairs(match, ours + theirs))[3] == 3
    with pytest.raises(UsageError, match="--match 'Pulmonary mass=Mass'"):
        classes.places(["Pulmonary mass"], theirs)
    with pytest.raises(UsageError, match="not 'Mass=Typo'"):
        classes.pairs("Mass=Typo", theirs)
    assert classes.union([["Effusion", "B"], ["C", "Pleural Effusion"]]) == ["Effusion", "B", "C"]


def test_subgroups():
    ages = np.append(np.arange(20.0, 80, 5), np.nan)
    columns = Columns(age=ages, sex=np.array(["F", "f.", "", *"MMMMMMMMMM"]))

    def sizes(by):
        return {name: mask.sum() for name, mask in evaluation._subgroups(columns, by).items()}

    assert sizes("Sex") == {"(empty)": 1, "F": 2, "M": 10}
    assert sizes("Age:60,40") == {"< 40": 4, "40 to < 60": 4, ">= 60": 4, "(empty)": 1}
    assert list(sizes("age").values()) == [3, 3, 3, 3, 1]
    for wrong in ("view", "sex:3", "age:old"):
        with pytest.raises(UsageError, match="--by"):
            sizes(wrong)
