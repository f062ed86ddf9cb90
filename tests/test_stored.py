"""What earlier releases stored. The files in `stored/` are synthetic, and must never be remade."""

import json
import os
import shutil

import keras
import numpy as np
import pytest

import tfpipe
from tests import orders
from tests.support import ROOT, batches, column
from tests.training.common import SPEC, distance, train
from tfpipe import chexnet, chunks
from tfpipe.chunks import chunk_job, queue_worker
from tfpipe.records import index
from tfpipe.records.framing import frame
from tfpipe.training import earlier_runs, resuming

VOXELS = np.arange(4 * 6 * 5, dtype=np.uint8).reshape(4, 6, 5)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "v1")


def doubled():
    return chunks.infer(chunks.normalize(VOXELS, 0, 128), lambda b: 2 * b, patch=(2, 4, 4))


def test_converted_records_and_their_index(stored, monkeypatch):
    for path in stored.glob("data/.index/*"):
        path.touch()  # git keeps no times
    monkeypatch.delattr(index, "scan")
    steps = batches(chexnet.load(stored / "data", global_batch_size=4).epoch(0))
    assert column(steps, "image").shape == (14, 8, 8, 1)
    assert column(steps, "image").sum() == 101965


def test_a_first_version_index_notices_a_shard_with_its_old_date(stored):
    (path,) = sorted(stored.glob("data/train-*"))[:1]
    records = column(
        list(tfpipe.from_records(path, global_batch_size=1, shuffle=False).batches()), "record"
    )
    path.write_bytes(b"".join(frame(record[:-1] + b"\1") for record in records))
    os.utime(path, (0, 0))
    with pytest.raises(tfpipe.DataError, match="isn't the file that was indexed"):
        tfpipe.from_records(path, global_batch_size=4)


def test_written_records_with_their_index_and_schema(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/stored/v2", tmp_path / "v2")
    monkeypatch.delattr(index, "scan")
    data = tfpipe.from_records(folder / "train-*", "auto", global_batch_size=3, shuffle=False)
    (batch,) = data.batches()
    np.testing.assert_array_equal(
        batch["x"], np.arange(12, dtype="i2").reshape(3, 2, 2), strict=True
    )
    assert batch["meta"]["name"].tolist() == [b"0", b"1", b"2"]
    assert batch["ids"].tolist() == [[0, 0], [7, 0], [7, 7]] and batch["y"].tolist() == [0, 0.5, 1]
    schema = folder / ".index/train-of-00002.schema.json"
    schema.write_text(schema.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(tfpipe.UsageError, match="Upgrade tfpipe"):
        tfpipe.from_records(folder / "train-*", "auto", global_batch_size=3)


def test_a_run(stored):
    earlier = json.loads((stored / "run/metrics.json").read_text())["test"]
    assert chexnet.evaluate(stored / "run", stored / "data").items() >= earlier.items()
    assert (stored / "run/report-test.html").exists()
    assert chexnet.run_folder.history(stored / "run")[0]["ranks"] == 1


def continued_by_keras(stored, with_filler):
    """Plain Keras takes the second epoch from the stored checkpoint's arrays."""
    layers = [keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(), "binary_crossentropy")
    model.optimizer.build(model.trainable_variables)
    arrays = np.load(ROOT / "tests/stored/v1/fit/checkpoints/step-000000000006.npz")
    for name, owner in (("model", model), ("optimizer", model.optimizer)):
        for number, variable in enumerate(owner.variables):
            variable.assign(arrays[f"{name}/{number}"])
    data = tfpipe.from_records(stored / "points/train", SPEC, global_batch_size=8)
    for batch in batches(data.epoch(1)):
        rows = slice(None) if with_filler else batch["valid"]
        model.train_on_batch(batch["x"][rows], batch["y"][rows], batch["valid"][rows] * 1.0)
    return model.get_weights()


def test_a_checkpoint(stored, capsys):
    resumed = train(stored / "points", stored / "fit", plain=True, epochs=2)
    assert "Resuming at step 6" in capsys.readouterr().out
    assert distance(resumed.get_weights(), continued_by_keras(stored, False)) < 1e-5
    # The release that stored it counted filler in the last batch's denominator.
    then = np.load(stored / "after-2-epochs.npz").values()
    assert distance(continued_by_keras(stored, True), then) < 1e-5


def test_the_small_model_is_still_known_to_its_checkpoints():
    stored = earlier_runs.upgraded_identity({"model": "20,195 parameters (c1d968e4)"})
    assert resuming.model_identity(chexnet.build_model(3, 32, "small", "none")) == stored["model"]


def test_an_inference_job_and_its_queue(stored):
    job = chunk_job.start(doubled(), str(stored / "out.zarr"), None, None)
    assert job.missing() == [1] and queue_worker.work(job) == 1
    np.testing.assert_allclose(
        chunks.open_volume(stored / "out.zarr").read()[..., 0], VOXELS / 64, 1e-5
    )


IDENTITIES = json.loads((ROOT / "tests/stored/v1-identities.json").read_text())


@pytest.mark.parametrize("name", IDENTITIES)
def test_a_run_on_any_builder_is_still_known(name, tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = orders.build(name, tmp_path)
    now = resuming.run_identity(model, data, data)
    stored = earlier_runs.upgraded_identity(IDENTITIES[name])
    assert now.keys() >= stored.keys()
    resuming.check_same_run(tmp_path, stored, now)
    if not name.startswith("stream"):
        changed = data.select(range(1, len(data.index)))
        with pytest.raises(tfpipe.UsageError, match="selection"):
            resuming.check_same_run(tmp_path, stored, resuming.run_identity(model, changed, data))
