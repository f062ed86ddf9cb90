"""Dice and the 95% Hausdorff distance for each patient and class."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe import tables
from tfpipe.console import warn
from tfpipe.errors import DataError, UsageError, import_extra
from tfpipe.imaging import values
from tfpipe.storage.cache import PathLike
from tfpipe.volumes.cohort import for_all
from tfpipe.volumes.export import file_of
from tfpipe.volumes.manifest import Patients, read_patients
from tfpipe.volumes.patients import load, survey
from tfpipe.world import allowed_cores

COLUMNS = ("patient", "class", "dice", "hd95", "found", "true")
_MOST_CLASSES = 1024


def evaluate(
    found: PathLike | Mapping[str, PathLike],
    patients: Patients,
    *,
    key: str | None = None,
    out: PathLike | None = None,
) -> list[dict[str, Any]]:
    """Scores found masks against true ones. Returns a dict for each patient and class.

    Each dict has `patient`, `class`, `dice`, `hd95` (the 95% Hausdorff distance in millimetres),
    and the voxel counts `found` and `true`. As in MONAI, `dice` is NaN where the true mask lacks
    the class, and `hd95` is infinite where one mask lacks it and NaN where both do.

    - `found` is the folder that `segment` or `save_predictions` wrote, or the dict that they
      returned. Patients without a result are left out, with a warning.
    - `key` is the key of the true masks; by default, the first that is named like a mask.
    - `out` is a CSV file to write the rows to.

    It raises `DataError` if a patient's two masks lie on different grids, or no patient has a
    result.
    """
    files = read_patients(patients)
    keys = list(next(iter(files.values())))
    how = values.treatments(keys, masks=keys if len(keys) == 1 else None)
    if key is None and all(own.kind == "image" for own in how.values()):
        raise UsageError(
            f"Say which of {', '.join(keys)} holds the true masks, with key= or --key."
        )
    key = values.mask_key("key", key, how)
    if not isinstance(found, Mapping):
        found = {name: path for name in files if os.path.exists(path := file_of(found, name))}
    names = [name for name in files if name in found]
    if not names:
        raise DataError(f"No patient has a result, such as {file_of('', next(iter(files)))}.")
    if lacking := [name for name in files if name not in found]:
        warn(f"{len(lacking):,} of {len(files):,} patients, such as {lacking[0]}, have no result.")

    def compare(name: str) -> dict[int, tuple[float, ...]]:
        both = {"true": files[name][key], "found": (Path(found[name]),)}
        masks = dict.fromkeys(both, values.Treatment("mask"))
        patient = survey(name, both, masks, None)
        if any(patient.channels(own) > 1 for own in both):
            raise DataError(f"Patient {name}: each mask must have one channel of classes.")
        true, ours = (load(patient, own, masks[own])[..., 0] for own in both)
        if max(true.max(), ours.max()) > 2**16:
            raise DataError(f"Patient {name}: classes are numbered up to {2**16:,}.")
        return _by_class(ours, true, patient.grid.spacing, name)

    scores = for_all("Scoring", compare, names, min(len(allowed_cores()), 8))
    classes, absent = sorted(set().union(*scores)), (math.nan, math.nan, 0, 0)
    rows = [
        (name, number, *own.get(number, absent))
        for name, own in zip(names, scores, strict=True)
        for number in classes
    ]
    if out is not None:
        tables.write(out, [COLUMNS, *rows])
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def _by_class(
    found: np.ndarray, true: np.ndarray, spacing: np.ndarray, name: str
) -> dict[int, tuple[float, ...]]:
    ndimage = import_extra("scipy.ndimage", "volumes")
    scores: dict[int, tuple[float, ...]] = {}
    boxes = [dict(enumerate(ndimage.find_objects(mask), 1)) for mask in (found, true)]
    classes = sorted({number for own in boxes for number, box in own.items() if box})
    if len(classes) > _MOST_CLASSES:
        raise DataError(f"Patient {name} has over {_MOST_CLASSES:,} classes.")
    for number in classes:
        parts = zip(*filter(None, (own.get(number) for own in boxes)), strict=True)
        box = tuple(slice(min(p.start for p in own), max(p.stop for p in own)) for own in parts)
        a, b = found[box] == number, true[box] == number
        ours, theirs, both = (int(np.count_nonzero(mask)) for mask in (a, b, a & b))
        dice = 2 * both / (ours + theirs) if theirs else math.nan
        scores[number] = dice, _hd95(a, b, spacing) if ours and theirs else math.inf, ours, theirs
    return scores


def _hd95(a: np.ndarray, b: np.ndarray, spacing: np.ndarray) -> float:
    """The larger of the two 95th percentiles, of distances from one surface to the other."""
    erode = import_extra("scipy.ndimage", "volumes").binary_erosion
    tree = import_extra("scipy.spatial", "volumes").KDTree
    one, other = (np.argwhere(mask ^ erode(mask)) * spacing for mask in (a, b))
    pairs = (one, other), (other, one)
    return max(float(np.percentile(tree(to).query(start)[0], 95)) for start, to in pairs)


def summary(rows: Sequence[Mapping[str, Any]]) -> list[list[object]]:
    """For each class: the means over the patients with a finite figure, and how many missed it."""

    def mean(own: list[Mapping[str, Any]], name: str) -> float:
        known = [row[name] for row in own if math.isfinite(row[name])]
        return sum(known) / len(known) if known else math.nan

    lines: list[list[object]] = []
    for number in sorted({row["class"] for row in rows}):
        own = [row for row in rows if row["class"] == number]
        missed = sum(row["true"] > 0 and not row["found"] for row in own)
        invented = sum(row["found"] > 0 and not row["true"] for row in own)
        lines.append(
            [number, f"{mean(own, 'dice'):.4f}", f"{mean(own, 'hd95'):.2f}", missed, invented]
        )
    return lines
