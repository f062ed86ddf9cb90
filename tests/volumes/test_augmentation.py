import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

import tfpipe
from tests.volumes.common import save
from tfpipe import UsageError, World
from tfpipe import transforms as T
from tfpipe.volumes import augment

STILL = {"flip": 0, "rotate": 0, "zoom": 0, "intensity": 0}
ALL = {"flip": 0.5, "rotate": 30, "zoom": 0.2, "elastic": 1.5, "noise": 0.2, "gamma": 0.5}


def run(fields, before=None, size=4, world=None, **options):
    data = tfpipe.from_source(fields, global_batch_size=size, shuffle=False, world=world)
    steps = list((data.map(before) if before else data).random_map(augment(**options)).batches())
    return {key: np.concatenate([s[key][s["valid"]] for s in steps]) for key in steps[0]}


def scans(grid, rows=4):
    random = np.random.default_rng(0)
    return {
        "image": random.normal(size=(rows, *grid, 2)).astype("f4"),
        "mask": random.choice(np.int32([2, 5, 2**24 + 1]), (rows, *grid, 1)),
    }


def ramps(grid, rows=4):
    """An image of each voxel's own position, which then shows where it was read from."""
    return np.stack([np.moveaxis(np.indices(grid, "f4"), 0, -1)] * rows)


def fitted(read):
    """The matrix that gives these positions, from the voxels near the centre."""
    centre = tuple(side // 2 for side in read.shape[:-1])
    return np.stack([np.gradient(read, axis=a)[centre] for a in range(len(centre))], axis=1)


def test_it_reads_the_scan_also_after_other_steps(tmp_path):
    people = {"P": {"mask": save(tmp_path / "m.nii", np.ones((40, 40, 40), np.uint8))}}
    data = tfpipe.from_patches(people, 10, global_batch_size=16).transform(T.Flip("y"))
    batch = next(data.random_map(augment(rotate=45)).batches())
    is_inner = ((batch["corner"] >= 5) & (batch["corner"] <= 25)).all(axis=1)
    assert is_inner.any() and batch["mask"][is_inner].all()


def test_nothing_is_mirrored_by_default():
    found = run({"at": ramps((9, 9, 9), 32)}, intensity=0)
    assert all(np.linalg.det(fitted(at)) > 0 for at in found["at"])


@pytest.mark.parametrize("grid", [(20, 24), (8, 10, 6)])
def test_after_a_map_scans_still_turn_in_millimetres(tmp_path, grid):
    at = ramps((20, 24, 12), 1)[0]
    people = {"P": {"image": save(tmp_path / "a.nii", at, np.diag([1, 3, 5, 1]))}}
    if len(grid) == 2:
        data = tfpipe.from_volumes(people, global_batch_size=4)
    else:
        data = tfpipe.from_patches(people, grid, global_batch_size=4)
    spacing = np.array([1, 3, 5])[: len(grid)]
    for before in (data, data.map(dict)):
        batch = next(before.random_map(augment(zoom=0, intensity=0)).batches())
        for image in batch["image"]:
            matrix = spacing[:, None] * fitted(image[..., : len(grid)]) / spacing
            np.testing.assert_allclose(matrix @ matrix.T, np.eye(len(grid)), atol=1e-3)


@pytest.mark.parametrize("grid", [(20, 15), (14, 11, 9)])
def test_against_scipy(grid):
    fields = scans(grid) | {"at": ramps(grid), "soft": scans(grid)["image"]}
    zoom = 0.2 if len(grid) == 3 else 0.1  # a picture that shrinks more is smoothed
    found = run(fields, rotate=30, zoom=zoom, elastic=1.5, intensity=0, soft_masks="soft")
    assert found["mask"].dtype == np.int32 and set(found["mask"].flat) == {2, 5, 2**24 + 1}
    for row, at in enumerate(np.moveaxis(found["at"], -1, 1)):
        assert np.abs(at - np.indices(grid)).mean() > 0.2
        clear = (np.abs(at % 1 - 0.5) > 1e-2).all(axis=0)
        for key, order in [("image", 1), ("mask", 0), ("soft", 0)]:
            source = fields[key][row, ..., -1]
            wanted = ndimage.map_coordinates(source, at, order=order, mode="nearest")
            got = found[key][row, ..., -1]
            np.testing.assert_allclose(got[clear], wanted[clear], 0, 1e-4 * order)


@pytest.mark.parametrize(("axis", "plane"), [(0, (1, 2)), (1, (2, 0)), (2, (0, 1))])
def test_each_angle_turns_about_its_axis(axis, plane):
    fields = scans((13, 15, 11)) | {"at": ramps((13, 15, 11))}
    found = run(fields, **STILL | {"rotate": np.eye(3)[axis] * 40})
    angles = [np.degrees(np.arcsin(fitted(at)[plane])) for at in found["at"]]
    assert 5 < np.abs(angles).max() <= 40
    for before, after, angle in zip(fields["image"], found["image"], angles, strict=True):
        angle *= 1 if plane[0] < plane[1] else -1  # SciPy sorts the axes
        wanted = ndimage.rotate(before, angle, plane, reshape=False, order=1, mode="reflect")
        np.testing.assert_allclose(after, wanted, atol=1e-3)


@pytest.mark.parametrize("spacing", [(1, 3), (1, 1.5, 4)])
def test_rotation_is_rigid_in_millimetres_and_zoom_keeps_its_bounds(spacing):
    found = run({"at": ramps((21,) * len(spacing), 12)}, intensity=0, zoom=0.3, spacing=spacing)
    scales = []
    for at in found["at"]:
        matrix = np.diag(spacing) @ fitted(at) / spacing
        scales.append(1 / np.linalg.norm(matrix[0]))
        np.testing.assert_allclose(
            matrix @ matrix.T * scales[-1] ** 2, np.eye(len(matrix)), 0, 1e-4
        )
    assert 0.7 <= min(scales) < 0.95 and 1.05 < max(scales) <= 1.3


def test_flips_are_exact_and_each_axis_has_its_own_coin():
    fields = scans((6, 5, 4))
    for flip, axes in [(0, ()), (1, 1), ((0, 1, 1), (2, 3))]:
        found = run(fields, **STILL | {"flip": flip, "spacing": (0.7, 0.7, 3)})
        for key, value in fields.items():
            np.testing.assert_array_equal(found[key], np.flip(value, axes))
    found = run({"at": ramps((2, 2, 2), 64)}, **STILL | {"flip": (0.5, 0.5, 0.5)})
    assert len(np.unique(found["at"], axis=0)) == 8


def test_elastic_is_smooth_bounded_and_can_stay_in_plane():
    at = ramps((30, 30, 6), 8)
    fields = {"at": at, "mask": np.ones(at.shape, int)}  # which makes the faces reflect
    read = run(fields, **STILL, elastic=(6, 6, 0), spacing=(2, 2, 5))["at"]
    np.testing.assert_array_equal(read[..., 2], at[..., 2])
    assert 1.5 < np.abs(read - at).max() <= 3.001
    inner = read[:, 4:-4, 4:-4]
    assert np.linalg.det(np.stack(np.gradient(inner, axis=(1, 2, 3)), -1)).min() > 0.2


@pytest.mark.parametrize("grid", [(40, 30), (12, 10, 10)])
def test_gamma_and_noise_change_images_only(grid):
    fields = scans(grid, 8)
    fields["image"][..., 1] = -3
    fields["other"] = fields["image"]
    curved, noisy = run(fields, **STILL, gamma=1), run(fields, **STILL, noise=0.2)
    for found in (curved, noisy):
        np.testing.assert_array_equal(found["mask"], fields["mask"])
        np.testing.assert_array_equal(found["image"][..., 1], -3)
    powers = []
    for before, after in zip(fields["image"][..., 0], curved["image"][..., 0], strict=True):
        unit, bent = ((v - before.min()) / np.ptp(before) for v in (before, after))
        powers.append(np.log(np.median(bent)) / np.log(np.median(unit)))
        np.testing.assert_allclose(bent, unit ** powers[-1], atol=1e-3)
    assert 0.5 <= min(powers) < 0.9 and 1.1 < max(powers) <= 2
    added = [(noisy[k] - fields[k])[..., 0].reshape(8, -1) for k in ("image", "other")]
    assert 0.1 < added[0].std(axis=1).max() < 0.22
    assert abs(np.corrcoef(added[0].flat, added[1].flat)[0, 1]) < 0.05


@pytest.mark.parametrize("grid", [(13, 10), (9, 8, 7)])
def test_a_row_depends_on_its_seed_alone(grid):
    fields = scans(grid, 10) | {"corner": np.arange(30).reshape(10, 3), "label": np.arange(10.0)}
    whole = run(fields, size=10, **ALL)
    for key in ("corner", "label"):
        np.testing.assert_array_equal(whole[key], fields[key])
    for part in (run(fields, size=1, **ALL), run(fields, size=6, world=World(1, 2), **ALL)):
        for key in fields:
            np.testing.assert_array_equal(part[key], whole[key][part["index"]])


@pytest.mark.parametrize(("grid", "options"), [((9, 8), {}), ((9, 8), ALL), ((9, 8, 7), ALL)])
def test_fields_without_channels_and_of_other_types_move_too(grid, options):
    fields = scans(grid) | {"patient": np.arange(4), "corner": np.zeros((4, 3), int)}
    fields["image"] = fields["image"][..., :1]
    if len(grid) == 2:
        del fields["corner"]
    wanted = run(fields, **options)
    found = run(fields, lambda b: b | {"mask": b["mask"][..., 0] == 5}, **options)
    np.testing.assert_array_equal(found["mask"], wanted["mask"][..., 0] == 5)
    found = run(fields, lambda b: b | {k: b[k][..., 0] for k in ("image", "mask")}, **options)
    np.testing.assert_allclose(found["image"], wanted["image"][..., 0], atol=1e-5)


def test_sizes_that_only_the_running_graph_knows():
    def hidden(batch):
        arrays = {k: tf.numpy_function(np.copy, [batch[k]], batch[k].dtype) for k in fields}
        return {key: tf.ensure_shape(value, [None] * 5) for key, value in arrays.items()}

    fields = scans((6, 5, 4))
    np.testing.assert_array_equal(run(fields, hidden, **ALL)["mask"], run(fields, **ALL)["mask"])
    fields["mask"] = fields["mask"][:, 1:]
    with pytest.raises(tfpipe.DataError, match="size differs"):
        run(fields, hidden)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda mask: mask[:, 1:], {}),
        (lambda mask: mask[:, ::2, ::2, ::2], {}),
        (lambda mask: mask[:, :, :, 0, 0], {}),
        (lambda mask: mask[..., None], {}),
        (lambda mask: tf.sparse.from_dense(mask), {}),
        (lambda mask: {"inner": mask}, {}),
        (lambda mask: tf.numpy_function(np.copy, [mask], mask.dtype), {}),
    ],
)
def test_a_field_that_cannot_move_is_an_error(change, options):
    with pytest.raises(UsageError, match="'mask'"):
        run(scans((8, 6, 4)), lambda batch: batch | {"mask": change(batch["mask"])}, **options)


def test_keep(capsys):
    fields = scans((8, 6)) | {"affine": np.random.default_rng(0).random((4, 4, 4), "f4")}
    for keep in ((), "affine"):
        np.testing.assert_array_equal(run(fields, keep=keep)["affine"], fields["affine"])
        assert ("keep=" in capsys.readouterr().err) == (not keep)


@pytest.mark.parametrize(
    "options",
    [
        {"flip": 2},
        {"zoom": (0.1, 1)},
        {"noise": -1},
        {"gamma": (0.7, 1.5)},
        {"elastic": float("nan")},
        {"spacing": (1, 0)},
        {"spacing": (1, 1, 3)},
        {"rotate": (0, 0, 15)},
        {"noise": 0.1, "soft_masks": "image"},
    ],
)
def test_wrong_options(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        run(scans((8, 6)), **options)
