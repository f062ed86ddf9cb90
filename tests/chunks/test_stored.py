"""Half-done jobs of the format versions 2 and 3. The files in `stored/` must never be remade.

The steps of version 2 are `numpy:sqrt`, a mask and an ONNX file. None of their digests depends on
bytecode or on a folder, so they hold for any Python and checkout. Its recipe has relative paths.
"""

import shutil

import numpy as np
import pytest

from tests.support import ROOT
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


def test_a_job_of_version_3_resumes_after_a_failed_chunk(tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/v3/out.zarr", tmp_path / "out.zarr")
    book = ledger.open_ledger(str(out))
    failed = book.tries(1, "failed")
    assert (failed.count, failed.last) == (2, ledger.Attempt.FAILED)
    assert "too bright" in failed.error and book.missing() == [1]

    def f(block):  # the name that the job stored
        return 2 * block

    done = book.keys("done/")
    volume = np.arange(16, dtype=np.uint8).reshape(4, 2, 2)
    chunks.save(chunks.apply(volume, f, key="doubled"), out, chunk=2)
    assert set(done) < set(book.keys("done/"))
    np.testing.assert_array_equal(chunks.open_volume(out).read()[..., 0], 2 * volume)
