"""From deep pixels to 256 grey levels."""

from collections.abc import Callable

import numpy as np

Transform = Callable[[np.ndarray], np.ndarray]


def grey(colour: np.ndarray) -> np.ndarray:
    """float32 brightness of `(height, width, channels)`, without the alpha channel."""
    if colour.shape[-1] < 3:
        return colour[..., 0].astype(np.float32)
    return colour[..., :3] @ np.array([0.299, 0.587, 0.114], np.float32)


def stretched(values: np.ndarray) -> np.ndarray:
    """uint8, with the lowest value black and the highest white."""
    return mapped(values, lambda some: scaled(some, some.min(), some.max()))


def scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    if not np.isfinite([black, white]).all():
        raise ValueError("some of its pixels are not finite")
    share = (values - float(black)) / ((float(white) - float(black)) or 1)
    return np.rint(255 * np.clip(share, 0, 1)).astype(np.uint8)


def mapped(values: np.ndarray, transform: Transform) -> np.ndarray:
    """`transform(values)`. For whole numbers, it is computed once for each in their range."""
    if values.dtype.kind == "f" or values.itemsize > 2:
        return transform(values)
    whole = np.arange(int(values.min()), int(values.max()) + 1)
    table = np.zeros(2**16, np.uint8)
    table[whole] = transform(whole)  # negative numbers count from the end, here and below
    return table.take(values)
