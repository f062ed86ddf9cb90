"""`from_volumes`: shuffled 2D slices of 3D scans."""

import dataclasses
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tfpipe.blocks import Arrays
from tfpipe.errors import DataError, UsageError, check_choice, check_int, listing
from tfpipe.imaging import values
from tfpipe.imaging.geometry import AXES
from tfpipe.parallel import staggered
from tfpipe.pipeline import Pipeline
from tfpipe.plan import Plan
from tfpipe.source import check_fields
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.volumes import selection, stored
from tfpipe.volumes.lanes import LanePlan
from tfpipe.volumes.manifest import Patients, read_manifest
from tfpipe.volumes.patients import Patient, for_all, load, survey
from tfpipe.volumes.slices import CachedSlices, LoadedSlices, Plane, SliceSource, Stacks
from tfpipe.world import World, current_world, own_cores

Hook = Callable[[Arrays], Mapping[str, np.ndarray]]


def from_volumes(
    patients: Patients,
    slices: selection.Slices = None,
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
) -> Pipeline:
    """Batches of a field `(rows, X, Y, channels)` for each key, `patient` and `slice`.

    All scans are turned to RAS, and slices are numbered in that orientation.

    Args:
        patients: `{"P1": {"image": path, "mask": path}}`, a manifest table or a `dataset.json`.
            A list of paths gives channels.
        slices: All, a list, a list for each patient, or a `volumes.Foreground`.
        cache_dir: Decode each scan once, into this folder. The order is then a full permutation.
        size: Pad with `pad_value`, or crop, about the centre.
        neighbours: Slices on each side that become channels of the images.
        window: `(low, high)`, or a name such as "lung", scaled to 0 to 1. Or a dict by key.
        normalize: "zscore", "nonzero" or "minmax", for each scan. Or a dict by key.
        masks: The keys that come out as int32. By default, those named like "mask" or "label".
        soft_masks: The keys that are masks of fractions.
        nan: The value for NaNs, which are otherwise an error.
        resample: Move a scan that lies on another grid onto the first image's.
        hook: Changes a patient's `{key: (X, Y, Z, channels)}`, each time that it is loaded.
        patients_in_memory: How many a batch mixes, over all ranks; as many again are loaded ahead.
            The default is an eighth of the global batch, and at least 8.
        workers: Threads that read. The default is one for each of this rank's cores.
    """
    world = world or current_world()
    workers = own_cores(world) if workers is None else workers
    check_choice("axis", axis, list(AXES))
    check_int("global_batch_size", global_batch_size)
    check_int("neighbours", neighbours, 0)
    check_int("workers", workers)
    lanes = max(8, global_batch_size // 8) if patients_in_memory is None else patients_in_memory
    check_int("patients_in_memory", lanes)
    (files, table), along = read_manifest(patients), AXES[axis]
    keys = list(next(iter(files.values())))
    how = values.treatments(keys, masks, soft_masks, window, normalize, nan)
    choose = selection.chooser(slices, how, along, cache_dir)

    def examine(name: str) -> tuple[Patient, np.ndarray]:
        patient = survey(name, files[name], how, resample)
        return patient, choose(patient)

    def spread(title: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return staggered(lambda some: for_all(title, function, some, workers), items, world)

    chosen = [pair for pair in spread("Checking", examine, list(files)) if len(pair[1])]
    if not chosen:
        raise DataError("No patient has a slice that `slices` selects. Check it, and the masks.")
    people, numbers = [p for p, _ in chosen], [n for _, n in chosen]
    counts = list(map(len, numbers))
    shape = _common_size(people, along, size, keys)

    def keep(patient: Patient) -> Stacks:
        assert cache_dir
        return {key: stored.store(patient, key, how[key], along, cache_dir) for key in keys}

    cached = spread("Caching", keep, people) if cache_dir else None

    def whole(number: int) -> Arrays:
        if cached:
            return {key: stack.whole() for key, stack in cached[number].items()}
        return {key: load(people[number], key, how[key], along) for key in keys}

    kinds = {
        k: (people[0].channels(k), np.dtype("i4" if how[k].kind == "mask" else "f4")) for k in keys
    }
    if hook:
        sample = _hooked(hook, people[0], whole(0), along, None)
        kinds = {key: (stack.shape[3], stack.dtype) for key, stack in sample.items()}
    check_fields(kinds, "`patients`", also=("patient", "slice"))
    planes = {}
    for key, (channels, dtype) in kinds.items():
        is_image = how[key].kind == "image" if key in how else dtype.kind == "f"
        planes[key] = Plane(channels, dtype, neighbours * is_image, pad_value * is_image)
    owner = np.repeat(np.arange(len(people)), counts)
    row = {name: number for number, name in enumerate(files)}
    table = {name: [cells[row[p.name]] for p in people] for name, cells in table.items()}
    examples = people, owner, np.concatenate(numbers), along, shape, planes, table, workers

    def visit(number: int, wanted: Arrays) -> Stacks:
        patient = people[number]
        if hook:
            stacks = _hooked(hook, patient, whole(number), along, planes)
            some = {key: stacks[key][slices] for key, slices in wanted.items()}
        else:
            some = {k: load(patient, k, how[k], along, slices) for k, slices in wanted.items()}
        return {key: dict(zip(wanted[key].tolist(), some[key], strict=True)) for key in wanted}

    common = len(owner), global_batch_size, seed, shuffle, remainder
    plan: Plan = (in_lanes := LanePlan(*common, lanes, owner))
    source: SliceSource
    if cached and not hook:
        source = CachedSlices(*examples, cached)
        plan = Plan(*common) if patients_in_memory is None else in_lanes
    else:
        depth = max(workers, -(-lanes // world.size))
        source = LoadedSlices(*examples, visit, in_lanes.turns, depth)

    settings = [axis, shape, pad_value, neighbours, [dataclasses.asdict(h) for h in how.values()]]
    source.identity = cache.digest([settings, [[p.name, n.tolist(), _ends(p)] for p, n in chosen]])
    return Pipeline(plan, world, source)


def _common_size(people: list[Patient], axis: int, size: Any, keys: list[str]) -> tuple[int, ...]:
    def unusual(value: Callable[[Patient], object]) -> list[str]:
        usual = Counter(map(value, people)).most_common(1)[0][0]
        return [f"{p.name} has {value(p)}, not {usual}" for p in people if value(p) != usual]

    for key in keys:
        if others := unusual(partial(Patient.channels, key=key)):
            raise DataError(f"{key!r} must have as many channels in all patients.{listing(others)}")
    if size is not None:
        sides = tuple(size) if isinstance(size, Sequence) else (size, size)
        if len(sides) != 2:
            raise UsageError(f"size is one number or two, not {size!r}.")
        for side in sides:
            check_int("size", side)
        return tuple(map(int, sides))
    if others := unusual(lambda patient: patient.slice_shape(axis)):
        largest = tuple(np.max([p.slice_shape(axis) for p in people], axis=0).tolist())
        raise DataError(
            f"The slices differ in shape. Pad or crop them with size=; size={largest} loses "
            f"nothing.{listing(others, 10)}"
        )
    return people[0].slice_shape(axis)


def _hooked(
    hook: Hook, patient: Patient, stacks: Arrays, axis: int, planes: dict[str, Plane] | None
) -> Arrays:
    volumes = {key: np.moveaxis(stack, 0, axis) for key, stack in stacks.items()}
    volumes = {k: v if v.dtype.kind == "f" else v.astype(np.int32) for k, v in volumes.items()}
    try:
        result = hook(volumes)
    except Exception as error:
        raise DataError(f"The hook failed on patient {patient.name}: {error!r}") from error
    if not isinstance(result, Mapping) or (planes and result.keys() != planes.keys()):
        raise DataError(
            f"The hook must return a dict with the same keys for patient {patient.name}."
        )
    stacks = {}
    for key, volume in result.items():
        volume = np.asarray(volume)
        volume = volume.astype(np.float32 if volume.dtype.kind == "f" else np.int32, copy=False)
        volume = volume[..., None] if volume.ndim == 3 else volume
        like = planes[key] if planes else Plane(volume.shape[-1], volume.dtype, 0, 0)
        if (volume.shape, volume.dtype) != ((*patient.grid.shape, like.channels), like.dtype):
            raise DataError(
                f"The hook gave patient {patient.name} a {key!r} of {volume.dtype} {volume.shape}. "
                f"It must be {like.dtype} {(*patient.grid.shape, like.channels)}."
            )
        stacks[key] = np.moveaxis(volume, axis, 0)
    return stacks


def _ends(patient: Patient) -> list[object]:
    """A sample of the files' contents, wherever they are stored. gzip's checksum is at the end."""
    marks: list[object] = []
    for scan in (scan for scans in patient.scans.values() for scan in scans):
        with open(scan.header.parts[0], "rb") as file:
            size = file.seek(0, os.SEEK_END)
            middle, end = (
                os.pread(file.fileno(), 4096, at) for at in (size // 2, max(size - 4096, 0))
            )
        marks.append([size, zlib.crc32(middle + end)])
    return marks
