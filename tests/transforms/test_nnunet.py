import numpy as np
import pytest

import tfpipe
from tests.support import ROOT, column, program, require, run
from tests.transforms.common import assert_chance, assert_uniform, changed
from tests.transforms.test_volumes import coordinates, in_order, matrix_of, patches, patients
from tests.volumes.common import save
from tfpipe import transforms as T


def angles_and_scales(data, spacing):
    found = in_order(data.transform(*T.nnunet(None)[:2]))["image"]
    matrices = np.array([np.diag(spacing) @ matrix_of(image)[:, :3] / spacing for image in found])
    scales = np.linalg.norm(matrices, axis=1)
    return matrices / scales[:, None], scales


def test_cubes_turn_about_all_axes(tmp_path):
    data = patches(patients(tmp_path), 8, per_patient=1200, global_batch_size=200)
    turns, scales = angles_and_scales(data, (1, 1, 1))
    is_turned = np.abs(turns - np.eye(3)).max(axis=(1, 2)) > 1e-3
    is_scaled = np.abs(scales[:, 0] - 1) > 1e-3
    assert_chance(is_turned, 0.2)
    assert_chance(is_scaled, 0.2)
    assert_chance(is_turned & is_scaled, 0.04)
    assert_uniform(np.degrees(np.arcsin(turns[is_turned, 0, 2])), -30, 30)
    assert_uniform(scales[is_scaled, 2], 0.7, 1.4)


@pytest.mark.parametrize(
    ("spacing", "size", "across"),
    [((1, 1, 4), 8, 2), ((5, 1, 1), 8, 0), ((1, 1, 1), (16, 4, 16), 1)],
)
def test_thick_slices_turn_in_their_plane(tmp_path, spacing, size, across):
    people = patients(tmp_path, spacing=spacing)
    data = patches(people, size, per_patient=600, global_batch_size=200)
    turns, scales = angles_and_scales(data, spacing)
    np.testing.assert_allclose(turns[:, across], [np.eye(3)[across]] * 600, atol=1e-3)
    np.testing.assert_allclose(scales[:, across], 1, atol=1e-3)
    first, second = (axis for axis in range(3) if axis != across)
    degrees = np.degrees(np.arctan2(turns[:, first, second], turns[:, first, first]))
    assert_uniform(degrees[np.abs(degrees) > 0.01], -180, 180)

    coarse = in_order(data.transform(T.nnunet()[7]))["image"]
    still = in_order(data)["image"]
    np.testing.assert_allclose(coarse[..., across], still[..., across], atol=1e-4)
    assert np.abs(coarse - still).max() > 0.3


def test_slices_are_mirrored_along_the_axes_they_have(tmp_path):
    data = tfpipe.from_volumes(patients(tmp_path), [3], axis="sagittal", global_batch_size=1)
    mirrored = data.transform(T.nnunet()[2])
    assert len(np.unique(column(list(mirrored.batches(40)), "image"), axis=0)) == 4
    assert next(data.transform(*T.nnunet()).batches())["image"].shape == (1, 44, 36, 3)


def test_the_background_of_a_skull_stripped_scan_stays_zero(tmp_path):
    image = coordinates((12, 12, 12))[..., 0] * (np.indices((12, 12, 12))[1] > 5)
    people = {"P": {"image": save(tmp_path / "a.nii", image)}}
    for normalize, stays in [("nonzero", True), ("minmax", False)]:
        data = patches(people, normalize=normalize, per_patient=60, global_batch_size=60)
        found = in_order(data.transform(*T.nnunet()[3:]))["image"]
        assert found[:, :, :6].any() != stays


def test_channels_and_images_draw_apart():
    image = np.repeat(coordinates((6, 6, 6))[..., :1] + 1, 2, axis=-1)
    factors = changed(image, T.nnunet()[5], count=2000)[:, 0, 0, 0]
    factors = factors[factors[:, 0] != 1]
    assert abs(np.corrcoef(factors.T)[0, 1]) < 0.2 and len(factors) > 200


@pytest.mark.system
def test_the_distributions_are_those_of_nnunets_own_transforms():
    folder = ROOT / ".venv/nnunet"
    require((folder / "nnunetv2").exists(), "nnU-Net, which .ci/run installs")
    printed = run(program("with_nnunet"), env={"PYTHONPATH": f"{ROOT}:{folder}"}, timeout=900)
    assert printed.endswith("checked\n")
