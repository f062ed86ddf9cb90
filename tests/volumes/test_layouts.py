import json

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

from tfpipe import DataError, split_patients
from tfpipe.imaging import layouts
from tfpipe.imaging.manifest import read_manifest
from tfpipe.volumes import read_patients


def make(root, names):
    """Empty files: a layout is known by its names."""
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def read(root, inner=""):
    return {
        name: {k: " ".join(str(p.relative_to(root)) for p in paths) for k, paths in files.items()}
        for name, files in read_patients(root / inner).items()
    }


def dicom(path, series):
    path.parent.mkdir(parents=True, exist_ok=True)
    image, writer = sitk.Image(2, 2, sitk.sitkInt16), sitk.ImageFileWriter()
    image.SetMetaData("0020|000e", f"1.2.3.{series}")
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    writer.SetFileName(str(path))
    writer.Execute(image)


NNUNET = " ".join(
    f"imagesTr/{case}_0000.nii.gz imagesTr/{case}_0001.nii.gz labelsTr/{case}.nii.gz"
    for case in ("c", "case_0001")
)
LISTED = [
    {"image": f"./imagesTr/{case}.nii.gz", "label": f"./labelsTr/{case}.nii.gz"}
    for case in ("c", "case_0001")
]
V1 = {"modality": {"0": "T2", "1": "ADC"}, "training": LISTED}
V2 = {"channel_names": {"0": "T2", "1": "ADC"}, "file_ending": ".nii.gz"}


@pytest.mark.parametrize("about", [None, V1, V2])
def test_nnunet(tmp_path, monkeypatch, about):
    make(tmp_path, NNUNET + " imagesTs/t_0000.nii.gz imagesTs/t_0001.nii.gz imagesTr/._c.nii.gz")
    if about:
        (tmp_path / "dataset.json").write_text(json.dumps(about))
    assert read(tmp_path) == {
        case: {
            "image": f"imagesTr/{case}_0000.nii.gz imagesTr/{case}_0001.nii.gz",
            "label": f"labelsTr/{case}.nii.gz",
        }
        for case in ("c", "case_0001")
    }
    assert read(tmp_path, "imagesTs") == {
        "t": {"image": "imagesTs/t_0000.nii.gz imagesTs/t_0001.nii.gz"}
    }
    monkeypatch.chdir(tmp_path.parent)
    given = f"{tmp_path.name}/{'dataset.json' if about else ''}"
    assert read_patients(given) == read_patients(tmp_path)
    (tmp_path / "imagesTs/t_0001.nii.gz").unlink()
    with pytest.raises(DataError, match="t_0001 is missing"):
        read(tmp_path, "imagesTs")
    (tmp_path / "imagesTr/c_0001.nii.gz").unlink()
    with pytest.raises(DataError, match=r"c_0001 is missing|c has c_0000"):
        read_patients(given)


def test_a_channel_that_every_case_lacks(tmp_path):
    make(tmp_path, "imagesTr/a_0000.nii.gz labelsTr/a.nii.gz")
    assert list(read(tmp_path)) == ["a"]
    (tmp_path / "dataset.json").write_text(json.dumps(V2))
    with pytest.raises(DataError, match="a_0001 is missing"):
        read(tmp_path)


def test_ids_that_end_like_channels(tmp_path):
    names = ["case_0000", "case_0001"]
    for folder in ("imagesTr", "labelsTr", "imagesTs", "other/images"):
        make(tmp_path, " ".join(f"{folder}/{name}.nii" for name in names))
    (tmp_path / "dataset.json").write_text('{"modality": {"0": "CT"}}')
    assert read(tmp_path) == {
        n: {"image": f"imagesTr/{n}.nii", "label": f"labelsTr/{n}.nii"} for n in names
    }
    assert list(read(tmp_path, "imagesTs")) == list(read(tmp_path, "other")) == names


@pytest.mark.parametrize(
    ("home", "endings"),
    [
        ("HGG/Brats18_CBICA_AAB_1", "_flair _t1 _t1ce _t2 _seg"),
        ("BraTS2021_00005", "_flair _t1 _t1ce _t2 _seg"),
        ("BraTS-GLI-00005-001", "-t2f -t1n -t1c -t2w -seg"),
    ],
)
def test_brats(tmp_path, home, endings):
    case = home.rpartition("/")[2]
    *images, label = (f"{home}/{case}{ending}.nii.gz" for ending in endings.split())
    make(tmp_path, " ".join([*images, label, "survival_data.csv"]))
    wanted = {case: {"image": " ".join(images), "label": label}}
    assert read(tmp_path) == read(tmp_path, home) == wanted
    assert read_manifest(tmp_path)[1] == ({"grade": ["HGG"]} if "/" in home else {})
    (tmp_path / label).unlink()
    assert read(tmp_path) == {case: {"image": " ".join(images)}}
    make(tmp_path, " ".join(images[1:]).replace(case, "other"))
    with pytest.raises(DataError, match="other has no flair"):
        read(tmp_path)


def test_a_persons_visits_in_brats_stay_together(tmp_path):
    for case in (f"BraTS-GLI-0000{n}-00{visit}" for n in range(4) for visit in range(2)):
        make(tmp_path, " ".join(f"{case}/{case}-{c}.nii" for c in ("t2f", "t1n", "t1c", "t2w")))
    for _, test in split_patients(tmp_path, 4):
        assert len({name[:-4] for name in test}) == 1


def test_bids(tmp_path):
    for n, session in ((n, session) for n in range(4) for session in "ab"):
        at = f"sub-{n}/ses-{session}/anat/sub-{n}_ses-{session}"
        make(tmp_path, f"{at}_T1w.nii.gz {at}_T1w.json {at}_FLAIR.nii.gz sub-{n}/func/bold.nii")
        make(tmp_path, f"derivatives/manual/{at}_label-L_mask.nii derivatives/prep/{at}_T1w.nii")
    rows = "".join(f"sub-{n}\t{50 + n}\n" for n in (2, 1, 0, 9))
    (tmp_path / "participants.tsv").write_text("participant_id\tAge\n" + rows)
    at = "sub-1/ses-b/anat/sub-1_ses-b"
    assert read(tmp_path)["sub-1_ses-b"] == {
        "FLAIR": f"{at}_FLAIR.nii.gz",
        "T1w": f"{at}_T1w.nii.gz",
        "mask": f"derivatives/manual/{at}_label-L_mask.nii",
    }
    assert read_manifest(tmp_path)[1]["age"] == ["50", "50", "51", "51", "52", "52", "", ""]
    for _, test in split_patients(dict(read_patients(tmp_path).items()), 4):
        assert len(test) == 2 and len(set(read_manifest(test)[1]["subject"])) == 1
    make(tmp_path, f"derivatives/second/{at}_label-L_mask.nii")
    with pytest.raises(DataError, match="both count as"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("a/imaging.nii a/segmentation.nii a/instances/x.nii", {"a": "imaging segmentation"}),
        ("p1/p1_ct.nii p1/GT.nii p2/ct_p2.nii p2/GT.nii", {"p1": "GT ct", "p2": "GT ct"}),
        ("a/a.nii a/a_seg.nii a/a.png", {"a": "image seg"}),
        ("a/x.nii b/y.nii", {"a": "image", "b": "image"}),
        ("a/em/1.png a/em/2.png a/mask.zarr/.zarray", {"a": "em mask"}),
        ("a.nii b.hdr b.img c.ome.zarr/.zattrs notes.txt", dict.fromkeys("abc", "image")),
        ("a/1.png a/2.png b/1.png b/2.png", {"a": "image", "b": "image"}),
        ("a_0000.nii a_0001.nii b_0000.nii b_0001.nii", {"a": "image", "b": "image"}),
        ("c_0000.nii c_0031.nii", {"c_0000": "image", "c_0031": "image"}),
        ("sub-1/anat/sub-1_T2w.nii", {"sub-1": "T2w"}),
        ("images/a.zarr/.zarray labels/a.nii", {"a": "image label"}),
    ],
)
def test_patients_and_keys(tmp_path, names, wanted):
    assert layouts.recognises(make(tmp_path, names))
    found = read_patients(tmp_path)
    assert {name: " ".join(sorted(files)) for name, files in found.items()} == wanted
    assert all(p.exists() for files in found.values() for paths in files.values() for p in paths)


def test_a_scan_that_few_cases_have_is_left_out_with_a_warning(tmp_path, capsys):
    make(tmp_path, "a/FLAIR.nii a/T1.nii b/FLAIR.nii c/FLAIR.nii d/notes.txt")
    assert read(tmp_path) == {name: {"FLAIR": f"{name}/FLAIR.nii"} for name in "abc"}
    warned = capsys.readouterr().err
    assert "T1" in warned and "d holds no scan" in warned


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("c_0000.nii c_0001.nii", "two patients, or channels"),
        ("a_0000.nii a_0001.nii b_0000.nii", "b_0001 is missing"),
        ("imagesTr/a_0000.nii imagesTr/b_0000.nii labelsTr/a.nii", "b has no label"),
        ("imagesTr/a_0000.nii labelsTr/a.nii labelsTr/b.nii", "b_0000 is missing"),
        ("a.nii a_seg.nii", "a_seg is named like a mask"),
        ("a_t1.nii a_t2.nii b_t1.nii b_t2.nii", "a_t1 is named like"),
        ("scans/a.nii scans/b.nii masks/a.nii masks/b.nii", "masks is named like"),
        ("train/a.nii test/b.nii", "test is named like"),
        ("AD/a.nii AD/b.nii CN/c.nii CN/d.nii", "no file names in common"),
        ("a/ct.nii a/seg.nii b/ct.nii c/ct.nii", "b has no seg"),
        ("a/ct.nii a/pet.nii b/ct.nii", "b has no pet"),
        ("a/ct.nii b/ct.nii c/pet.nii", "c has no ct"),
        ("FLAIR.nii GOLD_STANDARD.nii", "GOLD_STANDARD is named like a mask"),
        ("a/ct.nii a/ct.nii.gz", "both count as 'ct'"),
        ("a.nii b/ct.nii", "both scans"),
        ("notes.txt", "holds no patients"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        read(make(tmp_path, names))


@pytest.mark.parametrize(
    "names",
    [
        ".zarray 0/0/0",
        "zarr.json 0/zarr.json 1/zarr.json",
        ".zgroup 0/.zarray labels/.zgroup",
        "info 4_4_40/0-64_0-64_0-64",
        "1.png 2.png",
        "1.dcm 2.dcm",
        "train-00000-of-00002.tfrecord train-00001-of-00002.tfrecord",
        "train/shard-0 test/shard-0",
    ],
)
def test_one_volume_or_other_data_is_not_recognised(tmp_path, names):
    assert not layouts.recognises(make(tmp_path, names))


def test_tiffs_are_sections_or_scans(tmp_path):
    for shape, patients in [((5, 6), False), ((2, 5, 6), True)]:
        for name in ("1.tif", "2.tiff"):
            tifffile.imwrite(tmp_path / name, np.zeros(shape, "u1"))
        assert layouts.recognises(tmp_path) == patients
    assert read(tmp_path) == {"1": {"image": "1.tif"}, "2": {"image": "2.tiff"}}


def test_dicom_folders(tmp_path):
    dicom(tmp_path / "a/ct/IM1", 1)
    dicom(tmp_path / "b/ct/IM1", 1)
    assert not layouts.recognises(tmp_path)
    dicom(tmp_path / "b/ct/IM1", 2)
    assert read(tmp_path) == {name: {"ct": f"{name}/ct"} for name in "ab"}
    make(tmp_path, "a/mask.nii b/mask.nii")
    assert read(tmp_path)["b"] == {"ct": "b/ct", "mask": "b/mask.nii"}
    for name in "ab":
        (tmp_path / name / "ct/IM1").rename(tmp_path / name / "IM1")
    assert read(tmp_path)["b"] == {"image": "b", "mask": "b/mask.nii"}
