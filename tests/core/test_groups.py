"""No person is on both sides of a split."""

import numpy as np
import pytest

import tfpipe
from tests.volumes.common import save
from tfpipe import DataError, UsageError, chexnet

PATIENT = np.arange(60) // 3
OPTIONS = {"global_batch_size": 4}
BY_PATIENT = [[9, 10, 11, 15, 16, 17], [0, 1, 2, 12, 13, 14], [3, 4, 5, 6, 7, 8]]
SINGLY = [[5, 8, 9, 10, 15, 17], [0, 4, 6, 7, 11, 13], [1, 2, 3, 12, 14, 16]]


def assert_apart(data, owner, **options):
    """`owner` has each example's person, by its `index`."""
    for rest, fold in data.split(**options):
        assert not set(owner[rest.index]) & set(owner[fold.index])


def folds(data, **options):
    return [fold.index.tolist() for _, fold in data.split(**options)]


@pytest.fixture
def manifest(tmp_path):
    """Twenty scans of three slices. Each person has two ids, and spreadsheets have been at it."""
    rows = ["patient,Person,image,atlas"]
    save(tmp_path / "atlas.nii", np.ones((2, 2, 3), np.float32))
    for number in range(20):
        save(tmp_path / f"{number}.nii", np.ones((2, 2, 3), np.float32))
        rows.append(f"S{number},{'0' * (number % 2)}{number // 2},{number}.nii,atlas.nii")
    (tmp_path / "m.csv").write_text("\n".join(rows))
    return tmp_path / "m.csv"


@pytest.mark.parametrize("by", [None, "patient", "Person"])
def test_a_persons_slices_and_patches(manifest, by):
    assert_apart(tfpipe.from_volumes(manifest, **OPTIONS), PATIENT // 2, by=by)
    assert_apart(tfpipe.from_patches(manifest, 2, per_patient=3, **OPTIONS), PATIENT // 2, by=by)


def test_split_patients_obeys_the_person_column(manifest):
    for train, test in tfpipe.split_patients(manifest):
        assert not {int(name[1:]) // 2 for name in train} & {int(name[1:]) // 2 for name in test}


def test_sessions_and_ids_that_share_a_file(tmp_path):
    for number in range(20):
        anatomy = tmp_path / f"sub-{number // 2}/ses-{number % 2}/anat"
        anatomy.mkdir(parents=True)
        save(anatomy / "T1w.nii", np.ones((2, 2, 3), np.float32))
    sessions = tfpipe.volumes.read_patients(tmp_path)
    assert_apart(tfpipe.from_volumes(sessions, **OPTIONS), PATIENT // 2, by="patient")
    halves = [{name: sessions[name] for name in list(sessions)[first::2]} for first in (0, 1)]
    joined = tfpipe.concat([tfpipe.from_volumes(half, **OPTIONS) for half in halves])
    assert_apart(joined, PATIENT % 10)
    scans = [files["T1w"] for files in sessions.values()]
    readers = {f"R{number:02}": {"image": scans[number // 2]} for number in range(20)}
    assert_apart(tfpipe.from_volumes(readers, **OPTIONS), PATIENT // 2)


def test_x_rays(converted):
    for options in ({}, {"columns": []}):
        data = chexnet.load(converted, "all", **OPTIONS, **options)
        assert_apart(data, chexnet.load(converted, "all", **OPTIONS).columns["patient"])


def test_arrays_records_and_texts_that_name_their_patients(tmp_path):
    arrays = tfpipe.from_source({"x": np.arange(60), "Patient ID": PATIENT}, **OPTIONS)
    tfpipe.write_records(arrays, tmp_path / "r")
    rows = ["text,patient_id", *(f"a note,P{number}" for number in PATIENT)]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    for data in (
        arrays,
        arrays.select(range(7, 50)),
        tfpipe.from_records(tmp_path / "r-*", **OPTIONS),
        tfpipe.from_text(tmp_path / "t.csv", str.encode, **OPTIONS),
    ):
        assert_apart(data, PATIENT)


def test_an_items_samples_and_an_example_that_was_joined_twice():
    assert_apart(tfpipe.from_source([[{"x": n}] * 3 for n in range(20)], **OPTIONS), PATIENT)
    data = tfpipe.from_source(np.arange(30), **OPTIONS)
    assert_apart(tfpipe.concat([data, data]), np.arange(60) % 30)


def test_a_patient_that_is_unknown_is_refused():
    items = tfpipe.from_source([{"patient": n, "x": 0} for n in PATIENT], **OPTIONS)
    with pytest.raises(UsageError, match=r"'patient'.*columns=.*by=False"):
        items.split()
    gaps = tfpipe.from_source(PATIENT, columns={"patient": ["", *"ab" * 29, "c"]}, **OPTIONS)
    with pytest.raises(DataError, match="by=False"):
        gaps.split(2)
    assert len(items.split(by=False)) == len(gaps.split(by=False)) == 5


def test_splits_that_were_right_stay_the_same():
    """As tfpipe 0.2.0 made them."""
    data = tfpipe.from_source(PATIENT[:18], columns={"patient": PATIENT[:18]}, **OPTIONS)
    assert folds(data, folds=3, by="patient") == folds(data, folds=3) == BY_PATIENT
    assert folds(data, folds=3, by=False) == SINGLY


def test_a_fold_that_lacks_a_class_is_named(capsys):
    label = np.isin(PATIENT, [0, 1, 2, 3, 4]) + 2 * (PATIENT == 9)
    data = tfpipe.from_source({"label": label, "patient": PATIENT}, **OPTIONS)
    data.split(stratify="label")
    assert not capsys.readouterr().err
    lacking = [n for n, (_, fold) in enumerate(data.split()) if 1 not in fold.columns["label"]]
    said = capsys.readouterr().err
    assert lacking and f"class 1 is missing from part {', '.join(map(str, lacking))}" in said
    assert "class 2" not in said


def test_x_rays_without_patients_are_refused(cli, phantoms, tmp_path):
    rows = [row.split(",") for row in phantoms[1].read_text().splitlines()]
    (tmp_path / "t.csv").write_text("\n".join(",".join([row[0], *row[2:]]) for row in rows))
    command = "convert", "--images", phantoms[0], "--labels", tmp_path / "t.csv", "--size", 8
    assert "--patient-column" in cli(*command, "--out", tmp_path / "d", status=2)
    cli(*command, "--out", tmp_path / "d", "--no-patients")
    (tmp_path / "mrn.csv").write_text("image,MRN,Mass\na,x,1\nb,x,0\nc,NA,0\n")
    with pytest.raises(DataError, match="line 4: the patient id is empty"):
        chexnet.read_labels(tmp_path / "mrn.csv")
