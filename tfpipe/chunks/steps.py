"""The steps beside `infer`. Each takes an array, a path or a `Volume`, and computes nothing yet."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tfpipe.chunks import history
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging.reading import open_volume
from tfpipe.imaging.volume import Box, Triple, Volume, describe_box, shifted, triple


def cutout(volume: Any, box: Sequence[slice]) -> Volume:
    """Returns a box of `volume`, such as `np.s_[0:10, :, 64:128]`, counted from its own corner.

    A box that doesn't lie in the volume raises `UsageError`.
    """
    volume = open_volume(volume)
    spans = [
        (p.start or 0, n if p.stop is None else p.stop, n)
        for p, n in zip(box, volume.shape, strict=False)
    ]
    if len(box) != 3 or any(p.step for p in box) or not all(0 <= a < b <= n for a, b, n in spans):
        raise UsageError(
            f"The box {describe_box(tuple(box))} doesn't lie in the volume, {volume.shape[:3]}."
        )
    corner = np.array([start for start, _, _ in spans])
    before, whole = volume.within or ((0, 0, 0), volume.shape[:3])
    shift = np.eye(4)
    shift[:3, 3] = corner[::-1]
    return volume.then(
        {"step": "cutout", "box": [[int(start), int(stop)] for start, stop, _ in spans]},
        lambda box: volume.read(shifted(box, corner)),
        shape=(*(int(stop - start) for start, stop, _ in spans), volume.shape[3]),
        offset=tuple((corner + volume.offset).tolist()),
        within=(tuple((corner + before).tolist()), whole),
        affine=None if volume.affine is None else volume.affine @ shift,
        grid=None,
    )


def crop(volume: Any, margin: int | Sequence[int]) -> Volume:
    """Returns `volume` without `margin` voxels at each face: one number, or z, y and x.

    A margin that leaves nothing raises `UsageError`.
    """
    volume = open_volume(volume)
    return cutout(
        volume,
        [slice(m, n - m) for m, n in zip(triple("margin", margin, 0), volume.shape, strict=False)],
    )


def normalize(volume: Any, low: float | None = None, high: float | None = None) -> Volume:
    """Returns `volume` as float32, with `low` to `high` scaled to 0 to 1, and clipped.

    The defaults are the 1st and 99th percentile of 27 boxes spread over the volume, so that all
    chunks are treated alike. It raises `DataError` unless `high` is above `low`.
    """
    volume = open_volume(volume)
    if low is None or high is None:
        starts = [
            {max(0, n * k // 6 - s // 2) for k in (1, 3, 5)}
            for n, s in zip(volume.shape, (2, 128, 128), strict=False)
        ]
        boxes = [
            (slice(z, z + 2), slice(y, y + 128), slice(x, x + 128))
            for z, y, x in itertools.product(*starts)
        ]
        percentiles = np.percentile(
            np.concatenate([volume.read(b) for b in boxes], axis=None), (1, 99)
        )
        if low is None:
            low = percentiles[0]
        if high is None:
            high = percentiles[1]
    start = np.float32(low)
    span = np.float32(high - low)
    if not span > 0:
        raise DataError(f"There is no contrast to stretch from {low} to {high}. Give low and high.")

    def fetch(box: Box) -> np.ndarray:
        values = np.subtract(volume.read(box), start, dtype=np.float32)
        return np.divide(values, span, out=values).clip(0, 1, out=values)

    step = {"step": "normalize", "low": float(low), "high": float(high)}
    return volume.then(step, fetch, dtype=np.dtype(np.float32), labels=False)


def as_mask(given: Any, volume: Volume) -> Volume:
    """True or false for each voxel of `volume`.

    `given` may be coarser. If `volume` is a cut-out, `given` may cover its whole source.
    """
    coarse = open_volume(given)
    for corner, whole in filter(None, [volume.within, ((0, 0, 0), volume.shape[:3])]):
        factors = list(map(_factor, whole, coarse.shape))
        if all(factors) and (coarse.shape[:3] != volume.shape[:3] or whole == volume.shape[:3]):
            origin = corner
            break
    else:
        raise DataError(
            f"The mask is {coarse.shape[:3]} and the volume {volume.shape[:3]}. Each side of the "
            "mask must be the volume's, divided by a whole number."
        )

    def fetch(box: Box) -> np.ndarray:
        parts = zip(box, origin, factors, coarse.shape, strict=False)
        places = [np.minimum((np.arange(p.start, p.stop) + c) // f, n - 1) for p, c, f, n in parts]
        block: Any = coarse.read(tuple(slice(p[0], p[-1] + 1) for p in places)).any(
            axis=3, keepdims=True
        )
        for axis, along_axis in enumerate(places):
            block = block.take(along_axis - along_axis[0], axis)
        return block

    return coarse.then({"step": "mask"}, fetch, shape=(*volume.shape[:3], 1), dtype=np.dtype(bool))


def _factor(fine: int, coarse: int) -> int:
    """The whole factor that shrinks `fine` to `coarse`, rounding either way; 0 if none does."""
    candidates = [fine // coarse] if fine % coarse == 0 else []
    candidates += [2**n for n in range(16)]  # as in pyramids
    candidates += [-(-fine // coarse), fine // coarse]
    return next((f for f in candidates if f and coarse in (fine // f, -(-fine // f))), 0)


def mask(volume: Any, mask: Any) -> Volume:
    """Returns `volume` with 0 wherever the volume `mask` is 0.

    The mask may be coarser by a whole factor along each axis. Any other shape raises `DataError`.
    """
    volume = open_volume(volume)
    inside = as_mask(mask, volume)

    def fetch(box: Box) -> np.ndarray:
        keep = inside.read(box)
        zero = volume.dtype.type(0)
        empty = np.zeros((*keep.shape[:3], volume.shape[3]), volume.dtype)
        if not keep.any():
            return empty
        return np.where(keep, volume.read(box), zero)

    return volume.then(
        {"step": "mask", "mask": inside.history}, fetch, inputs=volume.inputs + inside.inputs
    )


def threshold(volume: Any, level: float) -> Volume:
    """Returns a uint8 volume that is 1 where `volume` is above `level`, and 0 elsewhere."""
    volume = open_volume(volume)
    step = {"step": "threshold", "level": float(level)}
    return volume.then(
        step,
        lambda box: (volume.read(box) > level).view(np.uint8),
        dtype=np.dtype(np.uint8),
        labels=True,
    )


def downsample(volume: Any, factor: int | Sequence[int]) -> Volume:
    """Returns `volume` shrunk by `factor`: one whole number, or z, y and x.

    Each block of voxels becomes its mean, or its first voxel if the volume holds labels.
    """
    volume = open_volume(volume)
    factors = triple("factor", factor)
    scale = np.diag([*factors[::-1], 1.0])
    scale[:3, 3] = 0 if volume.labels else (np.array(factors[::-1]) - 1) / 2

    def fetch(box: Box) -> np.ndarray:
        fine = tuple(slice(p.start * f, p.stop * f) for p, f in zip(box, factors, strict=True))
        return shrink(volume.read(fine), factors, volume.labels)

    return volume.then(
        {"step": "downsample", "factor": factors},
        fetch,
        shape=(*(-(-n // f) for n, f in zip(volume.shape, factors, strict=False)), volume.shape[3]),
        voxel_size=tuple(np.multiply(volume.voxel_size, factors).tolist()),
        offset=tuple(np.floor_divide(volume.offset, factors).tolist()),
        affine=None if volume.affine is None else volume.affine @ scale,
        within=None,
        grid=None,
    )


def shrink(block: np.ndarray, factors: Triple, labels: bool | None) -> np.ndarray:
    """The mean of each block of `factors` voxels, or for labels its first voxel."""
    if labels:
        return block[tuple(slice(None, None, factor) for factor in factors)]
    mean = block
    for axis, factor in enumerate(factors):
        if factor > 1:
            fine = np.moveaxis(mean, axis, 0)
            total = fine[::factor].astype(np.result_type(block.dtype, np.float32))
            for shift in range(1, factor):
                total[: len(fine[shift::factor])] += fine[shift::factor]
            counts = np.bincount(np.arange(len(fine)) // factor).astype(total.dtype)
            total /= counts[:, None, None, None]
            mean = np.moveaxis(total, 0, axis)
    return (mean if block.dtype.kind == "f" else np.rint(mean)).astype(block.dtype, copy=False)


def trial_block(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Harmless values on which a function shows the shape and type of its result."""
    scale = 1 if np.dtype(dtype).kind == "f" else 100
    return (np.random.default_rng(0).random(shape, np.float32) * scale).astype(dtype)


def apply(
    volume: Any,
    function: Callable[[np.ndarray], np.ndarray],
    halo: int | Sequence[int] = 0,
    *,
    key: str | None = None,
) -> Volume:
    """Returns the volume that results from calling `function` on each block of `volume`.

    `function` takes a `(z, y, x, channels)` array, and returns one with the same z, y and x.
    Another shape raises `UsageError`. It is called once on a test block, to find the result's type.

    `halo` is how far the function looks from a voxel. Each block gets that margin, mirrored at the
    volume's faces. With too small a halo, the chunks leave seams.

    `key` names the function's version, so that a rerun of `save` keeps the finished chunks. Change
    it when the function, or anything that it reads, changes. Without it, a rerun computes them all.
    """
    volume = open_volume(volume)
    reach = triple("halo", halo, 0)

    def call(block: np.ndarray) -> np.ndarray:
        result = np.asarray(function(block.copy()))
        if result.shape[:3] != block.shape[:3] or result.ndim > 4:
            raise UsageError(f"The function turned {block.shape} into {result.shape}.")
        result = result.reshape(*block.shape[:3], -1)[tuple(slice(r, -r or None) for r in reach)]
        if result.dtype != bool:
            return result
        return result.view(np.uint8)

    def fetch(box: Box) -> np.ndarray:
        with_halo = tuple(slice(p.start - r, p.stop + r) for p, r in zip(box, reach, strict=True))
        return call(volume.read_mirrored(with_halo))

    sample = call(trial_block((*(8 + 2 * r for r in reach), volume.shape[3]), volume.dtype))
    name = getattr(function, "__name__", type(function).__name__)
    step: dict[str, Any] = {"step": "apply", "function": name, "halo": reach}
    step[history.IDENTITY] = history.identity_of_key(key) or history.identity_of_library(function)
    labels = sample.dtype.kind != "f" and (volume.labels or None)
    return volume.then(
        step, fetch, shape=(*volume.shape[:3], sample.shape[3]), dtype=sample.dtype, labels=labels
    )
