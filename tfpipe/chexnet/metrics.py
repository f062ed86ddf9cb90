"""A classifier's figures, in NumPy. A label that is NaN or -1 is left out of all of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfpipe.errors import DataError

RULES = ("youden", "f1")
FEWEST_PATIENTS = 10  # with a class and without it, for an interval
FEWEST_CALIBRATED = 100  # images, for a calibration curve
FEWEST_OF_EACH_LABEL = 20  # among those
_DRAWS_AT_ONCE = 100
Figures = dict[str, Any]


def known(labels: Any, scores: Any) -> tuple[np.ndarray, np.ndarray]:
    """One class's labels as bools, and their scores, without the ignored labels."""
    labels = np.asarray(labels)
    scores = np.asarray(scores, np.float64)
    if not np.isfinite(scores).all():
        raise DataError("The model's scores aren't finite. Train it with a lower learning rate.")
    others = labels[(labels > 0) & (labels != 1)]
    if others.size:
        raise DataError(f"A label must be 0 or 1, or NaN or -1 to be ignored, not {others[0]}.")
    return labels[labels >= 0] == 1, scores[labels >= 0]


def counts(labels: Any, scores: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The distinct scores, highest first, and the false and true positives at or above each.

    Returns None unless there are both positives and negatives.
    """
    truth, scores = known(labels, scores)
    if truth.all() or not truth.any():
        return None
    levels, level = np.unique(-scores, return_inverse=True)
    return -levels, np.bincount(level, ~truth).cumsum(), np.bincount(level, truth).cumsum()


def roc(labels: Any, scores: Any) -> tuple[np.ndarray, np.ndarray] | None:
    cumulative = counts(labels, scores)
    if cumulative is None:
        return None
    _, false, true = cumulative
    return np.append(0, false / false[-1]), np.append(0, true / true[-1])


def auroc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """Returns one class's area under the ROC curve, or None if it lacks positives or negatives.

    `labels` has 0 or 1 for each example, and `scores` has a number. A label that is NaN or -1 is
    left out, and tied scores count half. Arrays of several classes are pooled into one curve, so
    call it for each class. Raises `DataError` for any other label, or a score that isn't finite.
    """
    curve = roc(labels, scores)
    if curve is None:
        return None
    false, true = curve
    return float(np.sum(np.diff(false) * (true[1:] + true[:-1]) / 2))


def mean_auroc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """The mean over the columns that have an AUROC."""
    areas = [area for area in map(auroc, labels.T, scores.T) if area is not None]
    return float(np.mean(areas)) if areas else None


def average_precision(labels: Any, scores: Any) -> float | None:
    cumulative = counts(labels, scores)
    if cumulative is None:
        return None
    _, false, true = cumulative
    return float(np.sum(np.diff(true, prepend=0) * true / (true + false)) / true[-1])


def best_threshold(labels: Any, scores: Any, rule: str) -> float | None:
    """The highest threshold with the best Youden's J or F1. A score equal to it is positive."""
    cumulative = counts(labels, scores)
    if cumulative is None:
        return None
    levels, false, true = cumulative
    youden = true * false[-1] - false * true[-1]  # whole numbers, so that ties are exact
    return float(levels[np.argmax(true / (true + false + true[-1]) if rule == "f1" else youden)])


def at_threshold(labels: Any, scores: Any, threshold: float | None) -> dict[str, float | None]:
    truth, scores = known(labels, scores)
    said = scores >= (np.inf if threshold is None else threshold)
    shares = {
        "sensitivity": (np.sum(said & truth), truth.sum()),
        "specificity": (np.sum(~said & ~truth), np.sum(~truth)),
        "f1": (2 * np.sum(said & truth), said.sum() + truth.sum()),
    }
    return {
        k: float(a / b) if b and threshold is not None else None for k, (a, b) in shares.items()
    }


def can_be_calibrated(labels: np.ndarray) -> bool:
    positives = np.sum(labels == 1)
    negatives = np.sum(labels == 0)
    enough_images = positives + negatives >= FEWEST_CALIBRATED
    return bool(enough_images and min(positives, negatives) >= FEWEST_OF_EACH_LABEL)


def calibration(labels: Any, scores: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean score and the share of positives, in ten bins of equally many images."""
    truth, scores = known(labels, scores)
    edges = np.percentile(scores, np.linspace(0, 1, 11) * 100)[1:-1]
    bins = np.unique(np.searchsorted(edges, scores), return_inverse=True)[1]
    return np.bincount(bins, scores) / np.bincount(bins), np.bincount(bins, truth) / np.bincount(
        bins
    )


def bootstrap(
    labels: np.ndarray, scores: np.ndarray, patients: np.ndarray, draws: int, seed: int
) -> np.ndarray:
    """`(draws, classes)` AUROCs, each of patients drawn with replacement, with all their images.

    A draw that lacks a class's positives or negatives gives NaN. The draws depend on the patients
    and the seed alone, so two models' results are paired.
    """
    ids, patient = np.unique(patients, return_inverse=True)
    # A draw only changes the images' weights, so each class is sorted once for all draws.
    ranked = []
    for label, score in zip(labels.T, scores.T, strict=True):
        negatives = np.flatnonzero(label == 0)[np.argsort(score[label == 0])]
        ends = (score[negatives].searchsorted(score[label == 1], s) for s in ("left", "right"))
        ranked.append((patient[label == 1], patient[negatives], *ends))

    random = np.random.default_rng(seed)
    areas = np.full((draws, len(ranked)), np.nan)
    for start in range(0, draws, _DRAWS_AT_ONCE):
        batch = areas[start : start + _DRAWS_AT_ONCE]
        drawn = (random.integers(len(ids), size=len(ids)) for _ in batch)
        times = np.stack(
            [np.bincount(draw, minlength=len(ids)) for draw in drawn], 1, dtype=np.int32
        )
        for number, (positive, negative, below, through) in enumerate(ranked):
            lower = np.zeros((len(negative) + 1, len(batch)), np.int32)
            np.cumsum(times[negative], axis=0, out=lower[1:])
            weights = times[positive].astype(np.int64)
            wins = (weights * (lower[below] + lower[through])).sum(axis=0)
            pairs = 2 * weights.sum(axis=0) * lower[-1]
            np.divide(wins, pairs, out=batch[:, number], where=pairs > 0)
    return areas


def has_enough_patients(labels: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """For each class, whether it gets an interval. Draws from a few patients hardly vary."""
    counts = [[len(np.unique(patients[label == value])) for value in (0, 1)] for label in labels.T]
    return np.min(counts, axis=1) >= FEWEST_PATIENTS


def interval(drawn: np.ndarray) -> list[float] | None:
    """The middle 95% of the draws that have a value."""
    drawn = drawn[~np.isnan(drawn)]
    if not len(drawn):
        return None
    return np.percentile(drawn, [2.5, 97.5]).tolist()


def summary(
    classes: Sequence[str],
    labels: np.ndarray,
    scores: np.ndarray,
    thresholds: Sequence[float | None],
    drawn: np.ndarray,
) -> Figures:
    """`{figure: {class: value}}`, and the mean AUROC. `drawn` is what `bootstrap` gave."""
    rows = [
        {
            "auroc": auroc(label, score),
            "auroc_interval": interval(of_class),
            "average_precision": average_precision(label, score),
            "threshold": threshold,
            **at_threshold(label, score, threshold),
            "positives": int(np.sum(label == 1)),
            "negatives": int(np.sum(label == 0)),
        }
        for label, score, threshold, of_class in zip(
            labels.T, scores.T, thresholds, drawn.T, strict=True
        )
    ]
    mean, means = _means(np.array([row["auroc"] for row in rows], float), drawn)
    by_class = {k: dict(zip(classes, (row[k] for row in rows), strict=True)) for k in rows[0]}
    return {"mean_auroc": mean, "mean_auroc_interval": interval(means), **by_class}


def _means(values: np.ndarray, drawn: np.ndarray) -> tuple[float | None, np.ndarray]:
    """The mean over the classes, and each draw's. A class's value fills in for a draw's NaN.

    If a class has no draws at all, its error is unknown, and so is the mean's.
    """
    defined = ~np.isnan(values)
    if not defined.any():
        return None, np.empty(0)
    mean = float(values[defined].mean())
    if np.isnan(drawn[:, defined]).all(axis=0).any():
        return mean, np.empty(0)
    filled = np.where(np.isnan(drawn), values, drawn)
    return mean, filled[:, defined].mean(axis=1)


def difference(ours: Figures, theirs: Figures, drawn: np.ndarray) -> Figures:
    """Our AUROCs minus theirs. `drawn` has that difference for each bootstrap draw."""

    def test(value: float | None, of_draws: np.ndarray) -> Figures | None:
        of_draws = of_draws[~np.isnan(of_draws)]
        if value is None or np.isnan(value):
            return None
        beyond = min(np.sum(of_draws <= 0), np.sum(of_draws >= 0))
        p = None
        if len(of_draws):
            p = min(1.0, float(2 * (beyond + 1) / (len(of_draws) + 1)))
        return {"difference": float(value), "interval": interval(of_draws), "p": p}

    a, b = (np.array([*figures["auroc"].values()], float) for figures in (ours, theirs))
    by_class = dict(zip(ours["auroc"], map(test, a - b, drawn.T), strict=True))
    return {"mean_auroc": test(*_means(a - b, drawn)), "auroc": by_class}
