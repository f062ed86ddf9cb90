"""The steps in 3D: on arrays, and on patches that are sampled from their scans."""

import time

import numpy as np
import pytest
import torchio
from monai import transforms as monai
from scipy import ndimage

import tfpipe
from tests.support import column, shared
from tests.transforms.common import assert_uniform, changed, scene, transformed
from tests.volumes.common import save
from tfpipe import UsageError, World, chunks
from tfpipe import transforms as T

SHAPE = (40, 44, 36)
PAD = -7.0


def coordinates(shape):
    return np.moveaxis(np.indices(shape, np.float32), 0, -1)


def labels(shape):
    return np.random.default_rng(0).integers(1, 5, shape).astype(np.uint8)


def patients(folder, shape=SHAPE, spacing=(1, 1, 1), name="P"):
    """The image's channels are each voxel's own place."""
    affine = np.diag([*spacing, 1.0])
    voxels = {"image": coordinates(shape), "mask": labels(shape)}
    return {name: {k: save(folder / f"{name}{k}.nii", v, affine) for k, v in voxels.items()}}


def patches(people, size=12, **options):
    options = {"global_batch_size": 4, "per_patient": 8, "pad_value": PAD, **options}
    return tfpipe.from_patches(people, size, **options)


def in_order(data, epochs=1):
    steps = list(data.batches(epochs))
    order = np.argsort(column(steps, "index"), kind="stable")
    return {name: column(steps, name)[order] for name in steps[0]}


def matrix_of(image):
    """The affine map that has given this patch of `coordinates`, from voxels well inside."""
    is_inside = ((image > 0) & (image < image.max(axis=(0, 1, 2)))).all(axis=-1)
    places = np.argwhere(is_inside)
    return np.linalg.lstsq(np.c_[places, np.ones(len(places))], image[is_inside])[0].T


@pytest.mark.parametrize("where", ["files", "few", "cache", "store"])
def test_a_rotated_patch_has_the_scans_voxels_out_to_its_corners(tmp_path, where):
    people = patients(tmp_path)
    if where == "store":
        for key, path in people["P"].items():
            chunks.save(path, tmp_path / f"{key}.zarr")
            people["P"][key] = tmp_path / f"{key}.zarr"
    cache = tmp_path / "cache" if where == "cache" else None
    data = patches(people, per_patient=64 if where == "files" else 24, cache_dir=cache)
    found = in_order(data.transform(T.Affine(rotate=(30, 30))))
    inner = 0
    for image, mask, corner in zip(found["image"], found["mask"], found["corner"], strict=True):
        matrix = matrix_of(image)
        np.testing.assert_allclose(matrix[:, :3] @ matrix[:, :3].T, np.eye(3), atol=1e-4)
        np.testing.assert_allclose(matrix @ [5.5, 5.5, 5.5, 1], corner + 5.5, atol=1e-3)
        at = np.moveaxis(coordinates((12,) * 3) @ matrix[:, :3].T + matrix[:, 3], -1, 0)
        nearest = ndimage.map_coordinates(labels(SHAPE), at, order=0, mode="grid-constant")
        is_clear = (np.abs(at % 1 - 0.5) > 0.01).all(axis=0)
        np.testing.assert_array_equal(mask[is_clear, 0], nearest[is_clear])
        np.testing.assert_array_equal(image[..., 0] == PAD, mask[..., 0] == 0)
        if corner.min() >= 4 and (corner + 16 <= SHAPE).all():
            inner += 1
            for axis in range(3):
                steps = np.linalg.norm(np.diff(image, axis=axis), axis=-1)
                np.testing.assert_allclose(steps, 1, atol=1e-4)
    assert inner > 3 and (found["mask"] == 0).any()


STEPS = [
    T.Noise(0.01), T.Affine(25, 0.3, 0.1), T.Flip("xyz"), T.Elastic(2), T.CenterCrop((10, 8, 6)),
    T.Blur(), T.DeepSupervision([2]),
]  # fmt: skip


def test_the_patches_are_the_same_however_they_are_read(tmp_path):
    people = patients(tmp_path) | patients(tmp_path, (13, 9, 14), (1, 2, 3), "small")
    wanted = in_order(patches(people).transform(*STEPS), 2)
    assert wanted["mask_1"].shape == (32, 5, 4, 3, 1)
    cached = patches(people, cache_dir=tmp_path / "cache")
    for data in (
        cached.transform(*STEPS),
        cached.transform(*STEPS[:2]).transform(*STEPS[2:], workers=1),
        patches(people, global_batch_size=1).transform(*STEPS),
    ):
        np.testing.assert_equal(in_order(data, 2), wanted)
    of_rank = next(patches(people, world=World(1, 2)).transform(*STEPS).batches(2, 5))
    np.testing.assert_array_equal(of_rank["image"], wanted["image"][2 * of_rank["index"] + 1])


@pytest.mark.parametrize("cached", [False, True])
def test_steps_before_the_geometry_and_joins_leave_no_empty_corner(tmp_path, cached):
    cache = tmp_path / "cache" if cached else None
    parts = [patches(patients(tmp_path, name=n), per_patient=24, cache_dir=cache) for n in "AB"]
    steps = T.Noise(1e-6), T.Affine((40, 45)), T.CenterCrop(10)
    found = in_order(tfpipe.concat(parts).transform(*steps))
    is_inner = ((found["corner"] >= 4) & (found["corner"] + 16 <= SHAPE)).all(axis=1)
    assert is_inner.sum() > 8 and found["mask"][is_inner].all()


def test_the_report_counts_resampling_in_the_source_as_transforming(tmp_path):
    data = patches(patients(tmp_path), 36).transform(T.Elastic())
    start = time.process_time_ns()
    in_order(data, 3)
    assert data.source.totals["transform_cpu_ns"] > (time.process_time_ns() - start) / 3


def test_unshuffled_patches_stay_in_place_and_turn_anew(tmp_path):
    first, second = patches(patients(tmp_path), per_patient=4, shuffle=False).transform(
        T.Affine(30)
    ).batches(2)  # fmt: skip
    np.testing.assert_array_equal(first["corner"], second["corner"])
    assert (first["image"] != second["image"]).any(axis=(1, 2, 3, 4)).all()


@pytest.mark.parametrize("steps", [[T.Affine(15)], None])
def test_five_millimetres_stay_five_in_thick_slices(tmp_path, steps):
    spacing = np.array([0.5, 0.5, 7.5])
    data = patches(patients(tmp_path, (60, 60, 12), spacing), (24, 24, 6), per_patient=16)
    augment = tfpipe.volumes.augment(zoom=0, intensity=0)
    found = in_order(data.transform(*steps) if steps else data.random_map(augment))
    for image in found["image"]:
        in_millimetres = spacing[:, None] * matrix_of(image)[:, :3] / spacing
        np.testing.assert_allclose(np.linalg.svd(in_millimetres)[1] * 5, 5, atol=0.01)
        assert np.abs(in_millimetres - np.eye(3)).max() > 0.01


def test_elastic_and_blur_count_in_millimetres(tmp_path):
    spacing = (0.5, 1, 4)
    data = patches(patients(tmp_path, spacing=spacing), 20, per_patient=32)
    still, bent = in_order(data)["image"], in_order(data.transform(T.Elastic(3)))["image"]
    shifts = np.abs(np.where(bent == PAD, 0, bent - still)).max(axis=(0, 1, 2, 3)) * spacing
    assert (shifts > 1.2).all() and (shifts <= 3).all()

    image = scene((20, 20, 20), np.float32)
    people = {"P": {"image": save(tmp_path / "b.nii", image, np.diag([*spacing, 1.0]))}}
    blurred = in_order(patches(people, 20).transform(T.Blur((2, 2))))["image"][0, ..., 0]
    np.testing.assert_allclose(blurred, ndimage.gaussian_filter(image, (4, 2, 0.5)), atol=0.01)

    halved = patches(people, 20).transform(T.Resize(10))
    wanted = ndimage.gaussian_filter(in_order(halved)["image"][0, ..., 0], (2, 1, 0.25))
    for data in (halved, tfpipe.concat([halved, halved])):
        blurred = in_order(data.transform(T.Blur((2, 2))))["image"][0, ..., 0]
        np.testing.assert_allclose(blurred, wanted, atol=0.01)


def test_a_bend_is_scipys_cubic_spline():
    from tfpipe.transforms.volume_resampling import _shifts

    points = np.random.default_rng(0).uniform(-1, 1, (3, 7, 7, 7))
    found = _shifts(points, np.diag([0.25, 0.25, 0.5, 1]), [16, 12, 3]).reshape(3, 16, 12, 3)
    at = (np.indices((16, 12, 3)) + 0.5) * np.reshape([0.25, 0.25, 0.5], (3, 1, 1, 1)) + 1
    for of_axis, control in zip(found, points, strict=True):
        wanted = ndimage.map_coordinates(control, at, order=3, prefilter=False)
        np.testing.assert_allclose(of_axis, wanted, atol=0.01)


@pytest.mark.parametrize(("axis", "plane"), [("x", (1, 2)), ("y", (2, 0)), ("z", (0, 1))])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_each_angle_turns_about_its_axis_as_in_scipy(axis, plane, dtype):
    image = scene((13, 15, 11, 2), dtype)
    found = transformed({"image": image, "mask": image[..., 0] > 99}, T.Affine({axis: (33, 33)}))
    angle = 33 if plane[0] < plane[1] else -33  # SciPy sorts the axes
    wanted = ndimage.rotate(image / 1, angle, plane, reshape=False, order=1, mode="reflect")
    np.testing.assert_allclose(found["image"][0], wanted, atol=0.51 if dtype == np.uint8 else 0.01)
    assert found["image"].dtype == dtype and found["mask"].dtype == bool


def test_amounts_by_axis_are_uniform_and_apart():
    step = T.Affine(scale={"x": 0.2}, shift=(0, (0.05, 0.1), 0))
    matrices = np.array(list(map(matrix_of, changed(coordinates((12, 20, 6)), step, count=200))))
    assert_uniform(1 / matrices[:, 0, 0], 0.8, 1.2)
    assert_uniform(-matrices[:, 1, 3] / 20, 0.05, 0.1)
    np.testing.assert_allclose(matrices[:, 2], [[0, 0, 1, 0]] * 200, atol=1e-4)
    with pytest.raises(UsageError, match="rotate takes z; not x"):
        changed(scene((9, 9)), T.Affine((5, 0, 5)))
    with pytest.raises(UsageError, match="3 sides"):
        changed(coordinates((9, 9, 9)), T.CenterCrop((4, 4)))


def test_flips_and_crops_are_exact():
    image = scene((6, 5, 7, 2), np.float64) / 3
    found = changed(image, T.Flip("xyz"), count=64)
    assert len(np.unique(found, axis=0)) == 8
    np.testing.assert_array_equal(changed(image, T.Flip("xz", 1)), image[::-1, :, ::-1])
    np.testing.assert_array_equal(changed(image, T.CenterCrop((2, 5, 3))), image[2:4, :, 2:5])
    boxes = changed(coordinates((20, 20, 8)), T.RandomResizedCrop(None, (0.3, 0.6)), count=50)
    shares = [np.linalg.det(matrix_of(box[2:-2, 2:-2, 1:-1])[:, :3]) for box in boxes]
    assert 0.24 < min(shares) < 0.4 and 0.5 < max(shares) < 0.7


def test_resizing_down_smooths():
    stripes = np.indices((30, 30, 30, 1), np.float32).sum(axis=0) % 2
    np.testing.assert_allclose(changed(stripes, T.Resize(10))[1:-1, 1:-1, 1:-1], 0.5, atol=0.01)
    found = changed(coordinates((30, 24, 18)), T.Resize(6))
    assert found.shape == (10, 8, 6, 3)
    np.testing.assert_allclose(found[2:-2, 4, 3, 0], np.arange(7, 23, 3), atol=0.01)


@pytest.mark.parametrize("step", [T.Brightness(), T.Contrast(), T.Gamma(), T.Noise(), T.Colour()])
def test_what_looks_at_no_neighbour_is_as_in_2d(step):
    image = scene((6, 7, 8, 3), np.float32)
    flat = changed(image.reshape(42, 8, 3), step)
    np.testing.assert_allclose(changed(image, step), flat.reshape(image.shape), atol=1e-3)


def test_a_low_resolution_and_erasing_take_all_three_axes():
    image = scene((8, 12, 16, 1), np.float32)
    halved = image.reshape(4, 2, 6, 2, 8, 2).mean(axis=(1, 3, 5))
    wanted = ndimage.zoom(halved, 2, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(changed(image, T.LowResolution((0.5, 0.5)))[..., 0], wanted, 1e-4)
    erased = changed(image + 1, T.Erase((0.1, 0.2), (1, 1), p=1))[..., 0] == 0
    (box,) = ndimage.find_objects(erased.view(np.uint8))
    assert erased[box].all() and all(np.less(erased[box].shape, erased.shape))


def test_rand_augment_moves_a_volumes_planes_like_pictures():
    plane = scene((120, 102, 1), np.float32)
    volume = np.repeat(plane[:, :, None], 5, axis=2)
    step = T.RandAugment(6, 1)
    found, wanted = changed(volume, step, count=60), changed(plane, step, count=60)
    np.testing.assert_allclose(found, found[:, :, :, :1].repeat(5, axis=3), atol=0.01)
    assert np.median(np.abs(found[:, :, :, 2] - wanted), axis=(1, 2, 3)).max() < 3


@pytest.mark.parametrize(
    "transform", [monai.Flipd(["image", "mask"], 2), torchio.RandomFlip(2, flip_probability=1)]
)
def test_other_libraries_get_volumes(transform):
    example = {"image": coordinates((5, 6, 7)), "mask": labels((5, 6, 7))}
    found = transformed(example, T.External(transform))
    for name, value in example.items():
        np.testing.assert_array_equal(found[name][0], value[:, :, ::-1])


def test_deep_supervision_is_pytorchs_nearest_exact():
    import torch

    mask = labels((16, 12, 10, 1)).astype(np.int32)
    example = {"image": mask / 2, "label": mask}
    found = transformed(example, T.DeepSupervision([(2, 2, 1), 4]))
    assert found.keys() == {"image", "label", "label_1", "label_2", "index", "valid"}
    for name, size in [("label_1", (8, 6, 10)), ("label_2", (4, 3, 3))]:
        given = torch.tensor(mask[None, None, ..., 0] / 1)
        wanted = torch.nn.functional.interpolate(given, size, mode="nearest-exact")
        np.testing.assert_array_equal(found[name][0, ..., 0], wanted[0, 0])
    with pytest.raises(UsageError, match="found no mask"):
        transformed({"image": mask / 2}, T.DeepSupervision())


def test_a_preview_of_real_thick_slices(tmp_path):
    folder = shared("volumes/ms_raw/patient01")
    people = {"P": {"image": folder / "study1_FLAIR.nii.gz", "gt": folder / "gt.nii.gz"}}
    data = patches(people, (64, 64, 8), normalize="zscore", resample=True, foreground=1)
    sheet = T.preview(data.transform(*T.nnunet(), T.DeepSupervision()), tmp_path / "sheet.png")
    assert sheet.stat().st_size > 10**4
