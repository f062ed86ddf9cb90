"""The steps that move pixels, against SciPy and Pillow."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import tfpipe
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

TYPES = ["uint8", "uint16", "int16", "int32", "float16", "float32", "float64"]
CHANNELS = [(), (1,), (2,), (3,), (4,), (5,), (200,)]


def fixed(degrees=0, scale=1, shift=0, **options):
    return T.Affine((degrees, degrees), (scale, scale), (shift, shift), **options)


@pytest.mark.parametrize("channels", CHANNELS)
@pytest.mark.parametrize("dtype", TYPES)
def test_any_type_and_channels(dtype, channels):
    image = noise((21, 30, *channels), dtype)
    for axes, axis in (("x", 1), ("y", 0), ("xy", (0, 1))):
        np.testing.assert_array_equal(
            changed(image, T.Flip(axes, p=1)), np.flip(image, axis), strict=True
        )
    turned = changed(image, fixed(25, fill=9))
    wanted = ndimage.rotate(
        image.astype(float), 25, reshape=False, order=1, mode="grid-constant", cval=9
    )
    assert turned.dtype == image.dtype and distance(turned, wanted) < 0.51
    small = changed(image, T.Resize(4))
    first = changed(image.reshape(21, 30, -1)[..., -1].astype("float32"), T.Resize(4))
    assert small.dtype == image.dtype and distance(small.reshape(4, 5, -1)[..., -1], first) < 1.5


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 3), (9, 1, 1), (2, 3, 4)])
def test_tiny_pictures(shape):
    steps = T.Flip("xy"), T.RandomResizedCrop(5), T.Resize((1, 2)), T.Blur(), T.Resize((3, 1))
    images = changed(np.full(shape, 7, np.uint8), *steps, count=8, images="image")
    np.testing.assert_array_equal(images, np.full((8, 3, 1, shape[2]), 7))


def test_affine_scales_about_the_centre_and_then_shifts():
    image = noise((40, 60), np.float32)
    zoomed = ndimage.zoom(image, 2, order=1, mode="nearest", grid_mode=True)
    assert distance(changed(image, fixed(scale=2)), zoomed[20:60, 30:90]) < 0.01
    assert distance(changed(image, fixed(scale=2, shift=0.1)), zoomed[16:56, 24:84]) < 0.01
    shifted = ndimage.shift(image, (-0.5, -0.75), order=1, mode="grid-constant")
    assert distance(changed(image, fixed(shift=-1 / 80))[:-1, :-1], shifted[:-1, :-1]) < 0.01


def test_any_affine_reads_all_that_it_needs():
    random = np.random.default_rng(0)
    for _ in range(60):
        image = noise(random.integers(2, 70, 2), np.float32)
        degrees, scale, shift = random.uniform((-180, 1, -0.8), (180, 4, 0.8))
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        matrix = np.array([[cos, sin], [-sin, cos]]) / scale
        centre = (np.array(image.shape) - 1) / 2
        offset = centre - matrix @ (centre + shift * np.array(image.shape))
        found = changed(image, fixed(degrees, scale, shift))
        modes = "grid-constant", "nearest"  # the second where the whole result is inside
        wanted = [ndimage.affine_transform(image, matrix, offset, order=1, mode=m) for m in modes]
        assert min(distance(found, reference) for reference in wanted) < 0.02


def test_affine_draws():
    step = T.Affine(rotate=(-5, 20), scale=(1.5, 2), shift=0.1, p=0.7)
    maps = changed(positions(21, 41), step, count=2000)
    down = maps[:, 11, 20] - maps[:, 10, 20]
    scales = 1 / np.hypot(*down.T)
    chosen = scales > 1.1
    assert_chance(chosen, 0.7)
    np.testing.assert_array_equal(maps[~chosen] - positions(21, 41), 0)
    degrees = np.degrees(np.arctan2(-down[:, 1], down[:, 0]))
    jacobians = np.stack([down, maps[:, 10, 21] - maps[:, 10, 20]], axis=-1)
    shifts = np.linalg.solve(jacobians, ([10.5, 20.5] - maps[:, 10, 20])[..., None])[..., 0]
    drawn = np.column_stack([degrees, scales, shifts / [21, 41]])[chosen]
    for values, limits in zip(drawn.T, [(-5, 20), (1.5, 2), (-0.1, 0.1), (-0.1, 0.1)], strict=True):
        assert_uniform(values, *limits)
    assert np.abs(np.corrcoef(drawn.T) - np.eye(4)).max() < 0.1


def test_each_axis_and_each_step_has_a_coin_of_its_own():
    mirrored = changed(positions(2, 2), T.Flip("xy", p=0.3), count=2000)[:, 0, 0] > 1
    for happened, p in ((mirrored[:, 0], 0.3), (mirrored[:, 1], 0.3), (mirrored.all(axis=1), 0.09)):
        assert_chance(happened, p)
    twice = changed(positions(2, 2), T.Flip("x"), T.Flip("x"), count=2000)
    assert_chance(twice[:, 0, 0, 1] > 1, 0.5)


@pytest.mark.parametrize("size", [7, 16, 25, 32, 48, 60, 85, 96, 130, 300])
def test_resize_is_pillows(size):
    image = scene((96, 144, 3))
    wanted = Image.fromarray(image).resize((int(size * 1.5), size), Image.Resampling.BILINEAR)
    found = changed(image, T.Resize(size))
    assert distance(found, np.asarray(wanted)) <= 1  # it rounds between its two passes
    floats = Image.fromarray(np.float32(image[..., 0])).resize(
        wanted.size, Image.Resampling.BILINEAR
    )
    assert distance(changed(np.float32(image[..., 0]), T.Resize(size)), np.asarray(floats)) < 0.01


@pytest.mark.parametrize(
    "step", [T.Resize(70), T.Resize(37), T.Resize(9), T.Resize((120, 21)), fixed(20, 0.4, fill=127)]
)
def test_shrinking_is_antialiased(step):
    stripes = np.tile(np.uint8([0, 255]), (120, 60))
    small = changed(stripes, step)
    height, width = small.shape
    middle = small[3 * height // 8 : -3 * height // 8, 3 * width // 8 : -3 * width // 8]
    assert np.abs(middle - 127.5).max() < 30  # without smoothing, up to 127


@pytest.mark.parametrize(
    "step",
    [T.Resize(n) for n in (10, 23, 60, 77, 240)]
    + [fixed(shift=0.5 / 120), fixed(33, 0.6), T.RandomResizedCrop(31), T.Elastic(6), T.Flip("xy")],
    ids=repr,
)
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_a_mask_is_within_half_a_pixel_of_its_image(step, dtype):
    """The image holds each pixel's position, and the mask its row and column."""
    example = {"image": positions(120, 120), "mask": positions(120, 120).astype(dtype)}
    batch = transformed(example, step, count=4)
    inner = ((batch["image"] > 25) & (batch["image"] < 95)).all(axis=-1)
    offsets = (batch["mask"] + 0.5 - batch["image"])[inner]
    assert batch["mask"].dtype == dtype and inner.sum() > 100
    assert np.abs(offsets).max() < 0.505
    # A position between two pixels always takes the second.
    assert np.isclose(offsets, -0.5, atol=1e-4).mean() < 1e-3
    assert np.ptp(offsets) < 0.01 or abs(offsets.mean()) < 0.06


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "int64", "float32", "float64"])
def test_a_mask_gains_no_label(dtype):
    labels = np.array([1] if dtype == "bool" else [3, 7, 100], dtype)
    mask = np.random.default_rng(0).choice(labels, (12, 10)).repeat(3, 0).repeat(3, 1)
    steps = T.Affine(40, 0.5, 0.3), T.Elastic(), T.Gamma(), T.RandAugment(9), T.CenterCrop(50)
    batch = transformed({"image": noise((36, 30, 3)), "mask": mask}, *steps, count=30)
    np.testing.assert_array_equal(np.unique(batch["mask"]), labels, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_beyond_the_edge(dtype):
    image = noise((4, 6)) | 1
    example = {"image": image, "mask": image.astype(dtype)}
    np.testing.assert_array_equal(changed(image, T.CenterCrop(10)), np.pad(image, ((3, 3), (2, 2))))
    for options, padding in (
        ({}, [{"mode": "symmetric"}] * 2),
        ({"fill": 5}, [{"constant_values": 5}, {}]),
        ({"mask_fill": 254}, [{}, {"constant_values": 254}]),
    ):
        batch = transformed(example, T.CenterCrop((7, 9), **options))
        for name, how in zip(example, padding, strict=True):
            np.testing.assert_array_equal(batch[name][0], np.pad(image, (1, 2), **how))


def test_neighbouring_steps_resample_once():
    image = noise((40, 40))
    np.testing.assert_array_equal(changed(image, fixed(30), fixed(-30)), image)
    np.testing.assert_array_equal(changed(image, T.Resize(13), T.Resize(40)), image)
    corners = changed(image, T.CenterCrop(20), fixed(45))
    np.testing.assert_array_equal(corners, changed(image, fixed(45))[10:30, 10:30])


def test_random_crops():
    step = T.RandomResizedCrop((64, 96), area=(0.1, 0.4), aspect=(0.5, 2), p=0.9)
    maps = changed(positions(200, 200), step, count=1500)
    # Fitted, since a sampled triangle filter isn't quite centred. Pillow's isn't either.
    lines = maps[:, 4:-4, 48, 0], maps[:, 32, 4:-4, 1]
    fits = [np.polyfit(np.arange(line.shape[1]) + 4.5, line.T, 1) for line in lines]
    pitch, corners = np.stack(fits, axis=-1)
    sides = pitch * [64, 96]
    assert distance(sides, np.rint(sides)) < 0.15 and distance(corners, np.rint(corners)) < 0.15
    sides, corners = np.rint(sides), np.rint(corners)
    chosen = sides[:, 0] < 199
    assert_chance(chosen, 0.9)
    sides, corners = sides[chosen], corners[chosen]
    assert_uniform((sides.prod(axis=1) / 200**2).clip(0.1, 0.4), 0.1, 0.4)
    assert_uniform(np.log2(sides[:, 1] / sides[:, 0]).clip(-1, 1), -1, 1)
    for axis in (0, 1):
        assert_uniform((corners[:, axis] + 0.5) / (201 - sides[:, axis]), 0, 1)


def test_where_no_box_fits_the_crop_is_central():
    image = noise((10, 100))
    crop = changed(image, T.RandomResizedCrop((10, 20), area=(0.9, 1), aspect=(1, 2)))
    np.testing.assert_array_equal(crop, image[:, 40:60])


def test_elastic_is_a_cubic_spline_through_uniform_shifts():
    shifts = changed(positions(96, 96), T.Elastic(3, cells=3), count=60) - positions(96, 96)
    inner = np.indices((96, 96))[:, 4:-4:4, 4:-4:4]
    basis = [
        ndimage.map_coordinates(
            point.reshape(6, 6), (inner + 0.5) / 32 + 1, order=3, prefilter=False
        )
        for point in np.eye(36)
    ]
    basis = np.reshape(basis, (36, -1)).T
    measured = np.moveaxis(shifts[:, 4:-4:4, 4:-4:4], -1, 1).reshape(120, -1).T
    points = np.linalg.lstsq(basis, measured, rcond=None)[0]
    assert distance(basis @ points, measured) < 0.02 and 1.5 < np.abs(measured).max() <= 3
    assert_uniform(points.reshape(6, 6, -1)[2:4, 2:4].ravel().clip(-3, 3), -3, 3)


def test_elastic_fuses_with_its_neighbours():
    def apart(example, rng):
        return example

    def result(between):
        steps = fixed(20, 1.2), between, T.Elastic(5), between, T.Flip("x", p=1), T.Resize(40)
        return changed(positions(80, 100), *steps, count=3)[:, 12:-12, 12:-12]

    assert distance(result(T.Affine()), result(apart)) < 0.05


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_a_stack_of_pictures_gives_the_pixels_of_a_list(dtype, channels):
    images = noise((40, 30, 34, *channels), dtype)
    steps = T.Flip("xy"), T.Affine(20, 0.3, 0.2, p=0.7), T.Elastic(p=0.2)

    class Listed(tfpipe.Source):
        def __len__(self):
            return len(images)

        def read(self, requests):
            return ({"image": list(images[rows.index])} for rows in requests)

    stacked, listed = (
        next(tfpipe.from_source(data, global_batch_size=40).transform(*steps).batches())
        for data in ({"image": images}, Listed())
    )
    np.testing.assert_equal(stacked, listed)
