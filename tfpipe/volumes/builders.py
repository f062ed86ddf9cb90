"""`from_volumes` and `from_patches`: 2D slices and random 3D patches of scans."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from tfpipe.arguments import check_choice, check_int
from tfpipe.console import warn
from tfpipe.core.blocks import Arrays
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError, indented_lines
from tfpipe.imaging import values
from tfpipe.imaging.geometry import AXES
from tfpipe.imaging.manifest import Patients
from tfpipe.imaging.patients import Patient, box_reader, load
from tfpipe.imaging.volume import Fetch, triple
from tfpipe.plan import lanes
from tfpipe.plan.lanes import PATCHES_A_LANE
from tfpipe.plan.randomness import AUGMENT, random_bits
from tfpipe.storage import PathLike, identity
from tfpipe.volumes import cached, patches, slices
from tfpipe.volumes.cached import CachedArray, CacheRecipe, read_whole, voxels_recipe
from tfpipe.volumes.cohort import Cohort, gather_cohort, outliers
from tfpipe.volumes.patches import DirectPatches, LoadedPatches, PatchSampling, PatchSource
from tfpipe.volumes.slices import (
    CachedSlices,
    Hook,
    HookRunner,
    LoadedSlices,
    SliceFormat,
    SliceSource,
    Stacks,
    chosen_slices,
)


def from_volumes(
    patients: Patients,
    slices: slices.SliceChoice = None,
    cache_dir: PathLike | None = None,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    axis: str = "axial",
    size: int | tuple[int, int] | None = None,
    pad_value: float = 0.0,
    neighbours: int = 0,
    window: Any = None,
    normalize: str | Mapping[str, str] | None = None,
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
) -> Pipeline:
    """Returns a pipeline of 2D slices of 3D scans.

    A batch has a field `(rows, X, Y, channels)` for each key, and the fields `patient` and `slice`.
    All scans are reoriented to RAS (right, anterior, superior), and slices are numbered in that
    orientation, after `spacing`.

    - `patients` is `{"P1": {"image": path, "mask": path}}`, a manifest table, a `dataset.json`, or
      a folder in a known layout. A list of paths gives channels.
    - `slices` chooses the examples: all slices, a list of numbers, a list for each patient, or a
      `volumes.Foreground`.
    - `cache_dir` is a folder into which each scan is decoded once. The order is then a full
      shuffle, unless `patients_in_memory` or `hook` is given.
    - `axis` is "axial", "coronal" or "sagittal".
    - `size` pads each slice with `pad_value`, or crops it, about its centre.
    - `neighbours` adds that many slices on each side as channels of the images.
    - `window` is `(low, high)` or a name such as "lung". That range is scaled to 0 to 1.
    - `normalize` is "zscore", "nonzero" or "minmax", over each whole scan. It and `window` may be
      dicts by key.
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
    check_int("global_batch_size", global_batch_size)
    check_int("neighbours", neighbours, 0)
    along, count = AXES[axis], lanes.lane_count(patients_in_memory, global_batch_size)

    cohort = gather_cohort(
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
    how, keys = cohort.how, list(cohort.how)
    numbers = chosen_slices(slices, cohort, along)
    chosen = [number for number, own in enumerate(numbers) if len(own)]
    if not chosen:
        raise DataError("No patient has a slice that `slices` selects. Check it, and the masks.")
    cohort, numbers = cohort.only(chosen), [numbers[number] for number in chosen]
    people, kinds = cohort.people, cohort.kinds()
    shape = _common_size(people, along, size)

    cached = None
    if cache_dir:
        cached = cohort.cached(
            [{k: voxels_recipe(p, k, how[k], along, cache_dir) for k in keys} for p in people]
        )
    _warn_of_cropping(cohort, numbers, along, shape)

    def whole(number: int) -> Arrays:
        if cached:
            return {key: read_whole(stack) for key, stack in cached[number].items()}
        return {key: load(people[number], key, how[key], along) for key in keys}

    hooked = HookRunner(hook, along) if hook else None
    if hooked:
        sample = hooked.first(people[0], whole(0))
        kinds = {key: (stack.shape[3], stack.dtype) for key, stack in sample.items()}
    planes = {}
    for key, (channels, dtype) in kinds.items():
        is_image = how[key].kind == "image" if key in how else dtype.kind == "f"
        planes[key] = SliceFormat(channels, dtype, neighbours * is_image, pad_value * is_image)

    def visit(number: int, wanted: Arrays, epoch: int) -> Callable[[], Stacks]:
        patient = people[number]
        if not hooked:
            some = {k: load(patient, k, how[k], along, slices) for k, slices in wanted.items()}
            return partial(_by_number, wanted, some)
        bits = int(random_bits(np.array([number]), AUGMENT, seed, epoch if shuffle else 0)[0])
        result = hooked.start(patient, whole(number), planes, wanted, bits)
        return lambda: _by_number(wanted, result())

    owner = np.repeat(np.arange(len(people)), list(map(len, numbers)))
    plan = lanes.LanePlan(len(owner), global_batch_size, seed, shuffle, remainder, count, owner)
    source: SliceSource
    if cached and not hook:
        rows = global_batch_size // cohort.world.size
        source = CachedSlices(cached, rows, cohort, numbers, along, shape, planes)
    else:
        source = LoadedSlices(visit, plan, cohort, numbers, along, shape, planes)
    source.background = not (hooked and hooked.draws)

    source.note_preparation(
        shape, pad_value, axis=axis, neighbours=int(neighbours), hook=bool(hook)
    )
    settings = [axis, shape, pad_value, neighbours, [dataclasses.asdict(h) for h in how.values()]]
    each = [
        [p.name, own.tolist(), cohort.content_samples(p)]
        for p, own in zip(people, numbers, strict=True)
    ]
    source.identity = identity.digest([settings, each, *cohort.extras()])
    in_lanes = patients_in_memory is not None or isinstance(source, LoadedSlices)
    return Pipeline(plan if in_lanes else plan.without_lanes(), cohort.world, source)


def _by_number(numbers: Arrays, slices: Arrays) -> Stacks:
    return {key: dict(zip(numbers[key].tolist(), slices[key], strict=True)) for key in numbers}


def _warn_of_cropping(
    cohort: Cohort, numbers: list[np.ndarray], axis: int, size: tuple[int, ...]
) -> None:
    for key, how in cohort.how.items():
        larger = [
            n for n, p in enumerate(cohort.people) if any(np.greater(p.slice_shape(axis), size))
        ]
        if how.kind == "image" or not larger:
            continue
        counts = slices.cropped_away(cohort.only(larger), key, axis, size)
        lost = [int(own[numbers[n]].sum()) for n, own in zip(larger, counts, strict=True)]
        if any(lost):
            warn(
                f"size={size} crops {sum(lost):,} labelled voxels of {key!r} away, in "
                f"{np.count_nonzero(lost):,} patient(s); most in "
                f"{cohort.people[larger[np.argmax(lost)]].name}. Use a larger size."
            )


def _common_size(people: list[Patient], axis: int, size: Any) -> tuple[int, ...]:
    if size is not None:
        sides = tuple(size) if isinstance(size, Sequence) else (size, size)
        if len(sides) != 2:
            raise UsageError(f"size is one number or two, not {size!r}.")
        for side in sides:
            check_int("size", side)
        return tuple(map(int, sides))
    if others := outliers(people, lambda patient: patient.slice_shape(axis)):
        largest = tuple(np.max([p.slice_shape(axis) for p in people], axis=0).tolist())
        raise DataError(
            f"The slices differ in shape. Pad or crop them with size=; size={largest} loses "
            f"nothing.{indented_lines(others, 10)}"
        )
    return people[0].slice_shape(axis)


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
    count = lanes.lane_count(patients_in_memory, global_batch_size, PATCHES_A_LANE)
    if not (isinstance(foreground, Real) and 0 <= foreground <= 1):
        raise UsageError(f"foreground is a share from 0 to 1, not {foreground!r}.")

    cohort = gather_cohort(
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
    sampling = PatchSampling(sides, int(per_patient), float(foreground), mask, float(pad_value))

    owner = np.repeat(np.arange(len(cohort.people)), per_patient)
    plan = lanes.LanePlan(len(owner), global_batch_size, seed, shuffle, remainder, count, owner)
    if patients_in_memory is None:
        plan = dataclasses.replace(plan, earlier_lanes=lanes.lane_count(None, global_batch_size))
    source: PatchSource
    if cache_dir or all(patient.in_parts(key) for patient in cohort.people for key in cohort.how):
        volumes = _volumes(cohort)
        source = DirectPatches(cohort, sampling, volumes, _candidates(cohort, mask, volumes))
    else:
        source = LoadedPatches(cohort, sampling, plan)

    settings = [dataclasses.asdict(each) for each in (sampling, *cohort.how.values())]
    people = [[patient.name, cohort.content_samples(patient)] for patient in cohort.people]
    source.identity = identity.digest([settings, people, cohort.extras()])
    in_lanes = patients_in_memory is not None or isinstance(source, LoadedPatches)
    return Pipeline(
        plan if in_lanes else plan.without_lanes(), cohort.world, source, draws_places=True
    )


def _volumes(cohort: Cohort) -> list[dict[str, CachedArray | Fetch]]:
    """For each patient and key, where its boxes are read from."""
    cache_dir = cohort.cache_dir

    def recipes(patient: Patient) -> dict[str, CacheRecipe]:
        return {
            key: voxels_recipe(patient, key, how, 0, cache_dir)
            for key, how in cohort.how.items()
            if cache_dir
            and not (patient.in_parts(key) and any(s.large for s in patient.scans[key]))
        }

    kept = cohort.cached(list(map(recipes, cohort.people))) if cache_dir else []
    cached = {patient.name: own for patient, own in zip(cohort.people, kept, strict=False)}

    def volumes(patient: Patient) -> dict[str, CachedArray | Fetch]:
        own = cached.get(patient.name, {})
        return {
            key: own.get(key) or box_reader(patient, key, how) for key, how in cohort.how.items()
        }

    return cohort.each("Opening", volumes)


def _candidates(
    cohort: Cohort, mask: str | None, volumes: Sequence[Mapping[str, CachedArray | Fetch]]
) -> list[CachedArray | None]:
    """Each patient's candidates for centres."""
    if mask is None:
        return [None] * len(volumes)

    def recipe(patient: Patient, own: CachedArray | Fetch) -> cached.CacheRecipe:
        def find() -> np.ndarray:
            read = read_whole(own).__getitem__ if isinstance(own, CachedArray) else own
            return patches.centre_candidates(
                read, patient.grid.shape, f"Patient {patient.name}: {mask!r}"
            )

        identity = cached.voxels_identity(patient, mask, cohort.how[mask], 0)
        entry = cached.derived_entry("centres-v2", patient, mask, identity, cohort.cache_dir)
        return cached.CacheRecipe(entry, find)

    pairs = zip(cohort.people, volumes, strict=True)
    found = cohort.cached([{mask: recipe(patient, own[mask])} for patient, own in pairs])
    return [own[mask] for own in found]
