"""A half-done job of format version 2. The files in `stored/v2-scans` must never be remade.

Its steps are `numpy:sqrt`, a mask and an ONNX file. None of their digests depends on bytecode or
on a folder, so they hold for any Python and checkout. Its recipe has relative paths.
"""

import numpy as np
import pytest

from tests.volumes.common import stored_scans
from tfpipe import chunks
from tfpipe.chunks import ledger

STEPS = ["--apply", "numpy:sqrt", "--mask", "mask.zarr", "--model", "model.onnx"]
RUN = ["run", "--input", "scan.nii", *STEPS, "--patch", 2, 4, 4, "--out", "out.zarr"]
WORK = ["work", "--allow-code", "--out", "out.zarr"]


@pytest.mark.parametrize("command", [RUN, WORK], ids=["run", "work"])
def test_a_half_done_job_resumes(cli, tmp_path, monkeypatch, command):
    folder, scan, affine = stored_scans(tmp_path)
    monkeypatch.chdir(folder)
    book = ledger.open_ledger("out.zarr")
    done = book.keys("done/")
    book.put("functions/other", True)  # so that each done chunk's digest is compared
    assert book.missing() == [1, 2] and chunks.status("out.zarr")["voxels_per_second"] > 0

    cli("infer", *command)
    assert set(done) < set(book.keys("done/")) and len(book.keys("done/")) == 4
    result, inside = chunks.open_volume("out.zarr"), np.sqrt(scan.T) * (np.arange(6) < 4)
    np.testing.assert_allclose(result.read(), np.stack([1 - inside, inside], 3), atol=1e-5)
    np.testing.assert_array_equal(result.affine, affine)
    assert (result.forms.qform_code, result.forms.sform_code) == (0, 2)


@pytest.mark.parametrize("changed", ["scan.nii", "mask.zarr/c/0/0/0"])
def test_it_still_notices_a_changed_input(cli, tmp_path, monkeypatch, changed):
    monkeypatch.chdir(folder := stored_scans(tmp_path)[0])
    (folder / changed).touch()
    assert "moved or changed" in cli("infer", *RUN, status=2)
