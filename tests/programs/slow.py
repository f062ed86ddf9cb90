"""Prints what reading asks of storage that is slow to answer, as JSON, and then an epoch's report.

Usage: LD_PRELOAD=latency.so slow.py FOLDER
"""

import json
import sys
from pathlib import Path

import keras
import nibabel
import numpy as np

import tfpipe
from tfpipe.bench.latency import slow
from tfpipe.storage import ranges

folder, found = Path(sys.argv[1]), {}
examples = {"n": np.arange(1280.0), "x": np.ones((1280, 2**14), np.uint8)}
tfpipe.write_records(examples, folder / "ours/s", shards=128)
tfpipe.write_records(examples, folder / "theirs/s", shards=128)
(folder / "theirs/.index/s-of-00128.npz").unlink()


def load(name="ours", **options):
    return tfpipe.from_records(folder / name / "s-*", "auto", global_batch_size=16, **options)


for name in ("ours", "theirs", "theirs again"):
    with slow(folder / name.split()[0], 0) as found[f"start, {name}"]:
        load(name.split()[0])

expected = [batch["n"].tolist() for batch in load().batches(2)]
for loop in ("C", "Python"):
    data = load()
    with slow(folder / "ours", 0.02) as found[f"two epochs, {loop}"]:
        assert [batch["n"].tolist() for batch in data.batches(2)] == expected
    ranges.read_runs = None

nibabel.save(nibabel.Nifti1Image(np.ones((8, 8, 64), "f4"), np.eye(4)), folder / "scan.nii")
patients = {str(n): {"image": folder / "scan.nii"} for n in range(4)}
data = tfpipe.from_volumes(patients, cache_dir=folder / "slices", global_batch_size=4)
with slow(folder / "slices", 0.02) as found["cached slices"]:
    assert len(list(data.batches())) == 64
print(json.dumps(found))

model = keras.Sequential([keras.Input((2**14,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.0), "mse")
data = load().select(range(0, 1280, 40)).supervised("x", "n")
with slow(folder / "ours", 1.5):
    tfpipe.fit(model, data)
