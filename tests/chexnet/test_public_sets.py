"""The five public layouts, against what pandas makes of their tables."""

import ast
import gzip
import zipfile

import pandas as pd
import pytest

from tests.chexnet.drawn import BIRTH, NAME, draw, stored
from tests.support import shared
from tfpipe import chexnet


def table(name):
    return shared(f"cxr/other_sets/{name}.csv")


@pytest.fixture
def convert(cli, tmp_path):
    def call(files, labels, *options, status=0):
        images = draw(tmp_path / "images", files)
        given = ["--images", images, "--labels", labels, "--out", tmp_path / "data", "--size", 8]
        return cli("convert", *given, "--overwrite", *options, status=status)

    return call


def check(tmp_path, expected, drawn=None):
    """`expected` has a row for each image, and a column for each class."""
    drawn = list(expected.index if drawn is None else drawn)
    rows = expected.to_dict("index")
    assert chexnet.manifest(tmp_path / "data")["classes"] == list(expected.columns)
    assert stored(tmp_path / "data") == {name: (drawn.index(name), rows[name]) for name in rows}


def columns(tmp_path, split="all"):
    found = chexnet.load(tmp_path / "data", split, global_batch_size=1).columns
    return pd.DataFrame({k: v for k, v in found.items() if k != "label"}).set_index(
        "image/filename"
    )


@pytest.mark.parametrize(("policy", "value"), [("zeros", 0), ("ones", 1), ("ignore", -1)])
def test_chexpert(convert, tmp_path, policy, value):
    frame = pd.read_csv(table("chexpert"), index_col="Path")
    assert "--uncertain zeros|ones|ignore" in convert(frame.index, table("chexpert"), status=1)
    printed = convert(frame.index, table("chexpert"), "--uncertain", policy)
    check(tmp_path, frame.iloc[:, 5:].fillna(0).replace(-1, value))
    patients = frame.index.str.extract(r"patient(\d+)")[0]
    assert "CheXpert" in printed and f"{len(frame)} images of {patients.nunique()} pat" in printed
    found = columns(tmp_path).loc[frame.index]
    assert [*found["patient"]] == [*patients] and [*found["age"]] == [*frame["Age"]]
    assert [*found["sex"]] == [*frame["Sex"]]


def test_chexperts_frontal_views_with_five_classes(convert, tmp_path):
    frame = pd.read_csv(table("chexpert"), index_col="Path")
    five = ["Edema", "Atelectasis", "Pleural Effusion", "Cardiomegaly", "Consolidation"]
    options = ["--uncertain", "ones", "--blank", "ignore", "--classes", ",".join(five)]
    options += ["--where", "frontal/lateral=frontal", "--where", "Age>=40"]
    printed = convert(frame.index, table("chexpert"), *options)
    kept = frame[(frame["Frontal/Lateral"] == "Frontal") & (frame["Age"] >= 40)]
    check(tmp_path, kept[five].replace(-1, 1).fillna(-1), frame.index)
    assert f"Left out {(frame['Frontal/Lateral'] != 'Frontal').sum()} rows by --where" in printed


@pytest.mark.parametrize("first", range(3))
def test_mimic(convert, tmp_path, first):
    paths = [table(f"mimic-{name}") for name in ("labels", "metadata", "split")]
    labels, metadata, split = map(pd.read_csv, paths)
    files = [f"files/p99/p{p}/s{s}/{name}.jpg" for name, p, s, _ in metadata.to_numpy()]
    options = [paths.pop(first), "--join", *paths, "--uncertain", "ignore"]
    printed = convert(files, *options, status=1)
    assert "mimic-labels.csv has no row for it (--unlabelled" in printed
    assert "Left out 1 rows without labels" in convert(files, *options, "--unlabelled", "skip")
    frame = metadata.merge(labels).merge(split).set_index("dicom_id")
    classes = [name for name in labels.columns[2:] if name != "No Finding"]
    check(tmp_path, frame[classes].fillna(0), metadata["dicom_id"])
    for ours, theirs in {"train": "train", "val": "validate", "test": "test"}.items():
        found, expected = columns(tmp_path, ours), frame[frame["split"] == theirs]
        assert dict(found["viewposition"]) == dict(expected["ViewPosition"])
        assert dict(found["patient"].astype(int)) == dict(expected["subject_id"])


def test_rsna(convert, tmp_path):
    expected = pd.read_csv(table("rsna")).groupby("patientId")[["Target"]].max()
    printed = convert(expected.index + ".dcm", table("rsna"))
    check(tmp_path, expected.rename(columns={"Target": "Pneumonia"}))
    written = b"".join(p.read_bytes() for p in (tmp_path / "data").rglob("*") if p.is_file())
    for private in (NAME[:7], BIRTH):
        assert private.encode() not in written and private not in printed


@pytest.mark.parametrize("readers", [1, 2, 3])
def test_vindr(convert, tmp_path, readers):
    frame = pd.read_csv(table("vindr"))
    votes = frame.groupby(["image_id", "class_name"])["rad_id"].nunique().unstack(fill_value=0)
    votes = votes.drop(columns="No finding").sort_index(axis=1, key=lambda names: names.str.lower())
    convert(votes.index + ".dicom", table("vindr"), "--min-readers", readers)
    check(tmp_path, (votes >= readers).astype(int))


def test_padchest(convert, tmp_path):
    frame = pd.read_csv(table("padchest"), index_col="ImageID", dtype=str)
    assert "line 11: the findings are empty" in convert(frame.index, table("padchest"), status=1)
    convert(frame.index, table("padchest"), "--skip-bad")
    listed = frame["Labels"].dropna().map(ast.literal_eval).str.join("|")
    check(tmp_path, listed.str.get_dummies().drop(columns="normal"), frame.index)
    assert dict(columns(tmp_path)["patient"]) == dict(frame["PatientID"][listed.index])


@pytest.mark.parametrize("name", ["chexpert", "rsna", "vindr", "padchest"])
def test_packed_and_retyped_tables(name, tmp_path):
    def read(path):
        return chexnet.read_labels(path, uncertain="ignore", unlabelled="ignore")

    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table(name).read_bytes()))
    with zipfile.ZipFile(tmp_path / "b.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(table(name), "tables/labels.csv")
        archive.writestr("__MACOSX/tables/._labels.csv", "\0")
    frame = pd.read_csv(table(name), dtype=str).rename(columns=str.upper)
    text = frame.to_csv(sep=";", lineterminator="\r\n")
    (tmp_path / "c.csv").write_text(f"\ufeffExport;image\r\n\r\n{text}{text}", newline="")
    for path in tmp_path.iterdir():
        assert read(path) == read(table(name))
