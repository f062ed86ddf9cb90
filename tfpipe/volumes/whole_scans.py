"""Results for whole scans, on their own grids. `segmentation` computes masks and scores."""

from functools import partial
from pathlib import Path

import numpy as np

from tfpipe.core.pipeline import Pipeline
from tfpipe.core.scan_preparation import save_preparation
from tfpipe.errors import UsageError
from tfpipe.imaging import geometry, nifti
from tfpipe.imaging.manifest import all_paths
from tfpipe.imaging.patients import as_nifti, file_of, on_own_grid
from tfpipe.segmentation.masks import segment
from tfpipe.segmentation.scores import evaluate
from tfpipe.storage import PathLike, writing
from tfpipe.volumes.slices import SliceSource

__all__ = ["evaluate", "save_predictions", "save_preparation", "segment"]


def save_predictions(
    data: Pipeline, predictions: np.ndarray, folder: PathLike, *, overwrite: bool = False
) -> dict[str, Path]:
    """Writes predicted slices to `folder/PATIENT.nii.gz`, and returns `{patient: path}`.

    `data` is a pipeline from `from_volumes`, or a selection of one. `predictions` has the shape
    `(examples, X, Y)` or `(examples, X, Y, channels)`, in source order, as `tfpipe.predict` gives
    it. Another pipeline or shape raises `UsageError`.

    Each file has the shape and geometry of the patient's first image. Voxels that were cropped away
    or left out are 0. The pipeline's ranks share the writing, and each returns its own files.

    A file that tfpipe didn't write raises `UsageError`, unless you pass `overwrite`. One of the
    patients' own files always does.
    """
    examples = data.source
    if not isinstance(examples, SliceSource):
        raise UsageError(
            "save_predictions takes a pipeline from from_volumes, or a selection of one, without "
            "transforms. Predict and save the parts of a concat or mix one by one. For patches, "
            "use segment."
        )
    owner = examples.owner[data.index]
    slices = examples.number[data.index]
    rows = np.asarray(predictions)
    if rows.ndim == 3:
        rows = rows[..., None]
    if rows.shape[:-1] != (len(owner), *examples.size):
        raise UsageError(
            f"predictions must have the shape {(len(owner), *examples.size)}, with or "
            f"without channels, not {np.shape(predictions)}."
        )
    dtype: np.dtype = np.dtype(np.int32)
    if rows.dtype.kind == "f":
        dtype = np.dtype(np.float32)
    elif rows.min() >= 0 and rows.max() < 256:
        dtype = np.dtype(np.uint8)

    outside = np.zeros(rows.shape[3], dtype)

    numbers = np.unique(owner)[data.world.rank :: data.world.size].tolist()
    written = {
        name: file_of(folder, name) for name in (examples.cohort.patients[n].name for n in numbers)
    }
    writing.check_replaceable(
        written.values(), all_paths(examples.cohort.files), nifti.is_own, overwrite
    )
    for number in numbers:
        patient = examples.cohort.patients[number]
        its_rows = owner == number
        values = np.zeros((*patient.grid.shape, rows.shape[3]), dtype)
        inside, kept = geometry.centred(patient.slice_shape(examples.axis), examples.size)
        stack = np.moveaxis(values, examples.axis, 0)
        stack[slices[its_rows], inside[0], inside[1]] = rows[its_rows, kept[0], kept[1]]
        volume = as_nifti(patient, on_own_grid(patient, values.__getitem__, outside))
        nifti.write(written[patient.name], volume, partial(np.copyto, src=volume.read()))
    return written
