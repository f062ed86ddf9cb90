import os
import shutil

import nibabel
import numpy as np
from scipy.spatial.transform import Rotation

import tfpipe
from tests.support import ROOT, batches, column

OBLIQUE = np.eye(4)
OBLIQUE[:3, :3] = Rotation.from_euler("xyz", (80, 15, 170), degrees=True).as_matrix() * (1, 1.5, 2)
OBLIQUE[:3, 3] = 30, -10, 5


def save(path, voxels, affine=None):
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


def two_patients(folder, image, mask):
    """A and B, in images/ and labels/."""
    for kind, voxels in (("images", image), ("labels", mask)):
        (folder / kind).mkdir(parents=True)
        for name in "AB":
            save(folder / kind / f"{name}.nii.gz", voxels)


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


def stored_scans(folder):
    """A copy of `stored/v2-scans`, and the x, y, z values and the affine of its `scan.nii`."""
    copy = shutil.copytree(ROOT / "tests/stored/v2-scans", folder / "v2-scans")
    for path in copy.rglob("*"):
        os.utime(path, (10**9, 10**9))  # inputs are recognised by their dates, and git keeps none
    x, y, z = np.indices((6, 8, 4))
    affine = [[0, -1.5, 0, 30], [1, 0, 0, -10], [0, 0, 2, 5], [0, 0, 0, 1]]
    return copy, 100 * (x > y) + x + 2 * y + 3 * z, affine


def write_series(folder, voxels):
    """A CT series as scanners export it, without suffixes."""
    import pydicom

    folder.mkdir()
    for z in range(voxels.shape[2]):
        own = pydicom.Dataset()
        own.SOPClassUID, own.SOPInstanceUID = pydicom.uid.CTImageStorage, f"1.2.3.{z + 1}"
        own.Modality, own.SeriesInstanceUID, own.PixelSpacing = "CT", "1.2.3", [1, 1]
        own.ImagePositionPatient, own.ImageOrientationPatient = [0, 0, z], [-1, 0, 0, 0, -1, 0]
        own.set_pixel_data(voxels[:, :, z].T.copy(), "MONOCHROME2", 16)
        own.save_as(folder / f"IM{z:04}", enforce_file_format=True)
    return folder
