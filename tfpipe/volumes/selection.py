"""Which of a patient's slices are examples."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe import plan, tables
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging.geometry import centred
from tfpipe.imaging.values import Treatment, mask_key
from tfpipe.storage.cache import PathLike
from tfpipe.volumes import stored
from tfpipe.volumes.patients import Patient, load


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


def chooser(
    slices: Slices, how: Mapping[str, Treatment], axis: int, cache_dir: PathLike | None
) -> Callable[[Patient], np.ndarray]:
    """A function from a patient to the numbers of its chosen slices."""
    if slices is None:
        return lambda patient: np.arange(patient.grid.shape[axis])
    if isinstance(slices, Foreground):
        key = mask_key("Foreground", slices.key, how)
        return lambda p: _with_empty(p, _occupied(p, key, how[key], axis, cache_dir), slices.empty)
    if isinstance(slices, Mapping):
        lists = {tables.identifier(str(name)): chosen for name, chosen in slices.items()}
        return lambda p: _listed(p, lists.get(tables.identifier(p.name)), axis)
    if isinstance(slices, str) or not isinstance(slices, Iterable):
        raise UsageError(
            f"slices is None, a list, a dict of lists or a Foreground, not {slices!r}."
        )
    common = list(slices)
    return lambda patient: _listed(patient, common, axis)


def _listed(patient: Patient, chosen: Iterable[int] | None, axis: int) -> np.ndarray:
    if chosen is None:
        raise DataError(f"Patient {patient.name} is not in `slices`. List its slices, or none: [].")
    numbers, count = np.array(list(chosen)), patient.grid.shape[axis]
    whole = numbers.dtype.kind in "iu" and numbers.ndim == 1
    if numbers.size and not (whole and 0 <= numbers.min() <= numbers.max() < count):
        raise DataError(
            f"Patient {patient.name}: `slices` must be whole numbers from 0 to {count - 1}."
        )
    if len(np.unique(numbers)) < len(numbers):
        raise DataError(f"Patient {patient.name}: `slices` lists a slice twice. List each once.")
    return numbers.astype(np.int64)


def _occupied(
    patient: Patient, key: str, how: Treatment, axis: int, cache_dir: PathLike | None
) -> np.ndarray:
    """Whether each slice has foreground. It is cached, so only the first start reads masks."""

    def find() -> np.ndarray:
        return np.array([own.any() for own in _stack(patient, key, how, axis, cache_dir)])

    identity = stored.identity(patient, key, how, axis)
    return stored.kept("foreground-v2", identity, find, cache_dir).whole()


def _stack(
    patient: Patient, key: str, how: Treatment, axis: int, cache_dir: PathLike | None
) -> np.ndarray:
    if cache_dir:
        return stored.store(patient, key, how, axis, cache_dir).whole()
    return load(patient, key, how, axis)


def cropped_away(
    key: str,
    how: Treatment,
    axis: int,
    size: tuple[int, ...],
    cache_dir: PathLike | None,
    patient: Patient,
) -> np.ndarray:
    """How many of each slice's labelled voxels lie outside `size`. The result is cached."""

    def count() -> np.ndarray:
        stack = _stack(patient, key, how, axis, cache_dir)
        inside = stack[(slice(None), *centred(stack.shape[1:3], size)[0])]
        return np.array(
            [np.count_nonzero(a) - np.count_nonzero(b) for a, b in zip(stack, inside, strict=True)]
        )

    identity = [stored.identity(patient, key, how, axis), size]
    return stored.kept("cropped-v1", identity, count, cache_dir).whole()


def _with_empty(patient: Patient, occupied: np.ndarray, share: float) -> np.ndarray:
    empty = np.flatnonzero(~occupied)
    order = plan.permutation(len(empty), plan.SPLIT, zlib.crc32(patient.name.encode()))
    return np.union1d(np.flatnonzero(occupied), empty[order[: round(share * len(empty))]])
