"""From a file's values to a batch's: what is a mask, windows, normalisation and NaNs."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from tfpipe.arguments import is_list
from tfpipe.errors import DataError, UsageError

WINDOWS = {"brain": (0, 80), "soft tissue": (-160, 240), "lung": (-1350, 150), "bone": (-500, 1300)}
_NORMALISATIONS = ("zscore", "nonzero", "minmax", "ct", "nnunet")
_SUMMED_AT_ONCE = 2**16  # values that are summed at a time, which fit the processor's cache


@dataclass(frozen=True)
class Treatment:
    """What is done to one key's voxels.

    Attributes:
        normalize: A method for all channels, or a list with each one's. Fixed numbers are a tuple
            of the mean, the deviation, and perhaps the limits to clip to first.
        ignore: The label of voxels that nobody has labelled.
        regions: The labels of each. The mask then has a channel of 0, 1 and `ignore` for each.
        order: The label that each region is painted with.
        pairs, unpaired: As `sides.named_pairs` gives them, with the pairs as labels.
        labels: All that the mask may hold, if that is known.
    """

    kind: str = "image"  # or "mask", or "soft"
    window: tuple[float, ...] | None = None
    normalize: Any = None
    nan: float | None = None
    ignore: int | None = None
    regions: Sequence[Sequence[int]] | None = None
    order: Sequence[int] | None = None
    pairs: Sequence[Sequence[int]] = ()
    unpaired: Sequence[str] = ()
    labels: Sequence[int] = ()

    def settings(self) -> dict[str, Any]:
        """All that decides the batches. Stored runs hold a digest of it."""
        always = {name: getattr(self, name) for name in ("kind", "window", "normalize", "nan")}
        return always | self._those_set("ignore", "regions")

    def stored(self) -> dict[str, Any]:
        """For `preparation.json`."""
        return self.settings() | self._those_set("order", "pairs", "unpaired")

    def _those_set(self, *names: str) -> dict[str, Any]:
        return {n: getattr(self, n) for n in names if getattr(self, n) not in (None, (), [])}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Treatment":
        given = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
        given["window"] = _window(given["window"])
        given["normalize"] = checked_normalisation(given["normalize"])
        return cls(**given)

    def channels(self, in_files: int) -> int:
        return len(self.regions) if self.regions else in_files

    def methods(self, channels: int) -> list[Any]:
        """Each channel's normalisation."""
        return self.normalize if isinstance(self.normalize, list) else [self.normalize] * channels

    def of_channels(self, first: int, count: int) -> "Treatment":
        """For one of a key's files."""
        if not isinstance(self.normalize, list):
            return self
        return replace(self, normalize=self.normalize[first : first + count])

    def is_labelled(self, voxels: np.ndarray) -> np.ndarray:
        """Where a mask has a class."""
        if self.kind == "soft":
            return voxels >= 0.5
        return (voxels > 0) & (voxels != (self.ignore or 0))


def unscaled_images(treatments: Mapping[str, Treatment]) -> dict[str, Treatment]:
    """The treatments that give the images as their files have them."""
    return {key: Treatment(nan=t.nan) for key, t in treatments.items() if t.kind == "image"}


def checked_normalisation(given: Any) -> Any:
    """As in `Treatment`. A list of one counts for all channels."""
    if given is None or (isinstance(given, str) and given in _NORMALISATIONS):
        return given
    if is_list(given) and len(given) in (2, 4) and all(isinstance(n, Real) for n in given):
        numbers = tuple(map(float, given))
        in_order = numbers[2:] == tuple(sorted(numbers[2:]))
        if np.isfinite(numbers).all() and numbers[1] > 0 and in_order:
            return numbers
    elif is_list(given) and len(given) and not any(isinstance(n, Real) for n in given):
        methods = list(map(checked_normalisation, given))
        if not any(isinstance(method, list) or method == "nnunet" for method in methods):
            return methods[0] if len(methods) == 1 else methods
    raise UsageError(
        f"normalize is one of {', '.join(map(repr, _NORMALISATIONS))}; (mean, deviation) or (mean, "
        f"deviation, low, high); a list with one for each channel; or the training pipeline. It "
        f"is not {given!r:.100}."
    )


def checked_keys(option: str, names: Iterable[str] | str, keys: Collection[str]) -> set[str]:
    """Checks that an option names only existing keys, and returns those names."""
    chosen = {names} if isinstance(names, str) else set(names)
    unknown = chosen - set(keys)
    if unknown:
        raise UsageError(f"{option} names {unknown.pop()!r}, but the keys are {', '.join(keys)}.")
    return chosen


def mask_key(option: str, key: str | None, treatments: Mapping[str, Treatment]) -> str:
    """`key`, or else the first mask."""
    key = key or next((key for key in treatments if treatments[key].kind != "image"), None)
    if key is None:
        raise UsageError(f"{option} needs a mask. Name its key with masks=.")
    checked_keys(option, key, treatments)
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
    if masks is None:
        hard = set(filter(is_mask_name, keys))
    else:
        hard = checked_keys("masks", masks, keys)
    soft = checked_keys("soft_masks", soft_masks, keys)
    images = [key for key in keys if key not in hard | soft]

    def per_key(option: str, value: Any) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            return dict.fromkeys(images, value)
        checked_keys(option, value, images)
        return value

    windows = per_key("window", window)
    normalisations = per_key("normalize", normalize)
    result = {}
    for key in keys:
        normalisation = checked_normalisation(normalisations.get(key))
        if key in soft:
            kind = "soft"
        elif key in hard:
            kind = "mask"
        else:
            kind = "image"
        fill = None if nan is None else float(nan)
        result[key] = Treatment(kind, _window(windows.get(key)), normalisation, fill)
    return result


def _window(window: Any) -> tuple[float, ...] | None:
    if window is None:
        return None
    bounds: Any = WINDOWS.get(window) if isinstance(window, str) else window
    if np.shape(bounds) != (2,) or bounds[0] >= bounds[1]:
        raise UsageError(f"window is (low, high) or one of {', '.join(WINDOWS)}, not {window!r}.")
    return tuple(map(float, bounds))


def treat(
    voxels: np.ndarray, treatment: Treatment, name: str, scales: np.ndarray | None = None
) -> np.ndarray:
    """Applies `treatment`. The result is float32, or for a mask uint8 if that holds it, else int32.

    Args:
        scales: What `measure` gave for the whole scan, if `voxels` are only a part of it.
    """
    voxels = _windowed(voxels, treatment, name)
    if not treatment.normalize:
        return voxels
    if scales is None:
        shift, spread = _scales([voxels], treatment)
    else:
        shift, spread = scales
    result = voxels - shift
    for number, method in enumerate(treatment.methods(voxels.shape[3])):
        channel = result[..., number]
        if method == "nonzero":
            np.copyto(channel, 0, where=voxels[..., number] == 0)
        elif isinstance(method, tuple) and method[2:]:
            channel.clip(*(np.array(method[2:], np.float32) - shift[number]), out=channel)
    result /= spread
    return result


def measure(blocks: Iterable[np.ndarray], treatment: Treatment, name: str) -> np.ndarray:
    """What normalisation subtracts from each channel, and what it then divides by."""
    return _scales((_windowed(block, treatment, name) for block in blocks), treatment)


def _windowed(voxels: np.ndarray, treatment: Treatment, name: str) -> np.ndarray:
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
        finite = np.isfinite(voxels)
        if treatment.nan is None:
            raise DataError(
                f"{name} has {finite.size - finite.sum():,} voxels that are NaN or infinite. "
                "Repair it, or give them a value, as with nan=0."
            )
        voxels = np.where(finite, voxels, treatment.nan)
    if treatment.kind == "mask":
        return _as_regions(_declared(_whole(voxels, name), treatment, name), treatment)
    voxels = voxels.astype(np.float32, copy=False)
    if treatment.window:
        low, high = treatment.window
        voxels = (np.clip(voxels, low, high) - low) / (high - low)
    return voxels


def _whole(voxels: np.ndarray, name: str) -> np.ndarray:
    if voxels.dtype.kind == "f":
        rounded = np.rint(voxels)
        off = np.abs(voxels - rounded) > 0.01
        if off.any():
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


def _declared(mask: np.ndarray, treatment: Treatment, name: str) -> np.ndarray:
    labels = treatment.labels
    has_gaps = bool(labels) and labels[-1] - labels[0] >= len(labels)
    if labels and (has_gaps or mask.min() < labels[0] or mask.max() > labels[-1]):
        others = mask[~np.isin(mask, labels)]
        if others.size:
            raise DataError(
                f"{name} has the label {others[0]}, which the labels of its dataset.json lack. "
                "Correct the one or the other."
            )
    return mask


def _as_regions(mask: np.ndarray, treatment: Treatment) -> np.ndarray:
    if not treatment.regions:
        return mask
    if mask.shape[3] > 1:
        raise DataError("A mask of regions must have one channel of labels.")
    channels = [np.isin(mask, labels) for labels in treatment.regions]
    regions = np.concatenate(channels, axis=3, dtype=mask.dtype)
    if treatment.ignore is None:
        return regions
    return np.where(mask == treatment.ignore, mask, regions)


def _scales(blocks: Iterable[np.ndarray], treatment: Treatment) -> np.ndarray:
    summaries: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
    for block in blocks:
        methods = treatment.methods(block.shape[3])
        measured = [number for number, method in enumerate(methods) if isinstance(method, str)]
        if not measured:
            break
        for number in measured:
            flat = block[..., number].ravel("K")
            summaries[number] += (
                _summary(flat[start : start + _SUMMED_AT_ONCE], methods[number])
                for start in range(0, len(flat), _SUMMED_AT_ONCE)
            )
    scales = []
    for number, method in enumerate(methods):
        columns = np.array(summaries[number]).T
        if not isinstance(method, str):
            shift, spread = method[:2] if method else (0, 1)
        elif method == "minmax":
            shift = columns[0].min()
            spread = columns[1].max() - columns[0].min()
        else:
            counts, means, squares = columns
            shift = (counts * means).sum() / max(counts.sum(), 1)
            spread = np.sqrt((squares + counts * (means - shift) ** 2).sum() / max(counts.sum(), 1))
        scales.append((shift, np.float32(spread) or 1))
    return np.array(scales, np.float32).T


def _summary(piece: np.ndarray, method: str | None) -> tuple[Any, ...]:
    """For minmax, the least and greatest value. Else count, mean and summed squared deviations."""
    if method == "minmax":
        return piece.min(), piece.max()
    wide = (piece[piece != 0] if method == "nonzero" else piece).astype(np.float64)
    mean = wide.sum() / max(len(wide), 1)
    wide -= mean
    return len(wide), mean, np.einsum("i,i", wide, wide)


CONTRASTS = {
    *("flair", "t1", "t1ce", "t2", "t2f", "t1n", "t1c", "t2w", "t1w"),
    *("pd", "dwi", "adc", "ct", "pet"),
}
_IMAGE_WORDS = {"image", "img", "scan", "mr", "mri", *CONTRASTS}
_PICTURE_WORDS = {"images", "photo", "picture", "pixel", "pixels", "rgb"}
_ENDINGS = ("mask", "masks", "label", "labels", "seg", "segmentation", "groundtruth")
_WORDS = {*_ENDINGS, "msk", "labelmap", "gt", "truth", "gold", "lesion", "lesions", "roi"}
_FEW_VALUES = 8
_MOST_LABELS = 256
_FLAT = 0.7  # the share of a mask's labelled voxels that equal their neighbour, at least


def _words(name: str) -> list[str]:
    """`tumorSeg_2` gives tumor and seg, and `T1w` stays whole."""
    words = re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())
    bare = (word if word in CONTRASTS else word.rstrip("0123456789") for word in words)
    return list(filter(None, bare)) or [""]


def mentions_mask(name: str) -> bool:
    """Whether any word of the name is one for a mask."""
    words = _words(name)
    return words[-1].endswith(_ENDINGS) or not _WORDS.isdisjoint(words)


def is_mask_name(name: str) -> bool:
    """True for `truth`, `seg_tumor` and `t1_mask`. A name such as `lesion_t1` may be an image's."""
    return mentions_mask(name) and _words(name)[-1] not in _IMAGE_WORDS


def is_image_name(name: str) -> bool:
    """True for `image_2`, `t1`, `pixel_values`, and the `x` of an item that is a tuple."""
    return name == "x" or not {*_IMAGE_WORDS, *_PICTURE_WORDS}.isdisjoint(_words(name))


def look_like_labels(voxels: np.ndarray) -> bool:
    """Whether they are a few whole numbers, or up to 256 that form flat regions."""
    distinct = np.unique(voxels)
    if len(distinct) > _MOST_LABELS or not np.array_equal(distinct, np.rint(distinct)):
        return False
    if len(distinct) <= _FEW_VALUES:
        return True
    labelled = voxels[:, :, 1:] != 0
    same = voxels[:, :, 1:] == voxels[:, :, :-1]
    return bool(distinct[0] >= 0 and np.count_nonzero(same & labelled) > _FLAT * labelled.sum())


def unnamed_mask_message(key: str) -> str:
    """The message for a key that looks like a mask, and isn't named like one."""
    return (
        f"{key!r} looks like a mask, but isn't named like one, so its labels would be blended or "
        f"scaled. List all masks in the builder's masks=, with {key!r} if it is one."
    )
