"""From a file's values to a batch's: windows, normalisation, whole numbers and NaNs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe import tables
from tfpipe.errors import DataError, UsageError, check_choice

WINDOWS = {"brain": (0, 80), "soft tissue": (-160, 240), "lung": (-1350, 150), "bone": (-500, 1300)}
_NORMALISATIONS = (None, "zscore", "nonzero", "minmax")
_MASK_ENDINGS = ("mask", "masks", "label", "labels", "seg", "segmentation", "groundtruth")


@dataclass(frozen=True)
class Treatment:
    """What is done to one key's voxels."""

    kind: str = "image"  # or "mask", or "soft"
    window: tuple[float, ...] | None = None
    normalize: str | None = None
    nan: float | None = None


def looks_like_mask(name: str) -> bool:
    return tables.key(name) == "gt" or tables.key(name).endswith(_MASK_ENDINGS)


def named(option: str, names: Iterable[str] | str, keys: Collection[str]) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    for unknown in chosen - set(keys):
        raise UsageError(f"{option} names {unknown!r}, but the keys are {', '.join(keys)}.")
    return chosen


def treatments(
    keys: Collection[str], masks: Any, soft_masks: Any, window: Any, normalize: Any, nan: Any
) -> dict[str, Treatment]:
    hard = set(filter(looks_like_mask, keys)) if masks is None else named("masks", masks, keys)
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


def treat(voxels: np.ndarray, how: Treatment, name: str) -> np.ndarray:
    """float32, or for a mask the smaller of uint8 and int32 that holds it."""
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
    if how.normalize:
        channels = [_normalised(c, how.normalize) for c in np.moveaxis(voxels, 3, 0)]
        voxels = np.moveaxis(np.stack(channels), 0, 3)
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


def _normalised(voxels: np.ndarray, how: str) -> np.ndarray:
    if how == "minmax":
        return (voxels - voxels.min()) / (np.ptp(voxels) or np.float32(1))
    counted = voxels[voxels != 0] if how == "nonzero" and voxels.any() else voxels
    mean, spread = counted.mean(dtype=np.float64), counted.std(dtype=np.float64)
    scaled = (voxels - np.float32(mean)) / np.float32(spread or 1)
    return np.where(voxels != 0, scaled, np.float32(0)) if how == "nonzero" else scaled
