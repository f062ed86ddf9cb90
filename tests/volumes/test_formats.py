import gzip
import os
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import tfpipe
from tests.support import shared
from tests.volumes.common import canonical, pipeline, read, save
from tfpipe import DataError
from tfpipe.imaging import reading

VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
AFFINE = np.array([[0, 0, -2.5, 30], [1.5, 0, 0, -10], [0, -1, 0, 5], [0, 0, 0, 1]])


def test_every_real_scan_gives_nibabels_voxels():
    patterns = ("*.nii*", "*.hdr", "*.mgz")
    files = [path for pattern in patterns for path in sorted(shared("volumes").rglob(pattern))]
    assert len(files) > 100
    for number, path in enumerate(files):
        expected = nibabel.load(path).get_fdata().astype(np.float32)
        voxels = reading.read_voxels(reading.read_header(path)).astype(np.float32)
        np.testing.assert_array_equal(voxels, expected.reshape(voxels.shape), str(path))
        if "formats" in path.parts or number % 20 == 0:
            volume = read({"image": path}, nan=-7, global_batch_size=64)["image"]
            np.testing.assert_array_equal(volume, np.nan_to_num(canonical(path), nan=-7))


@pytest.mark.parametrize("name", ["d2n_generic", "d2n_rle", "siemens_sag"])
def test_dicom_equals_its_reference(name, tmp_path):
    (reference,) = shared(f"volumes/dicom/{name}").glob("*.nii*")
    for number, file in enumerate(sorted(shared(f"volumes/dicom/{name}/series").iterdir())):
        shutil.copy(file, tmp_path / f"{number * 3 % 7}")  # names that say nothing of the order
    both = read({"image": tmp_path, "reference": reference})
    np.testing.assert_array_equal(both["image"], both["reference"])
    np.testing.assert_array_equal(both["image"], canonical(reference))


def test_jpeg_2000_lines_up_with_its_mask():
    series = shared("volumes/dicom/totalseg_ct")
    both = read({"image": series, "mask": shared("volumes/totalseg/example_seg_dicom.nii.gz")})
    assert 30 < np.median(both["image"][both["mask"] == 5]) < 130  # the liver, in HU
    assert np.median(both["image"][both["mask"] == 0]) < -500


def test_real_defects_are_named(tmp_path):
    raw, dicom = shared("volumes/ms_raw/patient01"), shared("volumes/dicom")
    mixed = shutil.copytree(dicom / "d2n_generic/series", tmp_path / "mixed")
    shutil.copy(dicom / "siemens_sag/series/1.dcm", mixed)
    holed = shutil.copytree(dicom / "siemens_sag/series", tmp_path / "holed")
    (holed / "3.dcm").unlink()
    images = {
        "tilt": dicom / "ge_ct_tilt",
        "mixed": mixed,
        "holed": holed,
        "lost": tmp_path / "no.nii",
    }
    images["raw"] = raw / "study1_FLAIR.nii.gz"
    patients = {name: {"image": path, "mask": raw / "gt.nii.gz"} for name, path in images.items()}
    with pytest.raises(DataError, match="5 of 5 patients") as error:
        tfpipe.from_volumes(patients, global_batch_size=1)
    said = [
        "tilt: .*gaps .* uneven",
        "mixed: .*mixes 2 series",
        "holed: .*uneven",
        "lost: .*No such",
    ]
    for pattern in [*said, r"raw: .*another grid.*\d mm apart.*resample=True"]:
        error.match(pattern)


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd", ".npy"])
def test_other_formats_line_up_with_nifti(tmp_path, suffix):
    nifti, other = save(tmp_path / "a.nii", VOXELS, AFFINE), tmp_path / f"b{suffix}"
    if suffix == ".npy":
        np.save(other, VOXELS)
    else:
        sitk.WriteImage(sitk.ReadImage(str(nifti)), str(other), useCompression=True)
    both = read({"image": nifti, "mask": other})
    np.testing.assert_array_equal(both["mask"], canonical(nifti))
    assert len(reading.read_header(other).parts) == (2 if suffix in (".nhdr", ".mhd") else 1)


@pytest.mark.parametrize("axis", ["axial", "coronal", "sagittal"])
def test_a_mask_stored_another_way_lines_up(tmp_path, axis):
    image = save(tmp_path / "a.nii.gz", VOXELS, AFFINE)
    turned = nibabel.load(image).as_reoriented([[2, -1], [0, 1], [1, -1]])
    noisy = turned.affine + np.pad([[3e-4]], ((0, 3), (3, 0)))
    mask = save(tmp_path / "b.nii.gz", turned.get_fdata(dtype="f4") * 0.99999, noisy)
    both = read({"image": image, "mask": mask}, [0, 1, 3], axis=axis)
    expected = canonical(image).take([0, 1, 3], ["sagittal", "coronal", "axial"].index(axis))
    assert both["mask"].dtype == np.int32
    np.testing.assert_equal(both, {"image": expected, "mask": expected})


def test_another_grid_is_refused_or_resampled(tmp_path):
    shifted = np.eye(4) + np.pad([[2.0]], ((0, 3), (3, 0)))
    files = {
        "image": save(tmp_path / "a.nii", VOXELS),
        "mask": save(tmp_path / "b.nii", VOXELS, shifted),
    }
    with pytest.raises(DataError, match=r"Patient P: .*2\.00 mm apart"):
        pipeline(files)
    mask = read(files, resample=True)["mask"][..., 0]
    np.testing.assert_array_equal(mask, np.concatenate([0 * VOXELS[:2], VOXELS[:2]]))


def test_soft_masks_and_nans_need_saying_so(tmp_path):
    soft = {"mask": save(tmp_path / "soft.nii", np.full((2, 2, 2), 0.25, "f4"))}
    with pytest.raises(DataError, match=r"0\.25.*soft_masks"):
        read(soft)
    assert (read(soft, soft_masks=["mask"], normalize="zscore")["mask"] == 0.25).all()
    with pytest.raises(DataError, match=r"nan\.nii has 8 voxels that are NaN"):
        read({"image": save(tmp_path / "nan.nii", np.full((2, 2, 2), np.nan, "f4"))})


@pytest.mark.parametrize(("side", "message"), [(30_000, "above the limit"), (900, "truncated")])
def test_a_header_that_claims_too_much(tmp_path, side, message):
    header = nibabel.Nifti1Header()
    header.set_data_shape((side,) * 3)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(99)))
    with pytest.raises(DataError, match=message):
        pipeline({"image": tmp_path / "a.nii.gz"})


def test_gzip_in_several_members(tmp_path):
    plain = save(tmp_path / "a.nii", VOXELS).read_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(plain[:400]) + gzip.compress(plain[400:]))
    np.testing.assert_array_equal(read({"image": tmp_path / "a.nii.gz"})["image"][..., 0], VOXELS)


def test_damage_after_the_wanted_slices_is_noticed(tmp_path):
    path = save(tmp_path / "a.nii.gz", np.random.default_rng(0).random((40, 40, 40), "f4"))
    os.truncate(path, path.stat().st_size - 2)
    with pytest.raises(DataError, match=r"a\.nii\.gz can't be read"):
        read({"image": path}, [0])
