"""The one rule for what a mask is: by its name, and by the look of its voxels."""

import re

import numpy as np

CONTRASTS = {
    *("flair", "t1", "t1ce", "t2", "t2f", "t1n", "t1c", "t2w", "t1w"),
    *("pd", "dwi", "adc", "ct", "pet"),
}
_IMAGE_WORDS = {"image", "img", "scan", "mr", "mri", *CONTRASTS}
_ENDINGS = ("mask", "masks", "label", "labels", "seg", "segmentation", "groundtruth")
_WORDS = {*_ENDINGS, "msk", "labelmap", "gt", "truth", "gold", "lesion", "lesions", "roi"}
_FEW_VALUES, _MOST_LABELS = 8, 256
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


def unnamed(key: str) -> str:
    """The message for a key that looks like a mask, and isn't named like one."""
    return (
        f"{key!r} looks like a mask, but isn't named like one, so its labels would be blended or "
        f"scaled. List all masks in the builder's masks=, with {key!r} if it is one."
    )
