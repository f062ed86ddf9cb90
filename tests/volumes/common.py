import nibabel
import numpy as np

import tfpipe
from tests.support import batches, column


def save(path, voxels, affine=None):
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


def pipeline(files, *args, **options):
    options = {"global_batch_size": 5, "shuffle": False, **options}
    return tfpipe.from_volumes({"P": files}, *args, **options)


def read(files, *args, **options):
    """One patient's volumes, stacked again from its slices: `{key: (X, Y, Z, channels)}`."""
    axis = ["sagittal", "coronal", "axial"].index(options.get("axis", "axial"))
    with tfpipe.data_errors():
        steps = batches(pipeline(files, *args, **options).epoch(0))
    keys = steps[0].keys() - {"index", "valid", "patient", "slice"}
    return {key: np.moveaxis(column(steps, key), 0, axis) for key in keys}


def canonical(path):
    """nibabel's voxels, as float32 with a channel axis."""
    voxels = nibabel.as_closest_canonical(nibabel.load(path)).get_fdata()
    return voxels.reshape(*voxels.shape[:3], -1).astype(np.float32)
