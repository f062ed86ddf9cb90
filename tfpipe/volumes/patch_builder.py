"""`from_patches`: random 3D patches of scans."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from tfpipe.errors import UsageError, check_int
from tfpipe.imaging import values
from tfpipe.imaging.volume import Fetch, triple
from tfpipe.pipeline import Pipeline
from tfpipe.storage import PathLike, cache
from tfpipe.volumes import centres, lanes, stored
from tfpipe.volumes.cohort import Cohort, gather
from tfpipe.volumes.manifest import Patients
from tfpipe.volumes.patches import DirectPatches, LoadedPatches, PatchSource, Sampling
from tfpipe.volumes.patients import Patient, reader
from tfpipe.volumes.stored import Stored
from tfpipe.volumes.stored_reading import whole
from tfpipe.world import World


def from_patches(
    patients: Patients,
    size: int | Sequence[int],
    *,
    global_batch_size: int,
    per_patient: int = 16,
    foreground: float = 0.0,
    foreground_key: str | None = None,
    cache_dir: PathLike | None = None,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    spacing: Any = None,
    pad_value: float = 0.0,
    window: Any = None,
    normalize: str | Mapping[str, str] | None = None,
    masks: Iterable[str] | None = None,
    soft_masks: Iterable[str] = (),
    nan: float | None = None,
    resample: bool = False,
    label: str | None = None,
    classes: Sequence[Any] | None = None,
    patients_in_memory: int | None = None,
    workers: int | None = None,
) -> Pipeline:
    """Returns a pipeline of random 3D patches of scans.

    A batch has a field `(rows, X, Y, Z, channels)` for each key, and the fields `patient` and
    `corner`. `corner` is a patch's first voxel, in the scan as reoriented to RAS and resampled to
    `spacing`.

    - `size` is one side, or X, Y and Z. A smaller scan is padded at its end with `pad_value`.
    - `per_patient` is the number of patches from each patient in an epoch. They lie in new places
      in each epoch, unless `shuffle` is false.
    - `foreground` is the share of patches that are centred on a labelled voxel, as far as the
      scan's edges allow. Each of the scan's classes is picked equally often.
    - `foreground_key` is the key of the mask with those labels; by default, the first mask.
    - `patients_in_memory` is by default half the global batch size, and at least 8.

    The other options and the errors are those of `from_volumes`.
    """
    check_int("global_batch_size", global_batch_size)
    check_int("per_patient", per_patient)
    sides = triple("size", size, order="X, Y and Z")
    count = lanes.count(patients_in_memory, global_batch_size, lanes.PATCHES_A_LANE)
    if not (isinstance(foreground, Real) and 0 <= foreground <= 1):
        raise UsageError(f"foreground is a share from 0 to 1, not {foreground!r}.")

    cohort = gather(
        patients,
        resample,
        spacing,
        label,
        classes,
        world,
        workers,
        cache_dir,
        masks=masks,
        soft_masks=soft_masks,
        window=window,
        normalize=normalize,
        nan=nan,
    )
    mask = values.mask_key("foreground", foreground_key, cohort.how) if foreground else None
    sampling = Sampling(sides, int(per_patient), float(foreground), mask, float(pad_value))

    owner = np.repeat(np.arange(len(cohort.people)), per_patient)
    plan = lanes.LanePlan(len(owner), global_batch_size, seed, shuffle, remainder, count, owner)
    if patients_in_memory is None:
        plan = dataclasses.replace(plan, earlier_lanes=lanes.count(None, global_batch_size))
    source: PatchSource
    if cache_dir or all(patient.in_parts(key) for patient in cohort.people for key in cohort.how):
        volumes = _volumes(cohort)
        source = DirectPatches(cohort, sampling, volumes, _candidates(cohort, mask, volumes))
    else:
        source = LoadedPatches(cohort, sampling, plan)

    settings = [dataclasses.asdict(each) for each in (sampling, *cohort.how.values())]
    people = [[patient.name, cohort.content_samples(patient)] for patient in cohort.people]
    source.identity = cache.digest([settings, people, cohort.extras()])
    in_lanes = patients_in_memory is not None or isinstance(source, LoadedPatches)
    return Pipeline(
        plan if in_lanes else plan.without_lanes(), cohort.world, source, draws_places=True
    )


def _volumes(cohort: Cohort) -> list[dict[str, Stored | Fetch]]:
    """For each patient and key, where its boxes are read from."""
    cache_dir = cohort.cache_dir

    def recipes(patient: Patient) -> dict[str, stored.Recipe]:
        return {
            key: stored.voxels(patient, key, how, 0, cache_dir)
            for key, how in cohort.how.items()
            if cache_dir
            and not (patient.in_parts(key) and any(s.large for s in patient.scans[key]))
        }

    kept = cohort.cached(list(map(recipes, cohort.people))) if cache_dir else []
    cached = {patient.name: own for patient, own in zip(cohort.people, kept, strict=False)}

    def volumes(patient: Patient) -> dict[str, Stored | Fetch]:
        own = cached.get(patient.name, {})
        return {key: own.get(key) or reader(patient, key, how) for key, how in cohort.how.items()}

    return cohort.each("Opening", volumes)


def _candidates(
    cohort: Cohort, mask: str | None, volumes: Sequence[Mapping[str, Stored | Fetch]]
) -> list[Stored | None]:
    """Each patient's candidates for centres."""
    if mask is None:
        return [None] * len(volumes)

    def recipe(patient: Patient, own: Stored | Fetch) -> stored.Recipe:
        def find() -> np.ndarray:
            read = whole(own).__getitem__ if isinstance(own, Stored) else own
            return centres.candidates(read, patient.grid.shape, f"Patient {patient.name}: {mask!r}")

        identity = stored.identity(patient, mask, cohort.how[mask], 0)
        entry = stored.derived("centres-v2", patient, mask, identity, cohort.cache_dir)
        return stored.Recipe(entry, find)

    pairs = zip(cohort.people, volumes, strict=True)
    found = cohort.cached([{mask: recipe(patient, own[mask])} for patient, own in pairs])
    return [own[mask] for own in found]
