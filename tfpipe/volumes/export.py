"""Per-slice predictions, put back on their scans' own grids."""

from pathlib import Path
from urllib.parse import quote

import numpy as np

from tfpipe.errors import UsageError, import_extra
from tfpipe.imaging import geometry
from tfpipe.pipeline import Pipeline
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.volumes.slices import SliceSource


def save_predictions(data: Pipeline, predictions: np.ndarray, folder: PathLike) -> dict[str, Path]:
    """Writes `folder/PATIENT.nii.gz`, with the shape and affine of the patient's first image.

    What wasn't predicted, having been cropped or left out, is 0. The ranks of a pipeline share
    the writing, and each returns its own files.

    Args:
        predictions: `(examples, X, Y)` or `(examples, X, Y, channels)`, in source order, as
            `tfpipe.predict` gives them.
    """
    nibabel, examples = import_extra("nibabel", "volumes"), data.source
    if not isinstance(examples, SliceSource):
        raise UsageError(
            "save_predictions takes a pipeline from from_volumes, or a selection of one. "
            "Predict and save the parts of a concat or mix one by one."
        )
    owner, slices = examples.owner[data.index], examples.number[data.index]
    rows = np.asarray(predictions)
    rows = rows[..., None] if rows.ndim == 3 else rows
    if rows.shape[:-1] != (len(owner), *examples.size):
        raise UsageError(
            f"predictions must have the shape {(len(owner), *examples.size)}, with or "
            f"without channels, not {np.shape(predictions)}."
        )
    small = rows.dtype.kind != "f" and 0 <= rows.min() <= rows.max() < 256
    dtype = np.uint8 if small else np.float32 if rows.dtype.kind == "f" else np.int32

    written = {}
    for number in np.unique(owner)[data.world.rank :: data.world.size].tolist():
        patient, mine = examples.patients[number], owner == number
        volume = np.zeros((*patient.grid.shape, rows.shape[3]), dtype)
        inside, kept = geometry.centred(patient.slice_shape(examples.axis), examples.size)
        stack = np.moveaxis(volume, examples.axis, 0)
        stack[slices[mine], inside[0], inside[1]] = rows[mine, kept[0], kept[1]]
        volume = patient.reference.turn.undo(volume)
        image = nibabel.Nifti1Image(volume.squeeze(3) if rows.shape[3] == 1 else volume, None)
        image.set_sform(patient.reference.own.affine, "scanner")
        image.set_qform(patient.reference.own.affine, "scanner")  # some viewers read only this
        image.header.set_xyzt_units("mm")
        path = Path(folder, f"{quote(patient.name, safe='')}.nii.gz")  # no id leads elsewhere
        with cache.atomic(path) as temporary:
            nibabel.save(image, temporary)
        written[patient.name] = path
    return written
