"""What takes a pass over all patients' voxels: boxes to crop to, and the statistics of a CT.

The ranks share each pass, and the cache keeps its results.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfpipe.core import scan_preparation
from tfpipe.core.pipeline import Pipeline
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging import values
from tfpipe.imaging.patients import BLOCK, Patient, box_reader, nonzero_box
from tfpipe.imaging.values import Treatment
from tfpipe.imaging.volume import Chunks
from tfpipe.volumes import cached
from tfpipe.volumes.cohort import Cohort

_CLIPPED = (0.005, 0.995)
# The quantiles that stand for a patient's values. They are dense in the tails, where we clip.
_SHARES = np.union1d((1 - np.cos(np.linspace(0, np.pi, 255))) / 2, _CLIPPED)
_OF_NNUNET = {"ct": "ct", "nonorm": None, "rescale_to_0_1": "minmax", "rgb_to_0_1": (0, 255)}


def _measured(
    cohort: Cohort,
    title: str,
    kind: str,
    treatments: dict[str, Treatment],
    measure: Callable[[Patient], Any],
    stand_in: Callable[[Patient], Any],
) -> list[Any]:
    """`measure`'s JSON value for each patient. It may read the keys of `treatments`."""
    patients = cohort.patients
    entries = [
        cached.derived_entry(
            kind,
            patient,
            next(iter(treatments)),
            [cached.voxels_identity(patient, key, treatments[key], 0) for key in treatments],
            cohort.cache_dir,
        )
        for patient in patients
    ]
    return cohort.summary(
        title,
        [[entry] for entry in entries],
        lambda number: entries[number].value(lambda: measure(patients[number])),
        lambda number: stand_in(patients[number]),
    )


def cropped(cohort: Cohort) -> list[Patient]:
    """Each patient, cut to the box in which any of its images isn't 0."""
    images = values.unscaled_images(cohort.treatments)
    if not images:
        raise UsageError("crop='nonzero' needs an image, and all keys are masks.")
    bounds = _measured(
        cohort,
        "Cropping",
        "nonzero-v1",
        images,
        lambda patient: [[part.start, part.stop] for part in nonzero_box(patient, images)],
        lambda patient: [[0, side] for side in patient.upright.shape],
    )
    pairs = zip(cohort.patients, bounds, strict=True)
    return [patient.within(tuple(slice(*ends) for ends in box)) for patient, box in pairs]


def normalisation_of(given: Any) -> Any:
    """The option `normalize`, or what it was for each image if it is a pipeline or a run."""
    if isinstance(given, Pipeline):
        preparation = scan_preparation.of_source(given.source)
    elif isinstance(given, os.PathLike):
        preparation = scan_preparation.of_run(given)
    else:
        return given
    keys = preparation["keys"].items()
    return {key: stored["normalize"] for key, stored in keys if stored["kind"] == "image"}


def with_numbers(cohort: Cohort, channel_names: Sequence[str]) -> dict[str, Treatment]:
    """The treatments, with a method for each channel of "nnunet", and the numbers of "ct"."""
    treatments = dict(cohort.treatments)
    for key, treatment in cohort.treatments.items():
        if not treatment.normalize:
            continue
        count, _ = cohort.kinds()[key]
        methods = treatment.normalize
        if methods == "nnunet":
            if not channel_names:
                raise UsageError("normalize='nnunet' needs a dataset.json with channel_names.")
            by_name = [_OF_NNUNET.get(name.lower(), "zscore") for name in channel_names]
            methods = values.checked_normalisation(by_name)
        if isinstance(methods, list) and len(methods) != count:
            raise UsageError(f"normalize lists {len(methods)} channels, and {key!r} has {count}.")
        each = replace(treatment, normalize=methods).methods(count)
        if "ct" in each:
            numbers = _foreground_numbers(cohort, key)
            methods = [numbers[n] if method == "ct" else method for n, method in enumerate(each)]
        treatments[key] = replace(treatment, normalize=values.checked_normalisation(methods))
    return treatments


def _foreground_numbers(cohort: Cohort, key: str) -> list[list[float]]:
    """Each channel's mean, deviation and limits. As in nnU-Net, all patients weigh the same."""
    mask = next((k for k, t in cohort.treatments.items() if t.kind != "image"), None)
    if mask is None:
        raise UsageError(
            "normalize='ct' measures the training set's labelled voxels. For scans without masks, "
            "give the training pipeline as normalize=."
        )
    image = replace(cohort.treatments[key], normalize=None)
    labels = cohort.treatments[mask]

    def measure(patient: Patient) -> list[Any]:
        read_image = box_reader(patient, key, image)
        read_mask = box_reader(patient, mask, labels)
        counts = []
        summaries = []
        for box in Chunks(patient.grid.shape, BLOCK):
            voxels = read_image(box)[labels.is_labelled(read_mask(box)).any(axis=3)]
            if len(voxels):
                counts.append(len(voxels))
                summaries.append(list(map(_summary, voxels.T)))
        return _pooled(summaries, counts).tolist() if counts else []

    of_patients = _measured(
        cohort, "Measuring", "intensities-v1", {key: image, mask: labels}, measure, lambda _: []
    )
    labelled = list(filter(None, of_patients))
    if not labelled:
        raise DataError(f"normalize='ct' measures labelled voxels, and {mask!r} has none.")
    numbers = []
    for mean, mean_square, *quantiles in _pooled(labelled, [1] * len(labelled)):
        deviation = np.sqrt(max(mean_square - mean**2, 0)) or 1
        found = mean, deviation, *np.interp(_CLIPPED, _SHARES, quantiles)
        # Rounded, so that a processor's last digits don't change a run's identity.
        numbers.append([float(f"{number:.6g}") for number in found])
    return numbers


def _summary(voxels: np.ndarray) -> np.ndarray:
    """The mean, the mean square, and the quantiles."""
    ascending = np.sort(voxels).astype(np.float64)
    quantiles = np.interp(_SHARES * (len(voxels) - 1), np.arange(len(voxels)), ascending)
    return np.array([ascending.mean(), np.square(ascending).mean(), *quantiles])


def _pooled(summaries: Any, weights: Sequence[int]) -> np.ndarray:
    """One summary for each channel, from those of several parts."""
    parts = np.array(summaries)
    pooled = np.average(parts, axis=0, weights=weights)
    shares = np.outer(weights, np.gradient(_SHARES)).ravel()
    for channel, of_channel in enumerate(pooled if len(parts) > 1 else ()):
        quantiles = parts[:, channel, 2:].ravel()
        order = quantiles.argsort(kind="stable")
        below = shares[order].cumsum() - shares[order] / 2
        of_channel[2:] = np.interp(_SHARES, below / shares.sum(), quantiles[order])
    return pooled
