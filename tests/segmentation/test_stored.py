"""Stored preparations, and segmented patients. The files in `stored/` are never remade.

The model is a file, since the digest of a function differs between Python versions.
"""

import shutil

import nibabel
import numpy as np
import pytest

import tfpipe
from tests.support import ROOT
from tests.volumes.common import stored_scans
from tfpipe import volumes
from tfpipe.segmentation import masks

SHARED = {"spacing": (None, None, 4), "window": (20, 120), "pad_value": -1, "global_batch_size": 1}
BUILDERS = {
    "patches": lambda patients: tfpipe.from_patches(patients, (8, 8, 4), per_patient=1, **SHARED),
    "slices": lambda patients: tfpipe.from_volumes(
        patients, size=(10, 4), axis="coronal", neighbours=1, normalize="zscore", **SHARED
    ),
}


@pytest.mark.parametrize("run", BUILDERS)
def test_a_preparation_gives_the_model_what_training_did(tmp_path, run):
    folder, seen = stored_scans(tmp_path)[0], []
    patients = {"P": {"image": folder / "scan.nii"}}

    def model(batch):
        seen.append(batch.copy())
        return batch

    volumes.segment(model, patients, like=folder / run, out=tmp_path / "out", output="float32")
    batches = sorted(BUILDERS[run](patients).batches(), key=lambda batch: batch["index"][0])
    np.testing.assert_array_equal(seen[-len(batches) :], [batch["image"] for batch in batches])


def test_a_segmented_patient_is_kept_by_its_note(tmp_path):
    folder, scan, affine = stored_scans(tmp_path)
    result, patients = folder / "found/P.nii.gz", {"P": {"image": folder / "scan.nii"}}

    def written(**options):
        like, out = folder / "patches", result.parent
        volumes.segment(folder / "model.onnx", patients, like=like, out=out, **options)
        np.testing.assert_array_equal(nibabel.load(result).dataobj, scan >= 100)
        np.testing.assert_array_equal(nibabel.load(result).affine, affine)
        return result.stat().st_mtime != 10**9

    assert not written()
    (folder / "found/.tfpipe/P.nii.gz.json").unlink()
    with pytest.raises(tfpipe.UsageError, match="overwrite"):
        written()
    assert written(overwrite=True)


@pytest.fixture
def later(tmp_path):
    """What version 0.3.0 stored: preparations of version 2, and a mask with its checksum."""
    return shutil.copytree(ROOT / "tests/stored/v3-scans", tmp_path / "v3-scans")


def framed_scan(folder):
    """A scan of 4 x 4 x 4 voxels, within a frame of zeros."""
    inside = 1.0 + np.arange(64).reshape(4, 4, 4)
    nibabel.save(nibabel.Nifti1Image(np.pad(inside, 2), np.eye(4)), folder / "framed.nii")
    return {"P": {"image": folder / "framed.nii"}}, inside


def test_a_preparation_with_a_crop_fixed_numbers_and_regions(tmp_path, later):
    patients, inside = framed_scan(tmp_path)
    seen = []

    def model(batch):
        seen.append(batch.copy())
        return np.concatenate([batch > 0, batch > 1], axis=-1).astype("float32")

    found = volumes.segment(model, patients, like=later / "regions", out=tmp_path / "out")
    np.testing.assert_allclose(seen[-1][0, ..., 0], (np.clip(inside, 5, 60) - 20) / 10, atol=1e-6)
    painted = np.select([inside > 30, inside > 20], [1, 2])
    np.testing.assert_array_equal(nibabel.load(found["P"]).dataobj, np.pad(painted, 2))
    assert masks.ignored_label(found["P"], "label") == 3


def test_a_preparation_with_left_and_right_labels(tmp_path, later):
    def model(batch):
        return np.broadcast_to(np.float32([0.4, 0.6, 0]), (*batch.shape[:-1], 3))

    patients, _ = framed_scan(tmp_path)
    options = {"like": later / "sides", "out": tmp_path / "out", "output": "float32"}
    found = volumes.segment(model, patients, flip="x", **options)
    np.testing.assert_allclose(nibabel.load(found["P"]).dataobj[3, 3, 3], [0.4, 0.3, 0.3], 1e-5)


def test_a_mask_is_known_by_its_note_or_its_checksum(tmp_path, later):
    folder, scan, _ = stored_scans(tmp_path)
    patients = {"P": {"image": folder / "scan.nii"}}
    result = later / "found/P.nii.gz"

    def written():
        before = result.stat().st_ino
        volumes.segment(folder / "model.onnx", patients, like=folder / "patches", out=result.parent)
        np.testing.assert_array_equal(nibabel.load(result).dataobj, scan >= 100)
        return result.stat().st_ino != before

    assert not written()
    (later / "found/.tfpipe/P.nii.gz.json").unlink()
    assert written()
