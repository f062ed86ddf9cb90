"""Stored preparations, and a segmented patient. The files in `stored/v2-scans` are never remade.

The model is a file, since the digest of a function differs between Python versions.
"""

import nibabel
import numpy as np
import pytest

import tfpipe
from tests.volumes.common import stored_scans
from tfpipe import volumes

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
