import csv
import gzip

import pytest

from tests.support import shared
from tfpipe import DataError
from tfpipe.chexnet import FINDINGS, read_labels
from tfpipe.chexnet.conversion import split_by_patient

CLEAN = """\
Image Index,Finding Labels,Follow-up #,Patient ID
a.png,Mass|Pleural_Thickening,0,13
b.png,No Finding,1,13
c.png,Hernia,0,7
"""
FLAGS = "image,patient,B,A\na.png,1,1,0\nb.png,2,0,1\nc.png,3,0,0\n"


@pytest.fixture
def read(tmp_path):
    def call(text):
        (tmp_path / "labels.csv").write_bytes(text.encode())
        return read_labels(tmp_path / "labels.csv", no_patients=True)

    return call


def named(labels):
    return {
        e.image: (
            e.patient,
            {name for name, flag in zip(labels.classes, e.label, strict=True) if flag},
        )
        for e in labels.examples
    }


@pytest.fixture(scope="module")
def nih():
    return read_labels(shared("cxr/labels/Data_Entry_2017_v2020.csv.gz"))


def test_nihs_whole_table(nih):
    with gzip.open(shared("cxr/labels/Data_Entry_2017_v2020.csv.gz"), "rt") as file:
        rows = list(csv.DictReader(file))
    assert nih.classes == FINDINGS and len(rows) == 112_120
    assert named(nih) == {
        r["Image Index"]: (r["Patient ID"], set(r["Finding Labels"].split("|")) - {"No Finding"})
        for r in rows
    }


@pytest.mark.parametrize("folder", ["arnoweng", "onehot", "variants"])
def test_other_projects_files_agree_with_nih(nih, folder):
    truth = named(nih)
    for path in shared(f"cxr/labels/{folder}").iterdir():
        labels = read_labels(path)
        assert labels.classes == FINDINGS
        agree = []
        for image, (patient, findings) in named(labels).items():
            assert patient == truth[image][0]
            kept_one = "cs598" in path.name and findings and findings < truth[image][1]
            agree.append(bool(kept_one) or findings == truth[image][1])
        assert sum(agree) > 0.99 * len(agree), path  # the files stem from older NIH tables


@pytest.mark.parametrize(
    "change",
    [
        lambda t: "\ufeff" + t.replace("\n", "\r\n"),
        lambda t: t.replace(",", ";"),
        lambda t: t.replace(",", "\t"),
        lambda t: "Chest X-rays, second export\n\n" + t,
        lambda t: "Image,,,\n" + t.replace("\n", ",,\n,,,\n"),
        lambda t: (
            t.upper().replace("A.PNG", "a.png").replace("B.PNG", "b.png").replace("C.PNG", "c.png")
        ),
        lambda t: t.replace("|", " | ").replace("l_T", "l T").replace(",", " , "),
        lambda t: t.replace(",13", ",00000013").replace(",7", ",7.0"),
        lambda t: t + t,
    ],
)
def test_files_as_people_save_them(read, change):
    assert named(read(change(CLEAN))) == {
        "a.png": ("13", {"Mass", "Pleural_Thickening"}),
        "b.png": ("13", set()),
        "c.png": ("7", {"Hernia"}),
    }


def test_the_classes_of_flag_columns(read):
    assert read(FLAGS).classes == ("B", "A")
    assert read(FLAGS.replace(",0", ",0.0").replace(",1\n", ",TRUE\n")) == read(FLAGS)
    assert read(FLAGS.replace(",0", ",0.00e+00").replace(",1\n", ",1E+00\n")) == read(FLAGS)
    mixed = read(",image,hernia,Old,No Finding,MASS,note\n0,a.png,1,0,0,0,x\n1,b.png,0,1,1,0,y\n")
    assert mixed.classes == ("Mass", "Old", "Hernia")
    assert mixed.examples[0].label == (0, 0, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("Hernia", "Hernya"), "line 4: 'Hernya' is not one of"),
        (CLEAN.replace("Hernia", ""), "line 4: the findings are empty"),
        (CLEAN.replace(",7", ","), "line 4: the patient id is empty"),
        (CLEAN + "a.png,Mass,0,13\n", "line 5: a.png has other labels .* line 2"),
        (FLAGS.replace("2,0,1", "2,-1,1"), "line 3: B is '-1'"),
        (FLAGS.replace("2,0,1", "2,0,"), "line 3: A is empty"),
        (FLAGS.replace("B,A", "A,a"), "2 columns named"),
        ("a.png 0 1\nb.png 1 1\n", "no label table"),
        ("Image Index,Patient ID\n", "no rows"),
    ],
)
def test_what_is_ambiguous_is_named(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def patients(parts):
    return [{example.patient for example in part} for part in parts.values()]


def test_random_splits_go_by_patient(nih):
    train, val, test = patients(split_by_patient(nih.examples, 0, {}))
    assert not (train & val or train & test or val & test)
    assert [round(len(part) / 30_805, 3) for part in (train, val, test)] == [0.7, 0.1, 0.2]
    assert patients(split_by_patient(nih.examples[::-1], 0, {}))[2] == test
    assert patients(split_by_patient(nih.examples, 1, {}))[2] != test


def test_the_official_lists(nih, tmp_path):
    lists = {"train": shared("cxr/labels/train_val_list.txt")}
    lists["test"] = shared("cxr/labels/test_list.txt")
    parts = split_by_patient(nih.examples, 0, lists)
    assert (len(parts["train"]) + len(parts["val"]), len(parts["test"])) == (86_524, 25_596)
    assert not patients(parts)[0] & patients(parts)[1]

    (tmp_path / "test.txt").write_text("Test images\n\n00000001_000.PNG\n")
    with pytest.raises(DataError, match=r"patient 1: test, (train|val)"):
        split_by_patient(nih.examples, 0, {"test": tmp_path / "test.txt"})
