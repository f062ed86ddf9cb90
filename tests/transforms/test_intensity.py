"""The steps that change values, against SciPy, Pillow and Matplotlib."""

import numpy as np
import pytest
from matplotlib import colors
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage, stats

from tests.transforms.common import (
    assert_chance,
    assert_uniform,
    changed,
    distance,
    noise,
    positions,
    scene,
    transformed,
)
from tfpipe import transforms as T
from tfpipe.core.steps import Draws
from tfpipe.transforms import rand_augment

STEPS = [
    T.Brightness(),
    T.Contrast(),
    T.Gamma(),
    T.Noise(),
    T.Blur(),
    T.LowResolution(),
    T.Colour(hue=20),
    T.Erase(p=1),
]


def pillow(function, image, *arguments):
    return np.asarray(function(Image.fromarray(image), *arguments))


def enhanced(kind, image, factor):
    return np.asarray(kind(Image.fromarray(image)).enhance(factor))


@pytest.mark.parametrize("step", STEPS, ids=repr)
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (7,)])
def test_every_type_changes_alike_and_masks_stay(step, channels):
    if isinstance(step, T.Colour) and channels in ((2,), (7,)):
        with pytest.raises(ValueError, match="takes RGB"):
            changed(scene((20, 30, *channels)), step)
        return
    image = scene((20, 30, *channels))
    wanted = changed(image.astype(np.float32), step, count=6)
    assert distance(wanted, np.stack([image] * 6)) > 5 or isinstance(step, T.Colour)
    for dtype in ("uint8", "int16", "uint16", "int32", "float64"):
        example = {"image": image.astype(dtype), "mask": image}
        batch = transformed(example, step, count=6)
        limits = {"uint8": (0, 255), "uint16": (0, None)}.get(dtype, (-np.inf, None))
        unclipped = (wanted > 0) & (wanted < 255) if isinstance(step, T.Colour) else ...
        assert batch["image"].dtype == dtype
        difference = np.abs(batch["image"] - wanted.clip(*limits))[unclipped]
        assert np.quantile(difference, 0.98) < 1.5
        np.testing.assert_array_equal(batch["mask"], [image] * 6)


@pytest.mark.parametrize("step", [*STEPS[:-1], T.RandAugment(5, p=1)], ids=repr)
def test_an_amount_means_the_same_in_any_units(step):
    image = scene((20, 30, 3), np.float32)
    np.testing.assert_allclose(
        changed(image * 8, step, count=30), changed(image, step, count=30) * 8, atol=0.05
    )
    blank = changed(np.zeros((8, 8, 3), np.float32), step, count=30)
    np.testing.assert_array_equal(blank, 0)


def test_tones():
    image = noise((30, 40))
    wide = image.astype(float)
    assert distance(changed(image, T.Brightness((0.2, 0.2))), (wide + 51).clip(0, 255)) == 0
    for factor in (0.4, 1.7):
        wanted = enhanced(ImageEnhance.Contrast, image, factor)
        assert distance(changed(image, T.Contrast((factor, factor))), wanted) <= 1
        assert (
            distance(changed(image, T.Gamma((factor, factor))), 255 * (wide / 255) ** factor) < 0.51
        )


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_neighbouring_tones_are_rounded_once(dtype):
    image = scene((30, 40, 3), dtype)
    steps = T.Contrast((0.1, 0.1)), T.Brightness((-0.1, -0.1)), T.Gamma((2, 2)), T.Contrast((9, 9))

    def limits(values):
        return (0, 255) if dtype == "uint8" else (values.min(), np.ptp(values))

    values = image.mean(dtype=float) + 0.1 * (image - image.mean(dtype=float))
    values -= 0.1 * limits(values)[1]
    low, span = limits(values)
    values = low + span * ((values - low) / span) ** 2
    values = values.mean() + 9 * (values - values.mean())
    wanted = values.clip(0, 255) if dtype == "uint8" else values
    assert distance(changed(image, *steps), wanted) < 0.51


def test_the_tones_draws():
    image = np.float32([[0, 0.5], [0.5, 1]])
    assert_uniform(changed(image, T.Brightness(0.3), count=1500)[:, 0, 0], -0.3, 0.3)
    assert_uniform(np.ptp(changed(image, T.Contrast(0.4), count=1500), axis=(1, 2)), 0.6, 1.4)
    exponents = -np.log2(changed(image, T.Gamma(1), count=1500)[:, 0, 1])
    assert_uniform(np.log2(exponents), -1, 1)


@pytest.mark.parametrize(
    "step",
    [
        T.Brightness((0.1, 0.2), p=0.3),
        T.Contrast((0.1, 0.2), p=0.3),
        T.Gamma((2, 3), p=0.3),
        T.Noise((0.1, 0.2), p=0.3),
        T.Blur((1, 2), p=0.3),
        T.LowResolution((0.3, 0.5), p=0.3),
        T.Colour((0, 0.5), p=0.3),
        T.Erase(p=0.3),
        T.Elastic(p=0.3),
        T.RandAugment(9, 4, p=0.3),
    ],
    ids=repr,
)
def test_the_chance(step):
    image = noise((12, 12, 3))
    assert_chance((changed(image, step, count=1000) != image).any(axis=(1, 2, 3)), 0.3)


def test_noise():
    image = np.zeros((64, 64), np.float32)
    image[0, 0] = 10
    batch = transformed({"image": image, "image_2": image}, T.Noise((0.1, 0.3)), count=500)
    added = (batch["image"] - image).reshape(500, -1)
    assert_uniform(added.std(axis=1).clip(1, 3), 1, 3)
    assert stats.normaltest(added[0]).pvalue > 1e-3 and abs(added.mean()) < 0.01
    others = [added[0], added[1], np.roll(added[0], 1), (batch["image_2"][0] - image).ravel()]
    assert np.abs(np.corrcoef(others) - np.eye(4)).max() < 0.06


def test_blur():
    image = noise((30, 40, 3), np.float32)
    for sigma in (0.3, 1.7, 20):
        wanted = ndimage.gaussian_filter(image, sigma, axes=(0, 1))
        assert distance(changed(image, T.Blur((sigma, sigma))), wanted) < 0.01
    point = np.pad(np.float32([[1]]), 15)
    spread = changed(point, T.Blur((1, 3)), count=1000).sum(axis=1) @ np.arange(-15, 16) ** 2
    assert_uniform(np.sqrt(spread), 1, 3)


def test_low_resolution():
    image = noise((30, 40), np.float32)
    small = image.repeat(2, 0).repeat(2, 1).reshape(12, 5, 16, 5).mean(axis=(1, 3))
    wanted = ndimage.zoom(small, 2.5, order=1, mode="nearest", grid_mode=True)
    assert distance(changed(image, T.LowResolution((0.4, 0.4))), wanted) < 0.01
    # A ramp's first value is the mean of the first small pixel.
    ramp = np.tile(np.arange(2000, dtype=np.float32) + 0.5, (2, 1))
    first = changed(ramp, T.LowResolution((0.02, 0.05)), count=400)[:, 0, 0]
    assert_uniform((0.5 / first).clip(0.02, 0.05), 0.02, 0.05)


def test_colour():
    image = noise((20, 30, 3))
    for factor in (0, 0.5, 1.6):
        wanted = enhanced(ImageEnhance.Color, image, factor)
        assert distance(changed(image, T.Colour((factor, factor))), wanted) <= 1
    hsv = colors.rgb_to_hsv(image / 255)
    hsv[..., 0] = (hsv[..., 0] - 70 / 360) % 1
    assert distance(changed(image, T.Colour(0, (-70, -70))), 255 * colors.hsv_to_rgb(hsv)) < 0.51
    np.testing.assert_array_equal(changed(image[..., :1], T.Colour(1, 90)), image[..., :1])

    cyan = np.tile(np.float32([0.4, 0.6, 0.6]), (2, 2, 1))
    drawn = changed(cyan, T.Colour(0.5, 40), count=1000)[:, 0, 0]
    assert_uniform(np.ptp(drawn, axis=1) / 0.2, 0.5, 1.5)
    assert_uniform(360 * colors.rgb_to_hsv(drawn)[:, 0], 140, 220)


def test_erase():
    image = np.ones((150, 150), np.uint8)
    step = T.Erase(area=(0.1, 0.3), aspect=(0.5, 2), fill=9, p=1)
    batch = transformed({"image": image, "image_2": image}, step, count=800)
    erased = batch["image"] == 9
    heights, widths = (erased.any(axis=axis).sum(axis=1) for axis in (2, 1))
    np.testing.assert_array_equal(erased.sum(axis=(1, 2)), heights * widths)
    np.testing.assert_array_equal(batch["image"], batch["image_2"])
    assert_uniform((heights * widths / 150**2).clip(0.1, 0.3), 0.1, 0.3)
    assert_uniform(np.log2(widths / heights).clip(-1, 1), -1, 1)
    assert_uniform((erased.any(axis=2).argmax(axis=1) + 0.5) / (151 - heights), 0, 1)


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize("strength", [-0.6, 0.3, 1.0])
def test_rand_augments_changes_are_pillows(channels, strength):
    image = scene((50, 60, *channels)) // 2 + 40
    factor = 1 + 0.9 * strength
    wanted = {
        "brightness": enhanced(ImageEnhance.Brightness, image, factor),
        "colour": enhanced(ImageEnhance.Color, image, factor),
        "contrast": enhanced(ImageEnhance.Contrast, image, factor),
        "sharpness": enhanced(ImageEnhance.Sharpness, image, factor),
        "posterize": pillow(ImageOps.posterize, image, 8 - round(4 * abs(strength))),
        "solarize": pillow(ImageOps.solarize, image, round(255 * (1 - abs(strength)), 3)),
        "auto_contrast": pillow(ImageOps.autocontrast, image),
        "equalize": pillow(ImageOps.equalize, image),
    }
    for change in rand_augment.CHANGES:
        out = np.empty_like(image)
        change(out, image, strength)
        assert distance(out, wanted.pop(change.__name__)) <= 1, change.__name__
    assert not wanted


def test_rand_augments_draws_and_moves():
    numbers, strengths = T.RandAugment(5).choices(Draws(np.arange(5000, dtype=np.uint64), 0))
    assert stats.chisquare(np.bincount(14 * numbers[0] + numbers[1], minlength=196)).pvalue > 1e-3
    assert set(strengths.ravel()) == {-0.5, 0.5}
    assert_chance(strengths.ravel() > 0, 0.5)

    example = {"image": noise((201, 201)), "mask": positions(201, 201).astype(np.uint8)}
    masks = transformed(example, T.RandAugment(5, 1), count=300)["mask"].astype(int)
    # Where the centre comes from, and the pixels 40 below it and 40 to its right.
    seen = masks[:, [100, 140, 100], [100, 100, 140]].reshape(-1, 6) - [
        100,
        100,
        140,
        100,
        100,
        140,
    ]
    either_way = [(0, 0, 0, 6, 0, 0), (0, 0, 0, 0, 6, 0), (45, 0) * 3, (0, 45) * 3]
    turns = [(0, 0, -1, -10, 10, -1), (0, 0, -1, 10, -10, -1)]
    moves = {(0,) * 6, *turns, *either_way, *map(tuple, -np.array(either_way))}
    assert set(map(tuple, seen)) == moves
