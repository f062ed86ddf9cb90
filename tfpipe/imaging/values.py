"""From a file's values to a batch's: windows, normalisation, whole numbers and NaNs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.arguments import check_choice
from tfpipe.errors import DataError, UsageError
from tfpipe.imaging.masks import is_mask_name

WINDOWS = {"brain": (0, 80), "soft tissue": (-160, 240), "lung": (-1350, 150), "bone": (-500, 1300)}
_NORMALISATIONS = (None, "zscore", "nonzero", "minmax")
_PIECE = 2**16  # values that are summed at a time, which fit the processor's cache


@dataclass(frozen=True)
class Treatment:
    """What is done to one key's voxels."""

    kind: str = "image"  # or "mask", or "soft"
    window: tuple[float, ...] | None = None
    normalize: str | None = None
    nan: float | None = None


def named(option: str, names: Iterable[str] | str, keys: Collection[str]) -> set[str]:
    """Checks that an option names only existing keys, and returns those names."""
    chosen = {names} if isinstance(names, str) else set(names)
    for unknown in chosen - set(keys):
        raise UsageError(f"{option} names {unknown!r}, but the keys are {', '.join(keys)}.")
    return chosen


def mask_key(option: str, key: str | None, how: Mapping[str, Treatment]) -> str:
    """`key`, or else the first mask."""
    key = key or next((key for key in how if how[key].kind != "image"), None)
    if key is None:
        raise UsageError(f"{option} needs a mask. Name its key with masks=.")
    named(option, key, how)
    return key


def treatments(
    keys: Collection[str],
    masks: Any = None,
    soft_masks: Any = (),
    window: Any = None,
    normalize: Any = None,
    nan: Any = None,
) -> dict[str, Treatment]:
    """Each key's treatment, from the builders' options of the same names."""
    hard = set(filter(is_mask_name, keys)) if masks is None else named("masks", masks, keys)
    soft = named("soft_masks", soft_masks, keys)
    images = [key for key in keys if key not in hard | soft]

    def per_key(option: str, value: Any) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            return dict.fromkeys(images, value)
        named(option, value, images)
        return value

    windows, normalisations = per_key("window", window), per_key("normalize", normalize)
    result = {}
    for key in keys:
        check_choice("normalize", normalisations.get(key), _NORMALISATIONS)
        kind = "soft" if key in soft else "mask" if key in hard else "image"
        fill = None if nan is None else float(nan)
        result[key] = Treatment(kind, _window(windows.get(key)), normalisations.get(key), fill)
    return result


def _window(window: Any) -> tuple[float, ...] | None:
    if window is None:
        return None
    bounds: Any = WINDOWS.get(window) if isinstance(window, str) else window
    if np.shape(bounds) != (2,) or bounds[0] >= bounds[1]:
        raise UsageError(f"window is (low, high) or one of {', '.join(WINDOWS)}, not {window!r}.")
    return tuple(map(float, bounds))


def treat(
    voxels: np.ndarray, how: Treatment, name: str, scales: np.ndarray | None = None
) -> np.ndarray:
    """Applies `how`. The result is float32, or for a mask uint8 if that holds it, else int32.

    Args:
        scales: What `measure` gave for the whole scan, if `voxels` are only a part of it.
    """
    voxels = _windowed(voxels, how, name)
    if not how.normalize:
        return voxels
    shift, spread = _scales([voxels], how.normalize) if scales is None else scales
    result = voxels - shift
    result /= spread
    return np.where(voxels != 0, result, np.float32(0)) if how.normalize == "nonzero" else result


def measure(blocks: Iterable[np.ndarray], how: Treatment, name: str) -> np.ndarray:
    """What normalisation subtracts from each channel, and what it then divides by."""
    return _scales((_windowed(block, how, name) for block in blocks), how.normalize)


def _windowed(voxels: np.ndarray, how: Treatment, name: str) -> np.ndarray:
    if voxels.dtype.kind == "f" and not (finite := np.isfinite(voxels)).all():
        if how.nan is None:
            raise DataError(
                f"{name} has {finite.size - finite.sum():,} voxels that are NaN or infinite. "
                "Repair it, or give them a value, as with nan=0."
            )
        voxels = np.where(finite, voxels, how.nan)
    if how.kind == "mask":
        return _whole(voxels, name)
    voxels = voxels.astype(np.float32, copy=False)
    if how.window:
        low, high = how.window
        voxels = (np.clip(voxels, low, high) - low) / (high - low)
    return voxels


def _whole(voxels: np.ndarray, name: str) -> np.ndarray:
    if voxels.dtype.kind == "f":
        rounded = np.rint(voxels)
        if (off := np.abs(voxels - rounded) > 0.01).any():
            raise DataError(
                f"{name} is a mask, but has values such as {voxels[off][0]:.4g}. "
                "If it is meant to be soft, name its key in soft_masks."
            )
        voxels = rounded
    if voxels.dtype == np.uint8 or 0 <= voxels.min() <= voxels.max() < 256:
        return voxels.astype(np.uint8, copy=False)
    if max(-float(voxels.min()), float(voxels.max())) >= 2**31:
        raise DataError(f"{name} has labels that don't fit 32 bits. Number them anew.")
    return voxels.astype(np.int32)


def _scales(blocks: Iterable[np.ndarray], how: str | None) -> np.ndarray:
    summaries: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
    for block in blocks:
        for number, channel in enumerate(np.moveaxis(block, 3, 0)):
            flat = channel.ravel("K")
            summaries[number] += (
                _summary(flat[at : at + _PIECE], how) for at in range(0, len(flat), _PIECE)
            )
    found = []
    for columns in (np.array(own).T for own in summaries.values()):
        if how == "minmax":
            shift, spread = columns[0].min(), columns[1].max() - columns[0].min()
        else:
            counts, means, squares = columns
            shift = (counts * means).sum() / max(counts.sum(), 1)
            spread = np.sqrt((squares + counts * (means - shift) ** 2).sum() / max(counts.sum(), 1))
        found.append((shift, np.float32(spread) or 1))
    return np.array(found, np.float32).T


def _summary(piece: np.ndarray, how: str | None) -> tuple[Any, ...]:
    """For minmax, the least and greatest value. Else count, mean and summed squared deviations."""
    if how == "minmax":
        return piece.min(), piece.max()
    wide = (piece[piece != 0] if how == "nonzero" else piece).astype(np.float64)
    mean = wide.sum() / max(len(wide), 1)
    wide -= mean
    return len(wide), mean, np.einsum("i,i", wide, wide)
