import numpy as np
from scipy import ndimage

import tfpipe


def transformed(example, *steps, count=1, seed=0, **options):
    """A batch of `count` draws of one example."""
    data = tfpipe.from_source([example] * count, global_batch_size=count, seed=seed, shuffle=False)
    return next(data.transform(*steps, **options).batches())


def changed(image, *steps, count=None, **options):
    images = transformed({"image": image}, *steps, count=count or 1, **options)["image"]
    return images if count else images[0]


def noise(shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape).astype(dtype)


def scene(shape, dtype=np.uint8):
    """Smooth as a photograph is, over the whole range."""
    values = ndimage.gaussian_filter(noise(shape, float), 1.5, axes=(0, 1))
    return np.rint((values - values.min()) * 255 / np.ptp(values)).astype(dtype)


def positions(height, width):
    """An image whose two channels are the row and the column of each pixel's centre."""
    return np.moveaxis(np.indices((height, width), np.float32), 0, -1) + 0.5


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).max()


def assert_uniform(values, low, high):
    from scipy import stats

    slack = 1e-3 * (high - low)
    assert low - slack <= values.min() and values.max() <= high + slack
    assert stats.kstest(values, "uniform", (low, high - low)).pvalue > 1e-3


def assert_chance(happened, p):
    assert abs(happened.mean() - p) < 4 * np.sqrt(p * (1 - p) / len(happened))
