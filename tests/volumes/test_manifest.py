import json
import pickle

import numpy as np
import pytest
from PIL import Image

from tests.volumes.common import save
from tfpipe import DataError, UsageError, split_patients
from tfpipe.imaging.manifest import read_manifest
from tfpipe.storage.files import path_as_text
from tfpipe.volumes import read_patients
from tfpipe.volumes.labels import per_patient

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


def graded(folder, cells):
    rows = [f"P{n};{n}.nii;{cell}\n" for n, cell in enumerate(cells.split("|"))]
    (folder / "m.csv").write_text("patient;image;WHO Grade\n" + "".join(rows))
    return folder / "m.csv"


def labels(patients, classes=None):
    values, names = per_patient(*read_manifest(patients), "who_grade", classes)
    return values.tolist(), values.dtype.name, names


def test_tiffs_stores_and_urls_are_scans(tmp_path):
    text = "id,image,mask,source\nA,s3://b/a,a.zarr/,https://example.org/a\nB,b.TIF,gs://b/m.nii,\n"
    (tmp_path / "m.csv").write_text(text)
    for patients in (tmp_path / "m.csv", read_patients(tmp_path / "m.csv")):
        files, table = read_manifest(patients)
        assert [path_as_text(path) for own in files.values() for (path,) in own.values()] == [
            "s3://b/a",
            str(tmp_path / "a.zarr"),
            str(tmp_path / "b.TIF"),
            "gs://b/m.nii",
        ]
        assert list(table) == ["source"]


def test_columns_outlast_splits_and_filters(tmp_path):
    path = graded(tmp_path, "c|a|b|a")
    assert read_patients(path)["P1"] == {"image": (tmp_path / "1.nii",)}
    for _, test in split_patients(pickle.loads(pickle.dumps(read_patients(path))), 4):
        ((name, files),) = test.items()
        number = {"P0": 2, "P1": 0, "P2": 1, "P3": 0}[name]
        assert read_manifest(test)[1] == {"who grade": ["abc"[number]]}
        assert labels({"renamed": files.copy()}) == ([number], "int32", ("a", "b", "c"))
    assert labels({"P0": read_patients(graded(tmp_path, "2|2.5|"))["P0"]})[1] == "float32"


def test_numbers_in_a_dict_are_columns():
    patients = {
        "A": {"image": "a.nii", "who grade": 0, "ill": np.True_, "age": 0.5},
        "B": {"image": "b.nii", "who grade": np.int64(3), "ill": False, "age": None},
    }
    files, table = read_manifest(patients)
    assert list(files["A"]) == ["image"]
    assert table == {"who grade": ["0", "3"], "ill": ["1", "0"], "age": ["0.5", ""]}
    assert read_manifest(files) == (files, table)
    assert labels(patients) == ([0, 3], "int32", None)


def test_a_class_that_also_names_a_folder(tmp_path):
    for name in ("AD", "CN"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "scan.nii").touch()
    assert labels(graded(tmp_path, "CN|AD|CN")) == ([1, 0, 1], "int32", ("AD", "CN"))


@pytest.mark.parametrize(
    ("cells", "classes", "wanted"),
    [
        ("4| 2 |3.0", None, ([4, 2, 3], "int32", None)),
        ("0,5|-2", None, ([0.5, -2], "float32", None)),
        ("mild|none|Mild |mild", ["mild", "none"], ([0, 1, 0, 0], "int32", ("mild", "none"))),
        ("Low|high", None, ([1, 0], "int32", ("high", "Low"))),
        ("low|HIGH", ["low", "mid", "high"], ([0, 2], "int32", ("low", "mid", "high"))),
        ("Aa|AA|NA", ["AA", "Aa", "NA"], ([1, 0, 2], "int32", ("AA", "Aa", "NA"))),
        ("-1|04|4.0", [4, -1], ([1, 0, 0], "int32", (4, -1))),
        ("TRUE|0", [False, True], ([1, 0], "int32", (False, True))),
    ],
)
def test_labels(tmp_path, cells, classes, wanted):
    assert labels(graded(tmp_path, cells), classes) == wanted


@pytest.mark.parametrize(
    ("cells", "classes", "message"),
    [
        ("a||b", None, "P1: ''"),
        ("1|n/a", None, "P1: 'n/a'"),
        ("a|c", ["a", "b"], "P1: 'c'"),
        ("1|2|?", None, "'?', among numbers"),
        ("1|-1", None, "start at 0"),
        ("1,234|2,345", None, "decimals or thousands"),
        ("1|4294967297", None, "too large"),
        ("a\nP0;0.nii;b", None, "listed twice"),
    ],
)
def test_unclear_labels_are_errors(tmp_path, cells, classes, message):
    with pytest.raises(DataError) as error:
        labels(read_patients(graded(tmp_path, cells)), classes)
    assert message in str(error.value)


def test_wrong_label_options(tmp_path):
    manifest = read_manifest(graded(tmp_path, "a|b"))
    for label, classes in [("image", None), ("who grade", "ab"), ("who grade", ["a", "a"])]:
        with pytest.raises(UsageError, match="classes" if classes else "who grade"):
            per_patient(*manifest, label, classes)
    with pytest.raises(UsageError, match="classes is empty"):
        per_patient(*manifest, "who grade", [])
