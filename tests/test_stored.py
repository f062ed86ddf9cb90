"""What earlier releases stored. The files in `stored/` are synthetic, and must never be remade."""

import json
import shutil

import numpy as np
import pytest

from tests.support import ROOT, batches, column
from tests.training.common import distance, train
from tfpipe import chexnet, chunks
from tfpipe.chunks import fleet, jobs
from tfpipe.records import index

VOXELS = np.arange(4 * 6 * 5, dtype=np.uint8).reshape(4, 6, 5)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "v1")


def doubled():
    return chunks.infer(chunks.normalize(VOXELS, 0, 128), lambda b: 2 * b, patch=(2, 4, 4))


def test_converted_records_and_their_index(stored, monkeypatch):
    for path in stored.glob("data/.index/*"):
        path.touch()  # git keeps no times
    monkeypatch.delattr(index, "_scan")
    steps = batches(chexnet.load(stored / "data", global_batch_size=4).epoch(0))
    assert column(steps, "image").shape == (14, 8, 8, 1)
    assert column(steps, "image").sum() == 101965


def test_a_run(stored):
    earlier = json.loads((stored / "run/metrics.json").read_text())["test"]
    assert chexnet.evaluate(stored / "run", stored / "data") == earlier
    assert chexnet.run_folder.history(stored / "run")[0]["ranks"] == 1


def test_a_checkpoint(stored, capsys):
    resumed = train(stored / "points", stored / "fit", plain=True, epochs=2)
    assert "Resuming at step 6" in capsys.readouterr().out
    assert distance(resumed.get_weights(), np.load(stored / "after-2-epochs.npz").values()) < 1e-5


def test_an_inference_job_and_its_queue(stored):
    job = jobs.start(doubled(), str(stored / "out.zarr"), None, None)
    assert job.missing() == [1] and fleet.work(job) == 1
    np.testing.assert_allclose(
        chunks.open_volume(stored / "out.zarr").read()[..., 0], VOXELS / 64, 1e-5
    )
