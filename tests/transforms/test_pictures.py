"""Which fields the steps take for images and masks, wrong amounts, and slices of scans."""

import nibabel
import numpy as np
import pytest

import tfpipe
from tests.transforms.common import noise, transformed
from tfpipe import UsageError, volumes
from tfpipe import transforms as T
from tfpipe.core import scan_preparation

PIXELS = noise((6, 8)) // 2
STEPS = T.Flip("x", p=1), T.Brightness((0.2, 0.2))


def roles(example, **options):
    batch = transformed(example, *STEPS, **options)
    fields = example if isinstance(example, dict) else dict(zip("xy", example, strict=False))

    def role(before, after):
        if np.array_equal(before, after):
            return "other"
        return "mask" if np.array_equal(before[:, ::-1], after) else "image"

    return [role(value, batch[name][0]) for name, value in fields.items()]


def test_names_and_types_decide():
    assert roles({"photo": PIXELS, "seg_liver": PIXELS, "t1": PIXELS}) == ["image", "mask", "image"]
    assert roles({"radiograph": PIXELS, "label": np.arange(3.0)}) == ["image", "other"]
    assert roles({"radiograph": PIXELS, "inside": PIXELS > 60}) == ["image", "mask"]
    assert roles((PIXELS, PIXELS.astype(np.int64))) == ["image", "mask"]
    assert roles((PIXELS, PIXELS), masks="y") == ["image", "mask"]
    assert roles((PIXELS, PIXELS), images=["x", "y"]) == ["image", "image"]
    assert roles({"image": PIXELS, "boxes": np.eye(4)}, images="image", masks=[]) == [
        "image",
        "other",
    ]


def test_keys_pick_fields_also_inside_a_dict():
    example = {"scan": {"image": PIXELS, "mask": PIXELS}, "image": PIXELS}
    batch = transformed(example, T.Flip("x", p=1, keys=["scan.image", "scan.mask"]), T.Flip("y", 0))
    np.testing.assert_array_equal([*batch["scan"].values()], [[PIXELS[:, ::-1]]] * 2)
    np.testing.assert_array_equal(batch["image"][0], PIXELS)


@pytest.mark.parametrize(
    ("example", "step", "message"),
    [
        ((PIXELS, PIXELS), T.Flip("x"), "can't tell whether 'y'.*masks="),
        ({"image": PIXELS, "boxes": np.eye(4)}, T.Flip("x"), "'boxes'.*images="),
        ({"image": PIXELS, "boxes": np.eye(4, dtype=int)}, T.Flip("x"), "size differs.*images="),
        ({"image": noise((3, 6, 8))}, T.Flip("x"), "channels last"),
        ({"image": noise((1, 6, 8))}, T.Blur(), "channels last"),
        ({"image": noise((6, 6, 6, 6, 1))}, T.Flip("x"), r"\(height, width"),
        ({"label": 1}, T.Noise(), "found no image"),
        ({"image": PIXELS}, T.Noise(keys="photo"), "keys names 'photo'"),
        ({"image": PIXELS, "mask": PIXELS}, T.Noise(keys="mask"), "labels of the mask"),
        ({"image": PIXELS}, T.Flip("z"), "can't mirror 'z'"),
        ({"image": PIXELS}, T.Affine(fill=-1), "can't hold the fill -1"),
        ({"image": PIXELS}, T.Erase(fill=300), "can't hold the fill 300"),
        ({"image": PIXELS, "mask": PIXELS}, T.Affine(mask_fill=-1), "'mask' is uint8"),
    ],
)
def test_what_is_unclear_is_refused(example, step, message):
    with pytest.raises(UsageError, match=message):
        transformed(example, step)


def test_padding_is_not_taken_for_pixels():
    items = [{"image": noise((5 + n, 8))} for n in range(4)]
    data = tfpipe.from_source(items, global_batch_size=2, collate=tfpipe.sources.pad)
    with pytest.raises(UsageError, match="padding"):
        data.transform(T.Resize((4, 4)))


@pytest.mark.parametrize(
    "wrong",
    [
        "Flip('h')", "Flip('')", "Flip(1)", "Flip('x', p=1.5)", "Flip('x', p='1')",
        "Flip('x', keys=[1])", "Affine(-10)", "Affine((10, 5))", "Affine((1, 2, 3, 4))",
        "Affine(np.nan)", "Affine(True)", "Affine(scale=1.1)", "Affine(scale=(0, 1))",
        "Affine(shift=16)", "Affine(fill='black')", "Affine(mask_fill=0.5)", "Elastic(-1)",
        "Elastic(cells=0)", "Elastic(cells=10**6)", "RandomResizedCrop(0)", "Resize(2.5)",
        "Resize([1])", "Resize(10**6)", "CenterCrop(None)", "RandomResizedCrop(8, area=0.5)",
        "RandomResizedCrop(8, area=(0.5, 2))", "RandomResizedCrop(8, aspect=(0, 1))",
        "Brightness(30)", "Contrast(1.2)", "Contrast((-1, 1))", "Gamma(-0.1)", "Gamma((0, 1))",
        "Noise(10)", "Blur(np.inf)", "LowResolution(0)", "LowResolution(2)", "Colour(hue=200)",
        "Colour(2)", "Erase(area=(0.1, 2))", "RandAugment(15)", "RandAugment(count=0)",
    ],
)  # fmt: skip
def test_wrong_amounts(wrong):
    with pytest.raises(UsageError):
        eval(f"T.{wrong}")


@pytest.fixture
def patients(tmp_path):
    """Stored from right to left. Once turned to RAS, a voxel's value is 100 x + 10 y + z."""
    voxels = np.tensordot([100, 10, 1], np.indices((6, 6, 6)), 1).astype(np.float32)[::-1]
    files = {"image": tmp_path / "ct.nii", "truth": tmp_path / "truth.nii"}
    for path, values in zip(files.values(), (voxels, voxels // 100), strict=True):
        nibabel.save(nibabel.Nifti1Image(values, np.diag([-1, 1, 1, 1])), path)
    return {"P": files}


@pytest.mark.parametrize(("axis", "own"), [("axial", "xy"), ("coronal", "xz"), ("sagittal", "yz")])
def test_the_axes_of_slices(patients, axis, own):
    data = tfpipe.from_volumes(patients, axis=axis, global_batch_size=6, neighbours=1)
    plain = next(data.batches())
    for name, unit in zip("xyz", (100, 10, 1), strict=True):
        if name not in own:
            with pytest.raises(UsageError, match="can't mirror"):
                data.transform(T.Flip(name))
            continue
        batch = next(data.transform(T.Flip(name, p=1)).batches())
        coordinate = plain["image"] // unit % 10
        np.testing.assert_array_equal(batch["image"], plain["image"] + unit * (5 - 2 * coordinate))
        np.testing.assert_array_equal(batch["truth"][..., 0], batch["image"][..., 1] // 100)


def test_beyond_a_slice_lies_the_pad_value(patients):
    data = tfpipe.from_volumes(patients, global_batch_size=6, pad_value=-1000)
    batch = next(data.transform(T.CenterCrop(8)).batches())
    assert {*batch["image"][:, 0].ravel()} == {-1000} and not batch["truth"][:, -1].any()
    sagittal = tfpipe.from_volumes(patients, axis="sagittal", global_batch_size=6, pad_value=-1000)
    with pytest.raises(UsageError, match="to each part"):
        tfpipe.concat([data, sagittal]).transform(T.Flip("y"))


def test_segment_knows_which_steps_prepare_its_input(patients, tmp_path):
    data = tfpipe.from_volumes(patients, global_batch_size=6)

    def count(*steps):
        return scan_preparation.of_pipeline(data.transform(*steps))["maps"]

    def merge_labels(example, rng):
        return {**example, "truth": example["truth"].clip(0, 1)}

    assert not count(T.Flip("x"), T.Affine(10), T.Noise(), T.RandomResizedCrop(6), merge_labels)
    assert not count(lambda example, rng: {**example, "image": example["image"] + rng.random()})
    assert count(lambda example, rng: {**example, "image": example["image"] / 2})
    assert count(T.Resize(8), T.CenterCrop(6), T.Flip("x")) and count(T.RandomResizedCrop(4))
    with pytest.raises(UsageError, match="transform"):
        volumes.segment(
            np.negative, patients, out=tmp_path / "masks", like=data.transform(T.Resize(4))
        )
    with pytest.raises(UsageError, match="without transforms"):
        volumes.save_predictions(data.transform(T.Flip("x")), np.zeros((6, 6, 6)), tmp_path)


def test_a_failure_names_the_patient_the_file_and_the_slice(patients):
    def fail(example, rng):
        assert example["slice"] != 4
        return example

    data = tfpipe.from_volumes(patients, global_batch_size=2, shuffle=False).transform(fail)
    with pytest.raises(
        tfpipe.DataError, match=r"Example 4 \(Patient P, .*ct.nii, slice 4\) failed"
    ):
        list(data.batches())


def discs(folder, *spacings):
    """For each spacing, a slice with a disc of 40 mm across."""
    patients = {}
    for number, spacing in enumerate(spacings):
        x, y = (np.indices((96, 96)) - 47.5) * np.reshape(spacing, (2, 1, 1))
        disc = np.float32(np.hypot(x, y) < 20)[..., None]
        patients[f"P{number}"] = {"image": folder / f"{spacing}.nii"}
        nibabel.save(
            nibabel.Nifti1Image(disc, np.diag([*spacing, 5, 1])), folder / f"{spacing}.nii"
        )
    return tfpipe.from_volumes(patients, global_batch_size=4)


def as_it_is(example, rng):
    assert example.keys() >= {"image", "slice"} and not any(k.startswith("_") for k in example)
    return example


@pytest.mark.parametrize("before", [[], [T.Resize((48, 96))], [T.Resize((96, 40)), as_it_is]])
@pytest.mark.parametrize("workers", [0, 1])
def test_slices_turn_in_millimetres(tmp_path, before, workers):
    parts = [discs(tmp_path, (0.5, 1.5), (2, 0.5)), discs(tmp_path, (1, 1), (1, 0.5))]
    data = tfpipe.concat([part.transform(T.Flip("x")) for part in parts])
    still = next(data.transform(*before).batches())["image"]
    turned = next(data.transform(*before, T.Affine((50, 90)), workers=workers).batches())["image"]
    assert np.abs(turned - still).sum(axis=(1, 2, 3)).max() < 0.15 * still.sum(axis=(1, 2, 3)).max()


def test_slices_that_a_part_has_stretched_dont_turn_later(tmp_path):
    part = discs(tmp_path, (1, 1)).transform(T.Resize((20, 40)))
    joined = tfpipe.concat([part, part])
    assert next(joined.transform(T.Affine(shift=0.1)).batches())["image"].shape[1:3] == (20, 40)
    for step in (T.Affine(10), T.RandAugment()):
        with pytest.raises(UsageError, match="to each part"):
            joined.transform(step)
