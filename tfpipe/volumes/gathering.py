"""From a builder's arguments to its cohort: patients found, checked and brought to one spacing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from tfpipe.arguments import check_choice, check_int, is_list
from tfpipe.console import warn
from tfpipe.distributed.world import World, current_world, own_cores
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging import values
from tfpipe.imaging.manifest import (
    PatientFiles,
    PatientsSource,
    description_of,
    read_manifest,
    read_patients,
)
from tfpipe.imaging.patients import Patient, Spacing, for_each_patient, survey
from tfpipe.imaging.values import Treatment
from tfpipe.storage import PathLike
from tfpipe.volumes import labels, measuring
from tfpipe.volumes.cohort import Cohort, KnownHeaders, read_headers

_NOTED_RATIO = 1.1  # between patients' voxel sizes, from which the log tells of them


@dataclass(frozen=True, kw_only=True)
class CohortOptions:
    """The arguments that `from_volumes` and `from_patches` share, as the user gave them."""

    layout: str | None
    crop: str | None
    ignore_label: int | None
    regions: bool
    masks: Iterable[str] | None
    soft_masks: Iterable[str]
    window: Any
    normalize: Any
    nan: float | None
    resample: Any
    spacing: Any
    label: str | None
    classes: Sequence[Any] | None
    world: World | None
    workers: int | None
    cache_dir: PathLike | None
    skips_damage: bool

    def treatments(self, keys: list[str]) -> dict[str, Treatment]:
        normalize = measuring.normalisation_of(self.normalize)
        return values.treatments(
            keys, self.masks, self.soft_masks, self.window, normalize, self.nan
        )


def gather_cohort(manifest: PatientsSource, options: CohortOptions) -> Cohort:
    """Reads the manifest and all headers, and checks them."""
    world = options.world or current_world()
    if options.workers is None:
        workers = own_cores(world)
    else:
        workers = options.workers
    check_int("workers", workers)
    resample = _checked_resample(options.resample)
    spacing = _checked_spacing(options.spacing)
    check_choice("crop", options.crop, (None, "nonzero"))

    files, table = read_manifest(manifest, options.layout)
    description = description_of(files)
    persons = {name: getattr(record, "person", None) for name, record in files.items()}
    if any(persons.values()):  # so that `split(by="person")` keeps a person's sessions together
        table = {"person": [person or name for name, person in persons.items()], **table}
    treatments = options.treatments(list(next(iter(files.values()))))
    treatments = description.applied_to(treatments, options.ignore_label, options.regions)
    label_columns = {}
    classes = None
    if options.label is not None:
        column, classes = labels.per_patient(files, table, options.label, options.classes)
        label_columns[options.label] = column
    elif options.classes is not None:
        raise UsageError("classes= names the values of the column that label= gives.")
    headers = _headers(files, options.cache_dir, world, workers)

    def examine(name: str) -> Patient:
        patient = survey(name, files[name], treatments, resample, headers.read)
        if options.spacing is not None:
            patient.voxel_size()  # raises here, so that one error lists all patients without one
        return patient

    patients = for_each_patient("Checking", examine, list(files), workers)
    if options.spacing is not None:
        spacing = spacing or _median(patients)
    else:
        _note_spacings(patients)
    cohort = Cohort(
        patients=patients,
        files=files,
        treatments=treatments,
        masks_by_name=options.masks is None,
        table=table,
        labels=label_columns,
        classes=classes,
        spacing=spacing,
        resample=resample,
        crop=options.crop,
        world=world,
        workers=workers,
        cache_dir=options.cache_dir,
        headers=headers,
        skips_damage=options.skips_damage,
    )
    _check_channels(cohort, description.channels)
    _check_masks(cohort)
    if cohort.crop:
        cohort = replace(cohort, patients=measuring.cropped(cohort))
    return replace(
        cohort,
        treatments=measuring.with_numbers(cohort, description.channels),
        patients=[patient.at(spacing) for patient in cohort.patients],
    )


def _note_spacings(patients: Sequence[Patient]) -> None:
    known = [patient for patient in patients if patient.reference.header.placed is not None]
    sizes = np.array([patient.upright.spacing for patient in known]).reshape(-1, 3)
    differences = [
        f"along {axis} from {of_axis.min():.3g} mm ({known[of_axis.argmin()].name}) to "
        f"{of_axis.max():.3g} mm ({known[of_axis.argmax()].name})"
        for axis, of_axis in zip("XYZ", sizes.T, strict=True)
        if known and of_axis.max() > _NOTED_RATIO * of_axis.min()
    ]
    if differences:
        warn(
            f"The scans' spacings differ: {', '.join(differences)}. To resample them to one, give "
            "spacing='median'."
        )


def _check_channels(cohort: Cohort, names: Sequence[str]) -> None:
    """Against those that a `dataset.json` names."""
    for patient in cohort.patients if names and "image" in cohort.treatments else ():
        if patient.channels("image") != len(names):
            raise DataError(
                f"Patient {patient.name} has {patient.channels('image')} channel(s), and the "
                f"channel_names or modality of its dataset.json are {', '.join(names)}."
            )


def _checked_resample(resample: Any) -> bool:
    if not (isinstance(resample, int | np.bool_ | None) and resample in (None, False, True)):
        raise UsageError(
            f"resample is True or False, not {resample!r}: it moves a patient's scans onto one "
            "grid. For a voxel size, use spacing=."
        )
    return bool(resample)


def _headers(
    files: dict[str, PatientFiles], cache_dir: PathLike | None, world: World, workers: int
) -> KnownHeaders:
    paths = [
        [path for of_key in of_patient.values() for path in of_key] for of_patient in files.values()
    ]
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


def _median(patients: Sequence[Patient]) -> tuple[float, ...]:
    # Rounded, so that the last digits of a header don't change a run's identity.
    return tuple(float(f"{n:.5g}") for n in np.median([p.voxel_size() for p in patients], axis=0))


def median_spacing(patients: PatientsSource, *, layout: str | None = None) -> tuple[float, ...]:
    """Returns the patients' median voxel size along X, Y and Z, in millimetres.

    This is what `spacing="median"` stands for. Give it to both the training and the validation
    pipeline, since their own medians differ. It reads headers only, and raises `DataError` for a
    scan that is unreadable or states no voxel size.
    """
    files = read_patients(patients, layout)
    treatments = values.treatments(list(next(iter(files.values()))))
    world = current_world()
    cores = own_cores(world)
    examine = partial(
        survey, treatments=treatments, resample=True, read=_headers(files, None, world, cores).read
    )
    return _median(
        for_each_patient("Checking", lambda name: examine(name, files[name]), [*files], cores)
    )


def _check_masks(cohort: Cohort) -> None:
    """Raises if a key that would be scaled or interpolated seems to hold labels."""
    for key, treatment in cohort.treatments.items():
        moved = (
            patient.at(cohort.spacing).grid.shape != patient.upright.shape
            or any(scan.resampled for scan in patient.scans[key])
            for patient in cohort.patients
        )
        if (treatment.normalize or treatment.window or any(moved)) and cohort.may_be_mask(key):
            raise UsageError(values.unnamed_mask_message(key))
