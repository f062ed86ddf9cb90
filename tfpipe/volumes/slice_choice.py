"""Which slices are examples: all, those with foreground, or a list in either numbering."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfpipe import tables
from tfpipe.console import warn
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging.geometry import centred, nearest_voxels
from tfpipe.imaging.patients import Patient, load
from tfpipe.imaging.values import mask_key
from tfpipe.plan.randomness import SPLIT, permutation
from tfpipe.volumes import cached
from tfpipe.volumes.cached import read_whole
from tfpipe.volumes.cohort import Cohort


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


SliceChoice = Foreground | Mapping[Any, Iterable[int]] | Iterable[int] | None


def chosen_slices(
    slices: SliceChoice, cohort: Cohort, axis: int, in_files: bool
) -> list[np.ndarray]:
    """The numbers of each patient's chosen slices. `in_files` says that lists count as those do."""
    if slices is None:
        return [np.arange(patient.grid.shape[axis]) for patient in cohort.patients]
    if isinstance(slices, Foreground):
        key = mask_key("Foreground", slices.key, cohort.treatments)
        occupied = _per_slice(
            "Choosing", "foreground-v3", cohort, key, axis, lambda plane: int(plane.any())
        )
        pairs = zip(cohort.patients, occupied, strict=True)
        return [_with_empty(patient, of_patient > 0, slices.empty) for patient, of_patient in pairs]
    if isinstance(slices, Mapping):
        lists = {tables.identifier(str(name)): of_one for name, of_one in slices.items()}
    elif isinstance(slices, str) or not isinstance(slices, Iterable):
        raise UsageError(
            f"slices is None, a list, a dict of lists or a Foreground, not {slices!r}."
        )
    else:
        common = list(slices)
        lists = {tables.identifier(patient.name): common for patient in cohort.patients}

    def listed(patient: Patient) -> np.ndarray:
        given = lists.get(tables.identifier(patient.name))
        if not in_files:
            return _checked(patient, given, patient.grid.shape[axis])
        return _from_file(patient, _checked(patient, given, patient.uncropped.shape[axis]), axis)

    numbers = cohort.each("Choosing", listed)
    _note_numberings(cohort.patients, numbers, axis, in_files)
    return numbers


def _file_numbers(patient: Patient, axis: int) -> np.ndarray:
    """For each of the pipeline's slices, the nearest one in the first image's file."""
    have = patient.upright.shape[axis]
    want = patient.grid.shape[axis]
    numbers = nearest_voxels(np.arange(want), have, want)
    if patient.crop:
        numbers += patient.crop[axis].start
    if patient.reference.turn.flip[axis]:
        return patient.uncropped.shape[axis] - 1 - numbers
    return numbers


def _from_file(patient: Patient, given: np.ndarray, axis: int) -> np.ndarray:
    if patient.grid.shape[axis] != patient.upright.shape[axis]:
        raise DataError(
            f"Patient {patient.name}: spacing= makes other slices than the file's. For "
            f"slice_numbers='file', give it None for {'XYZ'[axis]}."
        )
    own = {in_file: n for n, in_file in enumerate(_file_numbers(patient, axis).tolist())}
    for number in given.tolist():
        if number not in own:
            raise DataError(f"Patient {patient.name}: crop= has cut slice {number} away.")
    return np.array([own[number] for number in given.tolist()], np.int64)


def _note_numberings(
    patients: list[Patient], numbers: list[np.ndarray], axis: int, in_files: bool
) -> None:
    examples = []
    for patient, chosen in zip(patients, numbers, strict=True):
        in_file = _file_numbers(patient, axis)
        differing = chosen[in_file[chosen] != chosen]
        if differing.size:
            number = differing[0]
            examples.append(
                f"slice {number} of {patient.name} is slice {in_file[number]} in its file"
            )
    if not examples:
        return
    if in_files:
        advice = "The list counts as the files do, and the field `slice` as the pipeline does."
    else:
        advice = "If your list counts as the files do, pass slice_numbers='file'."
    warn(
        f"The pipeline numbers the slices of {len(examples):,} patient(s) otherwise than their "
        f"files: {examples[0]}. {advice}"
    )


def _checked(patient: Patient, given: Iterable[int] | None, count: int) -> np.ndarray:
    if given is None:
        raise DataError(f"Patient {patient.name} is not in `slices`. List its slices, or none: [].")
    numbers = np.array(list(given))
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
    treatment = cohort.treatments[key]
    cache_dir = cohort.cache_dir
    entries = [
        cached.derived_entry(
            kind, p, key, [cached.voxels_identity(p, key, treatment, axis), settings], cache_dir
        )
        for p in cohort.patients
    ]

    def counts(patient: Patient) -> list[int]:
        if cache_dir:
            recipe = cached.voxels_recipe(patient, key, treatment, axis, cache_dir)
            stack = read_whole(recipe.made())
        else:
            stack = load(patient, key, treatment, axis)
        if treatment.ignore:
            stack = stack * (stack != treatment.ignore)
        return list(map(count, stack))

    def kept(number: int) -> list[int]:
        return entries[number].value(partial(counts, cohort.patients[number]))

    return list(map(np.array, cohort.summary(title, [[entry] for entry in entries], kept)))


def _with_empty(patient: Patient, occupied: np.ndarray, share: float) -> np.ndarray:
    empty = np.flatnonzero(~occupied)
    order = permutation(len(empty), SPLIT, zlib.crc32(patient.name.encode()))
    return np.union1d(np.flatnonzero(occupied), empty[order[: round(share * len(empty))]])
