"""Pipelines with the options that `test_contract` leaves out, unpickled in another process."""

import pickle

import nibabel
import numpy as np
import pytest
import tensorflow as tf
import torch

import tfpipe
from tests.builders import BUILDERS, Numbers
from tests.support import PYTHON, run
from tfpipe import transforms as T

OPTIONS = {"global_batch_size": 4}
READ = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    named = pickle.load(file)
found = {name: (d.fingerprint, dict(d.columns), d.batch_at(1)) for name, d in named.items()}
with open(sys.argv[1], "wb") as file:
    pickle.dump(found, file)
"""


def pipelines(folder, converted):
    def built(builder, **options):
        own = folder / str(len(list(folder.iterdir())))
        own.mkdir()
        return BUILDERS[builder](own, 53).build(**OPTIONS, **options)

    def parse(record):
        return {"size": tf.strings.length(record)}

    xrays = tfpipe.chexnet.load(converted, stage=folder / "stage", **OPTIONS)
    parsed = tfpipe.from_records(converted / "train-*", parse, columns=["patient"], **OPTIONS)
    drawn = torch.utils.data.RandomSampler(range(53))
    return {
        "staged": xrays.transform(*tfpipe.chexnet.augmentations("all")),
        "parsed": parsed.transform(lambda example, rng: example),
        "joined": tfpipe.concat([parsed, parsed.map(lambda b: {"size": -b["size"]})]),
        "shrunk": built("image files", shrink=4).transform(T.RandAugment(), workers=1),
        "skipping": built("written records", on_error="skip").without([1]).supervised("z", "n"),
        "slices": built("volumes", hook=lambda scans: scans).transform(T.Affine(rotate=9)),
        "patches": built("cached patches").transform(*T.nnunet()),
        "text": built("text", pack=16),
        "workers": tfpipe.from_source(Numbers(53), workers=1, **OPTIONS).sample(drawn),
    }


@pytest.mark.system
def test_used_pipelines_give_the_same_elsewhere(tmp_path, converted):
    named = pipelines(tmp_path, converted)
    expected = {name: (d.fingerprint, dict(d.columns), d.batch_at(1)) for name, d in named.items()}
    (tmp_path / "all").write_bytes(pickle.dumps(named))
    run([PYTHON, "-c", READ, tmp_path / "all"])
    np.testing.assert_equal(pickle.loads((tmp_path / "all").read_bytes()), expected)


def test_files_in_the_cache_are_not_copied(tmp_path):
    (tmp_path / "t.txt").write_text(("word " * 1000 + "\n") * 100)
    scan = nibabel.Nifti1Image(np.ones((64, 64, 64), np.float32), np.eye(4))
    nibabel.save(scan, tmp_path / "scan.nii.gz")
    patients = {"P": {"image": tmp_path / "scan.nii.gz"}}
    options = {"cache_dir": tmp_path / "cache", **OPTIONS}
    texts = tfpipe.from_text(tmp_path / "t.txt", str.encode, tokenizer_key="bytes", **options)
    for data in (
        tfpipe.from_volumes(patients, **options),
        tfpipe.from_patches(patients, (8, 8, 8), **options),
        texts,
    ):
        list(data.batches())
        assert len(pickle.dumps(data)) < 10**5
    pickled = pickle.dumps(texts)
    for path in (tmp_path / "cache").glob("*/tokens-v*/*"):
        path.unlink()
    with pytest.raises(tfpipe.DataError, match="Build the pipeline again"):
        pickle.loads(pickled)
