import json

import numpy as np
import pytest
from PIL import Image

from tests.volumes.common import save
from tfpipe import DataError, split_patients
from tfpipe.volumes import read_patients

CLEAN = "patient,age,image,mask\n7,50,a.nii|b.nii,c.nii\n8,61,d.nii|e.nii,f.nii\n"


def names(path, text):
    path.write_bytes(text.encode())
    return {
        patient: {
            key: [str(p.relative_to(path.parent)) for p in paths] for key, paths in files.items()
        }
        for patient, files in read_patients(path).items()
    }


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", ";;\r\n\r\n"),
        "Scans of 2024, first site\n"
        + CLEAN.replace("patient,age,image,mask", "Patient ID,Age,IMAGE,Mask"),
        CLEAN.replace("|", " | ").replace(",", "\t") + "007\t50\ta.nii|b.nii\tc.nii\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert names(tmp_path / "m.csv", text) == {
        "7": {"image": ["a.nii", "b.nii"], "mask": ["c.nii"]},
        "8": {"image": ["d.nii", "e.nii"], "mask": ["f.nii"]},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("8,", "7,"), "line 3: 7 is listed twice"),
        (CLEAN.replace("f.nii", ""), "line 3: 8 has no mask"),
        (CLEAN.partition("\n")[2], "needs a header row"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        names(tmp_path / "m.csv", text)


def test_the_decathlons_json(tmp_path):
    case = {"image": "./imagesTr/h_1.nii.gz", "label": "./labelsTr/h_1.nii.gz"}
    assert names(tmp_path / "dataset.json", json.dumps({"training": [case], "test": ["x"]})) == {
        "h_1": {"image": ["imagesTr/h_1.nii.gz"], "label": ["labelsTr/h_1.nii.gz"]}
    }


def test_folds_keep_people_and_shared_files_together():
    patients = {f"{n}_{v}": {"image": f"{n}_{v}.nii"} for n in range(20) for v in "ab"}
    patients["3_a"] = patients["17_b"]
    options = {"folds": 4, "group": lambda name: name.split("_")[0]}
    folds = split_patients(patients, **options)
    assert sorted(name for _, test in folds for name in test) == sorted(patients)
    for train, test in folds:
        assert train.keys() == patients.keys() - test.keys()
        assert not {name[:-1] for name in train} & {name[:-1] for name in test}
        assert ("3_b" in test) == ("17_a" in test)
    assert split_patients(dict(reversed(patients.items())), **options) == folds
    assert split_patients(patients, seed=1, **options) != folds


def test_inspect(cli, tmp_path):
    save(tmp_path / "a.nii", np.ones((4, 5, 6), "f4"), np.diag([-2, 1, 1, 1]))
    (tmp_path / "m.csv").write_text("id,image,mask\nfine,a.nii,a.nii\nlost,a.nii,b.nii\n")
    printed = cli("inspect", tmp_path / "m.csv", "--out", tmp_path / "s.png", status=1)
    assert all(part in printed for part in ("4 x 5 x 6", "2 x 1 x 1", "LAS", "Patient lost"))
    assert Image.open(tmp_path / "s.png").width > 100
