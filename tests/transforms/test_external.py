"""Other libraries' transforms as steps."""

import albumentations as A
import monai.transforms as M
import numpy as np
import pytest
import torchio

import tfpipe
from tests.support import ROOT, column, program, require, run
from tests.transforms.common import noise, transformed
from tfpipe import DataError, UsageError, World
from tfpipe import transforms as T

MASK = noise((4, 6), np.int64).repeat(6, 0).repeat(6, 1) % 4 * 60
EXAMPLE = {"image": MASK[..., None].repeat(3, 2).astype(np.uint8), "mask": MASK, "label": 3}
BOTH = ["image", "mask"]
MOVING = {
    "albumentations": lambda: A.Compose([A.HorizontalFlip(), A.Affine(rotate=(-40, 40), p=0.9)]),
    "monai": lambda: M.Compose(
        [M.RandFlipd(BOTH, 0.5), M.RandRotated(BOTH, 0.7, prob=0.9, mode=["bilinear", "nearest"])]
    ),
    "torchio": lambda: torchio.Compose(
        [torchio.RandomFlip(), torchio.RandomAffine(0, (0, 0, 40), p=0.9)]
    ),
}


def examples(transform, workers=0, **options):
    data = tfpipe.from_source([EXAMPLE] * 12, global_batch_size=4, **options)
    steps = list(data.transform(T.External(transform), workers=workers).batches(2))
    return {name: column(steps, name) for name in EXAMPLE}


@pytest.mark.parametrize("library", MOVING)
def test_it_is_seeded_for_each_example_and_moves_the_mask(library):
    found = examples(MOVING[library]())
    assert found["image"].shape == (24, 24, 36, 3) and set(found["label"]) == {3}
    assert found["mask"].dtype == np.int64 and {*found["mask"].ravel()} == {0, 60, 120, 180}
    assert len(np.unique(found["image"], axis=0)) > 17
    assert (np.abs(found["image"][..., 0] - found["mask"]) < 30).mean(axis=(1, 2)).min() > 0.8
    second_rank = examples(MOVING[library](), world=World(1, 2))
    np.testing.assert_array_equal(second_rank["image"], found["image"][np.arange(24) % 4 > 1])


@pytest.mark.system
@pytest.mark.parametrize("library", MOVING)
def test_workers_give_the_same_pixels(library):
    np.testing.assert_equal(examples(MOVING[library](), workers=1), examples(MOVING[library]()))


@pytest.mark.system
def test_torchvision():
    """In a process of its own, since MONAI and Transformers change when they find torchvision."""
    folder = ROOT / ".venv/torchvision"
    require((folder / "torchvision").exists(), "torchvision, which .ci/run installs")
    printed = run(program("with_torchvision"), env={"PYTHONPATH": f"{ROOT}:{folder}"})
    assert printed.endswith("checked\n")


def test_several_images_and_masks():
    example = {**EXAMPLE, "image_2": EXAMPLE["image"], "lesion": MASK > 60}
    flip = A.Compose([A.HorizontalFlip(p=1)], additional_targets={"image_2": "image"})
    batch = transformed(example, T.External(flip))
    for name in ("image", "image_2", "mask", "lesion"):
        np.testing.assert_array_equal(batch[name][0], example[name][:, ::-1], strict=True)


def test_keys_and_a_function_in_a_librarys_form():
    batch = transformed(EXAMPLE, T.External(M.ScaleIntensity(), keys="image"))
    np.testing.assert_allclose(batch["image"][0], EXAMPLE["image"] / 180, atol=1e-6)
    first_channel = T.External(lambda d: {**d, "image": d["image"][:1]}, library="monai")
    np.testing.assert_array_equal(transformed(EXAMPLE, first_channel)["image"][0, ..., 0], MASK)


def test_what_would_be_wrong_is_refused():
    with pytest.raises(UsageError, match=r"needs a wrapper.*External\(HorizontalFlip"):
        transformed(EXAMPLE, A.HorizontalFlip())
    with pytest.raises(UsageError, match="wouldn't move alike"):
        transformed(EXAMPLE, T.External(M.Compose([M.RandFlip()])))
    with pytest.raises(UsageError, match="additional_targets"):
        transformed({**EXAMPLE, "image_2": MASK}, T.External(A.Compose([A.HorizontalFlip()])))
    with pytest.raises(UsageError, match="single sample"):
        transformed(EXAMPLE, T.External(M.RandSpatialCropSamplesd(BOTH, 8, 2)))
    with pytest.raises(DataError, match="blended the labels of 'mask'"):
        transformed(EXAMPLE, T.External(M.Rotated(BOTH, 0.3)))
    with pytest.raises(UsageError, match="library="):
        T.External(np.negative)
