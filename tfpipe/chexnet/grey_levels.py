"""Arithmetic from an image's stored values to 256 grey levels."""

from collections.abc import Callable

import numpy as np

_LevelMap = Callable[[np.ndarray], np.ndarray]


def brightness(colour: np.ndarray) -> np.ndarray:
    """float32 brightness of `(height, width, channels)`, without the alpha channel."""
    if colour.shape[-1] < 3:
        return colour[..., 0].astype(np.float32)
    return colour[..., :3] @ np.array([0.299, 0.587, 0.114], np.float32)


def stretched(values: np.ndarray, size: int) -> np.ndarray:
    """uint8, with the lowest value black and the highest white. A large image is `shrunk`."""
    black = values.min()
    white = values.max()
    return mapped(shrunk(values, size), lambda part: scaled(part, black, white))


def shrunk(values: np.ndarray, size: int) -> np.ndarray:
    """Averages blocks of pixels, to save later work. Each side stays at least twice `size`.

    Less than one block is cut from the edges.
    """
    down, across = (max(side // (2 * size), 1) for side in values.shape)
    if down == across == 1:
        return values
    height, top = divmod(len(values), down)
    width, left = divmod(values.shape[1], across)
    inside = values[top // 2 :, left // 2 :][: height * down, : width * across]
    is_short = values.dtype.kind in "iu" and values.itemsize <= 2 and down * across < 2**15
    rows = inside.reshape(height, down, -1).sum(axis=1, dtype=np.int32 if is_short else float)
    means = np.divide(sum(rows[:, column::across] for column in range(across)), down * across)
    if values.dtype.kind == "f":
        return means
    return np.rint(means).astype(values.dtype)


def scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    if not np.isfinite([black, white]).all():
        raise ValueError("some of its pixels are not finite")
    share = (values - float(black)) / ((float(white) - float(black)) or 1)
    return np.rint(255 * np.clip(share, 0, 1)).astype(np.uint8)


def mapped(values: np.ndarray, transform: _LevelMap) -> np.ndarray:
    """`transform(values)`, through a lookup table if they are integers of up to 16 bits."""
    if values.dtype.kind == "f" or values.itemsize > 2:
        return transform(values)
    whole = np.arange(int(values.min()), int(values.max()) + 1)
    table = np.zeros(2**16, np.uint8)
    table[whole] = transform(whole)  # negative numbers count from the end, here and below
    return table.take(values)
