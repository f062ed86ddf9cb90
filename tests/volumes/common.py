import nibabel
import numpy as np
from scipy.spatial.transform import Rotation

import tfpipe
from tests.support import batches, column

OBLIQUE = np.eye(4)
OBLIQUE[:3, :3] = Rotation.from_euler("xyz", (80, 15, 170), degrees=True).as_matrix() * (1, 1.5, 2)
OBLIQUE[:3, 3] = 30, -10, 5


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


def scan(folder, name="P", shape=(20, 24, 18), affine=OBLIQUE):
    """Noise, and a mask with a large and a small class."""
    random, mask = np.random.default_rng(list(name.encode())), np.zeros(shape, np.uint8)
    mask[2:9, 3:12, 2:9], mask[-3:-1, -3, -2] = 1, 2
    image = (random.normal(100, 10, shape) + 60.0 * mask).astype(np.float32)
    return {
        "image": save(folder / f"{name}.nii.gz", image, affine),
        "mask": save(folder / f"{name}-mask.nii.gz", mask, affine),
    }
