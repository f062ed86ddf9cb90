"""Divides examples into parts of given shares, keeping groups whole and classes balanced."""

from collections.abc import Sequence

import numpy as np

from tfpipe.errors import UsageError
from tfpipe.plan.order import concat_ranges
from tfpipe.plan.randomness import SPLIT, random_bits

_QUANTILES = 10  # classes for a column of measurements
_MOST_CLASSES = 4096


def assign(
    count: int,
    shares: Sequence[float],
    seed: int,
    groups: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> np.ndarray:
    """Each example's part. No part is empty.

    Args:
        groups: Examples with the same value stay together.
        labels: A class, a measurement or a row of flags for each example, to be spread evenly.
    """
    if groups is None:
        group = np.arange(count)
    else:
        group = np.unique(groups, return_inverse=True)[1]
    group_count = int(group.max()) + 1
    if group_count < len(shares):
        noun = "examples" if groups is None else "groups"
        if groups is None:
            singly = ""
        else:
            singly = " by=False would put a group on both sides."
        raise UsageError(
            f"There are only {group_count} {noun}, so use at most {group_count} folds or shares."
            + singly
        )
    kinds, kind = _kinds(group, group_count, labels)
    sizes = np.bincount(kind)
    quotas = _quotas(kinds, sizes, np.asarray(shares, float) / np.sum(shares), seed)

    # Groups of one kind are interchangeable. They are shuffled, and dealt to the parts in turn.
    flat = quotas.ravel()
    kind_of_seat, part_of_seat = np.divmod(np.repeat(np.arange(len(flat)), flat), len(shares))
    turn = concat_ranges(np.zeros_like(flat), flat)
    part_of_group = np.empty(group_count, np.int64)
    shuffled = np.lexsort((random_bits(np.arange(group_count), SPLIT, seed), kind))
    part_of_group[shuffled] = part_of_seat[np.lexsort((turn, kind_of_seat))]
    return part_of_group[group]


def connected_groups(ties: Sequence[np.ndarray]) -> np.ndarray:
    """Each example's group, if examples with an equal value in any of `ties` belong together.

    Groups are numbered in the order of their lowest value in the first of `ties`.
    """
    codes = [np.unique(values, return_inverse=True)[1].ravel() for values in ties]
    group = codes[0]
    previous = np.zeros(0, int)
    while len(codes) > 1 and not np.array_equal(group, previous):
        previous = group
        for code in codes:
            lowest = np.full(code.max() + 1, len(group))
            np.minimum.at(lowest, code, group)
            group = lowest[code]
    return group


def parts_lacking(part: np.ndarray, groups: np.ndarray, has: np.ndarray) -> np.ndarray:
    """The parts without an example that `has` a class, if it has a group for each of them."""
    counts = np.bincount(part[has], minlength=part.max() + 1)
    if counts.all() or len(np.unique(groups[has])) < len(counts):
        return np.zeros(0, int)
    return np.flatnonzero(counts == 0)


def _kinds(
    group: np.ndarray, group_count: int, labels: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows (size, count of each class) that groups have, and each group's row."""
    sizes = np.bincount(group)
    if labels is None:
        distinct, kind = np.unique(sizes, return_inverse=True)
        return distinct[:, None], kind
    if labels.ndim == 2:
        counts = np.column_stack([np.bincount(group, has > 0).astype(int) for has in labels.T])
    else:
        classes = classes_of(labels)
        width = int(classes.max()) + 1
        if group_count == len(group):  # no groups, so avoid a table of examples by classes
            kinds = np.column_stack([np.ones(width, int), np.eye(width, dtype=int)])
            return kinds, classes[np.argsort(group)]
        counts = np.bincount(group * width + classes, minlength=group_count * width).reshape(
            group_count, width
        )
    kinds, kind = np.unique(np.column_stack([sizes, counts]), axis=0, return_inverse=True)
    return kinds, kind.ravel()


def squeeze_classes(labels: np.ndarray) -> np.ndarray:
    """Drops the second axis of `(examples, 1)` labels that are classes, and not one 0/1 flag."""
    if labels.shape[1:] == (1,) and (labels.dtype.kind not in "biuf" or (labels > 1).any()):
        return labels[:, 0]
    return labels


def classes_of(labels: np.ndarray) -> np.ndarray:
    """Each label's class number. Measurements are cut at their deciles."""
    distinct, classes = np.unique(labels, return_inverse=True)
    measured = labels.dtype.kind == "f" and (np.nan_to_num(distinct) % 1).any()
    if len(distinct) > _MOST_CLASSES and labels.dtype.kind not in "iuf":
        raise UsageError(
            f"stratify has {len(distinct):,} classes, above the limit of {_MOST_CLASSES:,}."
        )
    if len(distinct) > (_QUANTILES if measured else _MOST_CLASSES):
        cuts = np.nanquantile(labels, np.arange(_QUANTILES + 1) / _QUANTILES)[1:]
        return np.unique(np.searchsorted(cuts, labels), return_inverse=True)[1]  # NaN comes last
    return classes


def _quotas(kinds: np.ndarray, sizes: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """How many groups of each kind each part gets.

    Each group goes where it adds least to the chi-square distance from the ideal counts.
    """
    quotas = np.zeros((len(kinds), len(shares)), np.int64)
    held = quotas.T @ kinds
    totals = np.maximum(sizes @ kinds, 1)
    # Place large groups and rare classes first. Round to powers of 2, so the seed still matters.
    weight = np.frexp((kinds / totals).max(axis=1))[1]
    chance = random_bits(np.arange(len(kinds)), SPLIT, seed, 1)
    for kind in np.lexsort((chance, -weight)).tolist():
        row = kinds[kind]
        count = sizes[kind]
        relative = row / totals
        # Avoid `@`, whose last digits depend on the processor: all ranks must break ties alike.
        cost_so_far = (2 * held * relative).sum(axis=1)
        cost_alone = (row * relative).sum()
        added = (
            cost_so_far[:, None] + (2 * np.arange(count) + 1) * cost_alone
        )  # the cost of each further group
        cheapest = np.argsort((added / shares[:, None]).ravel(), kind="stable")[:count]
        quotas[kind] = np.bincount(cheapest // count, minlength=len(shares))
        held += quotas[kind, :, None] * row
    # A part that is still empty gets the smallest group of the part with the most.
    for empty in np.flatnonzero(quotas.sum(axis=0) == 0):
        giver = quotas.sum(axis=0).argmax()
        smallest = min(np.flatnonzero(quotas[:, giver]), key=lambda kind: kinds[kind, 0])
        quotas[smallest, [giver, empty]] += (-1, 1)
    return quotas
