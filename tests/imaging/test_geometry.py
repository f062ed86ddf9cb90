"""Geometry survives every reader and writer, and a doubtful layout is refused."""

import json
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tensorstore as ts
import tifffile
import torch
import zarr
from ome_zarr_models.v05.image import Image as OmeImage
from PIL import Image

import tfpipe
from tests.support import shared
from tests.volumes.common import OBLIQUE, canonical, pipeline, read, save
from tfpipe import DataError, UsageError, chunks, volumes
from tfpipe.imaging import geometry
from tfpipe.imaging.volume import whole_box

VOXELS = np.random.default_rng(0).integers(1, 200, (10, 6, 7), np.uint8)


def place(path):
    image = sitk.ReadImage(str(path))
    return np.array([*image.GetOrigin(), *image.GetSpacing(), *image.GetDirection()])


def predicted(path, folder):
    data = pipeline({"image": path})
    return volumes.save_predictions(data, tfpipe.predict(lambda x: x, data), folder)["P"]


@pytest.mark.parametrize("store", ["a.zarr", "a.ome.zarr", "a.precomputed"])
def test_an_oblique_affine_survives_a_store(tmp_path, store):
    source = save(tmp_path / "a.nii.gz", VOXELS, OBLIQUE)
    chunks.save(source, tmp_path / store)
    chunks.save(chunks.crop(tmp_path / store, (1, 2, 3)), tmp_path / "b.nii.gz")
    expected = nibabel.load(source).slicer[3:-3, 2:-2, 1:-1]
    np.testing.assert_allclose(
        nibabel.load(tmp_path / "b.nii.gz").affine, expected.affine, atol=1e-5
    )
    np.testing.assert_array_equal(read({"image": tmp_path / store})["image"], canonical(source))
    np.testing.assert_allclose(
        place(predicted(tmp_path / store, tmp_path)), place(source), atol=1e-4
    )


@pytest.mark.parametrize("codes", [(1, 1), (1, 2), (2, 4), (1, 0), (0, 2), (0, 0)])
def test_both_forms_of_a_nifti_are_kept(tmp_path, codes):
    image, moved = nibabel.Nifti1Image(VOXELS, None), OBLIQUE.copy()
    moved[:3, 3] += (10, -5, 3)
    image.set_qform(OBLIQUE, codes[0])
    image.set_sform(moved, codes[1])
    nibabel.save(image, source := tmp_path / "a.nii")
    chunks.save(source, tmp_path / "a.zarr")
    chunks.save(tmp_path / "a.zarr", tmp_path / "b.nii")
    for path in (predicted(source, tmp_path), tmp_path / "b.nii"):
        np.testing.assert_allclose(place(path), place(source), atol=1e-4)
        np.testing.assert_allclose(
            nibabel.load(path).affine, nibabel.load(source).affine, atol=1e-4
        )
        np.testing.assert_array_equal(nibabel.load(path).get_fdata(), VOXELS)
    chunks.save(chunks.crop(source, 1), tmp_path / "c.nii")
    expected = nibabel.load(source).slicer[1:-1, 1:-1, 1:-1].affine
    np.testing.assert_allclose(nibabel.load(tmp_path / "c.nii").affine, expected, atol=1e-4)


@pytest.mark.parametrize(("unit", "step"), [("meter", 0.002), ("micron", 2000), ("mm", 2)])
def test_a_niftis_unit_gives_the_true_voxel_size(tmp_path, unit, step):
    image = nibabel.Nifti1Image(VOXELS, np.diag([step, step, step, 1]))
    image.header.set_xyzt_units(unit, "sec")
    nibabel.save(image, source := tmp_path / "a.nii")
    mask = save(tmp_path / "b.nii", VOXELS, image.affine)  # without a unit, as masks often are
    assert read({"image": source, "mask": mask}, spacing=1)["mask"].shape == (20, 12, 14, 1)
    assert chunks.open_volume(source).voxel_size == (2e6,) * 3
    assert chunks.evaluate(source, mask)["foreground"]["dice"] == 1
    chunks.save(source, tmp_path / "c.nii")
    for path in (predicted(source, tmp_path), tmp_path / "c.nii"):
        assert sitk.ReadImage(str(path)).GetSpacing() == pytest.approx((2, 2, 2))


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"metadata": None}])
def test_a_tiff_of_appended_blocks_has_them_all(tmp_path, options):
    for block in np.split(VOXELS, 2):
        tifffile.imwrite(tmp_path / "a.tif", block, append=True, **options)
    np.testing.assert_array_equal(chunks.open_volume(tmp_path / "a.tif").read()[..., 0], VOXELS)
    tifffile.imwrite(tmp_path / "a.tif", VOXELS[:5, :5], append=True, **options)
    with pytest.raises(DataError, match="isn't plainly one stack"):
        chunks.open_volume(tmp_path / "a.tif")


def test_other_tiff_layouts(tmp_path):
    path = tmp_path / "a.tif"
    for section in VOXELS:
        tifffile.imwrite(path, section, append=True)
    np.testing.assert_array_equal(chunks.open_volume(path).read()[..., 0], VOXELS)
    for compression in (None, "zlib"):
        planar = {"photometric": "rgb", "planarconfig": "separate"}
        tifffile.imwrite(path, VOXELS[:3], compression=compression, **planar)
        np.testing.assert_array_equal(chunks.open_volume(path).read()[..., 0], VOXELS[:3])
    for axes in ("CYX", "TYX"):
        tifffile.imwrite(path, VOXELS, imagej=True, metadata={"axes": axes})
        with pytest.raises(DataError, match=f"axes {axes}"):
            chunks.open_volume(path)
    about = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    tifffile.imwrite(path, VOXELS, imagej=True, resolution=(2, 4), metadata=about)
    assert chunks.open_volume(path).voxel_size == (3000, 250, 500)
    tifffile.imwrite(path, VOXELS, imagej=True, metadata=about | {"unit": "pixel"})
    assert chunks.open_volume(path).voxel_size == (1, 1, 1)
    about = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3}
    tifffile.imwrite(path, VOXELS, ome=True, metadata=about)
    assert chunks.open_volume(path).voxel_size == (3000, 250, 500)


@pytest.mark.parametrize(("names", "good"), [("XYZ", True), ("cyx", False), ("yxc", False)])
def test_a_zarrs_axes_count_by_their_names(tmp_path, names, good):
    zarr.create_array(tmp_path, data=VOXELS, dimension_names=list(names))
    if good:
        np.testing.assert_array_equal(chunks.open_volume(tmp_path).read()[..., 0], VOXELS.T)
    else:
        with pytest.raises(DataError, match="a volume has z, y and x"):
            chunks.open_volume(tmp_path)


def test_contours_beside_a_series_are_passed_over_and_a_cut_slice_is_not(tmp_path):
    slices = sorted(shared("volumes/dicom/totalseg_ct/series").iterdir(), key=position)[:3]
    for path in slices:
        shutil.copy(path, tmp_path)
    expected = read({"image": tmp_path})["image"]
    for kind, modality in (("RTStructureSetStorage", "RTSTRUCT"), ("BasicTextSRStorage", "SR")):
        other = pydicom.Dataset()
        other.SOPClassUID, other.Modality = getattr(pydicom.uid, kind), modality
        other.SOPInstanceUID = other.SeriesInstanceUID = pydicom.uid.generate_uid()
        other.save_as(tmp_path / f"0{modality}.dcm", implicit_vr=True, enforce_file_format=True)
    dose = pydicom.dcmread(slices[0])
    dose.Modality, dose.SeriesInstanceUID = "RTDOSE", pydicom.uid.generate_uid()
    dose.save_as(tmp_path / "dose.dcm")
    assert expected.shape[2] == 3
    np.testing.assert_array_equal(read({"image": tmp_path})["image"], expected)
    cut = pydicom.dcmread(slices[2], stop_before_pixels=True)
    cut.save_as(tmp_path / slices[2].name)
    with pytest.raises(DataError, match=r"damaged|can't be read"):
        read({"image": tmp_path})


def position(path):
    return float(pydicom.dcmread(path, stop_before_pixels=True).ImagePositionPatient[2])


def test_inference_reads_dicom_and_nrrd(tmp_path):
    folder = shared("volumes/dicom/siemens_sag")
    (reference,) = folder.glob("*.nii*")
    sitk.WriteImage(sitk.ReadImage(str(reference)), str(tmp_path / "a.nrrd"))
    for source in (folder / "series", tmp_path / "a.nrrd"):
        chunks.save(source, tmp_path / "out.nii")
        both = read({"image": tmp_path / "out.nii", "reference": reference})
        np.testing.assert_array_equal(both["image"], both["reference"])


def test_training_reads_and_inspect_shows_every_format(cli, tmp_path):
    (tmp_path / "sections").mkdir()
    for z, section in enumerate(VOXELS):
        Image.fromarray(section).save(tmp_path / f"sections/{z}.png")
    tifffile.imwrite(tmp_path / "a.tif", VOXELS)
    for name in ("a.zarr", "a.ome.zarr", "a.precomputed"):
        chunks.save(VOXELS, tmp_path / name)
    np.save(tmp_path / "a.npy", VOXELS.T)
    sitk.WriteImage(
        sitk.ReadImage(str(save(tmp_path / "a.nii.gz", VOXELS.T))), str(tmp_path / "a.nrrd")
    )
    for path in list(tmp_path.iterdir()):
        np.testing.assert_array_equal(read({"image": path})["image"][..., 0], VOXELS.T, str(path))
        assert "7 x 6 x 10" in cli("inspect", path, "--out", tmp_path / "seen.png")
    series = shared("volumes/dicom/totalseg_ct")
    assert "512 x 512" in cli("inspect", series, "--out", tmp_path / "seen.png")
    with pytest.raises(DataError, match="states no voxel size"):
        pipeline({"image": tmp_path / "a.tif"}, spacing=1)


@pytest.mark.parametrize("labels", [False, True])
def test_ome_zarr_is_valid_and_its_levels_lie_in_place(tmp_path, labels):
    ramp = np.broadcast_to(np.arange(96, dtype="f4"), (4, 64, 96))
    volume = chunks.cutout(chunks.open_volume(ramp, voxel_size=(40, 8, 4)), np.s_[1:, :, 16:])
    chunks.save(chunks.threshold(volume, 50) if labels else volume, tmp_path, format="ome-zarr")
    group = zarr.open_group(tmp_path, mode="r")
    levels = OmeImage.from_zarr(group).attributes.ome.multiscales[0].datasets
    assert len(levels) == 3
    for level in levels:
        scale, shift = level.coordinateTransformations
        row = group[level.path][0, 0, 0]
        where = (shift.translation[3] + scale.scale[3] * np.arange(len(row))) / 4
        np.testing.assert_array_equal(row, where > 50 if labels else where)
    back = chunks.open_volume(tmp_path)
    assert (back.voxel_size, back.offset, back.labels) == ((40, 8, 4), (1, 0, 16), labels or None)


def test_an_ome_zarr_that_starts_between_voxels(tmp_path):
    zarr.create_array(tmp_path / "a/s0", data=VOXELS, zarr_format=2)
    moves = [
        {"type": "scale", "scale": [2, 1, 1]},
        {"type": "translation", "translation": [1, 0, 0]},
    ]
    image = {
        "axes": [{"name": name, "unit": "centimeter"} for name in "zyx"],
        "datasets": [{"path": "s0", "coordinateTransformations": moves}],
        "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 3]}],
    }
    (tmp_path / "a/.zattrs").write_text(json.dumps({"multiscales": [image]}))
    chunks.save(tmp_path / "a", tmp_path / "a.nii")
    np.testing.assert_allclose(
        nibabel.load(tmp_path / "a.nii").affine @ [1, 1, 1, 1], [30, 10, 30, 1]
    )


def test_grids_are_compared_before_scoring(tmp_path):
    result = save(tmp_path / "a.nii", VOXELS % 3, OBLIQUE)
    nibabel.save(nibabel.load(result).as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "b.nii")
    assert chunks.evaluate(result, tmp_path / "b.nii")["2"]["dice"] == 1
    with pytest.raises(DataError, match=r"another grid.* 5\.00 mm apart"):
        chunks.evaluate(
            result, save(tmp_path / "c.nii", VOXELS % 3, OBLIQUE + np.pad([[5]], ((0, 3), (3, 0))))
        )
    with pytest.raises(DataError, match="another grid"):
        chunks.evaluate(result, chunks.open_volume(VOXELS.T % 3, voxel_size=(9e6,) * 3))
    assert chunks.evaluate(result, VOXELS.T % 3)["2"]["dice"] == 1


@pytest.mark.parametrize("want", [(10, 13, 3), (4, 15, 7), (23, 2, 2)])
def test_resampling_is_pytorchs_antialiased_linear_in_any_box(want):
    values = VOXELS[..., None].astype("f4")
    resized = geometry.resized_reader(values.__getitem__, VOXELS.shape, want, nearest=False)
    expected = torch.from_numpy(values[..., 0])
    for size in (want[1:], (want[2], want[0]), want[:2]):  # it takes two axes at a time
        expected = torch.nn.functional.interpolate(
            expected[None], size, mode="bilinear", antialias=True
        )
        expected = expected[0].permute(1, 2, 0)
    whole = resized(whole_box(want))
    np.testing.assert_allclose(whole[..., 0], expected, atol=1e-3)
    box = tuple(slice(n // 2, n) for n in want)
    np.testing.assert_array_equal(resized(box), whole[box])
    nearest = geometry.resized_reader(values.__getitem__, VOXELS.shape, want, nearest=True)(
        whole_box(want)
    )
    expected = torch.nn.functional.interpolate(
        torch.from_numpy(VOXELS)[None, None], want, mode="nearest-exact"
    )
    np.testing.assert_array_equal(nearest[..., 0], expected[0, 0])


def test_a_scan_that_is_moved_onto_another_grid_keeps_its_edges(tmp_path):
    coarse = np.diag([2.0, 2, 2, 1])
    coarse[:3, 3] = 0.5
    files = {
        "image": save(tmp_path / "a.nii", np.ones((8, 8, 10), "f4")),
        "other": save(tmp_path / "b.nii", np.full((4, 4, 4), 7, "f4"), coarse),
    }
    moved = read(files, resample=True)["other"]
    assert (moved[:, :, :8] == 7).all() and not moved[:, :, 8:].any()


def test_a_format_is_named_or_refused(tmp_path):
    with pytest.raises(UsageError, match="ome-zarr"):
        chunks.save(VOXELS, tmp_path, format="ome")
    ts.open(
        {"driver": "zarr3", "kvstore": f"file://{tmp_path}/c"},
        create=True,
        dtype="complex64",
        shape=(2, 2, 2),
    ).result()
    with pytest.raises(DataError, match="not real numbers"):
        pipeline({"image": tmp_path / "c"})
