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
from tfpipe.plan import Plan
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.volumes import centres, lanes, stored
from tfpipe.volumes.cohort import Cohort, gather, marks
from tfpipe.volumes.manifest import Patients
from tfpipe.volumes.patches import DirectPatches, LoadedPatches, PatchSource, Sampling
from tfpipe.volumes.patients import Patient, reader
from tfpipe.volumes.stored import Stored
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
    """Batches of a field `(rows, X, Y, Z, channels)` for each key, `patient` and `corner`.

    An epoch has `per_patient` patches of each patient, in new places each time. `corner` is a
    patch's first voxel, in the scan as turned to RAS and resampled to `spacing`. The options that
    aren't listed here are those of `from_volumes`.

    Args:
        size: One side, or X, Y and Z. A smaller scan is padded at its end with `pad_value`.
        foreground: The share of patches that are centred on a labelled voxel, as far as the scan's
            faces allow. Each class that the scan has is as likely as another.
        foreground_key: The mask that has those labels. The default is the first.
    """
    check_int("global_batch_size", global_batch_size)
    check_int("per_patient", per_patient)
    sides, count = (
        triple("size", size, order="X, Y and Z"),
        lanes.count(patients_in_memory, global_batch_size),
    )
    if not (isinstance(foreground, Real) and 0 <= foreground <= 1):
        raise UsageError(f"foreground is a share from 0 to 1, not {foreground!r}.")

    def treatments(keys: list[str]) -> dict[str, values.Treatment]:
        return values.treatments(keys, masks, soft_masks, window, normalize, nan)

    cohort = gather(patients, treatments, resample, spacing, label, classes, world, workers)
    mask = values.mask_key("foreground", foreground_key, cohort.how) if foreground else None
    sampling = Sampling(sides, int(per_patient), float(foreground), mask, float(pad_value))

    owner = np.repeat(np.arange(len(cohort.people)), per_patient)
    common = len(owner), global_batch_size, seed, shuffle, remainder
    plan: Plan = (in_lanes := lanes.LanePlan(*common, count, owner))
    source: PatchSource
    if cache_dir or all(patient.in_parts(key) for patient in cohort.people for key in cohort.how):
        ready = cohort.each("Caching", lambda patient: _ready(patient, cohort, mask, cache_dir))
        source = DirectPatches(cohort, sampling, *zip(*ready, strict=True))
        plan = Plan(*common) if patients_in_memory is None else in_lanes
    else:
        source = LoadedPatches(cohort, sampling, in_lanes)

    settings = [dataclasses.asdict(each) for each in (sampling, *cohort.how.values())]
    people = [[patient.name, marks(patient)] for patient in cohort.people]
    source.identity = cache.digest([settings, people, cohort.extras()])
    return Pipeline(plan, cohort.world, source)


def _ready(
    patient: Patient, cohort: Cohort, mask: str | None, cache_dir: PathLike | None
) -> tuple[dict[str, Stored | Fetch], Stored | None]:
    """Where each key's boxes are read from, and the candidates for centres."""
    volumes: dict[str, Stored | Fetch] = {}
    for key, how in cohort.how.items():
        too_large = patient.in_parts(key) and any(scan.large for scan in patient.scans[key])
        if cache_dir and not too_large:
            volumes[key] = stored.store(patient, key, how, 0, cache_dir)
        else:
            volumes[key] = reader(patient, key, how)
    if mask is None:
        return volumes, None

    def find() -> np.ndarray:
        read = own.whole().__getitem__ if isinstance(own := volumes[mask], Stored) else own
        return centres.candidates(read, patient.grid.shape, f"Patient {patient.name}: {mask!r}")

    identity = stored.identity(patient, mask, cohort.how[mask], 0)
    return volumes, stored.kept("centres-v1", identity, find, cache_dir)
