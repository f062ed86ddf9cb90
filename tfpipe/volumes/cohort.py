"""The patients of a pipeline: found, checked and brought to one spacing."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from tfpipe.errors import DataError, UsageError, check_int, is_list, listing
from tfpipe.imaging import formats, masks, values
from tfpipe.imaging.values import Treatment
from tfpipe.storage import PathLike, folders
from tfpipe.storage.cache import Cache, Entry
from tfpipe.volumes import labels
from tfpipe.volumes.each import for_all, remembered
from tfpipe.volumes.headers import Headers, middle, read_headers
from tfpipe.volumes.manifest import Files, Patients, read_manifest, read_patients
from tfpipe.volumes.patients import Patient, Spacing, survey
from tfpipe.volumes.stored import Recipe, Stored
from tfpipe.world import World, current_world, own_cores

B = TypeVar("B")
_MOST_EMPTY = 16  # patients whose scan may be blank before one shows what a key holds


@dataclass(frozen=True)
class Cohort:
    """All that a builder knows of its patients before it reads voxels.

    Attributes:
        how: Each key's treatment.
        masks_by_name: Whether the keys' names decided which are masks, and not the user.
        table: The manifest's other columns, with a cell for each patient.
        labels: The column that batches hold, with a value for each patient.
    """

    people: list[Patient]
    files: dict[str, Files]
    how: dict[str, Treatment]
    masks_by_name: bool
    table: dict[str, list[str]]
    labels: dict[str, np.ndarray]
    classes: tuple[Any, ...] | None
    spacing: Spacing | None
    resample: bool
    world: World
    workers: int
    cache_dir: PathLike | None
    headers: Headers

    def each(self, title: str, function: Callable[[Patient], B]) -> list[B]:
        """`function` for every patient, on threads. `title` names the progress bar."""
        return for_all(title, function, self.people, self.workers)

    def summary(
        self, title: str, entries: Sequence[Sequence[Entry]], function: Callable[[int], Any]
    ) -> list[Any]:
        """`function`'s JSON value for each patient's number, which tells of its cache `entries`.

        A later start reads one file for all patients, and doesn't open those entries.
        """
        used = [entry for own in entries for entry in own]
        key = [[entry.path.parts[-2:] for entry in own] for own in entries]
        sources = folders.common(source for entry in used for source in entry.sources)
        entry = Cache.at(self.cache_dir).entry("summaries-v1", key, sources)
        numbers = range(len(self.people))
        found = remembered(title, entry, function, numbers, self.world, self.workers, used)
        if None not in found:
            return found

        def again(number: int) -> Any:
            return function(number) if found[number] is None else found[number]

        return for_all(title, again, numbers, self.workers)

    def cached(self, recipes: Sequence[Mapping[str, Recipe]]) -> list[dict[str, Stored]]:
        """Each patient's arrays, which are made unless the cache has them."""
        heads = self.summary(
            "Caching",
            [[recipe.entry for recipe in own.values()] for own in recipes],
            lambda number: [recipe.made().head for recipe in recipes[number].values()],
        )
        return [
            {key: own[key].known(head) for key, head in zip(own, known, strict=True)}
            for own, known in zip(recipes, heads, strict=True)
        ]

    def content_samples(self, patient: Patient) -> list[object]:
        """Checksums of parts of the patient's files, which don't depend on their paths or dates."""
        return [self.headers.sample(scan.header) for own in patient.scans.values() for scan in own]

    def only(self, numbers: list[int]) -> "Cohort":
        table = {name: [cells[n] for n in numbers] for name, cells in self.table.items()}
        own = {name: column[numbers] for name, column in self.labels.items()}
        return replace(self, people=[self.people[n] for n in numbers], table=table, labels=own)

    def kinds(self) -> dict[str, tuple[int, np.dtype]]:
        """Each key's channels and type in a batch."""
        for key in self.how:
            if others := unusual(self.people, partial(Patient.channels, key=key)):
                raise DataError(
                    f"{key!r} must have as many channels in all patients.{listing(others)}"
                )
        return {
            key: (self.people[0].channels(key), np.dtype("i4" if how.kind == "mask" else "f4"))
            for key, how in self.how.items()
        }

    def may_be_mask(self, key: str) -> bool:
        """Whether a key counts as an image by its name alone, and its voxels look like labels."""
        if key == "image" or self.how[key].kind != "image" or not self.masks_by_name:
            return False
        for patient in self.people[:_MOST_EMPTY]:
            header = patient.scans[key][0].header
            voxels = formats.opened(header)(middle(header, 256))
            if voxels.min() < voxels.max():
                return masks.look_like_labels(voxels)
        return not voxels.any()

    def extras(self) -> list[object]:
        """What decides the batches, beyond the files and the builder's own settings."""
        own: list[object] = [[name, column.tolist()] for name, column in self.labels.items()]
        return own if self.spacing is None else [self.spacing, *own]


def gather(
    patients: Patients,
    resample: Any,
    spacing: Any,
    label: str | None,
    classes: Sequence[Any] | None,
    world: World | None,
    workers: int | None,
    cache_dir: PathLike | None,
    **treatment: Any,
) -> Cohort:
    """Reads the manifest and all headers, and checks them.

    `treatment` has the options of `values.treatments`.
    """
    world = world or current_world()
    workers = own_cores(world) if workers is None else workers
    check_int("workers", workers)
    if not (isinstance(resample, int | np.bool_ | None) and resample in (None, False, True)):
        raise UsageError(
            f"resample is True or False, not {resample!r}: it moves a patient's scans onto one "
            "grid. For a voxel size, use spacing=."
        )
    wanted = _checked_spacing(spacing)
    files, table = read_manifest(patients)
    persons = [getattr(own, "person", None) for own in files.values()]
    if any(persons):  # so that `split(by="person")` keeps a person's sessions together
        table = {"person": [a or b for a, b in zip(persons, files, strict=True)], **table}
    how = values.treatments(list(next(iter(files.values()))), **treatment)
    own, names = {}, None
    if label is not None:
        own[label], names = labels.per_patient(files, table, label, classes)
    elif classes is not None:
        raise UsageError("classes= names the values of the column that label= gives.")

    headers = _headers(files, cache_dir, world, workers)

    def examine(name: str) -> Patient:
        patient = survey(name, files[name], how, bool(resample), headers.read)
        if spacing is not None:
            patient.voxel_size()  # raises here, so that one error lists all patients without one
        return patient

    people = for_all("Checking", examine, list(files), workers)
    if spacing is not None:
        wanted = wanted or _median(people)
        people = [patient.at(wanted) for patient in people]
    by_name = treatment.get("masks") is None
    known = table, own, names, wanted, bool(resample)
    cohort = Cohort(people, files, how, by_name, *known, world, workers, cache_dir, headers)
    _check_masks(cohort)
    return cohort


def _headers(
    files: dict[str, Files], cache_dir: PathLike | None, world: World, workers: int
) -> Headers:
    paths = [[path for some in own.values() for path in some] for own in files.values()]
    return read_headers(paths, cache_dir, world, workers)


def _checked_spacing(spacing: Any) -> Spacing | None:
    if spacing is None or (isinstance(spacing, str) and spacing == "median"):
        return None
    sides = list(spacing) if is_list(spacing) else [spacing] * 3
    given = [side for side in sides if side is not None]
    lengths = all(
        isinstance(n, Real) and not isinstance(n, bool) and 0 < float(n) < np.inf for n in given
    )
    if len(sides) != 3 or not lengths:
        raise UsageError(
            "spacing is 'median', a length in millimetres, or three for X, Y and Z with None for "
            f"an axis that stays; not {spacing!r}."
        )
    return tuple(side and float(side) for side in sides)


def _median(people: Sequence[Patient]) -> tuple[float, ...]:
    # Rounded, so that the last digits of a header don't change a run's identity.
    return tuple(float(f"{n:.5g}") for n in np.median([p.voxel_size() for p in people], axis=0))


def median_spacing(patients: Patients) -> tuple[float, ...]:
    """Returns the patients' median voxel size along X, Y and Z, in millimetres.

    This is what `spacing="median"` stands for. Give it to both the training and the validation
    pipeline, since their own medians differ. It reads headers only, and raises `DataError` for a
    scan that is unreadable or states no voxel size.
    """
    files = read_patients(patients)
    how = values.treatments(list(next(iter(files.values()))))
    world = current_world()
    cores = own_cores(world)
    examine = partial(survey, how=how, resample=True, read=_headers(files, None, world, cores).read)
    return _median(for_all("Checking", lambda name: examine(name, files[name]), [*files], cores))


def _check_masks(cohort: Cohort) -> None:
    """Raises if a key that would be scaled or interpolated seems to hold labels."""
    for key, how in cohort.how.items():
        moved = (
            patient.grid.shape != patient.upright.shape
            or any(scan.resampled for scan in patient.scans[key])
            for patient in cohort.people
        )
        if (how.normalize or how.window or any(moved)) and cohort.may_be_mask(key):
            raise UsageError(masks.unnamed(key))


def unusual(people: Sequence[Patient], value: Callable[[Patient], object]) -> list[str]:
    """A line for each patient whose `value` differs from the most common one."""
    usual = Counter(map(value, people)).most_common(1)[0][0]
    return [f"{p.name} has {value(p)}, not {usual}" for p in people if value(p) != usual]
