"""`from_volumes` and `from_patches`: 2D slices and random 3D patches of scans."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from tfpipe.arguments import check_choice, check_int
from tfpipe.console import warn
from tfpipe.core.damage import skip_log_for
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.imaging import values
from tfpipe.imaging.geometry import AXES
from tfpipe.imaging.manifest import PatientsSource
from tfpipe.imaging.patients import Patient, box_reader
from tfpipe.imaging.volume import Fetch, triple
from tfpipe.plan import lanes
from tfpipe.plan.lanes import PATCHES_A_LANE, LanePlan
from tfpipe.storage import PathLike, identity
from tfpipe.volumes import cached, patches
from tfpipe.volumes.cached import CachedArray, CacheRecipe, read_whole, voxels_recipe
from tfpipe.volumes.cohort import Cohort, outliers
from tfpipe.volumes.gathering import CohortOptions, gather_cohort
from tfpipe.volumes.patches import DirectPatches, LoadedPatches, PatchSampling, PatchSource
from tfpipe.volumes.slice_choice import SliceChoice, chosen_slices, cropped_away
from tfpipe.volumes.slices import (
    CachedSlices,
    Hook,
    LoadedSlices,
    SliceLoader,
    SliceSource,
)


def from_volumes(
    patients: PatientsSource,
    slices: SliceChoice = None,
    cache_dir: PathLike | None = None,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    on_error: str = "raise",
    axis: str = "axial",
    size: int | tuple[int, int] | None = None,
    pad_value: float = 0.0,
    neighbours: int = 0,
    window: Any = None,
    normalize: Any = None,
    masks: Iterable[str] | None = None,
    soft_masks: Iterable[str] = (),
    nan: float | None = None,
    resample: bool = False,
    hook: Hook | None = None,
    patients_in_memory: int | None = None,
    workers: int | None = None,
    spacing: Any = None,
    label: str | None = None,
    classes: Sequence[Any] | None = None,
    layout: str | None = None,
    crop: str | None = None,
    ignore_label: int | None = None,
    regions: bool = True,
    slice_numbers: str = "ras",
) -> Pipeline:
    """Returns a pipeline of 2D slices of 3D scans.

    A batch has a field `(rows, X, Y, channels)` for each key, and the fields `patient` and `slice`.
    All scans are reoriented to RAS (right, anterior, superior), and slices are numbered in that
    orientation, after `crop` and `spacing`.

    - `patients` is `{"P1": {"image": path, "mask": path}}`, a manifest table, a `dataset.json`, or
      a folder in a known layout. A list of paths gives channels. `layout` names the folder's, as
      in `volumes.read_patients`.
    - `slices` chooses the examples: all slices, a list of numbers, a list for each patient, or a
      `volumes.Foreground`. With `slice_numbers="file"`, lists count as in the files.
    - `cache_dir` is a folder into which each scan is decoded once. The order is then a full
      shuffle, unless `patients_in_memory` or `hook` is given.
    - `axis` is "axial", "coronal" or "sagittal".
    - `size` pads each slice with `pad_value`, or crops it, about its centre.
    - `neighbours` adds that many slices on each side as channels of the images.
    - `window` is `(low, high)` or a name such as "lung". That range is scaled to 0 to 1.
    - `normalize` is "zscore", "nonzero" or "minmax", over each whole scan. "ct" clips and scales
      by the labelled voxels of all patients, and "nnunet" goes by a `dataset.json`'s channel names.
      It may also be `(mean, deviation)`, `(mean, deviation, low, high)`, a list with one for each
      channel, or the training pipeline or the `Path` of its run. It and `window` may be dicts by
      key.
    - `crop="nonzero"` first cuts each patient to the box in which any image isn't 0.
    - `ignore_label` marks voxels that nobody has labelled. By default it is the `dataset.json`'s,
      and False means none. Batches keep it, and `supervised` gives it the weight 0.
    - `regions=False` gives a mask's labels, where its `dataset.json` would give a channel for each
      region.
    - `masks` lists the keys that come out as int32; by default, those named like "mask" or "label".
      Without it, another key that looks like a mask raises `UsageError` if it would be blended.
      `soft_masks` lists the keys that are masks of fractions.
    - `nan` replaces NaN and infinity, which otherwise raise `DataError`.
    - `resample=True` moves a scan that lies on another grid onto the first image's grid.
    - `hook` changes a patient's `{key: (X, Y, Z, channels)}` each time that it is loaded. Its
      random generators are seeded for the patient and the epoch.
    - `patients_in_memory` is how many patients a batch mixes, over all ranks. As many again are
      loaded ahead. The default is an eighth of the global batch size, and at least 8.
    - `workers` is the number of reading threads; by default, one for each of this rank's cores.
    - `spacing` resamples to that voxel size in millimetres: one length, X, Y and Z with None for an
      axis that stays, or the patients' "median".
    - `label` names a column of the manifest, which becomes a field. `classes` lists that column's
      values in the order of their numbers; by default they are sorted.

    It raises one `DataError` that lists all patients whose headers can't be used, and `UsageError`
    for a wrong option.
    """
    check_choice("axis", axis, list(AXES))
    check_choice("slice_numbers", slice_numbers, ("ras", "file"))
    check_int("global_batch_size", global_batch_size)
    skip_log = skip_log_for(on_error)
    check_int("neighbours", neighbours, 0)
    lane_count = lanes.lane_count(patients_in_memory, global_batch_size)

    options = CohortOptions(
        layout=layout,
        crop=crop,
        ignore_label=ignore_label,
        regions=regions,
        masks=masks,
        soft_masks=soft_masks,
        window=window,
        normalize=normalize,
        nan=nan,
        resample=resample,
        spacing=spacing,
        label=label,
        classes=classes,
        world=world,
        workers=workers,
        cache_dir=cache_dir,
        skips_damage=bool(skip_log),
    )
    cohort = gather_cohort(patients, options)

    numbers = chosen_slices(slices, cohort, AXES[axis], in_files=slice_numbers == "file")
    with_slices = [patient for patient, chosen in enumerate(numbers) if len(chosen)]
    if not with_slices:
        raise DataError("No patient has a slice that `slices` selects. Check it, and the masks.")
    cohort = cohort.only(with_slices)
    numbers = [numbers[patient] for patient in with_slices]
    shape = _common_size(cohort.patients, AXES[axis], size)

    owner = np.repeat(np.arange(len(numbers)), list(map(len, numbers)))
    plan = LanePlan(len(owner), global_batch_size, seed, shuffle, remainder, lane_count, owner)
    slicing = _Slicing(numbers, axis, shape, pad_value, neighbours, hook)
    source = _slice_source(cohort, slicing, plan)
    in_lanes = patients_in_memory is not None or isinstance(source, LoadedSlices)
    return Pipeline(
        plan if in_lanes else plan.without_lanes(), cohort.world, source, skip_log=skip_log
    )


@dataclass(frozen=True)
class _Slicing:
    """Which slices of each patient are examples, and how they appear in a batch."""

    numbers: list[np.ndarray]
    axis: str
    shape: tuple[int, ...]
    pad_value: float
    neighbours: int
    hook: Hook | None


def _slice_source(cohort: Cohort, slicing: _Slicing, plan: LanePlan) -> SliceSource:
    axis = AXES[slicing.axis]
    kinds = cohort.kinds()
    stacks = _cached_stacks(cohort, axis)
    _warn_of_cropping(cohort, slicing.numbers, axis, slicing.shape)
    loader = SliceLoader(cohort, axis, stacks, slicing.hook, plan.seed, plan.shuffle)
    formats = loader.formats(kinds, slicing.neighbours, slicing.pad_value)

    examples = cohort, slicing.numbers, axis, slicing.shape, formats
    source: SliceSource
    if stacks and not slicing.hook:
        source = CachedSlices(stacks, plan.global_batch_size // cohort.world.size, *examples)
    else:
        source = LoadedSlices(partial(loader.load, formats), plan, *examples)
    source.background = not loader.draws
    source.note_preparation(
        slicing.shape,
        slicing.pad_value,
        axis=slicing.axis,
        neighbours=int(slicing.neighbours),
        hook=bool(slicing.hook),
    )

    treatments = [treatment.settings() for treatment in cohort.treatments.values()]
    settings = [slicing.axis, slicing.shape, slicing.pad_value, slicing.neighbours, treatments]
    contents = [
        [patient.name, numbers.tolist(), cohort.content_samples(patient)]
        for patient, numbers in zip(cohort.patients, slicing.numbers, strict=True)
    ]
    source.identity = identity.digest([settings, contents, *cohort.extras()])
    return source


def _cached_stacks(cohort: Cohort, axis: int) -> list[dict[str, CachedArray]]:
    """Each patient's slices in the cache. Empty if there is no `cache_dir`."""
    cache_dir = cohort.cache_dir
    if not cache_dir:
        return []
    treatments = cohort.treatments.items()
    recipes = [
        {
            key: voxels_recipe(patient, key, treatment, axis, cache_dir)
            for key, treatment in treatments
        }
        for patient in cohort.patients
    ]
    return cohort.cached(recipes)


def _warn_of_cropping(
    cohort: Cohort, numbers: list[np.ndarray], axis: int, size: tuple[int, ...]
) -> None:
    for key, treatment in cohort.treatments.items():
        larger = [
            n for n, p in enumerate(cohort.patients) if any(np.greater(p.slice_shape(axis), size))
        ]
        if treatment.kind == "image" or not larger:
            continue
        counts = cropped_away(cohort.only(larger), key, axis, size)
        lost = [
            int(of_slices[numbers[n]].sum()) for n, of_slices in zip(larger, counts, strict=True)
        ]
        if any(lost):
            warn(
                f"size={size} crops {sum(lost):,} labelled voxels of {key!r} away, in "
                f"{np.count_nonzero(lost):,} patient(s); most in "
                f"{cohort.patients[larger[np.argmax(lost)]].name}. Use a larger size."
            )


def _common_size(patients: list[Patient], axis: int, size: Any) -> tuple[int, ...]:
    if size is not None:
        sides = tuple(size) if isinstance(size, Sequence) else (size, size)
        if len(sides) != 2:
            raise UsageError(f"size is one number or two, not {size!r}.")
        for side in sides:
            check_int("size", side)
        return tuple(map(int, sides))
    others = outliers(patients, lambda patient: patient.slice_shape(axis))
    if others:
        largest = tuple(np.max([p.slice_shape(axis) for p in patients], axis=0).tolist())
        raise DataError(
            f"The slices differ in shape. Pad or crop them with size=; size={largest} loses "
            f"nothing.{indented_lines(others, 10)}"
        )
    return patients[0].slice_shape(axis)


def from_patches(
    patients: PatientsSource,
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
    on_error: str = "raise",
    spacing: Any = None,
    pad_value: float = 0.0,
    window: Any = None,
    normalize: Any = None,
    masks: Iterable[str] | None = None,
    soft_masks: Iterable[str] = (),
    nan: float | None = None,
    resample: bool = False,
    label: str | None = None,
    classes: Sequence[Any] | None = None,
    patients_in_memory: int | None = None,
    workers: int | None = None,
    layout: str | None = None,
    crop: str | None = None,
    ignore_label: int | None = None,
    regions: bool = True,
) -> Pipeline:
    """Returns a pipeline of random 3D patches of scans.

    A batch has a field `(rows, X, Y, Z, channels)` for each key, and the fields `patient` and
    `corner`. `corner` is a patch's first voxel, in the scan as reoriented to RAS and resampled to
    `spacing`, before any transform moves it.

    - `size` is one side, or X, Y and Z. A smaller scan is padded at its end with `pad_value`.
    - `per_patient` is the number of patches from each patient in an epoch. They lie in new places
      in each epoch, unless `shuffle` is false.
    - `foreground` is the share of patches that are centred on a labelled voxel, as far as the
      scan's edges allow. Each of the scan's classes is picked equally often. With an
      `ignore_label`, the other patches are centred on any voxel that doesn't have it.
    - `foreground_key` is the key of the mask with those labels; by default, the first mask.
    - `patients_in_memory` is by default half the global batch size, and at least 8.

    The other options and the errors are those of `from_volumes`.
    """
    check_int("global_batch_size", global_batch_size)
    skip_log = skip_log_for(on_error)
    check_int("per_patient", per_patient)
    sides = triple("size", size, order="X, Y and Z")
    lane_count = lanes.lane_count(patients_in_memory, global_batch_size, PATCHES_A_LANE)
    if not (isinstance(foreground, Real) and 0 <= foreground <= 1):
        raise UsageError(f"foreground is a share from 0 to 1, not {foreground!r}.")

    options = CohortOptions(
        layout=layout,
        crop=crop,
        ignore_label=ignore_label,
        regions=regions,
        masks=masks,
        soft_masks=soft_masks,
        window=window,
        normalize=normalize,
        nan=nan,
        resample=resample,
        spacing=spacing,
        label=label,
        classes=classes,
        world=world,
        workers=workers,
        cache_dir=cache_dir,
        skips_damage=bool(skip_log),
    )
    cohort = gather_cohort(patients, options)
    mask = next((key for key, t in cohort.treatments.items() if t.ignore is not None), None)
    if foreground:
        mask = values.mask_key("foreground", foreground_key, cohort.treatments)
    sampling = PatchSampling(sides, int(per_patient), float(foreground), mask, float(pad_value))

    owner = np.repeat(np.arange(len(cohort.patients)), per_patient)
    plan = LanePlan(len(owner), global_batch_size, seed, shuffle, remainder, lane_count, owner)
    if patients_in_memory is None:
        plan = dataclasses.replace(plan, earlier_lanes=lanes.lane_count(None, global_batch_size))
    source: PatchSource
    if cache_dir or all(
        patient.in_parts(key) for patient in cohort.patients for key in cohort.treatments
    ):
        volumes = _volumes(cohort)
        source = DirectPatches(cohort, sampling, volumes, _candidates(cohort, mask, volumes))
    else:
        source = LoadedPatches(cohort, sampling, plan)

    settings = [dataclasses.asdict(sampling), *(t.settings() for t in cohort.treatments.values())]
    contents = [[patient.name, cohort.content_samples(patient)] for patient in cohort.patients]
    source.identity = identity.digest([settings, contents, cohort.extras()])
    in_lanes = patients_in_memory is not None or isinstance(source, LoadedPatches)
    return Pipeline(
        plan if in_lanes else plan.without_lanes(),
        cohort.world,
        source,
        draws_places=True,
        skip_log=skip_log,
    )


def _volumes(cohort: Cohort) -> list[dict[str, CachedArray | Fetch]]:
    """For each patient and key, where its boxes are read from."""
    cache_dir = cohort.cache_dir

    def recipes(patient: Patient) -> dict[str, CacheRecipe]:
        return {
            key: voxels_recipe(patient, key, treatment, 0, cache_dir)
            for key, treatment in cohort.treatments.items()
            if cache_dir
            and not (patient.in_parts(key) and any(s.large for s in patient.scans[key]))
        }

    if cache_dir:
        kept = cohort.cached(list(map(recipes, cohort.patients)))
    else:
        kept = []
    by_name = {patient.name: arrays for patient, arrays in zip(cohort.patients, kept, strict=False)}

    def volumes(patient: Patient) -> dict[str, CachedArray | Fetch]:
        arrays = by_name.get(patient.name, {})
        return {
            key: arrays.get(key) or box_reader(patient, key, treatment)
            for key, treatment in cohort.treatments.items()
        }

    return cohort.each("Opening", volumes)


def _candidates(
    cohort: Cohort, mask: str | None, volumes: Sequence[Mapping[str, CachedArray | Fetch]]
) -> list[CachedArray | None]:
    """Each patient's candidates for centres."""
    if mask is None:
        return [None] * len(volumes)

    def recipe(patient: Patient, voxels: CachedArray | Fetch) -> cached.CacheRecipe:
        def find() -> np.ndarray:
            read = read_whole(voxels).__getitem__ if isinstance(voxels, CachedArray) else voxels
            return patches.centre_candidates(read, patient, mask, cohort.treatments[mask].ignore)

        identity = cached.voxels_identity(patient, mask, cohort.treatments[mask], 0)
        entry = cached.derived_entry("centres-v2", patient, mask, identity, cohort.cache_dir)
        return cached.CacheRecipe(entry, find, stand_in=(0, 1))

    pairs = zip(cohort.patients, volumes, strict=True)
    candidates = cohort.cached([{mask: recipe(patient, voxels[mask])} for patient, voxels in pairs])
    return [voxels[mask] for voxels in candidates]
