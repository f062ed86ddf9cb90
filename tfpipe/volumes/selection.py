"""Which of a patient's slices are examples."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfpipe import plan, tables
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging.geometry import centred
from tfpipe.imaging.values import mask_key
from tfpipe.volumes import stored
from tfpipe.volumes.cohort import Cohort
from tfpipe.volumes.patients import Patient, load
from tfpipe.volumes.stored_reading import whole


@dataclass(frozen=True)
class Foreground:
    """A choice of slices for `from_volumes`: those in which a mask isn't all zero.

    `empty` adds that share of each patient's other slices, the same ones in every epoch. A share
    outside 0 to 1 raises `UsageError`. `key` names the mask; by default it is the first.
    """

    empty: float = 0.0
    key: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.empty, int | float) and 0 <= self.empty <= 1):
            raise UsageError(f"empty is a share from 0 to 1, not {self.empty!r}.")


Slices = Foreground | Mapping[Any, Iterable[int]] | Iterable[int] | None


def chosen(slices: Slices, cohort: Cohort, axis: int) -> list[np.ndarray]:
    """The numbers of each patient's chosen slices."""
    if slices is None:
        return [np.arange(patient.grid.shape[axis]) for patient in cohort.people]
    if isinstance(slices, Foreground):
        key = mask_key("Foreground", slices.key, cohort.how)
        found = _per_slice("Choosing", "foreground-v3", cohort, key, axis, lambda s: int(s.any()))
        pairs = zip(cohort.people, found, strict=True)
        return [_with_empty(patient, own > 0, slices.empty) for patient, own in pairs]
    if isinstance(slices, Mapping):
        lists = {tables.identifier(str(name)): own for name, own in slices.items()}
        return cohort.each(
            "Choosing", lambda p: _listed(p, lists.get(tables.identifier(p.name)), axis)
        )
    if isinstance(slices, str) or not isinstance(slices, Iterable):
        raise UsageError(
            f"slices is None, a list, a dict of lists or a Foreground, not {slices!r}."
        )
    common = list(slices)
    return cohort.each("Choosing", lambda patient: _listed(patient, common, axis))


def _listed(patient: Patient, given: Iterable[int] | None, axis: int) -> np.ndarray:
    if given is None:
        raise DataError(f"Patient {patient.name} is not in `slices`. List its slices, or none: [].")
    numbers, count = np.array(list(given)), patient.grid.shape[axis]
    whole = numbers.dtype.kind in "iu" and numbers.ndim == 1
    if numbers.size and not (whole and 0 <= numbers.min() <= numbers.max() < count):
        raise DataError(
            f"Patient {patient.name}: `slices` must be whole numbers from 0 to {count - 1}."
        )
    if len(np.unique(numbers)) < len(numbers):
        raise DataError(f"Patient {patient.name}: `slices` lists a slice twice. List each once.")
    return numbers.astype(np.int64)


def cropped_away(cohort: Cohort, key: str, axis: int, size: tuple[int, ...]) -> list[np.ndarray]:
    """For each patient, how many of each slice's labelled voxels lie outside `size`."""

    def count(plane: np.ndarray) -> int:
        inside = plane[centred(plane.shape[:2], size)[0]]
        return int(np.count_nonzero(plane) - np.count_nonzero(inside))

    return _per_slice("Cropping", "cropped-v2", cohort, key, axis, count, size)


def _per_slice(
    title: str,
    kind: str,
    cohort: Cohort,
    key: str,
    axis: int,
    count: Callable[[np.ndarray], int],
    settings: object = None,
) -> list[np.ndarray]:
    """`count` of every patient's slices. It is cached, so only the first start reads masks."""
    how, cache_dir = cohort.how[key], cohort.cache_dir
    entries = [
        stored.derived(kind, p, key, [stored.identity(p, key, how, axis), settings], cache_dir)
        for p in cohort.people
    ]

    def counts(patient: Patient) -> list[int]:
        if cache_dir:
            return list(map(count, whole(stored.voxels(patient, key, how, axis, cache_dir).made())))
        return list(map(count, load(patient, key, how, axis)))

    def kept(number: int) -> list[int]:
        return entries[number].value(partial(counts, cohort.people[number]))

    return list(map(np.array, cohort.summary(title, [[entry] for entry in entries], kept)))


def _with_empty(patient: Patient, occupied: np.ndarray, share: float) -> np.ndarray:
    empty = np.flatnonzero(~occupied)
    order = plan.permutation(len(empty), plan.SPLIT, zlib.crc32(patient.name.encode()))
    return np.union1d(np.flatnonzero(occupied), empty[order[: round(share * len(empty))]])
