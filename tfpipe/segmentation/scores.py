"""Dice and the 95% Hausdorff distance for each patient and class."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe import tables
from tfpipe.arguments import check_int
from tfpipe.chunks import scoring
from tfpipe.chunks.scoring import ClassName, Score
from tfpipe.console import warn
from tfpipe.distributed.world import allowed_cores
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging import dataset_json, values
from tfpipe.imaging.dataset_json import Description
from tfpipe.imaging.manifest import PatientsSource, all_paths, description_of, read_patients
from tfpipe.imaging.patients import file_of, for_each_patient, load, survey
from tfpipe.segmentation import masks
from tfpipe.storage import PathLike, folders, handles, writing

COLUMNS = ("patient", "class", "dice", "hd95", "found", "true", "precision", "recall")


def evaluate(
    found: PathLike | Mapping[str, PathLike],
    patients: PatientsSource,
    *,
    key: str | None = None,
    out: PathLike | None = None,
    mixed: bool = False,
    overwrite: bool = False,
    ignore_label: int | None = None,
    layout: str | None = None,
) -> list[dict[str, Any]]:
    """Scores found masks against true ones. Returns a dict for each patient and class.

    Each dict has `patient`, `class`, `dice`, `hd95` (the 95% Hausdorff distance in millimetres),
    the voxel counts `found` and `true`, `precision` and `recall`. As in MONAI, `dice` is NaN where
    the true mask lacks the class, and `hd95` is infinite where one mask lacks it and NaN where both
    do.

    - `found` is the folder that `segment` or `save_predictions` wrote, or the dict that they
      returned. Patients without a result are left out, with a warning.
    - `key` is the key of the true masks; by default, the first that is named like a mask.
    - `out` is a CSV file to write the rows to. It replaces a file that holds no earlier scores only
      with `overwrite`.
    - `mixed` accepts a folder whose masks come from different models or settings.
    - `ignore_label` marks true voxels that no score counts. By default it is the `dataset.json`'s,
      or else the training pipeline's; False means none.
    - `layout` is as in `read_patients`.

    Where the `dataset.json` has regions, each is a class, under its name.

    It raises `DataError` if a patient's two masks lie on different grids, if no patient has a
    result, or for such a mixture.
    """
    files = read_patients(patients, layout)
    keys = list(next(iter(files.values())))
    treatments = values.treatments(keys, masks=keys if len(keys) == 1 else None)
    if key is None and all(part.kind == "image" for part in treatments.values()):
        raise UsageError(
            f"Say which of {', '.join(keys)} holds the true masks, with key= or --key."
        )
    key = values.mask_key("key", key, treatments)
    if not isinstance(found, Mapping):
        paths = {name: file_of(found, name) for name in files}
        paths = {name: path for name, path in paths.items() if folders.exists(path)}
        if paths and not mixed:
            masks.check_one_model(paths.values())
        found = paths
    if out is not None:
        manifest = [] if isinstance(patients, Mapping) else [patients]
        check_table(out, [*manifest, *all_paths(files), *found.values()], overwrite)
    names = [name for name in files if name in found]
    if not names:
        raise DataError(f"No patient has a result, such as {file_of('', next(iter(files)))}.")
    lacking = [name for name in files if name not in found]
    if lacking:
        warn(f"{len(lacking):,} of {len(files):,} patients, such as {lacking[0]}, have no result.")

    description = description_of(files) if key == dataset_json.KEY else Description()
    if ignore_label is None:
        ignore_label = description.ignore or masks.ignored_label(Path(found[names[0]]), key)
    elif ignore_label is not False:
        check_int("ignore_label", ignore_label, -(2**31))

    def compare(name: str) -> dict[ClassName, Score]:
        both = {"true": files[name][key], "found": (Path(found[name]),)}
        masks = dict.fromkeys(both, values.Treatment("mask"))
        patient = survey(name, both, masks, None)
        if any(patient.channels(part) > 1 for part in both):
            raise DataError(f"Patient {name}: each mask must have one channel of classes.")
        true, predicted = (load(patient, part, masks[part])[..., 0] for part in both)
        if ignore_label is not None and ignore_label is not False:
            counts = true != ignore_label
            predicted = predicted * counts
            true = true * counts
        score = partial(scoring.of_masks, spacing=patient.grid.spacing, foreground=False)
        if not description.order:
            return score(predicted, true)
        return {
            region: score(np.isin(predicted, labels), np.isin(true, labels)).get(1, Score())
            for region, labels in description.classes.items()
        }

    scores = for_each_patient("Scoring", compare, names, min(len(allowed_cores()), 8))
    rows = as_rows(dict(zip(names, scores, strict=True)))
    if out is not None:
        write_table(out, rows)
    return rows


def as_rows(scores: Mapping[str, Mapping[ClassName, Score]]) -> list[dict[str, Any]]:
    """A row for each patient, and each class that any of them has."""
    names = dict.fromkeys(name for of_patient in scores.values() for name in of_patient)
    classes = sorted(names, key=_in_order)
    return [
        {"patient": patient, "class": name, **of_patient.get(name, Score()).figures()}
        for patient, of_patient in scores.items()
        for name in classes
    ]


def _in_order(name: ClassName) -> float:
    return -math.inf if isinstance(name, str) else name


def check_table(out: PathLike, inputs: Iterable[PathLike], overwrite: bool) -> None:
    """Raises `UsageError` if writing the scores to `out` would destroy anything of the user's."""

    def is_own(path: Path) -> bool:
        return handles.read_bytes(path, 99).startswith(",".join(COLUMNS[:6]).encode())

    writing.check_replaceable([out], inputs, is_own, overwrite)


def write_table(out: PathLike, rows: Sequence[Mapping[str, Any]]) -> None:
    tables.write(out, [COLUMNS, *([row[name] for name in COLUMNS] for row in rows)])


def summary(rows: Sequence[Mapping[str, Any]]) -> list[list[object]]:
    """For each class: the means over the patients with a finite figure, and how many missed it."""

    def mean(of_class: list[Mapping[str, Any]], name: str) -> float:
        known = [row[name] for row in of_class if math.isfinite(row[name])]
        return sum(known) / len(known) if known else math.nan

    lines: list[list[object]] = []
    for number in dict.fromkeys(row["class"] for row in rows):
        of_class = [row for row in rows if row["class"] == number]
        missed = sum(row["true"] > 0 and not row["found"] for row in of_class)
        invented = sum(row["found"] > 0 and not row["true"] for row in of_class)
        lines.append(
            [
                number,
                f"{mean(of_class, 'dice'):.4f}",
                f"{mean(of_class, 'hd95'):.2f}",
                missed,
                invented,
            ]
        )
    return lines
